"""Kernel values and products of the CPU back end, in every layout and precision, against their formulas."""

import pickle
import threading

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from gramfit.backends import get_backend
from gramfit.backends.base import Backend, GroupedCoefficients, KernelMatrix
from gramfit.backends.centering import UncenteredKernelMatrix
from gramfit.backends.cholesky import compute_low_rank_factor
from gramfit.backends.cpu.dense_layout import DenseLayout, DifferenceLayout
from gramfit.backends.cpu.kernel_cache import CachedKernelSource
from gramfit.backends.cpu.matrix_types import BuiltinKernelMatrix
from gramfit.backends.cpu.sparse_layout import SparseLayout
from gramfit.kernels import Linear, Polynomial, Radial, Sigmoid
from gramfit.kernels.standard import compute_centered_features, count_centered_features
from gramfit.qp.problem import create_classification_problem
from gramfit.utils.threads import get_thread_count, use_threads

BACKEND = get_backend("cpu")
KERNELS = [Radial(0.3), Linear(), Polynomial(3, gamma=0.2), Polynomial(4, gamma=0.1, coef0=0), Sigmoid(0.1, -0.5)]


@pytest.fixture(autouse=True)
def use_two_threads():
    with use_threads(2):
        yield


def make_samples(row_count=300, feature_count=7):
    rng = np.random.default_rng(1)
    shape = (row_count, feature_count)
    return (rng.normal(size=shape) + 0.5) * (rng.random(shape) < np.linspace(0.2, 1, feature_count))


def create_layout(X, layout_type, center=None):
    return BACKEND.create_row_layout(X, np.arange(X.shape[0]), center).convert_to(layout_type)


def create_matrix(kernel, X, layout_type=SparseLayout):
    matrix = create_layout(X, layout_type).create_kernel_matrix(kernel)
    assert type(matrix.layout) is layout_type
    return matrix


def compute_expected_matrix(kernel, X, center=None):
    if isinstance(kernel, Radial):
        return np.exp(-kernel.gamma * cdist(X, X, "sqeuclidean"))
    if isinstance(kernel, Sigmoid):
        return np.tanh(kernel.gamma * X @ X.T + kernel.coef0)
    X = np.vstack([X, center])
    K = (kernel.gamma * X @ X.T + kernel.coef0) ** kernel.degree
    return K[:-1, :-1] - K[:-1, -1:] - K[-1:, :-1] + K[-1, -1]


def make_grouped_coefficients(group_sizes, coefficients_per_sample, output_count):
    """Return the coefficients in grouped form, and as a dense matrix."""
    rng = np.random.default_rng(0)
    groups = np.arange(len(group_sizes)).repeat(group_sizes)
    values = rng.uniform(-1, 1, (coefficients_per_sample, len(groups)))
    values[rng.random(values.shape) < 0.3] = 0
    output_indices = np.array([rng.permutation(output_count)[:coefficients_per_sample] for _ in group_sizes])
    dense = np.zeros((len(groups), output_count))
    dense[np.arange(len(groups))[:, None], output_indices[groups]] = values.T
    return GroupedCoefficients(values, np.cumsum([0, *group_sizes]), output_indices, output_count), dense


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("layout_type", [SparseLayout, DenseLayout])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_blocks_and_products_match_the_formula(kernel, layout_type, container, dtype, tolerance):
    X = make_samples()
    matrix = create_matrix(kernel, container(X), layout_type)
    K = compute_expected_matrix(kernel, X, matrix.layout.center)
    indices = np.arange(5, 300, 7)
    columns = matrix.select_rows(indices)
    tolerance *= np.abs(K).max()
    np.testing.assert_allclose(matrix.compute_block(columns, dtype), K[:, indices], rtol=0, atol=tolerance)
    coef = np.linspace(-1, 1, len(indices)).astype(dtype)
    expected = coef @ K[indices]
    np.testing.assert_allclose(matrix.compute_product(columns, coef, dtype), expected, rtol=0, atol=10 * tolerance)
    total = np.ones(300)
    matrix.add_product(columns, coef, total)
    np.testing.assert_allclose(total, 1 + expected, rtol=0, atol=10 * tolerance)


@pytest.mark.parametrize("row_count", [0, 1, 17, 260])
@pytest.mark.parametrize(
    ("group_sizes", "coefficients_per_sample", "output_count"),
    [([600, 500], 1, 1), ([300, 0, 790, 10], 3, 6), ([300, 0, 800], 8, 12), ([1100], 4, 4)],
    ids=["one output", "one-vs-one", "several models", "one group"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12)])
