"""Second-order sequential minimal optimization on one dense block of the kernel matrix."""

from typing import NamedTuple

import numpy as np

from gramfit.qp.kkt import INFEASIBLE_SLOPE, get_slope_offsets
from gramfit.utils.jit import jit_fastmath, jit_inline
from gramfit.utils.typing import Floats, Indices

# On a small problem, this many steps without over-relaxation often end at the exact optimum.
MIN_EXACT_STEPS = 200
SCRATCH_ROW_COUNT = 6
# An argmax packs its score and its index into one int32, so that it is a max-reduction, which vectorizes.
_INDEX_MASK = np.int32(4095)  # at least any block's size
# Where SMO zigzags on an ill-conditioned problem, longer steps save about a sixth of the steps.
_OVER_RELAXATION = 1.4


class DualState(NamedTuple):
    """The variables of SMO, with one entry for each sample."""

    gradient: Floats  # Kβ − y
    dual_coef: Floats
    lower: Floats
    upper: Floats


@jit_inline
def _pack_key(score: np.float32, index: int) -> np.int32:
    return np.int32((np.float32(score).view(np.int32) & ~_INDEX_MASK) | np.int32(index))


@jit_fastmath
def solve_working_set(
    K: Floats,
    working_set: Indices,
    state: DualState,
    epsilon: float,
    group_count: int | np.intp,
    gradient_offset: float,
    initial_violation: float,
    tol: float,
    max_steps: int,
    exact_step_count: int,
    scratch: Floats,
    changed_indices: Indices,
    changes: Floats,
) -> tuple[int, int]:
    """Reduce the KKT violation within `working_set` from `initial_violation` to `tol`, and update `state.dual_coef`.

    K is the working set's kernel block, padded with finite columns, and `scratch` has `SCRATCH_ROW_COUNT` rows of that
    width. Slopes are relative to `gradient_offset` and in units of `initial_violation`, which keeps them within the
    range of float32. Steps after the first `exact_step_count` are over-relaxed. With two sign groups, each pair comes
    from one group, and the groups alternate.

    Returns the number of steps and of changed coefficients, which `changed_indices` and `changes` then list.
    """
    gradient, dual_coef, lower, upper = state
    slopes = scratch[0]
    diagonal = scratch[1]
    group_up_offsets = scratch[2:4]
    group_down_offsets = scratch[4:6]
    real = K.dtype.type
    size = len(working_set)
    slope_scale = 1 / initial_violation
    epsilon = epsilon * slope_scale
    tol = tol * slope_scale
    max_diagonal = 1e-300
    # For the current group and the other: a coefficient that can increase, and the latest violation.
    up_index = other_up_index = np.intp(0)
    violation = other_violation = np.float32(1)
    for t in range(K.shape[1]):
        slopes[t] = diagonal[t] = 0
        group_up_offsets[0, t] = group_up_offsets[1, t] = INFEASIBLE_SLOPE
        group_down_offsets[0, t] = group_down_offsets[1, t] = -INFEASIBLE_SLOPE
    for t in range(size):
        sample = working_set[t]
        changes[t] = dual_coef[sample]
        slopes[t] = (gradient[sample] - gradient_offset) * slope_scale
        diagonal[t] = K[t, t]
        max_diagonal = max(max_diagonal, abs(np.float64(K[t, t])))
        group = 1 if group_count == 2 and lower[sample] < 0 else 0
        group_up_offsets[group, t], group_down_offsets[group, t] = get_slope_offsets(
            dual_coef[sample], lower[sample], upper[sample], epsilon
        )
        if slopes[t] + group_up_offsets[0, t] < slopes[up_index] + group_up_offsets[0, up_index]:
            up_index = np.intp(t)
        if slopes[t] + group_up_offsets[1, t] < slopes[other_up_index] + group_up_offsets[1, other_up_index]:
            other_up_index = np.intp(t)
    min_curvature = real(max(max_diagonal * (1e-7 if K.itemsize == 4 else 1e-15), 1e-30))

    i = j = np.intp(0)
    pending_step = real(0)  # the latest step, which `slopes` does not include yet
    step_count = converged_group_count = 0
    group = int(group_count) - 1
    if group_count == 2:
        up_index, other_up_index = other_up_index, up_index
    while step_count < max_steps and converged_group_count < group_count:
        if group_count == 2 and (converged_group_count or other_violation >= tol):
            group = 1 - group
            up_index, other_up_index = other_up_index, up_index
            violation, other_violation = other_violation, violation
        up_offsets = group_up_offsets[group]
        down_offsets = group_down_offsets[group]

        # Select i, the coefficient with the lowest upward slope.
        # Keys only order positive scores, so the slopes are subtracted from a value above the minimum.
        K_i = K[i]
        K_j = K[j]
        best_key = np.int32(0)
        reference_slope = real(
            slopes[up_index]
            + pending_step * (K_i[up_index] - K_j[up_index])
            + up_offsets[up_index]
            + max(violation, tol)
        )
        for t in range(len(slopes)):
            slopes[t] += pending_step * (K_i[t] - K_j[t])
            best_key = max(best_key, _pack_key(reference_slope - slopes[t] - up_offsets[t], t))
        pending_step = real(0)
        converged_group_count += 1
        violation = np.float32(0)
        if best_key <= _INDEX_MASK or up_offsets[up_index] >= INFEASIBLE_SLOPE / 2:
            continue
        i = up_index = np.intp(best_key & _INDEX_MASK)

        # Select j, the coefficient to decrease for the largest reduction of the objective, gap² / curvature.
        K_i = K[i]
        up_slope = slopes[i] + up_offsets[i]
        diagonal_i = diagonal[i]
        best_key = max_gap_key = np.int32(0)
        down_offset_i = down_offsets[i]
        down_offsets[i] = -INFEASIBLE_SLOPE  # rounding could otherwise pair i with itself
        for t in range(len(slopes)):
            gap = np.float32(max(slopes[t] + down_offsets[t] - up_slope, real(0)))
            curvature = np.float32(max(diagonal_i + diagonal[t] - K_i[t] - K_i[t], min_curvature))
            best_key = max(best_key, _pack_key(gap * gap / curvature, t))
            max_gap_key = max(max_gap_key, _pack_key(gap, t))
        violation = np.int32(max_gap_key).view(np.float32)
        down_offsets[i] = down_offset_i
        if violation < tol or max_gap_key <= _INDEX_MASK:
            continue
        j = up_index = np.intp((best_key if best_key > _INDEX_MASK else max_gap_key) & _INDEX_MASK)

        # ε‖β‖₁ is not differentiable at zero, so a step ends there.
        sample_i = working_set[i]
        sample_j = working_set[j]
        limit_i = 0.0 if dual_coef[sample_i] < 0 < upper[sample_i] else upper[sample_i]
        limit_j = 0.0 if lower[sample_j] < 0 < dual_coef[sample_j] else lower[sample_j]
        max_increase = limit_i - dual_coef[sample_i]
        max_decrease = dual_coef[sample_j] - limit_j
        pair_curvature = max(np.float64(diagonal_i) + diagonal[j] - 2.0 * K_i[j], min_curvature)
        step_scale = initial_violation if step_count < exact_step_count else _OVER_RELAXATION * initial_violation
        step = min(
            step_scale * max(slopes[j] + down_offsets[j] - up_slope, 0.0) / pair_curvature,
            min(max_increase, max_decrease),
        )
        dual_coef[sample_i] = limit_i if step == max_increase else dual_coef[sample_i] + step
        dual_coef[sample_j] = limit_j if step == max_decrease else dual_coef[sample_j] - step
        up_offsets[i], down_offsets[i] = get_slope_offsets(
            dual_coef[sample_i], lower[sample_i], upper[sample_i], epsilon
        )
        up_offsets[j], down_offsets[j] = get_slope_offsets(
            dual_coef[sample_j], lower[sample_j], upper[sample_j], epsilon
        )
        pending_step = real(step * slope_scale)
        step_count += 1
        converged_group_count = 0

    changed_count = 0
    for t in range(size):
        if dual_coef[working_set[t]] != changes[t]:
            changed_indices[changed_count] = working_set[t]
            changes[changed_count] = dual_coef[working_set[t]] - changes[t]
            changed_count += 1
    return step_count, changed_count
