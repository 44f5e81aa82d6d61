"""CSV, TSV and space-aligned text.

Python's csv module detects the layout from the first records. Polars then parses all of them, if the quoting is
standard. All input is UTF-8, in which a carriage return occurs only before a line feed.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np
import polars as pl

from gramfit.io.decoding import ReadOptions
from gramfit.io.header_detection import HEADER_SAMPLE_RECORDS, HeaderInfo, Record, detect_header
from gramfit.io.table_builder import RecordBlock, create_no_rows_error
from gramfit.tables.table import ColumnFormat, check_column_count
from gramfit.utils.formatting import quote_text
from gramfit.utils.typing import Indices

# Separators that are not single delimiter characters.
_SPACES = " "
_MULTIPLE_SPACES = "  "  # a cell may contain single spaces
_NO_SEPARATOR = "\n"
_CELL_PATTERNS = {
    _SPACES: re.compile(r'"(?:[^"]|"")*"|[^ \t\r\n]+'),
    _MULTIPLE_SPACES: re.compile(r'"(?:[^"]|"")*"|[^ \t\r\n]+(?: [^ \t\r\n]+)*'),
    _NO_SEPARATOR: re.compile(r"\S(?:.*\S)?"),
}
_SEPARATOR_NAMES = {
    "\t": "tabs",
    ";": "semicolons",
    "|": "bars",
    ",": "commas",
    _SPACES: "spaces",
    _MULTIPLE_SPACES: "spaces",
}
_NUMBER = re.compile(r"[-+]?([\d.,]*\d\.?|\d{1,3}( \d{3})+([.,]\d+)?)([eE][-+]?\d+)?")
_SPACED_NUMBERS = re.compile(r"[-+.\d]+( [-+.\d]+)+")
_DECIMAL_COMMA_NUMBER = re.compile(r"[-+]?\d+(,\d+)?")
_SAMPLE_RECORDS = 200
_SAMPLE_COLUMNS = 50

_SAMPLE_BYTES = 2**18
_MIN_SAMPLE_LINES = 20
# Above either size, letting Polars parse the numbers saves time.
_MAX_UNTYPED_BYTES = 2**22
_MAX_UNTYPED_COLUMNS = 200
_OPTIONAL_INTEGER = re.compile(r"(-?(0|[1-9][0-9]{0,14}))?")
_OPTIONAL_FLOAT = re.compile(r"(-?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?)?")
_UNAMBIGUOUS_DECIMAL_POINT = re.compile(r"\.([0-9]{1,2}|[0-9]{4,})(?![0-9])|^-?0\.")
_OUTPUT_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"


def is_delimiter(separator: str) -> bool:
    return separator not in _CELL_PATTERNS


def describe_separator(separator: str) -> str:
    if separator == _NO_SEPARATOR:
        return "one column"
    return f"separated by {_SEPARATOR_NAMES.get(separator) or quote_text(separator)}"


def _unquote_cell(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def iterate_records(
    text: str, separator: str, source: str, *, is_complete: bool = True, line_offset: int = 0
) -> Iterator[tuple[int, Record]]:
    """Yield the number of the line on which each record starts, and the record.

    `text` follows `line_offset` lines of the file. Unless it `is_complete`, it may end inside a quoted cell.
    """
    lines = io.StringIO(text, newline="\n")
    if not is_delimiter(separator):
        for line_number, line in enumerate(lines, line_offset + 1):
            cells = _CELL_PATTERNS[separator].findall(line.removeprefix("# "))
            yield line_number, [_unquote_cell(cell) for cell in cells] if '"' in line else cells
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_number = 1
    record_start = 0
    try:
        for cells in reader:
            record_end = lines.tell()
            if reader.line_num > line_number and (is_complete or record_end < len(text)):
                # A record of several lines must parse strictly, so that an unmatched quote cannot consume other rows.
                record_lines = io.StringIO(text[record_start:record_end])
                next(csv.reader(record_lines, delimiter=separator, skipinitialspace=True, strict=True))
            yield line_offset + line_number, [cell.strip() for cell in cells]
            line_number = reader.line_num + 1
            record_start = record_end
    except csv.Error:
        raise ValueError(
            f"{source}, line {line_offset + line_number}: a quotation mark is not closed where its cell ends. "
            "Close it, or double it if it is part of the text."
        ) from None


class _SeparatorScore(NamedTuple):
    record_count: int = 0  # of the records with the most common number of cells
    number_fraction: float = 0.0  # among their cells


def _score_separator(text: str, separator: str) -> _SeparatorScore:
    records: list[Record] = []
    with suppress(ValueError):  # the records before an error still count
        sample = islice(iterate_records(text, separator, "", is_complete=False), _SAMPLE_RECORDS)
        records.extend(record for _, record in sample if any(record))
    width_counts = Counter(map(len, records))
    modal_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
    cells = [cell for record in records if len(record) == modal_width for cell in record[:_SAMPLE_COLUMNS]]
    if modal_width < 2 or (separator == _MULTIPLE_SPACES and any(map(_SPACED_NUMBERS.fullmatch, cells))):
        return _SeparatorScore()
    number_count = sum(1 for cell in cells if _NUMBER.fullmatch(cell))
    return _SeparatorScore(width_counts[modal_width], number_count / len(cells))


def _are_spaces_better(spaces: _SeparatorScore, delimiter: _SeparatorScore) -> bool:
    if spaces.record_count >= delimiter.record_count:
        return spaces.number_fraction > delimiter.number_fraction
    is_almost_as_regular = spaces.record_count >= 0.8 * delimiter.record_count
    return is_almost_as_regular and spaces.number_fraction > 0.5 + delimiter.number_fraction


def detect_separator(text: str) -> str:
    """Return the separator that splits the first records most regularly and, among equals, into the most numbers."""
    if declaration := re.match(r'"?sep=(.)"?\n', text):
        return declaration[1]
    lines = [line.strip() for line in text.split("\n", _SAMPLE_RECORDS)[:_SAMPLE_RECORDS] if line.strip()]
    # One name above numbers with decimal commas.
    if re.fullmatch(r"[^,;|\t\d]+", lines[0]) and all(map(_DECIMAL_COMMA_NUMBER.fullmatch, lines[1:])):
        return _NO_SEPARATOR

    scores = {delimiter: _score_separator(text, delimiter) for delimiter in "\t;|," if delimiter in text}
    delimiter = max(scores, key=scores.__getitem__, default=_NO_SEPARATOR)
    if delimiter == "," and scores.get(";", _SeparatorScore()).record_count == scores[","].record_count:
        delimiter = ";"  # commas between semicolons are decimal commas
    delimiter_score = scores.get(delimiter, _SeparatorScore())

    space_scores = {separator: _score_separator(text, separator) for separator in (_SPACES, _MULTIPLE_SPACES)}
    spaces = max(space_scores, key=space_scores.__getitem__)
    if _are_spaces_better(space_scores[spaces], delimiter_score):
        cells = _CELL_PATTERNS[spaces].findall(lines[len(lines) // 2])
        if all(_NUMBER.fullmatch(cell) or cell[0] == '"' or not re.search("[,;|]", cell) for cell in cells):
            return spaces
    if delimiter_score.record_count:
        return delimiter
    return spaces if space_scores[spaces].record_count == len(lines) > 2 else _NO_SEPARATOR


def _find_line_start(content: bytes, line_index: int) -> int:
    offset = 0
    for _ in range(line_index):
        offset = content.find(b"\n", offset) + 1
    return offset


class _DelimitedText:
    """A vectorized index of the records in `content`, which follows `line_offset` lines of its file.

    Lines before the file's line `first_line_number` are skipped. The index is valid only if `has_standard_quoting`.
    """

    def __init__(self, content: bytes, delimiter: str, first_line_number: int = 1, line_offset: int = 0) -> None:
        self._content = content
        self._delimiter = delimiter
        self._first_line_number = max(first_line_number, line_offset + 1)
        self._skipped_line_count = self._first_line_number - 1 - line_offset
        self._bytes = np.frombuffer(content, np.uint8, offset=_find_line_start(content, self._skipped_line_count))
        self._quote_offsets = np.flatnonzero(self._bytes == ord('"')) if b'"' in content else np.empty(0, np.intp)

    def _find_unquoted(self, character: str) -> Indices:
        offsets = np.flatnonzero(self._bytes == ord(character))
        if not len(self._quote_offsets):
            return offsets
        return offsets[np.searchsorted(self._quote_offsets, offsets) % 2 == 0]

    @cached_property
    def record_offsets(self) -> Indices:
        return np.r_[0, self._find_unquoted("\n") + 1]

    def get_line_number(self, row_index: int) -> int:
        preceding_bytes = self._bytes[: self.record_offsets[row_index]]
        return self._first_line_number + int(np.count_nonzero(preceding_bytes == ord("\n")))

    def count_cells(self) -> Indices:
        boundaries = np.r_[self.record_offsets, len(self._bytes)]
        return 1 + np.diff(np.searchsorted(self._find_unquoted(self._delimiter), boundaries))

    def has_standard_quoting(self) -> bool:
        """Return whether quotes enclose only whole cells."""
        is_boundary = np.isin(np.arange(256), list(f'{self._delimiter}\r\n"'.encode()))
        # At either end of the text, clipping makes a quote its own neighbor.
        before_opening = self._bytes.take(self._quote_offsets[0::2] - 1, mode="clip")
        after_closing = self._bytes.take(self._quote_offsets[1::2] + 1, mode="clip")
        return bool(is_boundary.take(before_opening).all() and is_boundary.take(after_closing).all())

    def parse_columns(self, column_count: int, dtypes: list[pl.DataType] | None) -> list[pl.Series] | None:
        """Parse with `dtypes`, or else as strings. Return None if Polars would misparse or reject the text."""
        has_quotes = len(self._quote_offsets) > 0
        if len(self._quote_offsets) % 2 or not self.has_standard_quoting():
            return None
        string_dtypes: list[pl.DataType] = [pl.String()] * column_count
        for attempted_dtypes in filter(None, [dtypes, string_dtypes]):
            try:
                frame = pl.read_csv(
                    self._content,
                    separator=self._delimiter,
                    has_header=False,
                    schema={str(index): dtype for index, dtype in enumerate(attempted_dtypes)},
                    skip_lines=self._skipped_line_count,
                    quote_char='"' if has_quotes else None,
                    null_values=[""] if has_quotes else None,
                )
            except pl.exceptions.PolarsError:
                continue
            if f"{self._delimiter} ".encode() in self._content[: 2**16]:
                frame = frame.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
            return frame.get_columns()
        return None


@dataclass(frozen=True)
class CsvLayout:
    """The properties of a whole file, as detected from its first records."""

    source: str
    separator: str
    header: HeaderInfo
    first_data_line: int
    column_count: int
    dtypes: list[pl.DataType] | None  # tried before strings
    user_format: ColumnFormat

    @property
    def _has_ascii_delimiter(self) -> bool:
        return is_delimiter(self.separator) and self.separator.isascii()

    def parse_records(self, content: bytes, line_offset: int) -> RecordBlock:
        """`content` consists of complete records, and follows `line_offset` lines of the file."""
        if self._has_ascii_delimiter:
            text = _DelimitedText(content, self.separator, self.first_data_line, line_offset)
            if (columns := text.parse_columns(self.column_count, self.dtypes)) is not None:
                return RecordBlock(self.source, columns, text.get_line_number, text.count_cells)
        return self._parse_irregular_records(content, line_offset)

    def _parse_irregular_records(self, content: bytes, line_offset: int) -> RecordBlock:
        all_records = iterate_records(content.decode(), self.separator, self.source, line_offset=line_offset)
        line_numbers = []
        records = []
        for line_number, record in all_records:
            if line_number >= self.first_data_line:
                line_numbers.append(line_number)
                records.append(record)
        cell_counts = np.array([len(record) for record in records])
        # A single very long line is rejected later, and must not first add columns to all the others.
        max_count = max(self.column_count, min(cell_counts.max(initial=0), 2 * self.column_count + 10))
        transposed = zip_longest([""] * self.column_count, *(record[:max_count] for record in records), fillvalue="")
        columns = [pl.Series(cells[1:], dtype=pl.String).replace("", None) for cells in transposed]
        return RecordBlock(self.source, columns, line_numbers.__getitem__, lambda: cell_counts)

    def find_record_boundary(self, lines: bytes, line_offset: int) -> int:
        """Return the length of a prefix of `lines` that certainly ends between records, and not inside quotes."""
        if b'"' not in lines or not is_delimiter(self.separator):
            return len(lines)
        if self._has_ascii_delimiter:
            text = _DelimitedText(lines, self.separator)
            if text.has_standard_quoting() and text.record_offsets[-1]:
                return int(text.record_offsets[-1])
        records = iterate_records(
            lines.decode(), self.separator, self.source, is_complete=False, line_offset=line_offset
        )
        last_line_number = max(line_number for line_number, _ in records)
        return _find_line_start(lines, last_line_number - 1 - line_offset)


def _decode_sample(content: bytes) -> str:
    """Return the first lines: at least `_SAMPLE_BYTES` and `_MIN_SAMPLE_LINES` of them."""
    end = 0
    for _ in range(_MIN_SAMPLE_LINES):
        end = content.find(b"\n", end) + 1 or len(content)
    end = content.find(b"\n", max(end - 1, _SAMPLE_BYTES)) + 1 or len(content)
    return content[:end].decode()


def _infer_dtype(cells: Sequence[str]) -> pl.DataType:
    """Return a numeric type only if the text is not needed: it is no label, and has no ambiguous separator."""
    if all(map(_OPTIONAL_INTEGER.fullmatch, cells)):
        return pl.Int64() if any(cells) else pl.String()
    is_float = all(map(_OPTIONAL_FLOAT.fullmatch, cells)) and any(map(_UNAMBIGUOUS_DECIMAL_POINT.search, cells))
    return pl.Float64() if is_float and len(set(cells)) > min(20, len(cells) / 2) else pl.String()


def detect_layout(content: bytes, source: str, options: ReadOptions, *, is_complete: bool) -> CsvLayout:
    """`content` is the whole file if `is_complete`, and else its first lines."""
    sample = _decode_sample(content)
    separator = options.separator or detect_separator(sample.replace("\r", ""))
    all_records = iterate_records(sample, separator, source, is_complete=is_complete and len(content) <= _SAMPLE_BYTES)
    numbered_records = list(islice(all_records, HEADER_SAMPLE_RECORDS))
    line_numbers = [line_number for line_number, _ in numbered_records]
    records = [record for _, record in numbered_records]
    if sample.startswith(("sep=", '"sep=')):
        records[0] = []
    if not any(map(any, records)) or not sample.strip(",;|\t\r\n "):
        raise ValueError(f"{source} has only empty cells. Pass a table with a header and rows.")
    check_column_count(max(map(len, records)), source)
    header = detect_header(records, line_numbers, source, options)
    data_records = records[header.first_data_index :]
    if not data_records:
        raise create_no_rows_error(source)

    column_count = max(map(len, [header.names or [], *data_records]))
    is_large = not is_complete or len(content) > _MAX_UNTYPED_BYTES or column_count > _MAX_UNTYPED_COLUMNS
    dtypes = None
    if is_large and options.format.decimal_separator != ",":
        dtypes = [_infer_dtype(cells[1:]) for cells in zip_longest([""] * column_count, *data_records, fillvalue="")]
    # Semicolons come from locales in which a point separates thousands.
    user_format = replace(options.format, thousands_separator=".") if separator == ";" else options.format
    first_data_line = line_numbers[header.first_data_index]
    return CsvLayout(source, separator, header, first_data_line, column_count, dtypes, user_format)


def _escape_formulas(cells: pl.Series) -> pl.Series:
    """Prefix an apostrophe to the cells that a spreadsheet would evaluate as formulas."""
    if cells.dtype != pl.String:
        return cells
    is_formula = cells.str.contains(r"(?s)^(\s*[-=+@]|[\t\r]).") & ~cells.str.contains(_OUTPUT_NUMBER)
    return ("'" + cells).zip_with(is_formula.fill_null(False), cells)


def format_csv(columns: Sequence[tuple[str, pl.Series]], *, include_header: bool = True) -> bytes:
    """Format pairs of a name and cells as CSV that is safe to open in a spreadsheet. Names may repeat."""
    frame = pl.DataFrame({str(index): _escape_formulas(cells) for index, (_, cells) in enumerate(columns)})
    text = frame.write_csv(include_header=False)
    if include_header:
        names = _escape_formulas(pl.Series([name for name, _ in columns]))
        text = pl.DataFrame([[name] for name in names], orient="col").write_csv(include_header=False) + text
    return text.encode()
