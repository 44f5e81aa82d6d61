"""Applies a saved model to a table in chunks, so that memory does not grow with the rows.

An estimator that was saved from Python is first adapted to read tables, as a model of `gramfit fit` does.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier, is_outlier_detector

from gramfit.assess.cross_validation import Errors
from gramfit.estimators.svm.one_class import EnclosingBall
from gramfit.estimators.table_model import (
    EncodingWrapper,
    TableModel,
    align_headerless_table,
    predict_interval_bounds,
    predict_numeric,
    predict_probabilities,
)
from gramfit.io.reader import TableReader
from gramfit.metrics import ErrorAccumulator
from gramfit.parallel.dask import RemoteTask, count_worker_threads, is_on_cluster
from gramfit.preprocessing.column_encoders import NumericColumnEncoder
from gramfit.preprocessing.dataset import create_empty_target_error, create_label_table, create_unlabeled_note
from gramfit.preprocessing.encoders import Encoder, ImputationCounts, MatrixEncoder, TableEncoder
from gramfit.preprocessing.scaling import Scaling, TargetTransform
from gramfit.preprocessing.target import ClassificationTarget, RegressionTarget, Target, find_unlabeled_rows
from gramfit.tables.table import Column, ColumnFormat, IndexedTable, NamedTable, ReadNote, Table
from gramfit.tables.type_inference import FormatTracker
from gramfit.utils.formatting import format_count, format_quoted_list, quote_text
from gramfit.utils.progress import ProgressBar
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Array, Floats, Matrix, MatrixLike
from gramfit.workflow.passes import iterate_row_batches

_OUTLIER_LABELS = (-1, 1)


@dataclass(frozen=True, eq=False)
class AdaptedModel(TableModel):
    """An estimator that predicts its own labels, behind an encoder that only selects and parses columns."""

    inner_encoder: Encoder | None = None  # that of an AutoSVC or AutoSVR, which may also be `encoder`

    def encode(self, X: MatrixLike | Table) -> Matrix:
        if self.inner_encoder is self.encoder:
            return self.encoder.encode(X)
        if self.inner_encoder is not None:
            return self.inner_encoder.encode(self.encoder.encode(X))
        if isinstance(self.encoder, TableEncoder):
            X = self.encoder.parse_columns(X)
            for column in X.columns:
                column.get_finite_numbers()  # raises with the line number, as nothing can impute a missing value
        return self.encoder.encode(X)


def predict_codes_or_values(model: TableModel, X_encoded: Matrix) -> Array:
    """Return indices into `model.target.labels`, or values in the target's units, also for an `AdaptedModel`."""
    estimator = model.estimator
    if isinstance(estimator, EnclosingBall):
        return estimator.distances(X_encoded)
    predictions = predict_numeric(model, X_encoded)
    if isinstance(model, AdaptedModel) and isinstance(model.target, ClassificationTarget):
        return np.searchsorted(estimator.classes_ if is_classifier(estimator) else _OUTLIER_LABELS, predictions)
    return predictions


def get_inner_encoder(model: object) -> Encoder | None:
    return model.get_wrapped_estimator().encoder if isinstance(model, EncodingWrapper) else None


def get_column_names(model: object) -> list[str]:
    """Return the names of the columns that a saved model needs, or an empty list if it has none."""
    encoder = get_inner_encoder(model)
    if isinstance(encoder, TableEncoder):
        return encoder.column_names
    return list(map(str, getattr(model, "feature_names_in_", ())))


def _create_target(estimator: Any, name: str, transform: TargetTransform) -> Target:
    if isinstance(estimator, EnclosingBall):
        return RegressionTarget("distance", ColumnFormat("number"))
    if is_outlier_detector(estimator):
        return ClassificationTarget(name, ColumnFormat("text"), list(map(str, _OUTLIER_LABELS)))
    if is_classifier(estimator):
        return ClassificationTarget(name, ColumnFormat("text"), list(map(str, estimator.classes_)))
    return RegressionTarget(name, ColumnFormat("number"), transform)


def _match_columns(model: Any, table: NamedTable, target_name: str | None) -> tuple[list[str], str]:
    """Return the names of the feature columns, and of the target. Without training names, the order counts."""
    if target_name:
        target_name = table.find_columns([target_name], "which is named as the target")[0].name
    available_names = [column.name for column in table.columns if column.name != target_name]
    feature_names = get_column_names(model)
    if not feature_names:
        feature_count = model.n_features_in_
        max_count = feature_count if target_name else feature_count + 1
        if not feature_count <= len(available_names) <= max_count:
            raise ValueError(
                f"{table.source} has {len(table.columns)} columns, but the model has {feature_count} features without "
                "names. Pass them in their training order, with at most the target after them."
            )
        feature_names = available_names[:feature_count]
    input_names = {column.name for column in table.find_columns(feature_names, "which the model needs")}
    inner_encoder = get_inner_encoder(model)
    if isinstance(inner_encoder, TableEncoder):
        input_names.update(inner_encoder.input_names)
    other_names = [name for name in available_names if name not in input_names]
    return feature_names, target_name or (other_names[0] if len(other_names) == 1 else "prediction")


