"""The decomposition method: select a working set, solve it by SMO, update the gradient, and repeat."""

import itertools
import math

import numpy as np

from gramfit.backends.base import Decomposition, OutputEstimate
from gramfit.backends.cpu.kernel_cache import KernelSource, ShrunkSamples
from gramfit.backends.cpu.smo import MIN_EXACT_STEPS, SCRATCH_ROW_COUNT, DualState, solve_working_set
from gramfit.qp.kkt import INFEASIBLE_SLOPE, get_slope_offsets
from gramfit.qp.problem import get_free_mask
from gramfit.qp.tasks import DecompositionTask
from gramfit.utils.jit import jit_nogil
from gramfit.utils.typing import Floats, Indices, Mask

# Violators that join the working set in one iteration. Between these limits, it follows how many last changed.
_MIN_NEW_COUNT = 128
_MAX_NEW_COUNT = 768
# Free samples that stay in the working set. More stay when SMO takes many steps, as on an ill-conditioned kernel.
_MIN_RETAINED_COUNT = 512
_MAX_RETAINED_COUNT = 2048
# A working set is solved to this fraction of its initial violation, as the other samples will perturb it again.
_PARTIAL_RELATIVE_TOL = 0.15
# With no other samples, it is solved as far as float32 slopes are reliable.
_COMPLETE_RELATIVE_TOL = 1e-4
# Shrinking happens once it leaves less than this fraction of the active samples.
_SHRINKING_FRACTION = 0.8
# Costs in multiply-adds: one SMO step for one sample, and the Python overhead of an iteration.
_STEP_FLOPS = 30
_ITERATION_FLOPS = 5e6
_MAX_SAMPLE_STEPS = 2e7  # steps × samples between two checks of the deadline
_STOP_CHECK_INTERVAL = 8


@jit_nogil
def _compute_slopes(state: DualState, epsilon: float, up_slopes: Floats, down_slopes: Floats) -> None:
    gradient, dual_coef, lower, upper = state
    for t in range(len(up_slopes)):
        up_offset, down_offset = get_slope_offsets(dual_coef[t], lower[t], upper[t], epsilon)
        up_slopes[t] = gradient[t] + up_offset
        down_slopes[t] = gradient[t] + down_offset


@jit_nogil
def _select_violators(slopes: Floats, sign: float, threshold: float, bucket_count: int, is_selected: Mask) -> None:
    """In each of `bucket_count` interleaved buckets, select the new sample of largest sign·slope above `threshold`.

    The samples are in hash order, so this is close to selecting the worst violators overall, in one vectorized pass.
    """
    best_scores = np.empty(bucket_count)
    best_indices = np.empty(bucket_count, np.intp)
    for t in range(bucket_count):  # np.full is slow to compile
        best_scores[t] = threshold
        best_indices[t] = -1
    for start in range(0, len(slopes), bucket_count):
        chunk_slopes = slopes[start : start + bucket_count]
        chunk_is_selected = is_selected[start:]
        for t in range(len(chunk_slopes)):
            is_better = (sign * chunk_slopes[t] > best_scores[t]) & (not chunk_is_selected[t])
            best_scores[t] = sign * chunk_slopes[t] if is_better else best_scores[t]
            best_indices[t] = start + t if is_better else best_indices[t]
    for index in best_indices:
        if index >= 0:
            is_selected[index] = True


