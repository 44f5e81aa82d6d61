"""The CPU back end: selects a layout and a matrix class, and divides the threads among problems."""

from collections.abc import Callable, Sequence

import numpy as np

from gramfit.backends.base import Backend, CostModel, Decomposition, KernelMatrix
from gramfit.backends.centering import find_center, sample_rows
from gramfit.backends.cpu import dense_problems
from gramfit.backends.cpu.decomposition import CpuDecomposition
from gramfit.backends.cpu.dense_layout import DenseLayout
from gramfit.backends.cpu.kernel_cache import MIN_CACHED_ENTRY_COST, create_kernel_source
from gramfit.backends.cpu.kernel_matrix import CpuKernelMatrix
from gramfit.backends.cpu.layout import CpuLayout
from gramfit.backends.cpu.matrix_types import (
    LinearKernelMatrix,
    create_builtin_matrix,
    create_composite_matrix,
    create_function_matrix,
    create_precomputed_matrix,
)
from gramfit.backends.cpu.path import MAX_DENSE_PATH_SAMPLES, solve_path
from gramfit.backends.cpu.sparse_layout import SparseLayout, estimate_product_cost
from gramfit.kernels import Kernel, Precomputed, Scaled
from gramfit.kernels.standard import BinaryKernel, StandardKernel
from gramfit.qp.options import SolverOptions
from gramfit.qp.problem import DualProblem
from gramfit.qp.tasks import DenseSolution, PathProblem, PathSolution
from gramfit.utils.simd import get_padded_count
from gramfit.utils.threads import get_thread_count, map_in_threads
from gramfit.utils.typing import Floats, FloatType, Indices, Matrix

# Below this many multiply-adds, a problem's time is mostly spent in Python, which threads cannot share.
_MIN_CONCURRENT_FLOPS = 4e6
_LARGE_PROBLEM_SAMPLES = 4000
# A few more rows keep the columns of a buffer from mapping to the same cache sets.
_SPARE_BUFFER_ROWS = 8


def _require_cpu_matrix(matrix: KernelMatrix) -> CpuKernelMatrix:
    if not isinstance(matrix, CpuKernelMatrix):
        raise TypeError(f"Expected a kernel matrix of the CPU back end, got {type(matrix).__name__}.")
    return matrix


def _select_layout_type(X: Matrix, row_indices: Indices, center: Floats) -> type[CpuLayout]:
    """Return the layout that multiplies faster."""
    feature_count = len(center)
    if estimate_product_cost(feature_count, feature_count) <= feature_count:
        return SparseLayout
    sample = sample_rows(X, row_indices)
    stored_count = np.count_nonzero(sample != center) if isinstance(sample, np.ndarray) else sample.nnz
    stored_per_row = int(stored_count) // max(sample.shape[0], 1)
    return SparseLayout if estimate_product_cost(feature_count, stored_per_row) <= feature_count else DenseLayout


def _count_workers(problem_count: int, sample_count: float | None, entry_cost: float) -> int:
    """Return how many problems to solve at a time. The threads of each one work on its kernel values."""
    thread_count = get_thread_count()
    if sample_count is None:
        return max(min(thread_count, problem_count), 1)
    # One problem for each thread is most efficient, unless a few large ones would leave threads idle at the end.
    min_problem_count = thread_count * (3 if sample_count > _LARGE_PROBLEM_SAMPLES else 1)
    if problem_count >= min_problem_count and sample_count**2 * entry_cost > _MIN_CONCURRENT_FLOPS:
        return thread_count
    return 1


class CpuBackend(Backend):
    device = "cpu"
    cost_model = CostModel(
        is_batched=False,
        min_cached_entry_cost=MIN_CACHED_ENTRY_COST,
        max_dense_path_samples=MAX_DENSE_PATH_SAMPLES,
        min_constraint_generation_samples=100_000,
    )

    def __reduce__(self) -> str:
        return "CPU_BACKEND"

    def create_row_layout(self, X: Matrix, row_indices: Indices, center: Floats | None = None) -> CpuLayout:
        if center is None:
            center = find_center(X, row_indices)
        return _select_layout_type(X, row_indices, center)(X, row_indices, center, self._create_matrix_on_layout)

    def _create_matrix_on_layout(self, kernel: Kernel, layout: CpuLayout) -> CpuKernelMatrix:
        if isinstance(kernel, StandardKernel):
            return create_builtin_matrix(self, kernel, layout)
        if isinstance(kernel, BinaryKernel):
            operands = [self._create_matrix_on_layout(operand, layout) for operand in (kernel.left, kernel.right)]
            return create_composite_matrix(kernel, operands)
        if isinstance(kernel, Scaled):
            operand = self._create_matrix_on_layout(kernel.kernel, layout)
            return create_composite_matrix(kernel, [operand], kernel.factor)
        return create_function_matrix(self, kernel, layout.X, layout.row_indices)

    def create_kernel_matrix(
        self, kernel: Kernel, X: Matrix | None, row_indices: Indices, center: Floats | None = None
    ) -> KernelMatrix:
        if isinstance(kernel, Precomputed):
            return create_precomputed_matrix(self, kernel, X, row_indices)
        if X is None:
            raise ValueError(f"X is None, which only a precomputed kernel allows. Pass the samples for {kernel!r}.")
        if X.dtype == object:
            return create_function_matrix(self, kernel, X, row_indices)
        return self.create_row_layout(X, row_indices, center).create_kernel_matrix(kernel)

    def allocate_block(self, row_count: int, column_count: int, dtype: FloatType = np.float64) -> Floats:
        return np.empty((column_count, get_padded_count(row_count, dtype) + _SPARE_BUFFER_ROWS), dtype).T

    def create_decomposition(self, matrix: KernelMatrix, dtype: FloatType, memory_budget: int) -> Decomposition:
        cache_budget = 0 if isinstance(matrix, LinearKernelMatrix) else memory_budget  # it needs no kernel rows
        return CpuDecomposition(create_kernel_source(_require_cpu_matrix(matrix), dtype, cache_budget))

    def solve_path(self, matrix: KernelMatrix, path: PathProblem, options: SolverOptions) -> PathSolution:
        return solve_path(_require_cpu_matrix(matrix), path, options)

    def solve_dense_problems(
        self, matrix: KernelMatrix, problems: Sequence[DualProblem], tol: float
    ) -> list[DenseSolution | None]:
        return dense_problems.solve_dense_problems(_require_cpu_matrix(matrix), problems, tol)

    def solve_dense_class_pairs(
        self, matrix: KernelMatrix, class_indices: Sequence[Indices], bounds: Floats, tol: float, options: SolverOptions
    ) -> dict[tuple[int, int], tuple[Indices, DenseSolution]]:
        return dense_problems.solve_dense_class_pairs(_require_cpu_matrix(matrix), class_indices, bounds, tol, options)

    def map_problems[Problem, Result](
        self,
        solve: Callable[[Problem, int], Result],
        problems: Sequence[Problem],
        memory_budget: int,
        *,
        sample_count: float | None = None,
        entry_cost: float = 0.0,
        shares_cache: bool = False,
    ) -> list[Result]:
        worker_count = 1 if shares_cache else _count_workers(len(problems), sample_count, entry_cost)
        return map_in_threads(lambda problem: solve(problem, memory_budget // worker_count), problems, worker_count)


CPU_BACKEND = CpuBackend()
