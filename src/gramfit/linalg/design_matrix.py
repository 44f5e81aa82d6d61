"""The samples of a least-squares problem, left in the caller's storage and read one block at a time."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gramfit.utils.jit import as_read_only, jit_nogil
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Floats, Indices

_CACHED_VALUE_COUNT = 2**16


@jit_nogil
def _subtract_origin(X: Floats, origin: Floats, out: Floats) -> None:
    # NumPy's broadcasting is slow on short rows.
    for i in range(len(X)):
        for j in range(len(origin)):
            out[i, j] = X[i, j] - origin[j]


def get_dense_rows(X: Any, rows: slice | Indices) -> Floats:
    """Return `X[rows]` in float64 and C order. A slice of an array that is stored that way is not copied."""
    return np.ascontiguousarray(X[rows] if isinstance(X, np.ndarray) else X[rows].toarray(), np.float64)


def split_slice(row_slice: slice, max_size: int) -> list[slice]:
    """Split `row_slice` into consecutive slices of at most `max_size` rows."""
    start = row_slice.start
    return [
        slice(start + piece.start, start + piece.stop) for piece in generate_slices(row_slice.stop - start, max_size)
    ]


@dataclass(frozen=True)
class DesignMatrix:
    """Features, targets and sample weights. They may still contain NaN or infinity, which the first pass detects."""

    X: Any  # a real array in any order and precision, or a canonical float64 CSR matrix
    Y: Floats  # (row_count, target_count), float64
    weights: Floats = field(default_factory=lambda: np.empty(0))  # float64, non-negative; empty if all are 1

    def __len__(self) -> int:
        return len(self.Y)

    @property
    def feature_count(self) -> int:
        return int(self.X.shape[1])

    @property
    def column_count(self) -> int:
        """The number of columns of [X, Y]."""
        return self.feature_count + self.Y.shape[1]

    @property
    def is_weighted(self) -> bool:
        return len(self.weights) > 0

    @property
    def is_mostly_zero(self) -> bool:
        return not isinstance(self.X, np.ndarray) and 6 * self.X.nnz < len(self) * self.feature_count

    def get_weights(self, rows: slice | Indices = slice(None)) -> Floats:
        """Return the weights of some rows, also if they are all 1."""
        return self.weights[rows] if self.is_weighted else np.broadcast_to(1.0, len(self))[rows]

    def select_rows(self, rows: slice | Indices) -> DesignMatrix:
        return DesignMatrix(self.X[rows], self.Y[rows], self.weights[rows] if self.is_weighted else self.weights)

    def split_into_blocks(self, row_slice: slice) -> list[slice]:
        """Split `row_slice` so that any copy that `get_block` makes fits in the CPU cache."""
        X = self.X
        if isinstance(X, np.ndarray) and X.dtype == np.float64 and X.flags.c_contiguous:
            return [row_slice]
        return split_slice(row_slice, max(_CACHED_VALUE_COUNT // self.column_count, 128))

    def get_block(self, row_slice: slice) -> tuple[Floats, Floats, Floats]:
        """Return X, Y and the weights as read-only, C-ordered arrays, for compiled functions."""
        return as_read_only(get_dense_rows(self.X, row_slice)), *self.get_targets_and_weights(row_slice)

    def get_targets_and_weights(self, row_slice: slice) -> tuple[Floats, Floats]:
        Y = get_dense_rows(self.Y, row_slice)
        return as_read_only(Y), as_read_only(np.ascontiguousarray(self.weights[row_slice]))

    def copy_shifted_features(self, row_slice: slice, origin: Floats) -> Floats:
        """Return X − origin as a new array."""
        out = np.empty((row_slice.stop - row_slice.start, self.feature_count))
        _subtract_origin(as_read_only(get_dense_rows(self.X, row_slice)), as_read_only(origin), out)
        return out

    def copy_augmented_rows(self, rows: slice | Indices) -> Floats:
        """Return [X, Y] as a new array."""
        return np.hstack([get_dense_rows(self.X, rows), self.Y[rows]])
