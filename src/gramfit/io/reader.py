"""The reader for a table in a file of any size, a pipe, or a directory of partitions.

A file's content determines its format, whatever its name is. A file that is read whole is a single chunk.
"""

import codecs
import io
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

import polars as pl

from gramfit.exceptions import EmptyTableError, Message, Remedy
from gramfit.io.csv import CsvLayout, describe_separator, detect_layout
from gramfit.io.decoding import (
    STANDARD_INPUT,
    DecompressedFile,
    ReadOptions,
    TextEncoding,
    count_line_feeds,
    get_source_name,
    open_decompressed,
)
from gramfit.io.excel import WORKBOOK_SIGNATURES, parse_workbook
from gramfit.io.parquet import PARQUET_SIGNATURE, parse_parquet, read_parquet_rows, split_parquet_rows
from gramfit.io.svmlight import is_svmlight, parse_svmlight
from gramfit.io.table_builder import (
    SKIPPED_ROW_NOUNS,
    BuiltTable,
    ChunkParserState,
    RecordBlock,
    build_table,
    compute_column_sums,
    create_skipped_rows_note,
)
from gramfit.tables.conversion import concatenate_tables
from gramfit.tables.table import Column, NamedTable, NoteKind, ReadNote, SourceLocation, Table
from gramfit.utils import resources
from gramfit.utils.formatting import format_count, format_quoted_list
from gramfit.utils.resources import check_data_memory

_BARE_CARRIAGE_RETURN = re.compile(rb"\r(?!\n)")
_MEMORY_PER_RECORD_BYTE = 20

_MIN_CHUNK_BYTES = 2**20
_MAX_CHUNK_BYTES = 2**24
_MAX_NOTES = 20
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_NON_ASCII_KINDS = frozenset({NoteKind.UNICODE_TEXT, NoteKind.LEGACY_TEXT})
_FILE_FORMAT_KINDS = _NON_ASCII_KINDS | {NoteKind.ASCII_TEXT, NoteKind.LIBSVM_TEXT, NoteKind.PARQUET}


class FileChunk(NamedTuple):
    table: Table
    fraction: float  # of the file: exactly 1 for all of it, and 0 if its size is unknown
    reread: Callable[[], Table] | None = None  # reads only this chunk, if the file allows that; it can be pickled


class _TextBlock(NamedTuple):
    content: bytes  # UTF-8
    is_last: bool


class _TextChunk(NamedTuple):
    content: bytes  # complete records
    line_offset: int
    is_last: bool


def _replace_bare_returns(content: bytes) -> bytes:
    """Replace each carriage return that no line feed follows with a line feed. Byte offsets do not change."""
    if b"\r" not in content:
        return content
    return _BARE_CARRIAGE_RETURN.sub(b"\n", content) if b"\n" in content else content.replace(b"\r", b"\n")


def _normalize_blocks(contents: Iterator[bytes]) -> Iterator[_TextBlock]:
    """Normalize the line ends, and merge the last two blocks, so that the last chunk contains any footer whole."""
    current = next(contents, b"")
    following = next(contents, b"")
    for later in contents:
        if current.endswith(b"\r"):  # the next block may start with its line feed
            current = current[:-1]
            following = b"\r" + following
        yield _TextBlock(_replace_bare_returns(current), is_last=False)
        current = following
        following = later
    yield _TextBlock(_replace_bare_returns(current + following), is_last=True)


def _get_complete_lines(content: bytes) -> bytes:
    return content[: content.rfind(b"\n") + 1]


def _align_to_records(blocks: Iterator[_TextBlock], source: str, layout: CsvLayout | None) -> Iterator[_TextChunk]:
    """Move the boundaries of `blocks` to those of records. Without `layout`, each line is a record."""
    remainder = b""
    line_offset = 0
    for block in blocks:
        content = remainder + block.content
        if block.is_last:
            yield _TextChunk(content, line_offset, is_last=True)
            return
        records = _get_complete_lines(content)
        if layout is not None and records:
            records = records[: layout.find_record_boundary(records, line_offset)]
        remainder = content[len(records) :]
        subject = f"{source}, line {line_offset + 1}: this one record"
        check_data_memory(_MEMORY_PER_RECORD_BYTE * len(remainder), subject, "Check the line ends.")
        if records:
            yield _TextChunk(records, line_offset, is_last=False)
            line_offset += count_line_feeds(records)


