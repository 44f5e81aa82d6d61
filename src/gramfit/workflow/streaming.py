"""Training on a table that is too large for memory, and the estimate that decides whether it is.

A sample of the rows serves for type inference, tuning and errors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse
from sklearn.base import clone

from gramfit.assess.cross_validation import Errors, errors_from_predictions
from gramfit.estimators.linear_model.estimator import fit_linear_model_from_statistics
from gramfit.estimators.nystroem.base import fit_from_source
from gramfit.estimators.table_model import TableModel, predict_numeric
from gramfit.exceptions import Message, Remedy
from gramfit.io.reader import TableReader, require_named_table
from gramfit.linalg.design_matrix import DesignMatrix
from gramfit.linalg.scatter import ScatterStatistics, compute_scatter_statistics
from gramfit.parallel.chunks import add_results
from gramfit.preprocessing.column_checks import detect_target_leakage, find_drop_reasons
from gramfit.preprocessing.dataset import Dataset, create_unlabeled_note, select_column
from gramfit.preprocessing.encoders import Encoder, TableEncoder, create_no_features_error, get_max_dense_features
from gramfit.preprocessing.scaling import KERNEL_POLICY, LINEAR_POLICY, EncodingPolicy
from gramfit.preprocessing.statistics import (
    CategoryStatistics,
    NumericStatistics,
    TableStatistics,
    compute_table_statistics,
)
from gramfit.preprocessing.target import ClassificationTarget, RegressionTarget, Target
from gramfit.splitting import TEST_FRACTION, are_duplicates_expected
from gramfit.tables.table import Column, NamedTable, NoteKind, ReadNote, Table
from gramfit.utils.formatting import format_quoted_list, quote_text
from gramfit.utils.resources import check_data_memory, get_data_memory, resolve_n_jobs
from gramfit.utils.typing import Array, Indices, Mask, Matrix
from gramfit.workflow.passes import (
    ChunkParser,
    EncodedTableSource,
    ParsedChunk,
    PassRunner,
    encode_training_rows,
    hash_parsed_rows,
    iterate_row_batches,
    sample_table,
)
from gramfit.workflow.selection import (
    LINEAR_MODEL_REASON,
    ModelSelectionResult,
    TrainingConfig,
    check_class_count,
    round_scaling_parameters,
    search_nystroem_parameters,
)
from gramfit.workflow.training import StreamingInfo, TrainingResult, create_time_order_cautions

# Copies that exist at the peak of a fit: while reading, for each split, and in the solver.
_CELL_COPIES = 4
_FEATURE_COPIES = 3
_ROW_OVERHEAD_BYTES = 100  # split indices, groups and losses
_FEATURE_BYTES = 8
_SPARSE_ENTRY_BYTES = 12
_STRING_VIEW_BYTES = 16
_SAMPLED_CELLS = 2000
_SAMPLED_COLUMNS = 200

# Matrices of shape (n_features, n_features) that two sets of scatter statistics and their solvers hold.
_LINEAR_MODEL_MATRIX_COUNT = 10
_NYSTROEM_STAGE_COUNT = 3  # the search and two fits, which share `max_time`


class OversizedTable(NamedTuple):
    """A table that was not loaded, as an in-memory fit needs about `required_bytes`."""

    required_bytes: float


def _estimate_feature_count(cells: pl.Series) -> int:
    """Return 1 for numbers and dates, 0 for identifiers, and the number of categories for other text."""
    sample = cells.gather_every(1 + len(cells) // _SAMPLED_CELLS)
    if cells.dtype != pl.String or sample.str.contains(r"^\W*\d").sum() > sample.count() / 2:
        return 1
    distinct_count = sample.n_unique()
    return 0 if 2 * distinct_count > len(sample) else distinct_count


def _estimate_cell_bytes(cells: pl.Series) -> float:
    return cells.estimated_size() + (_STRING_VIEW_BYTES * len(cells) if cells.dtype == pl.String else 0)


def estimate_fit_memory(table: Table) -> float:
    """Return the approximate peak bytes of an in-memory fit on `table`."""
    row_bytes = _ROW_OVERHEAD_BYTES * len(table)
    if not isinstance(table, NamedTable):
        return float(_SPARSE_ENTRY_BYTES * table.matrix.nnz * (_CELL_COPIES + _FEATURE_COPIES) + row_bytes)
    columns = table.columns[:: 1 + len(table.columns) // _SAMPLED_COLUMNS]
    cell_bytes = sum(_estimate_cell_bytes(column.cells) for column in columns)
    feature_count = min(
        sum(_estimate_feature_count(column.cells) for column in columns),
        get_max_dense_features(len(columns)),
    )
    sampled_bytes = _CELL_COPIES * cell_bytes + _FEATURE_BYTES * _FEATURE_COPIES * feature_count * len(table)
    return sampled_bytes * len(table.columns) / len(columns) + row_bytes


def load_table_if_it_fits(reader: TableReader) -> Table | OversizedTable:
    """Read the whole table, unless its first chunk, or the table once read, shows that a fit would not fit."""
    complete_chunk = None
    if reader.is_rereadable:
        first_chunk = next(iter(reader))
        required_bytes = estimate_fit_memory(first_chunk.table) / first_chunk.fraction
        if required_bytes > get_data_memory():
            return OversizedTable(required_bytes)
        if first_chunk.fraction == 1:
            complete_chunk = first_chunk
        del first_chunk  # a partial chunk is freed before the whole table is read
    table = reader.read_all(complete_chunk)
    required_bytes = estimate_fit_memory(table)
    return OversizedTable(required_bytes) if required_bytes > get_data_memory() else table


class _Encoding(NamedTuple):
    encoder: Encoder
    target: Target


@dataclass(frozen=True, eq=False)
class ScannedTable:
    """A table after two passes: a sample of its rows, and the statistics of all of them."""

    sample: Dataset
    random_mask: Mask  # of the sample; False for a row that is included only for being extreme
    test_mask: Mask  # of the sample
    statistics: TableStatistics
    classes: ClassificationTarget | None  # None for regression
    drop_reasons: dict[str, str | None]
    column_count: int  # in the file
    runner: PassRunner

    @property
    def has_holdout(self) -> bool:
        """Whether the random sample has both training and test rows."""
        return len(np.unique(self.test_mask[self.random_mask])) == 2

    def select_random_rows(self, *, test: bool) -> Dataset:
        """Return the random sample's test rows, or its training rows."""
        return self.sample.select_rows(np.flatnonzero(self.random_mask & (self.test_mask == test)))

    def fit_encoding(self, policy: EncodingPolicy, *, hold_out: bool) -> _Encoding:
        """Create the encoders from the statistics of the training rows or, without `hold_out`, of all rows."""
        features = require_named_table(self.sample.features)
        if hold_out:
            features = features.select_rows(np.flatnonzero(~self.test_mask))
        *feature_statistics, target_statistics = self.statistics.training if hold_out else self.statistics.all_rows
        encoder = TableEncoder.from_statistics(
            features, feature_statistics, self.drop_reasons, policy, self.sample.requested_features
        )
        if self.classes:
            return _Encoding(encoder, self.classes)
        assert isinstance(target_statistics, NumericStatistics)
        return _Encoding(encoder, RegressionTarget.from_statistics(self.sample.target, target_statistics, policy))