def test_products_with_a_coefficient_matrix(
    row_count, group_sizes, coefficients_per_sample, output_count, dtype, tolerance
):
    X = make_samples(1400)
    columns = create_matrix(Radial(0.3), X[:1100])
    rows = columns.bind_rows(X, np.arange(1100, 1100 + row_count))
    grouped, dense = make_grouped_coefficients(group_sizes, coefficients_per_sample, output_count)
    expected = compute_expected_matrix(Radial(0.3), X)[1100 : 1100 + row_count, :1100] @ dense
    for coef in grouped, dense:
        product = rows.compute_product(columns, coef, dtype)
        assert (product.shape, product.dtype) == (expected.shape, np.float64)
        assert product.flags.f_contiguous
        np.testing.assert_allclose(product, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("layout_type", "feature_count"), [(SparseLayout, 7), (DenseLayout, 90)])
def test_forward_backward_product_transforms_each_row_once(layout_type, feature_count):
    X = make_samples(2300, feature_count)
    kernel = Radial(1 / feature_count)
    matrix = create_matrix(kernel, X, layout_type)
    columns = matrix.select_rows(slice(700))
    K = compute_expected_matrix(kernel, X)[:, :700]
    coef = np.random.default_rng(0).normal(size=(700, 2))
    row_weights = np.linspace(0, 1, 2300)[:, None]

    def transform_values(rows, values):
        return np.hstack([np.tanh(values), values[:, :1]]) * row_weights[rows]

    expected = K.T @ transform_values(slice(None), K @ coef)
    product = matrix.compute_forward_backward_product(columns, coef, transform_values)
    np.testing.assert_allclose(product, expected, rtol=0, atol=1e-9)
    default = KernelMatrix.compute_forward_backward_product(matrix, columns, coef, transform_values)
    np.testing.assert_allclose(default, expected, rtol=0, atol=1e-9)
    with use_threads(1):
        assert np.array_equal(matrix.compute_forward_backward_product(columns, coef, transform_values), product)


@pytest.mark.parametrize(
    "kernel", [Polynomial(3, gamma=0.2), 2 * Linear() + Radial(0.3), Linear() * Polynomial(2)], ids=repr
)
def test_uncentered_matrix_has_the_values_of_the_kernel(kernel):
    X = make_samples(100) + 1
    columns = UncenteredKernelMatrix(BACKEND.create_kernel_matrix(kernel, X, np.arange(60)))
    rows = columns.bind_rows(X, np.arange(60, 100))
    K = kernel(X[60:], X[:60])
    tolerance = 1e-13 * np.abs(K).max()
    grouped, dense = make_grouped_coefficients([20, 30, 10], 2, 3)
    np.testing.assert_allclose(rows.compute_block(columns), K, rtol=0, atol=tolerance)
    np.testing.assert_allclose(rows.compute_diagonal(), kernel(X[60:]).diagonal(), rtol=0, atol=tolerance)
    for coef, expected in (grouped, K @ dense), (dense, K @ dense), (dense[:, 0], K @ dense[:, 0]):
        np.testing.assert_allclose(rows.compute_product(columns, coef), expected, rtol=0, atol=10 * tolerance)


def test_block_is_written_to_an_allocated_buffer_and_other_buffers_are_rejected():
    X = make_samples(70)
    matrix = create_matrix(Radial(0.3), X)
    columns = matrix.select_rows(slice(5))
    buffer = BACKEND.allocate_block(70, 9)
    block = matrix.compute_block(columns, out=buffer[:, 2:])
    np.testing.assert_allclose(block, compute_expected_matrix(Radial(0.3), X)[:, :5], atol=1e-14)
    assert np.array_equal(buffer[:70, 2:7], block)
    for invalid in buffer[:70], buffer[:, :4], np.ascontiguousarray(buffer), BACKEND.allocate_block(70, 9, np.float32):
        with pytest.raises(ValueError, match="allocate_block"):
            matrix.compute_block(columns, out=invalid)


@pytest.mark.parametrize(("dtype", "min_exponent"), [(np.float32, -40), (np.float64, -400)])
def test_exponential_keeps_its_relative_accuracy(dtype, min_exponent):
    X = np.sqrt(-np.linspace(min_exponent, 0, 2001))[::-1, None].copy()
    matrix = create_layout(X, SparseLayout, np.zeros(1)).create_kernel_matrix(Radial(np.log(2)))
    exponents = matrix.terms.astype(dtype).astype(float)
    values = matrix.compute_block(matrix.select_rows(slice(1)), dtype)[:, 0]
    np.testing.assert_allclose(values, np.exp2(exponents), rtol=3 * np.finfo(dtype).eps)


