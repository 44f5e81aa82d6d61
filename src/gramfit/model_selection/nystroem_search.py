"""A local search for Nyström models. Their best gamma depends on the landmarks, so they are tuned as Nyström models."""

import math
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from gramfit.estimators.nystroem.estimators import NystroemRidge, NystroemSVC, NystroemSVR
from gramfit.model_selection.search_space import infer_kernel
from gramfit.model_selection.task_runner import Checkpoint, TaskResult, TaskRunner
from gramfit.qp.options import SolverOptions
from gramfit.splitting import (
    DEFAULT_FOLD_COUNT,
    Split,
    create_group_folds,
    create_search_time_splits,
    find_duplicate_groups,
    predict_out_of_fold,
)
from gramfit.utils.formatting import format_count
from gramfit.utils.progress import ProgressBar
from gramfit.utils.resources import get_memory_budget, resolve_n_jobs
from gramfit.utils.threads import get_thread_count, use_threads
from gramfit.utils.typing import Array, Floats, Indices, Matrix

type NystroemEstimator = NystroemSVC | NystroemSVR | NystroemRidge

DEFAULT_LANDMARK_COUNT = 1000
_MAX_SEARCH_ROWS = 20_000
_MAX_SEARCH_VALUES = 2**23
_MIN_ROWS_PER_LANDMARK = 10
_TARGET_TEST_COUNT = 500
_SEARCH_TOL = 0.01
# The objective depends on C × row_count. Beyond this and beyond the validated value, more only stalls the solver.
_MAX_TOTAL_PENALTY = 1e7
_MIN_RELATIVE_GAIN = 0.003  # of the loss, for a step to be accepted
_MARGIN_SHARPNESS = 5


class _GridPoint(NamedTuple):
    gamma_exponent: int  # gamma is 3^gamma_exponent times the value of "scale"
    penalty_exponent: int  # C is 10^penalty_exponent, and alpha is 10^(−1 − penalty_exponent)


_GAMMA_EXPONENTS = range(-5, 6)
_PENALTY_EXPONENTS = range(-2, 5)
_MAX_C_EXPONENT = 3
_DEFAULT_POINT = _GridPoint(0, 0)
_CENTER_POINT = _GridPoint(0, 1)
_INITIAL_POINTS = [_GridPoint(-2, 1), _CENTER_POINT, _GridPoint(2, 1)]
_STEPS = [(-1, 0), (1, 0), (0, -1), (0, 1), (-1, 1)]


@dataclass(frozen=True, kw_only=True)
class NystroemSearchConfig:
    fixed_parameters: Mapping[str, Any] = field(default_factory=dict)  # estimator parameters that are not searched
    n_components: int = DEFAULT_LANDMARK_COUNT
    time_ordered: bool = False
    calibrated: bool = True  # whether the estimator gives probabilities or intervals
    max_time: float | None = None  # for the search, and again for each fit
    n_jobs: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    device: str = "cpu"


class NystroemSearchResult(NamedTuple):
    estimator: NystroemEstimator  # not fitted
    reason: str


def has_epsilon_loss(fixed_parameters: Mapping[str, Any]) -> bool:
    """Return whether the parameters select `NystroemSVR`, and not `NystroemRidge`, for regression."""
    return bool(fixed_parameters.keys() & {"C", "epsilon"})


