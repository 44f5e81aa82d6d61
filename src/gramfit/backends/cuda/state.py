"""The device arrays of the decomposition method, for a batch of problems whose samples are concatenated."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# The slope of a move that the bounds forbid.
INFEASIBLE_SLOPE = tl.constexpr(1e30)
EMPTY_SLOT = tl.constexpr(-1)
MAX_WORKING_SETS = tl.constexpr(32)  # for one problem
# One program selects the samples of this many groups.
GROUPS_PER_PROGRAM = tl.constexpr(64)


class ActiveSamples(NamedTuple):
    """The samples that have not been shrunk. Problem p owns `offsets[p]:offsets[p + 1]` of the other arrays."""

    offsets: Tensor
    row_indices: Tensor  # into the layout
    gradient: Tensor
    dual_coef: Tensor
    lower: Tensor
    upper: Tensor


class Settings(NamedTuple):
    """One value for each problem, in float64."""

    epsilon: Tensor
    tol: Tensor
    max_steps: Tensor
    exact_steps: Tensor  # later steps are over-relaxed
    mean_diagonal: Tensor


class Status(NamedTuple):
    """One value for each problem, in float64."""

    min_up_slope: Tensor  # of the sign group with the largest violation
    max_down_slope: Tensor
    free_count: Tensor
    step_count: Tensor
    sequential_step_count: Tensor  # concurrent working sets count once
    kernel_value_count: Tensor
    idle_count: Tensor  # consecutive iterations that changed no coefficient
    worst_sign_group: Tensor
    is_running: Tensor


class Selection(NamedTuple):
    """One row for each problem."""

    indices: Tensor  # (group_count, 2): each group's two samples
    partial_extremes: Tensor  # (SIGN_GROUPS, 2, program_count): the minimum up slope and the maximum down slope
    partial_free_counts: Tensor  # (program_count,)
    extremes: Tensor  # (SIGN_GROUPS, 2)


class WorkingSets(NamedTuple):
    """One row for each working set. Those of a problem are consecutive."""

    indices: Tensor  # (SIZE,), into the problem's active samples
    row_indices: Tensor  # (SIZE,), into the layout
    blocks: Tensor  # (SIZE, SIZE) kernel values
    dual_coef: Tensor  # (SIZE,); these copies let a step read one slot's values with a single load
    lower: Tensor
    upper: Tensor
    diagonal: Tensor
    changed_rows: Tensor  # (SIZE,), into the layout
    changes: Tensor
    changed_count: Tensor
    step_count: Tensor


@triton.jit
def compute_slope_offsets(
    dual_coef: tl.tensor, lower: tl.tensor, upper: tl.tensor, epsilon: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return what to add to the gradient to get the objective's slope just above and just below β."""
    up = tl.where(dual_coef < upper, tl.where(dual_coef >= 0, epsilon, -epsilon), INFEASIBLE_SLOPE)
    down = tl.where(dual_coef > lower, tl.where(dual_coef > 0, epsilon, -epsilon), -INFEASIBLE_SLOPE)
    return up, down
