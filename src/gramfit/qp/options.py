"""The configuration of a solve, and its counters."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

type LimitName = Literal["max_iter", "max_time"]


@dataclass(frozen=True, slots=True)
class SolverOptions:
    """Limits of one solve. The tolerance is an argument of each call, as formulations rescale it."""

    memory_budget: int  # bytes for kernel values
    shrinking: bool = True
    max_steps: float = math.inf
    deadline: float = math.inf  # on the monotonic clock

    def is_past_deadline(self) -> bool:
        return time.monotonic() >= self.deadline


@dataclass(slots=True)
class SolverProgress:
    """The work done so far on one problem, or on a sequence of related problems."""

    step_count: int = 0
    # Estimated time, in multiply-adds of the host. Methods switch on this and not on the clock, so runs repeat.
    flop_count: float = 0.0
    on_violation: Callable[[float], object] | None = None

    def report_violation(self, violation: float) -> None:
        if self.on_violation is not None:
            self.on_violation(violation)

    def get_reached_limit(self, options: SolverOptions) -> LimitName | None:
        """Return the name of the estimator parameter whose limit has been reached, if any."""
        if self.step_count >= options.max_steps:
            return "max_iter"
        return "max_time" if options.is_past_deadline() else None