def test_distant_samples_keep_their_precision():
    X = make_samples() + np.repeat([0, 1e9, -1e9], 100)[:, None]
    matrix = BACKEND.create_kernel_matrix(Radial(0.3), X, np.arange(300))
    assert type(matrix.layout) is DifferenceLayout
    assert not matrix.scale.is_float32_safe
    np.testing.assert_allclose(matrix.compute_block(matrix), compute_expected_matrix(Radial(0.3), X), atol=1e-14)


def test_very_wide_sparse_samples():
    X = sparse.random_array((400, 5000), density=0.002, rng=0, format="csr")
    matrix = create_matrix(Radial(0.3), X)
    expected = compute_expected_matrix(Radial(0.3), X.toarray())
    np.testing.assert_allclose(matrix.compute_block(matrix), expected, atol=1e-14)


def test_standardized_indicators_get_the_sparse_layout():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(500, 200))
    indicators = np.where(rng.random((500, 200)) < 0.05, 3.8, -0.2)
    layout_types = [type(BACKEND.create_row_layout(X, np.arange(500))) for X in (noise, indicators)]
    assert layout_types == [DenseLayout, SparseLayout]


@pytest.mark.parametrize("layout_type", [SparseLayout, DenseLayout])
def test_moments_are_accurate_despite_an_offset(layout_type):
    X = make_samples() + 1e9
    weights = np.arange(300) % 3
    deviations = np.repeat(X - 1e9, weights, axis=0)
    moments = create_layout(X, layout_type).compute_moments(weights.astype(float))
    assert moments.total_weight == 300
    assert moments.mean - 1e9 == pytest.approx(deviations.mean(), abs=1e-6)
    assert moments.variance == pytest.approx(deviations.var(), rel=1e-10)


@pytest.mark.parametrize("kernel", KERNELS[1:4], ids=repr)
def test_explicit_features_reproduce_the_kernel(kernel):
    X = make_samples(40, 4)
    center = X.mean(axis=0)
    centered_features, center_features = compute_centered_features(kernel, X - center, center)
    assert centered_features.shape[1] == count_centered_features(kernel, 4)
    features = centered_features + center_features
    expected = (kernel.gamma * X @ X.T + kernel.coef0) ** kernel.degree
    np.testing.assert_allclose(features @ features.T, expected, atol=1e-12)


@pytest.mark.parametrize("slot_count", [40, 300])
def test_cache_returns_the_same_values_under_eviction_and_shrinking(slot_count):
    rng = np.random.default_rng(0)
    X = make_samples()
    cache = CachedKernelSource(create_matrix(Radial(0.3), X, DenseLayout), np.float64, slot_count)
    K = compute_expected_matrix(Radial(0.3), X)
    for active in np.arange(300), np.arange(0, 300, 2), np.arange(0, 300, 6), np.arange(300):
        cache.set_active_indices(active)
        for size in 7, 45, 30:
            working_set = np.sort(rng.choice(len(active), size, replace=False))
            samples = active[working_set]
            block = cache.compute_block(working_set)[:, :size]
            np.testing.assert_allclose(block, K[np.ix_(samples, samples)], atol=1e-14)
            changes = rng.normal(size=size)
            gradient = np.zeros(len(active))
            cache.update_gradient(working_set, changes, gradient)
            np.testing.assert_allclose(gradient, changes @ K[np.ix_(samples, active)], atol=1e-13)


@pytest.mark.parametrize("gamma", [0.001, 0.05, 5])
def test_error_bound_covers_the_float32_estimate(gamma):
    X = make_samples(feature_count=150)
    dual_coef = np.random.default_rng(0).normal(size=300) * (np.arange(300) % 2)
    decomposition = BACKEND.create_decomposition(create_matrix(Radial(gamma), X, DenseLayout), np.float32, 2**24)
    outputs, error_bounds = decomposition.estimate_outputs(dual_coef)
    errors = np.abs(outputs - compute_expected_matrix(Radial(gamma), X) @ dual_coef)
    assert errors.max() > 0
    assert (errors <= error_bounds).all()


@pytest.mark.parametrize(
    ("kernel", "dtype", "memory_budget"),
    [(Polynomial(2), np.float32, 2**24), (Radial(0.05), np.float64, 2**24), (Radial(0.05), np.float32, 0)],
    ids=["no error bound", "float64", "no cache"],
)
def test_outputs_are_not_estimated_without_cached_radial_float32_rows(kernel, dtype, memory_budget):
    matrix = create_matrix(kernel, make_samples(feature_count=150), DenseLayout)
    assert BACKEND.create_decomposition(matrix, dtype, memory_budget).estimate_outputs(np.ones(300)) is None


