"""Permutation importance: the increase in error when a column is shuffled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from scipy import sparse, special
from sklearn.base import BaseEstimator

from gramfit.assess.inputs import count_rows, is_classification_estimator, validate_y_true
from gramfit.metrics import compute_losses, get_metric_name
from gramfit.utils.formatting import TextReprMixin, format_number, format_table
from gramfit.utils.progress import ProgressBar
from gramfit.utils.typing import Array, Floats, Indices, Mask, Matrix, MatrixLike, VectorLike
from gramfit.utils.validation import check_positive_integers

_MAX_BATCH_ROWS = 20_000  # for one call of a model


@dataclass(frozen=True, eq=False, repr=False)
class Importance(TextReprMixin):
    """The permutation importance of each column, in decreasing order. It prints as a table.

    Attributes
    ----------
    classifying : bool
        True if the errors are misclassification rates, and False if they are ½·MSE.
    names : tuple of str
        The column names.
    error_increase : ndarray of shape (n_columns,)
        The increase in error when the column is shuffled between the rows.
    confidence_half_width : ndarray of shape (n_columns,)
        Half the width of a 95% confidence interval for `error_increase`, from its variance over the rows.
    error : float
        The error with no column shuffled.
    rows : int
        The number of rows.

    See Also
    --------
    importance : Compute this record.
    gramfit.report.plot_importance : Plot it.
    """

    classifying: bool
    names: tuple[str, ...]
    error_increase: Floats
    confidence_half_width: Floats
    error: float
    rows: int

    @property
    def metric_name(self) -> str:
        """The name of the error: "error rate" or "½·MSE"."""
        return get_metric_name(self.classifying)

    @property
    def is_significant(self) -> Mask:
        """Whether each column's confidence interval lies above zero, of shape (n_columns,)."""
        return self.error_increase > self.confidence_half_width

    def __str__(self) -> str:
        increases = map(format_number, self.error_increase)
        half_widths = map(format_number, self.confidence_half_width)
        rows = zip(self.names, increases, half_widths, strict=True)
        return format_table([["column", f"rise in {self.metric_name}", "±"], *rows])


class PermutationProbe(NamedTuple):
    """A fitted model with held-out rows.

    `predict(name, row_indices, source_indices)` predicts those rows, with the named column taken from the source rows.
    """

    predict: Callable[[str, Indices, Indices], Array]
    y_true: Array


def create_matrix_probe(
    predict: Callable[[Matrix], Array], X: Matrix, y_true: Array, source_columns: Sequence[str]
) -> PermutationProbe:
    """`source_columns` names each feature's column, so that the features of one column are shuffled together."""
    column_names = np.array(source_columns, object)

    def predict_permuted(name: str, row_indices: Indices, source_indices: Indices) -> Array:
        is_permuted = column_names == name
        if sparse.issparse(X):
            unchanged = X[row_indices] @ sparse.diags_array(np.where(is_permuted, 0.0, 1.0))
            permuted = X[source_indices] @ sparse.diags_array(np.where(is_permuted, 1.0, 0.0))
            return predict(unchanged + permuted)
        X_permuted = X[row_indices]
        X_permuted[:, is_permuted] = X[np.ix_(source_indices, is_permuted)]
        return predict(X_permuted)

    return PermutationProbe(predict_permuted, y_true)


def _create_frame_probe(
    model: Any, frame: nw.DataFrame[Any], y_true: Array, source_columns: Sequence[str]
) -> PermutationProbe:
    def predict_permuted(name: str, row_indices: Indices, source_indices: Indices) -> Array:
        permuted_columns = (
            frame.get_column(column)[source_indices]
            for column, source_column in zip(frame.columns, source_columns, strict=True)
            if source_column == name
        )
        return np.asarray(model.predict(frame[row_indices].with_columns(permuted_columns).to_native()))

    return PermutationProbe(predict_permuted, y_true)


