"""The normal equations (C + αI)·w = u, factored on a rank-revealing basis of the columns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gramfit.linalg.lapack import (
    EPSILON,
    append_rows_to_factor,
    compute_column_norms,
    estimate_inverse_norm,
    invert_upper_triangular,
    solve_cholesky,
    solve_triangular,
)
from gramfit.linalg.residuals import AffineFunction
from gramfit.linalg.scatter import ScatterStatistics
from gramfit.utils.typing import Floats, Indices


class RowSpace(NamedTuple):
    """The QR factors of [I T]ᵀ = VU. The w of minimum norm for a given z is V·U⁻ᵀz."""

    V: Floats
    U: Floats


@dataclass(frozen=True, eq=False)
class ColumnBasis:
    """X[:, independent] = QR and X[:, dependent] = X[:, independent]·T.

    The columns are weighted, and centered if there is an intercept. Predictions depend on the coefficients w only
    through the coordinates z = w[independent] + T·w[dependent].
    """

    independent_indices: Indices
    dependent_indices: Indices
    R: Floats
    T: Floats
    projected_targets: Floats  # QᵀY
    column_norms: Floats  # of every column of X
    rounding_norms: Floats  # the norm of the rounding error in every column
    condition: float  # ‖R⁻¹‖ for unit columns

    @property
    def rank(self) -> int:
        return len(self.independent_indices)

    @property
    def is_full_rank(self) -> bool:
        return len(self.dependent_indices) == 0

    @cached_property
    def row_space(self) -> RowSpace:
        V, U = linalg.qr(np.vstack([np.eye(self.rank), self.T.T]), mode="economic", check_finite=False)
        return RowSpace(V, U)

    def compute_basic_coef(self, z: Floats) -> Floats:
        """Return, for each column of z, the w that is zero on the dependent columns."""
        coef = np.zeros((len(self.column_norms), z.shape[1]))
        coef[self.independent_indices] = z
        return coef

    def compute_min_norm_coef(self, z: Floats) -> Floats:
        """Return, for each column of z, the w of minimum norm."""
        coef = self.compute_basic_coef(z)
        if not self.is_full_rank:
            V, U = self.row_space
            coef[self.dependent_indices] = V[self.rank :] @ solve_triangular(U, z, transposed=True)
            # Computing the others by subtraction keeps the predictions exact, whatever the units of the columns.
            coef[self.independent_indices] -= self.T @ coef[self.dependent_indices]
        return coef

    def compute_null_space(self) -> Floats:
        """Return columns that span the changes of w that change no prediction."""
        null_space = self.compute_basic_coef(-self.T)
        null_space[self.dependent_indices, np.arange(len(self.dependent_indices))] = 1.0
        return null_space


def _zero_insignificant_entries(R: Floats, T: Floats, inverse_row_norms: Floats) -> Floats:
    """Return T with exact zeros in place of rounding errors, which a change of units would amplify."""
    tolerances = EPSILON * np.sqrt(1 + (T * T).sum(axis=0))
    is_insignificant = (np.abs(T) <= np.outer(inverse_row_norms, tolerances)) & (T != 0)
    cleaned = np.where(is_insignificant, 0.0, T)
    changed_indices = np.flatnonzero(is_insignificant.any(axis=0))
    errors = compute_column_norms(R @ (T - cleaned)[:, changed_indices])
    for j in changed_indices[errors > tolerances[changed_indices]]:
        column = R @ T[:, j]
        support = np.flatnonzero(cleaned[:, j])
        cleaned[support, j] = np.linalg.lstsq(R[:, support], column, rcond=EPSILON)[0]
        if np.linalg.norm(R @ cleaned[:, j] - column) > 2 * tolerances[j]:
            cleaned[:, j] = T[:, j]
    return cleaned


def find_column_basis(statistics: ScatterStatistics, fit_intercept: bool) -> ColumnBasis:
    """Treat a column as dependent if the others explain it to within the rounding errors of all those involved.

    Rounding errors come from the arithmetic, in proportion to a column's standard deviation, and from storing its
    values, in proportion to their magnitude. So neither units nor offsets change the rank.
    """
    feature_count = statistics.feature_count
    factor = statistics.factor if fit_intercept else statistics.compute_uncentered_factor()
    column_norms = compute_column_norms(factor[:, :feature_count])
    arithmetic_scales = (8 + 4 * math.sqrt(statistics.row_count + feature_count)) * column_norms
    storage_scales = math.sqrt(statistics.total_weight) * np.abs(statistics.mean[:feature_count])
    scales = arithmetic_scales + storage_scales
    rounding_norms = EPSILON * scales
    if len(factor) == factor.shape[1] and column_norms.all():
        R = np.ascontiguousarray(factor[:feature_count, :feature_count])
        condition = estimate_inverse_norm(R / column_norms)
        if condition * (scales / column_norms).max() * EPSILON < 1e-3:  # clearly of full rank
            indices = np.arange(feature_count)
            projected_targets = factor[:feature_count, feature_count:]
            return ColumnBasis(
                indices, indices[:0], R, R[:, :0], projected_targets, column_norms, rounding_norms, condition
            )
    scales = np.where(scales > 0, scales, 1.0)
    if not len(factor):
        factor = np.zeros((1, factor.shape[1]))
    projections, pivoted_factor, order = linalg.qr_multiply(
        factor[:, :feature_count] / scales, factor[:, feature_count:].T, pivoting=True
    )
    max_rank = min(
        int(np.count_nonzero(np.abs(pivoted_factor.diagonal()) > EPSILON)),
        statistics.row_count - 1 if fit_intercept else statistics.row_count,
    )
    # Column k of R⁻¹ is the combination of the first k + 1 pivots that is closest to zero, divided by its norm.
    inverse = invert_upper_triangular(pivoted_factor[:max_rank, :max_rank])
    is_independent = np.logical_and.accumulate(compute_column_norms(inverse) * EPSILON < 1)
    rank = int(np.count_nonzero(is_independent))
    independent = order[:rank].astype(np.intp)
    dependent = order[rank:].astype(np.intp)
    leading_block = pivoted_factor[:rank, :rank]
    T = solve_triangular(leading_block, pivoted_factor[:rank, rank:])
    T = _zero_insignificant_entries(leading_block, T, compute_column_norms(inverse[:rank, :rank].T))
    R = leading_block * scales[independent]
    return ColumnBasis(
        independent_indices=independent,
        dependent_indices=dependent,
        R=R,
        T=T * scales[dependent] / scales[independent, None],
        projected_targets=projections.T[:rank],
        column_norms=column_norms,
        rounding_norms=rounding_norms,
        condition=estimate_inverse_norm(R / column_norms[independent]),
    )


class _TriangularSystem(NamedTuple):
    factor: Floats
    right_hand_sides: Floats


class NormalEquations:
    """The problem of minimizing Σ weight·(y − b − x·w)² + α‖w‖². Centering eliminates the unpenalized intercept b.

    In the basis coordinates z it is ‖QᵀY − Rz‖² + α‖Pz‖², where ‖Pz‖ is the norm of the minimum-norm w.
    Every solution passes through the point `origin + offset`: the mean, or zero if there is no intercept.
    Factorizations are computed on first use.
    """

    def __init__(self, statistics: ScatterStatistics, fit_intercept: bool, alpha: float) -> None:
        self.statistics = statistics
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.origin = statistics.origin if fit_intercept else np.zeros(len(statistics.origin))
        self.offset = statistics.offset if fit_intercept else np.zeros(len(statistics.origin))
        self.intercept_count = 1 if fit_intercept else 0

    def replace_alpha(self, alpha: float) -> NormalEquations:
        """Return the equations for another penalty, which share the basis."""
        equations = NormalEquations(self.statistics, self.fit_intercept, alpha)
        equations.basis = self.basis
        return equations

    @cached_property
    def basis(self) -> ColumnBasis:
        return find_column_basis(self.statistics, self.fit_intercept)

    @cached_property
    def factor(self) -> Floats:
        """F with FᵀF = [X, Y]ᵀ[X, Y], centered if there is an intercept."""
        return self.statistics.factor if self.fit_intercept else self.statistics.compute_uncentered_factor()

    @property
    def feature_center(self) -> Floats:
        return (self.origin + self.offset)[: self.statistics.feature_count]

    @property
    def intercept_variance(self) -> float:
        """The variance of the prediction at the center, for unit noise."""
        return self.intercept_count / self.statistics.total_weight

    def center_rows(self, rows: Floats) -> Floats:
        """Center rows of X, or of [X, Y]."""
        return rows - self.origin[: rows.shape[1]] - self.offset[: rows.shape[1]]

    @cached_property
    def _penalized_system(self) -> _TriangularSystem:
        basis = self.basis
        rank = basis.rank
        if not self.alpha or not rank:
            return _TriangularSystem(basis.R, basis.projected_targets)
        size = rank + self.statistics.target_count
        data_rows = np.zeros((size, size), order="F")
        data_rows[:rank, :rank] = basis.R
        data_rows[:rank, rank:] = basis.projected_targets
        P = np.eye(rank) if basis.is_full_rank else invert_upper_triangular(basis.row_space.U).T
        penalty_rows = np.zeros((rank, size), order="F")
        penalty_rows[:, :rank] = math.sqrt(self.alpha) * P
        factor = append_rows_to_factor(data_rows, penalty_rows, is_triangular=basis.is_full_rank)
        return _TriangularSystem(np.asfortranarray(factor[:rank, :rank]), factor[:rank, rank:])

    @property
    def hessian_factor(self) -> Floats:
        """H with HᵀH = RᵀR + αPᵀP."""
        return self._penalized_system.factor

    @cached_property
    def _inverse_hessian_factor(self) -> Floats:
        return invert_upper_triangular(self.hessian_factor)

    def compute_penalty_gradient(self, z: Floats) -> Floats:
        """Return αPᵀPz."""
        if not self.alpha or self.basis.is_full_rank:
            return self.alpha * z
        return self.alpha * solve_cholesky(self.basis.row_space.U, z)

    def compute_newton_step(self, negative_gradient: Floats) -> Floats:
        return solve_cholesky(self.hessian_factor, negative_gradient)

    def solve_coordinates(self) -> Floats:
        """Return z, of shape (rank, target_count)."""
        z = solve_triangular(*self._penalized_system)
        if self.alpha:  # a penalty much larger than the data leaves few digits in the right-hand sides
            R = self.basis.R
            data_term = R.T @ (self.basis.projected_targets - R @ z)
            step = self.compute_newton_step(data_term - self.compute_penalty_gradient(z))
            if np.isfinite(step).all():
                z = z + step
        return z

    def _compute_value_at_origin(self, coef: Floats) -> Floats:
        return self.offset[len(coef) :] - self.offset[: len(coef)] @ coef

    def create_affine_function(self, z: Floats) -> AffineFunction:
        """Return the function through the center that has the coordinates z, and ignores the dependent columns."""
        coef = self.basis.compute_basic_coef(z)
        return AffineFunction(self.origin, coef, self._compute_value_at_origin(coef))

    def compute_intercept(self, coef: Floats) -> Floats:
        return self.origin[len(coef) :] - self.origin[: len(coef)] @ coef + self._compute_value_at_origin(coef)

    def compute_factor_residuals(self, coef: Floats) -> Floats:
        """Return the weighted residuals in the coordinates of `factor`, which preserve their norms."""
        return self.factor[:, len(coef) :] - self.factor[:, : len(coef)] @ coef

    def compute_target_norms(self) -> Floats:
        return compute_column_norms(self.factor[:, self.statistics.feature_count :])

    @cached_property
    def effective_parameter_count(self) -> float:
        """The trace of the hat matrix: the rank including the intercept, or less under a penalty."""
        if not self.alpha:
            return self.basis.rank + self.intercept_count
        whitened = solve_triangular(self.hessian_factor, self.basis.R.T, transposed=True)
        return float((whitened**2).sum()) + self.intercept_count

    def whiten_rows(self, X: Floats, *, is_exact: bool = False) -> Floats:
        """Return G with GGᵀ = X(C + αI)⁻¹Xᵀ, for centered rows X. A row that is not estimable contains infinity.

        Unless `is_exact`, the rows have rounding errors like those of the training rows.
        """
        basis = self.basis
        independent_columns = X[:, basis.independent_indices]
        if basis.is_full_rank:
            return independent_columns @ self._inverse_hessian_factor
        # By how much each row violates the linear dependence among the training columns.
        deviations = X[:, basis.dependent_indices] - independent_columns @ basis.T
        rounding_errors = 1e-9 * np.abs(X)
        if not is_exact:
            rounding_errors += basis.rounding_norms * (1e2 / math.sqrt(self.statistics.total_weight))
        propagated_errors = rounding_errors[:, basis.independent_indices] @ np.abs(basis.T)
        deviations[np.abs(deviations) <= rounding_errors[:, basis.dependent_indices] + propagated_errors] = 0
        if not self.alpha:
            is_inestimable = deviations.any(axis=1)
            whitened = independent_columns @ self._inverse_hessian_factor
            return np.column_stack([whitened, np.where(is_inestimable, np.inf, 0.0)])
        V, U = basis.row_space
        row_space_component = deviations @ V[basis.rank :]
        null_space_component = np.hstack([np.zeros(independent_columns.shape), deviations]) - row_space_component @ V.T
        coordinates = independent_columns + solve_triangular(U, row_space_component.T).T
        return np.hstack([coordinates @ self._inverse_hessian_factor, null_space_component / math.sqrt(self.alpha)])

    def compute_prediction_std(self, X: Floats) -> Floats:
        """Return the standard deviation of the prediction for each row, for unit noise."""
        whitened = self.whiten_rows(self.center_rows(X))
        return np.hypot(compute_column_norms(whitened.T), math.sqrt(self.intercept_variance))
