"""Exact leave-one-out residuals e/(1 − h) for any number of penalties, and the search for the best penalty."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeGuard

import numpy as np
from scipy import linalg, optimize

from gramfit.linalg.design_matrix import DesignMatrix, get_dense_rows
from gramfit.linalg.lapack import invert_upper_triangular
from gramfit.linalg.residuals import compute_residuals
from gramfit.linalg.scatter import ScatterStatistics, compute_scatter_statistics
from gramfit.solvers.least_squares.system import NormalEquations, find_column_basis
from gramfit.utils.threads import generate_slices, map_in_threads
from gramfit.utils.typing import Floats, Indices

# A penalty, a search over a range that follows the data's scale, or a list of candidates.
type Alpha = float | Literal["loo"] | Sequence[float] | Floats
type ErrorFunction = Callable[[Floats], Floats]

# If a leverage h is closer to 1 than this, 1 − h has too few digits.
_MIN_ONE_MINUS_LEVERAGE = 1e-6


class AlphaSearchResult(NamedTuple):
    alphas: Floats
    loo_errors: Floats

    @property
    def best_alpha(self) -> float:
        return float(self.alphas[np.argmin(self.loo_errors)])


def is_fixed_alpha(alpha: Alpha) -> TypeGuard[float]:
    return isinstance(alpha, float) or not (isinstance(alpha, str) or np.ndim(alpha))


def evaluate_candidates(compute_errors: ErrorFunction, candidates: Alpha) -> AlphaSearchResult:
    alphas = np.array(candidates, np.float64)
    return AlphaSearchResult(alphas, compute_errors(alphas))


def search_grid(compute_errors: ErrorFunction, min_alpha: float, max_alpha: float) -> AlphaSearchResult:
    """Evaluate a geometric grid, and a finer one around its best point. The result is sorted by alpha."""
    decade_count = np.log10(max_alpha) - np.log10(min_alpha)
    coarse_alphas = np.geomspace(min_alpha, max_alpha, int(np.clip(2 * decade_count, 12, 60)))
    coarse_errors = compute_errors(coarse_alphas)
    best_index = int(np.argmin(coarse_errors))
    lower_neighbor = coarse_alphas[max(best_index - 1, 0)]
    upper_neighbor = coarse_alphas[min(best_index + 1, len(coarse_alphas) - 1)]
    fine_alphas = np.geomspace(lower_neighbor, upper_neighbor, 16)[1:-1]
    alphas, order = np.unique(np.concatenate([coarse_alphas, fine_alphas]), return_index=True)
    return AlphaSearchResult(alphas, np.concatenate([coarse_errors, compute_errors(fine_alphas)])[order])


def search_by_brent(compute_errors: ErrorFunction, min_alpha: float, max_alpha: float) -> AlphaSearchResult:
    """Like `search_grid`, for penalties that each cost a factorization: Brent's method on the logarithm."""
    errors_by_alpha: dict[float, float] = {}

    def compute_error(exponent: float) -> float:
        alpha = 10**exponent
        return errors_by_alpha.setdefault(alpha, compute_errors(np.array([alpha]))[0])

    optimize.minimize_scalar(compute_error, bounds=np.log10([min_alpha, max_alpha]), options={"xatol": 0.1})
    return AlphaSearchResult(*np.transpose(sorted(errors_by_alpha.items())))


class _RowTerms(NamedTuple):
    """The terms of some rows that do not depend on the penalty."""

    coordinates: Floats  # q
    residuals: Floats  # e(0)
    one_minus_leverages: Floats  # 1 − h(0)
    removed_weights: Floats


def check_leave_one_out_row_count(row_count: int) -> None:
    if row_count < 2:
        raise ValueError("Leave-one-out needs more than 1 sample. Pass at least two rows with a positive weight.")


