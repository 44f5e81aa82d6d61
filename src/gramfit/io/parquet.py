"""Parquet files, whole or in ranges of rows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from gramfit.exceptions import EmptyTableError
from gramfit.io.decoding import ReadOptions
from gramfit.tables.conversion import convert_series
from gramfit.tables.table import NamedTable, NoteKind, ReadNote, SourceLocation, check_column_count
from gramfit.utils.formatting import quote_text

PARQUET_SIGNATURE = b"PAR1\x15"
_PANDAS_INDEX_NAME = "__index_level_0__"
_SAMPLE_ROWS = 100


@contextmanager
def _translate_errors(source: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise ValueError(f"{source} is a damaged Parquet file ({quote_text(error)}). Copy or write it again.") from None


def _create_table(frame: pl.DataFrame, source: str, options: ReadOptions, row_offset: int) -> NamedTable:
    frame = frame.drop(_PANDAS_INDEX_NAME, strict=False)
    if 0 in frame.shape:
        raise EmptyTableError(f"{source} has no rows. Pass a table with a row for each sample.")

    def get_location(row_index: int) -> SourceLocation:
        return SourceLocation(source, row_offset + row_index + 1, "row")

    columns = [convert_series(series.name.strip(), series, get_location) for series in frame]
    return NamedTable(source, columns, [ReadNote(NoteKind.PARQUET, "Read as Parquet.")], options.format)


def parse_parquet(content: bytes, source: str, options: ReadOptions) -> NamedTable:
    with _translate_errors(source):
        check_column_count(len(pl.read_parquet_schema(io.BytesIO(content))), source)
        return _create_table(pl.read_parquet(content), source, options, 0)


def read_parquet_rows(path: Path, source: str, options: ReadOptions, rows: range) -> NamedTable:
    with _translate_errors(source):
        frame = pl.scan_parquet(path, glob=False).slice(rows.start, len(rows)).collect()
    return _create_table(frame.rechunk(), source, options, rows.start)


def split_parquet_rows(path: Path, source: str, chunk_bytes: int) -> list[range]:
    """Split the rows into ranges that need about as much memory as `chunk_bytes` of text. The last is the longest."""
    with _translate_errors(source):
        frame = pl.scan_parquet(path, glob=False)
        check_column_count(len(frame.collect_schema()), source)
        row_count = frame.select(pl.len()).collect().item()
        sample = frame.head(_SAMPLE_ROWS).collect()
    bytes_per_row = sample.estimated_size() / max(len(sample), 1) + 8 * sample.width + 1
    chunk_rows = max(int(2 * chunk_bytes / bytes_per_row), 1)
    starts = range(0, max(row_count - chunk_rows, 0) + 1, chunk_rows)
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], row_count], strict=True)]
