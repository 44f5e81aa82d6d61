"""The ν formulations, one-class SVMs, the enclosing ball, hard margins and warm starts."""

import numpy as np
import pytest
from oracle import compute_kernel_matrix, make_noisy_plane
from scipy import sparse
from sklearn import datasets, svm
from sklearn.base import clone

import gramfit
from gramfit import SVC, SVR, EnclosingBall, NuSVC, NuSVR, OneClassSVM, plane_margin
from gramfit.kernels import Polynomial, Radial

X, y, y_regression = make_noisy_plane()
XOR = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])


def compute_outputs(model, X):
    return model.decision_function(X) if hasattr(model, "decision_function") else model.predict(X)


@pytest.mark.parametrize("name", ["NuSVC", "NuSVR", "OneClassSVM"])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", "laplacian"])
@pytest.mark.parametrize(("sample_count", "nu"), [(90, 0.61), (2500, 0.45)])
def test_nu_bounds_errors_and_support_vectors_and_matches_scikit_learn(name, kernel, sample_count, nu):
    X, y, y_regression = make_noisy_plane(sample_count, 3)
    if name == "OneClassSVM":
        X = X + 2
    if name == "NuSVR":
        y = y_regression
    model = getattr(gramfit, name)(nu=nu, kernel=kernel, gamma=0.3, coef0=1, tol=1e-5).fit(X, y)
    is_margin_error = model.roles(X, y) == ("inside" if name == "NuSVC" else "outside")
    assert is_margin_error.mean() <= nu <= len(model.support_) / sample_count
    assert abs(model.certificate_.gap) <= 1e-4 * abs(model.certificate_.dual)
    if sample_count < 100:
        K = compute_kernel_matrix(model, X, X)
        reference = getattr(svm, name)(nu=nu, kernel="precomputed", tol=1e-6).fit(K, y)
        np.testing.assert_allclose(
            compute_outputs(model, X),
            compute_outputs(reference, K),
            atol=1e-3 * np.abs(compute_outputs(reference, K)).max(),
        )
        np.testing.assert_allclose(model.intercept_, reference.intercept_, rtol=1e-3, atol=1e-3)


def test_nu_formulations_equal_svc_and_svr_with_the_fitted_C_and_epsilon():
    classifier = NuSVC(tol=1e-7).fit(X, y)
    regressor = NuSVR(tol=1e-7).fit(X, y_regression)
    svc = SVC(C=classifier.C_, tol=1e-7).fit(X, y)
    np.testing.assert_allclose(classifier.decision_function(X), svc.decision_function(X), atol=1e-5)
    assert classifier.certificate_.dual == pytest.approx(svc.certificate_.dual)
    np.testing.assert_allclose(
        regressor.predict(X), SVR(epsilon=regressor.epsilon_, tol=1e-7).fit(X, y_regression).predict(X), atol=1e-5
    )


def test_margin_is_the_midpoint_of_its_interval_without_free_support_vectors():
    # The two nearest rows take all the weight, so f = ±1 may lie anywhere between them and the next ones.
    model = NuSVC(kernel="linear").fit([[-3], [-1], [1], [3]], [0, 0, 1, 1])
    assert (model.margin_, model.intercept_[0]) == pytest.approx((2, 0))


def test_multiclass_nu_svc_has_scikit_learns_layout():
    X, y = datasets.load_iris(return_X_y=True)
    model, reference = (
        estimator_type(tol=1e-6, decision_function_shape="ovo").fit(X, y) for estimator_type in (NuSVC, svm.NuSVC)
    )
    np.testing.assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-4)


@pytest.mark.parametrize("model", [NuSVC(kernel="linear"), NuSVC(gamma=0.5), NuSVR(kernel="linear")], ids=repr)
def test_outputs_are_invariant_to_feature_offsets(model):
    target = y_regression if isinstance(model, NuSVR) else y
    expected = compute_outputs(clone(model).fit(X, target), X)
    np.testing.assert_allclose(compute_outputs(clone(model).fit(X + 1e8, target), X + 1e8), expected, atol=5e-3)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("model", [NuSVC(kernel="linear"), OneClassSVM(kernel="linear")], ids=repr)
def test_predictions_are_invariant_to_feature_scale(model, scale):
    X_test = make_noisy_plane(500, seed=1)[0] + 3
    expected = clone(model).fit(X + 3, y).predict(X_test)
    assert (clone(model).fit((X + 3) * scale, y).predict(X_test * scale) == expected).mean() >= 0.995


def test_nu_formulations_fit_unscaled_features():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    assert NuSVC(kernel="linear", nu=0.1).fit(X, y).score(X, y) > 0.95
    assert NuSVR(kernel="linear", C=100).fit(X[:, 1:], X[:, 0]).score(X[:, 1:], X[:, 0]) > 0.99


def test_infeasible_nu_error_reports_the_limit():
    with pytest.raises(ValueError, match=r"at most 0\.2\b"):
        NuSVC().fit(X, np.arange(60) < 6)


