"""Losses of predictions, confidence intervals for their mean, and their accumulation over chunks."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from gramfit.utils.typing import Array, Floats, Indices
from gramfit.utils.validation import check_confidence_level

# Losses above the largest observed one average this multiple of it if their tail is that of Student's t with 3 degrees
# of freedom, the heaviest with a finite mean square. A small sample does not reach the tail, so the multiple grows by
# _SMALL_SAMPLE_CORRECTION / sample_count.
_UNOBSERVED_TAIL_FACTOR = 3.0
_SMALL_SAMPLE_CORRECTION = 30
_MAX_SERIAL_BATCHES = 12

_MAX_RETAINED_ROWS = 500_000
_BATCH_COUNT = 4096
_ACCUMULATOR_CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class Interval:
    """An estimate with a confidence interval.

    Attributes
    ----------
    value : float
        The point estimate.
    low : float
        Lower confidence limit.
    high : float
        Upper confidence limit.
    level : float
        Confidence level, in (0, 1).

    See Also
    --------
    gramfit.assess.errors : Reports the generalisation error as an `Interval`.
    """

    value: float
    low: float
    high: float
    level: float


@dataclass(frozen=True)
class Error:
    """The mean loss on a set of rows.

    Attributes
    ----------
    rows : int
        Number of rows.
    error : float
        Misclassification rate, or half of the mean squared error.
    score : float or None
        Accuracy or R². None in regression if the target is constant.
    rmse : float or None
        Root mean squared error, in the units of the target. None in classification.

    See Also
    --------
    gramfit.assess.errors : Reports an `Error` for the training rows, the test rows and the baseline.
    """

    rows: int
    error: float
    score: float | None
    rmse: float | None


class ErrorSummary(NamedTuple):
    """The errors that an `ErrorAccumulator` reports. The baseline is the best constant prediction for the same rows."""

    test: Error
    generalization: Interval
    baseline: Error
    gain: Interval  # the baseline's loss minus the model's


def get_metric_name(is_classification: bool) -> str:
    """Return the display name of the mean loss."""
    return "error rate" if is_classification else "½·MSE"


def compute_losses(y_true: Array, y_pred: Array, is_classification: bool) -> Floats:
    """Return each row's loss: 1 for a wrong label and otherwise 0, or (y_pred − y_true)² / 2."""
    if np.shape(y_pred) not in (y_true.shape, (*y_true.shape, 1)):
        raise ValueError(
            f"Got predictions of shape {np.shape(y_pred)} for {len(y_true)} rows. Expected one for each row."
        )
    y_pred = np.reshape(y_pred, -1)
    if is_classification:
        return (y_pred != y_true).astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        losses = (y_pred.astype(np.float64) - y_true) ** 2 / 2
    if not np.isfinite(losses).all():
        row_index = np.argmin(np.isfinite(losses))
        raise ValueError(
            f"A prediction of {y_pred[row_index]} for a target of {y_true[row_index]} has no finite squared error. "
            "Check the model, and the units of the target."
        )
    return losses


def compute_baseline_prediction(y_true: Array, weights: Floats, is_classification: bool) -> object:
    """Return the best constant prediction: the majority class, or the mean."""
    if not is_classification:
        return y_true[0] + np.average(y_true - y_true[0], weights=weights)  # exact for a constant target
    classes, codes = np.unique(y_true, return_inverse=True)
    return classes[np.bincount(codes, weights).argmax()]


def _create_error(row_count: int, mean_loss: float, baseline_loss: float | None) -> Error:
    """`baseline_loss` is half of the target's variance, or None in classification."""
    if baseline_loss is None:
        return Error(row_count, mean_loss, 1 - mean_loss, None)
    r2 = 1 - mean_loss / baseline_loss if baseline_loss else None
    return Error(row_count, mean_loss, r2, math.sqrt(2 * mean_loss))


def compute_error(y_true: Array, y_pred: Array, weights: Floats, is_classification: bool, row_count: int) -> Error:
    """Return the weighted mean loss and score. `row_count` is only recorded, as pooled folds may repeat a row."""
    mean_loss = float(np.average(compute_losses(y_true, y_pred, is_classification), weights=weights))
    if is_classification:
        return _create_error(row_count, mean_loss, None)
    means = np.full(len(y_true), compute_baseline_prediction(y_true, weights, False))
    baseline_loss = float(np.average(compute_losses(y_true, means, False), weights=weights))
    return _create_error(row_count, mean_loss, baseline_loss)


class _Moments(NamedTuple):
    mean: float
    variance: float
    third_central: float