def compute_permutation_importance(
    probes: Sequence[PermutationProbe], names: Sequence[str], classifying: bool, repeats: int
) -> Importance:
    """Pool the rows of several probes. All columns get the same permutations, which makes the ranking more stable."""
    rng = np.random.default_rng(0)
    losses_by_probe = []
    increases_by_probe = []
    with ProgressBar("Shuffling columns", len(probes) * len(names), verbose=False) as progress:
        for predict, y_true in probes:
            identity = np.arange(len(y_true))
            losses = compute_losses(y_true, np.asarray(predict(names[0], identity, identity)), classifying)
            row_indices = np.tile(identity, repeats)
            source_indices = np.concatenate([rng.permutation(identity) for _ in range(repeats)])
            batches = np.array_split(np.arange(len(row_indices)), math.ceil(len(row_indices) / _MAX_BATCH_ROWS))
            increases = np.empty((len(names), len(y_true)))
            for column_index, name in enumerate(names):
                y_pred = np.concatenate([predict(name, row_indices[batch], source_indices[batch]) for batch in batches])
                permuted_losses = compute_losses(y_true[row_indices], y_pred, classifying)
                increases[column_index] = permuted_losses.reshape(repeats, -1).mean(axis=0) - losses
                progress.advance(1)
            losses_by_probe.append(losses)
            increases_by_probe.append(increases)
    pooled = np.hstack(increases_by_probe)
    row_count = pooled.shape[1]
    mean_increase = pooled.mean(axis=1)
    half_width = special.stdtrit(row_count - 1, 0.975) * pooled.std(axis=1) / math.sqrt(max(row_count - 1, 1))
    order = np.argsort(-mean_increase, kind="stable")
    return Importance(
        classifying=classifying,
        names=tuple(names[index] for index in order),
        error_increase=mean_increase[order],
        confidence_half_width=half_width[order],
        error=float(np.concatenate(losses_by_probe).mean()),
        rows=row_count,
    )


def _resolve_names(names: Sequence[str] | None, default_names: list[str]) -> list[str]:
    resolved_names = default_names if names is None else list(names)
    if len(resolved_names) != len(default_names):
        raise ValueError(f"Got {len(resolved_names)} names for {len(default_names)} columns. Pass one name for each.")
    return resolved_names


def importance(
    model: BaseEstimator, X: MatrixLike, y: VectorLike, *, names: Sequence[str] | None = None, repeats: int = 10
) -> Importance:
    """Compute how much a fitted model's error increases when each column is shuffled.

    Correlated columns substitute for each other, so each of them may rank low.

    Parameters
    ----------
    model : estimator
        A fitted classifier or regressor.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        At least two rows that the model was not fitted to.
    y : array-like of shape (n_samples,)
        Their targets.
    names : sequence of str of length n_features, default=None
        Column names. Columns with the same name are shuffled together. By default those of a data frame, or
        "x0", "x1" and so on.
    repeats : int, default=10
        The number of permutations of each column.

    Returns
    -------
    Importance
        The increase in error for each distinct name, with a confidence interval.

    See Also
    --------
    gramfit.report.plot_importance : Plot the result.
    """
    classifying = is_classification_estimator(model)
    row_count = count_rows(X)
    if row_count < 2:
        raise ValueError(f"X must have two rows or more to be shuffled. Got {row_count}.")
    check_positive_integers(repeats=repeats)
    y_true = validate_y_true(y, row_count, classifying)
    frame: Any = nw.from_native(X, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        names = _resolve_names(names, [*map(str, frame.columns)])
        probe = _create_frame_probe(model, frame, y_true, names)
    else:
        matrix = sparse.csr_array(X) if sparse.issparse(X) else np.asarray(X).reshape(row_count, -1)
        names = _resolve_names(names, [f"x{index}" for index in range(matrix.shape[1])])
        probe = create_matrix_probe(model.predict, matrix, y_true, names)
    return compute_permutation_importance([probe], list(dict.fromkeys(names)), classifying, repeats)
