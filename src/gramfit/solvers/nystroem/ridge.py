"""Minimizes Σ weight·(y − w·φ(x) − b)² + α‖w‖² by conjugate gradients, preconditioned by the Hessian of a sample.

Each step takes one pass, at the cost of the kernel values. Accumulating the exact Hessian H costs more by a factor of
the basis size, so it is done only if there are few rows, or if convergence or reading is slow. The sample's unscaled
Hessian M is a lower bound on H, so the objective is within gᵀM⁻¹g of the optimum, where 2g is the gradient.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve

from gramfit.linalg.lapack import add_cross_product
from gramfit.parallel.chunks import Chunk
from gramfit.solvers.nystroem.problem import (
    FEATURE_TASK_ROWS,
    TINY,
    ConvergenceMonitor,
    Landmarks,
    NystroemBasis,
    NystroemProblem,
    NystroemSolution,
    factorize_hessian,
)
from gramfit.utils.threads import generate_slices, get_thread_count, map_in_threads
from gramfit.utils.typing import Floats

# Steps with the sample's Hessian before the exact one is accumulated. One more is allowed for every 200 landmarks.
_MAX_PRECONDITIONED_STEPS = 10
# Up to this size, accumulating the exact Hessian takes less time than the passes over files that it saves.
_MAX_CHEAP_HESSIAN_SIZE = 400
_MAX_STEP_RATIO = 1e3


class _Iterate(NamedTuple):
    """The state of conjugate gradients. Each array has one row per output."""

    point: Floats
    gradient: Floats
    direction: Floats


def _accumulate_normal_equations(basis: NystroemBasis, target_offset: Floats, chunk: Chunk) -> Floats:
    """Return Σ weight·zᵀ[z, y − target_offset] for z = [φ(x), 1]. Only the lower triangle of Σ weight·zᵀz is set."""
    size = len(basis) + 1
    equations = np.zeros((size, size + len(target_offset)), order="F")
    buffer = basis.allocate_features(min(len(chunk.y), FEATURE_TASK_ROWS * max(get_thread_count(), 2)))
    for row_slice in generate_slices(len(chunk.y), len(buffer)):
        Z = basis.compute_features(chunk.X[row_slice], buffer)[:, :size]
        root_weights = np.sqrt(chunk.weights[row_slice, None])
        if (root_weights != 1).any():
            Z *= root_weights
        add_cross_product(Z, equations[:, :size])
        equations[:, size:] += Z.T @ (root_weights * (chunk.y[row_slice] - target_offset))
    return equations


def _accumulate_residuals(landmarks: Landmarks, coef: Floats, chunk: Chunk) -> Floats:
    """Return Σ weight·r·[k(landmarks, x), 1, r] for the residual r of each output. `coef` is [a, b]."""

    def compute_weighted_residuals(row_slice: slice, values: Floats) -> Floats:
        residuals[:, row_slice] -= values.T
        return (residuals[:, row_slice] * chunk.weights[row_slice]).T

    with np.errstate(over="ignore", invalid="ignore"):
        residuals = np.ascontiguousarray(chunk.y.T - coef[:, -1:])
        kernel_sums = landmarks.compute_forward_backward_product(chunk.X, coef[:, :-1], compute_weighted_residuals)
        return np.column_stack([kernel_sums, residuals @ chunk.weights, residuals**2 @ chunk.weights])


def _choose_sample_size(problem: NystroemProblem) -> int:
    """Return the size from which a larger sample costs more than the passes that it saves."""
    landmark_count = len(problem.basis)
    return max(6 * landmark_count, 4096, int(problem.row_count * problem.basis.entry_cost / landmark_count / 2))


def _solve_rows(factor: Floats, right_hand_sides: Floats) -> Floats:
    """Solve LLᵀx = b for each row b, given the lower Cholesky factor L."""
    return np.asarray(cho_solve((factor, True), right_hand_sides.T, check_finite=False).T)


def _take_conjugate_gradient_step(iterate: _Iterate, trial_gradient: Floats, preconditioner: Floats) -> _Iterate:
    """The gradient is linear, so its value at `point + direction` determines the minimum along that line."""
    gradient_change = trial_gradient - iterate.gradient
    curvature = np.maximum(np.vecdot(iterate.direction, gradient_change), TINY)[:, None]

    def divide_by_curvature(values: Floats) -> Floats:
        return np.clip(values[:, None], 0, _MAX_STEP_RATIO * curvature) / curvature

    step_length = divide_by_curvature(-np.vecdot(iterate.gradient, iterate.direction))
    gradient = iterate.gradient + step_length * gradient_change
    preconditioned_gradient = _solve_rows(preconditioner, gradient)
    momentum = divide_by_curvature(np.vecdot(preconditioned_gradient, gradient_change))
    return _Iterate(
        point=iterate.point + step_length * iterate.direction,
        gradient=gradient,
        direction=momentum * iterate.direction - preconditioned_gradient,
    )


def solve_ridge(problem: NystroemProblem, alpha: float) -> NystroemSolution:
    """Solve ridge regression on the basis, for each column of y."""
    basis = problem.basis
    size = len(basis) + 1
    sample, weight_scale = problem.select_sample(_choose_sample_size(problem))
    median_target = np.sort(sample.rows.y, axis=0)[len(sample) // 2]
    penalties = np.append(np.full(size - 1, alpha), 0.0)
    accumulate_equations = partial(_accumulate_normal_equations, basis, median_target)

    def factorize_equations(equations: Floats, scale: float) -> Floats:
        return factorize_hessian(equations[:, :size], scale, penalties)

    is_hessian_exact = sample.is_complete
    hessian_pass_count = 0
    if problem.is_file_backed and size <= _MAX_CHEAP_HESSIAN_SIZE and not is_hessian_exact:
        equations = problem.run_pass(accumulate_equations)
        weight_scale = 1.0
        is_hessian_exact = True
        hessian_pass_count = 1
    else:
        equations = accumulate_equations(sample.rows)
    factors = map_in_threads(partial(factorize_equations, equations), sorted({1.0, weight_scale}))
    lower_bound_factor = factors[0]
    preconditioner = factors[-1]

    trial = _solve_rows(preconditioner, weight_scale * equations[:, size:].T)
    trial[:, -1] += median_target
    max_deviation = np.abs(sample.rows.y - median_target).max(axis=0)
    rounding_errors = problem.total_weight * (1e-10 * max_deviation + 1e-14 * np.abs(median_target)) ** 2
    monitor = ConvergenceMonitor(problem, trial, rounding_errors)
    outputs = np.arange(len(trial))
    iterate: _Iterate | None = None
    step_count = 0
    while True:
        coef = basis.compute_kernel_coefficients(trial)
        residual_sums = problem.run_pass(partial(_accumulate_residuals, basis.landmarks, coef))
        gradient = penalties * trial - basis.whiten_sums(residual_sums[:, :-1])
        objective = residual_sums[:, -1] + trial**2 @ penalties
        gap_bound = np.vecdot(gradient, _solve_rows(lower_bound_factor, gradient))
        solution = monitor.record_pass(outputs, trial, objective / 2, (objective - gap_bound) / 2)
        if solution is not None:
            return solution._replace(pass_count=solution.pass_count + hessian_pass_count)
        is_slow = monitor.has_stalled(3, 0.3) or step_count > _MAX_PRECONDITIONED_STEPS + size // 200
        if is_slow and not is_hessian_exact:
            lower_bound_factor = preconditioner = factorize_equations(problem.run_pass(accumulate_equations), 1.0)
            is_hessian_exact = True
            hessian_pass_count = 1
        if is_hessian_exact or iterate is None:
            iterate = _Iterate(trial, gradient, -_solve_rows(preconditioner, gradient))
        else:
            iterate = _take_conjugate_gradient_step(iterate, gradient, preconditioner)
        trial = iterate.point + iterate.direction
        step_count += 1
