"""Offsets, unscaled features and large C, which break or stall plain SMO."""

from fractions import Fraction

import numpy as np
import pytest
from oracle import assert_optimal, make_noisy_plane
from pytest import approx  # noqa: PT013
from scipy import optimize, sparse
from sklearn.datasets import load_breast_cancer

from gramfit import SVC, SVR

X, y, targets = make_noisy_plane()


@pytest.mark.parametrize("offset", [0, 1e4, 1e5, 1e9])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_offset_leaves_a_linear_model_unchanged(offset, container):
    shifted = container(X + offset)
    classifier = SVC(kernel="linear").fit(shifted, y)
    regressor = SVR(kernel="linear").fit(shifted, targets)
    assert sparse.csr_array(classifier.coef_).toarray()[0] == approx([1.691, 0.996], abs=2e-3)
    assert sparse.csr_array(regressor.coef_).toarray()[0] == approx([1.988, -3.017], abs=2e-3)
    assert classifier.score(shifted, y) == approx(53 / 60)
    assert regressor.score(shifted, targets) > 0.999


@pytest.mark.parametrize("scale", [1e3, 1e6, 1e9])
def test_large_feature_scale_gives_the_minimum_hinge_loss(scale):
    model = SVC(kernel="linear").fit(X * scale, y)
    assert model.coef_[0] * scale == approx([3.316, 1.963], abs=2e-3)


def test_mixed_feature_scales_reach_the_optimum_of_the_linear_program():
    Z, labels, _ = make_noisy_plane(3000, 4)
    signs = 2 * labels - 1
    # The norm is negligible in these units, so the objective is the hinge loss alone.
    margins = sparse.hstack([-signs[:, None] * np.c_[Z, np.ones(3000)], -sparse.eye(3000)])
    optimum = optimize.linprog(
        np.r_[np.zeros(5), np.ones(3000)], margins, -np.ones(3000), bounds=[(None, None)] * 5 + [(0, None)] * 3000
    )
    unscaled = Z * [1e3, 1e8, 1e5, 1e4] + [1e6, -1e10, 0, 5]
    model = SVC(kernel="linear").fit(unscaled, labels)
    assert np.maximum(1 - signs * model.decision_function(unscaled), 0).sum() == approx(optimum.fun, rel=1e-5)
    assert model.certificate_.primal == approx(optimum.fun, rel=1e-5)


@pytest.mark.parametrize("C", [1, 1e4])
def test_unscaled_real_data(C):
    data, labels = load_breast_cancer(return_X_y=True)
    assert_optimal(SVC(kernel="linear", C=C).fit(data, labels), data, labels, rounding=1e-4 * C**0.5)


@pytest.mark.parametrize("offset", [1e8, [1e8, -1e3]])
def test_offset_leaves_a_radial_model_unchanged(offset):
    unshifted = SVC(gamma=0.5).fit(X, y)
    shifted = SVC(gamma=0.5).fit(X + offset, y)
    assert shifted.decision_function(X + offset) == approx(unshifted.decision_function(X), abs=5e-3)


def test_distant_clusters_with_a_radial_kernel():
    clusters = np.vstack([X, X + 1e9, X - 1e9])
    labels = np.r_[y, 1 - y, y]
    model = SVC(gamma=0.5).fit(clusters, labels)
    assert_optimal(model, clusters, labels)
    assert model.score(clusters, labels) > 0.85


@pytest.mark.parametrize(
    ("row_count", "feature_count", "C"), [(60, 2, 1e6), (60, 2, 1e9), (3000, 2, 1e6), (900, 6, 1e6)]
)
def test_large_c_on_noisy_data(row_count, feature_count, C):
    Z, labels, target = make_noisy_plane(row_count, feature_count)
    assert_optimal(SVC(C=C, gamma=0.05).fit(Z, labels), Z, labels, rounding=1e-4)
    assert_optimal(SVR(C=C, gamma=0.05, epsilon=0.01).fit(Z, target), Z, target, rounding=2e-4)


def test_large_c_on_separable_data_closes_the_gap():
    certificate = SVC(C=1e6).fit(X, X[:, 0] > 0).certificate_
    assert 0 <= certificate.gap < 0.05 * certificate.primal


@pytest.mark.parametrize(("offset", "degree"), [(100, 3), (1e4, 3), (1e6, 2), (1e3, 4)])
def test_uncentered_polynomial_is_optimal_in_exact_arithmetic(offset, degree):
    """The decision values are those of the exact solution on the model's own support set."""
    Z = X + offset
    model = SVC(kernel="poly", degree=degree, gamma=0.5, coef0=1, tol=1e-4).fit(Z, y)
    to_fractions = np.vectorize(Fraction)
    K = (to_fractions(Z) @ to_fractions(Z).T / 2 + 1) ** degree
    signs = 2 * y - 1
    dual_coef = np.zeros(60, object)
    dual_coef[model.support_] = to_fractions(model.dual_coef_[0])
    free_indices = np.flatnonzero((dual_coef != 0) & (np.abs(dual_coef) < 1))
    dual_coef[free_indices] = 0
    system = np.ones((len(free_indices) + 1, len(free_indices) + 2), object)
    system[:-1, : len(free_indices)] = K[np.ix_(free_indices, free_indices)]
    system[-1, -2] = 0
    system[:, -1] = [*(signs - K @ dual_coef)[free_indices], -dual_coef.sum()]
    for pivot in range(len(system)):
        row = system[pivot] / system[pivot, pivot]
        system -= np.outer(system[:, pivot], row)
        system[pivot] = row
    dual_coef[free_indices] = system[:-1, -1]
    exact = (K @ dual_coef + system[-1, -1]).astype(float)
    alpha = (signs * dual_coef).astype(float)
    assert ((alpha >= 0) & (alpha <= 1)).all()
    assert (signs * exact)[alpha < 1].min() > 1 - 1e-3
    assert (signs * exact)[alpha > 0].max() < 1 + 1e-3
    assert model.decision_function(Z) == approx(exact, abs=5e-3)


def test_uncentered_polynomial_with_too_many_explicit_features():
    Z, labels, _ = make_noisy_plane(200, 40)
    model = SVC(kernel="poly").fit(Z + 1e4, labels)
    margins = (2 * labels - 1) * model.decision_function(Z + 1e4)
    assert margins.min() == approx(1, abs=2e-3)
    assert margins[model.support_].max() == approx(1, abs=2e-3)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1, 1e9), (1e5, 0)])
def test_target_scale_has_no_effect_when_c_and_epsilon_are_scaled_too(scale, offset):
    expected = SVR(tol=1e-5).fit(X, targets).predict(X)
    model = SVR(C=scale, epsilon=0.1 * scale).fit(X, targets * scale + offset)
    assert (model.predict(X) - offset) / scale == approx(expected, abs=0.02)
