"""Confusion matrices and ROC curves."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import confusion_matrix, roc_curve

from gramfit.utils.formatting import TextReprMixin, format_number, format_table
from gramfit.utils.typing import Floats, Indices, Mask, MatrixLike, VectorLike


@dataclass(frozen=True, eq=False, repr=False)
class Confusion(TextReprMixin):
    """A confusion matrix. It prints as a table.

    Attributes
    ----------
    labels : tuple of str
        The classes, as text.
    counts : ndarray of shape (n_classes, n_classes)
        ``counts[i, j]`` rows of class ``labels[i]`` were predicted as ``labels[j]``.

    See Also
    --------
    confusion : Compute this record.
    gramfit.report.plot_confusion : Plot it.
    """

    labels: tuple[str, ...]
    counts: Indices

    @property
    def fractions(self) -> Floats:
        """Each count as a fraction of its actual class, of shape (n_classes, n_classes)."""
        return self.counts / np.maximum(self.counts.sum(axis=1, keepdims=True), 1)

    def __str__(self) -> str:
        rows = [[label, *(f"{count:,}" for count in row)] for label, row in zip(self.labels, self.counts, strict=True)]
        return format_table([["actual \\ predicted", *self.labels], *rows])


def confusion(truth: VectorLike, predicted: VectorLike) -> Confusion:
    """Count the rows of each pair of actual and predicted class.

    Parameters
    ----------
    truth : array-like of shape (n_samples,)
        Actual labels.
    predicted : array-like of shape (n_samples,)
        Predicted labels.

    Returns
    -------
    Confusion
        The counts, for the sorted labels that occur in either argument.

    See Also
    --------
    errors : Its result has the held-out `truth` and `predicted`.

    Examples
    --------
    >>> confusion(["cat", "cat", "dog"], ["cat", "dog", "dog"]).counts.tolist()
    [[1, 1], [0, 1]]
    """
    y_true = np.asarray(truth)
    y_pred = np.asarray(predicted)
    if y_true.ndim != 1 or y_true.shape != y_pred.shape:
        raise ValueError(
            f"truth has shape {y_true.shape} and predicted has shape {y_pred.shape}. Pass one of each for every row."
        )
    # scikit-learn rejects some labels, such as non-integer floats, so it gets their codes.
    classes, codes = np.unique(np.append(y_true, y_pred), return_inverse=True)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about a single class, or very many
        counts = confusion_matrix(*np.split(codes, 2), labels=np.arange(len(classes)))
    return Confusion(tuple(map(str, classes)), counts)


class RocCurve(NamedTuple):
    """The ROC curve of one class against the rest, by decreasing threshold.

    Attributes
    ----------
    label : str
        The class, as text.
    false_positive_rate : ndarray of shape (n_thresholds,)
        The fraction of the other classes' rows that are predicted as this class.
    true_positive_rate : ndarray of shape (n_thresholds,)
        The fraction of this class's rows that are predicted as this class.
    area : float
        The area under the curve.
    """

    label: str
    false_positive_rate: Floats
    true_positive_rate: Floats
    area: float


@dataclass(frozen=True, eq=False, repr=False)
class Roc(TextReprMixin):
    """Receiver operating characteristic (ROC) curves. It prints as a table of their areas.

    Attributes
    ----------
    curves : tuple of RocCurve
        One curve for two classes, and otherwise one for each class against the rest.

    See Also
    --------
    roc : Compute this record.
    gramfit.report.plot_roc : Plot it.
    """

    curves: tuple[RocCurve, ...]

    def __str__(self) -> str:
        return format_table([["class", "area"], *([curve.label, format_number(curve.area)] for curve in self.curves)])


def compute_roc_from_scores(class_membership: Mask, scores: Floats, labels: Sequence[str]) -> Roc:
    """Both arrays have shape (row_count, len(labels)). A class with all of the rows, or none, has no curve."""
    curves = []
    for label, is_member, class_scores in zip(labels, class_membership.T, scores.T, strict=True):
        if is_member.any() and not is_member.all():
            false_positive_rate, true_positive_rate, _ = roc_curve(is_member, class_scores)
            area = float(np.trapezoid(true_positive_rate, false_positive_rate))
            curves.append(RocCurve(label, false_positive_rate, true_positive_rate, area))
    return Roc(tuple(curves))


def _compute_class_scores(model: Any, X: MatrixLike) -> Floats:
    """The model may come from any library, so this asks which of scikit-learn's methods it supports."""
    has_pairwise_values = getattr(model, "decision_function_shape", "") == "ovo" and len(model.classes_) > 2
    if hasattr(model, "decision_function") and not has_pairwise_values:
        return np.asarray(model.decision_function(X))
    if has_pairwise_values and not hasattr(model, "predict_proba"):
        raise ValueError("ROC curves need a score for each class. Set decision_function_shape='ovr'.")
    return np.asarray(model.predict_proba(X))


def roc(model: BaseEstimator, X: MatrixLike, y: VectorLike) -> Roc:
    """Compute the ROC curves of a fitted classifier.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `decision_function` or `predict_proba`.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        Rows that the model was not fitted to.
    y : array-like of shape (n_samples,)
        Their labels. At least two of the model's classes must occur.

    Returns
    -------
    Roc
        For two classes the curve of ``model.classes_[1]``, and otherwise one for each class that occurs in `y`.

    See Also
    --------
    confusion : The counts at the model's own threshold.
    """
    if not hasattr(model, "classes_"):
        raise ValueError(f"ROC curves need a fitted classifier, and this {type(model).__name__} has no classes_.")
    scores = _compute_class_scores(model, X)
    labels = np.asarray(y, object)
    if labels.shape != scores.shape[:1]:
        raise ValueError(f"X has {len(scores)} rows and y has shape {labels.shape}. Pass one label for each row.")
    columns = slice(-1, None) if len(model.classes_) == 2 else slice(None)
    classes = np.asarray(model.classes_)[columns]
    class_membership = labels[:, None] == classes.astype(object)
    result = compute_roc_from_scores(
        class_membership, scores.reshape(len(scores), -1)[:, columns], [*map(str, classes)]
    )
    if not result.curves:
        raise ValueError("y must contain two of the model's classes. Pass more rows, labeled as in training.")
    return result
