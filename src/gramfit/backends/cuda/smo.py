"""The Triton kernel that solves working sets by sequential minimal optimization, each on one multiprocessor."""

import triton
import triton.language as tl

from gramfit.backends.cuda.state import (
    INFEASIBLE_SLOPE,
    ActiveSamples,
    Selection,
    Settings,
    Status,
    WorkingSets,
    compute_slope_offsets,
)


@triton.jit
def flip_negative_order(bits: tl.tensor) -> tl.tensor:
    """Map float32 bits to int32 values in the same order. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def find_argmin(scores: tl.tensor, slots: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the slot of the minimum, and the minimum rounded up.

    A score and its slot share an int32, so the search is one hardware reduction.
    """
    key = tl.min((flip_negative_order(scores.to(tl.float32).to(tl.int32, bitcast=True)) & -SIZE) | slots, 0)
    return key & (SIZE - 1), flip_negative_order((key | (SIZE - 1)) + 1).to(tl.float32, bitcast=True)


@triton.jit
def find_argmax(scores: tl.tensor, slots: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the slot of the maximum of float32 scores and the maximum rounded down, if that is positive."""
    key = tl.max((scores.to(tl.int32, bitcast=True) & -SIZE) | slots, 0)
    return key & (SIZE - 1), (key & -SIZE).to(tl.float32, bitcast=True)


@triton.jit
def run_smo(
    working_sets: WorkingSets,
    working_set: tl.tensor,
    gradient: tl.tensor,
    epsilon: tl.tensor,
    step_unit: tl.tensor,
    gradient_unit: tl.tensor,
    inverse_diagonal: tl.tensor,
    threshold: tl.tensor,
    max_steps: tl.tensor,
    exact_steps: tl.tensor,
    over_relaxation: tl.tensor,
    SIZE: tl.constexpr,
    SIGN_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Second-order SMO on one working set, until its violation is below `threshold`. Return the step count.

    `gradient`, `epsilon` and `threshold` are in units of the initial violation, and curvatures in units of the mean
    diagonal, which keeps them within float32. `step_unit` converts a step in those units to a change of β,
    and `gradient_unit` converts a change of β times a kernel value to a change of `gradient`.
    """
    dtype: tl.constexpr = gradient.dtype
    slots = tl.arange(0, SIZE)
    block = working_sets.blocks + working_set * SIZE * SIZE
    dual_coef = working_sets.dual_coef + working_set * SIZE
    lower = working_sets.lower + working_set * SIZE
    upper = working_sets.upper + working_set * SIZE
    diagonal_pointer = working_sets.diagonal + working_set * SIZE
    diagonal = tl.load(diagonal_pointer + slots)
    is_negative = tl.load(lower + slots) < 0
    up_offsets, down_offsets = compute_slope_offsets(
        tl.load(dual_coef + slots), tl.load(lower + slots), tl.load(upper + slots), epsilon
    )
    min_curvature = tl.maximum(tl.max(tl.abs(diagonal), 0) * (1e-7 if dtype == tl.float32 else 1e-15), 1e-20)
    minus_two = -2 * inverse_diagonal
    step_count = 0
    settled_count = 0
    sign_group = 0
    while (settled_count < SIGN_GROUPS) & (step_count < max_steps):
        up = gradient + up_offsets
        if SIGN_GROUPS == 2:
            sign_group = 1 - sign_group
            in_group = is_negative == (sign_group == 1)
            up = tl.where(in_group, up, INFEASIBLE_SLOPE)
        # i gains most from increasing.
        i, slope = find_argmin(up, slots, SIZE)
        row_i = tl.load(block + i * SIZE + slots)
        diagonal_i = tl.load(diagonal_pointer + i)
        coef_i = tl.load(dual_coef + i)
        lower_i = tl.load(lower + i)
        upper_i = tl.load(upper + i)
        # j is the one to decrease with it for the largest gain, gap² / curvature. As `slope` is rounded up, j ≠ i.
        gaps = ((gradient + down_offsets) - slope).to(tl.float32)
        recentered = gradient - slope
        if SIGN_GROUPS == 2:
            gaps = tl.where(in_group, gaps, 0)
            recentered = tl.where(in_group, recentered, gradient)
        curvatures = tl.maximum(diagonal + diagonal_i + minus_two * row_i, min_curvature).to(tl.float32)
        j, root_gain = find_argmax(gaps * tl.rsqrt(curvatures), slots, SIZE)
        row_j = tl.load(block + j * SIZE + slots)
        coef_j = tl.load(dual_coef + j)
        lower_j = tl.load(lower + j)
        upper_j = tl.load(upper + j)
        curvature = tl.load(diagonal_pointer + j) + diagonal_i + minus_two * tl.load(block + i * SIZE + j)
        inverse_root = tl.rsqrt(tl.maximum(curvature, min_curvature).to(tl.float32))
        # The pair's own gap usually shows that the violation is too large, which saves a reduction.
        is_violated = root_gain >= threshold * inverse_root
        if not is_violated:
            is_violated = (root_gain > 0) & (find_argmax(gaps, slots, SIZE)[1] >= threshold)
        settled_count += 1
        if is_violated:
            # ε‖β‖₁ has a kink at zero, so a step ends there.
            ceiling = tl.where(coef_i < 0, tl.minimum(upper_i, 0), upper_i)
            floor = tl.where(coef_j > 0, tl.maximum(lower_j, 0), lower_j)
            relaxation = tl.where(step_count < exact_steps, 1.0, over_relaxation)
            unclipped = (relaxation * root_gain * inverse_root).to(tl.float64) * step_unit
            step = tl.minimum(unclipped, tl.minimum(ceiling - coef_i, coef_j - floor))
            coef_i = tl.where(step == ceiling - coef_i, ceiling, coef_i + step)
            coef_j = tl.where(step == coef_j - floor, floor, coef_j - step)
            gradient = recentered + (step * gradient_unit).to(dtype) * (row_i - row_j)
            up_i, down_i = compute_slope_offsets(coef_i, lower_i, upper_i, epsilon)
            up_j, down_j = compute_slope_offsets(coef_j, lower_j, upper_j, epsilon)
            up_offsets = tl.where(slots == i, up_i, tl.where(slots == j, up_j, up_offsets))
            down_offsets = tl.where(slots == i, down_i, tl.where(slots == j, down_j, down_offsets))
            tl.debug_barrier()  # every thread has read the two coefficients
            tl.store(dual_coef + i, coef_i)
            tl.store(dual_coef + j, coef_j)
            tl.debug_barrier()
            step_count += 1
            settled_count = 0
    return step_count


@triton.jit
def load_midpoint(extremes: tl.tensor) -> tl.tensor:
    """Return the middle of the finite extremes of a sign group's slopes."""
    min_up = tl.load(extremes)
    max_down = tl.load(extremes + 1)
    low = tl.where(min_up < INFEASIBLE_SLOPE / 2, min_up, tl.where(max_down > -INFEASIBLE_SLOPE / 2, max_down, 0))
    return (low + tl.where(max_down > -INFEASIBLE_SLOPE / 2, max_down, low)) / 2


@triton.jit(do_not_specialize=["set_count", "max_set_steps"])
def solve_working_sets(
    samples: ActiveSamples,
    settings: Settings,
    status: Status,
    selection: Selection,
    working_sets: WorkingSets,
    set_count: tl.tensor,
    reduction: tl.tensor,
    over_relaxation: tl.tensor,
    max_set_steps: tl.tensor,
    SIZE: tl.constexpr,
    SIGN_GROUPS: tl.constexpr,
) -> None:
    """Reduce each working set's violation to `reduction` times the problem's, and list the coefficients that changed.

    The m working sets of a problem are disjoint, and each is solved with its curvature multiplied by m. As
    (Σd)ᵀK(Σd) ≤ m·Σ dᵀKd, their changes d can all be added without a line search, so bounds are reached exactly.
    """
    problem = tl.program_id(1).to(tl.int64)
    working_set = problem * set_count + tl.program_id(0)
    changed_count = 0
    if tl.load(status.is_running + problem) != 0:
        dtype: tl.constexpr = working_sets.blocks.dtype.element_ty
        slots = tl.arange(0, SIZE)
        own_slots = working_set * SIZE + slots
        first = tl.load(samples.offsets + problem)
        indices = tl.load(working_sets.indices + own_slots)
        is_filled = indices >= 0
        initial_coef = tl.load(samples.dual_coef + first + indices, is_filled, 0)
        lower = tl.load(samples.lower + first + indices, is_filled, 0)
        mean_diagonal = tl.load(settings.mean_diagonal + problem)
        inverse_diagonal = (1 / mean_diagonal).to(dtype)
        diagonal = tl.load(working_sets.blocks + own_slots * SIZE + slots) * inverse_diagonal
        tl.store(working_sets.diagonal + own_slots, diagonal)
        tl.store(working_sets.dual_coef + own_slots, initial_coef)
        tl.store(working_sets.lower + own_slots, lower)
        tl.store(working_sets.upper + own_slots, tl.load(samples.upper + first + indices, is_filled, 0))

        midpoints = load_midpoint(selection.extremes + 2 * SIGN_GROUPS * problem)
        if SIGN_GROUPS == 2:
            midpoints = tl.where(lower < 0, load_midpoint(selection.extremes + 4 * problem + 2), midpoints)
        violation = tl.load(status.max_down_slope + problem) - tl.load(status.min_up_slope + problem)
        gradient_unit = 1 / violation
        gradient = (tl.load(samples.gradient + first + indices, is_filled, 0) - midpoints) * gradient_unit
        gradient = tl.where(is_filled, tl.minimum(tl.maximum(gradient, -1e20), 1e20), 0)
        # A working set that holds every active sample is solved as far as float32 slopes can be trusted.
        is_complete = (tl.load(samples.offsets + problem + 1) - first <= SIZE) & (set_count == 1)
        threshold = tl.where(is_complete, 1e-3, reduction)
        threshold = tl.maximum(0.9 * tl.load(settings.tol + problem) * gradient_unit, threshold)
        previous_steps = tl.load(status.step_count + problem)
        remaining_steps = tl.minimum(tl.load(settings.max_steps + problem) - previous_steps, 1e9).to(tl.int32)
        max_steps = tl.where(is_complete, 4 * SIZE, max_set_steps)
        tl.debug_barrier()
        step_count = run_smo(
            working_sets,
            working_set,
            gradient.to(dtype),
            tl.minimum(tl.load(settings.epsilon + problem) * gradient_unit, 1e20).to(dtype),
            violation / (mean_diagonal * set_count),
            gradient_unit * set_count,
            inverse_diagonal,
            threshold.to(tl.float32),
            tl.minimum((remaining_steps + tl.program_id(0)) // set_count, max_steps),
            tl.maximum(tl.load(settings.exact_steps + problem) - previous_steps, 0).to(tl.int32),
            over_relaxation,
            SIZE,
            SIGN_GROUPS,
        )
        dual_coef = tl.load(working_sets.dual_coef + own_slots)
        is_changed = dual_coef != initial_coef
        positions = working_set * SIZE + tl.cumsum(is_changed.to(tl.int32), 0) - 1
        tl.store(samples.dual_coef + first + indices, dual_coef, is_changed)
        tl.store(working_sets.changed_rows + positions, tl.load(working_sets.row_indices + own_slots), is_changed)
        tl.store(working_sets.changes + positions, (dual_coef - initial_coef).to(dtype), is_changed)
        tl.store(working_sets.step_count + working_set, step_count)
        changed_count = tl.sum(is_changed.to(tl.int32), 0)
    tl.store(working_sets.changed_count + working_set, changed_count)
