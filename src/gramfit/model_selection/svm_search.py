"""From an encoded matrix to a tuned SVM: the search, and the final fit of the selected candidate."""

import math
import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import get_scorer
from sklearn.model_selection import ParameterGrid

from gramfit.backends.base import Backend
from gramfit.backends.registry import get_backend
from gramfit.estimators.multiclass import select_classes
from gramfit.estimators.svm.classification import SVC
from gramfit.estimators.svm.regression import SVR
from gramfit.kernels.resolution import KernelParameters, resolve_kernel
from gramfit.model_selection.fold_data import FoldBuilder, SearchDataset
from gramfit.model_selection.results import SearchSummary, summarize_search, summarize_skipped_search
from gramfit.model_selection.scoring import ScoringConfig
from gramfit.model_selection.search import SearchContext, run_exhaustive_search, run_successive_halving
from gramfit.model_selection.search_space import CANDIDATE_RULES, LogGrid, SearchSpace, create_search_space
from gramfit.model_selection.task_runner import Checkpoint
from gramfit.model_selection.time_budget import FinalEstimator, fit_within_budget
from gramfit.preprocessing.scaling import TargetTransform
from gramfit.qp.options import SolverOptions
from gramfit.utils.hashing import deduplicate_samples
from gramfit.utils.progress import ProgressBar
from gramfit.utils.resources import get_memory_budget, resolve_n_jobs
from gramfit.utils.threads import use_threads
from gramfit.utils.typing import Array, Floats, Matrix
from gramfit.utils.validation import (
    DEVICE,
    N_JOBS,
    POSITIVE_OR_NONE,
    VERBOSE,
    Rule,
    check_parameter_values,
    is_integer,
    validate_encoder_input,
    validate_labels,
    validate_targets,
)

# The search's fraction of `max_time`. The final fit has the rest.
_SEARCH_TIME_FRACTION = 0.5
# Up to this many samples, a tighter tolerance in the final regression fit takes almost no time.
_MAX_TIGHT_TOL_SAMPLES = 500
_TIGHT_TOL = 1e-4
_MIN_SEARCH_SAMPLES = 6  # with fewer, a fold's score is uninformative
_ROUNDING_OFFSET = 1.5 * 2.0**22  # adding it rounds to 30 binary places


def _is_valid_cv(value: Any) -> bool:
    if is_integer(value):
        return value >= 2
    return value is None or (not isinstance(value, str) and (hasattr(value, "split") or hasattr(value, "__iter__")))


