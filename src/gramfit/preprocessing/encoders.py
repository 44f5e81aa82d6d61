"""Encoding of tables, arrays and sparse matrices as features.

Polars is imported only when a table is parsed, so arrays are encoded, and encoders saved and loaded, without it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse

from gramfit.exceptions import Message, Remedy
from gramfit.preprocessing.column_checks import find_drop_reasons
from gramfit.preprocessing.column_encoders import ColumnEncoder, NumericColumnEncoder, OneHotColumnEncoder
from gramfit.preprocessing.scaling import KERNEL_POLICY, EncodingPolicy, Scaling, compute_mean_and_std
from gramfit.preprocessing.statistics import (
    CategoryStatistics,
    ColumnStatistics,
    NumericStatistics,
    compute_column_statistics,
)
from gramfit.tables.table import Column, IndexedTable, NamedTable, NoteKind, ReadNote, Table, pad_csr_columns
from gramfit.utils.formatting import format_count, format_list, format_quoted_list, quote_text
from gramfit.utils.typing import Array, Floats, Matrix, MatrixLike
from gramfit.utils.validation import validate_encoder_input

if TYPE_CHECKING:
    from gramfit.tables.type_inference import FormatTracker

_BLOCK_VALUES = 2**17  # encoded at a time, so that they stay in the CPU cache
_MIN_BLOCK_ROWS = 1024
_MAX_DENSE_CATEGORIES = 50
_MIN_MISSING_FOR_INDICATOR = 10

_MIN_DENSE_FRACTION = 0.25  # of nonzeros, from which standardized sparse input becomes dense


def get_max_dense_features(column_count: int) -> int:
    """Return the number of features above which `column_count` columns are encoded as a sparse matrix."""
    return max(256, 10 * column_count)


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """Finds its columns by name, parses them as in training, and encodes each as features.

    Attributes
    ----------
    column_encoders : sequence of NumericColumnEncoder or OneHotColumnEncoder
        One encoder for each column that is used.
    decisions : list of str
        What was done with the columns, in sentences.
    input_names : sequence of str
        All columns of the training table in their order, including the dropped ones.
    """

    column_encoders: Sequence[ColumnEncoder]
    decisions: list[str]
    input_names: Sequence[str]

    @classmethod
    def fit(
        cls,
        table: NamedTable,
        weights: Floats | None = None,
        policy: EncodingPolicy = KERNEL_POLICY,
        keep: Collection[str] = (),
    ) -> Self:
        """Fit an encoder to a parsed table. The columns in `keep` are used even if they seem to be identifiers."""
        drop_reasons = find_drop_reasons(table, keep)
        columns = [column for column in table.columns if not drop_reasons[column.name]]
        statistics = [compute_column_statistics(column, weights) for column in columns]
        return cls.from_statistics(replace(table, columns=columns), statistics, drop_reasons, policy, keep)

    @classmethod
    def from_statistics(
        cls,
        sample: NamedTable,
        statistics: Sequence[ColumnStatistics],
        drop_reasons: Mapping[str, str | None],
        policy: EncodingPolicy,
        keep: Collection[str] = (),
    ) -> Self:
        """Fit an encoder to `statistics`. `sample` has some of their rows, in the columns without a drop reason."""
        drop_reasons = dict(drop_reasons)
        encoders: list[ColumnEncoder] = []
        missing_counts: dict[str, int] = {}
        indicator_hashes: set[int] = set()
        for column, column_statistics in zip(sample.columns, statistics, strict=True):
            is_requested = column.name in keep
            encoder: ColumnEncoder
            if isinstance(column_statistics, CategoryStatistics):
                encoder = OneHotColumnEncoder.from_statistics(column, column_statistics, policy)
                is_used = bool(encoder.feature_names) and (is_requested or len(encoder.labels) > 1)
            else:
                encoder = _create_numeric_encoder(column, column_statistics, policy, indicator_hashes, is_requested)
                is_used = bool(encoder.feature_names)
                if is_used and column_statistics.missing_count:
                    missing_counts[column.name] = column_statistics.missing_count
            if is_used:
                encoders.append(encoder)
            else:
                drop_reasons[column.name] = "no values" if column_statistics.is_empty else "one value only"
        if not encoders:
            raise create_no_features_error(sample.source, drop_reasons)
        decisions = [*_describe_dropped_columns(drop_reasons), *_describe_encoders(encoders, missing_counts)]
        return cls(encoders, decisions, list(drop_reasons))

    @cached_property
    def column_names(self) -> list[str]:
        """The names of the columns that `encode` needs."""
        return [encoder.name for encoder in self.column_encoders]

    @cached_property
    def feature_names(self) -> list[str]:
        """The name of each column of the encoded matrix."""
        return [name for encoder in self.column_encoders for name in encoder.feature_names]

    @cached_property
    def feature_sources(self) -> list[str]:
        """For each feature, the name of the column that it comes from."""
        return [encoder.name for encoder in self.column_encoders for _ in encoder.feature_names]

    @cached_property
    def scaling(self) -> Scaling:
        """The map from each feature's value in the table's units to its encoded value."""
        scaling = Scaling.create_identity(len(self.feature_names))
        feature_index = 0
        for encoder in self.column_encoders:
            if isinstance(encoder, NumericColumnEncoder) and encoder.has_value_feature and encoder.scale:
                scaling.shift[feature_index] = encoder.mean
                scaling.scale[feature_index] = encoder.scale
            feature_index += len(encoder.feature_names)
        return scaling

    def parse_columns(self, X: MatrixLike | Table, tracker: FormatTracker | None = None) -> NamedTable:
        """Return the needed columns, parsed as in training. The chunks of one file share a `tracker`."""
        from gramfit.tables import type_inference

        table = X if isinstance(X, NamedTable) else self._convert_to_table(X)
        columns = table.find_columns(self.column_names, "which the model needs")
        parse = type_inference.parse_columns if tracker is None else tracker.parse_columns
        training_formats = [encoder.format for encoder in self.column_encoders]
        return replace(table, columns=parse(table, columns, training_formats), has_header=True)

    def _convert_to_table(self, X: Any) -> NamedTable:
        from gramfit.tables import conversion

        if isinstance(X, IndexedTable):
            raise ValueError(
                f"{X.source} is LIBSVM text, but the model was fitted on named columns. "
                f"Pass a table with the columns {format_quoted_list(self.column_names)}."
            )
        if hasattr(X, "columns"):
            return conversion.convert_frame(X)
        shape = X.shape if hasattr(X, "shape") else np.shape(X)
        has_only_used_columns = shape[-1:] == (len(self.column_names),)
        return conversion.convert_array(X, self.column_names if has_only_used_columns else self.input_names)

    def encode(self, X: MatrixLike | Table) -> Matrix:
        """Encode raw rows.

        Parameters
        ----------
        X : data frame or array-like of shape (n_samples, n_columns)
            The columns of a data frame are matched by name. An array has either all training columns or only
            `column_names`, in their training order.

        Returns
        -------
        ndarray or CSR array of shape (n_samples, n_features)
            The features. They are sparse if there are many categories.
        """
        columns = self.parse_columns(X).columns
        encoders = self.column_encoders
        column_values = [encoder.extract_values(column) for encoder, column in zip(encoders, columns, strict=True)]
        if len(self.feature_names) <= get_max_dense_features(len(encoders)):
            return _encode_dense(encoders, column_values)
        blocks = [_encode_sparse(encoder, values) for encoder, values in zip(encoders, column_values, strict=True)]
        return sparse.hstack(blocks, format="csr")


def _create_numeric_encoder(
    sample: Column,
    statistics: NumericStatistics,
    policy: EncodingPolicy,
    indicator_hashes: set[int],
    is_requested: bool,
) -> NumericColumnEncoder:
    """Columns that are missing in the same rows share one indicator. `indicator_hashes` records those rows."""
    encoder = NumericColumnEncoder.from_statistics(sample, statistics, policy)
    min_missing_count = _MIN_MISSING_FOR_INDICATOR if encoder.feature_names else 1
    is_informative = statistics.missing_count >= min_missing_count and statistics.count > 0
    if is_informative and statistics.missing_hash not in indicator_hashes:
        indicator_hashes.add(statistics.missing_hash)
        encoder = replace(encoder, has_missing_indicator=True)
    if is_requested and not encoder.feature_names:
        encoder = replace(encoder, has_value_feature=True)
    return encoder


def _encode_dense(encoders: Sequence[ColumnEncoder], column_values: Sequence[Array]) -> Floats:
    row_count = len(column_values[0])
    feature_count = sum(len(encoder.feature_names) for encoder in encoders)
    block_rows = min(max(_BLOCK_VALUES // feature_count, _MIN_BLOCK_ROWS), row_count)
    X = np.empty((row_count, feature_count))
    buffer = np.empty((feature_count, block_rows))  # transposed, so that each feature is contiguous
    for row_start in range(0, row_count, block_rows):
        rows = slice(row_start, row_start + block_rows)
        block = buffer[:, : row_count - row_start]
        feature_start = 0
        for encoder, values in zip(encoders, column_values, strict=True):
            feature_stop = feature_start + len(encoder.feature_names)
            encoder.write_features(values[rows], block[feature_start:feature_stop])
            feature_start = feature_stop
        X[rows] = block.T
    return X


def _encode_sparse(encoder: ColumnEncoder, values: Array) -> sparse.csr_array:
    if isinstance(encoder, OneHotColumnEncoder) and len(encoder.feature_names) > _MAX_DENSE_CATEGORIES:
        return encoder.create_sparse_features(values)
    return sparse.csr_array(_encode_dense([encoder], [values]))


def create_no_features_error(source: str, drop_reasons: Mapping[str, str | None]) -> ValueError:
    statement = " ".join([f"{source} has no column to predict from.", *_describe_dropped_columns(drop_reasons)])
    return ValueError(Message(statement, Remedy.SELECT_FEATURES, "Add columns that vary."))


def _format_column_counts(counts: Mapping[str, int], max_count: int = 12) -> str:
    return format_list((f"{quote_text(name)} ({count:,})" for name, count in counts.items()), max_count)


def _describe_dropped_columns(drop_reasons: Mapping[str, str | None]) -> Iterator[str]:
    for reason in dict.fromkeys(filter(None, drop_reasons.values())):
        names = [name for name, column_reason in drop_reasons.items() if column_reason == reason]
        yield f"Left out {format_quoted_list(names, 8)}: {reason}."


def _describe_encoders(encoders: Sequence[ColumnEncoder], missing_counts: Mapping[str, int]) -> Iterator[str]:
    label_counts = {
        encoder.name: len(encoder.labels) for encoder in encoders if isinstance(encoder, OneHotColumnEncoder)
    }
    if label_counts:
        yield f"As categories: {_format_column_counts(label_counts)}."
    numeric_encoders = [encoder for encoder in encoders if isinstance(encoder, NumericColumnEncoder)]
    if boolean_names := [encoder.name for encoder in numeric_encoders if encoder.format.kind == "boolean"]:
        yield f"As true or false: {format_quoted_list(boolean_names)}."
    for encoder in numeric_encoders:
        if encoder.format.kind in ("date", "time"):
            features = ["a trend"] if encoder.has_value_feature else []
            features += [f"the time of {cycle}" for cycle in encoder.cycles]
            description = ", ".join(features) or "its absence"
            yield f"As a {encoder.format.kind}: {quote_text(encoder.name)}, which gives {description}."
    if missing_counts:
        yield f"Missing values take the column's mean: {_format_column_counts(missing_counts, 8)}."
    if indicator_names := [encoder.name for encoder in numeric_encoders if encoder.has_missing_indicator]:
        yield f"Being missing is a feature too, for {format_quoted_list(indicator_names, 8)}."


@dataclass
class ImputationCounts:
    """The numbers of missing values and unseen categories in new rows, by column name."""

    missing_counts: Counter[str] = field(default_factory=Counter)
    unseen_counts: Counter[str] = field(default_factory=Counter)
    unseen_examples: dict[str, str] = field(default_factory=dict)

    def add_table(self, encoder: TableEncoder, table: NamedTable) -> None:
        """`table` is the result of `encoder.parse_columns`."""
        for column_encoder, column in zip(encoder.column_encoders, table.columns, strict=True):
            name = column_encoder.name
            if isinstance(column_encoder, NumericColumnEncoder):
                self.missing_counts[name] += int(np.count_nonzero(np.isnan(column.numbers)))
            elif (unseen_mask := column_encoder.extract_values(column) < 0).any():
                self.unseen_counts[name] += int(unseen_mask.sum())
                self.unseen_examples.setdefault(name, column.get_text(int(unseen_mask.argmax())))

    def create_notes(self) -> list[ReadNote]:
        notes = []
        for name, count in self.unseen_counts.items():
            message = (
                f"{quote_text(name)} has a category that training lacked, such as "
                f"{quote_text(self.unseen_examples[name])}, in {format_count(count, 'row')}. "
                "It counts as an average one."
            )
            notes.append(ReadNote(NoteKind.UNSEEN_CATEGORY, message, count))
        if missing_counts := +self.missing_counts:  # without the zeros
            message = f"Missing values took their training means: {_format_column_counts(missing_counts, 6)}."
            notes.append(ReadNote(NoteKind.IMPUTED_VALUES, message, missing_counts.total()))
        return notes


@dataclass(frozen=True, eq=False)
class MatrixEncoder:
    """Encodes numbered features: standardized or, if they are mostly zeros, sparse with a range of 1.

    Attributes
    ----------
    index_base : {0, 1}
        The index of the first feature in LIBSVM text.
    is_dense : bool
        Whether `encode` returns a dense array.
    scaling : Scaling
        The map from each feature to its encoded value.
    means : ndarray of shape (n_features,)
        The values that replace NaN.
    decisions : list of str
        What is done with the features, in sentences.
    """

    index_base: int
    is_dense: bool
    scaling: Scaling
    means: Floats
    decisions: list[str] = field(default_factory=list)

    @classmethod
    def fit(
        cls, X: MatrixLike | IndexedTable, weights: Floats | None = None, policy: EncodingPolicy = KERNEL_POLICY
    ) -> Self:
        """Fit an encoder to numeric rows."""
        index_base = 1
        if isinstance(X, IndexedTable):
            if X.matrix.shape[1] <= X.index_base:
                raise ValueError(f"{X.source} has labels but no features. Write each line as: label 1:value 2:value")
            index_base = X.index_base
            X = X.matrix[:, index_base:]
        matrix = validate_encoder_input(X)
        if weights is not None and not weights.all():
            matrix = matrix[np.flatnonzero(weights)]
            weights = weights[weights > 0]
        if not isinstance(matrix, np.ndarray):
            row_count, feature_count = matrix.shape
            is_mostly_zero = np.count_nonzero(matrix.data) < _MIN_DENSE_FRACTION * row_count * feature_count
            if is_mostly_zero or not policy.standardize:
                return cls._fit_sparse(matrix, policy, index_base)
            matrix = matrix.toarray()
        means, stds = compute_mean_and_std(matrix, weights)
        scaling = Scaling.from_moments(means, stds) if policy.standardize else Scaling.create_identity(len(means))
        decisions = ["Scaled each feature to mean 0 and standard deviation 1."] if policy.standardize else []
        if np.isnan(matrix).any():
            decisions.append("NaN takes its feature's mean.")
        return cls(index_base, True, scaling, means, decisions)

    @classmethod
    def _fit_sparse(cls, X: sparse.csr_array, policy: EncodingPolicy, index_base: int) -> Self:
        feature_count = X.shape[1]
        scaling = Scaling.fit_sparse(X) if policy.standardize else Scaling.create_identity(feature_count)
        is_identity = (scaling.scale == 1).all() and not scaling.shift.any()
        decisions = [] if is_identity else ["Scaled each feature to a range of 1, which keeps the zeros."]
        return cls(index_base, False, scaling, np.zeros(feature_count), decisions)

    @property
    def feature_indices(self) -> range:
        """The indices of the features in LIBSVM text."""
        return range(self.index_base, self.index_base + len(self.means))

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of the encoded matrix."""
        return [f"x{index}" for index in self.feature_indices]

    def encode(self, X: MatrixLike | Table) -> Matrix:
        """Impute and scale raw rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows in their original units. A dense array may contain NaN.

        Returns
        -------
        ndarray or CSR array of shape (n_samples, n_features)
            The features, dense if `is_dense`.
        """
        if isinstance(X, NamedTable):
            raise ValueError(
                f"{X.source} has named columns, but the model was fitted on LIBSVM text. "
                f"Pass LIBSVM text with the features {self.index_base} to {self.feature_indices[-1]}."
            )
        matrix = validate_encoder_input(self._select_known_features(X) if isinstance(X, IndexedTable) else X)
        if matrix.shape[1] != len(self.means):
            raise ValueError(
                f"X has {matrix.shape[1]} features, but the model is expecting {len(self.means)} features."
            )
        if isinstance(matrix, np.ndarray):
            if (missing_mask := np.isnan(matrix)).any():
                matrix = np.where(missing_mask, self.means, matrix)
            return self.scaling.apply(matrix if self.is_dense else sparse.csr_array(matrix))
        return self.scaling.apply(matrix.toarray() if self.is_dense else matrix)

    def _select_known_features(self, table: IndexedTable) -> Matrix:
        X = table.matrix
        start = self.feature_indices.start
        stop = self.feature_indices.stop
        unknown_entries = np.flatnonzero(((X.indices < start) | (X.indices >= stop)) & (X.data != 0))
        if len(unknown_entries):
            first_entry = int(unknown_entries[0])
            row_index = int(np.searchsorted(X.indptr, first_entry, side="right")) - 1
            statement = (
                f"{table.get_location(row_index)}: feature {X.indices[first_entry]} is unknown "
                f"to the model, which has the features {start} to {stop - 1}."
            )
            raise ValueError(Message(statement, Remedy.IGNORE_EXTRA_FEATURES, "Check the file."))
        return pad_csr_columns(X, stop)[:, start:stop]


