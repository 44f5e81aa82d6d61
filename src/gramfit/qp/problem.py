"""The dual quadratic program that every support vector machine reduces to."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gramfit.utils.typing import Floats, Indices, Mask

# Far below the slope that marks an infeasible direction.
MAX_TARGET_RANGE = 1e24


@dataclass(frozen=True, slots=True)
class DualProblem:
    """Minimize ½βᵀKβ − yᵀβ + ε‖β‖₁ subject to lower ≤ β ≤ upper and Σβ = equality_rhs[0].

    The fitted function is f(x) = Σ β_j k(x, x_j) + b. The ν formulations have two sign groups, each with its own
    equality constraint and intercept: the coefficients that may be positive, and those that may be negative.
    """

    y: Floats
    lower: Floats
    upper: Floats
    epsilon: float
    equality_rhs: tuple[float, ...] = (0.0,)

    def get_sign_groups(self) -> list[Indices | slice]:
        """Return the coefficients of each equality constraint."""
        if len(self.equality_rhs) == 1:
            return [slice(None)]
        return [(self.lower >= 0).nonzero()[0], (self.lower < 0).nonzero()[0]]

    def find_free_indices(self, dual_coef: Floats) -> Indices:
        """Return the coefficients that lie strictly between zero and a bound."""
        return np.flatnonzero(get_free_mask(dual_coef, self.lower, self.upper))

    def scale_bounds(self, factor: float | Floats) -> Self:
        return type(self)(self.y, factor * self.lower, factor * self.upper, self.epsilon, self.equality_rhs)

    def snap_to_bounds(self, dual_coef: Floats) -> Floats:
        """Remove rounding errors next to zero or a bound. Such a coefficient would count as free, and fix b."""
        doubled = 2 * dual_coef
        nearest = np.where(doubled > self.upper, self.upper, np.where(doubled < self.lower, self.lower, 0.0))
        rounding = 1e-12 * np.minimum(self.upper - self.lower, np.abs(dual_coef).max(axis=-1, keepdims=True))
        return np.where(np.abs(dual_coef - nearest) <= rounding, nearest, dual_coef)

    def make_feasible(self, dual_coef: Floats) -> Floats:
        """Return a feasible point near `dual_coef`, moving as few coefficients off a bound as possible."""
        dual_coef = np.clip(dual_coef, self.lower, self.upper)
        for group, expected_sum in zip(self.get_sign_groups(), self.equality_rhs, strict=True):
            dual_coef[group] = _adjust_sum(dual_coef[group], self.lower[group], self.upper[group], expected_sum)
        return dual_coef


def get_free_mask(dual_coef: Floats, lower: Floats, upper: Floats) -> Mask:
    """Return which coefficients lie strictly between zero and a bound."""
    return (dual_coef != 0) & (lower < dual_coef) & (dual_coef < upper)


def _adjust_sum(coef: Floats, lower: Floats, upper: Floats, expected_sum: float) -> Floats:
    direction = 1.0 if coef.sum() < expected_sum else -1.0
    bound = upper if direction > 0 else lower
    is_free = get_free_mask(coef, lower, upper)
    # Free coefficients move first, then those that can return to zero, then nonzero ones, then all.
    for is_movable in is_free, direction * coef < 0, coef != 0, np.True_:
        deficit = direction * (expected_sum - coef.sum())
        if deficit <= 1e-11 * np.abs(coef).sum():
            break
        endpoint = np.where(is_movable, np.where(direction * coef < 0, 0.0, bound), coef)
        capacity = np.abs(endpoint - coef).sum()
        if capacity <= deficit:
            coef = endpoint
        else:
            coef = np.clip(coef + (endpoint - coef) * (deficit / capacity), lower, upper)
    return coef


def create_classification_problem(signs: Floats, bounds: Floats) -> DualProblem:
    """β = sign·α, with 0 ≤ α ≤ bound."""
    signed_bounds = signs * bounds
    return DualProblem(signs, np.minimum(signed_bounds, 0.0), np.maximum(signed_bounds, 0.0), 0.0)


def create_regression_problem(targets: Floats, bounds: Floats, epsilon: float) -> DualProblem:
    """β = α − α*: one signed coefficient for each sample."""
    return DualProblem(targets, -bounds, bounds, epsilon)


def create_nu_problem(y: Floats, signed_bounds: Floats, group_sum: float) -> DualProblem:
    """β lies between 0 and `signed_bounds`. The sign groups sum to `group_sum` and to its negative."""
    lower = np.minimum(signed_bounds, 0.0)
    upper = np.maximum(signed_bounds, 0.0)
    return DualProblem(y, lower, upper, 0.0, (group_sum, -group_sum))
