"""The base class of the CPU's kernel matrices: every product as a loop over tiles, in threads.

A subclass provides `fill_padded_block`. A padded block is the transpose of a block, in C order, and its width is a
multiple of the SIMD vector's. No result depends on the number of threads.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from gramfit.backends.base import Backend, GroupedCoefficients, KernelMatrix, KernelScale
from gramfit.kernels import Kernel
from gramfit.utils.jit import as_read_only, jit_nogil
from gramfit.utils.simd import get_padded_count
from gramfit.utils.threads import count_useful_threads, generate_slices, map_in_threads
from gramfit.utils.typing import Floats, FloatType, Indices

_TILE_ROWS = 256
_TILE_COLUMNS = 512
_GEMM_TILE_BYTES_PER_ROW = 4096
_MAX_GROUP_SUMS = 2**21
_MAX_PENDING_TILES = 1024
# So few rows do not fill the SIMD lanes, so the columns fill them instead.
_MAX_TRANSPOSED_ROWS = 16
_TRANSPOSED_TILE_COLUMNS = 2**15
_FORWARD_BACKWARD_TILE_VALUES = 2**18
_FORWARD_BACKWARD_TASK_ROWS = 4096
# The groups of a `GroupedCoefficients` with one output, for any number of samples.
_SINGLE_GROUP_STARTS = np.array([0, np.iinfo(np.intp).max])
_SINGLE_OUTPUT_INDICES = np.zeros((1, 1), np.intp)


@jit_nogil
def _scatter_tile_and_transpose(
    K: Floats, i_rows: Indices, i_columns: Indices, j_rows: Indices, j_columns: Indices, out: Floats
) -> None:
    """Write K[j, i] to out[j_rows[j], i_columns[i]] and to out[i_rows[i], j_columns[j]]."""
    for start in range(0, len(i_rows), 16):  # a few at a time, so that their target rows stay in the CPU cache
        for j in range(len(j_rows)):
            source = K[j]
            target = out[j_rows[j]]
            column = np.uint64(j_columns[j])
            for i in range(start, min(start + 16, len(i_rows))):
                target[np.uint64(i_columns[i])] = out[np.uint64(i_rows[i]), column] = source[i]


@jit_nogil
def _add_to_outputs(
    K: Floats, first_sample: int, coef: Floats, group_starts: Indices, output_indices: Indices, out: Floats
) -> None:
    """For each sample j from `first_sample`, add coefficient·K[j] to the row of `out` of each of its outputs."""
    group = 0
    for j in range(len(K)):
        sample = first_sample + j
        while sample >= group_starts[group + 1]:
            group += 1
        source = K[j]
        for r in range(len(coef)):
            weight = coef[r, sample]
            target = out[output_indices[group, r]]
            if weight != 0:
                for i in range(len(target)):
                    target[i] += weight * source[i]


@jit_nogil
def _sum_groups(group_sums: Floats, output_indices: Indices, out: Floats) -> None:
    """Set out[k] to the sum of the group_sums[g, r] with output_indices[g, r] = k, in the precision of `group_sums`.

    NumPy's indexing would release the GIL twice for each group, which slows down concurrent small products.
    """
    for k in range(len(out)):
        for i in range(out.shape[1]):
            out[k, i] = 0
    for group in range(len(group_sums)):
        for r in range(group_sums.shape[1]):
            k = output_indices[group, r]
            for i in range(out.shape[1]):
                out[k, i] = group_sums.dtype.type(out[k, i] + group_sums[group, r, i])


@dataclass(slots=True, eq=False)
class CpuKernelMatrix(KernelMatrix):
    backend: Backend
    kernel: Kernel
    scale: KernelScale
    entry_cost: float
    indices: Indices  # of the samples, in whatever stores them

    def __len__(self) -> int:
        return len(self.indices)

    @abstractmethod
    def fill_padded_block(self, columns: Self, out: Floats) -> None:
        """Set out[j, i] = k(self[i], columns[j]). `out` is C-ordered, and at least as wide as a padded block."""

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The rows and columns of one task."""
        return _TILE_ROWS, _TILE_COLUMNS

    def compute_float32_error_bounds(self, support: Indices) -> Floats | None:
        """Return, for each row, a bound on the relative error of its float32 values against `support`, if known.

        A kernel that provides bounds has no negative values.
        """
        return None

    def compute_padded_block(self, columns: Self, dtype: FloatType) -> Floats:
        out = np.empty((len(columns.indices), get_padded_count(len(self.indices), dtype)), dtype)
        self.fill_padded_block(columns, out)
        return out

    def compute_block(self, columns: Self, dtype: FloatType = np.float64, out: Floats | None = None) -> Floats:
        if out is None:
            return self.compute_padded_block(columns, dtype)[:, : len(self)].T
        padded = out.T[: len(columns)]
        # The compiled loops do not check bounds.
        is_large_enough = len(padded) == len(columns) and len(out) >= get_padded_count(len(self), dtype)
        if not (is_large_enough and padded.flags.c_contiguous and out.dtype == dtype):
            raise ValueError(
                f"out has shape {out.shape} and dtype {out.dtype}. Expected a buffer from "
                f"allocate_block({len(self)}, {len(columns)}, np.{dtype.__name__}), or a slice of its columns."
            )
        self.fill_padded_block(columns, padded)
        return padded[:, : len(self)].T

    def add_product(self, columns: Self, coef: Floats, out: Floats) -> None:
        """Add K(self, columns) @ coef to `out`, with kernel values in the precision of the vector `coef`."""
        self.add_tiled_product(columns, coef, out)

    def add_tiled_product(self, columns: Self, coef: Floats, out: Floats) -> None:
        """The implementation of `add_product` that any subclass can use."""
        tile_rows, tile_columns = self.tile_shape

        def add_rows(row_slice: slice) -> None:
            rows = self.select_rows(row_slice)
            for chunk in generate_slices(len(columns), tile_columns):
                K = rows.compute_padded_block(columns.select_rows(chunk), coef.dtype.type)
                out[row_slice] += coef[chunk] @ K[:, : len(rows)]

        max_threads = count_useful_threads(len(self) * len(columns) * self.entry_cost)
        map_in_threads(add_rows, generate_slices(len(self), tile_rows), max_threads)

    def compute_product(
        self, columns: Self, coef: Floats | GroupedCoefficients, dtype: FloatType = np.float64
    ) -> Floats:
        if isinstance(coef, GroupedCoefficients):
            return self._compute_grouped_product(columns, coef, dtype).T
        if coef.ndim == 1:
            return self._compute_vector_product(columns, coef, dtype)
        if coef.shape[1] > 1:
            return self._compute_gemm_product(columns, coef.T.astype(dtype, copy=False), dtype).T
        if columns is self or len(self) > _MAX_TRANSPOSED_ROWS or dtype is np.float32:
            return self._compute_vector_product(columns, coef[:, 0], dtype)[None, :].T
        one_group = GroupedCoefficients(np.ascontiguousarray(coef.T), _SINGLE_GROUP_STARTS, _SINGLE_OUTPUT_INDICES, 1)
        return self._compute_scatter_product(columns, one_group).T

    def _compute_vector_product(self, columns: Self, coef: Floats, dtype: FloatType) -> Floats:
        # A copy is contiguous and writable, so that each loop is compiled only once.
        coef = np.array(coef, dtype)
        if columns is self and dtype is np.float64:
            return self._compute_symmetric_product(coef)
        product = np.zeros(len(self))
        self.add_product(columns, coef, product)
        return product

    def _compute_grouped_product(self, columns: Self, coef: GroupedCoefficients, dtype: FloatType) -> Floats:
        """Like the other matrix products, it returns outputs × rows."""
        if coef.output_count == 1 and (len(self) > _MAX_TRANSPOSED_ROWS or dtype is np.float32):
            return self._compute_vector_product(columns, coef.values[0], dtype)[None, :]
        # One one-vs-one model has fewer coefficients for each sample than classes. Several models have more.
        has_many_coefficients = len(coef.values) >= max(len(coef.output_indices), 2)
        if has_many_coefficients or dtype is np.float32:
            return self._compute_grouped_gemm_product(columns, coef, dtype)
        return self._compute_scatter_product(columns, coef)

    def _map_row_tiles(self, compute_tile: Callable[[Self], Floats], output_count: int, tile_rows: int) -> Floats:
        """Return outputs × rows, by joining `compute_tile(rows)` over slices of the rows."""
        if 0 < len(self) <= tile_rows:
            return compute_tile(self).astype(np.float64, copy=False)
        product = np.empty((output_count, len(self)))

        def store_tile(row_slice: slice) -> None:
            product[:, row_slice] = compute_tile(self.select_rows(row_slice))

        map_in_threads(store_tile, generate_slices(len(self), tile_rows))
        return product

    def _compute_gemm_product(self, columns: Self, coef: Floats, dtype: FloatType) -> Floats:
        """`coef` is outputs × columns."""
        chunks = generate_slices(len(columns), _GEMM_TILE_BYTES_PER_ROW // coef.itemsize)

        def compute_tile(rows: Self) -> Floats:
            sums = np.zeros((len(coef), len(rows)), dtype)
            for chunk in chunks:
                sums += coef[:, chunk] @ rows.compute_padded_block(columns.select_rows(chunk), dtype)[:, : len(rows)]
            return sums

        return self._map_row_tiles(compute_tile, len(coef), _TILE_ROWS)

    def _compute_grouped_gemm_product(self, columns: Self, coef: GroupedCoefficients, dtype: FloatType) -> Floats:
        values: Floats = coef.values.astype(dtype, copy=False)
        output_indices = np.array(coef.output_indices, np.intp, order="C")
        group_ranges = list(itertools.pairwise(coef.group_starts.tolist()))

        def compute_tile(rows: Self) -> Floats:
            group_sums = np.zeros((len(group_ranges), len(values), len(rows)), dtype)
            for chunk in generate_slices(len(columns), 2 * _TILE_COLUMNS):
                K = rows.compute_padded_block(columns.select_rows(chunk), dtype)[:, : len(rows)]
                for sums, (group_start, group_stop) in zip(group_sums, group_ranges, strict=True):
                    start = max(group_start, chunk.start)
                    stop = min(group_stop, chunk.stop)
                    if start < stop:
                        sums += values[:, start:stop] @ K[start - chunk.start : stop - chunk.start]
            output_sums = np.empty((coef.output_count, len(rows)))
            _sum_groups(group_sums, output_indices, output_sums)
            return output_sums

        tile_rows = max(16, min(_TILE_ROWS, _MAX_GROUP_SUMS // (len(group_ranges) * len(values))))
        return self._map_row_tiles(compute_tile, coef.output_count, tile_rows)

    def _compute_scatter_product(self, columns: Self, coef: GroupedCoefficients) -> Floats:
        if len(self) > _MAX_TRANSPOSED_ROWS:
            return self._map_row_tiles(
                lambda rows: rows._compute_scatter_tile(columns, coef), coef.output_count, _TILE_ROWS
            )
        return self._compute_scatter_tile(columns, coef)

    def _compute_scatter_tile(self, columns: Self, coef: GroupedCoefficients) -> Floats:
        row_count = len(self.indices)
        column_count = len(columns.indices)
        values = as_read_only(coef.values)
        sums = np.zeros((coef.output_count, row_count))
        is_transposed = row_count <= _MAX_TRANSPOSED_ROWS
        tile_columns = _TRANSPOSED_TILE_COLUMNS if is_transposed else _TILE_COLUMNS
        for chunk in generate_slices(column_count, tile_columns):
            chunk_columns = columns if column_count <= tile_columns else columns.select_rows(chunk)
            if is_transposed:
                K = chunk_columns.compute_padded_block(self, np.float64).T[: chunk.stop - chunk.start].copy()
            else:
                K = self.compute_padded_block(chunk_columns, np.float64)
            _add_to_outputs(K, chunk.start, values, coef.group_starts, coef.output_indices, sums)
        return sums

    def compute_forward_backward_product(
        self, columns: Self, coef: Floats, transform: Callable[[slice, Floats], Floats]
    ) -> Floats:
        if not (len(self) and len(columns)):
            return KernelMatrix.compute_forward_backward_product(self, columns, coef, transform)
        if self.entry_cost > 100:
            tile_rows = _TILE_ROWS
        else:
            tile_rows = max(_FORWARD_BACKWARD_TILE_VALUES // len(columns) // 64, 1) * 64

        def sum_tiles(task_slice: slice) -> Floats:
            rows = self.select_rows(task_slice)
            buffer = np.empty((len(columns), min(tile_rows, get_padded_count(len(rows), np.float64))))
            total: Floats | None = None
            for tile in generate_slices(len(rows), tile_rows):
                rows.select_rows(tile).fill_padded_block(columns, buffer)
                K = buffer[:, : tile.stop - tile.start]
                row_slice = slice(task_slice.start + tile.start, task_slice.start + tile.stop)
                sums = transform(row_slice, (coef.T @ K).T).T @ K.T
                total = sums if total is None else np.add(total, sums, out=total)
            assert total is not None
            return total

        is_large = len(self) > 16 * _FORWARD_BACKWARD_TASK_ROWS
        task_rows = _FORWARD_BACKWARD_TASK_ROWS if is_large else _FORWARD_BACKWARD_TASK_ROWS // 4
        return np.sum(map_in_threads(sum_tiles, generate_slices(len(self), task_rows)), axis=0).T

    def _map_lower_tiles[Result](
        self, dtype: FloatType, process_tile: Callable[[slice, slice, Floats], Result]
    ) -> Iterator[Result]:
        """Yield `process_tile(rows, columns, padded_block)` for square tiles on the diagonal, and strips below it."""
        tile_rows, tile_columns = self.tile_shape
        row_slices = generate_slices(len(self), tile_rows)
        tiles = [
            (rows, columns)
            for rows in reversed(row_slices)
            for columns in generate_slices(rows.start, min(tile_columns, 1024))
        ]
        tiles += [(rows, rows) for rows in row_slices]  # the cheapest come last, to balance the threads

        def compute_tile(tile: tuple[slice, slice]) -> Result:
            rows, columns = tile
            return process_tile(
                rows, columns, self.select_rows(rows).compute_padded_block(self.select_rows(columns), dtype)
            )

        max_threads = count_useful_threads(len(self) ** 2 * self.entry_cost)
        for batch in generate_slices(len(tiles), _MAX_PENDING_TILES):
            yield from map_in_threads(compute_tile, tiles[batch], max_threads)

    def scatter_symmetric_block(self, out: Floats, target_rows: Indices, target_columns: Indices) -> None:
        """Set out[target_rows[j], target_columns[i]] = k(self[i], self[j]), computing each pair once."""

        def scatter_tile(rows: slice, columns: slice, K: Floats) -> None:
            _scatter_tile_and_transpose(
                K, target_rows[rows], target_columns[rows], target_rows[columns], target_columns[columns], out
            )

        list(self._map_lower_tiles(out.dtype.type, scatter_tile))

    def _compute_symmetric_product(self, coef: Floats) -> Floats:
        """Return K(self, self) @ coef in float64, computing each pair once."""

        def multiply_tile(rows: slice, columns: slice, K: Floats) -> list[tuple[slice, Floats]]:
            K = K[:, : rows.stop - rows.start]
            if rows == columns:
                return [(rows, coef[columns] @ K)]
            return [(rows, coef[columns] @ K), (columns, K @ coef[rows])]

        product = np.zeros(len(self))
        for target, values in itertools.chain.from_iterable(self._map_lower_tiles(np.float64, multiply_tile)):
            product[target] += values
        return product
