"""Further results for the report. Their work is limited by counts, not by time, so that a report is reproducible."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gramfit.assess.classification import Confusion, Roc, compute_roc_from_scores, confusion
from gramfit.assess.cross_validation import Errors
from gramfit.assess.learning_curves import LearningCurve
from gramfit.assess.permutation_importance import Importance, compute_permutation_importance, create_matrix_probe
from gramfit.assess.risk_bounds import Risk, structural_risk
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.table_model import TableModel, UnwrappedEstimator, predict_numeric
from gramfit.exceptions import Message, Remedy, get_message
from gramfit.preprocessing.encoders import MatrixEncoder
from gramfit.preprocessing.target import ClassificationTarget
from gramfit.solvers.certificate import ApproximateCertificate
from gramfit.utils.typing import Array, Floats, Indices, Matrix
from gramfit.workflow.training import TrainingResult

# Multiplications in kernel values that take one or two seconds.
_FLOP_BUDGET = 1.5e11
# The fixed costs of a prediction, as equivalent numbers of support vectors and of features.
_ROW_OVERHEAD_VECTORS = 200
_OUTPUT_OVERHEAD_VECTORS = 20
_KERNEL_OVERHEAD_FEATURES = 50

_MAX_PLOTTED_ROWS = 10_000
_MAX_PERMUTATION_PREDICTIONS = 300_000
_MIN_PERMUTED_COLUMNS = 20
_MAX_PERMUTED_COLUMNS = 200
_MIN_PERMUTED_ROWS = 200
_MAX_PERMUTATION_REPEATS = 5
_MAX_CORRELATION_ROWS = 2000
_MAX_RISK_ROWS = 3000
_MAX_EXACT_LOO_COST = 1e6  # rows × support vectors
_LARGE_ROW_COUNT = 4000
_UNSEEN_CLASS_SCORE = -1e9


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """A training result and its diagnostics. A diagnostic that does not apply, or that failed, is None.

    Attributes
    ----------
    result : TrainingResult
        The result that is diagnosed.
    X : ndarray or sparse matrix of shape (n_samples, n_features)
        The encoded rows, or a sample of them.
    y : ndarray of shape (n_samples,)
        Their targets, as in `result.y`.
    confusion : Confusion or None
        The confusion matrix of the test rows.
    roc : Roc or None
        The ROC curves of the test rows.
    learning_curve : LearningCurve or None
        The learning curve of the selected hyperparameters.
    importance : Importance or None
        Permutation importance on the test rows. Of very many columns, it covers those most correlated with the
        predictions.
    risk : Risk or None
        The bounds of the saved SVM or, for a large table, of its hyperparameters on a sample of `risk.rows` rows.
    loo_error : float or None
        The exact leave-one-out ½·MSE of a `LinearNeuron`.
    unavailable : mapping of str to str
        For some of the attributes that are None, the reason.
    """

    result: TrainingResult
    X: Matrix
    y: Array
    confusion: Confusion | None
    roc: Roc | None
    learning_curve: LearningCurve | None
    importance: Importance | None
    risk: Risk | None
    loo_error: float | None
    unavailable: Mapping[str, str]

    @property
    def column_names(self) -> list[str]:
        """The columns that the model uses."""
        return list(dict.fromkeys(_get_feature_sources(self.result.model)))


def _get_feature_sources(model: TableModel) -> list[str]:
    """Return the name of the column that each feature is derived from."""
    encoder = model.encoder
    return encoder.feature_names if isinstance(encoder, MatrixEncoder) else encoder.feature_sources


def _sample_indices(indices: Indices, max_count: int) -> Indices:
    if len(indices) <= max_count:
        return indices
    return np.sort(np.random.default_rng(0).choice(indices, max_count, replace=False))


def _encode_rows(result: TrainingResult, model: TableModel, row_indices: Indices) -> Matrix:
    return model.encode(result.dataset.features.select_rows(row_indices))


def _estimate_prediction_flops(model: TableModel, X: Matrix) -> float:
    """Return the approximate cost of predicting one row."""
    estimator = model.estimator
    vector_count = _ROW_OVERHEAD_VECTORS
    if isinstance(model.certificate_, ApproximateCertificate):
        vector_count += model.certificate_.basis
    else:
        vector_count += _OUTPUT_OVERHEAD_VECTORS * np.size(estimator.intercept_)
        if not (isinstance(estimator, LinearNeuron) or estimator.kernel == "linear"):
            vector_count += len(estimator.support_)
    return float(vector_count * (X.size / X.shape[0] + _KERNEL_OVERHEAD_FEATURES))


def _compute_confusion(errors: Errors, labels: list[str]) -> Confusion:
    by_code = confusion(errors.truth, errors.predicted)
    return Confusion(tuple(labels[int(code)] for code in by_code.labels), by_code.counts)


def _compute_out_of_fold_scores(result: TrainingResult, class_count: int) -> Floats:
    """Return the decision values of the test rows. A class that a split's training rows lacked ranks last."""
    split_scores = []
    for model, _, test_indices in result.split_models:
        values = model.estimator.decision_function(_encode_rows(result, model, test_indices))
        scores = np.full((len(values), class_count), _UNSEEN_CLASS_SCORE)
        scores[:, model.estimator.classes_] = np.column_stack([-values, values]) if values.ndim == 1 else values
        split_scores.append(scores)
    return np.vstack(split_scores)