def sample_search_rows(row_count: int, feature_count: int, n_components: int) -> Indices:
    """Return the sorted indices of the rows to pass to `tune_nystroem`."""
    size = min(_MAX_SEARCH_ROWS, _MAX_SEARCH_VALUES // min(feature_count, 1000))
    size = max(size, _MIN_ROWS_PER_LANDMARK * n_components)
    return np.sort(np.random.default_rng(0).permutation(row_count)[:size])


def _create_estimator(
    config: NystroemSearchConfig, is_classification: bool, scale_gamma: float, point: _GridPoint
) -> NystroemEstimator:
    kernel = infer_kernel(config.fixed_parameters) or "rbf"
    parameters: dict[str, Any] = {"kernel": kernel, "coef0": 1.0 if kernel == "poly" else 0.0}
    if kernel != "linear":
        parameters["gamma"] = float(f"{scale_gamma * 3.0**point.gamma_exponent:.4g}")
    C = 10.0 ** min(point.penalty_exponent, _MAX_C_EXPONENT)
    estimator_class: type[NystroemEstimator]
    if is_classification:
        estimator_class = NystroemSVC
        parameters |= {"C": C, "probability": config.calibrated}
    elif has_epsilon_loss(config.fixed_parameters):
        estimator_class = NystroemSVR
        parameters |= {"C": C, "intervals": config.calibrated}
    else:
        estimator_class = NystroemRidge
        parameters["alpha"] = 10.0 ** (-1 - point.penalty_exponent)
    parameters |= config.fixed_parameters
    return estimator_class(
        **parameters,
        n_components=config.n_components,
        n_jobs=config.n_jobs,
        max_time=config.max_time,
        device=config.device,
    )


def _create_validation_splits(
    X: Matrix, y: Array, groups: Indices | None, *, is_classification: bool, time_ordered: bool
) -> list[Split]:
    """Return as many folds as test about `_TARGET_TEST_COUNT` rows. In time order, those are the latest."""
    if time_ordered and (time_splits := create_search_time_splits(len(y))):
        splits = time_splits[::-1]
    else:
        splits = create_group_folds(
            find_duplicate_groups(X) if groups is None else groups, y if is_classification else None
        )
    splits = [(train, test) for train, test in splits if len(train) and np.ptp(y[train])]
    return splits[: math.ceil(_TARGET_TEST_COUNT * DEFAULT_FOLD_COUNT / len(y))]


@dataclass(frozen=True, eq=False)
class _LossEvaluator:
    """A task is an estimator, and its result is the out-of-fold loss."""

    X: Matrix
    y: Array
    splits: Sequence[Split]

    def get_data_key(self) -> object:
        return self.X, self.y, self.splits

    def get_task_key(self, task: NystroemEstimator) -> str:
        parameters = task.get_params()
        for name in "n_jobs", "max_time", "device":
            del parameters[name]
        return f"{type(task).__name__}{parameters!r}"

    def evaluate_task(self, task: NystroemEstimator, options: SolverOptions) -> TaskResult:
        losses = predict_out_of_fold(partial(self._compute_fold_losses, task), self.splits).values
        return [np.array([losses.mean()])]

    def _compute_fold_losses(self, estimator: NystroemEstimator, train: Indices, test: Indices) -> Floats:
        """Return squared errors, or a sigmoid of the margins: unlike the error rate, that has no plateaus."""
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = clone(estimator).set_params(n_jobs=get_thread_count()).fit(self.X[train], self.y[train])
        if not isinstance(model, NystroemSVC):
            return (model.predict(self.X[test]) - self.y[test]) ** 2
        values = model.decision_function(self.X[test])
        if values.ndim == 1:
            values = np.column_stack([-values, values])
        is_true_class = self.y[test, None] == model.classes_
        margins = np.where(is_true_class, values, -1e9).max(axis=1) - np.where(is_true_class, -1e9, values).max(axis=1)
        return expit(-_MARGIN_SHARPNESS * margins)


class _LocalSearch:
    def __init__(
        self,
        evaluator: _LossEvaluator,
        create_estimator: Callable[[_GridPoint], NystroemEstimator],
        config: NystroemSearchConfig,
    ) -> None:
        self._evaluator = evaluator
        self._create_estimator = create_estimator
        self._options = SolverOptions(
            get_memory_budget(None), deadline=time.monotonic() + (config.max_time or math.inf)
        )
        checkpoint = Checkpoint(config.checkpoint) if config.checkpoint else None
        # A Nyström fit uses all threads and the whole memory budget, so local fits run in sequence.
        self._runner = TaskRunner(evaluator, self._options, checkpoint, backend=None)
        self.losses: dict[str, float] = {}  # by task key, as several points can give the same estimator

    def _create_task(self, point: _GridPoint) -> NystroemEstimator:
        estimator = self._create_estimator(point)
        calibration_names = estimator.get_params().keys() & {"probability", "intervals"}
        return estimator.set_params(tol=_SEARCH_TOL, **dict.fromkeys(calibration_names, False))

    def _compute_losses(self, points: Sequence[_GridPoint]) -> list[float]:
        """The loss is infinite for a point that the deadline left unscored."""
        tasks = [self._create_task(point) for point in points]
        keys = [self._evaluator.get_task_key(task) for task in tasks]
        new_tasks = {key: task for key, task in zip(keys, tasks, strict=True) if key not in self.losses}
        results = self._runner.run_tasks(list(new_tasks.values()), require_result=not self.losses)
        for key, result in zip(new_tasks, results, strict=True):
            if result is not None:
                self.losses[key] = float(result[0][0])
        return [self.losses.get(key, math.inf) for key in keys]

    def find_best_point(self) -> _GridPoint:
        """From the best initial point, move to the best neighbor for as long as that reduces the loss."""
        points = _INITIAL_POINTS
        best_point = _CENTER_POINT
        best_loss = math.inf
        with ProgressBar("Tuning", 1, verbose=False) as progress:
            while min(losses := self._compute_losses(points)) < (1 - _MIN_RELATIVE_GAIN) * best_loss:
                best_point = points[int(np.argmin(losses))]
                best_loss = min(losses)
                points = _get_neighbors(best_point)
                progress.advance(0.2)
                if self._options.is_past_deadline():
                    break
        return best_point


def _get_neighbors(center: _GridPoint) -> list[_GridPoint]:
    points = (
        _GridPoint(center.gamma_exponent + gamma_step, center.penalty_exponent + penalty_step)
        for gamma_step, penalty_step in _STEPS
    )
    return [
        point
        for point in points
        if point.gamma_exponent in _GAMMA_EXPONENTS and point.penalty_exponent in _PENALTY_EXPONENTS
    ]


def tune_nystroem(
    X: Matrix,
    y: Array,
    config: NystroemSearchConfig,
    *,
    is_classification: bool,
    groups: Indices | None,
    total_row_count: int,
) -> NystroemSearchResult:
    """Select an estimator for `total_row_count` rows, by validation on the encoded sample X and y."""
    scale_gamma = 1 / (X.shape[1] * float((X * X).mean() - X.mean() ** 2) or 1)
    create_estimator = partial(_create_estimator, config, is_classification, scale_gamma)
    default = create_estimator(_DEFAULT_POINT)
    reason = f"Took a Nyström model, an approximation on a basis of up to {config.n_components:,} rows."
    if default.get_params() == create_estimator(_GridPoint(1, 1)).get_params():
        return NystroemSearchResult(default, f"{reason} Every setting was given.")
    with use_threads(resolve_n_jobs(config.n_jobs)):
        splits = _create_validation_splits(
            X, y, groups, is_classification=is_classification, time_ordered=config.time_ordered
        )
        if not splits:
            reason += " Its settings are defaults, as the rows cannot tell others apart."
            return NystroemSearchResult(default, reason)
        search = _LocalSearch(_LossEvaluator(X, y, splits), create_estimator, config)
        estimator = create_estimator(search.find_best_point())
    if not isinstance(estimator, NystroemRidge) and "C" not in config.fixed_parameters:
        max_C = max(estimator.C * len(y), _MAX_TOTAL_PENALTY) / total_row_count
        estimator.set_params(C=float(f"{min(estimator.C, max_C):.4g}"))
    candidates = format_count(len(search.losses), "candidate")
    reason += f" Its settings did best of {candidates}, validated within {format_count(len(y), 'row')}."
    return NystroemSearchResult(estimator, reason)
