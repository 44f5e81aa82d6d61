"""Wide dense samples: BLAS multiplies a tile, and a SIMD loop turns the products into kernel values."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from gramfit.backends.cpu.layout import CpuLayout, FormulaConstants, MatrixFactory, evaluate_kernel
from gramfit.utils.jit import as_read_only, jit_fastmath, jit_inline, jit_nogil
from gramfit.utils.matrices import center_rows
from gramfit.utils.simd import VECTOR_BYTES, get_padded_count, load_vector, store_vector
from gramfit.utils.threads import generate_row_slices, map_in_threads
from gramfit.utils.typing import Floats, FloatType, Indices, Matrix

_KERNEL_FUNCTION_COST = 30


class _Columns(NamedTuple):
    values: Floats  # the centered samples
    terms: Floats
    layout: DenseLayout
    indices: Indices


@jit_nogil
def _gather_centered_rows(X: Floats, row_indices: Indices, center: Floats, out: Floats) -> None:
    for i in range(len(row_indices)):
        row = row_indices[i]
        for feature in range(len(center)):
            out[i, feature] = X[row, feature] - center[feature]


@jit_inline
def _subtract_center(value: float, center: float) -> float:
    """A separate function, so that fastmath in the caller cannot reassociate this subtraction."""
    return value - center


@jit_fastmath
def _add_projections(X: Floats, row_indices: Indices, center: Floats, direction: Floats, out: Floats) -> None:
    for i in range(len(row_indices)):
        row = X[row_indices[i]]
        total = 0.0
        for feature in range(len(center)):
            total += _subtract_center(row[feature], center[feature]) * direction[feature]
        out[i] += total


@jit_nogil
def _apply_kernel(
    constants: FormulaConstants, row_terms: Floats, column_terms: Floats, out: Floats, offset: int
) -> None:
    """Replace the products in out[:, offset:] by kernel values. `row_terms` is padded."""
    for j in range(len(column_terms)):
        for start in range(0, len(row_terms), VECTOR_BYTES // out.itemsize):
            position = j * out.shape[1] + offset + start
            t = constants.scale * load_vector(out, position)
            store_vector(out, position, evaluate_kernel(constants, t, load_vector(row_terms, start), column_terms[j]))


def _select_tile_shape(feature_count: int) -> tuple[int, int]:
    """BLAS repacks both operands of each tile, which larger tiles amortize. Narrow rows need the result in cache."""
    if feature_count < 512:
        row_count = 256
    elif feature_count <= 8192:
        row_count = 384
    else:
        row_count = 128
    return row_count, max(row_count, min(1024, 2**22 // feature_count))


class DenseLayout(CpuLayout):
    """In float64, samples are centered one tile at a time. A copy is stored only in float32, and for dense input."""

    def __init__(self, X: Matrix, row_indices: Indices, center: Floats, matrix_factory: MatrixFactory) -> None:
        super().__init__(as_read_only(X) if isinstance(X, np.ndarray) else X, row_indices, center, matrix_factory)
        feature_count = len(center)
        self._float32_copy: Floats | None = None
        self._float32_copy_lock = threading.Lock()
        self.entry_cost = feature_count + _KERNEL_FUNCTION_COST
        self.tile_shape = _select_tile_shape(feature_count)

        self.squared_norms = np.empty(len(row_indices))
        directions = np.array([center, np.ones_like(center), center - center.mean()])
        projections = np.empty((len(directions), len(row_indices)))

        def compute_row_moments(chunk: slice) -> None:
            U = self._get_values(np.arange(chunk.start, chunk.stop), np.float64)
            with np.errstate(over="ignore", invalid="ignore"):  # `KernelScale` reports it
                self.squared_norms[chunk] = np.vecdot(U, U)
                projections[:, chunk] = directions @ U.T

        map_in_threads(compute_row_moments, generate_row_slices(len(row_indices), 2 * feature_count))
        self.center_products, self.row_sums, self.deviation_products = projections

    def _get_uncentered_rows(self, indices: Indices) -> tuple[Floats, Indices]:
        """Return a dense array that contains the samples, and their row indices in it."""
        if isinstance(self.X, np.ndarray):
            return self.X, self.row_indices[indices]
        return as_read_only(self.X[self.row_indices[indices]].toarray()), np.arange(len(indices))

    def _gather_values(self, indices: Indices, dtype: FloatType) -> Floats:
        values = np.empty((len(indices), len(self.center)), dtype)
        _gather_centered_rows(*self._get_uncentered_rows(indices), self.center, values)
        return values

    def _get_values(self, indices: Indices, dtype: FloatType) -> Floats:
        if dtype is not np.float32 or not isinstance(self.X, np.ndarray):
            return self._gather_values(indices, dtype)
        with self._float32_copy_lock:
            if self._float32_copy is None:
                self._float32_copy = self._gather_values(np.arange(len(self)), dtype)
        is_consecutive = indices[-1] - indices[0] == len(indices) - 1 and (indices[1:] > indices[:-1]).all()
        if is_consecutive:
            return self._float32_copy[indices[0] : indices[-1] + 1]
        return self._float32_copy.take(indices, axis=0)

    def get_centered_rows(self, indices: Indices) -> Matrix:
        if not isinstance(self.X, np.ndarray) and 3 * self.X.nnz < 2 * self.X.shape[0] * len(self.center):
            return center_rows(self.X[self.row_indices[indices]], self.center)
        return self._get_values(indices, np.float64)

    def combine_rows(self, indices: Indices, coef: Floats) -> Floats:
        total = np.zeros(len(self.center))
        for chunk in generate_row_slices(len(indices), 4 * len(self.center)):
            total += coef[chunk] @ self._get_values(indices[chunk], np.float64)
        return total

    def add_projections(self, indices: Indices, direction: Floats, out: Floats) -> None:
        _add_projections(*self._get_uncentered_rows(indices), self.center, direction, out)

    def prepare_columns(self, indices: Indices, terms: Floats, dtype: FloatType) -> _Columns:
        return _Columns(self._get_values(indices, dtype), terms[indices], self, indices)

    def _compute_products(self, U: Floats, V: Floats, out: Floats) -> None:
        np.matmul(V, U.T, out=out)

    def fill_tile(
        self, constants: FormulaConstants, indices: Indices, terms: Floats, columns: _Columns, out: Floats, offset: int
    ) -> None:
        dtype = columns.values.dtype.type
        # If both operands are the same array, NumPy computes only half of the products.
        is_symmetric = columns.layout is self and np.array_equal(indices, columns.indices)
        U = columns.values if is_symmetric else self._get_values(indices, dtype)
        row_terms = np.zeros(get_padded_count(len(indices), dtype), dtype)
        row_terms[: len(indices)] = terms[indices]
        out[:, offset + len(indices) : offset + len(row_terms)] = 0
        self._compute_products(U, columns.values, out[:, offset : offset + len(indices)])
        _apply_kernel(constants, row_terms, columns.terms, out, offset)

    def add_tile_product(
        self, constants: FormulaConstants, indices: Indices, terms: Floats, columns: _Columns, coef: Floats, out: Floats
    ) -> None:
        K = np.empty((len(coef), get_padded_count(len(indices), coef.dtype.type)), coef.dtype)
        self.fill_tile(constants, indices, terms, columns, K, 0)
        out += coef @ K[:, : len(indices)]


class DifferenceLayout(DenseLayout):
    """Exact differences, for a radial kernel on samples so far apart that ‖u‖² + ‖v‖² − 2u·v would cancel."""

    def __init__(self, X: Matrix, row_indices: Indices, center: Floats, matrix_factory: MatrixFactory) -> None:
        super().__init__(X, row_indices, np.zeros_like(center), matrix_factory)
        self.squared_norms = np.zeros(len(row_indices))  # −½‖u − v‖² replaces u·v, and includes both row terms
        self.entry_cost = 30 * len(center) + 100
        self.tile_shape = (128, max(16, min(1024, 2**17 // len(center))))

    def _compute_products(self, U: Floats, V: Floats, out: Floats) -> None:
        out[:] = -0.5 * cdist(V, U, "sqeuclidean")