def test_nu_that_gives_zero_weights_raises():
    with pytest.raises(ValueError, match="too small"):
        NuSVC(kernel="linear", nu=0.05).fit(X, y)


@pytest.mark.parametrize("model", [NuSVC(nu=1), OneClassSVM(nu=1), NuSVR(nu=1)], ids=repr)
def test_nu_of_one_makes_every_row_a_support_vector(model):
    model = clone(model).fit(X, y_regression if isinstance(model, NuSVR) else np.arange(60) % 2)
    assert len(model.support_) == 60
    assert np.isfinite(compute_outputs(model, X)).all()


def test_very_small_nu_gives_no_outliers():
    model = OneClassSVM(nu=1e-5, gamma=0.5).fit(X)
    assert (model.predict(X) == 1).all()
    assert [(model.roles(X) == role).sum() for role in ("on", "inside")] == [12, 48]


def test_nu_svc_class_weight_equals_repeated_samples():
    weighted = NuSVC(nu=0.3, gamma=0.5, class_weight={1: 4}).fit(X, y)
    repeated = NuSVC(nu=0.3, gamma=0.5).fit(X.repeat(1 + 3 * y, axis=0), y.repeat(1 + 3 * y))
    np.testing.assert_allclose(weighted.decision_function(X), repeated.decision_function(X), atol=1e-12)


@pytest.mark.parametrize("sparse_format", ["coo", "csc", "lil", "dok", "bsr", "dia", "csr"])
@pytest.mark.parametrize("model", [NuSVC(), NuSVR(kernel="linear"), OneClassSVM(kernel="poly")], ids=repr)
def test_every_sparse_format_gives_the_dense_result(model, sparse_format):
    rows = X * (np.abs(X) > 0.3)
    sparse_rows = sparse.csr_array(rows).asformat(sparse_format)
    expected = compute_outputs(clone(model).fit(rows, y), rows)
    np.testing.assert_allclose(compute_outputs(clone(model).fit(sparse_rows, y), rows), expected, atol=1e-9)
    np.testing.assert_allclose(compute_outputs(clone(model).fit(rows, y), sparse_rows), expected, atol=1e-9)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_roles_and_slacks_of_a_ball(scale):
    ball = EnclosingBall().fit(X * scale)
    assert np.flatnonzero(ball.roles(X * scale) == "on").tolist() == ball.support_.tolist()
    ball.fit([[0], [10 * scale]])
    X_test = np.array([[4], [10], [12]]) * scale
    assert ball.roles(X_test).tolist() == ["inside", "on", "outside"]
    assert ball.slacks(X_test) / scale**2 == pytest.approx([0, 0, 24])


@pytest.mark.parametrize(
    ("rows", "kernel", "squared_radius"),
    [
        ([[0, 0], [4, 0], [2, 3]], "linear", 169 / 36),
        ([[1e9], [1e9 + 1], [1e9 + 10]], "linear", 25),
        (XOR, Polynomial(2), 6),
        (np.eye(4), "precomputed", 3 / 4),
        ([[3.0]], "rbf", 0),
    ],
)
def test_radius_of_the_smallest_ball(rows, kernel, squared_radius):
    ball = EnclosingBall(kernel=kernel).fit(rows)
    assert ball.radius_**2 == pytest.approx(squared_radius, rel=1e-5, abs=1e-12)
    assert ball.certificate_.dual <= squared_radius + 1e-12
    if kernel != "precomputed":
        assert ball.distances(rows).max() == pytest.approx(ball.radius_, abs=1e-7)


@pytest.mark.parametrize(
    ("rows", "labels", "kernel", "alpha", "intercept", "dual"),
    [
        (XOR, [-1, 1, 1, -1], Polynomial(2), [1 / 8] * 4, 0, 1 / 4),
        ([[1], [2], [4], [5], [6]], [1, 1, -1, -1, 1], Polynomial(2), [0, 5 / 2, 0, 22 / 3, 29 / 6], 9, 22 / 3),
        ([[0, 0], [2, 2]], [-1, 1], "linear", [1 / 4, 1 / 4], -1, 1 / 4),
        ([[0], [1]], [-1, 1], Radial(width=1), [a := 1 / (1 - np.exp(-0.5))] * 2, 0, a),
        ([[0], [1], [3], [4]], [0, 0, 1, 1], "linear", [0, 1 / 2, 1 / 2, 0], -2, 1 / 2),
    ],
)
def test_hard_margins_are_exact(rows, labels, kernel, alpha, intercept, dual):
    model = SVC(C=np.inf, kernel=kernel).fit(rows, labels)
    np.testing.assert_allclose(np.bincount(model.support_, model.alpha_, len(alpha)), alpha, atol=1e-7)
    assert [model.intercept_[0], model.certificate_.dual, model.certificate_.primal] == pytest.approx(
        [intercept, dual, dual], abs=1e-6
    )
    assert model.margin_width_ == pytest.approx(2 * model.margin_) == pytest.approx(2 / np.sqrt(2 * dual))
    assert model.roles(rows, labels).tolist() == ["on" if multiplier else "outside" for multiplier in alpha]


