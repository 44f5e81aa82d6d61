"""`TableModel`, which combines an estimator with its encoders, and `unwrap_estimator`, which removes any wrapper."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gramfit.exceptions import Message, Remedy
from gramfit.parallel.partitions import support_dask_input
from gramfit.preprocessing.scaling import TargetTransform
from gramfit.preprocessing.target import ClassificationTarget
from gramfit.solvers.certificate import ApproximateCertificate, Certificate
from gramfit.tables.table import NamedTable
from gramfit.utils.formatting import format_linear_function

if TYPE_CHECKING:
    from gramfit.preprocessing.encoders import Encoder
    from gramfit.preprocessing.target import Target
    from gramfit.tables.table import Table
    from gramfit.utils.typing import Array, Floats, Matrix, MatrixLike

_EQUATION_DIGITS = 6
_IDENTITY_TRANSFORM = TargetTransform()


class WrappedEstimator(NamedTuple):
    """The contents of an `EncodingWrapper`."""

    encoder: Encoder
    estimator: Any
    target_transform: TargetTransform = _IDENTITY_TRANSFORM
    class_labels: Array | None = None  # the labels of `estimator.classes_`, if those are codes


class EncodingWrapper:
    """Mixin for a model that encodes raw rows for an inner, tuned estimator."""

    def get_wrapped_estimator(self) -> WrappedEstimator:
        """Return the inner estimator, with its encoder and target transform."""
        raise NotImplementedError

    def encode(self, X: MatrixLike | Table) -> Matrix:
        """Return the raw rows `X` as the inner estimator's features."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class TableModel(EncodingWrapper):
    """A fitted estimator that takes raw table rows, and predicts in the table's own labels or units.

    `gramfit fit` saves one, and :func:`gramfit.load` returns it. A data frame's columns are matched by name, and an
    array's by their order in training.

    Parameters
    ----------
    encoder : TableEncoder or MatrixEncoder
        Converts raw rows to features. It has `feature_names`, and `decisions`, which describe how each column
        is encoded.
    target : ClassificationTarget or RegressionTarget
        The predicted column. It has a `name` and a `task`, and either `labels` or `shift` and `scale`.
    estimator : SVC, SVR, LinearNeuron, NystroemSVC, NystroemSVR or NystroemRidge
        The estimator, fitted on the encoded features and the encoded target.
    unnamed : int, default=0
        The number of columns in the training file if it had no header, and otherwise 0.
    about : sequence of str, default=()
        Sentences that describe how the model was selected and how it scored.

    See Also
    --------
    AutoSVC : Encodes, tunes and fits a classifier from Python.
    AutoSVR : Encodes, tunes and fits a regressor from Python.
    """

    encoder: Encoder
    target: Target
    estimator: Any
    unnamed: int = 0
    about: Sequence[str] = ()

    @property
    def certificate_(self) -> Certificate:
        """The optimality certificate of `estimator`."""
        certificate: Certificate = self.estimator.certificate_
        return certificate

    @property
    def is_approximate(self) -> bool:
        """Whether `estimator` is a Nyström model."""
        return isinstance(self.certificate_, ApproximateCertificate)

    def get_wrapped_estimator(self) -> WrappedEstimator:
        """Return the inner estimator, with its encoder and target transform.

        Returns
        -------
        WrappedEstimator
            A named tuple of `encoder`, `estimator`, `target_transform` and `class_labels`.
        """
        if isinstance(self.target, ClassificationTarget):
            class_labels = self.target.decode(self.estimator.classes_)
            return WrappedEstimator(self.encoder, self.estimator, class_labels=class_labels)
        return WrappedEstimator(self.encoder, self.estimator, self.target.transform)

    def encode(self, X: MatrixLike | Table) -> Matrix:
        """Convert raw rows to the features that `estimator` takes.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_columns)
            Raw rows.

        Returns
        -------
        ndarray or sparse matrix of shape (n_samples, n_features)
            The features named by `encoder.feature_names`.
        """
        return self.encoder.encode(align_headerless_table(self, X) if isinstance(X, NamedTable) else X)

    @support_dask_input
    def predict(self, X: MatrixLike | Table) -> Array:
        """Predict the target of each row.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_columns)
            Raw rows. A Dask collection gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples,)
            Class labels, or values in the target's units.
        """
        return self.target.decode(self.estimator.predict(self.encode(X)))

    @support_dask_input
    def predict_proba(self, X: MatrixLike | Table) -> Floats:
        """Predict the probability of each class.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_columns)
            Raw rows. A Dask collection gives a lazy result.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities, in the order of `target.labels`.

        Raises
        ------
        ValueError
            If the model is a regressor, or was fitted without calibration.
        """
        return predict_probabilities(self, self.encode(X))

    @support_dask_input
    def predict_interval(self, X: MatrixLike | Table, level: float = 0.95) -> Floats:
        """Compute a prediction interval for each row.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_columns)
            Raw rows. A Dask collection gives a lazy result.
        level : float, default=0.95
            The probability that an interval contains the target. Must be in (0, 1).

        Returns
        -------
        ndarray of shape (n_samples, 2)
            Lower and upper bounds, in the target's units.

        Raises
        ------
        ValueError
            If the model is a classifier or a `NystroemRidge`, or was fitted without calibration.
        """
        return predict_interval_bounds(self, self.encode(X), level)

    def compute_linear_terms(self) -> tuple[float, Floats] | None:
        """Return the intercept and the coefficients in the table's own units.

        Returns
        -------
        tuple of (float, ndarray of shape (n_features,)) or None
            None if the model is not a single linear function.
        """
        # As in scikit-learn, only an estimator with a linear kernel has `coef_`.
        encoded_coef = getattr(self.estimator, "coef_", None)
        if encoded_coef is None or np.size(self.estimator.intercept_) != 1:
            return None
        scaling = self.encoder.scaling
        coef = np.ravel(encoded_coef.toarray() if sparse.issparse(encoded_coef) else encoded_coef) / scaling.scale
        intercept = float(np.ravel(self.estimator.intercept_)[0] - coef @ scaling.shift)
        if isinstance(self.target, ClassificationTarget):
            return intercept, coef
        return intercept * self.target.scale + self.target.shift, coef * self.target.scale

    def equation(self) -> str | None:
        """Return the model as a formula in the table's own units.

        Returns
        -------
        str or None
            None if the model is not a single linear function.
        """
        terms = self.compute_linear_terms()
        if terms is None:
            return None
        names = [f"[{name}]" if "=" in name else name for name in self.encoder.feature_names]
        function = format_linear_function(*terms, names, _EQUATION_DIGITS)
        if isinstance(self.target, ClassificationTarget):
            return f"{self.target.name} leans to {self.target.labels[-1]} where 0 < {function}"
        return f"{self.target.name} = {function}"