@pytest.mark.parametrize(("layout_type", "feature_count"), [(SparseLayout, 7), (DenseLayout, 7), (DenseLayout, 600)])
def test_cache_that_fills_quickly_computes_the_remaining_rows_by_symmetry(layout_type, feature_count, monkeypatch):
    X = make_samples(900, feature_count)
    kernel = Radial(1 / feature_count)
    cache = CachedKernelSource(create_matrix(kernel, X, layout_type), np.float32, 900)
    K = compute_expected_matrix(kernel, X)
    cache.update_gradient(np.arange(0, 900, 7), np.ones(129), np.zeros(900))
    np.testing.assert_allclose(cache.compute_block(np.arange(5))[:, :5], K[:5, :5], atol=1e-6)
    monkeypatch.setattr(BuiltinKernelMatrix, "fill_padded_block", None)  # no further value may be computed
    np.testing.assert_allclose(cache.compute_block(np.arange(900))[:, :900], K, atol=1e-6)


def test_symmetric_product_and_factorizations():
    X = make_samples(1500, 2)
    matrix = create_matrix(Radial(0.3), X, DenseLayout)
    K = compute_expected_matrix(Radial(0.3), X)
    B = np.random.default_rng(0).normal(size=(1500, 2))
    np.testing.assert_allclose(matrix.compute_product(matrix, B[:, 0]), K @ B[:, 0], atol=1e-11)
    cholesky = BACKEND.factorize_cholesky(matrix, np.ones(1500))
    shifted = K + np.eye(1500)
    np.testing.assert_allclose(shifted @ cholesky.solve(B), B, atol=1e-10)
    np.testing.assert_allclose(cholesky.compute_inverse_diagonal(), np.linalg.inv(shifted).diagonal(), atol=1e-10)
    with pytest.raises(np.linalg.LinAlgError):
        BACKEND.factorize_cholesky(matrix, np.full(1500, -0.5))
    factor = compute_low_rank_factor(matrix, matrix.scale.max_abs_value, 400)
    np.testing.assert_allclose(factor @ factor.T, K, atol=1e-11)
    assert compute_low_rank_factor(matrix, matrix.scale.max_abs_value, 20) is None


def test_dense_batch_solves_only_small_problems():
    X = make_samples(600)
    signs = np.where(X[:, -1] > 0.5, 1.0, -1.0)
    matrix = create_matrix(Radial(0.3), X)
    assert BACKEND.solve_dense_problems(matrix, [create_classification_problem(signs, np.ones(600))], 1e-6) == [None]
    small = matrix.select_rows(slice(100))
    problems = [create_classification_problem(signs[:100], np.full(100, C)) for C in (0.5, 5.0)]
    assert Backend.solve_dense_problems(BACKEND, small, problems, 1e-6) == [None, None]
    K = compute_expected_matrix(Radial(0.3), X[:100])
    for problem, solution in zip(problems, BACKEND.solve_dense_problems(small, problems, 1e-6), strict=True):
        np.testing.assert_allclose(solution.outputs, K @ solution.dual_coef, atol=1e-12)
        free_indices = problem.find_free_indices(solution.dual_coef)
        assert 0 < solution.kkt.free_count == len(free_indices)
        margins = problem.y * (solution.outputs + solution.kkt.intercept)
        np.testing.assert_allclose(margins[free_indices], 1, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "worker_count"),
    [
        ({}, 2),
        ({"shares_cache": True}, 1),
        ({"sample_count": 1000, "entry_cost": 20}, 2),
        ({"sample_count": 100, "entry_cost": 20}, 1),
        ({"sample_count": 10_000, "entry_cost": 20}, 1),
    ],
    ids=["default", "shared cache", "medium problems", "tiny problems", "few large problems"],
)
def test_map_problems_divides_threads_and_memory(options, worker_count):
    barrier = threading.Barrier(worker_count, timeout=60)

    def describe_problem(problem, memory_budget):
        barrier.wait()
        return problem, memory_budget, get_thread_count()

    expected = [(problem, 1000 // worker_count, 2 // worker_count) for problem in range(4)]
    assert BACKEND.map_problems(describe_problem, range(4), 1000, **options) == expected


def test_backend_unpickles_to_the_same_instance():
    assert pickle.loads(pickle.dumps(BACKEND)) is BACKEND