# For the parameters that have the same name in `SearchConfig` and in the estimators.
SEARCH_RULES = {
    "scoring": Rule(
        lambda value: value is None or isinstance(value, str) or callable(value),
        "None, the name of one scikit-learn scorer, or a function (estimator, X, y)",
    ),
    "cv": Rule(
        _is_valid_cv, "None, an integer >= 2, a scikit-learn splitter, or a list of (training indices, test indices)"
    ),
    "checkpoint": Rule(
        lambda value: value is None or (isinstance(value, str | os.PathLike) and value != ""),
        "None or the path of a directory",
    ),
    "cache_size": POSITIVE_OR_NONE,
    "max_time": POSITIVE_OR_NONE,
    "n_jobs": N_JOBS,
    "verbose": VERBOSE,
    "device": DEVICE,
}


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The other fields are the parameters of `AutoSVC` with the same names."""

    fixed_parameters: Mapping[str, Any] = field(default_factory=dict)  # those of `CANDIDATE_RULES` that do not vary
    calibrated: bool = False  # `probability` in classification, `intervals` in regression
    exhaustive: bool = False
    cv: Any = None
    scoring: Any = None
    param_grid: Any = None
    max_time: float | None = None
    checkpoint: str | os.PathLike[str] | None = None
    cache_size: float | None = None
    n_jobs: int | None = None
    verbose: bool = False
    device: str = "cpu"


class SearchResult(NamedTuple):
    estimator: FinalEstimator  # fitted to all rows
    summary: SearchSummary


class SearchTarget(NamedTuple):
    """The validated y and sample weights."""

    y: Array
    numeric_values: Floats  # class codes in classification
    weights: Floats  # 0 for the rows of a class that has no weight
    has_sample_weight: bool
    classes: Array | None = None  # None in regression
    class_weights: Floats | None = None


def create_search_target(
    y: Any, weights: Floats, config: SearchConfig, *, is_classification: bool, has_sample_weight: bool
) -> SearchTarget:
    if not is_classification:
        targets = validate_targets(y, len(weights))
        return SearchTarget(targets, targets, weights, has_sample_weight)
    labels, label_codes = validate_labels(y, len(weights))
    selected = select_classes(labels, label_codes, weights, config.fixed_parameters.get("class_weight"))
    return SearchTarget(
        y=labels[label_codes],
        numeric_values=selected.class_codes.astype(np.float64),
        weights=np.where(selected.class_codes < 0, 0.0, weights),
        has_sample_weight=has_sample_weight,
        classes=selected.classes,
        class_weights=selected.class_weight,
    )


def tune_svm(
    X: Matrix, y: Array, config: SearchConfig, *, is_classification: bool, groups: Array | None = None
) -> SearchResult:
    """Search and fit on an encoded, finite X, as `AutoSVC` or `AutoSVR` would with `scale=False`."""
    name = "AutoSVC" if is_classification else "AutoSVR"
    check_parameter_values(name, {key: getattr(config, key) for key in SEARCH_RULES}, SEARCH_RULES)
    check_parameter_values(name, config.fixed_parameters, CANDIDATE_RULES)
    search = SVMSearch(config, name)
    X = validate_encoder_input(X)
    if not isinstance(X, np.ndarray):
        X.eliminate_zeros()  # in a copy; stored zeros would only cost time
    with use_threads(resolve_n_jobs(config.n_jobs)):
        weights = np.ones(X.shape[0])
        target = create_search_target(y, weights, config, is_classification=is_classification, has_sample_weight=False)
        return search.fit_best(X, target, groups, standardize=False)[0]


class SVMSearch:
    """One search with a valid `config`. Its `max_time` runs from construction. `name` is for the progress bar."""

    def __init__(self, config: SearchConfig, name: str) -> None:
        self._config = config
        self._name = name
        self._start_time = time.monotonic()
        self._backend: Backend = get_backend(config.device)
        for point in ParameterGrid({} if config.param_grid is None else config.param_grid):
            kernel = point.get("kernel", config.fixed_parameters.get("kernel"))
            if callable(kernel):  # every back end supports the kernels that have a name
                self._backend.check_kernel(resolve_kernel(KernelParameters(kernel), 1.0, 1).kernel)

    def fit_best(
        self, X: Matrix, target: SearchTarget, groups: Array | None, *, standardize: bool
    ) -> tuple[SearchResult, TargetTransform]:
        """Search, then fit the selected candidate to all rows. Call this inside `use_threads`.

        `standardize` says that X is standardized, and that a regression target must be too. The estimator predicts
        the transformed target.
        """
        config = self._config
        is_classification = target.classes is not None
        # The last digits of a standardized value depend on the summation order, and must not change the folds.
        keys = X + _ROUNDING_OFFSET if standardize and isinstance(X, np.ndarray) else X
        targets = target.numeric_values
        unique = deduplicate_samples(keys, targets, target.weights)
        target_transform = TargetTransform()
        if standardize and not is_classification:
            target_transform = TargetTransform.fit(targets[unique.row_indices], unique.weights)
            targets = target_transform.apply(targets)
        class_count = 0 if target.classes is None else len(target.classes)
        dataset = SearchDataset(X, unique.row_indices, targets[unique.row_indices], unique.weights, class_count, [])

        space = self._create_search_space(dataset)
        if not space.is_fully_specified:
            builder = FoldBuilder(keys, targets, target.weights, groups, unique, is_classification)
            dataset = replace(dataset, folds=builder.create_folds(config.cv, match_sklearn=config.exhaustive))
            del builder
        del keys  # frees a copy of X

        scoring = self._create_scoring(dataset, target, target_transform)
        summary = self._run_search(dataset, space, scoring)
        y = target.y if is_classification else targets
        return self._fit_final_estimator(dataset, y, target.weights, summary), target_transform

    def _create_search_space(self, dataset: SearchDataset) -> SearchSpace:
        config = self._config
        grid = LogGrid(
            fixed_parameters=config.fixed_parameters,
            variances=dataset.compute_variances(),
            feature_count=dataset.X.shape[1],
            mean_weight=float(dataset.weights.mean()),
            target_std=dataset.target_std,
        )
        estimator_class = SVC if dataset.class_count else SVR
        return create_search_space(grid, config.param_grid, estimator_class, exhaustive=config.exhaustive)

    def _create_scoring(
        self, dataset: SearchDataset, target: SearchTarget, target_transform: TargetTransform
    ) -> ScoringConfig:
        config = self._config
        is_classification = target.classes is not None
        default = ScoringConfig(
            name="accuracy" if is_classification else "R²",
            y_true=target.y[dataset.row_indices],
            classes=target.classes,
            target_transform=None if is_classification else target_transform,
            has_sample_weight=target.has_sample_weight,
        )
        if config.scoring not in (None, "accuracy" if is_classification else "r2"):
            name = config.scoring if isinstance(config.scoring, str) else "score"
            scoring = replace(default, name=name, scorer=get_scorer(config.scoring))
            if is_classification and config.calibrated:
                return replace(scoring, is_calibrated=True, class_weights=target.class_weights)
            return scoring
        if config.scoring is None and not config.exhaustive and "class_weight" in config.fixed_parameters:
            return replace(default, name="class-weighted accuracy", class_weights=target.class_weights)
        return default

    def _get_skip_cause(self, dataset: SearchDataset, space: SearchSpace) -> str | None:
        if space.is_fully_specified:
            return "every setting was given"
        if dataset.target_std == 0:
            return "the target is constant, so every model predicts it"
        is_tiny = len(dataset) < _MIN_SEARCH_SAMPLES and dataset.weights.sum() < 4 * _MIN_SEARCH_SAMPLES
        if not dataset.folds or (is_tiny and not self._config.exhaustive):
            return "there are too few different rows to hold any out"
        return None

    def _run_search(self, dataset: SearchDataset, space: SearchSpace, scoring: ScoringConfig) -> SearchSummary:
        config = self._config
        if cause := self._get_skip_cause(dataset, space):
            return summarize_skipped_search(space, cause)
        checkpoint = None
        if config.checkpoint:
            checkpoint = Checkpoint(config.checkpoint, (candidate.kernel for candidate in space.candidates))
        deadline = math.inf if config.max_time is None else self._start_time + _SEARCH_TIME_FRACTION * config.max_time
        options = SolverOptions(get_memory_budget(config.cache_size), deadline=deadline)
        run_strategy = run_exhaustive_search if config.exhaustive else run_successive_halving
        with ProgressBar(f"Tuning {self._name}", 1, verbose=bool(config.verbose), persistent=True) as progress:
            history = run_strategy(SearchContext(dataset, scoring, options, self._backend, progress, checkpoint), space)
            progress.advance(1)

        if history.selected is None:
            if history.is_timed_out:
                cause = f"max_time={config.max_time:g} s ended before any candidate was scored"
                return summarize_skipped_search(space, cause)
            raise ValueError(
                f"scoring={config.scoring!r} returned NaN for every candidate. Choose one that is defined for this y."
            )
        unscored_count = sum(candidate not in history.rounds[0].scores for candidate in space.candidates)
        if config.exhaustive and unscored_count:
            warnings.warn(
                f"max_time={config.max_time:g} s left {unscored_count} of {len(space.candidates)} candidates unscored. "
                "Increase max_time, or set it to None.",
                ConvergenceWarning,
                stacklevel=4,
            )
        summary = summarize_search(space, history.rounds, history.selected, scoring.name)
        if history.is_timed_out:
            return replace(summary, reason=f"{summary.reason} The search was cut short by max_time.")
        return summary

    def _fit_final_estimator(
        self, dataset: SearchDataset, y: Array, weights: Floats, summary: SearchSummary
    ) -> SearchResult:
        config = self._config
        parameters = {name: getattr(config, name) for name in ("cache_size", "n_jobs", "verbose", "device")}
        parameters |= config.fixed_parameters
        parameters |= summary.best_params
        estimator: SVC | SVR
        if dataset.class_count:
            estimator = SVC(**parameters, probability=config.calibrated)
        else:
            if len(dataset) <= _MAX_TIGHT_TOL_SAMPLES:
                parameters["tol"] = _TIGHT_TOL
            estimator = SVR(**parameters, intervals=config.calibrated)
        if config.max_time is None:
            return SearchResult(estimator.fit(dataset.X, y, weights), summary)
        remaining_seconds = self._start_time + config.max_time - time.monotonic()
        available_seconds = max(remaining_seconds, (1 - _SEARCH_TIME_FRACTION) * config.max_time)
        fit = fit_within_budget(estimator, dataset, y, weights, available_seconds)
        if fit.explanation:
            summary = replace(summary, reason=f"{summary.reason} {fit.explanation}")
        return SearchResult(fit.estimator, summary)