def test_very_narrow_hard_margin_is_found():
    narrow = SVC(C=np.inf, kernel="linear").fit([[0], [1], [1 + 1e-8], [2]], [0, 0, 1, 1])
    assert narrow.margin_width_ == pytest.approx(1e-8, rel=1e-3)
    X, y = datasets.load_breast_cancer(return_X_y=True)
    model = SVC(C=np.inf, kernel="linear").fit(X, y)
    assert model.margin_ < 1e-4
    assert plane_margin(X, y, model.coef_, model.intercept_[0]) == pytest.approx(model.margin_, rel=2e-3)


@pytest.mark.parametrize(
    ("model", "rows", "target"),
    [
        (SVC(kernel="linear"), X, y),
        (SVC(kernel="linear"), XOR, [-1, 1, 1, -1]),
        (SVC(kernel="poly", coef0=1), *make_noisy_plane(3000)[:2]),
        (SVC(kernel="precomputed"), X @ X.T, y),
        (SVC(), [[0], [1], [0]], [0, 0, 1]),
        (SVR(kernel="linear", epsilon=0.01), X, y_regression),
    ],
)
def test_hard_margin_raises_on_inseparable_data(model, rows, target):
    with pytest.raises(gramfit.NotSeparableError, match=r"not separable|within epsilon"):
        clone(model).set_params(C=np.inf).fit(rows, target)


def test_slacks_roles_and_weights_of_a_soft_margin():
    rows = np.arange(6.0)[:, None]
    labels = [-1, -1, 1, -1, 1, 1]
    model = SVC(kernel="linear", tol=1e-9).fit(rows, labels)
    np.testing.assert_allclose(model.slacks(rows, labels), [0, 0, 4 / 3, 4 / 3, 0, 0], atol=1e-7)
    assert model.roles(rows, labels).tolist() == ["outside", "on", "inside", "inside", "on", "outside"]
    assert [*model.feature_weights_, model.weight_norm_] == pytest.approx([2 / 3, 2 / 3])


def test_weights_and_slacks_are_reported_for_each_class_pair():
    X, y = datasets.load_iris(return_X_y=True)
    model = SVC(kernel=Polynomial(2), decision_function_shape="ovo").fit(X, y)
    decision_values = model.decision_function(X)
    slacks = model.slacks(X, y)
    np.testing.assert_allclose(
        model.kernel_.features(X) @ model.feature_weights_.T + model.intercept_, decision_values, atol=1e-6
    )
    np.testing.assert_allclose(model.contributions(X).sum(axis=2) + model.intercept_, decision_values, atol=1e-2)
    np.testing.assert_allclose(np.linalg.norm(model.feature_weights_, axis=1), model.weight_norm_)
    assert np.isnan(slacks[y == 0, 2]).all()
    assert (model.weight_norm_**2 / 2).sum() + np.nansum(slacks) == pytest.approx(model.certificate_.primal)


@pytest.mark.parametrize(
    ("model", "change"),
    [(SVC(C=10), {"C": 11}), (SVR(C=10), {"epsilon": 0.101}), (NuSVC(), {"nu": 0.501}), (OneClassSVM(), {"nu": 0.5})],
    ids=repr,
)
def test_warm_start_reaches_the_same_model_in_fewer_steps(model, change):
    X, y, y_regression = make_noisy_plane(900, 5)
    target = y_regression if isinstance(model, SVR) else np.digitize(y_regression, [-1, 3])
    warm = clone(model).set_params(warm_start=True, gamma=0.2).fit(X[1:], target[1:]).set_params(**change)
    cold = clone(warm).fit(X, target)
    assert np.sum(warm.fit(X[::-1], target[::-1]).n_iter_) < 0.75 * np.sum(cold.n_iter_)
    assert warm.certificate_.dual == pytest.approx(cold.certificate_.dual, rel=1e-5)
    assert warm.fit(X[:50, :2], y[:50]).certificate_.converged


@pytest.mark.parametrize(
    "model",
    [NuSVC(probability=True), NuSVR(intervals=True), OneClassSVM(kernel="poly"), SVC(C=np.inf, gamma=9)],
    ids=repr,
)
def test_saving_preserves_every_output_and_parameter(model, tmp_path):
    gramfit.save(model := clone(model).fit(X, y), tmp_path / "m")
    loaded = gramfit.load(tmp_path / "m")
    for name in "predict", "decision_function", "predict_proba", "predict_interval", "contributions":
        if hasattr(model, name):
            np.testing.assert_array_equal(getattr(loaded, name)(X), getattr(model, name)(X))
    np.testing.assert_array_equal(loaded.slacks(X, y), model.slacks(X, y))
    assert (loaded.get_params(), loaded.weight_norm_) == (model.get_params(), model.weight_norm_)
