"""The center that is subtracted from the samples before a kernel is evaluated, so that offsets cost no digits.

A model that has no intercept to absorb the centering uses the uncentered view of a kernel matrix.
"""

from __future__ import annotations

from typing import Self

import numpy as np

from gramfit.backends.base import GroupedCoefficients, KernelMatrix
from gramfit.utils.typing import Floats, FloatType, Indices, Matrix

_MIN_SAMPLE_ROWS = 15
_MAX_SAMPLE_ROWS = 255
_MAX_SAMPLE_VALUES = 2**18


def sample_rows(X: Matrix, row_indices: Indices) -> Matrix:
    """Return a few evenly spaced rows of `X[row_indices]`."""
    sample_count = max(_MIN_SAMPLE_ROWS, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // X.shape[1]))
    stride = max(-(-len(row_indices) // sample_count), 1)
    return X[row_indices[::stride]]


def find_center(X: Matrix, row_indices: Indices) -> Floats:
    """Return each column's median over a sample of `X[row_indices]`.

    It removes offsets as a mean would, and turns a column that mostly holds one value into zeros.
    """
    sample = sample_rows(X, row_indices)
    center = np.zeros(X.shape[1])
    dense_columns: Indices | slice = slice(None)
    if not isinstance(sample, np.ndarray):
        dense_columns = np.flatnonzero(2 * np.bincount(sample.indices, minlength=X.shape[1]) >= sample.shape[0])
        sample = sample[:, dense_columns].toarray()
    center[dense_columns] = np.sort(sample, axis=0)[len(sample) // 2]
    return center


def _compute_weighted_sums(coef: Floats | GroupedCoefficients, sample_weights: Floats) -> Floats:
    """Return sample_weights @ coef."""
    if not isinstance(coef, GroupedCoefficients):
        return sample_weights @ coef
    output_indices = coef.output_indices.repeat(np.diff(coef.group_starts), axis=0)
    weighted = (coef.values * sample_weights).T
    return np.bincount(output_indices.ravel(), weighted.ravel(), coef.output_count).astype(np.float64)


def add_centering_terms(block: Floats, rows: KernelMatrix, columns: KernelMatrix) -> None:
    """Turn the centered `block` of `rows.compute_block(columns)` into uncentered kernel values, in place."""
    row_terms, constant = rows.get_centering_terms()
    column_terms, _ = columns.get_centering_terms()
    if constant or row_terms.any() or column_terms.any():
        block += (row_terms + constant)[:, None]
        block += column_terms


class UncenteredKernelMatrix(KernelMatrix):
    """Adds the centering terms back to a matrix of any back end. It has no decomposition method."""

    __slots__ = ("_centered", "backend", "entry_cost", "kernel", "scale")

    def __init__(self, centered: KernelMatrix) -> None:
        self._centered = centered
        self.backend = centered.backend
        self.kernel = centered.kernel
        self.scale = centered.scale
        self.entry_cost = centered.entry_cost

    def __len__(self) -> int:
        return len(self._centered)

    def select_rows(self, indices: Indices | slice) -> Self:
        return type(self)(self._centered.select_rows(indices))

    def bind_rows(self, X: Matrix, row_indices: Indices) -> Self:
        return type(self)(self._centered.bind_rows(X, row_indices))

    def compute_block(self, columns: Self, dtype: FloatType = np.float64, out: Floats | None = None) -> Floats:
        block = self._centered.compute_block(columns._centered, dtype, out)
        add_centering_terms(block, self._centered, columns._centered)
        return block

    def compute_product(
        self, columns: Self, coef: Floats | GroupedCoefficients, dtype: FloatType = np.float64
    ) -> Floats:
        product = self._centered.compute_product(columns._centered, coef, dtype)
        row_terms, constant = self._centered.get_centering_terms()
        column_terms, _ = columns._centered.get_centering_terms()
        if constant or row_terms.any() or column_terms.any():
            product += np.multiply.outer(row_terms + constant, _compute_weighted_sums(coef, np.ones(len(columns))))
            product += _compute_weighted_sums(coef, column_terms)
        return product

    def compute_diagonal(self) -> Floats:
        row_terms, constant = self._centered.get_centering_terms()
        return self._centered.compute_diagonal() + (row_terms + constant) + row_terms
