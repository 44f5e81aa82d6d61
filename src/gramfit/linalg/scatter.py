"""The mergeable sufficient statistics of least squares, computed by the cheapest method that is accurate enough.

The first pass forms the cross-product matrix. Its Cholesky factor suffices if the columns are well conditioned.
Otherwise it resolves only some columns B, with the factor R. The others are Z_B·T plus a remainder E. A second pass
computes E from the rows and reduces it by Householder QR, so it is accurate however small it is:

    factor = [[R, R·T], [0, r_factor(E)]]

With no columns in B, this is ordinary QR.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from gramfit.linalg.design_matrix import DesignMatrix, split_slice
from gramfit.linalg.lapack import (
    EPSILON,
    append_rows_to_factor,
    compute_column_norms,
    compute_r_factor,
    estimate_inverse_norm,
    factorize_pivoted_cholesky,
    solve_cholesky,
    solve_triangular,
    update_qr_factor,
)
from gramfit.linalg.syrk import compute_shifted_cross_product
from gramfit.utils.matrices import center_rows
from gramfit.utils.resources import check_memory
from gramfit.utils.threads import generate_row_slices, generate_slices, map_in_threads
from gramfit.utils.typing import Floats, Indices

# Rounding errors in a scatter matrix S of unit columns grow by ‖S⁻¹‖. Up to this factor, eleven digits remain.
_MAX_ERROR_AMPLIFICATION = 1e4
# Below this fraction of the target's sum of squares, the residual's has fewer than eight digits in a scatter matrix.
_MIN_RESIDUAL_FRACTION = 1e-7
_MAX_VALUES_FOR_FULL_QR = 2**14
_MAX_REMAINDER_PASSES = 3
_ORIGIN_SAMPLE_SIZE = 15
_PEAK_FACTOR_COPIES = 6  # held at once during a fit


def _append_rows(factor: Floats, rows: Floats) -> Floats:
    """Return a factor of [factor; rows] that is square and triangular, or has fewer rows than columns."""
    column_count = factor.shape[1]
    if len(factor) == column_count:
        return append_rows_to_factor(factor, rows)
    stacked = np.vstack([factor, rows])
    return compute_r_factor(stacked) if len(stacked) >= column_count else stacked


@dataclass(frozen=True, eq=False)
class ScatterStatistics:
    """The weighted mean and scatter matrix of the rows z = [x, y]. ``a + b`` describes the rows of both.

    The scatter matrix S = Σ weight·(z − mean)ᵀ(z − mean) is stored as a square root, which loses half as many digits.

    Attributes
    ----------
    feature_count : int
        Number of columns of x.
    row_count : int
        Number of rows with a positive weight.
    total_weight : float
        Sum of the weights.
    origin : ndarray of shape (n_features + n_targets,)
        A point near the mean.
    offset : ndarray of shape (n_features + n_targets,)
        The mean minus `origin`. It is stored separately so that rows far from zero lose no digits.
    factor : ndarray of shape (n_factor_rows, n_features + n_targets)
        F with FᵀF = S. It is square and upper triangular, or else has fewer rows than columns.
    """

    feature_count: int
    row_count: int
    total_weight: float
    origin: Floats
    offset: Floats
    factor: Floats

    @property
    def target_count(self) -> int:
        """Number of columns of y."""
        return len(self.origin) - self.feature_count

    @property
    def mean(self) -> Floats:
        """Weighted mean of [x, y], of shape (n_features + n_targets,)."""
        return self.origin + self.offset

    def __add__(self, other: ScatterStatistics) -> ScatterStatistics:
        """S = S₁ + S₂ + (W₁W₂/W)·δᵀδ, where δ is the difference of the means."""
        if (self.feature_count, self.target_count) != (other.feature_count, other.target_count):
            raise ValueError(
                f"One chunk has {self.feature_count} features and {self.target_count} targets, the other "
                f"{other.feature_count} and {other.target_count}. Pass the same features and targets in every chunk."
            )
        heavier, lighter = (self, other) if self.total_weight >= other.total_weight else (other, self)
        total_weight = self.total_weight + other.total_weight
        mean_difference = (lighter.origin - heavier.origin) + (lighter.offset - heavier.offset)
        lighter_fraction = lighter.total_weight / total_weight
        between_row = math.sqrt(heavier.total_weight * lighter_fraction) * mean_difference
        taller, shorter = sorted([self.factor, other.factor], key=len, reverse=True)
        if len(shorter) == len(mean_difference):
            within_factor = append_rows_to_factor(taller, shorter, is_triangular=True)
            factor = append_rows_to_factor(within_factor, between_row[None])
        else:
            factor = _append_rows(taller, np.vstack([shorter, between_row]))
        # The origin follows the mean, so that the offset stays small.
        offset = heavier.offset + lighter_fraction * mean_difference
        origin = heavier.origin + offset
        return ScatterStatistics(
            feature_count=self.feature_count,
            row_count=self.row_count + other.row_count,
            total_weight=total_weight,
            origin=origin,
            offset=offset - (origin - heavier.origin),
            factor=factor,
        )

    def compute_uncentered_factor(self) -> Floats:
        """Return a factor of Σ weight·zᵀz, in the same form as `factor`."""
        return _append_rows(self.factor, math.sqrt(self.total_weight) * self.mean[None])

    def triangularize_factor(self) -> ScatterStatistics:
        """Return the same statistics with a triangular factor. A short factor is otherwise almost the centered rows."""
        if len(self.factor) == len(self.origin):
            return self
        return replace(self, factor=compute_r_factor(self.factor))


class NonFiniteScatterError(ValueError):
    """The rows contain NaN or infinity, or values so large that their sums overflow."""

    def __str__(self) -> str:
        return "The values are not finite, or so large that their sums overflow. Divide X and y by a constant."


@dataclass(frozen=True)
class ScatterResult:
    statistics: ScatterStatistics
    pass_count: int = 1
    error_amplification: float = 1.0  # the rounding error of the factor, relative to that of a QR factor

    def __add__(self, other: ScatterResult) -> ScatterResult:
        """Merge two chunks. They were read once, however many passes each took in memory."""
        error_amplification = max(self.error_amplification, other.error_amplification)
        return ScatterResult(self.statistics + other.statistics, 1, error_amplification)


class _Factorization(NamedTuple):
    offset: Floats
    factor: Floats
    pass_count: int
    error_amplification: float


class _PartialFactor(NamedTuple):
    """The columns B that the scatter matrix resolves, and the regression of the other columns on them."""

    resolved_indices: Indices
    remaining_indices: Indices  # the other features, then the targets
    R: Floats
    T: Floats
    error_amplification: float


def _estimate_median_row(design: DesignMatrix, used_indices: Indices | None) -> Floats:
    """Return the median of a few rows. It consists of stored values, so a constant column shifts to exactly zero."""
    if used_indices is None:
        sample = design.copy_augmented_rows(slice(None, None, max(len(design) // _ORIGIN_SAMPLE_SIZE, 1)))
    else:
        sample = design.copy_augmented_rows(used_indices[:: max(len(used_indices) // _ORIGIN_SAMPLE_SIZE, 1)])
    sample.sort(axis=0)
    return sample[len(sample) // 2].copy()


def _factorize_wide_matrix(design: DesignMatrix, used_indices: Indices | None, origin: Floats) -> _Factorization:
    """Center no more rows than columns by one Householder reflection, pivoted on the row of largest weight."""
    order: slice | Indices = slice(None)
    if used_indices is not None:
        order = used_indices[np.argsort(-design.weights[used_indices], kind="stable")]
    root_weights = np.sqrt(design.get_weights(order))
    Z = design.copy_augmented_rows(order)
    Z -= origin
    if used_indices is not None:
        Z *= root_weights[:, None]
    root_total_weight = float(np.linalg.norm(root_weights))
    offset = (root_weights / root_total_weight) @ Z / root_total_weight
    reflection = (root_total_weight * offset + Z[0]) / (root_total_weight + root_weights[0])
    factor = Z[1:]
    for row_slice in generate_row_slices(len(factor), design.column_count):
        factor[row_slice] -= np.outer(root_weights[1:][row_slice], reflection)
    if len(Z) < len(design):
        # NaN or infinity in a row of zero weight is an error too, so it must reach the result.
        for row_slice in generate_row_slices(len(design), design.column_count):
            offset += (0 * design.copy_augmented_rows(row_slice)).sum()
    return _Factorization(offset, factor, 1, 1.0)


def _compute_cholesky_or_zeros(S: Floats) -> Floats:
    """Return the upper Cholesky factor, or zeros if S is not positive definite."""
    L, info = lapack.dpotrf(S.T, lower=True)
    return np.zeros(S.shape) if info else L.T


def _find_resolved_columns(S: Floats, column_norms: Floats, feature_count: int) -> _PartialFactor:
    """Select well-conditioned features from the upper triangle of S, the scatter matrix of unit columns."""
    feature_scatter = S[:feature_count, :feature_count]
    order = np.arange(len(S))
    R = _compute_cholesky_or_zeros(feature_scatter)
    amplification = estimate_inverse_norm(R) ** 2
    if amplification > _MAX_ERROR_AMPLIFICATION:
        L, permutation, rank = factorize_pivoted_cholesky(feature_scatter.T, 30 / _MAX_ERROR_AMPLIFICATION)
        while True:
            R = np.triu(L[:rank, :rank].T)
            amplification = estimate_inverse_norm(R) ** 2
            if amplification <= _MAX_ERROR_AMPLIFICATION:
                break
            rank = rank * 7 // 8
        order[:feature_count] = np.append(permutation[:rank], np.sort(permutation[rank:]))
    resolved, remaining = np.split(order, [len(R)])
    T = solve_cholesky(R, S[np.minimum.outer(resolved, remaining), np.maximum.outer(resolved, remaining)])
    T = T * column_norms[remaining] / column_norms[resolved, None]
    return _PartialFactor(resolved, remaining, R * column_norms[resolved], T, amplification)


def _reduce_remainder(design: DesignMatrix, origin: Floats, partial: _PartialFactor) -> tuple[Floats, Floats]:
    """Return the R factor of √weight·[1, E], and the weighted Z_BᵀE, where Z is measured from the origin."""
    resolved = partial.resolved_indices
    remaining = partial.remaining_indices
    feature_count = design.feature_count
    size = len(remaining) + 1
    remainder_map = np.zeros((design.column_count, len(remaining)))
    remainder_map[resolved] = -partial.T
    remainder_map[remaining, np.arange(len(remaining))] = 1.0
    stays_sparse = design.is_mostly_zero and len(resolved) > 0 and not origin[:feature_count].any()
    block_rows = max(2**16 // (size if stays_sparse else design.column_count), min(size, 512), 64)

    @np.errstate(all="ignore")
    def reduce_rows(row_slice: slice) -> tuple[Floats, Floats]:
        R = np.zeros((size, size), order="F")
        products = np.zeros((feature_count, len(remaining)))
        for block in split_slice(row_slice, block_rows):
            X = design.X[block] if stays_sparse else design.copy_shifted_features(block, origin[:feature_count])
            Y = design.Y[block] - origin[feature_count:]
            E = np.empty((len(Y), size), order="F")
            E[:, 0] = 1.0
            if len(resolved):
                E[:, 1:] = X @ remainder_map[:feature_count]
                E[:, size - Y.shape[1] :] += Y
                products += X.T @ (E[:, 1:] * design.weights[block, None] if design.is_weighted else E[:, 1:])
            else:
                E[:, 1 : 1 + feature_count] = X
                E[:, 1 + feature_count :] = Y
            if design.is_weighted:
                E *= np.sqrt(design.weights[block, None])
            update_qr_factor(R, E)
        return R, products

    total_factor = np.zeros((size, size), order="F")
    total_products = np.zeros((feature_count, len(remaining)))
    row_slices = generate_slices(len(design), max(16 * block_rows, 8 * size))
    for batch in generate_slices(len(row_slices), max(min(2**25 // remainder_map.size, 64), 2)):
        for slice_factor, slice_products in map_in_threads(reduce_rows, row_slices[batch]):
            update_qr_factor(total_factor, slice_factor, is_triangular=True)
            total_products += slice_products
    return total_factor, total_products[resolved]


def _complete_factor(design: DesignMatrix, origin: Floats, offset: Floats, partial: _PartialFactor) -> _Factorization:
    """Extend a partial factor to all columns. The pass count includes the pass that gave `partial`."""
    resolved, remaining, R, T, error_amplification = partial
    offset = offset.copy()
    pass_count = 1
    for _ in range(_MAX_REMAINDER_PASSES):
        reduced, products = _reduce_remainder(design, origin, partial._replace(T=T))
        pass_count += 1
        remainder_mean = reduced[0, 1:] / reduced[0, 0]
        remainder_factor = reduced[1:, 1:]
        offset[remaining] = offset[resolved] @ T + remainder_mean
        # The component of B in the remainder corrects T. It also inflates the remainder, so it must be negligible.
        centered_products = products - np.outer(offset[resolved], remainder_mean * reduced[0, 0] ** 2)
        component = solve_triangular(R, centered_products, transposed=True)
        T = T + solve_triangular(R, component)
        rounding_error = (
            EPSILON * math.sqrt(len(design)) / 2 * compute_column_norms(compute_column_norms(R)[:, None] * T)
        )
        if (compute_column_norms(component) <= rounding_error).all():
            break
        if remainder_factor.diagonal().all():
            relative_component = solve_triangular(remainder_factor, component.T, transposed=True).T
            if compute_column_norms(relative_component).max() < 1e-7:
                break
    factor: Floats = np.zeros((design.column_count, design.column_count), order="F")
    factor[: len(R), resolved] = R
    factor[: len(R), remaining] = R @ T
    factor[len(R) :, remaining] = remainder_factor
    is_permuted = (np.diff(np.append(resolved, remaining)) < 0).any()
    return _Factorization(offset, compute_r_factor(factor) if is_permuted else factor, pass_count, error_amplification)


def _factorize_tall_matrix(design: DesignMatrix, origin: Floats, total_weight: float) -> _Factorization:
    feature_count = design.feature_count
    products = compute_shifted_cross_product(design, origin)
    column_sums = products[:-1, -1]
    offset = column_sums / total_weight
    if not np.isfinite(offset).all():
        raise NonFiniteScatterError
    column_norms = np.sqrt(products.diagonal()[:-1])
    column_norms[column_norms == 0] = 1.0
    if column_norms.min() > 1e-140 and column_norms.max() < 1e140:
        S = products[:-1, :-1] - np.outer(offset, column_sums)
        S /= column_norms
        S /= column_norms[:, None]
        R = _compute_cholesky_or_zeros(S)
        if R.diagonal()[feature_count:].min() ** 2 >= _MIN_RESIDUAL_FRACTION:
            amplification = estimate_inverse_norm(np.ascontiguousarray(R[:feature_count, :feature_count])) ** 2
            if amplification <= _MAX_ERROR_AMPLIFICATION:
                R *= column_norms
                return _Factorization(offset, R, 1, amplification)
        # Ordinary QR is more accurate. It is also faster on few values, or if few columns are resolved.
        if len(design) * design.column_count > _MAX_VALUES_FOR_FULL_QR:
            partial = _find_resolved_columns(S, column_norms, feature_count)
            if 2 * len(partial.R) > feature_count:
                return _complete_factor(design, origin, offset, partial)
    all_indices = np.arange(len(origin))
    empty_factor = _PartialFactor(all_indices[:0], all_indices, np.empty((0, 0)), np.empty((0, len(origin))), 1.0)
    return _complete_factor(design, origin, offset, empty_factor)


def _shift_sparse_features(design: DesignMatrix, origin: Floats) -> tuple[DesignMatrix, Floats]:
    """Return X minus its origin, and the remaining origin. Only dense columns have a nonzero median."""
    feature_origin = origin[: design.feature_count]
    if not feature_origin.any():
        return design, origin
    shifted_design = replace(design, X=center_rows(design.X, feature_origin))
    shifted_design.X.sum_duplicates()
    return shifted_design, np.append(0 * feature_origin, origin[design.feature_count :])


def compute_scatter_statistics(design: DesignMatrix) -> ScatterResult:
    """Compute the statistics; in one pass and without a copy of X, if it is well conditioned.

    Raises `NonFiniteScatterError` if the result is not finite.
    """
    used_indices = np.flatnonzero(design.weights) if design.is_weighted else None
    row_count = len(design) if used_indices is None else len(used_indices)
    column_count = design.column_count
    check_memory(
        _PEAK_FACTOR_COPIES * 8 * min(row_count, column_count) * column_count,
        f"Exact least squares on {row_count:,} rows and {column_count:,} columns",
        lambda _: "Pass fewer columns, or a sparse X and alpha > 0.",
    )
    origin = _estimate_median_row(design, used_indices)
    with np.errstate(all="ignore"):
        total_weight = float(row_count if used_indices is None else design.weights.sum())
        if row_count <= column_count:
            result = _factorize_wide_matrix(design, used_indices, origin)
        elif design.is_mostly_zero:
            result = _factorize_tall_matrix(*_shift_sparse_features(design, origin), total_weight)
        else:
            result = _factorize_tall_matrix(design, origin, total_weight)
        if not math.isfinite(total_weight + (origin + result.offset).sum() + result.factor.sum()):
            raise NonFiniteScatterError
    statistics = ScatterStatistics(design.feature_count, row_count, total_weight, origin, result.offset, result.factor)
    return ScatterResult(statistics, result.pass_count, result.error_amplification)
