"""Cholesky factorizations on the host that read a kernel matrix block by block, for any back end."""

from __future__ import annotations

from typing import Protocol, Self

import numpy as np

from gramfit.linalg.lapack import call_lapack, factorize_pivoted_cholesky
from gramfit.utils.threads import MIN_THREAD_FLOPS, generate_slices, map_in_threads
from gramfit.utils.typing import Floats, FloatType, Indices

_PANEL_WIDTH = 512
_MAX_PIVOTS_PER_ITERATION = 96
_LOW_RANK_TASK_ROWS = 2048
# A residual of k(x, x) below this fraction of it is rounding error.
_MIN_RELATIVE_RESIDUAL = 1e-14


class BlockMatrix(Protocol):
    """The methods of `KernelMatrix` that a factorization uses."""

    def __len__(self) -> int: ...

    def select_rows(self, indices: Indices | slice) -> Self: ...

    def compute_block(self, columns: Self, dtype: FloatType = ...) -> Floats: ...

    def compute_diagonal(self) -> Floats: ...


class CholeskyFactor(Protocol):
    """L with LLᵀ = K + a diagonal matrix."""

    def solve(self, right_hand_sides: Floats) -> Floats:
        """Return (LLᵀ)⁻¹ @ right_hand_sides in float64, for a vector or a matrix."""

    def compute_inverse_diagonal(self) -> Floats:
        """Return the diagonal of (LLᵀ)⁻¹."""


class PanelCholesky:
    """A `CholeskyFactor` stored as panels of columns that start on the diagonal.

    Unlike one LAPACK call, it needs only half of the matrix, runs in our threads and can be interrupted.
    """

    def __init__(self, matrix: BlockMatrix, diagonal_shift: Floats, dtype: FloatType, relative_jitter: float) -> None:
        size = len(matrix)
        self._column_slices = generate_slices(size, _PANEL_WIDTH)
        self._dtype = dtype
        self._prefix = "s" if dtype is np.float32 else "d"
        self._one = dtype(1)
        self._max_threads = None if size**3 > 10 * MIN_THREAD_FLOPS else 1

        def compute_panel(columns: slice) -> Floats:
            K = matrix.select_rows(slice(columns.start, size)).compute_block(matrix.select_rows(columns), dtype)
            K[np.diag_indices(K.shape[1])] += diagonal_shift[columns] + relative_jitter * np.abs(K.diagonal())
            return K

        self._panels = map_in_threads(compute_panel, self._column_slices, self._max_threads)
        for index in range(len(self._panels)):
            self._eliminate_panel(index)

    def _call_routine(self, name: str, *arguments: object) -> None:
        call_lapack(self._prefix + name, *arguments)

    def _eliminate_panel(self, index: int) -> None:
        one = self._one
        panel = self._panels[index]
        width = panel.shape[1]
        info = np.zeros(1, np.intc)
        self._call_routine("potrf", b"L", width, panel, info)
        if info[0]:
            raise np.linalg.LinAlgError("The kernel matrix is not positive definite.")

        def solve_rows(rows: slice) -> None:
            block = panel[width:][rows]
            self._call_routine("trsm", b"R", b"L", b"T", b"N", len(block), width, one, panel, block)

        def update_panel(later_index: int) -> None:
            target = self._panels[later_index]
            L = panel[(later_index - index) * _PANEL_WIDTH :]
            target_width = target.shape[1]
            self._call_routine("syrk", b"L", b"N", target_width, width, -one, L, one, target)
            if len(target) > target_width:
                below = target[target_width:]
                self._call_routine("gemm", b"N", b"T", *below.shape, width, -one, L[target_width:], L, one, below)

        map_in_threads(solve_rows, generate_slices(len(panel) - width, _PANEL_WIDTH), self._max_threads)
        map_in_threads(update_panel, range(index + 1, len(self._panels)), self._max_threads)

    def _substitute_forward(self, B: Floats, first_panel: int) -> None:
        """Replace the Fortran-ordered B by L⁻¹B, for the trailing submatrix of L from `first_panel`."""
        one = self._one
        for panel in self._panels[first_panel:]:
            width = panel.shape[1]
            trailing = B[len(B) - len(panel) :]
            below = trailing[width:]
            self._call_routine("trsm", b"L", b"L", b"N", b"N", width, B.shape[1], one, panel, trailing)
            if len(below) and B.shape[1] == 1:
                below -= panel[width:] @ trailing[:width]
            elif len(below):
                self._call_routine("gemm", b"N", b"N", *below.shape, width, -one, panel[width:], trailing, one, below)

    def solve(self, right_hand_sides: Floats) -> Floats:
        # Scaling keeps the values within the range of float32.
        scale = np.abs(right_hand_sides).max(axis=0) + np.finfo(np.float64).tiny
        B: Floats = np.array((right_hand_sides / scale).reshape(len(right_hand_sides), -1), self._dtype, order="F")
        self._substitute_forward(B, 0)
        for columns, panel in zip(self._column_slices[::-1], self._panels[::-1], strict=True):
            width = panel.shape[1]
            B[columns] -= panel[width:].T @ B[columns.stop :]
            self._call_routine("trsm", b"L", b"L", b"T", b"N", width, B.shape[1], self._one, panel, B[columns])
        return B.reshape(right_hand_sides.shape) * scale

    def compute_inverse_diagonal(self) -> Floats:
        def compute_squared_column_norms(index: int) -> Floats:
            """Of one panel of L⁻¹."""
            row_count, width = self._panels[index].shape
            B: Floats = np.eye(row_count, width, dtype=self._dtype, order="F")
            self._substitute_forward(B, index)
            return np.einsum("ij,ij->j", B, B)

        panel_indices = range(len(self._panels))
        return np.concatenate(map_in_threads(compute_squared_column_norms, panel_indices, self._max_threads))