def adapt_estimator(model: Any, table: Table, target_name: str | None = None) -> AdaptedModel:
    """Wrap the saved estimator `model` so that it reads tables with the columns of `table`. No scaling is added."""
    estimator = model
    inner_encoder = None
    target_transform = TargetTransform()
    if isinstance(model, EncodingWrapper):
        inner_encoder, estimator, target_transform, _ = model.get_wrapped_estimator()

    encoder: Encoder
    if isinstance(table, NamedTable):
        feature_names, target_name = _match_columns(model, table, target_name)
        column_encoders = [NumericColumnEncoder(name, ColumnFormat("number"), np.nan, None) for name in feature_names]
        encoder = TableEncoder(column_encoders, [], feature_names)
    else:
        target_name = "label"
        feature_count = model.n_features_in_
        index_base = inner_encoder.index_base if isinstance(inner_encoder, MatrixEncoder) else 1
        encoder = MatrixEncoder(index_base, False, Scaling.create_identity(feature_count), np.zeros(feature_count))
    if isinstance(inner_encoder, TableEncoder):
        encoder = inner_encoder

    estimator = copy.copy(estimator)
    vars(estimator).pop("feature_names_in_", None)  # the encoder matches the names, and passes it an array
    target = _create_target(estimator, target_name, target_transform)
    return AdaptedModel(encoder, target, estimator, inner_encoder=inner_encoder)


class PredictionRequest(NamedTuple):
    """The outputs that are requested besides the predictions."""

    with_probabilities: bool = False
    interval_level: float | None = None


class Predictions(NamedTuple):
    values: Array  # indices into the target's labels, or values in its units
    probabilities: Floats | None
    interval_bounds: Floats | None


def _predict_batch(model: TableModel, request: PredictionRequest, X: Matrix) -> Predictions:
    probabilities = predict_probabilities(model, X) if request.with_probabilities else None
    bounds = None if request.interval_level is None else predict_interval_bounds(model, X, request.interval_level)
    values = predict_codes_or_values(model, X) if probabilities is None else probabilities.argmax(axis=1)
    return Predictions(values, probabilities, bounds)


def _predict_on_worker(model: TableModel, request: PredictionRequest, X: Matrix) -> Predictions:
    model.estimator.n_jobs = 1
    return _predict_batch(model, request, X)


def _concatenate_predictions(batches: list[Predictions]) -> Predictions:
    probabilities = [batch.probabilities for batch in batches if batch.probabilities is not None]
    bounds = [batch.interval_bounds for batch in batches if batch.interval_bounds is not None]
    return Predictions(
        np.concatenate([batch.values for batch in batches]),
        np.concatenate(probabilities) if probabilities else None,
        np.concatenate(bounds) if bounds else None,
    )


def _zero_unknown_features(table: IndexedTable, encoder: MatrixEncoder) -> IndexedTable:
    matrix = table.matrix.copy()
    known_indices = encoder.feature_indices
    matrix.data[(matrix.indices < known_indices.start) | (matrix.indices >= known_indices.stop)] = 0
    return replace(table, matrix=matrix)


def get_expected_header_names(saved_model: object) -> list[str]:
    """Return the column names that help a `TableReader` to find the header and the sheet."""
    if isinstance(saved_model, TableModel) and saved_model.unnamed:
        return []
    return get_column_names(saved_model)


