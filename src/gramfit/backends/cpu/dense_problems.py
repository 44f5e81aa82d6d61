"""Problems so small that Python overhead would exceed their arithmetic: SMO and the KKT check in one compiled call.

A problem that does not converge promptly is left to the general solver.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gramfit.backends.cpu.kernel_matrix import CpuKernelMatrix
from gramfit.backends.cpu.smo import MIN_EXACT_STEPS, SCRATCH_ROW_COUNT, DualState, solve_working_set
from gramfit.qp.kkt import KKTResult, check_sign_group
from gramfit.qp.options import SolverOptions
from gramfit.qp.problem import DualProblem
from gramfit.qp.tasks import DenseSolution
from gramfit.utils.jit import jit_fastmath, jit_nogil
from gramfit.utils.threads import generate_slices, map_in_threads
from gramfit.utils.typing import Array, Floats, Indices

type _PairSolutions = dict[tuple[int, int], tuple[Indices, DenseSolution]]

MAX_DENSE_SAMPLES = 512
_MAX_STEPS_PER_SAMPLE = 50
_MAX_RESTARTS = 8
_MAX_STRIP_COLUMNS = 4096
_SAMPLES_PER_THREAD = 400
# One problem's step count, and the results of `check_sign_group`. Numba compiles and dispatches on one structured
# array faster than on a named tuple of arrays.
_RESULT_DTYPE = np.dtype(
    [
        ("step_count", np.int64),
        ("violation", np.float64),
        ("intercept", np.float64),
        ("loss", np.float64),
        ("linear_term", np.float64),
        ("quadratic_term", np.float64),
        ("free_count", np.int64),
    ]
)


class _ClassBlocks(NamedTuple):
    """The samples in class order, with the kernel block of each class."""

    sample_starts: Indices  # (class_count + 1,)
    block_starts: Indices  # (class_count + 1,), into `values`
    values: Floats  # the flattened blocks
    bounds: Floats


@jit_fastmath
def _solve_dense_problem(
    K: Floats,
    y: Floats,
    state: DualState,
    epsilon: float,
    tol: float,
    outputs: Floats,
    results: Array,
    index: int,
) -> None:
    """Solve from β = 0 within the bounds of `state`. Write β to `state`, Kβ to `outputs`, and entry `index`."""
    gradient, dual_coef, lower, upper = state
    result = results[index]
    size = len(y)
    scratch = np.empty((SCRATCH_ROW_COUNT, K.shape[1]))
    working_set = np.empty(size, np.intp)
    changed_indices = np.empty(size, np.intp)
    changes = np.empty(size)
    step_count = 0
    max_steps = _MAX_STEPS_PER_SAMPLE * size
    for t in range(size):
        working_set[t] = t
        dual_coef[t] = outputs[t] = 0
    for _ in range(_MAX_RESTARTS):
        violation, intercept, loss, linear_term, quadratic_term, free_count = check_sign_group(
            outputs, dual_coef, y, lower, upper, epsilon, 0.0
        )
        result["step_count"] = step_count
        result["violation"] = violation
        result["intercept"] = intercept
        result["loss"] = loss
        result["linear_term"] = linear_term
        result["quadratic_term"] = quadratic_term
        result["free_count"] = free_count
        if violation <= tol or step_count >= max_steps or violation == math.inf:
            return
        for t in range(size):
            gradient[t] = outputs[t] - y[t]
        step_count += solve_working_set(
            K,
            working_set,
            state,
            epsilon,
            np.intp(1),
            -intercept,
            violation,
            max(0.7 * tol, 1e-5 * violation),
            max_steps - step_count,
            max(size - step_count, MIN_EXACT_STEPS),
            scratch,
            changed_indices,
            changes,
        )[0]
        for t in range(size):
            outputs[t] = 0
        for j in range(size):
            for bound in 0.0, lower[j], upper[j]:  # as in `DualProblem.snap_to_bounds`
                if abs(dual_coef[j] - bound) <= 1e-13 * (upper[j] - lower[j]):
                    dual_coef[j] = bound
            row = K[j]
            coef = dual_coef[j]
            if coef != 0:
                for t in range(size):
                    outputs[t] += coef * row[t]
    result["violation"] = math.inf


@jit_nogil
def _solve_class_strip(
    strip: Floats,
    classes: _ClassBlocks,
    first: int,
    other_classes: Indices,
    tol: float,
    dual_coef: Floats,
    outputs: Floats,
    results: Array,
) -> None:
    """Solve class `first` against each of the consecutive `other_classes`. `strip` is the kernel between them."""
    sample_starts, block_starts, block_values, bounds = classes
    first_count = sample_starts[first + 1] - sample_starts[first]
    buffer = np.empty(MAX_DENSE_SAMPLES * MAX_DENSE_SAMPLES)
    for index, second in enumerate(other_classes):
        second_count = sample_starts[second + 1] - sample_starts[second]
        strip_offset = sample_starts[second] - sample_starts[other_classes[0]]
        size = first_count + second_count
        padded_size = (size + 15) // 16 * 16
        K = buffer[: size * padded_size].reshape(size, padded_size)
        y = np.empty(size)
        lower = np.empty(size)
        upper = np.empty(size)
        for i in range(first_count):
            row = K[i]
            class_row = block_values[block_starts[first] + i * first_count :]
            strip_row = strip[i, strip_offset:]
            for j in range(first_count):
                row[j] = class_row[j]
            for j in range(second_count):
                row[first_count + j] = strip_row[j]
            y[i] = 1
            lower[i] = 0
            upper[i] = bounds[sample_starts[first] + i]
        for i in range(second_count):
            row = K[first_count + i]
            class_row = block_values[block_starts[second] + i * second_count :]
            for j in range(first_count):
                row[j] = strip[j, strip_offset + i]
            for j in range(second_count):
                row[first_count + j] = class_row[j]
            y[first_count + i] = -1
            lower[first_count + i] = -bounds[sample_starts[second] + i]
            upper[first_count + i] = 0
        for i in range(size):
            for j in range(size, padded_size):
                K[i, j] = 0
        state = DualState(np.empty(size), dual_coef[index, :size], lower, upper)
        _solve_dense_problem(K, y, state, 0.0, tol, outputs[index, :size], results, index)


def _read_results(results: Array) -> list[tuple[int, KKTResult]]:
    """Return each problem's step count and KKT check."""
    return [
        (
            step_count,
            KKTResult(violation, intercept, quadratic / 2 + loss, linear - quadratic / 2, free, quadratic, 0.0),
        )
        for step_count, violation, intercept, loss, linear, quadratic, free in results.tolist()
    ]