def _compute_dirichlet_moments(values: Floats, weights: Floats, unobserved_value: float, dependence: float) -> _Moments:
    """Return the moments of Σ p_i·value_i, for Dirichlet weights p on the values and one unobserved value."""
    values = np.append(values, unobserved_value)
    fractions = np.append(weights, dependence * np.average(weights, weights=weights))
    fractions /= fractions.sum()
    dispersions = fractions * np.append(np.full(len(weights), dependence), 1.0)
    mean = float(np.sum(fractions * values))
    inverse_concentration = np.sum(fractions * dispersions)
    variance_terms = fractions * dispersions * (values - mean) ** 2 / (1 + inverse_concentration)
    third_central = 2 * np.sum(variance_terms * dispersions * (values - mean)) / (1 + 2 * inverse_concentration)
    return _Moments(mean, float(variance_terms.sum()), float(third_central))


def _compute_beta_quantile(moments: _Moments, value_range: tuple[float, float], probability: float) -> float:
    low, high = value_range
    mean = moments.mean
    if not (low < mean < high and moments.variance > 1e-24):
        return mean
    unit_mean = (mean - low) / (high - low)
    concentration = (mean - low) * (high - mean) / moments.variance - 1
    quantile = special.betaincinv(unit_mean * concentration, (1 - unit_mean) * concentration, probability)
    return low + (high - low) * quantile


def _compute_gamma_quantile(moments: _Moments, probability: float) -> float:
    mean, variance, third_central = moments
    if variance <= 1e-60:
        return mean
    skewness = math.copysign(max(abs(third_central) / variance**1.5, 1e-4), third_central)
    shape = 4 / skewness**2
    quantile = special.gammaincinv(shape, probability if skewness > 0 else 1 - probability)
    return mean + math.sqrt(variance) * ((quantile - shape) * skewness / 2)


def compute_mean_interval(
    values: Floats,
    level: float,
    *,
    value_range: tuple[float, float] | None = None,
    weights: Floats | None = None,
    dependence: float = 1.0,
) -> Interval:
    """Return a confidence interval for the mean of independent values, which lie in `value_range` if that is given.

    Each limit is a quantile of the mean under Dirichlet weights (the Bayesian bootstrap), with one additional value at
    that end of the range. For zeros and ones this is the exact Clopper-Pearson interval. Without a range, the
    additional value represents the unobserved tail. `dependence` values count as one independent observation.

    >>> interval = compute_mean_interval(np.array([1.0] + [0.0] * 19), 0.95, value_range=(0, 1))
    >>> round(interval.low, 4), round(interval.high, 4)
    (0.0013, 0.2487)
    """
    check_confidence_level(level)
    weights = np.ones(len(values)) if weights is None else weights / weights.max()
    scale = 1.0 if value_range else float(np.abs(values).max()) or 1.0
    values = values / scale
    tail_factor = _UNOBSERVED_TAIL_FACTOR + _SMALL_SAMPLE_CORRECTION / len(values)
    extremes = value_range or (tail_factor * float(values.min(initial=0)), tail_factor * float(values.max(initial=0)))

    def compute_limit(unobserved_value: float, probability: float) -> float:
        moments = _compute_dirichlet_moments(values, weights, unobserved_value, dependence)
        if value_range:
            limit = _compute_beta_quantile(moments, value_range, probability)
        else:
            limit = _compute_gamma_quantile(moments, probability)
        return float(np.clip(limit, *extremes))

    mean = float(np.average(values, weights=weights))
    low = compute_limit(extremes[0], (1 - level) / 2)
    high = compute_limit(extremes[1], (1 + level) / 2)
    return Interval(scale * mean, scale * min(low, mean), scale * max(high, mean), level)


def estimate_serial_dependence(values: Floats, level: float) -> float:
    """Return how many time-ordered values count as one independent observation, by the method of batch means."""
    batch_count = min(math.isqrt(len(values)), _MAX_SERIAL_BATCHES)
    if batch_count < 2 or np.ptp(values) == 0:
        return 1.0
    values = values / np.abs(values).max()
    batch_means = np.array([batch.mean() for batch in np.array_split(values, batch_count)])
    # The variance of the batch means is itself an estimate, which Student's t accounts for.
    t_correction = special.stdtrit(batch_count - 1, (1 + level) / 2) / special.ndtri((1 + level) / 2)
    return max(1.0, float(t_correction**2 * batch_means.var(ddof=1) / batch_count / (values.var() / len(values))))


def compute_grouped_interval(
    values: Floats,
    weights: Floats,
    groups: Indices,
    level: float,
    *,
    value_range: tuple[float, float] | None = None,
    dependence: float = 1.0,
    time_ordered: bool = False,
) -> Interval:
    """Return `compute_mean_interval` with each group as one observation.

    If `time_ordered`, the estimated serial dependence of the groups replaces a smaller `dependence`.
    """
    _, first_indices, group_codes = np.unique(groups, return_index=True, return_inverse=True)
    group_weights = np.bincount(group_codes, weights).astype(np.float64)
    order = first_indices.argsort()
    group_means = (np.bincount(group_codes, weights * values) / group_weights)[order]
    if time_ordered:
        dependence = max(dependence, estimate_serial_dependence(group_means, level))
    return compute_mean_interval(
        group_means, level, value_range=value_range, weights=group_weights[order], dependence=dependence
    )


