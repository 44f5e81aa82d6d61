"""Selects the penalty and the method for a linear least-squares problem, and certifies the solution.

The default method is direct, with iterative refinement against the rows if digits are missing. For so many columns that
a basis would cost far more than the coefficients, there are the row Gram matrix and sparse conjugate gradients.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, cg

from gramfit.linalg.design_matrix import DesignMatrix
from gramfit.linalg.lapack import EPSILON, compute_column_norms, estimate_inverse_norm, solve_cholesky, solve_triangular
from gramfit.linalg.residuals import compute_residual_sums, compute_residuals
from gramfit.linalg.scatter import ScatterResult, compute_scatter_statistics
from gramfit.solvers.certificate import LinearCertificate
from gramfit.solvers.least_squares.leave_one_out import Alpha, AlphaSearchResult, LeaveOneOutPath, is_fixed_alpha
from gramfit.solvers.least_squares.system import NormalEquations
from gramfit.utils.matrices import center_rows
from gramfit.utils.threads import generate_slices, get_thread_count, map_in_threads
from gramfit.utils.typing import Floats, Matrix

_MAX_VIOLATION = 1e-9
_MAX_RELATIVE_GAP = 1e-4

# Up to this many values, refinement takes no longer than the overhead of a fit.
_MAX_SMALL_PROBLEM_VALUES = 2**14
_MAX_UNREFINED_ERROR = 1e-12
_MAX_REFINEMENT_PASSES = 8

_MAX_GRAM_CONDITION = 1e8
_MAX_CG_STEPS = 20_000

# Above this many values in the scatter factor, sparse ridge regression uses conjugate gradients instead.
_MAX_SPARSE_FACTOR_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class LinearSolution:
    coef: Floats  # (feature_count, target_count)
    intercept: Floats  # (target_count,)
    residual_norms: Floats  # √Σ weight·(y − f(x))², for each target
    certificate: LinearCertificate


def compute_max_ratio(numerators: Floats, denominators: Floats) -> float:
    """Return the largest ratio, with 1 in place of a denominator that is not positive."""
    return float((numerators / np.where(denominators > 0, denominators, 1.0)).max(initial=0.0))


def compute_half_squared_norm(values: Floats) -> float:
    return float(np.vdot(values, values)) / 2


def _compute_objective(residual_norms: Floats, coef: Floats, alpha: float) -> float:
    # Without a penalty, the norm of the coefficients may overflow harmlessly.
    penalty = alpha * compute_half_squared_norm(coef) if alpha else 0.0
    return compute_half_squared_norm(residual_norms) + penalty


def create_certificate(
    *,
    violation: float,
    primal: float,
    gap: float,
    null_objective: float,
    condition: float,
    rounding_error: float,
    pass_count: int,
) -> LinearCertificate:
    """Decide whether a fit has converged. `null_objective` is the objective with all coefficients zero.

    Huge coefficients make any relative gradient small, so the gap is tested too.
    """
    converged = violation <= _MAX_VIOLATION and not gap > _MAX_RELATIVE_GAP * null_objective
    return LinearCertificate(
        converged=converged,
        violation=violation,
        primal=primal,
        dual=primal - gap,
        convex=True,
        reason="converged" if converged else "stall",
        condition=condition,
        rounding=rounding_error,
        passes=pass_count,
    )


class _Estimate(NamedTuple):
    z: Floats  # basis coordinates
    coef: Floats
    intercept: Floats
    residual_norms: Floats
    rounding_error: float
    refinement_pass_count: int


def _refine_solution(
    equations: NormalEquations, z: Floats, convergence_rate: float, design: DesignMatrix
) -> _Estimate | None:
    """Take Newton steps from exact gradients, or return None if their sums overflow.

    Each step multiplies the error by about `convergence_rate` at most.
    """
    basis = equations.basis
    independent = basis.independent_indices
    offset = equations.offset[independent]
    column_norms = basis.column_norms[independent, None]
    convergence_rate = min(convergence_rate, 1)
    function = equations.create_affine_function(z)
    previous_change = math.inf
    pass_count = 0
    while True:
        sums = compute_residual_sums(design, function)
        pass_count += 1
        negative_gradient = sums.feature_products[independent] - offset[:, None] * sums.residuals
        step = equations.compute_newton_step(negative_gradient - equations.compute_penalty_gradient(z))
        z_norms = np.maximum(compute_column_norms(column_norms * z), compute_column_norms(column_norms * (z + step)))
        change = compute_max_ratio(compute_column_norms(column_norms * step), z_norms)
        if not math.isfinite(change + sums.squared_residuals.sum()):
            return None
        step_at_center = sums.residuals * equations.intercept_variance
        step_at_origin = step_at_center - offset @ step
        z = z + step
        has_stalled = pass_count > 2 and change > previous_change / 2
        if change * convergence_rate < EPSILON / 16 or has_stalled or pass_count == _MAX_REFINEMENT_PASSES:
            break
        value_at_origin = function.value_at_origin + step_at_origin
        function = function._replace(coef=basis.compute_basic_coef(z), value_at_origin=value_at_origin)
        previous_change = change
    # The intercept is minus the residual at x = y = 0. It includes the last step before that is rounded into z.
    intercept: Floats = np.zeros(z.shape[1])
    if equations.fit_intercept:
        intercept_decrease = function.origin[independent] @ step - step_at_origin
        zero_row = DesignMatrix(np.zeros((1, design.feature_count)), intercept_decrease[None])
        intercept = -compute_residuals(zero_row, function)[0]
    coef = basis.compute_min_norm_coef(z)
    if not basis.is_full_rank:
        intercept = intercept + equations.feature_center @ (basis.compute_basic_coef(z) - coef)
    squared_norms = (
        sums.squared_residuals
        - sums.residuals * step_at_center
        - 2 * (negative_gradient * step).sum(axis=0)
        + compute_column_norms(basis.R @ step) ** 2
    )
    rounding_error = max(change if has_stalled else change * convergence_rate, EPSILON)
    return _Estimate(z, coef, intercept, np.sqrt(np.maximum(squared_norms, 0)), rounding_error, pass_count)


def _estimate_solution(
    equations: NormalEquations, target_norms: Floats, design: DesignMatrix | None, error_amplification: float
) -> _Estimate:
    basis = equations.basis
    z = equations.solve_coordinates()
    coef = basis.compute_min_norm_coef(z)
    residual_norms = compute_column_norms(equations.compute_factor_residuals(coef))
    # Wedin's bound: the condition number enters squared, in proportion to the relative residual.
    base_error = 8 * EPSILON * max(basis.condition, error_amplification)
    residual_sensitivity = min(basis.condition, basis.condition**2 / error_amplification)
    rounding_error = base_error * (1 + residual_sensitivity * compute_max_ratio(residual_norms, target_norms))
    if design is not None and base_error < 0.5:
        min_target_norm = target_norms[target_norms > 0].min(initial=1.0)
        min_norm = min(min_target_norm, basis.column_norms[basis.independent_indices].min(initial=1.0))
        is_small = len(design) * design.column_count <= _MAX_SMALL_PROBLEM_VALUES
        if min_norm > 1e-100 and (rounding_error > _MAX_UNREFINED_ERROR or is_small):
            refined = _refine_solution(equations, z, 8 * base_error * basis.condition, design)
            if refined is not None:
                return refined
    return _Estimate(z, coef, equations.compute_intercept(coef), residual_norms, rounding_error, 0)


def _solve_directly(
    equations: NormalEquations, design: DesignMatrix | None, error_amplification: float, pass_count: int
) -> LinearSolution:
    """Return the minimizer of minimum norm. Given the rows, it is refined if that is necessary or cheap."""
    basis = equations.basis
    independent = basis.independent_indices
    with np.errstate(all="ignore"):
        target_norms = equations.compute_target_norms()
        estimate = _estimate_solution(equations, target_norms, design, error_amplification)
        coef = estimate.coef
        if not math.isfinite(coef.sum() + estimate.intercept.sum()):
            raise ValueError("The coefficients are too large for float64. Rescale the columns of X, or y.")
        # The check uses the returned coefficients and the full factor, not their reduction to the basis.
        scales = np.where(target_norms > 0, target_norms, 1.0)
        residuals = equations.compute_factor_residuals(coef) / scales
        penalty_gradient = equations.compute_penalty_gradient(estimate.z / scales)
        negative_gradient = (equations.factor[:, : len(coef)].T @ residuals)[independent] - penalty_gradient
        prediction_magnitudes = (basis.column_norms + basis.rounding_norms / _MAX_VIOLATION) @ np.abs(coef) / scales
        term_magnitudes = basis.column_norms[independent, None] * (1 + prediction_magnitudes) + np.abs(penalty_gradient)
        whitened_gradient = solve_triangular(equations.hessian_factor, negative_gradient, transposed=True)
        certificate = create_certificate(
            violation=compute_max_ratio(np.abs(negative_gradient), term_magnitudes),
            primal=_compute_objective(estimate.residual_norms, coef, equations.alpha),
            gap=compute_half_squared_norm(compute_column_norms(whitened_gradient) * scales),
            null_objective=compute_half_squared_norm(target_norms),
            condition=basis.condition,
            rounding_error=estimate.rounding_error,
            pass_count=pass_count + estimate.refinement_pass_count,
        )
    return LinearSolution(coef, estimate.intercept, estimate.residual_norms, certificate)


def _compute_row_gram_matrix(X: Floats) -> Floats:
    @np.errstate(all="ignore")
    def multiply_columns(columns: slice) -> Floats:
        return X[:, columns] @ X[:, columns].T

    column_slices = generate_slices(X.shape[1], math.ceil(X.shape[1] / min(get_thread_count(), 4)))
    return sum(map_in_threads(multiply_columns, column_slices), np.zeros(()))


def _solve_underdetermined(equations: NormalEquations, pass_count: int) -> LinearSolution | None:
    """Return w = Xᵀa with (XXᵀ + αI)·a = y, or None unless X is large and wide, and XXᵀ + αI is well conditioned."""
    statistics = equations.statistics
    feature_count = statistics.feature_count
    alpha = equations.alpha
    if statistics.row_count > feature_count or equations.factor.size <= _MAX_SMALL_PROBLEM_VALUES:
        return None
    X, Y = np.hsplit(equations.factor, [feature_count])
    with np.errstate(all="ignore"):
        K = _compute_row_gram_matrix(X)
        K[np.diag_indices(len(K))] += alpha
        row_norms = np.sqrt(K.diagonal())
        if not 1e-100 < row_norms.min() <= row_norms.max() < 1e100:
            return None
        R, info = lapack.dpotrf((K / row_norms / row_norms[:, None]).T, overwrite_a=True)
        condition = math.inf if info else estimate_inverse_norm(R)
        storage_error = EPSILON * math.sqrt(statistics.total_weight) * np.linalg.norm(statistics.mean[:feature_count])
        if condition**2 > _MAX_GRAM_CONDITION or 1e3 * storage_error * condition > row_norms.min():
            return None
        R *= row_norms
        dual_coef = np.zeros(Y.shape)
        coef = np.zeros((feature_count, statistics.target_count))
        residuals = Y
        for _ in range(3):
            step = solve_cholesky(R, residuals - alpha * dual_coef)
            dual_coef += step
            coef += X.T @ step
            residuals = Y - X @ coef
        # At the optimum the residuals are αa, so zero without a penalty. Any difference is the duality gap.
        gap_norms = compute_column_norms(residuals - alpha * dual_coef)
        residual_norms = compute_column_norms(alpha * dual_coef)
        violation = compute_max_ratio(gap_norms, compute_column_norms(Y))
        primal = _compute_objective(residual_norms, coef, alpha)
        if not math.isfinite(violation + primal):
            return None
        certificate = create_certificate(
            violation=violation,
            primal=primal,
            gap=compute_half_squared_norm(gap_norms),
            null_objective=compute_half_squared_norm(Y),
            condition=condition,
            rounding_error=8 * EPSILON * condition,
            pass_count=pass_count,
        )
    return LinearSolution(coef, equations.compute_intercept(coef), residual_norms, certificate)


def _solve_by_conjugate_gradients(design: DesignMatrix, fit_intercept: bool, alpha: float) -> LinearSolution:
    """Solve sparse ridge regression on scaled columns, which are centered implicitly so that they stay sparse."""
    X: Matrix = sparse.csr_array(design.X)
    weights = np.array(design.get_weights())
    total_weight = weights.sum()
    averaging_weights = weights * (1 / total_weight) if fit_intercept else np.zeros(len(weights))

    def sum_squared_columns(matrix: Matrix) -> Floats:
        return sparse.csr_array(matrix).power(2).T @ weights

    # A column far from zero is dense already, so shifting it costs nothing and preserves its digits.
    mean = X.T @ averaging_weights
    origin = np.where(total_weight * mean**2 > sum_squared_columns(X) / 2, mean, 0.0)
    if origin.any():
        X = center_rows(X, origin)
    offset = X.T @ averaging_weights
    scales = np.sqrt(np.maximum(sum_squared_columns(X) - total_weight * offset**2, 0) + alpha)
    target_means = averaging_weights @ design.Y
    Y = design.Y - target_means
    pass_count = 2

    def multiply_transposed(residuals: Floats) -> Floats:
        return (X.T @ (weights * residuals) - offset * (weights @ residuals)) / scales

    def multiply_hessian(scaled_direction: Floats) -> Floats:
        nonlocal pass_count
        pass_count += 2
        direction = scaled_direction / scales
        return multiply_transposed(X @ direction - offset @ direction) + alpha * direction / scales

    hessian = LinearOperator((len(scales), len(scales)), multiply_hessian, dtype=np.float64)
    scaled_coef = [cg(hessian, multiply_transposed(y), rtol=1e-13, maxiter=_MAX_CG_STEPS)[0] for y in Y.T]
    coef = np.column_stack(scaled_coef) / scales[:, None]
    residuals = Y - X @ coef + offset @ coef
    data_term = np.column_stack([multiply_transposed(column) for column in residuals.T])
    negative_gradient = data_term - alpha * coef / scales[:, None]
    gradient_norms = compute_column_norms(negative_gradient * scales[:, None])
    root_weights = np.sqrt(weights)[:, None]
    residual_norms = compute_column_norms(root_weights * residuals)
    # The Hessian is at least αI, which bounds the gap and the error of the coefficients.
    certificate = create_certificate(
        violation=compute_max_ratio(np.abs(negative_gradient), compute_column_norms(root_weights * Y)),
        primal=_compute_objective(residual_norms, coef, alpha),
        gap=compute_half_squared_norm(gradient_norms) / alpha,
        null_objective=compute_half_squared_norm(root_weights * Y),
        condition=float(scales.max()) / math.sqrt(alpha),
        rounding_error=compute_max_ratio(gradient_norms / alpha, compute_column_norms(coef)),
        pass_count=pass_count,
    )
    return LinearSolution(coef, target_means - (origin + offset) @ coef, residual_norms, certificate)


@dataclass(frozen=True)
class LeastSquaresOptions:
    """The parameters of `LinearNeuron` that define the problem."""

    fit_intercept: bool = True
    alpha: Alpha = 0.0
    positive: bool = False
    frequency_weights: bool = False


class LeastSquaresResult(NamedTuple):
    solution: LinearSolution
    alpha: float
    equations: NormalEquations | None  # None after conjugate gradients
    alpha_search: AlphaSearchResult | None


def _solve_nonnegative(equations: NormalEquations, pass_count: int) -> LinearSolution:
    """Solve with w ≥ 0, on the scatter factor instead of the rows."""
    feature_count = equations.statistics.feature_count
    basis = equations.basis
    penalty_rows = math.sqrt(equations.alpha) * np.eye(
        feature_count if equations.alpha else 1, equations.factor.shape[1]
    )
    stacked = np.vstack([equations.factor, penalty_rows])
    norms = compute_column_norms(stacked)
    norms[norms == 0] = 1.0
    feature_norms, target_norms = np.split(norms, [feature_count])
    A, B = np.hsplit(stacked / norms, [feature_count])
    A[:, feature_norms <= basis.rounding_norms] = 0
    unit_coef = np.column_stack([optimize.nnls(A, b, maxiter=30 * feature_count)[0] for b in B.T])
    # At the optimum, the gradient is zero for positive coefficients and non-negative for the others.
    gradient = A.T @ (A @ unit_coef - B)
    violations = np.where(unit_coef > 0, np.abs(gradient), np.maximum(-gradient, 0)) / (1 + unit_coef.sum(axis=0))
    coef = unit_coef * target_norms / feature_norms[:, None]
    residual_norms = compute_column_norms(equations.compute_factor_residuals(coef))
    certificate = create_certificate(
        violation=float(violations.max()),
        primal=_compute_objective(residual_norms, coef, equations.alpha),
        gap=float(np.abs((gradient * unit_coef).sum(axis=0)) @ target_norms**2),
        null_objective=compute_half_squared_norm(target_norms),
        condition=basis.condition,
        rounding_error=8 * EPSILON * basis.condition**2,
        pass_count=pass_count,
    )
    return LinearSolution(coef, equations.compute_intercept(coef), residual_norms, certificate)


def solve_from_scatter(
    scatter: ScatterResult, options: LeastSquaresOptions, design: DesignMatrix | None = None
) -> LeastSquaresResult:
    """Solve from the statistics. `design`, their rows, allows refinement, and is required to search for alpha."""
    alpha_search = None
    if is_fixed_alpha(options.alpha):
        equations = NormalEquations(scatter.statistics, options.fit_intercept, float(options.alpha))
    else:
        assert design is not None
        if options.positive:
            raise ValueError("Exact leave-one-out does not hold with positive=True. Set alpha to a number.")
        unpenalized = NormalEquations(scatter.statistics, options.fit_intercept, 0.0)
        path = LeaveOneOutPath(unpenalized, design, frequency_weights=options.frequency_weights)
        alpha_search = path.search_alpha(options.alpha)
        equations = unpenalized.replace_alpha(alpha_search.best_alpha)
    if options.positive:
        solution = _solve_nonnegative(equations, scatter.pass_count)
    else:
        solution = _solve_underdetermined(equations, scatter.pass_count) or _solve_directly(
            equations, design, scatter.error_amplification, scatter.pass_count
        )
    return LeastSquaresResult(solution, equations.alpha, equations, alpha_search)


def uses_conjugate_gradients(design: DesignMatrix, options: LeastSquaresOptions) -> bool:
    """Return whether `solve_least_squares` skips the scatter statistics, and so their test for NaN and infinity."""
    factor_size = min(len(design), design.column_count) * design.column_count
    if factor_size <= _MAX_SPARSE_FACTOR_VALUES or not design.is_mostly_zero:
        return False
    return not options.positive and is_fixed_alpha(options.alpha) and options.alpha > 0


def solve_least_squares(design: DesignMatrix, options: LeastSquaresOptions) -> LeastSquaresResult:
    if is_fixed_alpha(options.alpha) and uses_conjugate_gradients(design, options):
        alpha = float(options.alpha)
        return LeastSquaresResult(
            _solve_by_conjugate_gradients(design, options.fit_intercept, alpha), alpha, None, None
        )
    return solve_from_scatter(compute_scatter_statistics(design), options, design)
