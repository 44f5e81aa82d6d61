"""Residuals and their products with the features, in double-double arithmetic.

A value is a pair, high + low. Sums and products also return their rounding error, which is added to the low part.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from gramfit.linalg.design_matrix import DesignMatrix
from gramfit.utils.jit import as_read_only, jit_inline, jit_nogil
from gramfit.utils.simd import define_intrinsic
from gramfit.utils.threads import generate_slices, map_in_threads
from gramfit.utils.typing import Floats

_BLOCK_ROWS = 64


class AffineFunction(NamedTuple):
    """y − origin_y = value_at_origin + (x − origin_x)·coef. With an origin among the rows, no term is large."""

    origin: Floats  # (feature_count + target_count,)
    coef: Floats  # (feature_count, target_count)
    value_at_origin: Floats  # (target_count,)


class ResidualSums(NamedTuple):
    """Weighted sums over the rows, for the residuals e. The last axis is the target."""

    feature_products: Floats  # of (x − origin)·e
    residuals: Floats  # of e
    squared_residuals: Floats  # of e²


@define_intrinsic
def _fused_multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a·b + c, rounded once."""
    return types.float64(a, b, c), lambda context, builder, signature, values: builder.fma(*values)


@jit_inline
def _add_with_error(a: float, b: float) -> tuple[float, float]:
    """Return a + b and its exact rounding error (Knuth's TwoSum)."""
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


@jit_nogil
def _accumulate_residuals(
    X: Floats,
    Y: Floats,
    weights: Floats,
    origin: Floats,
    coef: Floats,
    value_at_origin: Floats,
    sums_high: Floats,
    sums_low: Floats,
    out: Floats,
) -> None:
    """Write the residuals to `out` or, if it is empty, add to the sums.

    The sums have a row for each target, with the fields of `ResidualSums` side by side.
    """
    feature_count = X.shape[1]
    residual_column = feature_count
    square_column = feature_count + 1
    transposed_block = np.empty((feature_count, _BLOCK_ROWS))
    high = np.empty(_BLOCK_ROWS)
    low = np.empty(_BLOCK_ROWS)
    for first_row in range(0, len(X), _BLOCK_ROWS):
        block = X[first_row : first_row + _BLOCK_ROWS]
        row_count = len(block)
        for i in range(row_count):
            for j in range(feature_count):
                transposed_block[j, i] = block[i, j]
        for target in range(Y.shape[1]):
            for i in range(row_count):
                y, y_low = _add_with_error(Y[first_row + i, target], -origin[feature_count + target])
                high[i], error = _add_with_error(y, -value_at_origin[target])
                low[i] = y_low + error
            for j in range(feature_count):
                w = -coef[j, target]
                shift = -origin[j]
                for i in range(row_count):
                    x, x_low = _add_with_error(transposed_block[j, i], shift)
                    high[i], error = _add_with_error(high[i], x * w)
                    low[i] += _fused_multiply_add(x_low, w, _fused_multiply_add(x, w, -(x * w))) + error
            total_high = sums_high[target]
            total_low = sums_low[target]
            for i in range(row_count):
                residual, residual_low = _add_with_error(high[i], low[i])
                if len(out):
                    out[first_row + i, target] = residual
                    continue
                weight = weights[first_row + i] if len(weights) else 1.0
                weighted = residual * weight
                weighted_low = _fused_multiply_add(
                    residual_low, weight, _fused_multiply_add(residual, weight, -weighted)
                )
                for j in range(feature_count):
                    x, x_low = _add_with_error(block[i, j], -origin[j])
                    total_high[j], error = _add_with_error(total_high[j], x * weighted)
                    product_low = _fused_multiply_add(
                        x_low, weighted, _fused_multiply_add(x, weighted, -(x * weighted))
                    )
                    total_low[j] += _fused_multiply_add(x, weighted_low, product_low) + error
                total_high[residual_column], error = _add_with_error(total_high[residual_column], weighted)
                total_low[residual_column] += error + weighted_low
                total_high[square_column], error = _add_with_error(total_high[square_column], weighted * residual)
                total_low[square_column] += error


def _run_residual_pass(design: DesignMatrix, function: AffineFunction, out: Floats) -> Floats:
    origin, coef, value_at_origin = (as_read_only(np.ascontiguousarray(array)) for array in function)
    sums_shape = (len(value_at_origin), design.feature_count + 2)

    def accumulate_rows(row_slice: slice) -> tuple[Floats, Floats]:
        high = np.zeros(sums_shape)
        low = np.zeros(sums_shape)
        for block in design.split_into_blocks(row_slice):
            _accumulate_residuals(*design.get_block(block), origin, coef, value_at_origin, high, low, out[block])
        return high, low

    row_slices = generate_slices(len(design), max(2**20 // coef.size, 16 * _BLOCK_ROWS))
    (total_high, total_low), *other_sums = map_in_threads(accumulate_rows, row_slices)
    for high, low in other_sums:
        total_high, error = _add_with_error.py_func(total_high, high)  # type: ignore[attr-defined]
        total_low = total_low + low + error
    return np.transpose(total_high + total_low)


def compute_residuals(design: DesignMatrix, function: AffineFunction) -> Floats:
    """Return y − function(x), of shape (row_count, target_count), accurate to the last digit."""
    out = np.empty(design.Y.shape)
    _run_residual_pass(design, function, out)
    return out


def compute_residual_sums(design: DesignMatrix, function: AffineFunction) -> ResidualSums:
    sums = _run_residual_pass(design, function, np.empty((0, 0)))
    return ResidualSums(sums[:-2], sums[-2], sums[-1])