def _compute_chunk_statistics(chunk: ParsedChunk) -> TableStatistics:
    columns = [*chunk.features.columns, chunk.target]
    return compute_table_statistics(columns, chunk.row_indices, chunk.test_mask, chunk.unlabeled_indices)


def _are_duplicates_expected(columns: Sequence[Column]) -> bool:
    return are_duplicates_expected(np.column_stack([hash_parsed_rows([column]) for column in columns]))


def _create_scan_notes(reader: TableReader, parser: ChunkParser, statistics: TableStatistics) -> Iterator[ReadNote]:
    """Yield the notes that need all rows: missing-value tokens that the sample lacked, and rows without a target."""
    for (name, column_format), column_statistics in zip(parser.formats.items(), statistics.all_rows, strict=True):
        if isinstance(column_statistics, NumericStatistics):
            tokens = [token for token in column_statistics.missing_tokens if token not in column_format.missing_tokens]
            if tokens:
                message = f"Read {quote_text(name)} with {format_quoted_list(tokens, 4)} as missing too."
                yield ReadNote(NoteKind.COLUMN_FORMAT, message)
    if statistics.first_unlabeled_index is not None:
        target_name = list(parser.formats)[-1]
        location = reader.get_location(statistics.first_unlabeled_index)
        yield create_unlabeled_note(reader.row_count - statistics.row_count, target_name, location, reader.source)


