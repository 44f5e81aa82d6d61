"""The CPU's concrete kernel matrices: built-in, from a user's function, precomputed, and composite."""

from __future__ import annotations

import math
import threading
from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from gramfit.backends.base import Backend, KernelScale, RowLayout
from gramfit.backends.centering import add_centering_terms
from gramfit.backends.cpu.dense_layout import DifferenceLayout
from gramfit.backends.cpu.kernel_matrix import CpuKernelMatrix
from gramfit.backends.cpu.layout import CpuLayout, FormulaConstants, create_formula_constants
from gramfit.backends.cpu.sparse_layout import SparseLayout
from gramfit.backends.kernel_scale import (
    MAX_FLOAT32_VALUE,
    MIN_FLOAT32_DIAGONAL,
    compute_builtin_scale,
    compute_composite_scale,
    needs_exact_differences,
)
from gramfit.kernels import Kernel, Laplacian, Polynomial, Product, Radial
from gramfit.kernels.standard import CenteredFormula, StandardKernel, compute_centering_terms
from gramfit.utils.jit import as_read_only, jit_nogil
from gramfit.utils.simd import get_padded_count
from gramfit.utils.threads import (
    count_useful_threads,
    generate_row_slices,
    generate_slices,
    get_thread_count,
    map_in_threads,
)
from gramfit.utils.typing import Floats, Indices, Matrix

# Multiply-adds that amortize the Python overhead of a task.
_TASK_FLOPS = 4e7
_FLOAT32_UNIT_ROUNDOFF = 2.0**-24
_UNKNOWN_SCALE = KernelScale(max_abs_value=1.0, mean_diagonal=1.0, is_float32_safe=False)
_SCALE_SAMPLE_COUNT = 128
_FUNCTION_ENTRY_COST = 500.0  # high enough that every row is cached
_PRECOMPUTED_ENTRY_COST = 40.0
_PRODUCT_ENTRY_COST = 20


