"""Kernel ridge regression against its equations, scikit-learn and refits."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import make_noisy_plane
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import gramfit
from gramfit import KernelRidge, LinearNeuron
from gramfit.backends.registry import get_backend
from gramfit.kernels import Laplacian, Linear, Polynomial, Radial, Sigmoid
from gramfit.solvers.least_squares import kernel_ridge as dual_solver
from gramfit.utils import resources

X, _, LINEAR_TARGET = make_noisy_plane(40, 3)
X = X + 1
Y = np.c_[np.sin(LINEAR_TARGET) + 5, LINEAR_TARGET]
X_NEW = X[:20] * 0.7
WEIGHTS = np.arange(40) % 4 / 2
KERNELS = [
    Radial(0.5),
    Laplacian(0.5),
    Linear(),
    Polynomial(1, coef0=2.0),
    Polynomial(2, coef0=1.0),
    Polynomial(14, gamma=0.02, coef0=1.0),
    Sigmoid(0.3, -1.0),
    2 * Radial(0.5) + Linear(),
    Radial(0.2) * Polynomial(2, coef0=1.0),
    lambda A, B: (A @ B.T + 1) ** 2,
]


def solve_reference_system(K, y, weights, alpha, fit_intercept):
    used_indices = np.flatnonzero(weights)
    size = len(used_indices)
    system = np.pad(
        K[np.ix_(used_indices, used_indices)] + np.diag(alpha / weights[used_indices]),
        (0, fit_intercept),
        constant_values=1,
    )
    system[size:, size:] = 0
    solution = np.linalg.solve(system, np.r_[y[used_indices], np.zeros((fit_intercept, *y.shape[1:]))])
    dual_coef = np.zeros(y.shape)
    dual_coef[used_indices] = solution[:size]
    return dual_coef, solution[size:].sum(axis=0)


@pytest.mark.parametrize("kernel", KERNELS, ids=range(len(KERNELS)))
@pytest.mark.parametrize("fit_intercept", [1, 0])
@pytest.mark.parametrize("y", [Y[:, 0], Y], ids=["1-d target", "two targets"])
def test_every_kernel_solves_the_equations(kernel, fit_intercept, y):
    K = kernel(X, X)
    dual_coef, b = solve_reference_system(K, y, WEIGHTS, 0.3, fit_intercept)
    model = KernelRidge(0.3, kernel=kernel, fit_intercept=fit_intercept).fit(X, y, WEIGHTS)
    assert_allclose(model.predict(X_NEW), kernel(X_NEW, X) @ dual_coef + b, atol=1e-8)
    assert_allclose(model.predict(X_NEW[:1]), kernel(X_NEW[:1], X) @ dual_coef + b, atol=1e-8)
    assert_allclose(model.dual_coef_, dual_coef[model.support_], atol=1e-8)
    assert_allclose(model.intercept_, b, atol=1e-8)
    objective = (WEIGHTS @ (y - K @ dual_coef - b) ** 2).sum() / 2 + 0.3 * np.vdot(dual_coef, K @ dual_coef) / 2
    assert (model.certificate_.primal, model.certificate_.dual) == pytest.approx((objective, objective))
    precomputed = KernelRidge(0.3, kernel="precomputed", fit_intercept=fit_intercept).fit(K, y, WEIGHTS)
    assert_allclose(precomputed.predict(kernel(X_NEW, X)), model.predict(X_NEW), atol=1e-8)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", "laplacian"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_without_an_intercept_it_matches_scikit_learn(kernel, container):
    reference = kernel_ridge.KernelRidge(0.1, kernel=kernel).fit(X, Y)
    model = KernelRidge(0.1, kernel=kernel, gamma=None, fit_intercept=False).fit(container(X), Y)
    assert_allclose(model.predict(container(X_NEW)), reference.predict(X_NEW), atol=1e-9)
    assert_allclose(model.dual_coef_, reference.dual_coef_, atol=1e-8)


def test_rows_may_be_any_objects():
    def count_shared_letters(A, B):
        return np.array([[len(set(a) & set(b)) for b in B] for a in A], float)

    words = ["ab", "bc", "cd", "abd"]
    assert_allclose(
        KernelRidge(1e-9, kernel=count_shared_letters).fit(words, [1, 2, 3, 4]).predict(words), [1, 2, 3, 4], atol=1e-6
    )


def test_linear_kernel_matches_the_linear_model_in_any_units():
    A = X * [1e7, 1, 1] + 1e8
    assert_allclose(
        KernelRidge(kernel="linear").fit(A, LINEAR_TARGET).predict(A),
        LinearNeuron(alpha=1).fit(A, LINEAR_TARGET).predict(A),
        atol=1e-6,
    )


def test_predictions_are_invariant_to_offsets():
    shifted_predictions = KernelRidge(gamma=0.5).fit(X + 1e7, Y + 1e9).predict(X_NEW + 1e7)
    assert_allclose(shifted_predictions - 1e9, KernelRidge(gamma=0.5).fit(X, Y).predict(X_NEW), atol=1e-6)


@pytest.mark.parametrize(("alpha", "expected_dtype"), [(1.0, np.float32), (1e-3, np.float32), (1e-7, np.float64)])
def test_many_panels_in_either_precision(monkeypatch, alpha, expected_dtype):
    backend_type = type(get_backend())
    factorize_cholesky = backend_type.factorize_cholesky
    dtypes = []

    def record_dtype(backend, matrix, diagonal_shift, dtype):
        dtypes.append(dtype)
        return factorize_cholesky(backend, matrix, diagonal_shift, dtype)

    monkeypatch.setattr(backend_type, "factorize_cholesky", record_dtype)
    monkeypatch.setattr(dual_solver, "_MIN_FLOAT32_ROWS", 500)
    A, _, y = make_noisy_plane(1100, 5)
    K = Radial(0.3)(A, A)
    model = KernelRidge(alpha, gamma=0.3).fit(A, y)
    dual_coef, b = solve_reference_system(K, y, np.ones(1100), alpha, 1)
    assert_allclose(model.predict(A), K @ dual_coef + b, atol=1e-8)
    assert dtypes == [expected_dtype]
    if expected_dtype is np.float32:
        assert model.certificate_.passes > 2
    refit = clone(model).fit(A[1:], y[1:])
    assert model.loo_residuals(A, y)[0] == pytest.approx(y[0] - refit.predict(A[:1])[0], rel=1e-6)


@pytest.mark.parametrize("kernel", [KERNELS[0], KERNELS[4], KERNELS[6], KERNELS[9]], ids=range(4))
@pytest.mark.parametrize(("fit_intercept", "alpha"), [(True, 0.2), (False, 0.2), (True, 0.0)])
def test_leave_one_out_equals_refits_also_with_duplicates(kernel, fit_intercept, alpha):
    A = X[np.r_[:16, 1, 1, 2]]
    y = Y[:19]
    weights = WEIGHTS[:19]
    model = KernelRidge(alpha, kernel=kernel, fit_intercept=fit_intercept).fit(A, y, weights)
    expected = [y[i] - clone(model).fit(A, y, weights * (np.arange(19) != i)).predict(A)[i] for i in range(19)]
    assert_allclose(model.loo_residuals(A, y, weights), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("max_eigen_rows", [1500, 10])
def test_alpha_by_leave_one_out(monkeypatch, max_eigen_rows):
    monkeypatch.setattr(dual_solver, "_MAX_EIGEN_SEARCH_ROWS", max_eigen_rows)
    alphas = np.geomspace(1e-4, 1e2, 25)
    y = X[:, 0] ** 2 + Y[:, 0]
    errors = [KernelRidge(alpha).fit(X, y).loo_error(X, y) for alpha in alphas]
    from_candidates = KernelRidge(alphas).fit(X, y)
    from_search = KernelRidge("loo").fit(X, y)
    assert_allclose(from_candidates.loo_errors_, errors)
    assert from_candidates.alpha_ == alphas[np.argmin(errors)]
    assert from_search.loo_error(X, y) <= 1.002 * min(errors)
    assert_allclose(from_search.predict(X_NEW), KernelRidge(from_search.alpha_).fit(X, y).predict(X_NEW))


def test_no_penalty_on_a_singular_kernel_gives_least_squares():
    model = KernelRidge(0, kernel=lambda A, B: A @ B.T).fit(X, LINEAR_TARGET)
    assert_allclose(model.predict(X_NEW), LinearNeuron().fit(X, LINEAR_TARGET).predict(X_NEW), atol=1e-9)


def test_a_penalty_below_the_kernels_rounding_error_is_not_certified():
    with pytest.warns(ConvergenceWarning, match="Raise alpha"):
        model = KernelRidge(kernel=lambda A, B: (A @ B.T + 1) ** 6).fit(X * 100 + 1000, Y)
    assert not model.certificate_.converged


def test_a_matrix_over_the_memory_limit_raises_and_leaves_the_model_unchanged(monkeypatch):
    monkeypatch.setattr(resources, "get_memory_limit", lambda: 2**28)
    model = KernelRidge().fit(X, Y)
    pickled_before = pickle.dumps(model)
    A, _, y = make_noisy_plane(20_000)
    with pytest.raises(ValueError, match=r"20,000 unique rows needs .* Fit at most"):
        model.fit(A, y)
    assert pickle.dumps(model) == pickled_before


@pytest.mark.parametrize("kernel", ["rbf", "poly", "precomputed", KERNELS[7]], ids=range(4))
@pytest.mark.parametrize(
    ("alpha", "fit_intercept", "y"), [(0.5, True, Y), ("loo", False, LINEAR_TARGET), ([1, 2, 3], False, Y)]
)
def test_save_and_load(tmp_path, kernel, alpha, fit_intercept, y):
    A = X @ X.T if kernel == "precomputed" else X
    model = KernelRidge(alpha, kernel=kernel, fit_intercept=fit_intercept).fit(A, y)
    gramfit.save(model, tmp_path / "model")
    loaded = gramfit.load(tmp_path / "model")
    assert_array_equal(loaded.predict(A), model.predict(A))
    assert (loaded.get_params(), loaded.certificate_) == (model.get_params(), model.certificate_)
    assert_array_equal(loaded.loo_error(A, y), model.loo_error(A, y))


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
@pytest.mark.parametrize("y", [LINEAR_TARGET, Y], ids=["1-d target", "two targets"])
def test_fitted_state_round_trip(kernel, y):
    model = KernelRidge("loo", kernel=kernel).fit(X, y)
    state = model.get_fitted_state()
    assert state.target_shape == y.shape[1:]
    restored = KernelRidge.from_fitted_state(state, **model.get_params())
    assert_array_equal(restored.predict(X_NEW), model.predict(X_NEW), strict=True)
    for name in ["support_", "dual_coef_", "intercept_", "alpha_", "alphas_", "loo_errors_", "gamma_"]:
        assert_array_equal(getattr(restored, name), getattr(model, name), err_msg=name)


def test_a_refit_with_a_fixed_alpha_removes_the_search_results():
    model = KernelRidge("loo").fit(X, Y).set_params(alpha=1.0).fit(X, Y)
    assert not hasattr(model, "alphas_")
    assert not hasattr(model, "loo_errors_")


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_one_candidate_for_each_target_warns_once_at_the_caller(kernel):
    with pytest.warns(UserWarning, match="not a penalty for each target") as caught:
        KernelRidge([1, 2], kernel=kernel).fit(X, Y)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.fixture
def batched_backend(monkeypatch):
    """Make the CPU back end select conjugate gradients, as a GPU does from `_MIN_ITERATIVE_ROWS` rows."""
    backend = get_backend()
    monkeypatch.setattr(type(backend), "cost_model", replace(backend.cost_model, is_batched=True))


@pytest.mark.usefixtures("batched_backend")
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_conjugate_gradients_match_cholesky_with_weights_and_a_small_alpha(fit_intercept, monkeypatch):
    X, _, targets = make_noisy_plane(1000, 2)
    Y = np.column_stack([np.sin(targets), np.full(len(X), 3.0)])  # an intercept makes the second column zero
    weights = 10 ** np.random.default_rng(0).uniform(-1, 1, len(X))
    model = KernelRidge(alpha=1e-3, fit_intercept=fit_intercept)
    expected = model.fit(X, Y, weights).predict(X)
    monkeypatch.setattr(dual_solver, "_MIN_ITERATIVE_ROWS", 10)
    monkeypatch.setattr(dual_solver.KernelRidgeSystem, "_factorize_system", None)
    assert model.fit(X, Y, weights).certificate_.converged
    assert_allclose(model.predict(X), expected, rtol=0, atol=1e-9)


@pytest.mark.usefixtures("batched_backend")
def test_stalled_conjugate_gradients_fall_back_to_cholesky(monkeypatch):
    X, _, targets = make_noisy_plane(300, 5)
    expected = KernelRidge(alpha=1e-4).fit(X, targets).dual_coef_
    monkeypatch.setattr(dual_solver, "_MIN_ITERATIVE_ROWS", 10)
    monkeypatch.setattr("gramfit.solvers.least_squares.conjugate_gradients._STALL_ITERATIONS", 1)
    assert_array_equal(KernelRidge(alpha=1e-4).fit(X, targets).dual_coef_, expected)
