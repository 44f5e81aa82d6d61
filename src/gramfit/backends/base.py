"""The interface of a back end. Arguments and results are host arrays; the samples stay on the device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from gramfit.backends.cholesky import CholeskyFactor, PanelCholesky
from gramfit.kernels import Kernel
from gramfit.kernels.resolution import ValueMoments
from gramfit.qp.options import SolverOptions
from gramfit.qp.problem import DualProblem
from gramfit.qp.tasks import DecompositionTask, DenseSolution, PathProblem, PathSolution
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Floats, FloatType, Indices, Matrix


class KernelScale(NamedTuple):
    """The magnitude of a kernel's values on a set of samples."""

    max_abs_value: float  # bounds every intermediate value; inf or NaN on overflow
    mean_diagonal: float  # approximately the mean of k(x, x)
    is_float32_safe: bool  # whether the back end's single precision has the range and the digits to make progress


class GroupedCoefficients(NamedTuple):
    """A coefficient matrix in which each group of consecutive samples contributes to a few outputs only.

    For a sample j in group g, `values[r, j]` is its coefficient for the output `output_indices[g, r]`.
    In a one-vs-one model, the groups are the classes and the outputs are the class pairs.
    """

    values: Floats  # (coefficients_per_sample, sample_count), C-ordered
    group_starts: Indices  # (group_count + 1,)
    output_indices: Indices  # (group_count, coefficients_per_sample), unique within a row
    output_count: int


class KernelMatrix(ABC):
    """Samples under a kernel. Solvers see blocks and products, never the whole matrix.

    Polynomial kernels, also inside a sum, are centered in feature space: see `get_centering_terms`.
    `columns` is always a matrix derived from the same one by `select_rows` or `bind_rows`.
    """

    __slots__ = ()

    backend: Backend
    kernel: Kernel
    scale: KernelScale
    entry_cost: float  # the time for one kernel value, in multiply-adds of the host

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select_rows(self, indices: Indices | slice) -> Self:
        """Return the matrix of some of these samples, without copying them."""

    @abstractmethod
    def bind_rows(self, X: Matrix, row_indices: Indices) -> Self:
        """Return the matrix of the new samples `X[row_indices]`, with the same kernel and center."""

    @abstractmethod
    def compute_block(self, columns: Self, dtype: FloatType = np.float64, out: Floats | None = None) -> Floats:
        """Return the values k(self[i], columns[j]), of shape (len(self), len(columns)), with contiguous columns.

        `out` is a buffer from `Backend.allocate_block` with at least that shape. The result is then its leading
        block, and the rest of those columns is undefined.
        """

    @abstractmethod
    def compute_product(
        self, columns: Self, coef: Floats | GroupedCoefficients, dtype: FloatType = np.float64
    ) -> Floats:
        """Return K(self, columns) @ coef in float64, from kernel values of precision `dtype`.

        `coef` has shape (len(columns),) or (len(columns), output_count), and the result has the same number of
        dimensions, with contiguous columns. If `columns is self`, a back end may compute each pair only once.
        """

    def compute_matvec(self, coef: Floats) -> Floats:
        """Return K(self, self) @ coef in float64, skipping the zeros of the vector `coef`."""
        support = coef.nonzero()[0]
        return self.compute_product(self.select_rows(support), coef[support])

    def compute_forward_backward_product(
        self, columns: Self, coef: Floats, transform: Callable[[slice, Floats], Floats]
    ) -> Floats:
        """Return Kᵀ @ transform(K @ coef) in float64, where K = K(self, columns) and `coef` has two dimensions.

        `transform(row_slice, values)` maps those rows of K @ coef to as many rows of weights. A back end calls it on
        disjoint slices, possibly from several threads, so that each kernel value can serve both products.
        """
        weights = transform(slice(0, len(self)), self.compute_product(columns, coef))
        return columns.compute_product(self, weights)

    def compute_diagonal(self) -> Floats:
        """Return k(x, x) for each sample, in float64."""
        blocks = map(self.select_rows, generate_slices(len(self), 64))
        return np.concatenate([block.compute_block(block).diagonal().copy() for block in blocks])

    def get_centering_terms(self) -> tuple[Floats, float]:
        """Return a and s such that the uncentered kernel is K[i, j] + a[i] + a[j] + s."""
        return np.zeros(len(self)), 0.0

    def get_layout(self) -> tuple[RowLayout, Indices] | None:
        """Return the layout of a built-in kernel's samples and their indices in it, for explicit feature maps."""
        return None


class RowLayout(ABC):
    """Samples minus a center, stored as the back end needs them. One layout serves every kernel."""

    center: Floats
    entry_cost: float  # as in `KernelMatrix`, for a radial kernel

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def create_kernel_matrix(self, kernel: Kernel) -> KernelMatrix:
        """Return the matrix of all these samples. Raise ValueError if the back end cannot evaluate `kernel`."""

    @abstractmethod
    def compute_moments(self, weights: Floats) -> ValueMoments:
        """Return the weighted moments of all uncentered values, for `gamma="scale"`; not finite on overflow."""

    @abstractmethod
    def get_centered_rows(self, indices: Indices) -> Matrix:
        """Return samples minus the center on the host, dense or CSR."""