def align_headerless_table(model: TableModel, table: NamedTable) -> NamedTable:
    """Renumber the columns of a table without a header, if it lacks the target column that training had."""
    column_count = len(table.columns)
    if table.has_header or model.unnamed in (0, column_count):
        return table
    if column_count != model.unnamed - 1:
        raise ValueError(
            f"{table.source} has {column_count} columns without names, but the training file had {model.unnamed}. "
            "Pass the same columns in the same order, with or without the target."
        )
    training_names = (f"column {index + 1}" for index in range(model.unnamed))
    names = [name for name in training_names if name != model.target.name]
    columns = [replace(column, name=name) for column, name in zip(table.columns, names, strict=True)]
    return replace(table, columns=columns, has_header=True)


def predict_numeric(model: TableModel, X_encoded: Matrix) -> Array:
    """Return indices into `model.target.labels`, or values in the target's units."""
    predictions: Array = model.estimator.predict(X_encoded)
    return predictions if isinstance(model.target, ClassificationTarget) else model.target.decode(predictions)


def predict_probabilities(model: TableModel, X_encoded: Matrix) -> Floats:
    """Return one column of probabilities for each of `model.target.labels`."""
    if not isinstance(model.target, ClassificationTarget):
        raise ValueError("This model is a regressor, so it has no probabilities. Request intervals instead.")
    if not hasattr(model.estimator, "predict_proba"):
        statement = "This model was fitted without probabilities."
        raise ValueError(Message(statement, Remedy.FIT_WITH_PROBABILITIES, "Fit it again with probability=True."))
    probabilities: Floats = model.estimator.predict_proba(X_encoded)
    class_count = len(model.target.labels)
    if probabilities.shape[1] == class_count:
        return probabilities
    padded = np.zeros((len(probabilities), class_count))  # the training rows lacked some classes
    padded[:, model.estimator.classes_] = probabilities
    return padded