@dataclass(slots=True, eq=False)
class BuiltinKernelMatrix(CpuKernelMatrix):
    formula: CenteredFormula
    constants: FormulaConstants
    layout: CpuLayout
    terms: Floats  # of all samples of the layout

    def _replace_samples(self, indices: Indices, layout: CpuLayout, terms: Floats) -> Self:
        """This is on the path of every tile, and `dataclasses.replace` is slow."""
        return type(self)(
            self.backend, self.kernel, self.scale, self.entry_cost, indices, self.formula, self.constants, layout, terms
        )

    def select_rows(self, indices: Indices | slice) -> Self:
        return self._replace_samples(self.indices[indices], self.layout, self.terms)

    def bind_rows(self, X: Matrix, row_indices: Indices) -> Self:
        layout = self.layout.bind_rows(X, row_indices)
        return self._replace_samples(np.arange(len(row_indices)), layout, layout.compute_row_terms(self.formula))

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.layout.tile_shape

    def get_layout(self) -> tuple[RowLayout, Indices]:
        return self.layout, self.indices

    def get_centering_terms(self) -> tuple[Floats, float]:
        if isinstance(self.kernel, Polynomial):
            return compute_centering_terms(self.kernel, self.layout.center, self.layout.center_products[self.indices])
        return np.zeros(len(self)), 0.0

    def compute_float32_error_bounds(self, support: Indices) -> Floats | None:
        if not isinstance(self.kernel, Radial):
            return None
        # The exponent sums d products, whose magnitudes add up to at most |a| + |b|, and then a and b.
        magnitudes = np.abs(self.terms[self.indices])
        operation_count = len(self.layout.center) + 16
        exponent_errors = operation_count * _FLOAT32_UNIT_ROUNDOFF * (magnitudes + magnitudes[support].max(initial=0))
        return np.expm1(np.minimum(1.1 * math.log(2) * exponent_errors, 100)) + 8 * _FLOAT32_UNIT_ROUNDOFF

    def _split_rows(self, column_count: int, alignment: int) -> tuple[list[slice], int]:
        """Return the row slices of the tasks, which start at multiples of `alignment`, and the threads to use."""
        row_count = len(self)
        task_rows = self.layout.tile_shape[0]
        row_flops = column_count * self.layout.entry_cost
        if self.layout.is_fused:
            min_task_count = 1 if get_thread_count() == 1 else 4
            task_rows *= max(1, math.ceil(min(_TASK_FLOPS / row_flops, row_count / min_task_count) / task_rows))
        elif row_count > task_rows or (alignment == 1 and row_count * row_flops > 2 * _TASK_FLOPS):
            task_count = 2 * math.ceil(row_count / task_rows / 2)  # an odd count would leave a thread idle
            task_rows = alignment * math.ceil(row_count / task_count / alignment)
        return generate_slices(row_count, task_rows), count_useful_threads(row_count * row_flops)

    def _is_single_tile(self, columns: Self) -> bool:
        """Small blocks bypass the scheduling, which would take longer than their arithmetic."""
        tile_rows, tile_columns = self.layout.tile_shape
        return 0 < len(self.indices) <= tile_rows and 0 < len(columns.indices) <= tile_columns

    def _fill_rows(self, columns: Any, out: Floats, rows: slice) -> None:
        self.layout.fill_tile(self.constants, self.indices[rows], self.terms, columns, out, rows.start)

    def fill_padded_block(self, columns: Self, out: Floats) -> None:
        dtype = out.dtype.type
        if self._is_single_tile(columns):
            prepared = columns.layout.prepare_columns(columns.indices, columns.terms, dtype)
            self.layout.fill_tile(self.constants, self.indices, self.terms, prepared, out[: len(columns.indices)], 0)
            return
        for chunk in generate_slices(len(columns), self.layout.tile_shape[1]):
            prepared = columns.layout.prepare_columns(columns.indices[chunk], columns.terms, dtype)
            row_slices, max_threads = self._split_rows(chunk.stop - chunk.start, get_padded_count(1, dtype))
            map_in_threads(partial(self._fill_rows, prepared, out[chunk]), row_slices, max_threads)

    def _add_row_products(self, columns: Any, coef: Floats, out: Floats, rows: slice) -> None:
        self.layout.add_tile_product(self.constants, self.indices[rows], self.terms, columns, coef, out[rows])

    def add_product(self, columns: Self, coef: Floats, out: Floats) -> None:
        if self.layout.is_fused and self._is_single_tile(columns):
            prepared = columns.layout.prepare_columns(columns.indices, columns.terms, coef.dtype.type)
            self.layout.add_tile_product(self.constants, self.indices, self.terms, prepared, coef, out)
            return
        for chunk in generate_slices(len(columns), self.layout.tile_shape[1]):
            prepared = columns.layout.prepare_columns(columns.indices[chunk], columns.terms, coef.dtype.type)
            row_slices, max_threads = self._split_rows(chunk.stop - chunk.start, 1)
            map_in_threads(partial(self._add_row_products, prepared, coef[chunk], out), row_slices, max_threads)


class LinearKernelMatrix(BuiltinKernelMatrix):
    """K @ coef = U @ (Vᵀ @ coef): two passes over the samples, and no kernel values."""

    __slots__ = ()

    def add_product(self, columns: Self, coef: Floats, out: Floats) -> None:
        direction = self.formula.scale * columns.layout.combine_rows(columns.indices, coef.astype(np.float64))
        row_slices = generate_slices(len(self), max(int(_TASK_FLOPS / 40 / self.entry_cost), 64))
        map_in_threads(lambda rows: self.layout.add_projections(self.indices[rows], direction, out[rows]), row_slices)


def create_builtin_matrix(backend: Backend, kernel: StandardKernel, layout: CpuLayout) -> BuiltinKernelMatrix:
    """The samples move to a slower layout if the kernel cannot use `layout`, or would lose precision in it."""
    if isinstance(kernel, Laplacian) and not isinstance(layout, SparseLayout):
        layout = layout.convert_to(SparseLayout)
    elif needs_exact_differences(kernel, layout.squared_norms):
        layout = layout.convert_to(DifferenceLayout)
    with np.errstate(over="ignore", invalid="ignore"):  # `scale` reports it
        formula = kernel.create_centered_formula(layout.center)
        terms = layout.compute_row_terms(formula)
        scale = compute_builtin_scale(kernel, formula, layout.squared_norms, terms)
    if isinstance(layout, DifferenceLayout):
        scale = scale._replace(is_float32_safe=False)
    matrix_type = LinearKernelMatrix if isinstance(kernel, Polynomial) and kernel.degree == 1 else BuiltinKernelMatrix
    constants = create_formula_constants(formula)
    indices = np.arange(len(layout))
    return matrix_type(backend, kernel, scale, layout.entry_cost, indices, formula, constants, layout, terms)