class OutputEstimate(NamedTuple):
    outputs: Floats  # Kβ
    error_bounds: Floats  # proven for each output


class Decomposition(ABC):
    """Runs the decomposition method on one kernel matrix. Successive tasks share its cached kernel values."""

    dtype: FloatType

    @abstractmethod
    def run(self, task: DecompositionTask) -> Floats:
        """Return improved dual coefficients, and add the steps and their cost to `task.progress`."""

    def estimate_outputs(self, dual_coef: Floats) -> OutputEstimate | None:
        """Return Kβ with error bounds, if cached values make that much cheaper than a float64 product."""
        return None


@dataclass(frozen=True)
class CostModel:
    """The properties of a back end by which solvers and searches choose among methods."""

    # Whether all problems of `map_problems` advance together, so that a warm start is worth less than concurrency.
    is_batched: bool
    # From this `entry_cost` on, kernel rows are cached, and problems on one matrix gain from running in sequence.
    min_cached_entry_cost: float
    # Up to this many samples, `solve_path` works on the whole kernel matrix at once.
    max_dense_path_samples: int
    # From this many samples on, constraint generation from a subsample is tried first.
    min_constraint_generation_samples: float


class Backend(ABC):
    """A device that computes kernel values. Instances are stateless, and pickle by `device`."""

    device: str
    cost_model: CostModel

    def check_kernel(self, kernel: Kernel) -> None:  # noqa: B027
        """Raise ValueError if this back end cannot evaluate `kernel`."""

    def load_samples(self, X: Any) -> Any:
        """Return unvalidated input as a `DeviceMatrix` if the device can hold it as it is, and otherwise unchanged."""
        return X

    @abstractmethod
    def create_row_layout(self, X: Matrix, row_indices: Indices, center: Floats | None = None) -> RowLayout:
        """Return the layout of `X[row_indices]`. The default center is `centering.find_center` of those rows."""

    @abstractmethod
    def create_kernel_matrix(
        self, kernel: Kernel, X: Matrix | None, row_indices: Indices, center: Floats | None = None
    ) -> KernelMatrix:
        """Return the matrix of `X[row_indices]` under any kernel, or raise ValueError if it is not supported.

        X may hold arbitrary objects for a `Custom` kernel. For a `Precomputed` kernel it holds the training matrix,
        or is None in a fitted model, whose support vectors are only ever the `columns` of a product.
        """

    def allocate_block(self, row_count: int, column_count: int, dtype: FloatType = np.float64) -> Floats:
        """Return a reusable `out` buffer for `KernelMatrix.compute_block`, with at least `row_count` rows.

        A slice of its columns is also a valid buffer. A slice of its rows is not.
        """
        return np.empty((row_count, column_count), dtype, order="F")

    def factorize_cholesky(
        self, matrix: KernelMatrix, diagonal_shift: Floats, dtype: FloatType = np.float64, relative_jitter: float = 0.0
    ) -> CholeskyFactor:
        """Factorize K + diag(diagonal_shift + relative_jitter·|diag K|), or raise LinAlgError if it is indefinite."""
        return PanelCholesky(matrix, diagonal_shift, dtype, relative_jitter)

    def solve_dense_problems(
        self, matrix: KernelMatrix, problems: Sequence[DualProblem], tol: float
    ) -> list[DenseSolution | None]:
        """Solve problems with Σβ = 0 on one whole kernel matrix, if it is so small that overhead would dominate.

        None stands for a problem that was not solved, which the caller then passes to `map_problems`.
        """
        return [None] * len(problems)

    def solve_dense_class_pairs(
        self, matrix: KernelMatrix, class_indices: Sequence[Indices], bounds: Floats, tol: float, options: SolverOptions
    ) -> dict[tuple[int, int], tuple[Indices, DenseSolution]]:
        """Like `solve_dense_problems`, for the classification problem of each pair of classes, with α ≤ `bounds`.

        It maps each pair that was solved to the indices of its support vectors, and to the solution restricted to
        them. The first class of a pair is the positive one.
        """
        return {}

    @abstractmethod
    def create_decomposition(self, matrix: KernelMatrix, dtype: FloatType, memory_budget: int) -> Decomposition:
        """Return a decomposition method that uses kernel values of precision `dtype`."""

    @abstractmethod
    def solve_path(self, matrix: KernelMatrix, path: PathProblem, options: SolverOptions) -> PathSolution:
        """Solve a problem for every fold and every value of C."""

    @abstractmethod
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
        """Return `solve(problem, problem_memory_budget)` for a batch of independent problems, in order.

        Callers pass all the class pairs, folds or candidates that they have, and calls may be nested. The CPU divides
        its threads and `memory_budget` among the problems. A GPU merges their decompositions into shared launches.

        `sample_count` and `entry_cost` describe a typical problem, if known. `shares_cache` says that the problems use
        one `Decomposition`, so a back end with a kernel cache must solve them in sequence.
        """