def _compute_roc(result: TrainingResult, errors: Errors, labels: list[str]) -> Roc | None:
    scores = result.probabilities
    if scores is None:
        scores = _compute_out_of_fold_scores(result, len(labels))
    # Of two classes, the minority class is the positive one.
    codes = np.arange(len(labels)) if len(labels) > 2 else np.array([1 - np.bincount(result.y).argmax()])
    roc = compute_roc_from_scores(errors.truth[:, None] == codes, scores[:, codes], [labels[code] for code in codes])
    return roc if roc.curves else None


def _rank_columns_by_correlation(result: TrainingResult, X: Matrix) -> list[str]:
    """Return the column names, by decreasing correlation of one of their features with the predictions."""
    X = X[_sample_indices(np.arange(X.shape[0]), _MAX_CORRELATION_ROWS)]
    outputs = result.model.estimator.predict(X)[:, None]
    if result.is_classification:
        outputs = (outputs == np.unique(outputs)).astype(np.float64)
    outputs = (outputs - outputs.mean(axis=0)) / (outputs.std(axis=0) + 1e-300)
    if isinstance(X, np.ndarray):
        variances = X.var(axis=0)
    else:
        variances = np.ravel(X.multiply(X).mean(axis=0) - X.mean(axis=0) ** 2)
    correlations = np.abs(X.T @ outputs).max(axis=1) / np.sqrt(np.where(variances > 0, variances, np.inf))
    sources = _get_feature_sources(result.model)
    return list(dict.fromkeys(sources[index] for index in np.argsort(-correlations, kind="stable")))


def _compute_importance(result: TrainingResult, X: Matrix) -> Importance:
    names = list(dict.fromkeys(_get_feature_sources(result.model)))
    max_predictions = min(_FLOP_BUDGET / _estimate_prediction_flops(result.model, X), _MAX_PERMUTATION_PREDICTIONS)
    max_columns = int(np.clip(max_predictions / _MIN_PERMUTED_ROWS, _MIN_PERMUTED_COLUMNS, _MAX_PERMUTED_COLUMNS))
    if len(names) > max_columns:
        names = _rank_columns_by_correlation(result, X)[:max_columns]
    rows_per_column = max(max_predictions / len(names), _MIN_PERMUTED_ROWS)
    max_rows_per_split = max(int(rows_per_column / len(result.split_models)), 2)
    probes = []
    for model, _, test_indices in result.split_models:
        row_indices = _sample_indices(test_indices, max_rows_per_split)
        X_test = _encode_rows(result, model, row_indices)
        predict = partial(predict_numeric, model)
        probes.append(create_matrix_probe(predict, X_test, result.y[row_indices], _get_feature_sources(model)))
    probe_row_count = sum(len(probe.y_true) for probe in probes)
    repeats = int(np.clip(rows_per_column / probe_row_count, 1, _MAX_PERMUTATION_REPEATS))
    return compute_permutation_importance(probes, names, result.is_classification, repeats)