def solve_dense_problems(
    matrix: CpuKernelMatrix, problems: Sequence[DualProblem], tol: float
) -> list[DenseSolution | None]:
    """See `Backend.solve_dense_problems`."""
    if len(matrix) > MAX_DENSE_SAMPLES:
        return [None] * len(problems)
    K = matrix.compute_padded_block(matrix, np.float64)
    gradient = np.empty(len(matrix))
    dual_coef = np.empty((len(problems), len(matrix)))
    outputs = np.empty((len(problems), len(matrix)))
    results = np.empty(len(problems), _RESULT_DTYPE)
    for index, problem in enumerate(problems):
        state = DualState(gradient, dual_coef[index], problem.lower, problem.upper)
        _solve_dense_problem(K, problem.y, state, problem.epsilon, tol, outputs[index], results, index)
    return [
        DenseSolution(dual_coef[index], outputs[index], kkt, step_count) if kkt.violation <= tol else None
        for index, (step_count, kkt) in enumerate(_read_results(results))
    ]


def solve_dense_class_pairs(
    matrix: CpuKernelMatrix, class_indices: Sequence[Indices], bounds: Floats, tol: float, options: SolverOptions
) -> _PairSolutions:
    """See `Backend.solve_dense_class_pairs`. Each kernel value is computed once, for all pairs."""
    class_sizes = [len(indices) for indices in class_indices]
    max_pair_size = sum(sorted(class_sizes)[-2:])
    if max_pair_size > MAX_DENSE_SAMPLES or 16 * sum(size * size for size in class_sizes) > options.memory_budget:
        return {}
    order = np.concatenate(class_indices)
    class_matrices = [matrix.select_rows(indices) for indices in class_indices]
    blocks = [class_matrix.compute_block(class_matrix).ravel("F") for class_matrix in class_matrices]
    sample_starts = np.array([0, *accumulate(class_sizes)])
    block_starts = np.array([0, *accumulate(map(len, blocks))])
    classes = _ClassBlocks(sample_starts, block_starts, np.concatenate(blocks), bounds[order])
    del blocks

    def solve_strip(strip_classes: tuple[int, Indices]) -> _PairSolutions:
        first, other_classes = strip_classes
        if options.is_past_deadline():
            return {}
        other_samples = order[sample_starts[other_classes[0]] : sample_starts[other_classes[-1] + 1]]
        strip = matrix.select_rows(other_samples).compute_padded_block(class_matrices[first], np.float64)
        dual_coef = np.zeros((len(other_classes), max_pair_size))
        outputs = np.empty((len(other_classes), max_pair_size))
        results = np.empty(len(other_classes), _RESULT_DTYPE)
        _solve_class_strip(strip, classes, first, other_classes, tol, dual_coef, outputs, results)

        pair_indices, positions = dual_coef.nonzero()
        second_offsets = sample_starts[other_classes[pair_indices]] - class_sizes[first]
        support = order[np.where(positions < class_sizes[first], sample_starts[first], second_offsets) + positions]
        support_coef = dual_coef[pair_indices, positions]
        support_outputs = outputs[pair_indices, positions]
        pair_starts = pair_indices.searchsorted(np.arange(len(other_classes) + 1)).tolist()
        solutions = {}
        for index, (step_count, kkt) in enumerate(_read_results(results)):
            if kkt.violation <= tol:
                pair = slice(pair_starts[index], pair_starts[index + 1])
                solution = DenseSolution(support_coef[pair], support_outputs[pair], kkt, step_count)
                solutions[first, int(other_classes[index])] = (support[pair], solution)
        return solutions

    class_count = len(class_indices)
    classes_per_strip = _MAX_STRIP_COLUMNS // max(class_sizes)
    strips = [
        (first, np.arange(first + 1, class_count)[chunk])
        for first in range(class_count - 1)
        for chunk in generate_slices(class_count - first - 1, classes_per_strip)
    ]
    strip_solutions = map_in_threads(solve_strip, strips, 1 + len(matrix) // _SAMPLES_PER_THREAD)
    return {pair: solution for solutions in strip_solutions for pair, solution in solutions.items()}
