"""Related problems on one kernel matrix: each fold, along an increasing path of C.

A fold is the same problem with the bounds of its test samples set to zero, so all folds share the kernel values.
Each C starts from the previous solution.
"""

import math

import numpy as np

from gramfit.backends.cpu.decomposition import run_decomposition
from gramfit.backends.cpu.kernel_cache import create_kernel_source
from gramfit.backends.cpu.kernel_matrix import CpuKernelMatrix
from gramfit.backends.cpu.smo import MIN_EXACT_STEPS, SCRATCH_ROW_COUNT, DualState, solve_working_set
from gramfit.backends.kernel_scale import select_path_dtype
from gramfit.qp.kkt import INFEASIBLE_SLOPE, get_slope_offsets
from gramfit.qp.options import SolverOptions, SolverProgress
from gramfit.qp.problem import DualProblem
from gramfit.qp.tasks import DecompositionTask, PathProblem, PathSolution
from gramfit.utils.jit import jit_fastmath, jit_nogil
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Floats, FloatType

# Up to this many samples, SMO on the whole kernel matrix is faster than decomposition.
MAX_DENSE_PATH_SAMPLES = 1400
_MAX_RESTARTS = 30
_MAX_BATCH_SAMPLES = 3000  # folds × samples between two checks of the deadline


@jit_nogil
def _increase_bounds(
    state: DualState, y: Floats, unit_lower: Floats, unit_upper: Floats, weights: Floats, C: float, previous_C: float
) -> None:
    """Move the bounds from `previous_C` to `C`. If most nonzero coefficients are at a bound, they scale with it."""
    gradient, dual_coef, lower, upper = state
    support_count = bounded_count = 0
    for t in range(len(y)):  # Booleans are added to avoid branches
        support_count += dual_coef[t] != 0
        bounded_count += (dual_coef[t] != 0) & ((dual_coef[t] == lower[t]) | (dual_coef[t] == upper[t]))
    growth = C / previous_C if 2 * bounded_count > support_count else 1.0
    for t in range(len(y)):
        new_lower = unit_lower[t] * weights[t] * C
        new_upper = unit_upper[t] * weights[t] * C
        if growth != 1:
            if dual_coef[t] == lower[t]:
                dual_coef[t] = new_lower
            elif dual_coef[t] == upper[t]:
                dual_coef[t] = new_upper
            else:
                dual_coef[t] = min(max(growth * dual_coef[t], new_lower), new_upper)
            gradient[t] = growth * (gradient[t] + y[t]) - y[t]
        lower[t] = new_lower
        upper[t] = new_upper


@jit_fastmath
def _compute_violation_and_intercept(state: DualState, epsilon: float) -> tuple[float, float]:
    """A vectorized subset of the KKT check. If the samples have only one class, the intercept is its sign."""
    gradient, dual_coef, lower, upper = state
    min_up_slope = INFEASIBLE_SLOPE
    max_down_slope = -INFEASIBLE_SLOPE
    free_count = 0
    free_slope_sum = 0.0
    for t in range(len(gradient)):
        up_offset, down_offset = get_slope_offsets(dual_coef[t], lower[t], upper[t], epsilon)
        min_up_slope = min(min_up_slope, gradient[t] + up_offset)
        max_down_slope = max(max_down_slope, gradient[t] + down_offset)
        is_free = (dual_coef[t] != 0) & (up_offset < INFEASIBLE_SLOPE) & (down_offset > -INFEASIBLE_SLOPE)
        free_count += is_free  # a Boolean is added to avoid a branch
        free_slope_sum += gradient[t] + up_offset if is_free else 0.0
    violation = max_down_slope - min_up_slope
    if violation < -INFEASIBLE_SLOPE / 2:
        if min_up_slope < INFEASIBLE_SLOPE / 2:
            return 0.0, 1.0
        return 0.0, -1.0 if max_down_slope > -INFEASIBLE_SLOPE / 2 else 0.0
    return violation, -free_slope_sum / free_count if free_count else -(min_up_slope + max_down_slope) / 2