def _get_group_indices(sample: ParsedChunk) -> Indices | None:
    """Return consecutive group numbers. With None, the search groups the duplicate rows."""
    return None if sample.group_keys is None else np.unique(sample.group_keys, return_inverse=True)[1]


def _fit_classes(sample: Dataset, statistics: TableStatistics) -> ClassificationTarget:
    target_statistics = statistics.all_rows[-1]
    assert isinstance(target_statistics, CategoryStatistics)
    labels, counts = target_statistics.to_column(sample.target.format)
    classes = ClassificationTarget.fit(labels, counts)
    check_class_count(sample, classes)
    return classes


def scan_table(
    reader: TableReader, create_dataset: Callable[[NamedTable], Dataset], group: str | None, config: TrainingConfig
) -> ScannedTable:
    """Sample the table in one pass, and compute its column statistics in a second.

    `create_dataset` selects the target and the features of the sample. `group` is a column's name or number.
    """
    raw_sample = sample_table(reader)
    dataset = create_dataset(raw_sample.table)
    features = require_named_table(dataset.features)
    drop_reasons = find_drop_reasons(features, dataset.requested_features, reader.row_count)
    used_columns = [column for column in features.columns if not drop_reasons[column.name]]
    if not used_columns:
        raise create_no_features_error(features.source, drop_reasons)
    parser = ChunkParser(
        formats={column.name: column.format for column in [*used_columns, dataset.target]},
        task=dataset.task,
        group_name=select_column(raw_sample.table, group, "which is named as the group").name if group else None,
        groups_duplicates=not _are_duplicates_expected(used_columns),
        first_test_index=int((1 - TEST_FRACTION) * reader.row_count) if config.time_ordered else None,
    )
    runner = PassRunner(reader.chunk_references, parser, resolve_n_jobs(config.n_jobs))
    statistics: TableStatistics = runner.map_reduce(_compute_chunk_statistics)

    parsed_sample = parser.parse_chunk(raw_sample.table, raw_sample.row_indices)
    # The sample's own count of unlabeled rows is replaced by that of the whole table.
    notes = [note for note in dataset.notes if note.kind is not NoteKind.UNLABELED_ROWS]
    sample = replace(
        dataset,
        features=parsed_sample.features,
        target=parsed_sample.target.with_format(dataset.target.format),
        groups=_get_group_indices(parsed_sample),
        notes=[*notes, *_create_scan_notes(reader, parser, statistics)],
    )
    return ScannedTable(
        sample=sample,
        random_mask=np.isin(parsed_sample.row_indices, raw_sample.row_indices[raw_sample.random_mask]),
        test_mask=parsed_sample.test_mask,
        statistics=statistics,
        classes=_fit_classes(sample, statistics) if sample.task == ClassificationTarget.task else None,
        drop_reasons=drop_reasons,
        column_count=len(raw_sample.table.columns),
        runner=runner,
    )


class _StreamedModels(NamedTuple):
    selection: ModelSelectionResult  # its model is fitted on all rows
    holdout_model: TableModel | None  # fitted on the training rows, if there are test rows


