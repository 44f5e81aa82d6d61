"""Triton kernels that evaluate a kernel on tiles of samples, and store or sum the values.

With u = x − center and v = z − center, every built-in kernel is a function of u·v, Σ|u − v| or Σ(u − v)², and of one
term for each sample. The same code runs in float32, where the tensor cores multiply float16 parts, and in float64.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

RADIAL = tl.constexpr(0)
RADIAL_BY_DIFFERENCES = tl.constexpr(1)
LAPLACIAN = tl.constexpr(2)
CENTERED_POLYNOMIAL = tl.constexpr(3)
POLYNOMIAL = tl.constexpr(4)
SIGMOID = tl.constexpr(5)
# Each factor has a multiplier, the scale of u·v, the weight of the samples' terms, and an offset.
CONSTANTS_PER_FACTOR = tl.constexpr(4)
_TWO_LOG2_E = tl.constexpr(2.8853900817779268)
_PAST_LAST_COLUMN = tl.constexpr(2**31 - 1)


class Operands(NamedTuple):
    """The arrays of one side of a tile. Those that a kernel does not read are placeholders."""

    factors: Tensor  # (sample_count, factor_width): the two sides' product is u·v
    entries: Tensor  # (sample_count, value_width), or the stored values of a CSR matrix
    row_starts: Tensor
    column_indices: Tensor
    squared_norms: Tensor  # u·u
    center_products: Tensor  # u·center


@dataclass(frozen=True)
class TileProgram:
    """The compile-time description of a kernel, as a sum of products of built-in factors, and of its operands."""

    families: tuple[int, ...]
    degrees: tuple[int, ...]
    starts_term: tuple[bool, ...]
    factor_count: int
    needs_products: bool
    needs_differences: bool
    is_sparse: bool
    depth: int  # columns of `factors` in one matrix instruction
    is_narrow: bool  # whether `depth` is their whole width


@triton.jit
def multiply_factors(
    left: Operands, right: Operands, rows: tl.tensor, columns: tl.tensor, factor_width: tl.tensor, PROGRAM: tl.constexpr
) -> tl.tensor:
    products = tl.zeros((rows.shape[0], columns.shape[0]), left.squared_norms.dtype.element_ty)
    depth = tl.arange(0, PROGRAM.depth)
    if PROGRAM.is_narrow:
        a = tl.load(left.factors + rows.to(tl.int64)[:, None] * PROGRAM.depth + depth[None, :])
        b = tl.load(right.factors + columns.to(tl.int64)[None, :] * PROGRAM.depth + depth[:, None])
        products = tl.dot(a, b, products, out_dtype=products.dtype)
    else:
        a_pointers = left.factors + rows.to(tl.int64)[:, None] * factor_width + depth[None, :]
        b_pointers = right.factors + columns.to(tl.int64)[None, :] * factor_width + depth[:, None]
        for start in range(0, factor_width, PROGRAM.depth):
            a = tl.load(a_pointers + start)
            b = tl.load(b_pointers + start)
            products = tl.dot(a, b, products, out_dtype=products.dtype)
    return products


@triton.jit
def sum_dense_differences(
    left: Operands, right: Operands, rows: tl.tensor, columns: tl.tensor, value_width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return Σ|u − v| and Σ(u − v)². The compiler drops the one that is not used."""
    manhattan = tl.zeros((rows.shape[0], columns.shape[0]), left.entries.dtype.element_ty)
    squared = tl.zeros_like(manhattan)
    u_pointers = left.entries + rows.to(tl.int64)[:, None] * value_width
    v_pointers = right.entries + columns.to(tl.int64)[None, :] * value_width
    for feature in range(value_width):
        difference = tl.load(u_pointers + feature) - tl.load(v_pointers + feature)
        manhattan += tl.abs(difference)
        squared += difference * difference
    return manhattan, squared