@dataclass(frozen=True)
class _CsvChunkParser:
    layout: CsvLayout
    encoding: TextEncoding
    has_byte_order_mark: bool

    def _create_format_note(self, content: bytes) -> ReadNote:
        description = describe_separator(self.layout.separator)
        if self.encoding.extends_ascii and not self.has_byte_order_mark and content.isascii():
            return ReadNote(NoteKind.ASCII_TEXT, f"Read as ASCII text, {description}.")
        kind = NoteKind.UNICODE_TEXT if self.encoding.is_unicode else NoteKind.LEGACY_TEXT
        return ReadNote(kind, f"Read as {self.encoding.name} text, {description}.")

    def build_table(self, chunk: _TextChunk, block: RecordBlock, state: ChunkParserState) -> BuiltTable:
        note = self._create_format_note(chunk.content)
        return build_table(block, self.layout.header, self.layout.user_format, note, state, is_last=chunk.is_last)

    def reread_chunk(
        self, path: Path, byte_range: range, line_offset: int, state: ChunkParserState, *, is_last: bool
    ) -> Table:
        with path.open("rb") as file:
            file.seek(byte_range.start)
            raw_content = file.read(len(byte_range))
        encoding = TextEncoding(self.encoding.name)  # with a name, detection is not repeated
        [content] = encoding.transcode_blocks([raw_content], self.layout.source, line_offset)
        chunk = _TextChunk(_replace_bare_returns(content), line_offset, is_last)
        return self.build_table(chunk, self.layout.parse_records(chunk.content, line_offset), state).table

    def parse_chunks(
        self, chunks: Iterator[_TextChunk], get_fraction: Callable[[_TextChunk], float], seekable_path: Path | None
    ) -> Iterator[FileChunk]:
        state = ChunkParserState()
        byte_offset = 0
        if self.has_byte_order_mark and self.encoding.extends_ascii:
            byte_offset = self.encoding.count_encoded_bytes(codecs.BOM_UTF8)
        for chunk in chunks:
            reread = None
            if seekable_path is not None and self.encoding.extends_ascii:
                byte_range = range(byte_offset, byte_offset + self.encoding.count_encoded_bytes(chunk.content))
                reread = partial(
                    self.reread_chunk, seekable_path, byte_range, chunk.line_offset, state, is_last=chunk.is_last
                )
                byte_offset = byte_range.stop
            block = self.layout.parse_records(chunk.content, chunk.line_offset)
            is_whole_file = chunk.is_last and chunk.line_offset == 0
            with nullcontext() if is_whole_file else suppress(EmptyTableError):
                table, state = self.build_table(chunk, block, state)
                yield FileChunk(table, get_fraction(chunk), reread)
            if not chunk.is_last:
                state = replace(state, column_sums=state.column_sums + compute_column_sums(block))


def _iterate_text_chunks(
    raw_blocks: Iterator[bytes],
    source: str,
    options: ReadOptions,
    fraction_per_byte: float | None,
    seekable_path: Path | None,
) -> Iterator[FileChunk]:
    """`fraction_per_byte` is None if `raw_blocks` is the whole file as one block."""

    def get_fraction(chunk: _TextChunk) -> float:
        return 1.0 if fraction_per_byte is None else fraction_per_byte * len(chunk.content)

    encoding = TextEncoding(options.encoding)
    blocks = _normalize_blocks(encoding.transcode_blocks(raw_blocks, source))
    leading_blocks = list(islice(blocks, 2))
    has_byte_order_mark = leading_blocks[0].content.startswith(codecs.BOM_UTF8)
    leading_blocks[0] = leading_blocks[0]._replace(content=leading_blocks[0].content.removeprefix(codecs.BOM_UTF8))
    sample = b"".join(block.content for block in leading_blocks)
    if not sample or sample.isspace():
        raise EmptyTableError(f"{source} is empty. Pass a table with a header and rows, or LIBSVM text.")
    if not leading_blocks[-1].is_last:
        sample = _get_complete_lines(sample) or sample
    layout = None
    if options.separator is not None or not is_svmlight(sample):
        layout = detect_layout(sample, source, options, is_complete=fraction_per_byte is None)
    chunks = _align_to_records(chain(iter(leading_blocks), blocks), source, layout)
    del sample, leading_blocks  # so that their memory is released while the later chunks are read

    if layout is not None:
        parser = _CsvChunkParser(layout, encoding, has_byte_order_mark)
        yield from parser.parse_chunks(chunks, get_fraction, seekable_path)
        return
    for chunk in chunks:
        if len(table := parse_svmlight(chunk.content.decode(), source, chunk.line_offset)):
            yield FileChunk(table, get_fraction(chunk))


