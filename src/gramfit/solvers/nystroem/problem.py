"""The feature map of the Nyström solvers, their input and result, and their stopping rule.

The map is φ(x) = L⁻¹·k(landmarks, x), where LLᵀ is the kernel matrix of the landmarks.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from gramfit.backends.base import Backend, KernelMatrix
from gramfit.backends.centering import find_center
from gramfit.kernels import Kernel
from gramfit.linalg.lapack import (
    call_lapack,
    factorize_cholesky_with_jitter,
    factorize_pivoted_cholesky,
    invert_lower_triangular_in_place,
)
from gramfit.parallel.chunks import BottomKSample, ChunkSource, ChunkTask
from gramfit.utils.threads import generate_slices, map_in_threads
from gramfit.utils.typing import Floats, Indices, Matrix

# A landmark whose Cholesky pivot is below this fraction of the largest k(x, x) would add only rounding error.
_RELATIVE_PIVOT_TOL = 1e-10
_MAX_KERNEL_VALUE = 1e100
FEATURE_TASK_ROWS = 512

# The fit has stalled if this many passes leave more than this fraction of the duality gap.
_STALL_WINDOW_PASSES = 8
_STALL_GAP_RATIO = 0.9
TINY = 1e-300  # a floor for divisors

type StopReason = Literal["converged", "max_iter", "max_time", "stall"]


@dataclass(frozen=True, eq=False)
class Landmarks:
    """Samples under a kernel: the part of the basis that a pass needs, and that is sent to workers."""

    backend: Backend
    kernel: Kernel
    center: Floats
    X: Matrix

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached kernel matrix."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return int(self.X.shape[0])

    @cached_property
    def kernel_matrix(self) -> KernelMatrix:
        return self.backend.create_kernel_matrix(self.kernel, self.X, np.arange(len(self)), self.center)

    def compute_forward_backward_product(
        self, X: Matrix, coef: Floats, transform: Callable[[slice, Floats], Floats]
    ) -> Floats:
        """Return (Kᵀ @ transform(K @ coefᵀ))ᵀ for K = k(X, landmarks). `coef` has one row per output."""
        rows = self.kernel_matrix.bind_rows(X, np.arange(X.shape[0]))
        return rows.compute_forward_backward_product(self.kernel_matrix, np.ascontiguousarray(coef).T, transform).T


@dataclass(frozen=True, eq=False)
class NystroemBasis:
    """Linearly independent landmarks, and the factor that makes their features orthonormal."""

    landmarks: Landmarks
    inverse_factor: Floats  # L⁻¹, Fortran-ordered

    @classmethod
    def from_candidates(cls, backend: Backend, kernel: Kernel, X: Matrix) -> NystroemBasis:
        """Return the basis of those rows of X that pivoted Cholesky finds linearly independent."""
        center = find_center(X, np.arange(X.shape[0]))
        matrix = Landmarks(backend, kernel, center, X).kernel_matrix
        if not matrix.scale.max_abs_value < _MAX_KERNEL_VALUE:
            raise ValueError(
                f"The kernel values overflow: X contains values as large as {abs(X).max():.3g}. Scale the columns, "
                "for example with sklearn.preprocessing.StandardScaler, or decrease gamma or degree."
            )
        K = matrix.compute_block(matrix)
        pivot_tol = _RELATIVE_PIVOT_TOL * float(K.diagonal().max(initial=0))
        cholesky = factorize_pivoted_cholesky(K, pivot_tol, overwrite=True)
        if not cholesky.rank:  # a single feature that is always zero
            return cls(Landmarks(backend, kernel, center, X[:1]), np.zeros((1, 1), order="F"))
        inverse_factor = np.asfortranarray(cholesky.leading_block)
        invert_lower_triangular_in_place(inverse_factor)
        return cls(Landmarks(backend, kernel, center, X[cholesky.pivots]), inverse_factor)

    def __len__(self) -> int:
        return len(self.inverse_factor)

    @property
    def entry_cost(self) -> float:
        return self.landmarks.kernel_matrix.entry_cost

    def allocate_features(self, row_count: int) -> Floats:
        """Return a possibly padded buffer for `compute_features`. Page faults are slow, so callers reuse it."""
        return self.landmarks.backend.allocate_block(len(self) + 1, row_count).T

    def compute_features(self, X: Matrix, buffer: Floats) -> Floats:
        """Return the leading rows of `buffer`, each filled with [φ(x), 1] and then zeros."""
        landmark_count = len(self)
        landmarks = self.landmarks.kernel_matrix
        features = buffer[: X.shape[0]]
        constant_columns = np.eye(1, features.shape[1] - landmark_count)
        if landmarks.backend.cost_model.is_batched:
            rows = landmarks.bind_rows(X, np.arange(len(features)))
            features[:, :landmark_count] = rows.compute_product(landmarks, self.inverse_factor.T)
            features[:, landmark_count:] = constant_columns
            return features

        def fill_rows(row_slice: slice) -> None:
            rows = landmarks.bind_rows(X, np.arange(row_slice.start, row_slice.stop))
            block = landmarks.compute_block(rows, out=features[row_slice].T)
            call_lapack("dtrmm", b"L", b"L", b"N", b"N", *block.shape, 1.0, self.inverse_factor, block)
            features[row_slice, landmark_count:] = constant_columns

        map_in_threads(fill_rows, generate_slices(len(features), FEATURE_TASK_ROWS))
        return features

    def compute_kernel_coefficients(self, weights: Floats) -> Floats:
        """Convert [w, b] to [a, b] such that w·φ(x) = a·k(landmarks, x). Both have one row per output."""
        return np.column_stack([weights[:, :-1] @ self.inverse_factor, weights[:, -1]])

    def whiten_sums(self, kernel_sums: Floats) -> Floats:
        """Convert Σ β·[k(landmarks, x), 1] to Σ β·[φ(x), 1]. Both have one row per output."""
        return np.column_stack([kernel_sums[:, :-1] @ self.inverse_factor.T, kernel_sums[:, -1]])


@dataclass(frozen=True)
class NystroemProblem:
    """The training data of a fit on a basis, and the limits of that fit."""

    source: ChunkSource
    basis: NystroemBasis
    sample: BottomKSample  # uniform over the unique samples of `source`
    row_count: int  # of `source`
    total_weight: float  # of `source`
    tol: float
    memory_budget: int  # bytes for features
    max_passes: float
    deadline: float  # on the monotonic clock
    callback: Callable[[float], object]  # receives the violation after each pass
    is_file_backed: bool = False  # whether each pass parses the rows from files

    def run_pass[Result](self, task: ChunkTask[Result]) -> Result:
        result = self.source.map_reduce(task)
        assert result is not None  # the source has rows
        return result

    def select_sample(self, size: int) -> tuple[BottomKSample, float]:
        """Return about `size` samples, and the factor that scales their total weight to that of the source.

        A complete sample makes the solver's model exact, so it may exceed `size` by half.
        """
        sample = self.sample
        if not (sample.is_complete and len(sample) < 1.5 * size):
            sample = sample.select_smallest(size)
        return sample, 1.0 if sample.is_complete else self.total_weight / float(sample.rows.weights.sum())


class NystroemSolution(NamedTuple):
    weights: Floats  # [w, b] for each output
    primal: Floats  # for each output
    dual: Floats  # for each output
    violation: float
    pass_count: int
    reason: StopReason


def factorize_hessian(cross_product: Floats, scale: float, diagonal_shift: Floats) -> Floats:
    """Return the lower Cholesky factor of scale·cross_product + diag(diagonal_shift)."""
    try:
        return factorize_cholesky_with_jitter(cross_product, scale, diagonal_shift)
    except np.linalg.LinAlgError:
        raise ValueError(
            "The features overflow. Scale the columns and sample_weight, or decrease C, gamma or degree."
        ) from None


class ConvergenceMonitor:
    """Tracks the lowest primal and the highest dual objective of each output, and decides when to stop."""

    def __init__(self, problem: NystroemProblem, initial_weights: Floats, rounding_errors: Floats) -> None:
        """A duality gap below an output's entry in `rounding_errors` counts as converged."""
        self._problem = problem
        self._rounding_errors = np.maximum(rounding_errors, TINY)
        self._weights = initial_weights.copy()
        self._primal = np.full(len(initial_weights), np.inf)
        self._dual = np.full(len(initial_weights), -np.inf)
        self._gap_history: list[float] = []

    @property
    def violations(self) -> Floats:
        """The relative duality gap of each output."""
        gaps = np.clip(self._primal - self._dual, 0, self._primal)  # the optimum is not negative
        return gaps / np.maximum(self._primal, self._rounding_errors / self._problem.tol)

    def has_stalled(self, pass_count: int, gap_ratio: float) -> bool:
        """Return whether the last `pass_count` passes left more than `gap_ratio` of the gap."""
        history = self._gap_history
        return len(history) > pass_count and history[-1] > gap_ratio * history[-1 - pass_count]

    def record_pass(self, outputs: Indices, weights: Floats, primal: Floats, dual: Floats) -> NystroemSolution | None:
        """Record the objectives of `weights` for some outputs. Return the solution if the fit should stop."""
        if not math.isfinite(primal.sum() + dual.sum()):
            raise ValueError(
                "The objective overflows. Scale the columns, y and sample_weight, or decrease gamma or degree."
            )
        is_improved = primal < self._primal[outputs]
        self._weights[outputs[is_improved]] = weights[is_improved]
        self._primal[outputs[is_improved]] = primal[is_improved]
        self._dual[outputs] = np.maximum(self._dual[outputs], dual)
        violations = self.violations
        self._gap_history.append(float((self._primal - self._dual)[violations > self._problem.tol].sum()))
        violation = float(violations.max())
        self._problem.callback(violation)
        reason = self._get_stop_reason(violation)
        if reason is None:
            return None
        pass_count = len(self._gap_history)
        return NystroemSolution(self._weights, self._primal, np.maximum(self._dual, 0), violation, pass_count, reason)

    def _get_stop_reason(self, violation: float) -> StopReason | None:
        if violation <= self._problem.tol:
            return "converged"
        if len(self._gap_history) >= self._problem.max_passes:
            return "max_iter"
        if time.monotonic() >= self._problem.deadline:
            return "max_time"
        if self.has_stalled(_STALL_WINDOW_PASSES, _STALL_GAP_RATIO):
            return "stall"
        return None