class LeaveOneOutPath:
    """With the singular values s of X and a row's coordinates q along the singular vectors, a penalty α gives

        e(α) = e(0) + Σ q·c·α/(s² + α),    1 − h(α) = 1 − h(0) + weight·Σ q²·α/(s² + α),

    where c are the coordinates of y. Both only add to the unpenalized values, so small penalties lose no digits.
    With `frequency_weights`, a weight counts duplicates, of which one is left out.
    """

    def __init__(self, equations: NormalEquations, design: DesignMatrix, *, frequency_weights: bool = False) -> None:
        self._equations = equations
        self._design = design
        self._frequency_weights = frequency_weights
        basis = equations.basis
        A = basis.R if basis.is_full_rank else basis.R @ basis.row_space.U.T
        # With the largest columns first, the small singular values keep their relative accuracy.
        A = A[:, np.argsort(-np.abs(A).max(axis=0, initial=0.0))]
        axes, self._singular_values, _ = linalg.svd(A, lapack_driver="gesvd" if len(A) < 200 else "gesdd")
        self._whitening_matrix = invert_upper_triangular(basis.R) @ axes
        self._target_coordinates = axes.T @ basis.projected_targets
        self._unpenalized_function = equations.create_affine_function(equations.replace_alpha(0.0).solve_coordinates())

    def _get_removed_weights(self, rows: slice | Indices) -> Floats:
        weights = self._design.get_weights(rows)
        return np.minimum(weights, 1.0) if self._frequency_weights else weights

    def _compute_row_terms(self, rows: slice | Indices) -> _RowTerms:
        equations = self._equations
        subset = self._design.select_rows(rows)
        X = equations.center_rows(get_dense_rows(subset.X, slice(None)))
        if not np.array_equal(equations.basis.independent_indices, np.arange(X.shape[1])):
            X = X[:, equations.basis.independent_indices]
        coordinates = X @ self._whitening_matrix
        removed_weights = self._get_removed_weights(rows)
        leverages = removed_weights * (np.einsum("ij,ij->i", coordinates, coordinates) + equations.intercept_variance)
        residuals = compute_residuals(subset, self._unpenalized_function)
        return _RowTerms(coordinates, residuals, 1 - leverages, removed_weights)

    def _apply_penalties(self, terms: _RowTerms, shrinkage: Floats) -> Floats:
        """Return e(α)/(1 − h(α)), of shape (row_count, alpha_count, target_count). `shrinkage` is α/(s² + α)."""
        row_count, target_count = terms.residuals.shape
        rank, alpha_count = shrinkage.shape
        shrunk_targets = shrinkage[:, :, None] * self._target_coordinates[:, None, :]
        residuals = terms.coordinates @ shrunk_targets.reshape(rank, alpha_count * target_count)
        residuals = residuals.reshape(row_count, alpha_count, target_count)
        residuals += terms.residuals[:, None]
        one_minus_leverages = (terms.coordinates * terms.coordinates) @ shrinkage
        one_minus_leverages *= terms.removed_weights[:, None]
        one_minus_leverages += terms.one_minus_leverages[:, None]
        residuals /= one_minus_leverages[:, :, None]
        return residuals

    def _compute_unit_leverage_residuals(self, indices: Indices, alphas: Floats) -> Floats:
        """Like `_apply_penalties`, for rows whose leverage is 1 or nearly so."""
        equations = self._equations
        design = self._design
        check_leave_one_out_row_count(equations.statistics.row_count)
        other_weights = np.array(design.get_weights())
        other_weights[indices] -= self._get_removed_weights(indices)
        other_statistics = None
        other_rank = 0
        if other_weights.any():
            other_statistics = compute_scatter_statistics(DesignMatrix(design.X, design.Y, other_weights)).statistics
            other_rank = find_column_basis(other_statistics, equations.fit_intercept).rank + equations.intercept_count
        if other_rank + len(indices) != equations.basis.rank + equations.intercept_count:
            return np.array([self._refit_without_row(index, indices, other_statistics, alphas) for index in indices])
        # Each row adds a dimension, so e(0) = 1 − h(0) = 0 and α cancels. At α = 0 that is the minimum-norm fit.
        terms = self._compute_row_terms(indices)
        terms = terms._replace(residuals=0 * terms.residuals, one_minus_leverages=0 * terms.one_minus_leverages)
        max_singular_value = self._singular_values[0]
        relative_eigenvalues = (self._singular_values[:, None] / max_singular_value) ** 2
        relative_alphas = alphas / max_singular_value / max_singular_value
        shrinkage = (relative_eigenvalues[-1] + relative_alphas) / (relative_eigenvalues + relative_alphas)
        return self._apply_penalties(terms, shrinkage)

    def _refit_without_row(
        self, row_index: int, unit_leverage_indices: Indices, other_statistics: ScatterStatistics | None, alphas: Floats
    ) -> Floats:
        """Return one row's residuals for each penalty. `other_statistics` excludes all `unit_leverage_indices`."""
        design = self._design
        chunks = [] if other_statistics is None else [other_statistics]
        retained = unit_leverage_indices[unit_leverage_indices != row_index]
        if len(retained):
            subset = DesignMatrix(design.X[retained], design.Y[retained], self._get_removed_weights(retained))
            chunks.append(compute_scatter_statistics(subset).statistics)
        equations = NormalEquations(functools.reduce(operator.add, chunks), self._equations.fit_intercept, 0.0)
        [row] = equations.center_rows(design.copy_augmented_rows(slice(row_index, row_index + 1)))
        x, y = np.split(row, [design.feature_count])
        solutions = (equations.replace_alpha(alpha).solve_coordinates() for alpha in alphas)
        return np.array([y - x @ equations.basis.compute_min_norm_coef(z) for z in solutions])

    def _map_residuals[Result](self, alphas: Floats, consume: Callable[[Indices, Floats], Result]) -> list[Result]:
        """Return `consume(row_indices, residuals)` for groups that contain every row once."""
        with np.errstate(all="ignore"):
            shrinkage = 1 / (1 + (self._singular_values[:, None] / np.sqrt(alphas)) ** 2)

        def process_rows(row_slice: slice) -> tuple[Result, Indices]:
            terms = self._compute_row_terms(row_slice)
            indices = np.arange(row_slice.start, row_slice.stop)
            has_unit_leverage = terms.one_minus_leverages < _MIN_ONE_MINUS_LEVERAGE
            terms.one_minus_leverages[has_unit_leverage] = 1.0  # a placeholder, as these rows are processed later
            residuals = self._apply_penalties(terms, shrinkage)
            is_regular = ~has_unit_leverage if has_unit_leverage.any() else slice(None)
            return consume(indices[is_regular], residuals[is_regular]), indices[has_unit_leverage]

        values_per_row = self._design.column_count + len(alphas) * self._equations.statistics.target_count
        outcomes = map_in_threads(process_rows, generate_slices(len(self._design), max(2**17 // values_per_row, 256)))
        results = [result for result, _ in outcomes]
        deferred_indices = np.concatenate([indices for _, indices in outcomes])
        if len(deferred_indices):
            results.append(consume(deferred_indices, self._compute_unit_leverage_residuals(deferred_indices, alphas)))
        return results

    def compute_residuals(self, alpha: float) -> Floats:
        """Return y − f(x) for each row and target, with f fitted to the other rows."""
        out = np.empty(self._design.Y.shape)

        def store_residuals(indices: Indices, residuals: Floats) -> None:
            out[indices] = residuals[:, 0]

        self._map_residuals(np.array([alpha]), store_residuals)
        return out

    def compute_errors(self, alphas: Floats) -> Floats:
        """Return half the weighted mean squared residual for each penalty, averaged over the targets."""

        def sum_squares(indices: Indices, residuals: Floats) -> Floats:
            return np.tensordot(self._design.get_weights(indices), np.square(residuals, out=residuals), 1).mean(axis=1)

        return np.sum(self._map_residuals(alphas, sum_squares), axis=0) / (2 * self._equations.statistics.total_weight)

    def search_alpha(self, alpha: Alpha) -> AlphaSearchResult:
        """Evaluate the candidates in `alpha` or, for "loo", a range that covers the squared singular values."""
        if not isinstance(alpha, str):
            return evaluate_candidates(self.compute_errors, alpha)
        values = np.clip(self._singular_values if self._equations.basis.rank else np.ones(1), 1e-150, 1e150)
        return search_grid(self.compute_errors, 1e-9 * values[-1] ** 2, 1e4 * values[0] ** 2)