def _iterate_parquet_chunks(path: Path, source: str, options: ReadOptions, chunk_bytes: int) -> Iterator[FileChunk]:
    row_ranges = split_parquet_rows(path, source, chunk_bytes)
    for rows in row_ranges:
        read_rows = partial(read_parquet_rows, path, source, options, rows)
        yield FileChunk(read_rows(), len(rows) / row_ranges[-1].stop, read_rows)


def _iterate_whole_file(content: bytes, source: str, options: ReadOptions) -> Iterator[FileChunk]:
    if content.startswith(WORKBOOK_SIGNATURES):
        yield FileChunk(parse_workbook(content, source, options), 1.0)
    elif options.sheet is not None:
        statement = f"{source} is not a workbook, so it has no sheets."
        raise ValueError(Message(statement, Remedy.OMIT_SHEET, "Pass no sheet."))
    elif content.startswith(PARQUET_SIGNATURE):
        yield FileChunk(parse_parquet(content, source, options), 1.0)
    else:
        yield from _iterate_text_chunks(iter([content]), source, options, None, None)


def _iterate_raw_blocks(file: DecompressedFile, prefix: bytes, block_bytes: int) -> Iterator[bytes]:
    """Yield `prefix`, which has already been read from `file`, and then the rest."""
    for stream in io.BytesIO(prefix), file:
        yield from iter(partial(stream.read, block_bytes), b"")


def iterate_file_chunks(path: Path, source: str, options: ReadOptions, chunk_bytes: int | None) -> Iterator[FileChunk]:
    """Yield chunks of about `chunk_bytes`, of which the last is up to twice as large. None gives a single chunk."""
    with open_decompressed(path, source) as file:
        if chunk_bytes is None or options.sheet is not None:
            yield from _iterate_whole_file(file.read_remaining(), source, options)
            return
        file_bytes = path.stat().st_size if path != STANDARD_INPUT and path.is_file() else 0
        seekable_path = path.resolve() if file_bytes and file.compression is None else None
        if seekable_path is not None and file.raw_file.peek(8).startswith(PARQUET_SIGNATURE):
            yield from _iterate_parquet_chunks(seekable_path, source, options, chunk_bytes)
            return
        prefix = file.read(2 * chunk_bytes)
        if len(prefix) < 2 * chunk_bytes or prefix.startswith((*WORKBOOK_SIGNATURES, PARQUET_SIGNATURE)):
            yield from _iterate_whole_file(file.read_remaining(prefix), source, options)
            return
        # The ratio of the raw position to the prefix length estimates the compression ratio.
        fraction_per_byte = file.raw_file.tell() / (len(prefix) * file_bytes) if file_bytes else 0.0
        raw_blocks = _iterate_raw_blocks(file, prefix, chunk_bytes)
        yield from _iterate_text_chunks(raw_blocks, source, options, fraction_per_byte, seekable_path)


class TableChunk(NamedTuple):
    """Consecutive rows of a table. `fraction` is exactly 1 for the whole table, and 0 if its size is unknown."""

    table: Table
    fraction: float


class ChunkReference(NamedTuple):
    """Consecutive rows that any process with access to the files can read independently of the others."""

    first_row_index: int
    row_count: int
    read_tables: Callable[[], Iterable[Table]]


