"""The candidates of a search: the points of a user's `param_grid`, or a logarithmic grid that grows on demand."""

from __future__ import annotations

import inspect
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sklearn.model_selection import ParameterGrid

from gramfit.kernels.resolution import KERNEL_RULES, is_precomputed, resolve_gamma
from gramfit.model_selection.fold_data import FeatureVariances
from gramfit.utils.validation import CLASS_WEIGHT, NON_NEGATIVE, POSITIVE, Rule, check_parameter_values

_NUMERIC_PARAMETERS = ("C", "gamma", "degree", "coef0", "epsilon")
# The parameters that a search can vary.
CANDIDATE_RULES = {
    "kernel": Rule(
        lambda value: KERNEL_RULES["kernel"].accepts(value) and not is_precomputed(value),
        "'linear', 'poly', 'rbf', 'laplacian', 'sigmoid', a function or one of gramfit.kernels",
    ),
    "C": POSITIVE,
    "gamma": KERNEL_RULES["gamma"],
    "degree": KERNEL_RULES["degree"],
    "coef0": KERNEL_RULES["coef0"],
    "epsilon": NON_NEGATIVE,
    "class_weight": CLASS_WEIGHT,
}
# Simplest first. A polynomial ranks after the radial kernel, because it is unbounded away from the training samples.
_DEFAULT_KERNELS = ("linear", "rbf", "poly")
_USED_KERNEL_PARAMETERS = {
    "poly": {"gamma", "degree", "coef0"},
    "rbf": {"gamma"},
    "laplacian": {"gamma"},
    "sigmoid": {"gamma", "coef0"},
}


class _GridRow(NamedTuple):
    """One gamma with an inclusive range of C, as powers of 4 times the grid's origin."""

    gamma_exponent: int
    min_C_exponent: int
    max_C_exponent: int


# A wider kernel needs a larger C for the same training error.
_INITIAL_ROWS = {
    "linear": [_GridRow(0, -1, 2)],
    "poly": [_GridRow(0, -1, 1)],
    "rbf": [_GridRow(-2, 1, 3), _GridRow(-1, 0, 3), _GridRow(0, -1, 2), _GridRow(1, 0, 1), _GridRow(2, 1, 1)],
}
# For fine structure and rare classes, if no initial candidate exceeds the baseline.
_EXTENDED_ROWS = {
    "rbf": [_GridRow(0, 3, 4), _GridRow(1, 2, 3), _GridRow(2, 2, 3), _GridRow(3, 0, 2), _GridRow(4, 0, 1)],
}
_EXHAUSTIVE_ROWS = {
    "linear": [_GridRow(0, -1, 4)],
    "poly": [_GridRow(0, -1, 4)],
    "rbf": [_GridRow(gamma_exponent, -1, 4) for gamma_exponent in range(-3, 3)],
}
# The limits of the grid, as powers of 2 times its origin.
_LOG2_LIMITS = {"C": (-12, 18), "gamma": (-12, 14), "epsilon": (-8, 2)}
_DEGREES = range(2, 6)
_C_FACTOR = 4
_INITIAL_EPSILON = 0.1  # in standard deviations of the target
_TARGET_EPSILON_RATIO = 0.6  # epsilon moves toward this fraction of the mean absolute error

type _Step = dict[str, float]  # a factor for each parameter that changes


class Candidate(NamedTuple):
    """An SVM's parameters. Those that its kernel ignores are None, so that equivalent candidates are fitted once."""

    kernel: Any
    C: float
    gamma: float | None = None
    degree: int | None = None
    coef0: float | None = None
    epsilon: float | None = None
    # A dict is stored as its items, which are hashable.
    class_weight: Literal["balanced"] | tuple[tuple[Any, float], ...] | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        """The estimator parameters that apply, except `class_weight`."""
        values = {name: getattr(self, name) for name in ("kernel", *_NUMERIC_PARAMETERS)}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def effective_penalty(self) -> float:
        """For a wide kernel, C·gamma has the role of a linear SVM's C."""
        return self.C * (self.gamma or 1.0)

    @property
    def complexity(self) -> tuple[float, ...]:
        """A sort key, from simple to complex."""
        kernel_rank = _DEFAULT_KERNELS.index(self.kernel) if self.kernel in _DEFAULT_KERNELS else len(_DEFAULT_KERNELS)
        return kernel_rank, self.degree or 0, self.effective_penalty, self.gamma or 1.0, -(self.epsilon or 0)


