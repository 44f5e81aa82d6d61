"""The passes of a streamed fit.

The first draws a sample from which column formats can be inferred, however the file is sorted. The later ones are a
map-reduce over parsed chunks, on local threads or on a cluster.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from gramfit.io import reader as table_reader
from gramfit.io.reader import ChunkReference, TableReader, require_named_table
from gramfit.parallel.chunks import Chunk, ChunkTask, LocalSource, add_results
from gramfit.parallel.dask import RemoteTask, count_worker_threads
from gramfit.preprocessing.column_encoders import compute_category_keys
from gramfit.preprocessing.encoders import Encoder, MatrixEncoder
from gramfit.preprocessing.target import ClassificationTarget, Target, find_unlabeled_rows
from gramfit.splitting import TEST_FRACTION
from gramfit.tables.conversion import concatenate_tables
from gramfit.tables.missing_values import is_numeric_missing_token
from gramfit.tables.table import Column, ColumnFormat, NamedTable, SourceLocation, Table, locate_row_index
from gramfit.tables.type_inference import FormatTracker
from gramfit.utils.hashing import compute_row_hashes, compute_splitmix64
from gramfit.utils.progress import ProgressBar
from gramfit.utils.resources import get_data_memory
from gramfit.utils.threads import generate_slices, map_in_threads, use_threads
from gramfit.utils.typing import Array, Indices, Mask, Matrix

_MIN_SAMPLE_ROWS = 1000
_MAX_SAMPLE_ROWS = 250_000
_MAX_PENDING_SAMPLES = 100
_MAX_SCANNED_COLUMNS = 300
_MAX_TOKENS_PER_COLUMN = 30
_SAMPLING_SEED = 11
_MAX_KEY = 2**64 - 1

_VALUES_PER_BATCH = 2**21
_MIN_BATCH_ROWS = 256
_TASKS_PER_THREAD = 3
_CHUNK_EXPANSION_FACTOR = 30  # bytes of memory while a chunk is processed, for each byte that it has in the file
_HOLDOUT_SEED = 12
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class TableSample(NamedTuple):
    """Rows in file order: a bottom-k sample, and the extreme rows that type inference needs to see."""

    table: NamedTable
    row_indices: Indices  # in the whole table
    random_mask: Mask  # False for a row that is included only for being extreme


def _find_extreme_rows(cells: pl.Series) -> Iterator[Array]:
    """Yield the first row of each non-numeric token, and the rows at both extremes that reveal a sentinel code."""
    numbers = cells.to_physical().cast(pl.Float64, strict=False)
    if cells.dtype == pl.String:
        token_rows = (numbers.is_null() & cells.is_not_null()).arg_true()
        yield token_rows.gather(cells.gather(token_rows).arg_unique().head(_MAX_TOKENS_PER_COLUMN)).to_numpy()
        if cells.head(100).str.contains(r"^-?\d*,\d+$").any():  # decimal commas
            numbers = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if not numbers.count():
        return
    values = numbers.to_numpy()
    for signed_values in values, -values:
        minimum = np.fmin.reduce(signed_values)
        yield np.flatnonzero(signed_values == minimum)[:2]
        yield np.where(signed_values > minimum, signed_values, np.inf).argmin(axis=0, keepdims=True)


def _filter_rows(table: NamedTable, row_indices: Indices, max_key: int) -> TableSample:
    """Retain the rows whose random key is at most `max_key`, and the extreme rows."""
    random_mask = compute_splitmix64(row_indices, _SAMPLING_SEED) <= max_key
    retained_mask = random_mask.copy()
    for column in table.columns[:_MAX_SCANNED_COLUMNS]:
        for extreme_indices in _find_extreme_rows(column.cells):
            retained_mask[extreme_indices] = True
    retained_indices = np.flatnonzero(retained_mask)
    # Gathered strings and `get_location` would both keep the chunk in memory, so they are replaced.
    columns = []
    for column in table.columns:
        cells = column.cells.gather(retained_indices)
        if cells.dtype == pl.String:
            cells = cells + ""
        columns.append(replace(column, cells=cells, get_location=locate_row_index))
    return TableSample(replace(table, columns=columns), row_indices[retained_indices], random_mask[retained_indices])


def _merge_samples(samples: list[TableSample], capacity: int, max_key: int) -> tuple[TableSample, int]:
    """Return one sample with at most `capacity` random rows, and its largest admissible key."""
    row_indices = np.concatenate([sample.row_indices for sample in samples])
    if len(row_indices) > capacity:
        keys = compute_splitmix64(row_indices, _SAMPLING_SEED)
        max_key = min(max_key, int(np.partition(keys, capacity - 1)[capacity - 1]))
    table = concatenate_tables([sample.table for sample in samples])
    return _filter_rows(table, row_indices, max_key), max_key


def sample_table(reader: TableReader) -> TableSample:
    """Read the table once, and return a sample of it."""
    samples: list[TableSample] = []
    max_key = _MAX_KEY
    capacity = 0
    with ProgressBar("Reading", 1, verbose=False) as progress:
        for chunk in reader:
            table = require_named_table(chunk.table)
            if not capacity:
                affordable_rows = table_reader.get_chunk_bytes() // 4 // len(table.columns)
                capacity = int(np.clip(affordable_rows, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))
            samples.append(_filter_rows(table, np.arange(reader.row_count - len(table), reader.row_count), max_key))
            pending_row_count = sum(len(sample.row_indices) for sample in samples[1:])
            if pending_row_count > capacity / 2 or len(samples) > _MAX_PENDING_SAMPLES:
                merged, max_key = _merge_samples(samples, capacity, max_key)
                samples = [merged]
            progress.advance(chunk.fraction)
    merged, _ = _merge_samples(samples, capacity, max_key)
    row_indices = merged.row_indices

    def get_location(sample_index: int) -> SourceLocation:
        return reader.get_location(int(row_indices[sample_index]))

    columns = [replace(column, get_location=get_location) for column in merged.table.columns]
    return merged._replace(table=replace(merged.table, source=reader.source, columns=columns, notes=reader.notes))


def iterate_row_batches(table: Table, encoder: Encoder) -> Iterator[tuple[slice, Table]]:
    """Split `table` into batches for encoding, as one-hot features can be many times larger than their cells."""
    values_per_row = len(encoder.feature_names)
    if isinstance(table, NamedTable):
        values_per_row = min(values_per_row, 256 + 50 * len(table.columns))  # wider encodings are sparse
    elif isinstance(encoder, MatrixEncoder) and not encoder.is_dense:
        values_per_row = 1
    row_slices = generate_slices(len(table), max(_VALUES_PER_BATCH // values_per_row, _MIN_BATCH_ROWS))
    for row_slice in row_slices:
        batch = table if len(row_slices) == 1 else table.select_rows(np.arange(row_slice.start, row_slice.stop))
        yield row_slice, batch


def hash_parsed_rows(columns: Sequence[Column]) -> Array:
    """Return a uint64 hash of each row's parsed values, which does not depend on the row's chunk."""
    hashes = np.zeros(len(columns[0].cells), np.uint64)
    for column in columns:
        values: Array
        if column.format.kind == "text":
            checksums = [zlib.crc32(key.encode()) for key in compute_category_keys(column)]
            values = np.array(checksums, np.float64)[column.factorized.codes]
        else:
            values = column.numbers
            if np.isnan(values).any():  # NaN has many bit patterns
                values = np.nan_to_num(values, nan=np.pi)
        hashes *= _HASH_MULTIPLIER
        hashes += compute_row_hashes(values[:, None])
    return hashes


class ParsedChunk(NamedTuple):
    """The rows of a chunk that have a target."""

    features: NamedTable
    target: Column
    row_indices: Indices  # in the whole table
    group_keys: Array | None  # rows with equal keys are on one side of the split; None if each row is independent
    test_mask: Mask
    unlabeled_indices: Indices  # of the chunk's other rows, in the whole table


@dataclass(frozen=True)
class ChunkParser:
    """Parses any chunk with the formats that were inferred from the sample, and assigns its test rows."""

    formats: dict[str, ColumnFormat]  # of the features, and last of the target
    task: str
    group_name: str | None = None
    groups_duplicates: bool = False
    first_test_index: int | None = None  # for rows in time order; otherwise a hash selects the test rows

    def _parse_labels(self, column: Column, user_format: ColumnFormat) -> Column:
        """Labels are compared as text, so the missing values of a numeric column become tokens."""
        sample_format = self.formats[column.name]
        missing_tokens = list(user_format.missing_tokens)
        if sample_format.kind != "text":
            missing_tokens += filter(is_numeric_missing_token, column.factorized.texts)
        missing_tokens += [f"{code:g}" for code in sample_format.missing_codes]
        return column.with_format(ColumnFormat("text", missing_tokens=tuple(missing_tokens)))

    def _parse_columns(self, table: NamedTable) -> tuple[list[Column], Column]:
        columns = table.find_columns(list(self.formats), "which the other rows have")
        formats = list(self.formats.values())
        tracker = FormatTracker(dict(self.formats))
        if self.task == ClassificationTarget.task:
            features = tracker.parse_columns(table, columns[:-1], formats[:-1])
            return features, self._parse_labels(columns[-1], table.user_format)
        *features, target = tracker.parse_columns(table, columns, formats)
        return features, target

    def _compute_group_keys(self, table: NamedTable, features: Sequence[Column]) -> Array | None:
        if self.group_name is not None:
            [column] = table.find_columns([self.group_name], "which is named as the group")
            return hash_parsed_rows([column.with_format(ColumnFormat("text"))])
        return hash_parsed_rows(features) if self.groups_duplicates else None

    def parse_chunk(self, table: NamedTable, row_indices: Indices, *, hold_out: bool = True) -> ParsedChunk:
        """Without `hold_out`, no row is a test row."""
        feature_columns, target = self._parse_columns(table)
        group_keys = None
        if not hold_out:
            test_mask = np.zeros(len(row_indices), bool)
        elif self.first_test_index is not None:
            test_mask = row_indices >= self.first_test_index
        else:
            group_keys = self._compute_group_keys(table, feature_columns)
            random_keys = compute_splitmix64(row_indices if group_keys is None else group_keys, _HOLDOUT_SEED)
            test_mask = random_keys < int(TEST_FRACTION * 2**64)

        features = replace(table, columns=feature_columns, has_header=True)
        unlabeled_mask = find_unlabeled_rows(target, self.task)
        if not unlabeled_mask.any():
            return ParsedChunk(features, target, row_indices, group_keys, test_mask, row_indices[:0])
        labeled = np.flatnonzero(~unlabeled_mask)
        return ParsedChunk(
            features=features.select_rows(labeled),
            target=target.select_rows(labeled),
            row_indices=row_indices[labeled],
            group_keys=None if group_keys is None else group_keys[labeled],
            test_mask=test_mask[labeled],
            unlabeled_indices=row_indices[unlabeled_mask],
        )


@dataclass(frozen=True)
class _Pass:
    """A task over the chunks of a table. On a cluster, this is what the workers receive."""

    parser: ChunkParser
    task: Callable[[ParsedChunk], Any]
    hold_out: bool

    def process_reference(self, reference: ChunkReference, progress: ProgressBar | None = None) -> Any:
        total = None
        first_row_index = reference.first_row_index
        for table in reference.read_tables():
            row_indices = np.arange(first_row_index, first_row_index + len(table))
            chunk = self.parser.parse_chunk(require_named_table(table), row_indices, hold_out=self.hold_out)
            total = add_results(total, self.task(chunk))
            del chunk  # freed before the next one is read
            first_row_index += len(table)
            if progress is not None:
                progress.advance(len(table))
        return total

    def process_on_worker(self, references: Sequence[ChunkReference]) -> Any:
        with use_threads(1):
            return reduce(add_results, map(self.process_reference, references))


@dataclass
class PassRunner:
    """Runs passes over a table that has been read once."""

    references: Sequence[ChunkReference]
    parser: ChunkParser
    thread_count: int
    pass_count: int = 1

    def map_reduce(self, task: Callable[[ParsedChunk], Any], *, hold_out: bool = True) -> Any:
        """Return the sum of the task's results, in row order. Without `hold_out`, no row is a test row."""
        self.pass_count += 1
        table_pass = _Pass(self.parser, task, hold_out)
        row_count = sum(reference.row_count for reference in self.references)
        with ProgressBar(f"Pass {self.pass_count}", row_count, verbose=False) as progress:
            if count_worker_threads():
                return self._run_on_cluster(table_pass, progress)
            return self._run_on_threads(table_pass, progress)

    def _run_on_cluster(self, table_pass: _Pass, progress: ProgressBar) -> Any:
        batch_size = math.ceil(len(self.references) / (_TASKS_PER_THREAD * count_worker_threads()))
        batches = [self.references[batch_slice] for batch_slice in generate_slices(len(self.references), batch_size)]

        def report_progress(batch_index: int, _: object) -> None:
            progress.advance(sum(reference.row_count for reference in batches[batch_index]))

        return reduce(add_results, RemoteTask(table_pass.process_on_worker).map_items(batches, report_progress))

    def _run_on_threads(self, table_pass: _Pass, progress: ProgressBar) -> Any:
        """Process as many chunks concurrently as fit in memory, in batches, which limits the pending results."""
        max_resident_chunks = max(get_data_memory() // (_CHUNK_EXPANSION_FACTOR * table_reader.get_chunk_bytes()), 1)
        concurrency = min(self.thread_count, len(self.references), max_resident_chunks)
        process_reference = partial(table_pass.process_reference, progress=progress)
        total = None
        with use_threads(self.thread_count):
            for batch_slice in generate_slices(len(self.references), _TASKS_PER_THREAD * concurrency):
                results = map_in_threads(process_reference, self.references[batch_slice], concurrency)
                total = reduce(add_results, results, total)
        return total


def encode_training_rows(chunk: ParsedChunk, encoder: Encoder, target: Target) -> Iterator[tuple[Matrix, Array]]:
    """Yield X and y of the rows that are not test rows, in batches. For regression, y has one column."""
    if chunk.test_mask.all():
        return
    y = target.encode(chunk.target)
    if not isinstance(target, ClassificationTarget):
        y = y[:, None]
    for row_slice, features in iterate_row_batches(chunk.features, encoder):
        train_indices = np.flatnonzero(~chunk.test_mask[row_slice])
        if len(train_indices) == len(features):
            yield encoder.encode(features), y[row_slice]
        elif len(train_indices):
            X = encoder.encode(features)
            X_train = X.take(train_indices, axis=0) if isinstance(X, np.ndarray) else X[train_indices]
            yield X_train, y[row_slice].take(train_indices, axis=0)


def _run_on_encoded_rows[Result](
    encoder: Encoder, target: Target, task: ChunkTask[Result], chunk: ParsedChunk
) -> Result | None:
    def read_chunks() -> Iterator[Chunk]:
        return (Chunk(X, y, np.ones(len(y))) for X, y in encode_training_rows(chunk, encoder, target))

    row_offset = int(chunk.row_indices[0]) if len(chunk.row_indices) else 0
    return LocalSource(read_chunks, row_offset).map_reduce(task)


class EncodedTableSource(NamedTuple):
    """A `ChunkSource` over a table's encoded training rows or, without `hold_out`, over all its rows."""

    runner: PassRunner
    encoder: Encoder
    target: Target
    hold_out: bool

    def map_reduce[Result](self, task: ChunkTask[Result]) -> Result | None:
        chunk_task = partial(_run_on_encoded_rows, self.encoder, self.target, task)
        result: Result | None = self.runner.map_reduce(chunk_task, hold_out=self.hold_out)
        return result
