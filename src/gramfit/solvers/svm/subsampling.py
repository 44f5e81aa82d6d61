"""Two uses of the solution on a subsample: an initial point, and constraint generation.

Samples are in hash order, so any slice of them is a random subsample.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gramfit.backends.base import KernelMatrix
from gramfit.kernels import Polynomial, Radial
from gramfit.linalg.lapack import factorize_pivoted_cholesky
from gramfit.qp.kkt import check_optimality
from gramfit.qp.options import SolverOptions
from gramfit.qp.problem import DualProblem
from gramfit.solvers.svm.solver import DualSolution, DualSolver, create_certificate
from gramfit.utils.typing import Floats, Indices

_SUBSAMPLING_FACTOR = 8
_MIN_SUBSAMPLED_COUNT = 2000  # for an initial point
_MAX_SUPPORT_FRACTION = 0.2  # in the subsample, for constraint generation
_CANDIDATES_PER_SUPPORT_VECTOR = 1.5
_MAX_LANDMARKS = 2048
_LANDMARK_PIVOT_TOL = 1e-10


def _fill_greedily(problem: DualProblem, gradient: Floats) -> Floats:
    """In each sign group, set coefficients to their bound until the sum is met, in order of steepest descent."""
    dual_coef = np.zeros(len(gradient))
    for group, expected_sum in zip(problem.get_sign_groups(), problem.equality_rhs, strict=True):
        sign = np.sign(expected_sum)
        indices = np.arange(len(gradient))[group]
        indices = indices[np.argsort(sign * gradient[indices], kind="stable")]
        widths = (problem.upper - problem.lower)[indices]
        dual_coef[indices] = sign * np.clip(abs(expected_sum) - (widths.cumsum() - widths), 0, widths)
    return problem.make_feasible(problem.snap_to_bounds(dual_coef))


def compute_initial_point(solver: DualSolver, problem: DualProblem, tol: float) -> Floats | None:
    """Return a feasible β, or None if β = 0 is feasible."""
    matrix = solver.matrix
    if not any(problem.equality_rhs):
        return None
    if len(matrix) < _MIN_SUBSAMPLED_COUNT:
        return _fill_greedily(problem, -problem.y)
    # The subsample's bounds are scaled up, so that each sign group keeps its total.
    widths = problem.upper - problem.lower
    factors = np.zeros(len(matrix))
    for group in problem.get_sign_groups():
        group_sample = np.arange(len(matrix))[group][::_SUBSAMPLING_FACTOR]
        factors[group_sample] = widths[group].sum() / widths[group_sample].sum()
    indices = factors.nonzero()[0]
    lower = (problem.lower * factors)[indices]
    upper = (problem.upper * factors)[indices]
    subproblem = DualProblem(problem.y[indices], lower, upper, 0.0, problem.equality_rhs)
    options = SolverOptions(solver.options.memory_budget, max_steps=2 * len(matrix), deadline=solver.options.deadline)
    subsolver = DualSolver(matrix.select_rows(indices), options)
    coarse_tol = 30 * tol
    initial_coef = compute_initial_point(subsolver, subproblem, coarse_tol)
    dual_coef = subsolver.solve(subproblem, coarse_tol, initial_coef).dual_coef
    support = dual_coef.nonzero()[0]
    dtype = np.float32 if matrix.scale.is_float32_safe else np.float64
    outputs = matrix.compute_product(subsolver.matrix.select_rows(support), dual_coef[support], dtype)
    return _fill_greedily(problem, outputs - problem.y)


def _select_subproblem(problem: DualProblem, indices: Indices) -> DualProblem:
    return DualProblem(problem.y[indices], problem.lower[indices], problem.upper[indices], problem.epsilon)


def _compute_margin_distances(problem: DualProblem, decision_values: Floats) -> Floats:
    """Return how far f may change before each sample violates the KKT conditions of β = 0."""
    residuals = decision_values - problem.y
    up_distances = np.where(problem.upper > 0, residuals, np.inf)
    down_distances = np.where(problem.lower < 0, -residuals, np.inf)
    return problem.epsilon + np.minimum(up_distances, down_distances)


class _ReducedExpansion(NamedTuple):
    """A few support vectors and coefficients whose w̃ is close to w."""

    landmarks: KernelMatrix
    coef: Floats
    error_bound: float  # on ‖w − w̃‖, and so on every output, because a radial kernel has ‖φ(x)‖ = 1


def _reduce_expansion(vectors: KernelMatrix, dual_coef: Floats, squared_weight_norm: float) -> _ReducedExpansion:
    candidates = vectors.select_rows(slice(_MAX_LANDMARKS))
    K = candidates.compute_block(candidates).T
    pivoted = factorize_pivoted_cholesky(K, _LANDMARK_PIVOT_TOL)
    landmarks = candidates.select_rows(pivoted.pivots)
    K = K[np.ix_(pivoted.pivots, pivoted.pivots)]
    outputs = landmarks.compute_product(vectors, dual_coef)
    coef = linalg.cho_solve((pivoted.leading_block, True), outputs)
    entry_error = np.finfo(float).eps * (4 + vectors.scale.max_abs_value)
    rounding_error = entry_error * (np.abs(dual_coef).sum() + np.abs(coef).sum()) ** 2
    squared_distance = squared_weight_norm - 2 * coef @ outputs + coef @ K @ coef + rounding_error
    return _ReducedExpansion(landmarks, coef, float(max(squared_distance, 0.0) ** 0.5))


def _compute_decision_values(
    matrix: KernelMatrix, problem: DualProblem, indices: Indices, solution: DualSolution, *, is_exact: bool
) -> Floats:
    """Return f for all samples, from the solution on `indices`. If `is_exact`, it is float64 wherever that matters."""
    support = solution.dual_coef.nonzero()[0]
    support_indices = indices[support]
    vectors = matrix.select_rows(support_indices)
    dual_coef = solution.dual_coef[support]
    values = np.full(len(matrix), solution.intercept)
    needs_product = np.ones(len(matrix), bool)
    # Without a free coefficient, the intercept would depend on the estimates.
    has_free_coef = ((problem.lower[support_indices] < dual_coef) & (dual_coef < problem.upper[support_indices])).any()
    if isinstance(matrix.kernel, Radial) and len(support) > 2 * _MAX_LANDMARKS and has_free_coef:
        reduced = _reduce_expansion(vectors, dual_coef, solution.squared_weight_norm)
        if reduced.error_bound < 0.25 * np.ptp(problem.y):
            values += matrix.compute_product(reduced.landmarks, reduced.coef)
            max_distance = reduced.error_bound + solution.certificate.violation
            needs_product = is_exact & (_compute_margin_distances(problem, values) <= max_distance)
    needs_product[indices] = False
    remaining = needs_product.nonzero()[0]
    dtype = np.float32 if matrix.scale.is_float32_safe and not is_exact else np.float64
    values[remaining] = matrix.select_rows(remaining).compute_product(vectors, dual_coef, dtype) + solution.intercept
    values[indices] = solution.outputs + solution.intercept
    return values


def _select_candidates(solver: DualSolver, problem: DualProblem, tol: float) -> Indices | None:
    """Return the samples that a subsample's solution puts closest to the margin, or None if they would be too many."""
    matrix = solver.matrix
    subsample = np.arange(len(matrix) // _SUBSAMPLING_FACTOR)
    subsolver = DualSolver(matrix.select_rows(subsample), solver.options, replace(solver.progress, on_violation=None))
    coarse_tol = max(tol, 0.02 * float(np.ptp(problem.y)))
    solution = solve_with_constraint_generation(subsolver, _select_subproblem(problem, subsample), coarse_tol)
    support_fraction = np.count_nonzero(solution.dual_coef) / len(subsample)
    if not (0 < support_fraction <= _MAX_SUPPORT_FRACTION and solution.certificate.converged):
        return None
    values = _compute_decision_values(matrix, problem, subsample, solution, is_exact=False)
    distances = _compute_margin_distances(problem, values)
    return (distances <= np.quantile(distances, _CANDIDATES_PER_SUPPORT_VECTOR * support_fraction)).nonzero()[0]


def solve_with_constraint_generation(solver: DualSolver, problem: DualProblem, tol: float) -> DualSolution:
    """Return the solution of `solver.solve` for a problem with Σβ = 0, faster if few of many samples matter.

    It solves the problem on the likely support vectors, and adds the samples that then violate the KKT conditions.
    """
    matrix = solver.matrix
    is_applicable = (
        len(matrix) >= matrix.backend.cost_model.min_constraint_generation_samples
        and solver.options.shrinking
        and matrix.kernel.semidefinite
        and not isinstance(matrix.kernel, Polynomial)  # Newton's method on its features takes linear time
    )
    indices = _select_candidates(solver, problem, tol) if is_applicable else None
    if indices is None:
        return solver.solve(problem, tol)
    dual_coef = np.zeros(len(matrix))
    while True:
        subsolver = DualSolver(matrix.select_rows(indices), solver.options, solver.progress)
        solution = subsolver.solve(_select_subproblem(problem, indices), tol, dual_coef[indices])
        dual_coef[indices] = solution.dual_coef
        values = _compute_decision_values(matrix, problem, indices, solution, is_exact=True)
        outputs = values - solution.intercept
        kkt = check_optimality(problem, dual_coef, outputs)
        distances = _compute_margin_distances(problem, values)
        distances[indices] = np.inf
        if kkt.violation <= tol or not solution.certificate.converged or distances.min() > tol:
            break
        indices = np.union1d(indices, (distances <= max(-2 * float(distances.min()), tol)).nonzero()[0])
    certificate = create_certificate(kkt, tol, solver.progress.get_reached_limit(solver.options), is_convex=True)
    return solution._replace(dual_coef=dual_coef, intercept=kkt.intercept, certificate=certificate, outputs=outputs)