def infer_kernel(fixed_parameters: Mapping[str, Any], *, linear: bool = False) -> Any:
    """Return the kernel that the parameters imply, or None. A parameter that only some kernels have selects one."""
    if linear:
        return "linear"
    if "kernel" in fixed_parameters:
        return fixed_parameters["kernel"]
    if fixed_parameters.keys() & {"degree", "coef0"}:
        return "poly"
    return "rbf" if "gamma" in fixed_parameters else None


def _round_to_power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value))


@dataclass(frozen=True)
class LogGrid:
    """Parameters at powers of 2 times an origin that is derived from the data. Fixed ones keep the user's value."""

    fixed_parameters: Mapping[str, Any]
    variances: FeatureVariances
    feature_count: int
    mean_weight: float
    target_std: float | None  # None in classification

    def create_candidate(self, parameters: Mapping[str, Any]) -> Candidate:
        """Convert estimator parameters, and resolve a `gamma` that is a string."""
        kernel = parameters["kernel"]
        kernel_names = _USED_KERNEL_PARAMETERS.get(kernel, ()) if isinstance(kernel, str) else ()
        values = {name: parameters[name] for name in ("C", "epsilon", *kernel_names) if name in parameters}
        if "gamma" in values:
            variance = self.variances.pooled / self.feature_count
            values["gamma"] = resolve_gamma(values["gamma"], kernel, variance, self.feature_count)
        values = {name: int(value) if name == "degree" else float(value) for name, value in values.items()}
        class_weight = parameters.get("class_weight")
        if isinstance(class_weight, dict):
            class_weight = tuple(class_weight.items())
        return Candidate(kernel, **values, class_weight=class_weight)

    def _get_origin(self, kernel: Any) -> dict[str, Any]:
        gamma = 1 / self.variances.centered
        if kernel == "laplacian":
            gamma = (gamma / self.feature_count) ** 0.5  # in the units of the L1 distance
        gamma = _round_to_power_of_two(gamma)
        target_scale = _round_to_power_of_two(self.target_std or 1.0)
        C = target_scale / _round_to_power_of_two(self.mean_weight)
        if kernel == "linear":
            C *= gamma  # x·z is about 1 / gamma, whereas the values of other kernels are about 1
        origin = {"kernel": kernel, "C": C, "gamma": gamma, "degree": 2, "coef0": 1.0 if kernel == "poly" else 0.0}
        if self.target_std is not None:
            origin["epsilon"] = _INITIAL_EPSILON * target_scale
        return origin

    def _get_candidate(self, kernel: Any, gamma_exponent: int, C_exponent: int) -> Candidate:
        parameters = self._get_origin(kernel)
        parameters["gamma"] *= 4.0**gamma_exponent
        parameters["C"] *= 4.0**C_exponent
        return self.create_candidate({**parameters, **self.fixed_parameters})

    def _get_row_candidates(self, rows_by_kernel: Mapping[str, list[_GridRow]]) -> list[Candidate]:
        """Kernels other than the default ones use the rows of the radial kernel."""
        kernels = [self.fixed_parameters["kernel"]] if "kernel" in self.fixed_parameters else _DEFAULT_KERNELS
        candidates = (
            self._get_candidate(kernel, row.gamma_exponent, C_exponent)
            for kernel in kernels
            for row in rows_by_kernel.get(kernel if kernel in _DEFAULT_KERNELS else "rbf", [])
            for C_exponent in range(row.min_C_exponent, row.max_C_exponent + 1)
        )
        return list(dict.fromkeys(candidates))

    def get_default_candidate(self) -> Candidate:
        """Return the candidate to fit if none can be scored."""
        return self._get_candidate(self.fixed_parameters.get("kernel", "rbf"), 0, 1)

    def get_initial_candidates(self) -> list[Candidate]:
        return self._get_row_candidates(_INITIAL_ROWS)

    def get_extended_candidates(self) -> list[Candidate]:
        return self._get_row_candidates(_EXTENDED_ROWS)

    def get_exhaustive_candidates(self) -> list[Candidate]:
        return self._get_row_candidates(_EXHAUSTIVE_ROWS)

    def get_neighbors(
        self, center: Candidate, gamma_factor: int, mean_absolute_error: float, plateau: Container[Candidate]
    ) -> list[Candidate]:
        """Return the neighbors along C, along gamma, along the ridge where those two compensate, and in the rest.

        A direction is skipped if the opposite neighbor is in `plateau`, the candidates that tie with `center`.
        """
        steps: list[_Step] = []
        for name, factor in (
            ("C", _C_FACTOR),
            ("C", 1 / _C_FACTOR),
            ("gamma", gamma_factor),
            ("gamma", 1 / gamma_factor),
        ):
            if any(opposite in plateau for opposite in self._apply_steps(center, [{name: 1 / factor}])):
                continue
            steps.append({name: factor})
            if name == "gamma":
                steps.append({"gamma": factor, "C": 1 / _C_FACTOR if factor > 1 else _C_FACTOR})
        # A tube much narrower than the errors only adds support vectors, and a much wider one loses detail.
        epsilon_ratio = (center.epsilon or 0) / (mean_absolute_error or 1.0)
        is_coarse = gamma_factor > 2
        if epsilon_ratio > _TARGET_EPSILON_RATIO or (is_coarse and epsilon_ratio > _TARGET_EPSILON_RATIO / 3):
            steps.append({"epsilon": 1 / 4 if epsilon_ratio > 2 * _TARGET_EPSILON_RATIO else 1 / 2})
        if epsilon_ratio <= _TARGET_EPSILON_RATIO / 2:
            steps.append({"epsilon": 2})
        neighbors = self._apply_steps(center, steps)
        if center.degree is not None and "degree" not in self.fixed_parameters:
            degrees = center.degree - 1, center.degree + 1
            neighbors += [center._replace(degree=degree) for degree in degrees if degree in _DEGREES]
        return neighbors

    def get_successors(self, center: Candidate) -> list[Candidate]:
        """Return `center` and its less regularized neighbors, which more samples may favor."""
        return [center, *self._apply_steps(center, [{"C": _C_FACTOR}, {"gamma": 2}, {"gamma": 2, "C": _C_FACTOR}])]

    def _apply_steps(self, center: Candidate, steps: list[_Step]) -> list[Candidate]:
        """Skip a step that changes a fixed or unused parameter, or leaves the grid's limits."""
        origin = self._get_origin(center.kernel)

        def is_allowed(name: str, factor: float) -> bool:
            value = getattr(center, name)
            if name in self.fixed_parameters or value is None:
                return False
            low, high = _LOG2_LIMITS[name]
            return low <= math.log2(value * factor / origin[name]) <= high

        return [
            center._replace(**{name: getattr(center, name) * factor for name, factor in step.items()})
            for step in steps
            if all(is_allowed(name, factor) for name, factor in step.items())
        ]