class _ActiveSet:
    """The samples that shrinking has not removed, with their variables and slopes."""

    def __init__(self, source: KernelSource, task: DecompositionTask, *, update_outputs: bool) -> None:
        problem = task.problem
        self._source = source
        self._task = task
        self._update_outputs = update_outputs
        self._all_dual_coef = task.dual_coef.copy()
        self._shrunk: list[ShrunkSamples] = []
        self.indices = np.arange(len(task.dual_coef))
        self.state = DualState(task.outputs - problem.y, task.dual_coef.copy(), problem.lower, problem.upper)
        if update_outputs:
            self.indices = (problem.lower < problem.upper).nonzero()[0]
            self.state = DualState(*[values[self.indices] for values in self.state])
        source.set_active_indices(self.indices)

    def __len__(self) -> int:
        return len(self.indices)

    def update_slopes(self) -> None:
        problem = self._task.problem
        self._up_slopes = np.empty(len(self.indices))
        self._down_slopes = np.empty(len(self.indices))
        _compute_slopes(self.state, problem.epsilon, self._up_slopes, self._down_slopes)
        if len(problem.equality_rhs) == 2:
            self._center_sign_groups()
        self.min_up_slope = float(self._up_slopes.min())
        self.max_down_slope = float(self._down_slopes.max())

    def _center_sign_groups(self) -> None:
        """Only differences within a sign group matter. With each group's slopes centered, both are treated as one."""
        is_negative = self.state.lower < 0
        shifts = np.where(is_negative, self._find_middle_slope(is_negative), self._find_middle_slope(~is_negative))
        for values in self.state.gradient, self._up_slopes, self._down_slopes:
            values -= shifts

    def _find_middle_slope(self, is_member: Mask) -> float:
        min_up_slope = np.where(is_member, self._up_slopes, INFEASIBLE_SLOPE).min()
        max_down_slope = np.where(is_member, self._down_slopes, -INFEASIBLE_SLOPE).max()
        feasible_slopes = [slope for slope in (min_up_slope, max_down_slope) if abs(slope) < INFEASIBLE_SLOPE / 2]
        return sum(feasible_slopes) / max(len(feasible_slopes), 1)

    def get_free_mask(self, subset: Indices | slice = slice(None)) -> Mask:
        return get_free_mask(self.state.dual_coef[subset], self.state.lower[subset], self.state.upper[subset])

    def shrink(self, retained: Indices) -> Indices | None:
        """Remove inactive samples, and return the new indices of `retained`. None if too few would be removed."""
        # A coefficient at a bound that forms no violating pair is unlikely to change again.
        is_active = (self._up_slopes <= self.max_down_slope) | (self._down_slopes >= self.min_up_slope)
        is_active[retained] = True
        if np.count_nonzero(is_active) >= _SHRINKING_FRACTION * len(self.indices):
            return None
        self._store_variables()
        if self._update_outputs:
            self._shrunk.append(ShrunkSamples(self.indices[~is_active], self._all_dual_coef.copy()))
        remaining = is_active.nonzero()[0]
        self.indices = self.indices[remaining]
        self.state = DualState(*[values[remaining] for values in self.state])
        self._up_slopes = self._up_slopes[remaining]
        self._down_slopes = self._down_slopes[remaining]
        self._source.set_active_indices(self.indices)
        return np.searchsorted(remaining, retained)

    def select_working_set(self, retained: Indices, new_count: int) -> Indices:
        """Return the retained samples, and new violators in both directions, including the maximal violating pair."""
        is_selected = np.zeros(len(self.indices), bool)
        is_selected[retained] = True
        _select_violators(self._up_slopes, -1.0, -self.max_down_slope, new_count // 2, is_selected)
        _select_violators(self._down_slopes, 1.0, self.min_up_slope, new_count // 2, is_selected)
        return is_selected.nonzero()[0]

    def _store_variables(self) -> None:
        self._all_dual_coef[self.indices] = self.state.dual_coef
        if self._update_outputs:
            self._task.outputs[self.indices] = self.state.gradient + self._task.problem.y[self.indices]

    def collect_dual_coef(self) -> Floats:
        """Return the coefficients of all samples, after updating the outputs of the shrunk ones if requested."""
        self._store_variables()
        if self._update_outputs:
            self._source.update_shrunk_outputs(self._shrunk, self._all_dual_coef, self._task.outputs)
        return self._all_dual_coef


def run_decomposition(source: KernelSource, task: DecompositionTask, *, update_outputs: bool = False) -> Floats:
    """Return improved dual coefficients, once `task.is_finished` holds for the active samples or `should_stop` does.

    With `update_outputs`, `task.outputs` is updated in place, in the source's precision, wherever lower < upper.
    """
    problem = task.problem
    options = task.options
    progress = task.progress
    active = _ActiveSet(source, task, update_outputs=update_outputs)
    retained_limit = min(_MAX_RETAINED_COUNT, math.isqrt(options.memory_budget // 40))
    retained: Indices = np.empty(0, np.intp)
    changed_count = 0
    complete_block = None  # the kernel block of all active samples, while they all form the working set
    for iteration in itertools.count(1):
        active.update_slopes()
        if task.is_finished(active.min_up_slope, active.max_down_slope):
            break
        is_stop_check_due = iteration % _STOP_CHECK_INTERVAL == 0 or complete_block is not None
        if is_stop_check_due and task.should_stop and task.should_stop(int(np.count_nonzero(active.get_free_mask()))):
            break
        violation = active.max_down_slope - active.min_up_slope
        progress.report_violation(violation)

        new_count = min(max(3 * changed_count, len(active) // 24, _MIN_NEW_COUNT), _MAX_NEW_COUNT)
        if options.shrinking and len(active) > _MIN_RETAINED_COUNT:
            reindexed = active.shrink(retained)
            if reindexed is not None:
                retained = reindexed
                complete_block = None
        is_complete = len(active) <= max(new_count + len(retained), _MIN_RETAINED_COUNT)
        if is_complete:
            working_set = np.arange(len(active))
            K = complete_block = source.compute_block(working_set) if complete_block is None else complete_block
        else:
            working_set = active.select_working_set(retained, new_count)
            K = source.compute_block(working_set)
            complete_block = None

        size = len(working_set)
        inner_tol = max(0.9 * task.tol, (_COMPLETE_RELATIVE_TOL if is_complete else _PARTIAL_RELATIVE_TOL) * violation)
        max_steps = int(min(options.max_steps - progress.step_count, 100 * size, _MAX_SAMPLE_STEPS / size))
        exact_step_count = max(len(task.dual_coef) - progress.step_count, MIN_EXACT_STEPS if is_complete else 0)
        changed_indices = np.empty(size, np.intp)
        changes = np.empty(size)
        step_count, changed_count = solve_working_set(
            K,
            working_set,
            active.state,
            problem.epsilon,
            len(problem.equality_rhs),
            (active.min_up_slope + active.max_down_slope) / 2,
            violation,
            inner_tol,
            max_steps,
            exact_step_count,
            np.empty((SCRATCH_ROW_COUNT, K.shape[1]), K.dtype),
            changed_indices,
            changes,
        )
        kernel_flops = source.matrix.entry_cost * (K.size + changed_count * len(active))
        progress.step_count += step_count
        progress.flop_count += _ITERATION_FLOPS + _STEP_FLOPS * step_count * K.shape[1] + kernel_flops

        is_done = not changed_count or (is_complete and step_count < max_steps and inner_tol < task.tol)
        if changed_count and (update_outputs or not is_done):
            source.update_gradient(changed_indices[:changed_count], changes[:changed_count], active.state.gradient)
        if is_done:
            break
        retained = working_set[active.get_free_mask(working_set)]
        max_retained_count = min(max(step_count, _MIN_RETAINED_COUNT), retained_limit)
        if len(retained) > max_retained_count:
            retained = np.random.default_rng(iteration).choice(retained, max_retained_count, replace=False)
    return active.collect_dual_coef()


class CpuDecomposition(Decomposition):
    """Runs tasks in sequence on one source of kernel values."""

    def __init__(self, source: KernelSource) -> None:
        self._source = source
        self.dtype = source.dtype

    def run(self, task: DecompositionTask) -> Floats:
        return run_decomposition(self._source, task)

    def estimate_outputs(self, dual_coef: Floats) -> OutputEstimate | None:
        return self._source.estimate_outputs(dual_coef)
