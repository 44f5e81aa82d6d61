"""The float64 check of dual coefficients against the KKT conditions of every sample."""

import math
from typing import NamedTuple

from gramfit.qp.problem import DualProblem
from gramfit.utils.jit import jit_inline, jit_nogil
from gramfit.utils.typing import Floats

# The slope in a direction that the bounds forbid.
INFEASIBLE_SLOPE = 1e30
_SMALL_RELATIVE_GAP = 0.05


class KKTResult(NamedTuple):
    violation: float
    intercept: float
    primal_objective: float
    dual_objective: float
    free_count: int  # coefficients strictly between zero and a bound
    squared_weight_norm: float  # ‖w‖²
    epsilon: float  # half the difference between the intercepts of two sign groups

    @property
    def duality_gap(self) -> float:
        return self.primal_objective - self.dual_objective

    @property
    def has_small_gap(self) -> bool:
        """Whether the objectives are close. At a large C, slacks of the size of `tol` can separate them."""
        return self.duality_gap <= _SMALL_RELATIVE_GAP * abs(self.primal_objective)


@jit_inline
def get_slope_offsets(coef: float, lower: float, upper: float, epsilon: float) -> tuple[float, float]:
    """Return what to add to the gradient to get the objective's slope just above and just below `coef`."""
    up_offset = (epsilon if coef >= 0 else -epsilon) if coef < upper else INFEASIBLE_SLOPE
    down_offset = (epsilon if coef > 0 else -epsilon) if coef > lower else -INFEASIBLE_SLOPE
    return up_offset, down_offset


@jit_nogil
def check_sign_group(
    outputs: Floats, dual_coef: Floats, y: Floats, lower: Floats, upper: Floats, epsilon: float, expected_sum: float
) -> tuple[float, float, float, float, float, int]:
    """Return the violation, the intercept, the primal loss, yᵀβ − ε‖β‖₁, βᵀKβ and the number of free coefficients."""
    min_up_slope = INFEASIBLE_SLOPE
    max_down_slope = -INFEASIBLE_SLOPE
    free_count = 0
    free_slope_sum = 0.0
    for i in range(len(dual_coef)):
        up_offset, down_offset = get_slope_offsets(dual_coef[i], lower[i], upper[i], epsilon)
        gradient = outputs[i] - y[i]
        if up_offset < INFEASIBLE_SLOPE and gradient + up_offset < min_up_slope:
            min_up_slope = gradient + up_offset
        if down_offset > -INFEASIBLE_SLOPE and gradient + down_offset > max_down_slope:
            max_down_slope = gradient + down_offset
        if dual_coef[i] != 0 and lower[i] < dual_coef[i] < upper[i]:
            free_count += 1
            free_slope_sum += gradient + up_offset

    # Free coefficients determine the intercept. Without any, every value between the two extreme slopes is optimal.
    if free_count:
        intercept = -free_slope_sum / free_count
    elif min_up_slope == INFEASIBLE_SLOPE:
        intercept = -max_down_slope
    elif max_down_slope == -INFEASIBLE_SLOPE:
        intercept = -min_up_slope
    else:
        intercept = -(min_up_slope + max_down_slope) / 2
    if not abs(intercept) < INFEASIBLE_SLOPE:
        intercept = 0.0

    loss = linear_term = quadratic_term = coef_sum = coef_norm = 0.0
    is_within_bounds = True
    for i in range(len(dual_coef)):
        residual = y[i] - outputs[i] - intercept
        if residual > epsilon:
            loss += upper[i] * (residual - epsilon)
        elif residual < -epsilon:
            loss += lower[i] * (residual + epsilon)
        linear_term += dual_coef[i] * y[i] - epsilon * abs(dual_coef[i])
        quadratic_term += dual_coef[i] * outputs[i]
        coef_sum += dual_coef[i]
        coef_norm += abs(dual_coef[i])
        is_within_bounds &= lower[i] <= dual_coef[i] <= upper[i]
    is_feasible = is_within_bounds and abs(coef_sum - expected_sum) <= 1e-9 * coef_norm
    # A NaN output passes every comparison above, but propagates to the sums.
    if not (is_feasible and math.isfinite(quadratic_term + loss)):
        return math.inf, 0.0, math.inf, -math.inf, 0.0, free_count
    violation = max(max_down_slope - min_up_slope, 0.0)
    return violation, intercept, loss + intercept * expected_sum, linear_term, quadratic_term, free_count


def check_optimality(
    problem: DualProblem, dual_coef: Floats, outputs: Floats, squared_norms: tuple[float, float] | None = None
) -> KKTResult:
    """Check coefficients against the model's outputs without its intercept, which are Kβ.

    A model that stores its own w passes `squared_norms`: ‖w‖² for the primal, and βᵀKβ for the dual.
    """
    if len(problem.equality_rhs) == 1:
        violation, intercept, loss, linear_term, quadratic_term, free_count = check_sign_group(
            outputs, dual_coef, problem.y, problem.lower, problem.upper, problem.epsilon, problem.equality_rhs[0]
        )
        epsilon = 0.0
    else:
        group_results = [
            check_sign_group(
                outputs[group],
                dual_coef[group],
                problem.y[group],
                problem.lower[group],
                problem.upper[group],
                problem.epsilon,
                expected_sum,
            )
            for group, expected_sum in zip(problem.get_sign_groups(), problem.equality_rhs, strict=True)
        ]
        violations, (positive_intercept, negative_intercept), *additive_terms = zip(*group_results, strict=True)
        violation = max(violations)
        intercept = (positive_intercept + negative_intercept) / 2
        epsilon = (positive_intercept - negative_intercept) / 2
        loss, linear_term, quadratic_term, free_count = map(sum, additive_terms)
    primal_squared_norm, dual_squared_norm = squared_norms or (quadratic_term, quadratic_term)
    primal_objective = primal_squared_norm / 2 + loss
    dual_objective = linear_term - dual_squared_norm / 2
    return KKTResult(violation, intercept, primal_objective, dual_objective, free_count, primal_squared_norm, epsilon)