class SearchSpace(NamedTuple):
    """The initial candidates. They come from either `user_points` or `grid`, and the other is None."""

    candidates: list[Candidate]
    user_points: list[dict[str, Any]] | None
    grid: LogGrid | None

    @property
    def default_candidate(self) -> Candidate:
        return self.grid.get_default_candidate() if self.grid else self.candidates[0]

    @property
    def is_fully_specified(self) -> bool:
        """Whether the user has fixed every parameter that the grid would vary."""
        if self.grid is None:
            return False
        return all(name in self.grid.fixed_parameters for name in self.default_candidate.parameters if name != "coef0")


def create_search_space(grid: LogGrid, param_grid: Any, estimator_class: type, *, exhaustive: bool) -> SearchSpace:
    """With a `param_grid`, its points are in `GridSearchCV`'s order, and take the defaults of `estimator_class`."""
    if param_grid is None:
        return SearchSpace(
            grid.get_exhaustive_candidates() if exhaustive else grid.get_initial_candidates(), None, grid
        )
    points = list(ParameterGrid(param_grid))
    if not any(points):
        raise ValueError(
            f"param_grid is empty: {param_grid!r}. Pass values to try, such as {{'C': [1, 10]}}, "
            "or None for the default search."
        )
    signature = inspect.signature(estimator_class).parameters
    defaults = {name: signature[name].default for name in CANDIDATE_RULES if name in signature}
    for point in points:
        if unknown_names := [name for name in point if name not in defaults]:
            raise ValueError(
                f"param_grid contains {unknown_names[0]!r}, which a search cannot vary. "
                f"Expected one of {', '.join(defaults)}."
            )
        check_parameter_values(estimator_class.__name__, point, CANDIDATE_RULES)
    candidates = [grid.create_candidate({**defaults, **grid.fixed_parameters, **point}) for point in points]
    return SearchSpace(candidates, points, None)
