"""The support vector machines, each as a thin formulation on the one solver.

A formulation takes a solver, each sample's target and weight, the tolerance, and optionally an earlier solution.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gramfit.backends.base import KernelMatrix
from gramfit.exceptions import NotSeparableError
from gramfit.kernels import Polynomial
from gramfit.qp.options import SolverOptions
from gramfit.qp.problem import DualProblem, create_classification_problem, create_nu_problem, create_regression_problem
from gramfit.solvers.svm.solver import DualSolution, DualSolver, WarmStart, create_certificate
from gramfit.solvers.svm.subsampling import compute_initial_point, solve_with_constraint_generation
from gramfit.utils.typing import Floats, Indices

# Values of C·k(x, x) for the hard margin. Only explicit features have enough precision for the larger ones.
_RELATIVE_C_VALUES = (1e3, 1e6, 1e9, 1e12)
_POLYNOMIAL_RELATIVE_C_VALUES = (*_RELATIVE_C_VALUES, 1e16, 1e20)
_REFINEMENT_TOL = 1e-9
_MIN_REFINEMENT_STEPS = 20_000
type Formulation = Callable[[DualSolver, Floats, Floats, float, WarmStart | None], DualSolution]

# The rounding error in Kβ, as a fraction of k(x, x)·Σ|β|.
OUTPUT_ROUNDING = 1e-14
_MAX_DENSE_TERM = 1e6  # of C·k(x, x)


def _solve_hard_margin(
    solver: DualSolver, unit_problem: DualProblem, tol: float, initial_coef: Floats | None
) -> DualSolution:
    """Solve `unit_problem` with infinite bounds, or raise NotSeparableError. `initial_coef` need not be feasible.

    A soft-margin solution with no coefficient at its bound is the hard-margin solution. So C increases until that
    happens, or until the solutions prove that any margin is too narrow for float64 to distinguish from zero.
    """
    unit_problem = replace(unit_problem, lower=np.sign(unit_problem.lower), upper=np.sign(unit_problem.upper))
    is_polynomial = isinstance(solver.matrix.kernel, Polynomial)
    min_weight_norm = 0.0
    for relative_C in _POLYNOMIAL_RELATIVE_C_VALUES if is_polynomial else _RELATIVE_C_VALUES:
        C = relative_C / solver.matrix.scale.mean_diagonal
        problem = unit_problem.scale_bounds(C)
        solution = solver.solve(problem, tol, None if initial_coef is None else problem.make_feasible(initial_coef))
        certificate = solution.certificate
        has_reached_limit = certificate.reason in ("max_iter", "max_time")
        if has_reached_limit or (certificate.converged and np.abs(solution.dual_coef).max() < C):
            return _convert_to_hard_margin(_refine_solution(solver, problem, tol, solution), problem)
        # β is feasible for the hard-margin dual too, so its objective is a lower bound on ½‖w‖².
        min_weight_norm = max(min_weight_norm, math.sqrt(2 * max(certificate.dual, 0.0)))
        if not certificate.converged:
            break
        initial_coef = solution.dual_coef * 1e3
    if _is_regression(unit_problem):
        raise NotSeparableError(
            f"No function of this kernel stays within epsilon={unit_problem.epsilon:g} of every target, "
            "which C=inf requires. Pass a finite C, or a larger epsilon."
        )
    margin_bound = f": no margin is as wide as {1 / min_weight_norm:.1g}" if min_weight_norm else ""
    raise NotSeparableError(
        f"The classes are not separable with this kernel, to float64's precision"
        f"{margin_bound if certificate.convex else ''}. "
        "C=inf allows no slack. Pass a finite C, or a more flexible kernel."
    )


def _is_regression(problem: DualProblem) -> bool:
    return bool((problem.lower * problem.upper < 0).any())


def _refine_solution(solver: DualSolver, problem: DualProblem, tol: float, solution: DualSolution) -> DualSolution:
    """Return the exact solution if it takes at most as many steps again, and otherwise `solution`."""
    refined = solver.solve(
        problem,
        min(tol, _REFINEMENT_TOL * float(np.abs(problem.y).max())),
        solution.dual_coef,
        max_steps=2 * solver.progress.step_count + _MIN_REFINEMENT_STEPS,
    )
    is_interior = np.abs(refined.dual_coef).max() < problem.upper.max()
    has_improved = refined.certificate.violation < solution.certificate.violation
    if not (solution.certificate.converged and is_interior and has_improved):
        return solution
    return refined._replace(certificate=replace(refined.certificate, converged=True, reason="converged"))


def _convert_to_hard_margin(solution: DualSolution, problem: DualProblem) -> DualSolution:
    """Slack has no finite penalty, so the primal objective is that of w scaled until every sample has its margin."""
    factor = 1.0
    if not _is_regression(problem):
        residuals = problem.y - solution.outputs - solution.intercept
        slacks = np.maximum(residuals * np.sign(problem.upper), residuals * np.sign(problem.lower))
        max_slack = slacks.max() - problem.epsilon
        factor = 1 / (1 - max_slack) if max_slack < 1 else math.inf
    primal = float(solution.squared_weight_norm / 2 * factor**2) if math.isfinite(factor) else math.inf
    certificate = replace(solution.certificate, primal=primal)
    return solution._replace(certificate=certificate, upper_bound=math.inf, epsilon=problem.epsilon)


def _get_initial_coef(
    solver: DualSolver, problem: DualProblem, tol: float, warm_start: WarmStart | None, upper_bound: float
) -> Floats | None:
    if warm_start is None:
        return compute_initial_point(solver, problem, tol)
    scaled_coef = warm_start.dual_coef * (upper_bound / warm_start.upper_bound)
    bounded_count = np.count_nonzero(np.abs(scaled_coef) >= 0.999999 * np.maximum(problem.upper, -problem.lower))
    # Coefficients at their bound scale with it, whereas free ones do not. The majority decides.
    should_scale = (
        any(problem.equality_rhs)
        or upper_bound < warm_start.upper_bound
        or 2 * bounded_count > np.count_nonzero(scaled_coef)
    )
    return problem.make_feasible(problem.snap_to_bounds(scaled_coef if should_scale else warm_start.dual_coef))


def solve_with_penalty(
    solver: DualSolver, unit_problem: DualProblem, tol: float, warm_start: WarmStart | None, C: float
) -> DualSolution:
    """Solve `unit_problem` with its bounds multiplied by C, which may be infinite."""
    if math.isinf(C):
        return _solve_hard_margin(solver, unit_problem, tol, None if warm_start is None else warm_start.dual_coef)
    problem = unit_problem.scale_bounds(C)
    if warm_start is not None and math.isinf(warm_start.upper_bound):
        warm_start = WarmStart(warm_start.dual_coef, C)
    initial_coef = _get_initial_coef(solver, problem, tol, warm_start, C)
    if initial_coef is None:
        solution = solve_with_constraint_generation(solver, problem, tol)
    else:
        solution = solver.solve(problem, tol, initial_coef)
    return solution._replace(upper_bound=C, epsilon=unit_problem.epsilon)


def solve_c_svc(
    solver: DualSolver, signs: Floats, weights: Floats, tol: float, warm_start: WarmStart | None, *, C: float
) -> DualSolution:
    """Minimize ½‖w‖² + C·Σ max(0, 1 − y·f)."""
    return solve_with_penalty(solver, create_classification_problem(signs, weights), tol, warm_start, C)


def solve_epsilon_svr(
    solver: DualSolver,
    y: Floats,
    weights: Floats,
    tol: float,
    warm_start: WarmStart | None,
    *,
    C: float,
    epsilon: float,
) -> DualSolution:
    """Minimize ½‖w‖² + C·Σ max(0, |y − f| − ε)."""
    return solve_with_penalty(solver, create_regression_problem(y, weights, epsilon), tol, warm_start, C)


def _get_tolerance_scale(mean_diagonal: float, coef_sum: float) -> float:
    """Return the unit of `tol` when Σα is fixed: 1, unless the outputs are smaller, or so large that they round."""
    return min(max(1.0, 1e-6 * mean_diagonal * coef_sum), mean_diagonal * coef_sum)


def solve_nu_svc(
    solver: DualSolver, signs: Floats, weights: Floats, tol: float, warm_start: WarmStart | None, *, nu: float
) -> DualSolution:
    """Minimize ½‖w‖² − νnρ + Σ max(0, ρ − y·f). Divided by ρ, the result is the C-SVC solution for C = 1/ρ."""
    mean_diagonal = solver.matrix.scale.mean_diagonal
    coef_sum = nu * float(weights.sum())
    group_sum = min(coef_sum / 2, float(weights[signs > 0].sum()), float(weights[signs < 0].sum()))
    problem = create_nu_problem(np.zeros(len(signs)), signs * weights, group_sum)
    rounding_error = OUTPUT_ROUNDING * mean_diagonal * coef_sum
    initial_coef = _get_initial_coef(solver, problem, tol, warm_start, 1.0)
    unscaled_tol = tol * _get_tolerance_scale(mean_diagonal, coef_sum)
    while True:  # ρ, and so the required tolerance, is only known from a solution
        solution = solver.solve(problem, unscaled_tol, initial_coef)
        rho = abs(solution.epsilon)
        certificate = solution.certificate
        if rho <= 100 * rounding_error or certificate.violation <= tol * rho or not certificate.converged:
            break
        is_rho_reliable = rho > 10 * certificate.violation
        unscaled_tol = max(0.8 * tol * rho if is_rho_reliable else 1e-2 * certificate.violation, rounding_error)
        initial_coef = solution.dual_coef
        if certificate.violation <= unscaled_tol:
            break
    if rho <= 100 * rounding_error or (certificate.reason == "stall" and rho <= certificate.violation):
        raise ValueError(
            f"nu={nu:g} is too small for classes that overlap this much: the optimum is w = 0, with no margin. "
            "Pass a larger nu, or a more flexible kernel."
        )
    return _divide_by_rho(solution, rho, coef_sum, tol)


def _divide_by_rho(solution: DualSolution, rho: float, coef_sum: float, tol: float) -> DualSolution:
    certificate = solution.certificate
    violation = certificate.violation / rho
    if violation <= tol:
        reason = "converged"
    elif certificate.converged:
        reason = "stall"
    else:
        reason = certificate.reason
    return solution._replace(
        dual_coef=solution.dual_coef / rho,
        intercept=solution.intercept / rho,
        primal_weights=None if solution.primal_weights is None else solution.primal_weights / rho,
        certificate=replace(
            certificate,
            converged=violation <= tol,
            violation=violation,
            primal=(certificate.primal + rho * coef_sum) / rho**2,
            dual=(certificate.dual + rho * coef_sum) / rho**2,
            reason=reason,
        ),
        outputs=solution.outputs / rho,
        squared_weight_norm=solution.squared_weight_norm / rho**2,
        epsilon=0.0,
        upper_bound=1 / rho,
    )


def solve_nu_svr(
    solver: DualSolver, y: Floats, weights: Floats, tol: float, warm_start: WarmStart | None, *, C: float, nu: float
) -> DualSolution:
    """Minimize ½‖w‖² + C·(νnε + Σ max(0, |y − f| − ε)), also over ε. Each sample appears in both sign groups."""
    sample_count = len(y)
    doubled_matrix = solver.matrix.select_rows(np.tile(np.arange(sample_count), 2))
    doubled_solver = DualSolver(doubled_matrix, solver.options, solver.progress)
    signed_bounds = C * np.concatenate([weights, -weights])
    problem = create_nu_problem(np.tile(y, 2), signed_bounds, C * nu * float(weights.sum()) / 2)
    if warm_start is not None:  # the bounds of each sign group clip the coefficients of the other sign
        warm_start = WarmStart(np.tile(warm_start.dual_coef, 2), warm_start.upper_bound)
    solution = doubled_solver.solve(problem, tol, _get_initial_coef(doubled_solver, problem, tol, warm_start, C))
    return solution._replace(
        dual_coef=solution.dual_coef[:sample_count] + solution.dual_coef[sample_count:],
        outputs=solution.outputs[:sample_count],
        epsilon=max(solution.epsilon, 0.0),
        upper_bound=C,
    )


def solve_one_class(
    solver: DualSolver, targets: Floats, weights: Floats, tol: float, warm_start: WarmStart | None, *, nu: float
) -> DualSolution:
    """Minimize ½‖w‖² − νnρ + Σ max(0, ρ − w·φ), and return f = w·φ − ρ. `targets` is ignored."""
    mean_diagonal = solver.matrix.scale.mean_diagonal
    coef_sum = nu * float(weights.sum())
    # As Σβ is not zero, the kernel's centering terms reappear as a linear term and a constant.
    row_terms, constant = solver.matrix.get_centering_terms()
    problem = DualProblem(-coef_sum * row_terms, np.zeros(len(weights)), weights, 0.0, (coef_sum,))
    objective_offset = coef_sum**2 * constant / 2
    tol *= _get_tolerance_scale(mean_diagonal, coef_sum)
    solution = solver.solve(problem, tol, _get_initial_coef(solver, problem, tol, warm_start, 1.0))
    certificate = solution.certificate
    outputs = solution.outputs - problem.y
    # Samples on the boundary must count as inliers, or more than a fraction ν could be outliers.
    rho = -solution.intercept
    if certificate.converged:
        rho = float(outputs[solution.dual_coef < weights].min(initial=rho))
    rounding_error = 10 * OUTPUT_ROUNDING * (coef_sum * mean_diagonal + float(np.abs(problem.y).max()))
    linear_term = float(solution.dual_coef @ problem.y)
    return solution._replace(
        intercept=rounding_error - rho,
        certificate=replace(
            certificate, primal=certificate.primal - objective_offset, dual=certificate.dual - objective_offset
        ),
        outputs=outputs,
        squared_weight_norm=solution.squared_weight_norm - 2 * linear_term + 2 * objective_offset,
        upper_bound=1.0,
    )


def solve_svdd(
    solver: DualSolver, targets: Floats, weights: Floats, tol: float, warm_start: WarmStart | None
) -> DualSolution:
    """Maximize R² = Σβ_i K_ii − βᵀKβ with β ≥ 0 and Σβ = 1. `targets` is ignored.

    The primal objective is the largest squared distance from the center.
    """
    sample_count = len(weights)
    diagonal = solver.matrix.compute_diagonal()
    problem = DualProblem(diagonal / 2, np.zeros(sample_count), np.full(sample_count, 2.0), 0.0, (1.0,))
    first_sample_coef = np.eye(1, sample_count)[0]
    # The largest distance from any one sample is within a factor of two of the radius.
    max_squared_distance = float((diagonal - 2 * solver.matrix.compute_matvec(first_sample_coef)).max() + diagonal[0])
    tol *= max_squared_distance / 8 or 1.0
    initial_coef = first_sample_coef if warm_start is None else problem.make_feasible(warm_start.dual_coef)
    solution = solver.solve(problem, tol, initial_coef)
    squared_radius = max(float((diagonal - 2 * solution.outputs).max()) + solution.squared_weight_norm, 0.0)
    certificate = replace(solution.certificate, primal=squared_radius, dual=2 * solution.certificate.dual)
    return solution._replace(certificate=certificate)


def is_dense_smo_sufficient(matrix: KernelMatrix, max_bound: float, options: SolverOptions) -> bool:
    """Return whether problems are convex, moderately conditioned and without a step limit, as dense SMO assumes."""
    return (
        matrix.kernel.semidefinite is True
        and max_bound * matrix.scale.mean_diagonal < _MAX_DENSE_TERM
        and options.max_steps == math.inf
    )


def solve_small_class_pairs(
    matrix: KernelMatrix,
    class_indices: Sequence[Indices],
    weights: Floats,
    C: float,
    tol: float,
    options: SolverOptions,
) -> dict[tuple[int, int], tuple[Indices, DualSolution]]:
    """Map each class pair that the back end solved to its support vectors, and to the solution restricted to them.

    The first class of a pair is the positive one. The other pairs need `solve_c_svc`.
    """
    if not is_dense_smo_sufficient(matrix, C * float(weights.max()), options):
        return {}
    dense_solutions = matrix.backend.solve_dense_class_pairs(matrix, class_indices, C * weights, tol, options)
    solutions = {}
    for pair, (support, (dual_coef, outputs, kkt, step_count)) in dense_solutions.items():
        if kkt.has_small_gap:
            certificate = create_certificate(kkt, tol, None, is_convex=True)
            solution = DualSolution(
                dual_coef, kkt.intercept, None, step_count, certificate, outputs, kkt.squared_weight_norm, 0.0, C
            )
            solutions[pair] = (support, solution)
    return solutions