def get_chunk_bytes() -> int:
    return min(max(resources.get_memory_limit() // 128, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)


def list_partitions(directory: Path) -> list[Path]:
    """Return the data files in natural order, with part-2 before part-10. Names starting with . or _ are metadata."""

    def get_sort_key(path: Path) -> list[tuple[int, str]]:
        return [(int(token), "") if token.isdecimal() else (-1, token) for token in re.split(r"(\d+)", str(path))]

    def is_partition(path: Path) -> bool:
        is_metadata = any(name.startswith((".", "_")) for name in path.relative_to(directory).parts)
        return path.is_file() and path.suffix != ".gramfit" and not is_metadata

    return sorted(filter(is_partition, directory.rglob("*")), key=get_sort_key)


def require_named_table(table: Table) -> NamedTable:
    if not isinstance(table, NamedTable):
        raise ValueError(
            f"{table.source} is LIBSVM text, which can only be fitted from one file that fits in memory. "
            "Pass such a file, or convert the data to CSV or Parquet."
        )
    return table


def _parse_hive_keys(relative_path: Path) -> dict[str, str]:
    """Return the column values that directories named like year=2024 stand for."""
    pairs = (name.partition("=") for name in relative_path.parent.parts)
    return {unquote(key): unquote(value) for key, _, value in pairs if value}


@dataclass(frozen=True)
class _PartitionSchema:
    """The Hive columns of one partition, and the columns of the first partition, which it must have too."""

    hive_keys: dict[str, str]
    names: Sequence[str] = ()
    has_header: bool = True

    def conform_table(self, table: Table) -> Table:
        if not isinstance(table, NamedTable) or not (self.hive_keys or self.names):
            return table
        columns = list(table.columns)
        stored_names = {column.name for column in columns}
        for name, value in self.hive_keys.items():
            if name not in stored_names:
                cells = pl.repeat(None if value == _HIVE_NULL else value, len(table), dtype=pl.String, eager=True)
                columns.append(Column(name, cells, table.get_location))
        table = replace(table, columns=columns)
        if not self.names:
            return table
        if len(columns) != len(self.names):
            raise ValueError(
                f"{table.source} has {format_count(len(columns), 'column')}, but the first partition has "
                f"{len(self.names)}: {format_quoted_list(self.names)}. "
                "Keep only the partitions of one table in the directory."
            )
        if table.has_header:
            columns = table.find_columns(self.names, "which the first partition has")
        columns = [replace(column, name=name) for column, name in zip(columns, self.names, strict=True)]
        return replace(table, columns=columns, has_header=self.has_header)


class _FileVersion(NamedTuple):
    path: Path
    size: int
    modification_time: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path.resolve(), status.st_size, status.st_mtime_ns)

    def check_unchanged(self) -> None:
        if not self.path.is_file():
            raise ValueError(f"{self.path} is gone, or a worker cannot see it. Keep it at one path for all machines.")
        if self.from_path(self.path) != self:
            raise ValueError(f"{self.path} changed while it was being read. Wait until it is complete.")


def _reread_chunk(version: _FileVersion, schema: _PartitionSchema, reread: Callable[[], Table]) -> Iterator[Table]:
    version.check_unchanged()
    yield schema.conform_table(reread())


def _reread_file(
    version: _FileVersion, schema: _PartitionSchema, source: str, options: ReadOptions, chunk_bytes: int
) -> Iterator[Table]:
    version.check_unchanged()
    for chunk in iterate_file_chunks(version.path, source, options, chunk_bytes):
        yield schema.conform_table(chunk.table)


class TableReader:
    """Reads a table in chunks, by iteration, or whole, by `read_all`.

    After a complete iteration, `row_count` and `notes` describe the whole table, and `chunk_references` can read its
    rows again.
    """

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        self.path = path
        self.options = options or ReadOptions()
        self.source = get_source_name(path)
        self.is_directory = path != STANDARD_INPUT and path.is_dir()
        self.file_paths = list_partitions(path) if self.is_directory else [path]
        self.chunk_references: list[ChunkReference] = []
        self.row_count = 0
        self._notes: dict[NoteKind | str, ReadNote] = {}

    @property
    def is_rereadable(self) -> bool:
        """False for a pipe."""
        return self.is_directory or (self.path != STANDARD_INPUT and self.path.is_file())

    def __iter__(self) -> Iterator[TableChunk]:
        self.chunk_references = []
        self.row_count = 0
        self._notes = {}
        if self.is_directory:
            yield from self._iterate_partitions()
        else:
            yield from self._iterate_file(self.path, self.options, _PartitionSchema({}))
        if not self.row_count:
            raise ValueError(f"{self.source} has no rows. Pass a table, or a directory of its partitions.")

    def _iterate_partitions(self) -> Iterator[TableChunk]:
        options = self.options
        first_schema = _PartitionSchema({})
        file_sizes = [path.stat().st_size for path in self.file_paths]
        total_size = sum(file_sizes)
        for path, file_size in zip(self.file_paths, file_sizes, strict=True):
            schema = replace(first_schema, hive_keys=_parse_hive_keys(path.relative_to(self.path)))
            for table, fraction in self._iterate_file(path, options, schema):
                if not first_schema.names and isinstance(table, NamedTable):
                    first_schema = _PartitionSchema({}, [column.name for column in table.columns], table.has_header)
                    if table.has_header:
                        options = replace(options, expected_names=first_schema.names)
                yield TableChunk(table, fraction * file_size / total_size)

    def _iterate_file(self, path: Path, options: ReadOptions, schema: _PartitionSchema) -> Iterator[TableChunk]:
        source = get_source_name(path)
        chunk_bytes = get_chunk_bytes()
        version = None if path == STANDARD_INPUT else _FileVersion.from_path(path)
        first_row_index = self.row_count
        first_reference_index = len(self.chunk_references)
        are_chunks_rereadable = True
        with suppress(EmptyTableError) if self.is_directory else nullcontext():
            for chunk in iterate_file_chunks(path, source, options, chunk_bytes):
                table = schema.conform_table(chunk.table)
                if version is not None and chunk.reread is not None:
                    read_tables = partial(_reread_chunk, version, schema, chunk.reread)
                    self.chunk_references.append(ChunkReference(self.row_count, len(table), read_tables))
                else:
                    are_chunks_rereadable = False
                self.row_count += len(table)
                self._merge_notes(table.notes)
                yield TableChunk(table, chunk.fraction)
        if version is not None and not are_chunks_rereadable:
            del self.chunk_references[first_reference_index:]  # those of the ASCII chunks before detection
            read_tables = partial(_reread_file, version, schema, source, options, chunk_bytes)
            self.chunk_references.append(ChunkReference(first_row_index, self.row_count - first_row_index, read_tables))

    def _merge_notes(self, notes: Sequence[ReadNote]) -> None:
        for note in notes:
            if note.kind in SKIPPED_ROW_NOUNS:
                previous_count = self._notes[note.kind].count if note.kind in self._notes else 0
                self._notes[note.kind] = create_skipped_rows_note(note.kind, previous_count + note.count)
            elif len(self._notes) < _MAX_NOTES:
                self._notes.setdefault(note.message, note)

    @property
    def notes(self) -> list[ReadNote]:
        """The distinct notes of the chunks read so far, with those on file formats first."""
        notes = [note for note in self._notes.values() if note.kind in _FILE_FORMAT_KINDS]
        if any(note.kind in _NON_ASCII_KINDS for note in notes):  # only some chunks were ASCII
            notes = [note for note in notes if note.kind is not NoteKind.ASCII_TEXT]
        if self.is_directory:
            file_count = len(self.file_paths)
            message = f"Read {format_count(file_count, 'file')} as one table."
            notes.append(ReadNote(NoteKind.PARTITIONS, message, file_count))
        return notes + [note for note in self._notes.values() if note.kind not in _FILE_FORMAT_KINDS]

    def get_location(self, row_index: int) -> SourceLocation:
        """Return the location of a row of the whole table. This reads its chunk again."""
        position = bisect_right(self.chunk_references, row_index, key=lambda reference: reference.first_row_index)
        reference = self.chunk_references[position - 1]
        remaining_rows = row_index - reference.first_row_index
        for table in reference.read_tables():
            if remaining_rows < len(table):
                return table.get_location(remaining_rows)
            remaining_rows -= len(table)
        raise IndexError(f"{self.source} has no row index {row_index}.")

    def read_all(self, first_chunk: TableChunk | None = None) -> Table:
        """Return the whole table. A `first_chunk` that has already been read is reused if it is the whole file."""
        if self.is_directory:
            tables = [require_named_table(chunk.table) for chunk in self]
            return replace(concatenate_tables(tables, self.get_location), source=self.source, notes=self.notes)
        if first_chunk is not None and first_chunk.fraction == 1:
            return first_chunk.table
        # A single chunk needs no concatenation, and lets Polars divide the whole file among its threads.
        [chunk] = iterate_file_chunks(self.path, self.source, self.options, None)
        return chunk.table


def read_table(path: Path, options: ReadOptions | None = None) -> Table:
    """Read the whole table in a file or a directory."""
    return TableReader(path, options).read_all()