@triton.jit
def merge_sparse_rows(
    left: Operands, right: Operands, rows: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return u·v, Σ|u − v| and Σ(u − v)², by merging the sorted column indices of each pair of CSR rows."""
    u_start = tl.load(left.row_starts + rows)
    u_end = tl.load(left.row_starts + rows + 1)
    v_start = tl.load(right.row_starts + columns)
    v_end = tl.load(right.row_starts + columns + 1)
    products = tl.zeros((rows.shape[0], columns.shape[0]), left.entries.dtype.element_ty)
    manhattan = tl.zeros_like(products)
    squared = tl.zeros_like(products)
    u_index = u_start[:, None] + tl.zeros(products.shape, tl.int32)
    v_index = v_start[None, :] + tl.zeros(products.shape, tl.int32)
    for _ in range(tl.max(u_end - u_start, 0) + tl.max(v_end - v_start, 0)):
        has_u = u_index < u_end[:, None]
        has_v = v_index < v_end[None, :]
        u_column = tl.load(left.column_indices + u_index, has_u, _PAST_LAST_COLUMN)
        v_column = tl.load(right.column_indices + v_index, has_v, _PAST_LAST_COLUMN)
        takes_u = has_u & (u_column <= v_column)
        takes_v = has_v & (v_column <= u_column)
        u = tl.load(left.entries + u_index, takes_u, 0)
        v = tl.load(right.entries + v_index, takes_v, 0)
        products += u * v
        manhattan += tl.abs(u - v)
        squared += (u - v) * (u - v)
        u_index += takes_u.to(tl.int32)
        v_index += takes_v.to(tl.int32)
    return products, manhattan, squared


@triton.jit
def evaluate_centered_polynomial(
    t: tl.tensor, a: tl.tensor, b: tl.tensor, s: tl.tensor, DEGREE: tl.constexpr
) -> tl.tensor:
    """k(x,z) − k(x,c) − k(c,z) + k(c,c), raised one degree at a time so that nothing large cancels."""
    inner = t + a + b + s
    centered = t
    a_increase = a  # (s + a)^k − s^k
    b_increase = b
    power = s
    for _ in tl.static_range(DEGREE - 1):
        centered = centered * inner + a_increase * (t + b) + b_increase * (t + a) + power * t
        a_increase = a_increase * (a + s) + power * a
        b_increase = b_increase * (b + s) + power * b
        power *= s
    return centered


@triton.jit
def evaluate_factor(
    left: Operands,
    right: Operands,
    rows: tl.tensor,
    columns: tl.tensor,
    products: tl.tensor,
    manhattan: tl.tensor,
    squared: tl.tensor,
    constants: tl.tensor,
    FAMILY: tl.constexpr,
    DEGREE: tl.constexpr,
) -> tl.tensor:
    scale = tl.load(constants + 1)
    weight = tl.load(constants + 2)
    if FAMILY == RADIAL:
        a = weight * tl.load(left.squared_norms + rows)
        b = weight * tl.load(right.squared_norms + columns)
        values = tl.exp2(scale * products + a[:, None] + b[None, :])
    elif FAMILY == RADIAL_BY_DIFFERENCES:
        values = tl.exp2(weight * squared)
    elif FAMILY == LAPLACIAN:
        values = tl.exp2(weight * manhattan)
    else:
        a = weight * tl.load(left.center_products + rows)[:, None]
        b = weight * tl.load(right.center_products + columns)[None, :]
        offset = tl.load(constants + 3)
        inner = scale * products + a + b + offset  # γ x·z + coef0
        if FAMILY == CENTERED_POLYNOMIAL:
            values = evaluate_centered_polynomial(scale * products, a, b, offset, DEGREE)
        elif FAMILY == POLYNOMIAL:
            values = tl.zeros_like(inner) + 1
            for _ in tl.static_range(DEGREE):
                values *= inner
        else:
            values = 1 - 2 / (tl.exp2(tl.minimum(inner * _TWO_LOG2_E, 60)) + 1)
    return values


@triton.jit
def compute_tile(
    left: Operands,
    right: Operands,
    rows: tl.tensor,
    columns: tl.tensor,
    constants: tl.tensor,
    factor_width: tl.tensor,
    value_width: tl.tensor,
    PROGRAM: tl.constexpr,
) -> tl.tensor:
    """Return k(left[rows[i]], right[columns[j]])."""
    total = tl.zeros((rows.shape[0], columns.shape[0]), left.squared_norms.dtype.element_ty)
    products = total
    manhattan = total
    squared = total
    if PROGRAM.is_sparse:
        products, manhattan, squared = merge_sparse_rows(left, right, rows, columns)
    else:
        if PROGRAM.needs_products:
            products = multiply_factors(left, right, rows, columns, factor_width, PROGRAM)
        if PROGRAM.needs_differences:
            manhattan, squared = sum_dense_differences(left, right, rows, columns, value_width)
    term = total
    factor_count: tl.constexpr = PROGRAM.factor_count
    for index in tl.static_range(factor_count):
        factor_constants = constants + index * CONSTANTS_PER_FACTOR
        values = evaluate_factor(
            left,
            right,
            rows,
            columns,
            products,
            manhattan,
            squared,
            factor_constants,
            PROGRAM.families[index],
            PROGRAM.degrees[index],
        )
        if index == 0:
            term = tl.load(factor_constants) * values
        elif PROGRAM.starts_term[index]:
            total += term
            term = tl.load(factor_constants) * values
        else:
            term *= values
    return term if factor_count == 1 else total + term


@triton.jit(do_not_specialize=["row_count", "blocks_per_problem", "value_width"])
def write_blocks(
    left: Operands,
    right: Operands,
    row_indices: tl.tensor,
    column_indices: tl.tensor,
    constants: tl.tensor,
    is_running: tl.tensor,
    blocks: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    blocks_per_problem: tl.tensor,
    factor_width: tl.tensor,
    value_width: tl.tensor,
    PROGRAM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """blocks[b, i, j] = k(left[row_indices[b, i]], right[column_indices[b, j]]), if the block's problem is running."""
    block = tl.program_id(1).to(tl.int64)
    problem = block // blocks_per_problem
    if tl.load(is_running + problem) != 0:
        column_tile_count = tl.cdiv(column_count, COLUMNS)
        i = tl.program_id(0) // column_tile_count * ROWS + tl.arange(0, ROWS)
        j = tl.program_id(0) % column_tile_count * COLUMNS + tl.arange(0, COLUMNS)
        rows = tl.load(row_indices + block * row_count + i, i < row_count, 0)
        columns = tl.load(column_indices + block * column_count + j, j < column_count, 0)
        constants += problem * PROGRAM.factor_count * CONSTANTS_PER_FACTOR
        values = compute_tile(left, right, rows, columns, constants, factor_width, value_width, PROGRAM)
        pointers = blocks + (block * row_count + i[:, None]) * column_count + j[None, :]
        tl.store(pointers, values, (i < row_count)[:, None] & (j < column_count)[None, :])


@triton.jit(do_not_specialize=["segment_count", "value_width"])
def accumulate_products(
    left: Operands,
    right: Operands,
    row_indices: tl.tensor,
    row_offsets: tl.tensor,
    column_indices: tl.tensor,
    column_offsets: tl.tensor,
    column_counts: tl.tensor,
    coefficients: tl.tensor,
    constants: tl.tensor,
    outputs: tl.tensor,
    segment_count: tl.tensor,
    factor_width: tl.tensor,
    value_width: tl.tensor,
    PROGRAM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """outputs += K(rows, columns) @ coefficients for each problem. Kernel values never leave the registers.

    The problems' rows are concatenated, and so are their columns, of which each problem has `segment_count` segments.
    """
    problem = tl.program_id(1)
    first_row = tl.load(row_offsets + problem) + tl.program_id(0) * ROWS
    row_end = tl.load(row_offsets + problem + 1)
    if first_row < row_end:
        i = first_row + tl.arange(0, ROWS)
        rows = tl.load(row_indices + i, i < row_end, 0)
        constants += problem * PROGRAM.factor_count * CONSTANTS_PER_FACTOR
        # A narrow tile is cheap, so its sum across threads is deferred. A wide one needs the registers.
        sums = tl.zeros((ROWS, COLUMNS if PROGRAM.is_narrow else 1), left.squared_norms.dtype.element_ty)
        for segment in range(problem * segment_count, (problem + 1) * segment_count):
            column_offset = tl.load(column_offsets + segment)
            column_count = tl.load(column_counts + segment)
            for start in range(0, column_count, COLUMNS):
                j = start + tl.arange(0, COLUMNS)
                columns = tl.load(column_indices + column_offset + j, j < column_count, 0)
                weights = tl.load(coefficients + column_offset + j, j < column_count, 0)
                values = compute_tile(left, right, rows, columns, constants, factor_width, value_width, PROGRAM)
                terms = values * weights[None, :]
                sums += terms if PROGRAM.is_narrow else tl.sum(terms, 1, keep_dims=True)
        tl.store(outputs + i, tl.load(outputs + i, i < row_end) + tl.sum(sums, 1), i < row_end)