class TablePredictor:
    """Reads the chunks of one table as a saved model takes them, and predicts locally or on a cluster.

    The constructor reads the first chunk, and `iterate_tables` can be called once.
    """

    def __init__(
        self,
        saved_model: Any,
        reader: TableReader,
        request: PredictionRequest,
        *,
        target_name: str | None = None,
        ignore_extra_features: bool = False,
        n_jobs: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.reader = reader
        self._request = request
        self._ignore_extra_features = ignore_extra_features
        self._format_tracker = FormatTracker()
        self._imputation_counts = ImputationCounts()
        self._remaining_chunks = iter(reader)
        self._pending_chunks = [next(self._remaining_chunks)]

        self.model: TableModel
        if not isinstance(saved_model, TableModel):
            self.model = adapt_estimator(saved_model, self._pending_chunks[0].table, target_name)
        elif target_name:
            self.model = replace(saved_model, target=replace(saved_model.target, name=target_name))
        else:
            self.model = saved_model
        estimator = self.model.estimator
        parameter_names = estimator.get_params(deep=False)
        overrides = {"n_jobs": n_jobs, "verbose": False, "device": device}
        estimator.set_params(**{name: value for name, value in overrides.items() if name in parameter_names})
        self._remote_task = RemoteTask(partial(_predict_on_worker, self.model, request)) if is_on_cluster() else None

    def iterate_tables(self) -> Iterator[Table]:
        """Yield each chunk's table, with all its columns."""
        encoder = self.model.encoder
        with ProgressBar("Predicting", 1, verbose=False) as progress:
            for table, fraction in chain([self._pending_chunks.pop()], self._remaining_chunks):
                if isinstance(table, NamedTable):
                    table = align_headerless_table(self.model, table)
                elif self._ignore_extra_features and isinstance(encoder, MatrixEncoder):
                    table = _zero_unknown_features(table, encoder)
                yield table
                progress.advance(fraction)

    def predict_batches(self, table: Table) -> Iterator[tuple[slice, Predictions]]:
        """Yield the predictions for consecutive slices of the rows of `table`."""
        encoder = self.model.encoder
        if isinstance(encoder, TableEncoder):
            table = encoder.parse_columns(table, self._format_tracker)
            self._imputation_counts.add_table(encoder, table)
        for row_slice, features in iterate_row_batches(table, encoder):
            yield row_slice, self._predict_encoded(self.model.encode(features))

    def _predict_encoded(self, X: Matrix) -> Predictions:
        if self._remote_task is None:
            return _predict_batch(self.model, self._request, X)
        rows_per_task = math.ceil(X.shape[0] / max(count_worker_threads(), 1))
        batches = [X[row_slice] for row_slice in generate_slices(X.shape[0], rows_per_task)]
        return _concatenate_predictions(self._remote_task.map_items(batches))

    def parse_target(self, table: Table) -> Column:
        """Return the column of true values, parsed as in training. Labels are parsed as text."""
        target = self.model.target
        if isinstance(table, NamedTable):
            columns = table.find_columns([target.name], "which holds the values to compare with")
        else:
            table = create_label_table(table)
            columns = list(table.columns)
        column_format = target.format
        if isinstance(target, ClassificationTarget):
            code_tokens = tuple(f"{code:g}" for code in column_format.missing_codes)
            column_format = ColumnFormat("text", missing_tokens=column_format.missing_tokens + code_tokens)
        return self._format_tracker.parse_columns(table, columns, [column_format])[0]

    def create_notes(self) -> list[str]:
        """Return what was unusual about the file or the model's columns, once all chunks have been read."""
        notes: list[ReadNote] = [note for note in self.reader.notes if not note.is_routine]
        return [note.message for note in [*notes, *self._imputation_counts.create_notes()]]


class Evaluation(NamedTuple):
    errors: Errors  # there are no training rows, so `training` repeats `test`
    notes: list[str]


def _summarize_errors(accumulator: ErrorAccumulator) -> Errors:
    summary = accumulator.summarize_errors()
    no_rows = np.empty(0, np.intp)
    return Errors(
        classifying=accumulator.is_classification,
        training=summary.test,
        test=summary.test,
        generalisation=summary.generalization,
        baseline=summary.baseline,
        gain=summary.gain,
        method="all rows",
        tested=no_rows,
        truth=no_rows,
        predicted=no_rows,
        notes=(),
    )


def evaluate_model(predictor: TablePredictor) -> Evaluation:
    """Score the predictor's model on the rows that have a target. A label that training lacked counts as an error."""
    target = predictor.model.target
    labels = target.labels if isinstance(target, ClassificationTarget) else []
    accumulator = ErrorAccumulator(len(labels))
    first_unlabeled_location = None
    first_unknown_label = None
    unknown_label_count = 0
    column_name = target.name
    for table in predictor.iterate_tables():
        column = predictor.parse_target(table)
        column_name = column.name
        unlabeled_mask = find_unlabeled_rows(column, target.task)
        if unlabeled_mask.any():
            first_unlabeled_location = first_unlabeled_location or column.get_location(int(unlabeled_mask.argmax()))
            if unlabeled_mask.all():
                continue
            labeled_indices = np.flatnonzero(~unlabeled_mask)
            table = table.select_rows(labeled_indices)
            column = column.select_rows(labeled_indices)
        y_pred = np.concatenate([predictions.values for _, predictions in predictor.predict_batches(table)])
        if y_pred.size != len(table):
            raise ValueError(
                "This model predicts several targets, and evaluate scores one. Use its score method in Python."
            )
        y_true: Array = target.encode(column) if labels else column.numbers
        if labels and (unknown_mask := y_true < 0).any():
            unknown_label_count += int(unknown_mask.sum())
            if first_unknown_label is None:
                first_unknown_label = column.get_text(int(unknown_mask.argmax()))
        accumulator.add_chunk(y_true, np.ravel(y_pred))
    if not accumulator.row_count:
        raise create_empty_target_error(predictor.reader.source, column_name)

    notes = predictor.create_notes()
    if first_unlabeled_location is not None:
        unlabeled_count = predictor.reader.row_count - accumulator.row_count
        note = create_unlabeled_note(unlabeled_count, column_name, first_unlabeled_location, predictor.reader.source)
        notes.append(note.message)
    if first_unknown_label is not None:
        notes.append(
            f"Counted {format_count(unknown_label_count, 'row')} as wrong, as training had no label like "
            f"{quote_text(first_unknown_label)}. The model's labels are {format_quoted_list(labels)}."
        )
    return Evaluation(_summarize_errors(accumulator), notes)
