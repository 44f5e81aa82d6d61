"""Triton kernels that select working sets, track each problem's status, and mark the samples to keep active.

The samples of a problem are in no meaningful order. They form interleaved groups, and each group fills two slots of a
working set. So the selection needs no sort, and cannot choose a sample twice.
"""

import triton
import triton.language as tl

from gramfit.backends.cuda.state import (
    EMPTY_SLOT,
    GROUPS_PER_PROGRAM,
    INFEASIBLE_SLOPE,
    MAX_WORKING_SETS,
    ActiveSamples,
    Selection,
    Settings,
    Status,
    WorkingSets,
    compute_slope_offsets,
)

# After this many consecutive iterations without a change, a problem with one working set has stalled.
_MAX_IDLE_ITERATIONS = tl.constexpr(2)
_MAX_INDEX = tl.constexpr(2**31 - 1)
_SAMPLES_PER_PASS = tl.constexpr(8)  # of each group


@triton.jit
def load_slopes(
    samples: ActiveSamples, indices: tl.tensor, mask: tl.tensor, epsilon: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the slopes above and below β, whether β is free, and whether it is in the negative sign group."""
    gradient = tl.load(samples.gradient + indices, mask, 0)
    dual_coef = tl.load(samples.dual_coef + indices, mask, 0)
    lower = tl.load(samples.lower + indices, mask, 0)
    upper = tl.load(samples.upper + indices, mask, 0)
    up, down = compute_slope_offsets(dual_coef, lower, upper, epsilon)
    return gradient + up, gradient + down, (dual_coef != 0) & (lower < dual_coef) & (dual_coef < upper), lower < 0


@triton.jit
def find_group_minimum(slopes: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each column's minimum and its first index, which is empty if no move is feasible."""
    minimum = tl.min(slopes, 0)
    index = tl.min(tl.where(slopes == minimum[None, :], indices, _MAX_INDEX), 0)
    return minimum, tl.where(minimum < INFEASIBLE_SLOPE / 2, index, EMPTY_SLOT)


@triton.jit
def scan_groups(
    samples: ActiveSamples,
    first: tl.tensor,
    count: tl.tensor,
    groups: tl.tensor,
    group_count: tl.tensor,
    epsilon: tl.tensor,
    SIGN_GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return each group's minimum up slope and its index, its maximum down slope and its index, and its free count.

    Only the samples of `SIGN_GROUP` count towards the slopes, unless it is None.
    """
    min_up = tl.full((_SAMPLES_PER_PASS, GROUPS_PER_PROGRAM), INFEASIBLE_SLOPE, tl.float64)
    max_down = -min_up
    min_up_index = tl.zeros(min_up.shape, tl.int32)
    max_down_index = min_up_index
    free_count = min_up_index
    for start in range(0, count, group_count * _SAMPLES_PER_PASS):
        index = start + tl.arange(0, _SAMPLES_PER_PASS)[:, None] * group_count + groups[None, :]
        up, down, is_free, is_negative = load_slopes(samples, first + index, index < count, epsilon)
        if SIGN_GROUP is not None:
            up = tl.where(is_negative == SIGN_GROUP, up, INFEASIBLE_SLOPE)
            down = tl.where(is_negative == SIGN_GROUP, down, -INFEASIBLE_SLOPE)
        min_up_index = tl.where(up < min_up, index, min_up_index)
        min_up = tl.minimum(up, min_up)
        max_down_index = tl.where(down > max_down, index, max_down_index)
        max_down = tl.maximum(down, max_down)
        free_count += is_free.to(tl.int32)
    group_min_up, up_index = find_group_minimum(min_up, min_up_index)
    negated_max_down, down_index = find_group_minimum(-max_down, max_down_index)
    return group_min_up, up_index, -negated_max_down, down_index, tl.sum(free_count, 0)


@triton.jit(do_not_specialize=["iteration", "set_count"])
def select_working_sets(
    samples: ActiveSamples,
    settings: Settings,
    status: Status,
    selection: Selection,
    working_sets: WorkingSets,
    iteration: tl.tensor,
    set_count: tl.tensor,
    retention: tl.tensor,
    SIZE: tl.constexpr,
    SIGN_GROUPS: tl.constexpr,
) -> None:
    """Fill each group's two slots with its worst violators, or with probability `retention` keep a free sample."""
    problem = tl.program_id(1).to(tl.int64)
    if tl.load(status.is_running + problem) != 0:
        program_count = tl.num_programs(0)
        group_count = set_count * (SIZE // 2)
        groups = tl.program_id(0) * GROUPS_PER_PROGRAM + tl.arange(0, GROUPS_PER_PROGRAM)
        first = tl.load(samples.offsets + problem)
        count = (tl.load(samples.offsets + problem + 1) - first).to(tl.int32)
        epsilon = tl.load(settings.epsilon + problem)
        # After an iteration without a change, the worst violating pair must be selected.
        is_idle = tl.load(working_sets.changed_count + problem * set_count) == 0
        random_bits = tl.randint(iteration, groups).to(tl.int32, bitcast=True)
        worst_sign_group = tl.load(status.worst_sign_group + problem).to(tl.int32)
        selected_sign_group = tl.where(is_idle, worst_sign_group, (random_bits >> 16) & (SIGN_GROUPS - 1))
        up_index = tl.full((GROUPS_PER_PROGRAM,), EMPTY_SLOT, tl.int32)
        down_index = up_index
        for sign_group in tl.static_range(SIGN_GROUPS):
            min_up, min_up_index, max_down, max_down_index, free_count = scan_groups(
                samples, first, count, groups, group_count, epsilon, None if SIGN_GROUPS == 1 else sign_group
            )
            up_index = tl.where(selected_sign_group == sign_group, min_up_index, up_index)
            down_index = tl.where(selected_sign_group == sign_group, max_down_index, down_index)
            extremes = selection.partial_extremes + (problem * SIGN_GROUPS + sign_group) * 2 * program_count
            tl.store(extremes + tl.program_id(0), tl.min(min_up, 0))
            tl.store(extremes + program_count + tl.program_id(0), tl.max(max_down, 0))
            tl.store(selection.partial_free_counts + problem * program_count + tl.program_id(0), tl.sum(free_count, 0))

        selected = selection.indices + 2 * (problem * group_count + groups)
        previous_up = tl.load(selected)
        previous_down = tl.load(selected + 1)
        threshold = tl.where(is_idle, 0, 256 * retention)
        is_up_free = load_slopes(samples, first + previous_up, previous_up >= 0, epsilon)[2]
        is_down_free = load_slopes(samples, first + previous_down, previous_down >= 0, epsilon)[2]
        up_index = tl.where(is_up_free & ((random_bits & 255) < threshold), previous_up, up_index)
        down_index = tl.where(is_down_free & (((random_bits >> 8) & 255) < threshold), previous_down, down_index)
        other_previous = tl.where(previous_up == up_index, previous_down, previous_up)
        down_index = tl.where(down_index == up_index, other_previous, down_index)
        if count <= 2 * group_count:
            up_index = tl.where(groups < count, groups, EMPTY_SLOT)
            down_index = tl.where(groups + group_count < count, groups + group_count, EMPTY_SLOT)
        tl.debug_barrier()  # several threads read each entry, and one writes it
        tl.store(selected, up_index)
        tl.store(selected + 1, down_index)

        # An odd multiplier permutes a power of two of groups, so they meet in new working sets in every iteration.
        multiplier = tl.where(set_count == 1, 1, (iteration * 40503 + 12345) | 1) & (group_count - 1)
        slots = 2 * (problem * group_count + ((groups * multiplier) & (group_count - 1)))
        tl.store(working_sets.indices + slots, up_index)
        tl.store(working_sets.indices + slots + 1, down_index)
        row_indices = samples.row_indices + first
        tl.store(working_sets.row_indices + slots, tl.load(row_indices + up_index, up_index >= 0, 0))
        tl.store(working_sets.row_indices + slots + 1, tl.load(row_indices + down_index, down_index >= 0, 0))


@triton.jit(do_not_specialize=["set_count", "has_solved"])
def update_status(
    samples: ActiveSamples,
    settings: Settings,
    status: Status,
    selection: Selection,
    working_sets: WorkingSets,
    set_count: tl.tensor,
    has_solved: tl.tensor,
    SIZE: tl.constexpr,
    SIGN_GROUPS: tl.constexpr,
) -> None:
    """Combine the results of a problem's working sets and of its selection, and decide whether it continues."""
    problem = tl.program_id(0).to(tl.int64)
    if tl.load(status.is_running + problem) != 0:
        program_count = set_count * (SIZE // 2 // GROUPS_PER_PROGRAM)
        programs = tl.arange(0, MAX_WORKING_SETS * (SIZE // 2 // GROUPS_PER_PROGRAM))
        is_program = programs < program_count
        worst_min_up = tl.full((), 2 * INFEASIBLE_SLOPE, tl.float64)
        worst_max_down = -worst_min_up
        worst_sign_group = tl.zeros_like(worst_min_up)
        for sign_group in tl.static_range(SIGN_GROUPS):
            row = 2 * (problem * SIGN_GROUPS + sign_group)
            partial_extremes = selection.partial_extremes + row * program_count + programs
            min_up = tl.min(tl.load(partial_extremes, is_program, INFEASIBLE_SLOPE), 0)
            max_down = tl.max(tl.load(partial_extremes + program_count, is_program, -INFEASIBLE_SLOPE), 0)
            tl.store(selection.extremes + row, min_up)
            tl.store(selection.extremes + row + 1, max_down)
            is_worse = max_down - min_up > worst_max_down - worst_min_up
            worst_min_up = tl.where(is_worse, min_up, worst_min_up)
            worst_max_down = tl.where(is_worse, max_down, worst_max_down)
            worst_sign_group = tl.where(is_worse, sign_group, worst_sign_group)
        free_counts = tl.load(selection.partial_free_counts + problem * program_count + programs, is_program, 0)

        sets = tl.arange(0, MAX_WORKING_SETS)
        is_solved = sets < tl.where(has_solved != 0, set_count, 0)
        step_counts = tl.load(working_sets.step_count + problem * set_count + sets, is_solved, 0)
        changed_count = tl.sum(tl.load(working_sets.changed_count + problem * set_count + sets, is_solved, 0), 0)
        active_count = tl.load(samples.offsets + problem + 1) - tl.load(samples.offsets + problem)
        step_count = tl.load(status.step_count + problem) + tl.sum(step_counts, 0)
        sequential_step_count = tl.load(status.sequential_step_count + problem) + tl.max(step_counts, 0)
        kernel_value_count = tl.load(status.kernel_value_count + problem) + changed_count * active_count
        idle_count = tl.where((changed_count > 0) | (has_solved == 0), 0, tl.load(status.idle_count + problem) + 1)
        is_running = (
            (worst_max_down - worst_min_up >= tl.load(settings.tol + problem))
            & (step_count < tl.load(settings.max_steps + problem))
            & ((idle_count < _MAX_IDLE_ITERATIONS) | (set_count > 1))
        )
        tl.debug_barrier()  # every thread has read the status
        tl.store(status.min_up_slope + problem, worst_min_up)
        tl.store(status.max_down_slope + problem, worst_max_down)
        tl.store(status.free_count + problem, tl.sum(free_counts, 0).to(tl.float64))
        tl.store(status.step_count + problem, step_count)
        tl.store(status.sequential_step_count + problem, sequential_step_count)
        tl.store(status.kernel_value_count + problem, kernel_value_count)
        tl.store(status.idle_count + problem, idle_count)
        tl.store(status.worst_sign_group + problem, worst_sign_group)
        tl.store(status.is_running + problem, is_running.to(tl.float64))


@triton.jit
def mark_active_samples(
    samples: ActiveSamples,
    settings: Settings,
    status: Status,
    selection: Selection,
    is_active: tl.tensor,
    SIZE: tl.constexpr,
    SIGN_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Mark the samples that are in some violating pair, or free. The others are unlikely to move again."""
    problem = tl.program_id(1).to(tl.int64)
    first = tl.load(samples.offsets + problem)
    end = tl.load(samples.offsets + problem + 1)
    if (tl.load(status.is_running + problem) != 0) & (first + tl.program_id(0) * ROWS < end):
        indices = first + tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        epsilon = tl.load(settings.epsilon + problem)
        up, down, is_free, is_negative = load_slopes(samples, indices, indices < end, epsilon)
        extremes = selection.extremes + 2 * SIGN_GROUPS * problem
        if SIGN_GROUPS == 2:
            extremes += tl.where(is_negative, 2, 0)
        is_violating = (up <= tl.load(extremes + 1)) | (down >= tl.load(extremes))
        tl.store(is_active + indices, is_violating | is_free | (end - first <= SIZE), indices < end)