type Encoder = MatrixEncoder | TableEncoder


def _fit_table_encoder(
    X: Any, weights: Floats | None, policy: EncodingPolicy, keep: Collection[str] | None
) -> TableEncoder:
    from gramfit.tables.conversion import convert_array, convert_frame
    from gramfit.tables.type_inference import parse_table

    if not isinstance(X, NamedTable):
        X = convert_array(X) if isinstance(X, np.ndarray) else convert_frame(X)
    table = parse_table(X)
    if weights is not None and not weights.all():
        table = table.select_rows(np.flatnonzero(weights))
        weights = weights[weights > 0]
    if keep is None:
        keep = () if policy.standardize else {column.name for column in table.columns if column.format.kind == "number"}
    encoder = TableEncoder.fit(table, weights, policy, keep)
    parsing_notes = [str(note) for note in table.notes[len(X.notes) :]]
    return replace(encoder, decisions=[*parsing_notes, *encoder.decisions])


def fit_encoder(
    X: MatrixLike | Table,
    weights: Floats | None = None,
    policy: EncodingPolicy = KERNEL_POLICY,
    keep: Collection[str] | None = None,
) -> Encoder:
    """Fit the encoder for an array, a sparse matrix, a data frame or a table.

    A weight counts copies of its row. The columns in `keep` are used even if they seem to be identifiers. By default
    those are none or, if `policy` does not standardize, all numeric columns.

    >>> fit_encoder([[1.0, 10.0], [3.0, 30.0]]).encode([[3.0, 20.0]])
    array([[1., 0.]])
    """
    if isinstance(X, NamedTable) or hasattr(X, "columns"):
        return _fit_table_encoder(X, weights, policy, keep)
    if isinstance(X, IndexedTable) or sparse.issparse(X):
        return MatrixEncoder.fit(X, weights, policy)
    array = np.asarray(X)
    if array.dtype.kind in "OUT":
        return _fit_table_encoder(array, weights, policy, keep)
    return MatrixEncoder.fit(array, weights, policy)