@dataclass(frozen=True)
class _SplitScatterStatistics:
    training: ScatterStatistics | None
    all_rows: ScatterStatistics | None

    def __add__(self, other: "_SplitScatterStatistics") -> "_SplitScatterStatistics":
        return _SplitScatterStatistics(
            add_results(self.training, other.training), add_results(self.all_rows, other.all_rows)
        )


def _compute_training_scatter(chunk: ParsedChunk, encoding: _Encoding) -> ScatterStatistics | None:
    total: ScatterStatistics | None = None
    for X, y in encode_training_rows(chunk, encoding.encoder, encoding.target):
        total = add_results(total, compute_scatter_statistics(DesignMatrix(X, y)).statistics)
    return total


def _compute_split_scatter(
    holdout_encoding: _Encoding | None, final_encoding: _Encoding, chunk: ParsedChunk
) -> _SplitScatterStatistics:
    training = None if holdout_encoding is None else _compute_training_scatter(chunk, holdout_encoding)
    all_rows = _compute_training_scatter(chunk._replace(test_mask=np.zeros_like(chunk.test_mask)), final_encoding)
    return _SplitScatterStatistics(training, all_rows)


def _fit_linear_models(table: ScannedTable, config: TrainingConfig) -> _StreamedModels:
    """Fit both models in one pass."""
    alpha = config.alpha or 0.0
    if alpha == "loo":
        raise ValueError("alpha='loo' needs all rows in memory. Pass a number.")
    final_encoding = table.fit_encoding(LINEAR_POLICY, hold_out=False)
    holdout_encoding = table.fit_encoding(LINEAR_POLICY, hold_out=True) if table.has_holdout else None
    feature_count = len(final_encoding.encoder.feature_names)
    check_data_memory(
        8 * _LINEAR_MODEL_MATRIX_COUNT * feature_count**2,
        f"A linear model on {feature_count:,} features",
        Message("", Remedy.REDUCE_LINEAR_FEATURES, "Drop columns, or fit a Nyström model."),
    )
    scatter = table.runner.map_reduce(partial(_compute_split_scatter, holdout_encoding, final_encoding))

    def fit_model(encoding: _Encoding, statistics: ScatterStatistics) -> TableModel:
        estimator = fit_linear_model_from_statistics(statistics, alpha=alpha, n_jobs=config.n_jobs)
        return TableModel(encoding.encoder, encoding.target, estimator)

    holdout_model = None if holdout_encoding is None else fit_model(holdout_encoding, scatter.training)
    selection = ModelSelectionResult(fit_model(final_encoding, scatter.all_rows), LINEAR_MODEL_REASON)
    return _StreamedModels(selection, holdout_model)


def _project_landmarks(model: TableModel, feature_names: list[str], *, as_sparse: bool) -> Matrix:
    """Return the landmarks of `model` in the features `feature_names`. A feature that it lacks is zero."""
    source_index_by_name = {name: index for index, name in enumerate(model.encoder.feature_names)}
    target_indices = [index for index, name in enumerate(feature_names) if name in source_index_by_name]
    source_indices = [source_index_by_name[feature_names[index]] for index in target_indices]
    projection = sparse.csr_array(
        (np.ones(len(target_indices)), (np.array(source_indices, np.intp), np.array(target_indices, np.intp))),
        shape=(len(source_index_by_name), len(feature_names)),
    )
    landmarks = (sparse.csr_array(model.estimator.components_) @ projection).sorted_indices()
    return landmarks if as_sparse else landmarks.toarray()


