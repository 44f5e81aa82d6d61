"""What every back end must do, against the kernels' plain formulas and the KKT conditions."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from devices import DEVICES
from oracle import make_noisy_plane, to_dense
from scipy import sparse

from gramfit.backends import get_backend
from gramfit.backends.base import GroupedCoefficients
from gramfit.backends.centering import UncenteredKernelMatrix
from gramfit.kernels import Laplacian, Linear, Polynomial, Radial, Sigmoid
from gramfit.qp.kkt import check_optimality
from gramfit.qp.options import SolverOptions, SolverProgress
from gramfit.qp.problem import create_classification_problem, create_regression_problem
from gramfit.qp.tasks import DecompositionTask, PathProblem, StoppingCriteria
from gramfit.utils.threads import use_threads

KERNELS = [
    Radial(0.03),
    Laplacian(0.03),
    Linear(),
    Polynomial(3, gamma=0.02),
    Sigmoid(0.02, -0.5),
    2 * Polynomial(2, gamma=0.02) + Radial(0.03) * (Linear() + 1) + 0.5 * Laplacian(0.03),
]
OPTIONS = SolverOptions(memory_budget=2**28)


@pytest.fixture(params=DEVICES)
def backend(request):
    with use_threads(2):
        yield get_backend(request.param)


def make_samples(layout, row_count=70, seed=0):
    rng = np.random.default_rng(seed)
    if layout == "sparse":
        return sparse.random_array((row_count, 2000), density=0.002, format="csr", rng=rng) * 3
    X = rng.normal(size=(row_count, 100 if layout == "wide" else 5)) + 0.5
    return sparse.csr_array(X * (rng.random(X.shape) < 0.7)) if layout == "mostly stored" else X


def create_matrix(backend, kernel, X):
    return backend.create_kernel_matrix(kernel, X, np.arange(X.shape[0]))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
@pytest.mark.parametrize("layout", ["narrow", "wide", "mostly stored", "sparse"])
def test_blocks_and_products_match_the_formula(backend, kernel, layout):
    X = make_samples(layout)
    new_X = make_samples(layout, 9, seed=1)
    K = kernel(to_dense(X))
    matrix = UncenteredKernelMatrix(create_matrix(backend, kernel, X))
    column_indices = np.arange(3, 70, 4)
    columns = matrix.select_rows(column_indices)
    coef = np.linspace(-1, 1, len(columns))
    atol = 1e-13 * np.abs(K).max()
    np.testing.assert_allclose(matrix.compute_block(columns), K[:, column_indices], rtol=0, atol=atol)
    np.testing.assert_allclose(matrix.compute_diagonal(), K.diagonal(), rtol=0, atol=atol)
    expected = K[:, column_indices] @ coef
    np.testing.assert_allclose(matrix.compute_product(columns, coef), expected, rtol=0, atol=10 * atol)
    np.testing.assert_allclose(matrix.compute_product(columns, coef, np.float32), expected, rtol=0, atol=1e8 * atol)
    new_block = matrix.bind_rows(new_X, np.arange(2, 9)).compute_block(matrix)
    np.testing.assert_allclose(new_block, kernel(to_dense(new_X)[2:], to_dense(X)), rtol=0, atol=atol)


def test_matrix_and_grouped_coefficients_match_the_dense_product(backend):
    X = make_samples("narrow")
    K = Radial(0.3)(X)
    matrix = create_matrix(backend, Radial(0.3), X)
    values = np.random.default_rng(0).normal(size=(2, 70))
    np.testing.assert_allclose(matrix.compute_product(matrix, values.T), K @ values.T, atol=1e-13)
    grouped = GroupedCoefficients(values, np.array([0, 30, 30, 70]), np.array([[0, 1], [0, 2], [1, 2]]), 3)
    dense_coef = np.zeros((70, 3))
    dense_coef[:30, :2] = values.T[:30]
    dense_coef[30:, 1:] = values.T[30:]
    np.testing.assert_allclose(matrix.compute_product(matrix, grouped), K @ dense_coef, atol=1e-13)
    result = matrix.compute_forward_backward_product(matrix, values.T, lambda rows, outputs: outputs * X[rows, :2])
    np.testing.assert_allclose(result, K @ (K @ values.T * X[:, :2]), atol=1e-12)
    assert not matrix.compute_matvec(np.zeros(70)).any()


@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1.0), (0.0, 1e7), (0.0, 1e-7)])
def test_offsets_and_units_outside_the_float16_range_lose_no_precision(backend, offset, unit):
    X = make_samples("narrow") * unit + offset
    kernel = Radial(0.3 / unit**2)
    layout = backend.create_row_layout(X, np.arange(70))
    matrix = layout.create_kernel_matrix(kernel)
    coef = np.linspace(-1, 1, 70)
    assert matrix.scale.is_float32_safe
    np.testing.assert_allclose(matrix.compute_block(matrix), kernel(X), atol=1e-13)
    np.testing.assert_allclose(matrix.compute_product(matrix, coef, np.float32), kernel(X) @ coef, atol=1e-5)
    weights = np.arange(70) % 3
    expected_variance = np.repeat(X - offset, weights, axis=0).var()
    assert layout.compute_moments(weights.astype(float)).variance == pytest.approx(expected_variance, rel=1e-10)


def test_distant_clusters_lose_no_precision(backend):
    X = make_samples("narrow", 60) + np.repeat([0, 1e9, -1e9], 20)[:, None]
    matrix = create_matrix(backend, Radial(0.3), X)
    np.testing.assert_allclose(matrix.compute_block(matrix), Radial(0.3)(X), atol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_decomposition_meets_the_tolerance_and_the_step_limit(backend, dtype):
    X, _, y = make_noisy_plane(20)
    problem = create_regression_problem(y, np.ones(20), 0.1)
    decomposition = backend.create_decomposition(create_matrix(backend, Radial(1), X), dtype, 2**28)
    task = DecompositionTask(problem, np.zeros(20), np.zeros(20), 1e-3, OPTIONS, SolverProgress())
    dual_coef = decomposition.run(task)
    assert check_optimality(problem, dual_coef, Radial(1)(X) @ dual_coef).violation <= 1.01e-3
    assert task.progress.step_count > 3
    limited = replace(task, options=replace(OPTIONS, max_steps=3), progress=SolverProgress())
    assert 0 < np.count_nonzero(decomposition.run(limited)) <= 6
    assert limited.progress.step_count == 3


def test_path_solves_every_fold_and_every_C(backend):
    X, labels, _ = make_noisy_plane(16)
    unit_problem = create_classification_problem(2.0 * labels - 1, np.ones(16))
    fold_weights = np.array([np.arange(16) % 4 != fold for fold in range(2)], float)
    path = PathProblem(unit_problem, fold_weights, np.array([0.1, 1.0]), StoppingCriteria(1e-2, 100, 1e-2))
    solution = backend.solve_path(create_matrix(backend, Radial(1), X), path, OPTIONS)
    for fold, C_index in np.ndindex(2, 2):
        dual_coef = solution.dual_coef[fold, C_index]
        problem = unit_problem.scale_bounds(fold_weights[fold] * path.C_values[C_index])
        kkt = check_optimality(problem, dual_coef, Radial(1)(X) @ dual_coef)
        assert kkt.violation <= 1.01e-2
        assert solution.intercepts[fold, C_index] == pytest.approx(kkt.intercept, abs=1e-5)


def test_nested_problems_return_in_order(backend):
    def solve_outer(outer, memory_budget):
        return backend.map_problems(lambda inner, _: (outer, inner), range(100), memory_budget)

    expected = [[(outer, inner) for inner in range(100)] for outer in range(5)]
    assert backend.map_problems(solve_outer, range(5), 2**28) == expected


@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_in_one_problem_reaches_the_caller(backend, error_type):
    def solve_inner(index, _):
        if index == 3:
            raise error_type("index 3")

    with pytest.raises(error_type, match="index 3"):
        backend.map_problems(lambda _, budget: backend.map_problems(solve_inner, range(5), budget), range(4), 2**28)


def test_a_pickled_back_end_names_the_same_device(backend):
    assert pickle.loads(pickle.dumps(backend)).device == backend.device
