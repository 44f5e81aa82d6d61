"""Training error, test error and generalization error, compared with a constant baseline."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import BaseCrossValidator, TimeSeriesSplit
from sklearn.utils import _safe_indexing, indexable

from gramfit.assess.inputs import (
    FitPredict,
    FitPredictAdapter,
    count_rows,
    encode_groups,
    group_duplicate_rows,
    validate_y_true,
)
from gramfit.metrics import (
    Error,
    Interval,
    compute_baseline_prediction,
    compute_error,
    compute_grouped_interval,
    compute_losses,
    get_metric_name,
)
from gramfit.splitting import Split, create_splits
from gramfit.utils.formatting import TextReprMixin, format_number, format_paragraphs, format_table
from gramfit.utils.progress import ProgressBar
from gramfit.utils.typing import Array, Floats, Indices, MatrixLike, VectorLike
from gramfit.utils.validation import check_confidence_level, validate_sample_weight

type CrossValidation = int | BaseCrossValidator | Iterable[tuple[VectorLike, VectorLike]] | None
type TestSet = tuple[MatrixLike, VectorLike] | tuple[MatrixLike, VectorLike, VectorLike | None]

# Each fold trains on the others' test rows. That correlates their errors, and about doubles the variance where the
# fits are least stable, as on pure noise.
_FOLD_DEPENDENCE = 2.0
_MIN_RELIABLE_GROUP_COUNT = 30
_USER_TEST_SET_DESCRIPTION = "the given test rows"


@dataclass(frozen=True, eq=False, repr=False)
class Errors(TextReprMixin):
    """The training, test and generalization error of a fitting procedure. It prints as a table.

    Attributes
    ----------
    classifying : bool
        True if the errors are misclassification rates, and False if they are ½·MSE.
    training : Error
        The error on the training rows, averaged over the splits.
    test : Error
        The error on the held-out rows, pooled over the splits.
    generalisation : Interval
        The expected error on new rows, with a confidence interval.
    baseline : Error
        The test error of always predicting the majority class, or the mean, of the training rows.
    gain : Interval
        The baseline's error minus the model's, with a confidence interval.
    method : str
        A description of which rows were held out.
    tested : ndarray of shape (n_predictions,)
        The row index of each held-out prediction.
    truth : ndarray of shape (n_predictions,)
        The target of each of those rows.
    predicted : ndarray of shape (n_predictions,)
        The held-out predictions.
    notes : tuple of str
        Caveats about the results.

    See Also
    --------
    errors : Compute this record for an estimator.
    gramfit.report.plot_errors : Plot it.
    """

    classifying: bool
    training: Error
    test: Error
    generalisation: Interval
    baseline: Error
    gain: Interval
    method: str
    tested: Indices
    truth: Array
    predicted: Array
    notes: tuple[str, ...]

    @property
    def metric_name(self) -> str:
        """The name of the error: "error rate" or "½·MSE"."""
        return get_metric_name(self.classifying)

    @property
    def beats_baseline(self) -> bool:
        """Whether the confidence interval of `gain` lies above zero."""
        return self.gain.low > 0

    @property
    def verdict(self) -> str:
        """The comparison with the baseline, as a sentence."""
        baseline = f"always predicting the {'majority class' if self.classifying else 'mean'}"
        if self.beats_baseline:
            return f"The model is better than {baseline}."
        return f"The model is {'worse' if self.gain.high < 0 else 'not clearly better'} than {baseline}."

    def __str__(self) -> str:
        rows = [["", "rows", self.metric_name, *(["accuracy"] if self.classifying else ["RMSE", "R²"])]]
        for name, result in ("training", self.training), ("test", self.test), ("baseline", self.baseline):
            values = [result.error, result.score] if self.classifying else [result.error, result.rmse, result.score]
            rows.append([name, f"{result.rows:,}", *map(format_number, values)])
        interval = self.generalisation
        estimate = (
            f"Generalisation {self.metric_name}: {format_number(interval.value)}, from {format_number(interval.low)} "
            f"to {format_number(interval.high)} with {100 * interval.level:g}% confidence."
        )
        text = format_paragraphs([f"Tested on {self.method}.", estimate, self.verdict, *self.notes])
        return f"{format_table(rows)}\n{text}"


class _Predictions(NamedTuple):
    y_true: Array
    y_pred: Array
    weights: Floats


class _TestResult(NamedTuple):
    """The held-out rows of one split, or of all splits concatenated."""

    y_true: Array
    y_pred: Array
    y_baseline: Array
    weights: Floats
    losses: Floats
    row_indices: Indices
    groups: Indices


def _count_unique(indices: Indices) -> int:
    return int(np.count_nonzero(np.bincount(indices)))


class _SplitAggregator:
    """Collects the splits. Predictions are pooled and scored once, as R² is undefined on a fold of one row."""

    def __init__(self, classifying: bool, time_ordered: bool, level: float) -> None:
        check_confidence_level(level)
        self._classifying = classifying
        self._time_ordered = time_ordered
        self._level = level
        self._training_errors: list[Error] = []
        self._test_results: list[_TestResult] = []

    def add_split(
        self,
        training: _Predictions,
        test: _Predictions,
        test_indices: Indices,
        test_groups: Indices,
        baseline_prediction: object = None,
    ) -> None:
        """The default `baseline_prediction` is the best constant for these training rows."""
        self._training_errors.append(compute_error(*training, self._classifying, len(training.y_true)))
        losses = compute_losses(test.y_true, test.y_pred, self._classifying)
        if baseline_prediction is None:
            baseline_prediction = compute_baseline_prediction(training.y_true, training.weights, self._classifying)
        y_baseline = np.full(len(test_indices), baseline_prediction)
        self._test_results.append(
            _TestResult(test.y_true, np.ravel(test.y_pred), y_baseline, test.weights, losses, test_indices, test_groups)
        )

    def _average_training_errors(self) -> Error:
        mean_error = float(np.mean([result.error for result in self._training_errors]))
        scores = [result.score for result in self._training_errors if result.score is not None]
        return Error(
            rows=round(np.mean([result.rows for result in self._training_errors])),
            error=mean_error,
            score=float(np.mean(scores)) if scores else None,
            rmse=None if self._classifying else math.sqrt(2 * mean_error),
        )

    def _compute_interval(self, values: Floats, pooled: _TestResult, min_value: float) -> Interval:
        return compute_grouped_interval(
            values,
            pooled.weights,
            pooled.groups,
            self._level,
            value_range=(min_value, 1.0) if self._classifying else None,
            dependence=_FOLD_DEPENDENCE if len(self._test_results) > 1 else 1.0,
            time_ordered=self._time_ordered,
        )

    def _generate_notes(self, pooled: _TestResult) -> Iterable[str]:
        group_count = _count_unique(pooled.groups)
        if group_count < _MIN_RELIABLE_GROUP_COUNT:
            tail_caveat = "" if self._classifying else " A rare large error may lie outside the interval."
            yield f"Only {group_count} independent rows were tested, so the figures are rough.{tail_caveat}"
        if not self._classifying and np.ptp(pooled.y_true) == 0:
            yield "The target is the same in every test row, so R² is not defined."

    def summarize(self, method: str, notes: Sequence[str] = (), *, refit_row_count: int = 0) -> Errors:
        """With `refit_row_count`, the interval also covers a model that is then fitted to that many rows."""
        pooled = _TestResult(*map(np.concatenate, zip(*self._test_results, strict=True)))
        baseline_losses = compute_losses(pooled.y_true, pooled.y_baseline, self._classifying)
        training = self._average_training_errors()
        generalization = self._compute_interval(pooled.losses, pooled, 0.0)
        if refit_row_count and generalization.value:
            # More rows close the gap to the training error, at best as 1/N.
            added_fraction = 1 - training.rows / refit_row_count
            relative_gap = max(1 - training.error / generalization.value, 0.0)
            generalization = replace(generalization, low=generalization.low * (1 - added_fraction * relative_gap))
        row_count = _count_unique(pooled.row_indices)
        return Errors(
            classifying=self._classifying,
            training=training,
            test=compute_error(pooled.y_true, pooled.y_pred, pooled.weights, self._classifying, row_count),
            generalisation=generalization,
            baseline=compute_error(pooled.y_true, pooled.y_baseline, pooled.weights, self._classifying, row_count),
            gain=self._compute_interval(baseline_losses - pooled.losses, pooled, -1.0),
            method=method,
            tested=pooled.row_indices,
            truth=pooled.y_true,
            predicted=pooled.y_pred,
            notes=(*notes, *self._generate_notes(pooled)),
        )


def errors_from_predictions(
    y_train: VectorLike,
    fitted: VectorLike,
    y_test: VectorLike,
    predicted: VectorLike,
    *,
    classifying: bool,
    groups: VectorLike | None = None,
    ordered: bool = False,
    level: float = 0.95,
) -> Errors:
    """Compute training, test and generalization error from one model's predictions.

    Parameters
    ----------
    y_train : array-like of shape (n_train,)
        Targets of the training rows.
    fitted : array-like of shape (n_train,)
        Predictions for the training rows.
    y_test : array-like of shape (n_test,)
        Targets of the test rows.
    predicted : array-like of shape (n_test,)
        Predictions for the test rows.
    classifying : bool
        True if the targets are labels, and False if they are numbers.
    groups : array-like of shape (n_test,), default=None
        Groups of the test rows. Each group counts as one observation in the intervals.
    ordered : bool, default=False
        Whether the test rows are in time order, so that the intervals allow for serial correlation.
    level : float, default=0.95
        Confidence level of the intervals. Must be in (0, 1).

    Returns
    -------
    Errors
        The errors of the model and of the baseline.

    See Also
    --------
    errors : The same for an estimator, with cross-validation.
    """
    y_train = validate_y_true(y_train, count_rows(y_train), classifying)
    y_test = validate_y_true(y_test, count_rows(y_test), classifying)
    training = _Predictions(y_train, np.asarray(fitted), np.ones(len(y_train)))
    test = _Predictions(y_test, np.asarray(predicted), np.ones(len(y_test)))
    aggregator = _SplitAggregator(classifying, ordered, level)
    aggregator.add_split(training, test, np.arange(len(y_test)), encode_groups(groups, len(y_test)))
    return aggregator.summarize(_USER_TEST_SET_DESCRIPTION)


def _find_untested_classes(y: Array, training_indices: Indices, splits: list[Split]) -> set[Any]:
    return set(y[training_indices].tolist()) - {label for _, test in splits for label in y[test].tolist()}


def errors_by_rows(
    fit_predict: FitPredict,
    y: VectorLike,
    *,
    classifying: bool,
    cv: CrossValidation = None,
    groups: VectorLike | None = None,
    ordered: bool = False,
    sample_weight: VectorLike | None = None,
    level: float = 0.95,
) -> Errors:
    """Compute training, test and generalization error of a fitting procedure that takes row indices.

    Parameters
    ----------
    fit_predict : callable
        ``fit_predict(train, test)`` takes two arrays of row indices, fits a new model on `train`, and returns its
        predictions for `train` and for `test`.
    y : array-like of shape (n_samples,)
        Targets of all rows.
    classifying : bool
        True if the targets are labels, and False if they are numbers.
    cv : int, cross-validation splitter or iterable of (train, test) indices, default=None
        The splits. By default five shuffled folds, or only the first of them from 2,500 groups.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group are never on both sides of a split. Pass groups if X has duplicate rows.
    ordered : bool, default=False
        Whether the rows are in time order. If so, models train on earlier rows and are tested on later ones.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights of the rows in the errors. Rows of zero weight are in no split.
    level : float, default=0.95
        Confidence level of the intervals. Must be in (0, 1).

    Returns
    -------
    Errors
        The errors of the procedure and of the baseline.

    See Also
    --------
    errors : The same for a scikit-learn estimator.
    """
    y = validate_y_true(y, count_rows(y), classifying)
    group_indices = encode_groups(groups, len(y))
    weights = validate_sample_weight(sample_weight, len(y))
    time_ordered = ordered or isinstance(cv, TimeSeriesSplit)
    aggregator = _SplitAggregator(classifying, time_ordered, level)
    plan = create_splits(y, group_indices, weights, cv, is_classification=classifying, time_ordered=ordered)

    # One baseline serves all folds. A fold's own would be biased away from its test rows, in the model's favor.
    training_indices = np.flatnonzero(np.bincount(np.concatenate([train for train, _ in plan.splits])))
    baseline_prediction = None
    if not time_ordered:
        baseline_prediction = compute_baseline_prediction(y[training_indices], weights[training_indices], classifying)
    with ProgressBar("Testing", len(plan.splits), verbose=False) as progress:
        for train, test in plan.splits:
            training_predictions, test_predictions = map(np.asarray, fit_predict(train, test))
            aggregator.add_split(
                _Predictions(y[train], training_predictions, weights[train]),
                _Predictions(y[test], test_predictions, weights[test]),
                test,
                group_indices[test],
                baseline_prediction,
            )
            progress.advance(1)

    notes = []
    if plan.max_removed_count:
        notes.append(
            f"Up to {plan.max_removed_count:,} rows were kept out of training, as they are duplicates of test rows or "
            "share their group."
        )
    if classifying and (untested := _find_untested_classes(y, training_indices, plan.splits)):
        notes.append(f"Classes with no test row, whose errors are unknown: {len(untested)}, such as {min(untested)!r}.")
    is_single_user_split = cv is not None and len(plan.splits) == 1
    refit_row_count = 0 if is_single_user_split else int(np.count_nonzero(weights))
    return aggregator.summarize(plan.description, notes, refit_row_count=refit_row_count)


def _evaluate_on_test_set(adapter: FitPredictAdapter, test_set: Any, aggregator: _SplitAggregator) -> Errors:
    if not (isinstance(test_set, (tuple, list)) and len(test_set) in (2, 3)):
        raise ValueError("test must be (X_test, y_test) or (X_test, y_test, weights).")
    [X_test] = indexable(test_set[0])
    test_row_count = count_rows(test_set[0])
    y_test = validate_y_true(test_set[1], test_row_count, adapter.classifying)
    test_weights = validate_sample_weight(test_set[2] if len(test_set) == 3 else None, test_row_count)
    if adapter.classifying and not set(y_test) & set(adapter.y):
        raise ValueError(
            f"The labels of y_test, such as {y_test[:1].tolist()[0]!r}, are none of the training labels, such as "
            f"{adapter.y[:1].tolist()[0]!r}. Pass both with the same type and spelling."
        )

    train = np.flatnonzero(adapter.weights)
    training_groups, test_groups = np.split(group_duplicate_rows(adapter.X, X_test), [len(adapter.y)])
    is_duplicate = np.isin(test_groups, training_groups[train]) & (adapter.user_groups is None)
    test = np.flatnonzero(~is_duplicate & (test_weights > 0))
    if not len(test):
        raise ValueError("Every row of X_test is a duplicate of a training row. Pass new rows, or test=None.")

    training_predictions = adapter.fit_predict_training(train)
    test_predictions = adapter.last_model.predict(_safe_indexing(X_test, test))
    aggregator.add_split(
        _Predictions(adapter.y[train], training_predictions, adapter.weights[train]),
        _Predictions(y_test[test], test_predictions, test_weights[test]),
        test,
        test_groups[test],
    )
    notes = []
    if is_duplicate.any():
        notes.append(f"{is_duplicate.sum():,} test rows were left out, as they are duplicates of training rows.")
    return aggregator.summarize(_USER_TEST_SET_DESCRIPTION, notes)


def errors(
    estimator: BaseEstimator,
    X: MatrixLike,
    y: VectorLike,
    *,
    test: TestSet | None = None,
    cv: CrossValidation = None,
    groups: VectorLike | None = None,
    ordered: bool = False,
    sample_weight: VectorLike | None = None,
    level: float = 0.95,
) -> Errors:
    """Compute training, test and generalization error of a scikit-learn estimator.

    Clones of the estimator are fitted on training rows only, including any scaling and tuning inside it.

    Parameters
    ----------
    estimator : estimator
        A classifier or regressor, which may be a pipeline or a search. It need not be fitted.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        Any input that `estimator` accepts, including a list of documents or a precomputed kernel matrix.
    y : array-like of shape (n_samples,)
        Targets.
    test : tuple, default=None
        ``(X_test, y_test)`` or ``(X_test, y_test, weights)``: train on all of X, and test on these rows.
        It excludes `cv`.
    cv : int, cross-validation splitter or iterable of (train, test) indices, default=None
        The splits. By default five shuffled folds, or only the first of them from 2,500 groups.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group are never on both sides of a split. By default, duplicates of a row form a group.
        The groups are also passed to an estimator that takes them.
    ordered : bool, default=False
        Whether the rows are in time order. If so, models train on earlier rows and are tested on later ones.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights of the rows, in the fits and in the errors. With metadata routing enabled, the estimators inside a
        meta-estimator must request them.
    level : float, default=0.95
        Confidence level of the intervals. Must be in (0, 1).

    Returns
    -------
    Errors
        The errors of the estimator and of the baseline.

    See Also
    --------
    errors_by_rows : The same for a function of row indices.
    errors_from_predictions : The same for existing predictions.
    learning_curve : The errors against the number of training rows.
    """
    adapter = FitPredictAdapter(estimator, X, y, groups, sample_weight)
    if test is not None:
        if cv is not None:
            raise ValueError("Both test and cv select the test rows. Pass only one of them.")
        return _evaluate_on_test_set(adapter, test, _SplitAggregator(adapter.classifying, ordered, level))
    return errors_by_rows(
        adapter,
        adapter.y,
        classifying=adapter.classifying,
        cv=cv,
        groups=adapter.compute_groups(),
        ordered=ordered,
        sample_weight=adapter.weights,
        level=level,
    )