@jit_nogil
def _solve_dense_folds(
    K: Floats,
    y: Floats,
    unit_lower: Floats,
    unit_upper: Floats,
    epsilon: float,
    fold_weights: Floats,
    C_values: Floats,
    tol: float,
    max_steps: int,
    acceptable_violation: float,
    solution: PathSolution,
) -> None:
    size = len(y)
    state = DualState(np.empty(size), np.empty(size), np.empty(size), np.empty(size))
    gradient, dual_coef, lower, upper = state
    scratch = np.empty((SCRATCH_ROW_COUNT, K.shape[1]), K.dtype)
    working_set = np.empty(size, np.intp)
    changed_indices = np.empty(size, np.intp)
    changes = np.empty(size)
    exact_step_count = max(size // 2, MIN_EXACT_STEPS)
    for fold in range(len(fold_weights)):
        for t in range(size):
            working_set[t] = t
            gradient[t] = -y[t]
            dual_coef[t] = lower[t] = upper[t] = 0
        for C_index in range(len(C_values)):
            previous_C = C_values[max(C_index - 1, 0)]
            _increase_bounds(state, y, unit_lower, unit_upper, fold_weights[fold], C_values[C_index], previous_C)
            remaining_steps = max_steps
            for _ in range(_MAX_RESTARTS):
                violation, intercept = _compute_violation_and_intercept(state, epsilon)
                if violation <= (tol if remaining_steps else acceptable_violation):
                    solution.intercepts[fold, C_index] = intercept
                if violation <= tol or not remaining_steps:
                    break
                step_count, changed_count = solve_working_set(
                    K,
                    working_set,
                    state,
                    epsilon,
                    np.intp(1),
                    -intercept,
                    violation,
                    max(0.9 * tol, 1e-4 * violation),
                    remaining_steps,
                    exact_step_count,
                    scratch,
                    changed_indices,
                    changes,
                )
                remaining_steps -= step_count
                for index in range(changed_count):
                    row = K[changed_indices[index]]
                    change = changes[index]
                    for t in range(size):
                        gradient[t] += change * row[t]
            if math.isnan(solution.intercepts[fold, C_index]):
                break
            for t in range(size):
                solution.dual_coef[fold, C_index, t] = dual_coef[t]


def _solve_dense_path(
    matrix: CpuKernelMatrix, path: PathProblem, dtype: FloatType, options: SolverOptions, solution: PathSolution
) -> None:
    problem = path.unit_problem
    K = matrix.compute_padded_block(matrix, dtype)
    for folds in generate_slices(len(path.fold_weights), _MAX_BATCH_SAMPLES // len(matrix)):
        if options.is_past_deadline():
            return
        _solve_dense_folds(
            K,
            problem.y,
            problem.lower,
            problem.upper,
            problem.epsilon,
            path.fold_weights[folds],
            path.C_values,
            path.criteria.tol,
            path.criteria.get_max_steps(len(matrix)),
            path.criteria.acceptable_violation,
            PathSolution(solution.dual_coef[folds], solution.intercepts[folds]),
        )


def _solve_path_by_decomposition(
    matrix: CpuKernelMatrix, path: PathProblem, dtype: FloatType, options: SolverOptions, solution: PathSolution
) -> None:
    unit_problem = path.unit_problem
    criteria = path.criteria
    y = unit_problem.y
    source = create_kernel_source(matrix, dtype, options.memory_budget)
    max_steps = criteria.get_max_steps(len(matrix))
    task_options = SolverOptions(options.memory_budget, max_steps=max_steps, deadline=options.deadline)
    for fold, weights in enumerate(path.fold_weights):
        state = DualState(-y, *np.zeros((3, len(matrix))))
        # `_increase_bounds` updates this problem's bounds in place.
        problem = DualProblem(y, state.lower, state.upper, unit_problem.epsilon)
        for C_index, C in enumerate(path.C_values):
            previous_C = path.C_values[max(C_index - 1, 0)]
            _increase_bounds(state, y, unit_problem.lower, unit_problem.upper, weights, C, previous_C)
            progress = SolverProgress()
            for _ in range(_MAX_RESTARTS):
                violation, intercept = _compute_violation_and_intercept(state, problem.epsilon)
                if violation <= criteria.tol or progress.get_reached_limit(task_options):
                    break
                outputs = state.gradient + y
                task = DecompositionTask(problem, state.dual_coef, outputs, 0.9 * criteria.tol, task_options, progress)
                state.dual_coef[:] = run_decomposition(source, task, update_outputs=True)
                state.gradient[:] = outputs - y
            if not criteria.is_acceptable(violation, steps_exhausted=progress.step_count >= max_steps):
                break
            solution.dual_coef[fold, C_index] = state.dual_coef
            solution.intercepts[fold, C_index] = intercept


def solve_path(matrix: CpuKernelMatrix, path: PathProblem, options: SolverOptions) -> PathSolution:
    """See `Backend.solve_path`. A fold's intercepts are NaN from the first C at which SMO failed or timed out."""
    shape = (len(path.fold_weights), len(path.C_values))
    solution = PathSolution(np.zeros((*shape, len(matrix))), np.full(shape, np.nan))
    dtype = select_path_dtype(matrix, path)
    if dtype is None:
        return solution
    if len(matrix) <= MAX_DENSE_PATH_SAMPLES and len(matrix) ** 2 * dtype().itemsize <= options.memory_budget:
        _solve_dense_path(matrix, path, dtype, options, solution)
    else:
        _solve_path_by_decomposition(matrix, path, dtype, options, solution)
    return solution
