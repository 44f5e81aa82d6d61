"""Small problems whose solutions are known in fractions. A large C replaces a hard margin."""

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from gramfit import SVC, SVR

HARD_MARGIN = {"C": 1e6, "tol": 1e-10}
QUADRATIC_KERNEL = {"kernel": "poly", "degree": 2, "gamma": 1, "coef0": 1}


def make_column(*values):
    return np.array(values, float)[:, None]


def get_alphas(model, row_count):
    alpha = np.zeros(row_count)
    alpha[model.support_] = np.abs(model.dual_coef_[0])
    return alpha


def test_xor():
    X = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    model = SVC(**QUADRATIC_KERNEL, **HARD_MARGIN).fit(X, -X[:, 0] * X[:, 1])
    assert get_alphas(model, 4) == approx([1 / 8] * 4)
    assert model.intercept_ == approx([0], abs=1e-9)
    assert model.decision_function([[2, 3], [0.5, -4]]) == approx([-6, 2])
    assert model.certificate_.dual == approx(1 / 4)


def test_parabola_separates_five_points_on_a_line():
    model = SVC(**QUADRATIC_KERNEL, **HARD_MARGIN).fit(make_column(1, 2, 4, 5, 6), [1, 1, -1, -1, 1])
    assert get_alphas(model, 5) == approx([0, 5 / 2, 0, 22 / 3, 29 / 6])
    assert model.intercept_ == approx([9])
    x = make_column(0, 3, 7)
    assert model.decision_function(x) == approx(((2 * x**2 - 16 * x) / 3 + 9).ravel())
    assert model.certificate_.dual == approx(22 / 3)


def test_two_points():
    model = SVC(kernel="linear", **HARD_MARGIN).fit([[0, 0], [2, 2]], [-1, 1])
    assert get_alphas(model, 2) == approx([1 / 4, 1 / 4])
    assert [*model.coef_[0], *model.intercept_] == approx([1 / 2, 1 / 2, -1])
    assert model.certificate_.dual == approx(1 / 4)


def test_two_points_with_slack():
    X = make_column(*range(6))
    signs = np.array([-1, -1, 1, -1, 1, 1])
    model = SVC(kernel="linear", tol=1e-10).fit(X, signs)
    assert get_alphas(model, 6) == approx([0, 5 / 9, 1, 1, 5 / 9, 0])
    assert [*model.coef_[0], *model.intercept_] == approx([2 / 3, -5 / 3])
    assert np.maximum(1 - signs * model.decision_function(X), 0) == approx([0, 0, 4 / 3, 4 / 3, 0, 0], abs=1e-9)
    assert (model.certificate_.primal, model.certificate_.dual) == approx((26 / 9, 26 / 9))


def test_intercept_is_the_midpoint_without_free_support_vectors():
    model = SVC(kernel="linear", C=1 / 4).fit(make_column(0, 1, 3), [-1, 1, 1])
    assert get_alphas(model, 3) == approx([1 / 4, 1 / 4, 0])
    assert [*model.coef_[0], *model.intercept_] == approx([1 / 4, 1 / 2])
    assert model.certificate_.dual == approx(15 / 32)


def test_radial_pair():
    model = SVC(gamma=1 / 2, **HARD_MARGIN).fit(make_column(0, 1), [-1, 1])
    alpha = 1 / (1 - np.exp(-1 / 2))
    assert get_alphas(model, 2) == approx([alpha, alpha])
    assert model.intercept_ == approx([0], abs=1e-9)
    assert model.certificate_.dual == approx(alpha)


@pytest.mark.parametrize(
    ("C", "w", "b", "beta"), [(1 / 4, 1 / 2, 1 / 2, 1 / 4), (100, 1 / 2, 1 / 2, 1 / 4), (1 / 10, 1 / 5, 4 / 5, 1 / 10)]
)
def test_regression_tube(C, w, b, beta):
    model = SVR(kernel="linear", C=C, epsilon=1 / 2, tol=1e-10).fit(make_column(0, 1, 2), [0, 1, 2])
    assert [*model.coef_[0], *model.intercept_] == approx([w, b])
    assert model.support_.tolist() == [0, 2]
    assert model.dual_coef_[0] == approx([-beta, beta])
    assert model.certificate_.dual == approx(beta - w**2 / 2)


def test_rounding_error_in_a_coefficient_does_not_determine_the_intercept():
    rng = np.random.default_rng(0)
    for _ in range(300):
        X = rng.integers(-4, 5, (16, 1)) + rng.random((16, 1)) / 100
        y = rng.permutation(16) % 2
        parameters = {"kernel": "poly", "gamma": 0.5, "coef0": 1, "degree": 2, "C": 0.01, "tol": 1e-9}
        model = SVC(**parameters).fit(X, y)
        assert not ((model.alpha_ < 1e-14) | (np.abs(model.alpha_ - 0.01) < 1e-15) & (model.alpha_ != 0.01)).any()