@dataclass(slots=True, eq=False)
class _UserKernelMatrix(CpuKernelMatrix):
    X: Any  # dense, CSR or objects; None for the support vectors of a precomputed kernel

    def estimate_scale(self) -> KernelScale:
        """Return the scale according to the diagonal of the first samples."""
        diagonal = np.abs(self.select_rows(slice(_SCALE_SAMPLE_COUNT)).compute_diagonal()) if len(self) else np.ones(1)
        max_abs_value = float(diagonal.max())
        mean_diagonal = float(diagonal.mean())
        is_float32_safe = mean_diagonal > MIN_FLOAT32_DIAGONAL and max_abs_value < MAX_FLOAT32_VALUE
        return KernelScale(max_abs_value, mean_diagonal or 1.0, is_float32_safe)

    def select_rows(self, indices: Indices | slice) -> Self:
        return replace(self, indices=self.indices[indices])

    def fill_padded_block(self, columns: Self, out: Floats) -> None:
        out[:, len(self) :] = 0
        if len(self):
            chunks = self._split_columns(len(columns))
            map_in_threads(lambda chunk: self._fill_chunk(columns.select_rows(chunk), out[chunk]), chunks)

    @abstractmethod
    def _split_columns(self, column_count: int) -> list[slice]: ...

    @abstractmethod
    def _fill_chunk(self, columns: Self, out: Floats) -> None: ...