def predict_interval_bounds(model: TableModel, X_encoded: Matrix, level: float) -> Floats:
    """Return the bounds of prediction intervals with coverage `level`, in the target's units."""
    from gramfit.estimators.nystroem.estimators import NystroemRidge

    if isinstance(model.target, ClassificationTarget):
        raise ValueError("This model is a classifier, so it has no intervals. Request probabilities instead.")
    estimator = model.estimator
    if isinstance(estimator, NystroemRidge):
        statement = "Nyström ridge regression has no intervals."
        raise ValueError(Message(statement, Remedy.FIT_NYSTROEM_SVR, "Fit a NystroemSVR with intervals=True."))
    if not (hasattr(estimator, "predict_interval") and getattr(estimator, "intervals", True)):
        statement = "This model was fitted without intervals."
        raise ValueError(Message(statement, Remedy.FIT_WITH_INTERVALS, "Fit it again with intervals=True."))
    return model.target.decode(estimator.predict_interval(X_encoded, level))


@dataclass(frozen=True, eq=False)
class UnwrappedEstimator:
    """The innermost estimator of a model, and what its wrappers do to X and y."""

    estimator: Any
    steps: tuple[Any, ...] = ()  # outermost first: scikit-learn transformers and `EncodingWrapper`s
    target_transform: TargetTransform = _IDENTITY_TRANSFORM
    class_labels: Array | None = None  # the labels of `estimator.classes_`, if those are codes
    is_tuned: bool = False  # whether its hyperparameters were chosen on the training rows

    def encode(self, X: Any) -> Any:
        """Return the outermost model's input `X` as `estimator` takes it."""
        for step in self.steps:
            X = step.encode(X) if isinstance(step, EncodingWrapper) else step.transform(X)
        return X


def unwrap_estimator(model: object) -> UnwrappedEstimator:
    """Remove every `TableModel`, pipeline and search from around a fitted estimator, whose type is not checked."""
    from sklearn.pipeline import Pipeline  # imported late, as it loads much of scikit-learn

    if isinstance(model, UnwrappedEstimator):
        return model
    if isinstance(model, Pipeline):
        active_steps = [step for _, step in model.steps if step is not None and step != "passthrough"]
        inner = unwrap_estimator(active_steps[-1] if active_steps else None)
        return replace(inner, steps=(*active_steps[:-1], *inner.steps))
    if isinstance(model, BaseEstimator) and hasattr(model, "fit"):
        check_is_fitted(model)
    if isinstance(model, EncodingWrapper):
        wrapped = model.get_wrapped_estimator()
        inner = unwrap_estimator(wrapped.estimator)
        outer_transform = wrapped.target_transform
        target_transform = TargetTransform(
            shift=outer_transform.shift + outer_transform.scale * inner.target_transform.shift,
            scale=outer_transform.scale * inner.target_transform.scale,
        )
        steps = (model, *inner.steps)
        return UnwrappedEstimator(inner.estimator, steps, target_transform, wrapped.class_labels, is_tuned=True)
    # scikit-learn's searches have no public base class. This attribute is their documented protocol.
    best_estimator = getattr(model, "best_estimator_", None)
    if best_estimator is not None:
        return replace(unwrap_estimator(best_estimator), is_tuned=True)
    return UnwrappedEstimator(model)