def _compute_factor_columns(
    matrix: BlockMatrix, pivots: Indices, inverse: Floats, previous_columns: Floats, out: Floats
) -> None:
    """Write the pivots' columns of the factor to the rows of `out`. `inverse` is that of their own triangle."""
    pivot_matrix = matrix.select_rows(pivots)
    pivot_rows = previous_columns[:, pivots].T

    def compute_rows(rows: slice) -> None:
        K = matrix.select_rows(rows).compute_block(pivot_matrix).T
        out[:, rows] = inverse @ (K - pivot_rows @ previous_columns[:, rows])

    map_in_threads(compute_rows, generate_slices(len(matrix), _LOW_RANK_TASK_ROWS))


def compute_low_rank_factor(matrix: BlockMatrix, max_abs_value: float, max_rank: int) -> Floats | None:
    """Return F with FFᵀ = K up to rounding, by blocked pivoted Cholesky. None if the rank is 0 or above `max_rank`."""
    residuals = matrix.compute_diagonal()
    thresholds = _MIN_RELATIVE_RESIDUAL * max(1.0, min(max_abs_value, 100)) * (residuals + residuals.mean())
    columns = np.empty((max_rank, len(matrix)))
    rank = 0
    while len(remaining := np.flatnonzero(residuals > thresholds)):
        previous_columns = columns[:rank]
        candidates = remaining[np.argsort(-residuals[remaining], kind="stable")[: 4 * _MAX_PIVOTS_PER_ITERATION]]
        candidate_matrix = matrix.select_rows(candidates)
        K = candidate_matrix.compute_block(candidate_matrix).T
        schur_complement = K - previous_columns[:, candidates].T @ previous_columns[:, candidates]
        # A pivot far below the largest residual would amplify rounding errors in the other rows.
        min_pivot = 1e-2 * schur_complement.diagonal().max()
        residuals[candidates] = np.minimum(residuals[candidates], schur_complement.diagonal())
        if min_pivot <= 0:
            continue
        pivoted = factorize_pivoted_cholesky(schur_complement, min_pivot)
        pivot_count = min(pivoted.rank, _MAX_PIVOTS_PER_ITERATION)
        if rank + pivot_count > max_rank:
            return None
        pivots = candidates[pivoted.pivots[:pivot_count]]
        inverse = np.linalg.inv(np.tril(pivoted.factor[:pivot_count, :pivot_count]))
        new_columns = columns[rank : rank + pivot_count]
        _compute_factor_columns(matrix, pivots, inverse, previous_columns, new_columns)
        residuals -= np.einsum("ij,ij->j", new_columns, new_columns)
        residuals[pivots] = 0
        rank += pivot_count
    return np.ascontiguousarray(columns[:rank].T) if rank else None
