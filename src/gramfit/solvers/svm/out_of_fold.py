"""Each sample's decision value under a model that was fitted without it, for probabilities and intervals."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gramfit.qp.problem import DualProblem, create_classification_problem, create_regression_problem
from gramfit.solvers.certificate import Certificate
from gramfit.solvers.svm.formulations import is_dense_smo_sufficient, solve_with_penalty
from gramfit.solvers.svm.solver import DualSolution, DualSolver, WarmStart
from gramfit.splitting import assign_test_weights
from gramfit.utils.typing import Array, Floats


class OutOfFoldValues(NamedTuple):
    values: Floats
    targets: Floats
    weights: Floats  # scaled up if their mean is below 1, so that each sample counts at least once


# `compute_out_of_fold_values` with `is_regression` bound.
type OutOfFoldFunction = Callable[
    [DualSolver, Floats, Floats, Array, DualSolution, float], tuple[DualSolution, OutOfFoldValues]
]


def _propagate_reached_limit(solution: DualSolution, fold_certificate: Certificate) -> DualSolution:
    if fold_certificate.reason not in ("max_iter", "max_time") or not solution.certificate.converged:
        return solution
    certificate = replace(
        solution.certificate, converged=False, violation=fold_certificate.violation, reason=fold_certificate.reason
    )
    return solution._replace(certificate=certificate)


def _solve_dense_folds(
    solver: DualSolver, unit_problems: list[DualProblem], C: float, max_weight: float, tol: float
) -> dict[int, Floats]:
    """Return the decision values of the folds that the back end solved as a dense batch."""
    matrix = solver.matrix
    has_reached_limit = solver.progress.get_reached_limit(solver.options) is not None
    if has_reached_limit or not is_dense_smo_sufficient(matrix, C * max_weight, solver.options):
        return {}
    solutions = matrix.backend.solve_dense_problems(matrix, [problem.scale_bounds(C) for problem in unit_problems], tol)
    return {
        fold: solution.outputs + solution.kkt.intercept
        for fold, solution in enumerate(solutions)
        if solution is not None
    }


def compute_out_of_fold_values(
    solver: DualSolver,
    targets: Floats,
    weights: Floats,
    row_hashes: Array,
    solution: DualSolution,
    tol: float,
    *,
    is_regression: bool,
) -> tuple[DualSolution, OutOfFoldValues]:
    """Return `solution` and the out-of-fold values. If a limit stops a fold, the returned certificate says so.

    The folds start from `solution`, and use the same kernel matrix.
    """
    class_masks = np.array([np.ones(len(targets), bool)] if is_regression else [targets > 0, targets < 0])
    test_weights = assign_test_weights(weights, class_masks, row_hashes)
    is_never_tested = ~test_weights.any(axis=0)
    test_weights = test_weights[test_weights.any(axis=1)]
    # Each class keeps its total weight, so that the values are on the scale of the full model.
    train_weights = weights - test_weights
    train_weights *= (class_masks @ weights / (train_weights @ class_masks.T)) @ class_masks
    unit_problems = [
        create_regression_problem(targets, fold_weights, solution.epsilon)
        if is_regression
        else create_classification_problem(targets, fold_weights)
        for fold_weights in train_weights
    ]
    C = solution.upper_bound
    backend = solver.matrix.backend

    def solve_fold(fold: int, memory_budget: int) -> DualSolution:
        # In sequence, the folds share the kernel cache and the knowledge that SMO converges slowly.
        fold_solver = solver.create_independent_copy(memory_budget) if backend.cost_model.is_batched else solver
        fold_solver.progress.step_count = 0
        warm_start = WarmStart(solution.dual_coef * (train_weights[fold] / weights), C)
        return solve_with_penalty(fold_solver, unit_problems[fold], tol, warm_start, C)

    fold_values = _solve_dense_folds(solver, unit_problems, C, float(train_weights.max(initial=1)), tol)
    if unsolved_folds := [fold for fold in range(len(unit_problems)) if fold not in fold_values]:
        memory_budget = solver.options.memory_budget
        fold_solutions = backend.map_problems(solve_fold, unsolved_folds, memory_budget, shares_cache=True)
        for fold, fold_solution in zip(unsolved_folds, fold_solutions, strict=True):
            fold_values[fold] = fold_solution.outputs + fold_solution.intercept
            solution = _propagate_reached_limit(solution, fold_solution.certificate)

    # A sample that is in no test set comes first, with the value of the full model.
    all_values = np.array([solution.outputs + solution.intercept, *map(fold_values.get, range(len(test_weights)))])
    all_weights = np.concatenate([weights[None, :], test_weights])
    is_included = all_weights > 0
    is_included[0] = is_never_tested
    _, sample_indices = is_included.nonzero()
    weight_scale = min(1.0, float(weights.mean()))
    return solution, OutOfFoldValues(
        all_values[is_included], targets[sample_indices], all_weights[is_included] / weight_scale
    )
