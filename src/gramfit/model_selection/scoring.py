"""Scores of out-of-fold decision values, and whether two scores differ significantly."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from gramfit.estimators.calibration import couple_probabilities, fit_platt_parameters
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.model_selection.fold_data import FoldSubset, SearchDataset
from gramfit.preprocessing.scaling import TargetTransform
from gramfit.solvers.svm.out_of_fold import OutOfFoldValues
from gramfit.utils.typing import Array, Floats, Indices

# The test samples are divided into batches, whose scores give the standard error of a difference.
_LOSS_BATCH_COUNT = 20
_SCORER_BATCH_COUNT = 5
# A score on fewer test samples is unreliable or undefined, so the folds are then pooled and scored once.
_MIN_TEST_SAMPLES = 5
# A difference is negligible below this fraction of the remaining error, which counts as at least _MIN_ERROR.
_NEGLIGIBLE_FRACTION = 0.01
_MIN_ERROR = 0.01
_MAX_TIE_FRACTION = 0.15  # a larger fraction of the remaining error is never a tie


def _predict_class_codes(values: Floats) -> Indices:
    """Return the class that `SVC.predict` would, from values of shape (..., output_count, sample_count).

    Class scores are votes plus a tie-breaker below 1/3. Rounding leaves the votes, and the first maximum wins.
    """
    if values.shape[-2] == 1:
        return (values[..., 0, :] >= 0).astype(np.intp)
    return np.rint(values).argmax(axis=-2)


def _compute_probabilities(pair_values: Floats, class_codes: Floats, weights: Floats, class_count: int) -> Floats:
    """Return probabilities of shape (class_count, sample_count) from each class pair's out-of-fold values.

    As in a fitted `SVC`, the Platt parameters are fitted to those same values.
    """
    layout = OneVsOneLayout(class_count)
    log_odds = pair_values.astype(np.float64)
    weights = weights / min(1.0, float(weights.mean()))
    for pair_index, pair in enumerate(layout.pairs):
        if (is_in_pair := np.isin(class_codes, pair)).any():
            signs = np.where(class_codes[is_in_pair] == layout.get_positive_class(pair_index), 1.0, -1.0)
            out_of_fold = OutOfFoldValues(log_odds[pair_index, is_in_pair], signs, weights[is_in_pair])
            slope, offset = fit_platt_parameters(out_of_fold)
            log_odds[pair_index] = slope * log_odds[pair_index] + offset
    if class_count == 2:
        return expit(np.concatenate([-log_odds, log_odds]))
    return couple_probabilities(log_odds, class_count).T


class StoredPredictor(BaseEstimator):
    X: Any
    values: Floats  # (output_count, len(X))
    classes_: Any

    def _get_values(self, X: Any) -> Floats:
        if X.shape != self.X.shape or (X is not self.X and (self.X != X).sum()):
            raise ValueError("A scorer may request predictions only for the X that it is given, in the same row order.")
        return self.values


class StoredRegressor(RegressorMixin, StoredPredictor):
    def predict(self, X: Any) -> Floats:
        return self._get_values(X)[0]


class StoredClassifier(ClassifierMixin, StoredPredictor):
    def decision_function(self, X: Any) -> Floats:
        values = self._get_values(X)
        return values[0] if len(values) == 1 else values.T

    def predict(self, X: Any) -> Array:
        return self.classes_[_predict_class_codes(self._get_values(X))]

    def predict_proba(self, X: Any) -> Floats:
        raise ValueError("This scoring needs probabilities. Set probability=True, or choose another scoring.")

    def predict_log_proba(self, X: Any) -> Floats:
        return np.log(np.maximum(self.predict_proba(X), 1e-300))


class StoredProbabilityClassifier(StoredClassifier):
    """Its values are class probabilities."""

    def decision_function(self, X: Any) -> Floats:
        log_probabilities = self.predict_log_proba(X).T
        return log_probabilities[1] - log_probabilities[0] if len(log_probabilities) == 2 else log_probabilities.T

    def predict(self, X: Any) -> Array:
        return self.classes_[self._get_values(X).argmax(axis=0)]

    def predict_proba(self, X: Any) -> Floats:
        return self._get_values(X).T


class Score(NamedTuple):
    value: float
    fold_scores: Floats  # NaN if the folds were pooled
    batch_scores: Floats  # up to a constant
    min_difference: float = 0.0  # a smaller one is negligible, even if it is significant
    mean_absolute_error: float = 0.0  # in regression

    def compute_standard_error(self, other: "Score") -> float:
        """Return the standard error of the difference from another score on the same samples."""
        differences = self.batch_scores - other.batch_scores
        differences = differences[np.isfinite(differences)]
        count = len(differences)
        if count <= 1:
            return 0.0
        deviations = differences - differences.sum() / count
        return math.sqrt(deviations @ deviations / (count * (count - 1)))

    def is_significantly_worse(self, other: "Score", threshold: float) -> bool:
        """Return whether this score is NaN, or is lower than `other` by more than `threshold` standard errors."""
        margin = threshold * max(self.compute_standard_error(other), other.min_difference)
        return not self.value >= other.value - margin - 1e-12 * abs(other.value)

    def is_within_tolerance(self, other: "Score", threshold: float) -> bool:
        """Return whether this score ties with `other`: not significantly worse, and not much worse in any case."""
        max_difference = other.min_difference * _MAX_TIE_FRACTION / _NEGLIGIBLE_FRACTION
        is_much_worse = max_difference != 0 and other.value - self.value > max_difference
        return not (is_much_worse or self.is_significantly_worse(other, threshold))


@dataclass(frozen=True, eq=False)
class ScoringConfig:
    """How candidates are scored. Without a `scorer`, by accuracy or R², which are computed for a whole path at once."""

    name: str
    y_true: Array  # each unique sample's label or target, as the user passed it
    classes: Array | None  # None in regression
    target_transform: TargetTransform | None
    has_sample_weight: bool  # if not, a weight is a count of duplicates
    scorer: Callable[..., float] | None = None
    class_weights: Floats | None = None  # for accuracy and for calibration
    is_calibrated: bool = False  # whether the scorer gets an estimator with probabilities


class RoundScorer:
    """Scores values of shape (C_count, output_count, test_count), whose last axis holds each fold's tests in turn."""

    def __init__(self, config: ScoringConfig, dataset: SearchDataset, test_subsets: Sequence[FoldSubset]) -> None:
        self._config = config
        self._dataset = dataset
        self._indices = np.concatenate([subset.indices for subset in test_subsets])
        self._weights = np.concatenate([subset.weights for subset in test_subsets])
        self._targets = dataset.targets[self._indices]
        self._class_weighted_weights = self._weights
        if config.class_weights is not None:
            self._class_weighted_weights = self._weights * config.class_weights[self._targets.astype(np.intp)]
        self.is_pooled = self._needs_pooling(test_subsets)
        self._nan_fold_scores = np.full(len(test_subsets), np.nan)
        fold_sizes = [] if self.is_pooled else [len(subset.indices) for subset in test_subsets[:-1]]
        fold_starts = np.cumsum([0, *fold_sizes])
        if config.scorer is None:
            self._score_path = self._create_loss_scorer(fold_starts)
        else:
            self._score_path = self._create_user_scorer(config.scorer, fold_starts)

    def score_path(self, values: Floats) -> list[Score]:
        """Return a score for each value of C."""
        scores = self._score_path(values)
        if self._config.classes is not None:
            return scores
        errors = (np.abs(values[:, 0] - self._targets) @ (self._weights / self._weights.sum())).tolist()
        return [score._replace(mean_absolute_error=error) for score, error in zip(scores, errors, strict=True)]

    def score_baseline(self) -> Score:
        """Return the score of a model that ignores X, and predicts the mean or the class of the largest weight."""
        with warnings.catch_warnings(action="ignore"):  # for example, precision is undefined for a constant
            return self.score_path(self._compute_baseline_values()[None])[0]

    def _compute_baseline_values(self) -> Floats:
        dataset = self._dataset
        config = self._config
        test_count = len(self._indices)
        if config.classes is None:
            return np.full((1, test_count), np.average(dataset.targets, weights=dataset.weights))
        if config.is_calibrated:
            return np.zeros((math.comb(dataset.class_count, 2), test_count))
        totals = np.bincount(dataset.targets.astype(np.intp), dataset.weights)
        majority_code = (totals if config.class_weights is None else totals * config.class_weights).argmax()
        class_scores = np.where(np.arange(dataset.class_count) == majority_code, 1.0, -1.0)
        outputs = class_scores[1:] if dataset.class_count == 2 else class_scores
        return outputs[:, None].repeat(test_count, axis=1)

    def _needs_pooling(self, test_subsets: Sequence[FoldSubset]) -> bool:
        """Return whether a fold has too few test samples, or too few distinct targets, to be scored separately."""
        if min(len(subset.indices) for subset in test_subsets) < _MIN_TEST_SAMPLES:
            return True
        fold_targets = (self._dataset.targets[subset.indices] for subset in test_subsets)
        if self._config.classes is None:
            return any(targets.min() == targets.max() for targets in fold_targets)
        if self._config.scorer is None:
            return False
        tested_class_count = len(np.unique(self._targets))
        return any(len(np.unique(targets)) < tested_class_count for targets in fold_targets)

    def _create_loss_scorer(self, fold_starts: Indices) -> Callable[[Floats], list[Score]]:
        """Accuracy and R² both have the form 1 − Σ weight·loss / normalizer."""
        is_regression = self._config.classes is None
        targets = self._targets
        weights = self._class_weighted_weights
        normalizers = np.add.reduceat(weights, fold_starts)
        if is_regression:
            fold_means = np.add.reduceat(weights * targets, fold_starts) / normalizers
            deviations = targets - fold_means.repeat(np.diff([*fold_starts, len(targets)]))
            normalizers = np.add.reduceat(weights * deviations**2, fold_starts)
            normalizers[normalizers == 0] = 1.0  # the test targets are constant, so the errors alone give the ranking
        batch_indicators = np.eye(_LOSS_BATCH_COUNT)[self._indices % _LOSS_BATCH_COUNT]
        batch_matrix = batch_indicators * (-_LOSS_BATCH_COUNT / normalizers.sum())
        pooled_fold_scores = self._nan_fold_scores if self.is_pooled else None

        def score_path(values: Floats) -> list[Score]:
            losses = (values[:, 0] - targets) ** 2 if is_regression else _predict_class_codes(values) != targets
            losses = weights * losses
            path_fold_scores = 1 - np.add.reduceat(losses, fold_starts, axis=1) / normalizers
            means = path_fold_scores.mean(axis=1).tolist()
            return [
                Score(
                    mean,
                    fold_scores if pooled_fold_scores is None else pooled_fold_scores,
                    batch_scores,
                    _NEGLIGIBLE_FRACTION * max(1 - mean, _MIN_ERROR),
                )
                for mean, fold_scores, batch_scores in zip(means, path_fold_scores, losses @ batch_matrix, strict=True)
            ]

        return score_path

    def _create_user_scorer(
        self, scorer: Callable[..., float], fold_starts: Indices
    ) -> Callable[[Floats], list[Score]]:
        fold_positions = np.split(np.arange(len(self._indices)), fold_starts[1:])
        fold_scorers = [self._bind_scorer(scorer, positions) for positions in fold_positions]
        # Three or more folds serve as the batches, which saves calls of the scorer.
        uses_folds_as_batches = len(fold_positions) > 2
        batch_scorers = []
        if not uses_folds_as_batches:
            for batch_index in range(_SCORER_BATCH_COUNT):
                positions = np.flatnonzero(self._indices % _SCORER_BATCH_COUNT == batch_index)
                if len(positions) >= _MIN_TEST_SAMPLES:
                    batch_scorers.append(self._bind_scorer(scorer, positions))
        codes = self._targets
        weights = self._class_weighted_weights
        class_count = self._dataset.class_count
        is_calibrated = self._config.is_calibrated
        pooled_fold_scores = self._nan_fold_scores if self.is_pooled else None

        def score_candidate(values: Floats) -> Score:
            if is_calibrated:
                values = _compute_probabilities(values, codes, weights, class_count)
            fold_scores = np.array([score_fold(values) for score_fold in fold_scorers])
            batch_scores = fold_scores
            if not uses_folds_as_batches:
                batch_scores = np.array([_score_or_nan(score_batch, values) for score_batch in batch_scorers])
            mean = float(fold_scores.mean())
            return Score(mean, fold_scores if pooled_fold_scores is None else pooled_fold_scores, batch_scores)

        return lambda path_values: [score_candidate(values) for values in path_values]

    def _bind_scorer(self, scorer: Callable[..., float], positions: Indices) -> Callable[[Floats], float]:
        """Return a function that applies the user's scorer to the test samples at `positions`."""
        config = self._config
        keywords = {}
        if config.has_sample_weight:
            keywords["sample_weight"] = self._weights[positions]
        else:
            positions = positions.repeat(self._weights[positions].round().clip(1).astype(np.intp))
        sample_indices = self._indices[positions]
        X = self._dataset.X[self._dataset.row_indices[sample_indices]]
        y_true = config.y_true[sample_indices]
        predictor: StoredPredictor
        if config.classes is None:
            predictor = StoredRegressor()
        else:
            predictor = StoredProbabilityClassifier() if config.is_calibrated else StoredClassifier()
        predictor.classes_ = config.classes
        predictor.X = X

        def apply_scorer(values: Floats) -> float:
            values = values[:, positions]
            predictor.values = values if config.target_transform is None else config.target_transform.invert(values)
            return float(scorer(predictor, X, y_true, **keywords))

        return apply_scorer


def _score_or_nan(score_batch: Callable[[Floats], float], values: Floats) -> float:
    """A small batch may lack a class, which is not an error in the user's input."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            return score_batch(values)
        except ValueError:
            return math.nan