class ErrorAccumulator:
    """A model's errors on rows that arrive in chunks, in bounded memory.

    Beyond `_MAX_RETAINED_ROWS`, rows go round-robin into batches, of which only sums are stored. The errors stay exact,
    and the intervals are those of the batch means.

    `class_count` is 0 in regression. In classification the values are class codes, and -1 in `y_true` is a label that
    the model does not have.
    """

    def __init__(self, class_count: int) -> None:
        self.is_classification = class_count > 0
        self.row_count = 0
        self._retained_chunks: list[tuple[Array, Array]] = []
        self._batch_sizes = np.zeros(_BATCH_COUNT)
        self._loss_sums = np.zeros(_BATCH_COUNT)
        self._class_counts = np.zeros((class_count + 1, _BATCH_COUNT))  # the last row counts the code -1
        self._target_shift = 0.0  # the first chunk's mean, which prevents cancellation in the variance
        self._target_sums = np.zeros(_BATCH_COUNT)
        self._squared_target_sums = np.zeros(_BATCH_COUNT)

    def add_chunk(self, y_true: Array, y_pred: Array) -> None:
        if not self.row_count:
            self._target_shift = float(y_true.mean())
        batch_indices = np.arange(self.row_count, self.row_count + len(y_true)) % _BATCH_COUNT
        self.row_count += len(y_true)
        if self.row_count <= _MAX_RETAINED_ROWS:
            self._retained_chunks.append((y_true, y_pred))
        else:
            self._retained_chunks.clear()
        losses = compute_losses(y_true, y_pred, self.is_classification)
        self._batch_sizes += np.bincount(batch_indices, minlength=_BATCH_COUNT)
        self._loss_sums += np.bincount(batch_indices, losses, _BATCH_COUNT)
        if self.is_classification:
            np.add.at(self._class_counts, (y_true, batch_indices), 1)
        else:
            shifted = y_true - self._target_shift
            self._target_sums += np.bincount(batch_indices, shifted, _BATCH_COUNT)
            self._squared_target_sums += np.bincount(batch_indices, shifted**2, _BATCH_COUNT)

    def summarize_errors(self) -> ErrorSummary:
        """Return the errors of all rows so far, with 95% confidence intervals. There must be at least one row."""
        return self._summarize_rows() if self._retained_chunks else self._summarize_batches()

    def _summarize_rows(self) -> ErrorSummary:
        is_classification = self.is_classification
        y_true, y_pred = map(np.concatenate, zip(*self._retained_chunks, strict=True))
        weights = np.ones(self.row_count)
        y_baseline = np.full(self.row_count, compute_baseline_prediction(y_true, weights, is_classification))
        losses = compute_losses(y_true, y_pred, is_classification)
        gains = compute_losses(y_true, y_baseline, is_classification) - losses
        level = _ACCUMULATOR_CONFIDENCE_LEVEL
        return ErrorSummary(
            test=compute_error(y_true, y_pred, weights, is_classification, self.row_count),
            generalization=compute_mean_interval(losses, level, value_range=(0.0, 1.0) if is_classification else None),
            baseline=compute_error(y_true, y_baseline, weights, is_classification, self.row_count),
            gain=compute_mean_interval(gains, level, value_range=(-1.0, 1.0) if is_classification else None),
        )

    def _compute_baseline_loss_sums(self) -> Floats:
        if self.is_classification:
            return self._batch_sizes - self._class_counts[self._class_counts.sum(axis=1).argmax()]
        mean = self._target_sums.sum() / self.row_count
        squared_deviations = self._squared_target_sums - 2 * mean * self._target_sums + self._batch_sizes * mean**2
        return np.maximum(squared_deviations, 0) / 2

    def _summarize_batches(self) -> ErrorSummary:
        level = _ACCUMULATOR_CONFIDENCE_LEVEL
        batch_sizes = self._batch_sizes
        baseline_sums = self._compute_baseline_loss_sums()
        generalization = compute_mean_interval(self._loss_sums / batch_sizes, level, weights=batch_sizes)
        if self.is_classification:
            upper_limit_at_zero_errors = -math.log((1 - level) / 2) / self.row_count
            high = min(max(generalization.high, upper_limit_at_zero_errors), 1.0)
            generalization = replace(generalization, high=high)
        baseline_loss = float(baseline_sums.sum()) / self.row_count
        r2_reference = None if self.is_classification else baseline_loss
        return ErrorSummary(
            test=_create_error(self.row_count, float(self._loss_sums.sum()) / self.row_count, r2_reference),
            generalization=generalization,
            baseline=_create_error(self.row_count, baseline_loss, r2_reference),
            gain=compute_mean_interval((baseline_sums - self._loss_sums) / batch_sizes, level, weights=batch_sizes),
        )