def _compute_learning_curve(result: TrainingResult, X: Matrix) -> LearningCurve:
    model = result.model
    row_count = len(result.y)
    relative_cost = row_count * _estimate_prediction_flops(model, X) / _FLOP_BUDGET
    max_time = result.config.max_time
    if max_time is not None and (
        relative_cost > max_time / 100 or not model.certificate_.converged or model.is_approximate
    ):
        raise ValueError(Message("", Remedy.INCREASE_MAX_TIME, "Its fits would run well past max_time."))
    if row_count < _LARGE_ROW_COUNT:
        return result.compute_learning_curve(repeats=5)
    # Errors on many rows have less variance, so fewer repeats suffice. The sizes add up to 1.5 times the rows.
    repeats = 3 if relative_cost < 3 and row_count < 20 * _LARGE_ROW_COUNT else 2
    return result.compute_learning_curve(3.0 ** np.arange(-4, 1), repeats)


def _compute_risk(result: TrainingResult, X: Matrix) -> Risk:
    """`X` has all rows whenever there are at most `_MAX_RISK_ROWS`."""
    model = result.model
    y = result.y
    if len(y) > _MAX_RISK_ROWS:
        row_indices = _sample_indices(np.arange(len(y)), _MAX_RISK_ROWS)
        model, X = result.selection.refit(result.dataset.select_rows(row_indices), probability=False, intervals=False)
        y = y[row_indices]
    # `is_tuned` withholds the guarantees that hold only for hyperparameters that were fixed in advance.
    target_transform = model.get_wrapped_estimator().target_transform
    unwrapped = UnwrappedEstimator(model.estimator, target_transform=target_transform, is_tuned=True)
    return structural_risk(unwrapped, X, y, exact=len(y) * len(model.estimator.support_) < _MAX_EXACT_LOO_COST)


def _compute_loo_error(result: TrainingResult, X: Matrix) -> float:
    if X.shape[0] < len(result.y):
        X = result.model.encode(result.dataset.features)
    return float(result.model.estimator.loo_error(X, result.y))


def compute_diagnostics(result: TrainingResult) -> Diagnostics:
    """Compute the confusion matrix, ROC curves, learning curve, column importance and bounds of an in-memory fit."""
    model = result.model
    errors = result.errors
    row_indices = _sample_indices(np.arange(len(result.y)), _MAX_PLOTTED_ROWS)
    X = _encode_rows(result, model, row_indices)
    unavailable: dict[str, str] = {}

    def compute_if_possible[Value](name: str, compute: Callable[[TrainingResult, Matrix], Value]) -> Value | None:
        try:
            # These auxiliary fits are not the user's model, so their convergence is not reported.
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                return compute(result, X)
        except ValueError as error:  # such as too few rows
            unavailable[name] = get_message(error)
            return None

    risk = None
    loo_error = None
    if model.is_approximate:
        unavailable["risk"] = "The theory is that of exact machines, and this one is approximate."
    elif isinstance(model.estimator, LinearNeuron):
        loo_error = compute_if_possible("loo_error", _compute_loo_error)
    else:
        risk = compute_if_possible("risk", _compute_risk)

    confusion_matrix = None
    roc = None
    if errors is not None and isinstance(model.target, ClassificationTarget):
        confusion_matrix = _compute_confusion(errors, model.target.labels)
        roc = _compute_roc(result, errors, model.target.labels)
    return Diagnostics(
        result=result,
        X=X,
        y=result.y[row_indices],
        confusion=confusion_matrix,
        roc=roc,
        learning_curve=None if errors is None else compute_if_possible("learning_curve", _compute_learning_curve),
        importance=None if errors is None else compute_if_possible("importance", _compute_importance),
        risk=risk,
        loo_error=loo_error,
        unavailable=unavailable,
    )
