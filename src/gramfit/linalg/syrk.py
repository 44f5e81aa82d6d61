"""ZᵀZ for Z = √weight·[X − shift, Y − shift, 1], in one pass that never stores Z.

BLAS would need a shifted copy of X, and its rank-k update is slow on narrow matrices. Here a block of rows is
shifted while it is packed into strips of one register's width, and tiles of the product accumulate in registers.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gramfit.linalg.design_matrix import DesignMatrix, split_slice
from gramfit.utils.jit import as_read_only, jit_nogil
from gramfit.utils.simd import VECTOR_BYTES, define_intrinsic
from gramfit.utils.threads import generate_slices, get_thread_count, map_in_threads
from gramfit.utils.typing import Array, Floats

_STRIP_WIDTH = VECTOR_BYTES // 64  # float64 values in a register
_BLOCK_ROWS = 128  # rows in a packed block: three strips of it fit in the L1 cache
_STRIP_STRIDE = (_BLOCK_ROWS + 1) * _STRIP_WIDTH  # without the spare row, all strips would map to the same cache sets
# The `transposed_start` of a C-ordered block of X. Otherwise X is the whole transpose of a Fortran-ordered matrix,
# as data frames store it, and `transposed_start` is the index of the block's first sample.
_NOT_TRANSPOSED = -1
_REGISTER_TYPE = ir.VectorType(ir.DoubleType(), _STRIP_WIDTH)

_MAX_NARROW_COLUMNS = 256  # up to this many columns, each task accumulates a whole product
_BAND_STRIPS = 6  # strips of a wider product in one task


def _emit_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _emit_register_pointer(builder: Any, pointer: Any, offset: int = 0) -> Any:
    return builder.bitcast(builder.gep(pointer, [cgutils.intp_t(offset)]), _REGISTER_TYPE.as_pointer())


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(_REGISTER_TYPE(ir.Undefined), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, _STRIP_WIDTH)(None))


def _emit_prefetch(builder: Any, address: Any) -> None:
    """Prefetch a line into the L2 cache. An invalid address is harmless."""
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 2, 1))])


@define_intrinsic
def _prefetch_address(typing_context: Any, address: Any) -> Any:
    return types.void(types.intp), lambda context, builder, signature, values: _emit_prefetch(builder, values[0])


def _create_pack_intrinsic(*, is_contiguous: bool) -> Callable[..., Any]:
    """Create panel[write_index:] = (source[read_index::stride] − shift[column:])·scale, for one register.

    If `is_contiguous`, the stride is 1.
    """

    def emit_pack(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, read_index, shift, column, panel, write_index, scale, stride = values
        source_type, _, shift_type, _, panel_type, *_ = signature.args
        source_pointer = _emit_element_pointer(context, builder, source_type, source, read_index)
        shift_pointer = _emit_element_pointer(context, builder, shift_type, shift, column)
        panel_pointer = _emit_element_pointer(context, builder, panel_type, panel, write_index)
        if is_contiguous:
            vector = builder.load(_emit_register_pointer(builder, source_pointer), align=8)
        else:
            vector = _REGISTER_TYPE(ir.Undefined)
            for lane in range(_STRIP_WIDTH):
                value = builder.load(builder.gep(source_pointer, [builder.mul(stride, cgutils.intp_t(lane))]))
                vector = builder.insert_element(vector, value, cgutils.int32_t(lane))
        shifted = builder.fsub(vector, builder.load(_emit_register_pointer(builder, shift_pointer), align=8))
        scaled = builder.fmul(shifted, _emit_broadcast(builder, scale))
        builder.store(scaled, _emit_register_pointer(builder, panel_pointer), align=8)

    def pack_register(
        typing_context: Any,
        source: Any,
        read_index: Any,
        shift: Any,
        column: Any,
        panel: Any,
        write_index: Any,
        scale: Any,
        stride: Any,
    ) -> Any:
        signature = types.void(source, types.intp, shift, types.intp, panel, types.intp, types.float64, types.intp)
        return signature, emit_pack

    return define_intrinsic(pack_register)


def _create_tile_intrinsic(strip_count: int) -> Callable[..., Any]:
    """Create a function that adds the strip at `left_index` times `strip_count` strips from `right_index` to `out`.

    Meanwhile it prefetches from `prefetch_address`, advancing by `prefetch_stride` bytes for each row.
    """
    flags = ("contract",)
    cells = [(i, j) for i in range(_STRIP_WIDTH) for j in range(strip_count)]

    def emit_tile(context: Any, builder: Any, signature: Any, values: Any) -> None:
        panel, left_index, right_index, row_count, out, out_index, out_stride, prefetch_address, prefetch_stride = (
            values
        )
        panel_type, _, _, _, out_type, *_ = signature.args
        accumulators = {cell: cgutils.alloca_once(builder, _REGISTER_TYPE) for cell in cells}
        for accumulator in accumulators.values():
            builder.store(_REGISTER_TYPE(None), accumulator)
        with cgutils.for_range(builder, row_count) as loop:
            _emit_prefetch(builder, builder.add(prefetch_address, builder.mul(loop.index, prefetch_stride)))
            row_offset = builder.mul(loop.index, cgutils.intp_t(_STRIP_WIDTH))
            left = _emit_element_pointer(context, builder, panel_type, panel, builder.add(left_index, row_offset))
            right = _emit_element_pointer(context, builder, panel_type, panel, builder.add(right_index, row_offset))
            right_vectors = [
                builder.load(_emit_register_pointer(builder, right, j * _STRIP_STRIDE), align=8)
                for j in range(strip_count)
            ]
            for i, j in cells:
                left_vector = _emit_broadcast(builder, builder.load(builder.gep(left, [cgutils.intp_t(i)])))
                product = builder.fmul(left_vector, right_vectors[j], flags=flags)
                builder.store(builder.fadd(builder.load(accumulators[i, j]), product, flags=flags), accumulators[i, j])
        for i, j in cells:
            row_start = builder.add(out_index, builder.mul(out_stride, cgutils.intp_t(i)))
            row_pointer = _emit_element_pointer(context, builder, out_type, out, row_start)
            destination = _emit_register_pointer(builder, row_pointer, j * _STRIP_WIDTH)
            total = builder.fadd(builder.load(destination, align=8), builder.load(accumulators[i, j]))
            builder.store(total, destination, align=8)

    def multiply_tile(
        typing_context: Any,
        panel: Any,
        left_index: Any,
        right_index: Any,
        row_count: Any,
        out: Any,
        out_index: Any,
        out_stride: Any,
        prefetch_address: Any,
        prefetch_stride: Any,
    ) -> Any:
        return types.void(panel, types.intp, types.intp, types.intp, out, *[types.intp] * 4), emit_tile

    return define_intrinsic(multiply_tile)


_pack_contiguous = _create_pack_intrinsic(is_contiguous=True)
_pack_strided = _create_pack_intrinsic(is_contiguous=False)
_multiply_1_strip = _create_tile_intrinsic(1)
_multiply_2_strips = _create_tile_intrinsic(2)
_multiply_3_strips = _create_tile_intrinsic(3)


@jit_nogil
def _pack_block(
    X: Floats, transposed_start: int, Y: Floats, weights: Floats, shift: Floats, first_row: int, panel: Floats
) -> None:
    """Pack a block of √weight·[X − shift, Y − shift, 1], from `first_row`, as panel[strip, row, lane]."""
    target_count = Y.shape[1]
    feature_count = len(shift) - target_count
    row_count = min(_BLOCK_ROWS, len(Y) - first_row)
    full_strip_count = feature_count // _STRIP_WIDTH
    is_transposed = transposed_start >= 0
    contiguous_strip_count = 0 if is_transposed else full_strip_count
    scale_index = len(shift) // _STRIP_WIDTH * _STRIP_STRIDE + len(shift) % _STRIP_WIDTH  # of the column of ones
    for i in range(row_count):
        scale = np.sqrt(weights[np.uint64(first_row + i)]) if len(weights) else 1.0
        panel[np.uint64(scale_index + i * _STRIP_WIDTH)] = scale
        for strip in range(contiguous_strip_count):
            column = strip * _STRIP_WIDTH
            read_index = (first_row + i) * feature_count + column
            _pack_contiguous(X, read_index, shift, column, panel, strip * _STRIP_STRIDE + i * _STRIP_WIDTH, scale, 1)
    if is_transposed:
        stride = X.shape[1]
        for strip in range(full_strip_count):
            column = strip * _STRIP_WIDTH
            read_index = column * stride + transposed_start + first_row
            for i in range(row_count):
                _prefetch_address(
                    np.intp(X.ctypes.data) + 8 * (read_index + i % _STRIP_WIDTH * stride + _BLOCK_ROWS + i)
                )
                scale = panel[np.uint64(scale_index + i * _STRIP_WIDTH)]
                write_index = strip * _STRIP_STRIDE + i * _STRIP_WIDTH
                _pack_strided(X, read_index + i, shift, column, panel, write_index, scale, stride)
    for column in range(full_strip_count * _STRIP_WIDTH, len(shift)):
        if column >= feature_count:
            source = Y
            read_index = first_row * target_count + column - feature_count
            stride = target_count
        elif is_transposed:
            source = X
            read_index = column * X.shape[1] + transposed_start + first_row
            stride = 1
        else:
            source = X
            read_index = first_row * feature_count + column
            stride = feature_count
        write_index = column // _STRIP_WIDTH * _STRIP_STRIDE + column % _STRIP_WIDTH
        column_shift = shift[column]
        for i in range(row_count):
            value = source.flat[np.uint64(read_index + i * stride)] - column_shift
            panel[np.uint64(write_index + i * _STRIP_WIDTH)] = value * panel[np.uint64(scale_index + i * _STRIP_WIDTH)]


@jit_nogil
def _multiply_panel(
    panel: Floats, row_count: int, first_strip: Any, stop_strip: int, out: Floats, address: Any, byte_stride: Any
) -> None:
    """Add a range of strips of the product's upper triangle to `out`, which holds only those columns.

    Meanwhile it prefetches from `address`, advancing by `byte_stride` for each row of each pair of strips.
    """
    out_stride = out.shape[1]
    for right_strip in range(first_strip, stop_strip, 3):
        tile_stop = min(right_strip + 3, stop_strip)
        for left_strip in range(tile_stop):
            tile_start = max(left_strip, right_strip)
            strip_count = tile_stop - tile_start
            left = left_strip * _STRIP_STRIDE
            right = tile_start * _STRIP_STRIDE
            out_index = (left_strip * out_stride + tile_start - first_strip) * _STRIP_WIDTH
            if strip_count == 3:
                _multiply_3_strips(panel, left, right, row_count, out, out_index, out_stride, address, 3 * byte_stride)
            elif strip_count == 2:
                _multiply_2_strips(panel, left, right, row_count, out, out_index, out_stride, address, 2 * byte_stride)
            else:
                _multiply_1_strip(panel, left, right, row_count, out, out_index, out_stride, address, byte_stride)
            address += strip_count * byte_stride * row_count


@jit_nogil
def _pack_and_multiply_blocks(
    X: Floats, transposed_start: int, Y: Floats, weights: Floats, shift: Floats, panel: Floats, out: Floats
) -> None:
    """Add the cross product of all the rows to `out`, with `panel` as the buffer for one block."""
    strip_count = len(out) // _STRIP_WIDTH
    # The next block is prefetched while this one is multiplied. `_pack_block` prefetches a transposed X itself.
    row_bytes = X.strides[0] if transposed_start == _NOT_TRANSPOSED else 0
    byte_stride = -(-row_bytes // (strip_count * (strip_count + 1) // 2))
    for first_row in range(0, len(Y), _BLOCK_ROWS):
        _pack_block(X, transposed_start, Y, weights, shift, first_row, panel)
        next_address = np.intp(X.ctypes.data) + (first_row + _BLOCK_ROWS) * row_bytes
        _multiply_panel(
            panel, min(_BLOCK_ROWS, len(Y) - first_row), np.intp(0), strip_count, out, next_address, byte_stride
        )


@jit_nogil
def _multiply_packed_blocks(panels: Floats, row_count: int, first_strip: int, stop_strip: int, out: Floats) -> None:
    for first_row in range(0, row_count, _BLOCK_ROWS):
        panel = panels[first_row // _BLOCK_ROWS]
        block_rows = min(_BLOCK_ROWS, row_count - first_row)
        _multiply_panel(panel, block_rows, first_strip, stop_strip, out, np.intp(panel.ctypes.data), np.intp(0))


class _SourceBlock(NamedTuple):
    """The leading arguments of `_pack_block`."""

    X: Floats
    transposed_start: int
    Y: Floats
    weights: Floats


class _Band(NamedTuple):
    strips: slice
    product: Floats  # those columns of the upper triangle


@jit_nogil
def _add_sparse_products(
    indptr: Array, indices: Array, values: Floats, Y: Floats, weights: Floats, out: Floats
) -> None:
    """Add Xᵀ·diag(weights)·[X, Y, 1] for a CSR matrix X to the upper triangle of `out`."""
    feature_count = np.uint64(len(out) - Y.shape[1] - 1)
    ones_column = np.uint64(len(out) - 1)
    for i in range(len(Y)):
        weight = weights[i] if len(weights) else 1.0
        row_stop = np.uint64(indptr[i + 1])
        for entry in range(np.uint64(indptr[i]), row_stop):
            column = np.uint64(indices[entry])
            weighted_value = weight * values[entry]
            for other_entry in range(entry, row_stop):
                out[column, np.uint64(indices[other_entry])] += weighted_value * values[other_entry]
            for target in range(np.uint64(Y.shape[1])):
                out[column, feature_count + target] += weighted_value * Y[i, target]
            out[column, ones_column] += weighted_value


def _allocate_aligned_zeros(row_count: int, column_count: int) -> Floats:
    """Return zeros that start on a cache line."""
    size = row_count * column_count
    buffer = np.zeros(size + 8)
    start = -buffer.__array_interface__["data"][0] % 64 // 8
    return buffer[start : start + size].reshape(row_count, column_count)


def _iterate_source_blocks(design: DesignMatrix, row_slice: slice) -> Iterator[_SourceBlock]:
    X = design.X
    if isinstance(X, np.ndarray) and X.dtype == np.float64 and not X.flags.c_contiguous and X.flags.f_contiguous:
        yield _SourceBlock(as_read_only(X.T), row_slice.start, *design.get_targets_and_weights(row_slice))
    else:
        for block in design.split_into_blocks(row_slice):
            rows, Y, weights = design.get_block(block)
            yield _SourceBlock(rows, _NOT_TRANSPOSED, Y, weights)


def _compute_narrow_product(design: DesignMatrix, shift: Floats, strip_count: int) -> Floats:
    """Divide the rows among the threads."""
    padded_size = strip_count * _STRIP_WIDTH

    def multiply_rows(row_slice: slice) -> Floats:
        [panel] = _allocate_aligned_zeros(1, strip_count * _STRIP_STRIDE)
        product = _allocate_aligned_zeros(padded_size, padded_size)
        for source in _iterate_source_blocks(design, row_slice):
            _pack_and_multiply_blocks(*source, shift, panel, product)
        return product

    total: Floats = np.zeros((padded_size, padded_size))
    # Batches bound the memory of the products that wait to be added.
    row_slices = generate_slices(len(design), max(2**20 // padded_size, 8192))
    for batch in generate_slices(len(row_slices), 64):
        for product in map_in_threads(multiply_rows, row_slices[batch]):
            total += product
    return total


def _compute_wide_product(design: DesignMatrix, shift: Floats, strip_count: int) -> Floats:
    """Pack a batch of blocks, then divide the columns of the product among the threads."""
    panel_size = strip_count * _STRIP_STRIDE
    panel_count = min(max(2**20 // panel_size, get_thread_count(), 4), math.ceil(len(design) / _BLOCK_ROWS))
    panels = _allocate_aligned_zeros(panel_count, panel_size)
    bands = [
        _Band(strips, _allocate_aligned_zeros(strips.stop * _STRIP_WIDTH, _BAND_STRIPS * _STRIP_WIDTH))
        for strips in reversed(generate_slices(strip_count, _BAND_STRIPS))
    ]

    def pack_rows(batch_start: int, block: slice) -> None:
        [source] = _iterate_source_blocks(design, block)
        _pack_block(*source, shift, 0, panels[(block.start - batch_start) // _BLOCK_ROWS])

    def multiply_band(row_count: int, band: _Band) -> None:
        _multiply_packed_blocks(panels, row_count, band.strips.start, band.strips.stop, band.product)

    for batch in generate_slices(len(design), panel_count * _BLOCK_ROWS):
        map_in_threads(partial(pack_rows, batch.start), split_slice(batch, _BLOCK_ROWS))
        map_in_threads(partial(multiply_band, batch.stop - batch.start), bands)
    total = np.zeros((strip_count * _STRIP_WIDTH, strip_count * _STRIP_WIDTH))
    for strips, product in bands:
        columns = total[: len(product), strips.start * _STRIP_WIDTH : strips.stop * _STRIP_WIDTH]
        columns[:] = product[:, : columns.shape[1]]
    return total


def _compute_sparse_product(design: DesignMatrix, shift: Floats) -> Floats:
    """Only the targets are shifted."""
    X = design.X
    weights = design.weights
    feature_count = design.feature_count
    size = len(shift) + 1
    dense_columns = np.column_stack([design.Y - shift[feature_count:], np.ones(len(design))])

    def multiply_rows(row_slice: slice) -> Floats:
        product = np.zeros((size, size))
        indptr = X.indptr[row_slice.start : row_slice.stop + 1]
        Y = np.ascontiguousarray(dense_columns[row_slice, :-1])
        _add_sparse_products(indptr, X.indices, X.data, Y, weights[row_slice], product)
        return product

    # A task justifies a product of its own only if it does more work than zeroing one.
    flop_count = X.nnz * (X.nnz / len(design) + 4)
    task_count = int(max(flop_count / max(8 * size**2, 2**21), 1))
    row_slices = generate_slices(len(design), math.ceil(len(design) / task_count))
    total = np.zeros((size, size))
    for batch in generate_slices(len(row_slices), max(min(2**26 // size**2, 4 * get_thread_count()), 1)):
        for product in map_in_threads(multiply_rows, row_slices[batch]):
            total += product
    weighted_columns = dense_columns * weights[:, None] if design.is_weighted else dense_columns
    total[feature_count:, feature_count:] = dense_columns.T @ weighted_columns
    return total


def compute_shifted_cross_product(design: DesignMatrix, shift: Floats) -> Floats:
    """Return ZᵀZ in the upper triangle; the lower one is undefined. A mostly zero X is fastest with a shift of zero."""
    if design.is_mostly_zero and not shift[: design.feature_count].any():
        return _compute_sparse_product(design, shift)
    size = len(shift) + 1
    compute_product = _compute_narrow_product if size <= _MAX_NARROW_COLUMNS else _compute_wide_product
    return compute_product(design, shift, math.ceil(size / _STRIP_WIDTH))[:size, :size]
