"""Learning curves: training and test error against the number of training rows, and their extrapolation."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.base import BaseEstimator

from gramfit.assess.inputs import (
    FitPredict,
    FitPredictAdapter,
    count_rows,
    encode_groups,
    get_final_estimator,
    validate_y_true,
)
from gramfit.kernels import Polynomial
from gramfit.metrics import compute_baseline_prediction, compute_losses, get_metric_name
from gramfit.splitting import (
    DEFAULT_FOLD_COUNT,
    Split,
    create_shuffled_splits,
    create_time_splits,
    remove_train_test_overlap,
)
from gramfit.utils.formatting import TextReprMixin, format_number, format_paragraphs, format_table
from gramfit.utils.progress import ProgressBar
from gramfit.utils.typing import Array, Floats, Indices, MatrixLike, VectorLike
from gramfit.utils.validation import check_positive_integers

# Twice the rows count as helpful if they lower the error by this fraction.
_MIN_RELATIVE_GAIN = 0.03
# Errors decay as 1/N for a model with a fixed number of parameters, and more slowly for others.
_DECAY_RATES = np.linspace(0.4, 1.0, 7)

_DEFAULT_SIZE_COUNT = 8
_MIN_DEFAULT_SIZE_FRACTION = 1 / 40
# Below this fraction of the baseline's error, an error is the rounding of an exact fit.
_RELATIVE_ROUNDING_ERROR = 1e-20


@dataclass(frozen=True, eq=False)
class Band:
    """An error at each size of a learning curve, with its range over the repeats.

    Attributes
    ----------
    mean : ndarray of shape (n_sizes,)
        The mean over the repeats.
    low : ndarray of shape (n_sizes,)
        The 10th percentile, or the mean if that is lower.
    high : ndarray of shape (n_sizes,)
        The 90th percentile, or the mean if that is higher.
    """

    mean: Floats
    low: Floats
    high: Floats


def _compute_band(errors: Floats) -> Band:
    mean = errors.mean(axis=0)
    low, high = np.quantile(errors, [0.1, 0.9], axis=0)
    return Band(mean, np.minimum(low, mean), np.maximum(high, mean))


@dataclass(frozen=True, eq=False, repr=False)
class LearningCurve(TextReprMixin):
    """Training and test error against the number of training rows. It prints as a table.

    Attributes
    ----------
    classifying : bool
        True if the errors are misclassification rates, and False if they are ½·MSE.
    sizes : ndarray of shape (n_sizes,)
        N, the number of training rows at each point.
    parameters : int or None
        P, the number of parameters including the intercept. None for a model with no fixed number of them.
    repeats : int
        The number of fits at each size.
    training : Band
        The training error at each size.
    test : Band
        The test error at each size.
    baseline : float
        The test error of always predicting the majority class, or the mean.
    floor : float or None
        The extrapolated error that both curves approach. None if the sizes cannot show it.
    doubled : float or None
        The extrapolated test error at twice the largest size. None if the sizes cannot show it.
    more_data_helps : bool or None
        Whether twice the rows would lower the error by 3% of itself or more. None if that is unclear.
    verdict : str
        The same as a sentence.

    See Also
    --------
    learning_curve : Compute this record for an estimator.
    gramfit.report.plot_learning_curve : Plot it.
    """

    classifying: bool
    sizes: Indices
    parameters: int | None
    repeats: int
    training: Band
    test: Band
    baseline: float
    floor: float | None
    doubled: float | None
    more_data_helps: bool | None
    verdict: str

    @property
    def metric_name(self) -> str:
        """The name of the error: "error rate" or "½·MSE"."""
        return get_metric_name(self.classifying)

    @property
    def ratios(self) -> Floats | None:
        """N/P at each size, of shape (n_sizes,), or None if `parameters` is None."""
        return None if self.parameters is None else self.sizes / self.parameters

    def __str__(self) -> str:
        columns = [["N", *(f"{size:,}" for size in self.sizes)]]
        if self.ratios is not None:
            columns.append(["N/P", *(f"{ratio:,.1f}" for ratio in self.ratios)])
        for name, band in ("training", self.training), ("test", self.test):
            limits = zip(band.low, band.high, strict=True)
            columns.append([name, *map(format_number, band.mean)])
            columns.append(["band", *(f"{format_number(low)} to {format_number(high)}" for low, high in limits)])
        summary = f"Mean {self.metric_name} of {self.repeats} repeats. Baseline: {format_number(self.baseline)}."
        if self.floor is not None:
            summary += f" Estimated floor: {format_number(self.floor)}."
        table = format_table(list(zip(*columns, strict=True)), left_columns=())
        return f"{table}\n{format_paragraphs([summary, self.verdict])}"


def _order_training_rows(train: Indices, y: Array, groups: Indices, classifying: bool, seed: int) -> Indices:
    """Shuffle `train` so that every prefix is a representative sample: whole groups, and classes in proportion."""
    _, first_rows, group_codes = np.unique(groups[train], return_index=True, return_inverse=True)
    group_ranks = np.random.default_rng([1, seed]).permutation(len(first_rows)).astype(np.float64)
    class_representatives = np.zeros(0, np.intp)
    if classifying:
        class_codes = np.unique(y[train[first_rows]], return_inverse=True)[1]
        class_sizes = np.bincount(class_codes)
        class_starts = class_sizes.cumsum() - class_sizes
        order = np.lexsort((group_ranks, class_codes))
        group_ranks[order] = (np.arange(len(order)) - class_starts.repeat(class_sizes)) / class_sizes.repeat(
            class_sizes
        )
        class_representatives = first_rows[order[class_starts]]
    row_ranks = group_ranks[group_codes]
    row_ranks[class_representatives] = -1  # one row of each class comes first, however large its group
    return train[np.lexsort((group_codes, row_ranks))]


def _resolve_sizes(sizes: ArrayLike | None, min_size: int, max_size: int) -> Indices:
    if sizes is None:
        first_size = min(max(2 * min_size, 5, max_size * _MIN_DEFAULT_SIZE_FRACTION), max_size)
        return np.unique(np.geomspace(first_size, max_size, _DEFAULT_SIZE_COUNT).round()).astype(np.intp)
    values = np.atleast_1d(sizes)
    if values.size and values.dtype.kind == "f" and ((values > 0) & (values <= 1)).all():
        values = np.maximum(values * max_size, min_size).round()
    is_in_range = values.size and values.dtype.kind in "fiu" and ((min_size <= values) & (values <= max_size)).all()
    if not is_in_range or (values % 1).any():
        raise ValueError(
            f"sizes must be integers from {min_size} to {max_size}, the number of training rows, or fractions of "
            f"that up to 1.0. Got {values.tolist()}."
        )
    return np.unique(values).astype(np.intp)


def _get_default_repeat_count(row_count: int) -> int:
    round_count = 1 if row_count >= 5000 else 2 if row_count >= 500 else 4
    return DEFAULT_FOLD_COUNT * round_count


def _create_time_ordered_splits(groups: Indices, weights: Floats, repeat_count: int) -> list[Split]:
    """Short test periods leave most earlier rows for training. The most recent of those come first."""
    row_indices = np.flatnonzero(weights)
    [(earlier_rows, later_rows)] = create_time_splits(row_indices)
    periods = np.array_split(later_rows, min(repeat_count, len(later_rows)))
    splits = [(row_indices[row_indices < test[0]][::-1][: len(earlier_rows)], test) for test in periods]
    return remove_train_test_overlap(splits, groups, weights)[0]


def _create_repeat_splits(
    y: Array, groups: Indices, weights: Floats, classifying: bool, ordered: bool, repeats: int | None
) -> list[Split]:
    """Return, for each repeat, the training rows in the order in which they are added, and the test rows."""
    if repeats is not None:
        check_positive_integers(repeats=repeats)
    if ordered:
        return _create_time_ordered_splits(groups, weights, repeats or DEFAULT_FOLD_COUNT)
    repeat_count = repeats or _get_default_repeat_count(len(y))
    splits: list[Split] = []
    while len(splits) < repeat_count:
        splits += create_shuffled_splits(y, groups, weights, is_classification=classifying, seed=len(splits))
    return [
        (_order_training_rows(train, y, groups, classifying, seed), test)
        for seed, (train, test) in enumerate(splits[:repeat_count])
    ]


class _Measurements(NamedTuple):
    sizes: Indices
    training_errors: Floats  # (repeat_count, size_count)
    test_errors: Floats
    baseline_error: float


def _measure_errors(
    fit_predict: FitPredict, y: Array, weights: Floats, classifying: bool, splits: list[Split], sizes: ArrayLike | None
) -> _Measurements:
    def compute_mean_loss(row_indices: Indices, y_pred: Array) -> float:
        losses = compute_losses(y[row_indices], np.asarray(y_pred), classifying)
        return float(np.average(losses, weights=weights[row_indices]))

    min_size = 1
    if classifying:  # the shortest prefix that contains every class, in every repeat
        min_size = max(int(np.unique(y[train], return_index=True)[1].max()) + 1 for train, _ in splits)
    resolved_sizes = _resolve_sizes(sizes, min_size, min(len(train) for train, _ in splits))
    training_errors = np.full((len(splits), len(resolved_sizes)), np.nan)
    test_errors = training_errors.copy()
    baseline_errors = []
    with ProgressBar("Learning curve", len(splits) * int(resolved_sizes.sum()), verbose=False) as progress:
        for repeat, (ordered_train, test) in enumerate(splits):
            for size_index, size in enumerate(resolved_sizes):
                train = np.sort(ordered_train[:size])
                try:
                    training_predictions, test_predictions = fit_predict(train, test)
                except ValueError as error:
                    # A default size that is too small for the estimator stays NaN, and is dropped below.
                    if sizes is not None or size == resolved_sizes[-1]:
                        error.add_note(f"This was the fit on {size} rows, for the learning curve.")
                        raise
                else:
                    training_errors[repeat, size_index] = compute_mean_loss(train, training_predictions)
                    test_errors[repeat, size_index] = compute_mean_loss(test, test_predictions)
                progress.advance(size)
            baseline_prediction = compute_baseline_prediction(y[ordered_train], weights[ordered_train], classifying)
            baseline_errors.append(compute_mean_loss(test, np.full(len(test), baseline_prediction)))
    baseline_error = float(np.mean(baseline_errors))
    for errors in training_errors, test_errors:
        errors[errors < _RELATIVE_ROUNDING_ERROR * baseline_error] = 0
    is_measured = ~np.isnan(test_errors).any(axis=0)
    return _Measurements(
        resolved_sizes[is_measured], training_errors[:, is_measured], test_errors[:, is_measured], baseline_error
    )


class _Extrapolation(NamedTuple):
    floor: float  # the test error as N → ∞
    gain: float  # the decrease in test error from twice the rows
    min_gain: float  # the confidence limits of `gain`
    max_gain: float


class _Conclusion(NamedTuple):
    more_data_helps: bool | None
    sentence: str


class _PowerLawFit(NamedTuple):
    squared_residual: float  # of the mean curve
    rate: float
    amplitudes: Floats  # a, for each repeat


def _fit_power_law(relative_sizes: Floats, errors: Floats, rate: float) -> _PowerLawFit:
    """Fit floor + a·size^−rate to each row of `errors`. Larger sizes have less variance, so they get more weight."""
    root_weights = np.sqrt(relative_sizes)
    design = np.column_stack([np.ones(len(relative_sizes)), relative_sizes**-rate]) * root_weights[:, None]
    targets = (errors * root_weights).T
    solution = np.linalg.lstsq(design, targets)[0]
    squared_residual = float(np.sum((design @ solution - targets).mean(axis=1) ** 2))
    return _PowerLawFit(squared_residual, rate, solution[1])


def _extrapolate_curve(
    sizes: Indices, parameter_count: int | None, training_errors: Floats, test_errors: Floats
) -> _Extrapolation | None:
    """Fit test error = floor + a·(N − P)^−rate to the larger sizes, well past the peak at N = P.

    The errors have shape (repeat_count, len(sizes)). Return None if fewer than two sizes qualify.
    """
    peak_size = parameter_count or 0
    is_used = (sizes >= 2 * peak_size) & (sizes >= min(sizes[-1] / 10, sizes[-3:][0]))
    if is_used.sum() < 2:
        return None
    relative_sizes = (sizes[is_used] - peak_size) / sizes[-1]
    max_error = test_errors[:, is_used].max()
    scaled_errors = test_errors[:, is_used] / (max_error or 1.0)
    rates = _DECAY_RATES if is_used.sum() > 2 else [1.0]
    fits = [_fit_power_law(relative_sizes, scaled_errors, rate) for rate in rates]
    best_fit = min(fits, key=lambda fit: fit.squared_residual)

    # For each repeat, the test error at the largest size minus the floor.
    excess_errors = best_fit.amplitudes * relative_sizes[-1] ** -best_fit.rate * max_error
    repeat_count = len(excess_errors)
    half_width = math.inf
    if repeat_count > 1:
        half_width = special.stdtrit(repeat_count - 1, 0.9) * excess_errors.std(ddof=1)
    # The repeats share their rows, so any number of them carries at most the information of one round of folds.
    half_width /= math.sqrt(min(repeat_count, DEFAULT_FOLD_COUNT))

    final_error = float(test_errors[:, -1].mean())
    # The training error increases toward the floor, so the test error cannot decrease below it.
    generalization_gap = max(final_error - float(training_errors[:, -1].mean()), 0.0)
    estimates = excess_errors.mean() + np.array([-half_width, 0, half_width])
    min_excess, excess, max_excess = np.clip(estimates, 0, generalization_gap).tolist()
    if repeat_count > 1 and excess:  # shrink an estimate that is small relative to its uncertainty
        excess *= max(1 - float(half_width / excess_errors.mean()) ** 2, 0.0)
    removed_fraction = 1 - float(relative_sizes[-1] / (relative_sizes[-1] + 1)) ** float(best_fit.rate)
    return _Extrapolation(
        floor=final_error - excess,
        gain=removed_fraction * excess,
        min_gain=removed_fraction * min_excess,
        max_gain=removed_fraction * max_excess,
    )


def _assess_data_benefit(
    extrapolation: _Extrapolation | None, max_size: int, parameter_count: int | None, error: float
) -> _Conclusion:
    """Decide whether more rows would help. `error` is the test error at `max_size` training rows."""
    if not error:
        return _Conclusion(False, "More data cannot help: the model makes no error on the test rows.")
    if parameter_count and max_size < 2 * parameter_count:
        return _Conclusion(
            True,
            f"More data would help: there are only {max_size:,} training rows for {parameter_count:,} parameters. "
            "Without a penalty the test error peaks near N = P; aim for many times as many rows as parameters.",
        )
    if extrapolation is None:
        return _Conclusion(None, "These sizes cannot show whether more data would help. Use more sizes, or more rows.")
    if extrapolation.gain > _MIN_RELATIVE_GAIN * error and extrapolation.min_gain > 0:
        return _Conclusion(
            True,
            f"More data would help: twice the rows should lower the error from {format_number(error)} "
            f"to about {format_number(error - extrapolation.gain)}.",
        )
    if extrapolation.max_gain <= 2 * _MIN_RELATIVE_GAIN * error:
        return _Conclusion(
            False, "More data would help little, as the curve is near its floor. Try other columns or another model."
        )
    return _Conclusion(None, "It is unclear whether more data would help, as chance could explain the curve's slope.")


def _create_curve(measurements: _Measurements, classifying: bool, parameters: int | None) -> LearningCurve:
    if parameters is not None:
        check_positive_integers(parameters=parameters)
    sizes, training_errors, test_errors, baseline_error = measurements
    test_band = _compute_band(test_errors)
    final_error = float(test_band.mean[-1])
    extrapolation = _extrapolate_curve(sizes, parameters, training_errors, test_errors)
    more_data_helps, verdict = _assess_data_benefit(extrapolation, int(sizes[-1]), parameters, final_error)
    if final_error and final_error >= baseline_error:
        verdict += " So far the model is no better than the baseline."
    return LearningCurve(
        classifying=classifying,
        sizes=sizes,
        parameters=parameters,
        repeats=len(test_errors),
        training=_compute_band(training_errors),
        test=test_band,
        baseline=baseline_error,
        floor=None if extrapolation is None else extrapolation.floor,
        doubled=None if extrapolation is None else final_error - extrapolation.gain,
        more_data_helps=more_data_helps,
        verdict=verdict,
    )


def count_parameters(model: Any) -> int | None:
    """Return the number of weights, with the intercept, of a model that is linear in finitely many features.

    The model may come from any library, so this follows scikit-learn's attribute conventions.
    """
    estimator = get_final_estimator(model)
    kernel = getattr(estimator, "kernel_", None)
    if isinstance(kernel, Polynomial):
        feature_count = kernel.dimension(estimator.n_features_in_)
        return feature_count if kernel.coef0 else feature_count + 1  # with coef0, a constant feature is included
    coef = getattr(estimator, "coef_", None)
    if coef is None:
        return None
    feature_count = int(np.shape(coef)[-1])
    return feature_count + 1 if getattr(estimator, "fit_intercept", True) else feature_count


def learning_curve_by_rows(
    fit_predict: FitPredict,
    y: VectorLike,
    *,
    classifying: bool,
    sizes: ArrayLike | None = None,
    repeats: int | None = None,
    parameters: int | None = None,
    groups: VectorLike | None = None,
    ordered: bool = False,
) -> LearningCurve:
    """Compute the learning curve of a fitting procedure that takes row indices.

    Parameters
    ----------
    fit_predict : callable
        ``fit_predict(train, test)`` takes two arrays of row indices, fits a new model on `train`, and returns its
        predictions for `train` and for `test`.
    y : array-like of shape (n_samples,)
        Targets of all rows.
    classifying : bool
        True if the targets are labels, and False if they are numbers.
    sizes : array-like of shape (n_sizes,), default=None
        Numbers of training rows, or fractions of them up to 1.0. By default eight, on a logarithmic scale.
    repeats : int, default=None
        The number of fits at each size. By default 20, 10 from 500 rows, and 5 from 5,000 rows or with `ordered`.
    parameters : int, default=None
        P, the number of parameters, for N/P and the extrapolation.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group are never on both sides of a split. Pass groups if X has duplicate rows.
    ordered : bool, default=False
        Whether the rows are in time order. If so, models train on the rows just before their test rows.

    Returns
    -------
    LearningCurve
        The errors at each size, and their extrapolation.

    See Also
    --------
    learning_curve : The same for a scikit-learn estimator.
    """
    y = validate_y_true(y, count_rows(y), classifying)
    weights = np.ones(len(y))
    splits = _create_repeat_splits(y, encode_groups(groups, len(y)), weights, classifying, ordered, repeats)
    return _create_curve(_measure_errors(fit_predict, y, weights, classifying, splits, sizes), classifying, parameters)


def learning_curve(
    estimator: BaseEstimator,
    X: MatrixLike,
    y: VectorLike,
    *,
    sizes: ArrayLike | None = None,
    repeats: int | None = None,
    parameters: int | None = None,
    groups: VectorLike | None = None,
    ordered: bool = False,
    sample_weight: VectorLike | None = None,
) -> LearningCurve:
    """Compute training and test error of a scikit-learn estimator against the number of training rows.

    Each repeat holds out a fifth of the rows, and trains on growing, shuffled, stratified subsets of the rest.

    Parameters
    ----------
    estimator : estimator
        A classifier or regressor, which may be a pipeline or a search. It need not be fitted.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        Any input that `estimator` accepts.
    y : array-like of shape (n_samples,)
        Targets.
    sizes : array-like of shape (n_sizes,), default=None
        Numbers of training rows, or fractions of them up to 1.0. By default eight, on a logarithmic scale.
    repeats : int, default=None
        The number of fits at each size. By default 20, 10 from 500 rows, and 5 from 5,000 rows or with `ordered`.
    parameters : int, default=None
        P, the number of parameters, for N/P and the extrapolation. By default it is read from a linear or polynomial
        model.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group are never on both sides of a split. By default, duplicates of a row form a group.
    ordered : bool, default=False
        Whether the rows are in time order. If so, models train on the rows just before their test rows.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights of the rows, in the fits and in the errors.

    Returns
    -------
    LearningCurve
        The errors at each size, and their extrapolation.

    See Also
    --------
    learning_curve_by_rows : The same for a function of row indices.
    errors : The errors at one size, with confidence intervals.
    """
    adapter = FitPredictAdapter(estimator, X, y, groups, sample_weight)
    classifying = adapter.classifying
    splits = _create_repeat_splits(adapter.y, adapter.compute_groups(), adapter.weights, classifying, ordered, repeats)
    measurements = _measure_errors(adapter, adapter.y, adapter.weights, classifying, splits, sizes)
    if parameters is None:
        parameters = count_parameters(adapter.last_model)
    return _create_curve(measurements, classifying, parameters)