def _fit_nystroem_models(table: ScannedTable, config: TrainingConfig) -> _StreamedModels:
    if config.max_time:
        config = replace(config, max_time=config.max_time / _NYSTROEM_STAGE_COUNT)

    def fit_rounded_encoding(hold_out: bool) -> _Encoding:
        encoder, target = table.fit_encoding(KERNEL_POLICY, hold_out=hold_out)
        return _Encoding(round_scaling_parameters(encoder), target)

    search_rows = table.select_random_rows(test=False) if table.has_holdout else table.sample
    search_encoding = fit_rounded_encoding(table.has_holdout)
    estimator, reason = search_nystroem_parameters(search_rows, *search_encoding, config, table.statistics.row_count)
    first_row = search_rows.select_rows(np.arange(1))  # it shows the estimator the shapes and types

    def fit_model(encoding: _Encoding, *, hold_out: bool, landmark_model: TableModel | None = None) -> TableModel:
        encoder, target = encoding
        X = encoder.encode(first_row.features)
        landmarks = None
        if landmark_model is not None:
            landmarks = _project_landmarks(landmark_model, encoder.feature_names, as_sparse=sparse.issparse(X))
        source = EncodedTableSource(table.runner, encoder, target, hold_out)
        fitted = fit_from_source(clone(estimator), source, X, target.encode(first_row.target), landmarks)
        return TableModel(encoder, target, fitted)

    final_model = fit_model(fit_rounded_encoding(False), hold_out=False)
    training_target = table.statistics.training[-1]
    has_one_class = isinstance(training_target, CategoryStatistics) and len(training_target.counts) < 2
    holdout_model = None
    if table.has_holdout and not has_one_class:
        # With other landmarks, the error would differ from the final model's by more than its confidence interval.
        holdout_model = fit_model(search_encoding, hold_out=True, landmark_model=final_model)
    return _StreamedModels(ModelSelectionResult(final_model, reason, has_rounded_scaling=True), holdout_model)


def _get_y_true(table: ScannedTable, dataset: Dataset) -> Array:
    return table.classes.encode(dataset.target) if table.classes else dataset.target.numbers


def _predict_in_batches(model: TableModel, dataset: Dataset) -> Array:
    batches = iterate_row_batches(dataset.features, model.encoder)
    return np.concatenate([predict_numeric(model, model.encode(features)) for _, features in batches])


def _measure_errors(table: ScannedTable, model: TableModel, config: TrainingConfig) -> Errors:
    train_rows = table.select_random_rows(test=False)
    test_rows = table.select_random_rows(test=True)
    errors = errors_from_predictions(
        _get_y_true(table, train_rows),
        _predict_in_batches(model, train_rows),
        _get_y_true(table, test_rows),
        _predict_in_batches(model, test_rows),
        classifying=table.classes is not None,
        groups=test_rows.groups,
        ordered=config.time_ordered,
    )
    method = f"{'the last' if config.time_ordered else 'a random'} fifth of the rows"
    if len(test_rows) < table.statistics.test_count:
        method += ", with both errors measured on a sample"
    return replace(errors, method=method)


def train_and_evaluate_streamed(table: ScannedTable, config: TrainingConfig, command: str = "") -> TrainingResult:
    """Measure the errors of a model of the training rows, and fit the same hyperparameters on all rows."""
    if config.model_family == "linear" and table.classes is None:
        selection, holdout_model = _fit_linear_models(table, config)
    else:
        selection, holdout_model = _fit_nystroem_models(table, config)
    y = _get_y_true(table, table.sample)
    errors = None if holdout_model is None else _measure_errors(table, holdout_model, config)
    cautions = list(detect_target_leakage(table.sample, y))
    if errors is None:
        cautions.append("No test error could be measured, as too few rows or groups differ to hold a fifth out.")
    else:
        cautions += [*errors.notes, *create_time_order_cautions(table.sample, config)]
    return TrainingResult(
        dataset=table.sample,
        y=y,
        groups=np.arange(len(y)),
        config=config,
        model=replace(selection.model, unnamed=table.sample.unnamed_column_count),
        selection=selection,
        errors=errors,
        split_models=[],
        probabilities=None,
        cautions=cautions,
        command=command,
        streaming=StreamingInfo(table.statistics.row_count, table.runner.pass_count),
    )
