"""The work that solvers give to a back end, with the rules that end it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gramfit.qp.kkt import KKTResult
from gramfit.qp.options import SolverOptions, SolverProgress
from gramfit.qp.problem import DualProblem
from gramfit.utils.typing import Floats

# Relative rounding error of a float64 gradient.
_GRADIENT_ROUNDING = 4e-15


@dataclass(frozen=True, slots=True)
class DecompositionTask:
    """One run of the decomposition method, from a feasible `dual_coef` whose `outputs` are Kβ."""

    problem: DualProblem
    dual_coef: Floats
    outputs: Floats
    tol: float
    options: SolverOptions
    progress: SolverProgress
    # Called periodically with the number of free coefficients. True ends the run, so that another method can follow.
    should_stop: Callable[[int], bool] | None = None

    def is_finished(self, min_up_slope: float, max_down_slope: float) -> bool:
        """Return whether the active samples are within `tol` or rounding, or NaN, or a limit is reached."""
        threshold = max(self.tol, _GRADIENT_ROUNDING * abs(max_down_slope))
        is_violated = max_down_slope - min_up_slope >= threshold
        return not is_violated or self.progress.get_reached_limit(self.options) is not None


class StoppingCriteria(NamedTuple):
    """When to stop, for one fold and one value of C."""

    tol: float
    steps_per_sample: int
    acceptable_violation: float  # accepted in place of `tol` once the steps are used up

    def get_max_steps(self, sample_count: int) -> int:
        """Small problems are allowed as many steps as one of 200 samples, because their steps are cheap."""
        return self.steps_per_sample * max(sample_count, 200)

    def is_acceptable(self, violation: float, *, steps_exhausted: bool) -> bool:
        return violation <= (self.acceptable_violation if steps_exhausted else self.tol)


class PathProblem(NamedTuple):
    """`unit_problem` with its bounds multiplied by each row of `fold_weights` and each of `C_values`.

    A fold gives weight 0 to its test samples, so all folds share the kernel values.
    """

    unit_problem: DualProblem
    fold_weights: Floats  # (fold_count, sample_count)
    C_values: Floats  # increasing
    criteria: StoppingCriteria


class PathSolution(NamedTuple):
    """Solutions that only rank candidates, so they have no float64 check."""

    dual_coef: Floats  # (fold_count, C_count, sample_count)
    intercepts: Floats  # (fold_count, C_count); NaN where SMO did not meet the criteria or the deadline


class DenseSolution(NamedTuple):
    """A small problem's solution from its whole kernel matrix, checked in float64 to be within `tol`."""

    dual_coef: Floats
    outputs: Floats  # Kβ
    kkt: KKTResult
    step_count: int