@dataclass(slots=True, eq=False)
class _FunctionKernelMatrix(_UserKernelMatrix):
    lock: AbstractContextManager[Any]  # a user's function need not be thread-safe

    def bind_rows(self, X: Matrix, row_indices: Indices) -> Self:
        return replace(self, X=X, indices=row_indices)

    def _split_columns(self, column_count: int) -> list[slice]:
        return generate_slices(column_count, max(2**20 // len(self), 64))

    def _fill_chunk(self, columns: Self, out: Floats) -> None:
        with self.lock:
            out[:, : len(self)] = self.kernel.compute_block(columns.X[columns.indices], self.X[self.indices])


@jit_nogil
def _gather_block(K: Floats, row_indices: Indices, column_indices: Indices, out: Floats) -> None:
    for j in range(len(row_indices)):
        row = K[row_indices[j]]
        for i in range(len(column_indices)):
            out[j, i] = row[np.uint64(column_indices[i])]


@jit_nogil
def _add_weighted_rows(K: Floats, row_indices: Indices, coef: Floats, total: Floats) -> None:
    for j in range(len(row_indices)):
        row = K[row_indices[j]]
        weight = coef[j]
        for i in range(len(total)):
            total[i] += weight * row[i]


@dataclass(slots=True, eq=False)
class _PrecomputedKernelMatrix(_UserKernelMatrix):
    """The indices of training samples refer to columns of X, and those of new samples to its rows."""

    is_training: bool = True

    def bind_rows(self, X: Matrix, row_indices: Indices) -> Self:
        return replace(self, X=X, indices=row_indices, is_training=False)

    def add_product(self, columns: Self, coef: Floats, out: Floats) -> None:
        """Full rows stream from memory faster than scattered values, unless few of their values are needed."""
        K = self.X
        coef = coef.astype(np.float64)
        if sparse.issparse(K) or (self.is_training and 16 * len(self) < K.shape[1]):
            self.add_tiled_product(columns, coef, out)
        elif self.is_training:
            row_indices = np.ascontiguousarray(columns.indices)
            chunks = generate_slices(len(columns), max(len(columns) // 8 + 1, 32))
            totals = np.zeros((len(chunks), K.shape[1]))
            map_in_threads(
                lambda i: _add_weighted_rows(as_read_only(K), row_indices[chunks[i]], coef[chunks[i]], totals[i]),
                range(len(chunks)),
            )
            out += totals.sum(axis=0)[self.indices]
        elif len(self):
            dense_coef = np.bincount(columns.indices, coef, K.shape[1])
            first_row = self.indices.min()
            rows = K[first_row : self.indices.max() + 1]
            products = map_in_threads(lambda chunk: rows[chunk] @ dense_coef, generate_row_slices(*rows.shape))
            out += np.concatenate(products)[self.indices - first_row]

    def _split_columns(self, column_count: int) -> list[slice]:
        return generate_row_slices(column_count, len(self))

    def _fill_chunk(self, columns: Self, out: Floats) -> None:
        if not self.is_training:
            out[:, : len(self)] = _take_dense_block(self.X, self.indices, columns.indices).T
        elif sparse.issparse(columns.X):
            out[:, : len(self)] = _take_dense_block(columns.X, columns.indices, self.indices)
        else:
            row_indices = np.ascontiguousarray(columns.indices)
            _gather_block(as_read_only(columns.X), row_indices, np.ascontiguousarray(self.indices), out)


def _take_dense_block(K: Matrix, row_indices: Indices, column_indices: Indices) -> Floats:
    block = K[np.ix_(row_indices, column_indices)]
    return block if isinstance(block, np.ndarray) else block.toarray()


def create_function_matrix(backend: Backend, kernel: Kernel, X: Matrix, row_indices: Indices) -> CpuKernelMatrix:
    """Return the matrix of a kernel that only has `compute_block`."""
    lock = threading.Lock()
    matrix = _FunctionKernelMatrix(backend, kernel, _UNKNOWN_SCALE, _FUNCTION_ENTRY_COST, row_indices, X, lock)
    matrix.scale = matrix.estimate_scale()
    return matrix


def create_precomputed_matrix(
    backend: Backend, kernel: Kernel, X: Matrix | None, row_indices: Indices
) -> CpuKernelMatrix:
    """X is None in a fitted model, whose samples are only ever compared with new ones."""
    indices = np.ascontiguousarray(row_indices, np.intp)
    matrix = _PrecomputedKernelMatrix(backend, kernel, _UNKNOWN_SCALE, _PRECOMPUTED_ENTRY_COST, indices, X)
    if X is not None:
        matrix.scale = matrix.estimate_scale()
    return matrix


@dataclass(slots=True, eq=False)
class _CompositeKernelMatrix(CpuKernelMatrix):
    """`factor` times the sum of the operands, which stay centered, or times the product of their uncentered values."""

    operands: list[CpuKernelMatrix]
    factor: float

    def _replace_operands(self, operands: list[CpuKernelMatrix]) -> Self:
        return replace(self, indices=operands[0].indices, operands=operands)

    def select_rows(self, indices: Indices | slice) -> Self:
        return self._replace_operands([operand.select_rows(indices) for operand in self.operands])

    def bind_rows(self, X: Matrix, row_indices: Indices) -> Self:
        return self._replace_operands([operand.bind_rows(X, row_indices) for operand in self.operands])

    def get_centering_terms(self) -> tuple[Floats, float]:
        if isinstance(self.kernel, Product):
            return np.zeros(len(self)), 0.0
        row_terms, constants = zip(*(operand.get_centering_terms() for operand in self.operands), strict=True)
        return self.factor * np.sum(row_terms, axis=0), self.factor * sum(constants)

    def fill_padded_block(self, columns: Self, out: Floats) -> None:
        row_count = len(self)
        is_product = isinstance(self.kernel, Product)
        out[:, row_count:] = 0

        def fill_chunk(chunk: slice) -> None:
            total = out[chunk, :row_count].T
            total[:] = self.factor if is_product else 0
            for operand, column_operand in zip(self.operands, columns.operands, strict=True):
                chunk_columns = column_operand.select_rows(chunk)
                K = operand.compute_block(chunk_columns, out.dtype.type)
                if is_product:
                    add_centering_terms(K, operand, chunk_columns)
                    total *= K
                else:
                    total += K if self.factor == 1 else self.factor * K

        chunks = generate_slices(len(columns), max(2**18 // max(row_count, 1), 32))
        map_in_threads(fill_chunk, chunks, count_useful_threads(row_count * len(columns) * self.entry_cost))

    def add_product(self, columns: Self, coef: Floats, out: Floats) -> None:
        if isinstance(self.kernel, Product):
            self.add_tiled_product(columns, coef, out)
            return
        for operand, column_operand in zip(self.operands, columns.operands, strict=True):
            operand.add_product(column_operand, coef * self.factor, out)


def create_composite_matrix(kernel: Kernel, operands: list[CpuKernelMatrix], factor: float = 1.0) -> CpuKernelMatrix:
    """Return the matrix of a `Sum` or a `Product` of two operands, or of a `Scaled` one."""
    scale = compute_composite_scale(kernel, operands, factor)
    entry_cost = sum(operand.entry_cost for operand in operands)
    if isinstance(kernel, Product):
        entry_cost += _PRODUCT_ENTRY_COST
    first = operands[0]
    return _CompositeKernelMatrix(first.backend, kernel, scale, entry_cost, first.indices, operands, factor)
