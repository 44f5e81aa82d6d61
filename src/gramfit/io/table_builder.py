"""Conversion of raw records to a table without empty rows, repeated headers, a footer or notes in the margin."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from gramfit.exceptions import EmptyTableError
from gramfit.io.header_detection import CellCounts, DataProfile, HeaderInfo, Record, count_filled_cells
from gramfit.tables.number_parsing import parse_plain_numbers
from gramfit.tables.table import (
    Column,
    ColumnFormat,
    LocationUnit,
    NamedTable,
    NoteKind,
    ReadNote,
    SourceLocation,
    check_column_count,
)
from gramfit.utils.formatting import format_count, format_list, format_quoted_list, quote_text
from gramfit.utils.typing import Floats, Indices

SUMMED_COLUMN_COUNT = 20  # the leading columns, in which an unlabeled total is detected
_TOTAL_LABEL = re.compile(
    r"(grand |sub-?)?(totals?|sums?|average|mean|summa|totalt|medel|summe|gesamt|סה[\"״]כ|סך הכו?ל|ממוצע):?",
    re.IGNORECASE,
)
_MAX_FOOTER_ROWS = 30
_SAMPLE_ROWS = 1000

# The notes that only count rows. Those of several chunks are added up.
SKIPPED_ROW_NOUNS = {NoteKind.EMPTY_ROWS: "empty row", NoteKind.REPEATED_HEADERS: "repeated header"}


@dataclass(frozen=True)
class RecordBlock:
    """One row for each record of a sheet, a text file or a chunk of one. An empty cell is null."""

    source: str
    columns: Sequence[pl.Series]
    get_line_number: Callable[[int], int]  # of a row, in the file
    count_cells: Callable[[], Indices] | None = None  # of each record; None for a sheet, whose cells cannot shift
    unit: LocationUnit = "line"

    def get_location(self, row_index: int) -> SourceLocation:
        return SourceLocation(self.source, self.get_line_number(int(row_index)), self.unit)

    def get_record(self, row_index: int) -> Record:
        cells = (column[int(row_index)] for column in self.columns)
        return ["" if cell is None else str(cell).strip() for cell in cells]

    def find_equal_rows(self, record: Record) -> Indices:
        """Return the indices of the rows that equal `record`. The first column usually eliminates all."""
        row_indices: Indices | None = None
        # Numeric columns come first, as they are the fastest to test.
        pairs = sorted(zip(self.columns, record, strict=False), key=lambda pair: pair[0].dtype == pl.String)
        for column, text in pairs:
            cells = column if row_indices is None else column.gather(row_indices)
            if cells.dtype == pl.String:
                is_equal = cells.str.strip_chars().fill_null("") == text
            else:
                is_equal = cells.is_null() & (text == "")
            matches = np.flatnonzero(is_equal.to_numpy())
            row_indices = matches if row_indices is None else row_indices[matches]
            if not len(row_indices):
                break
        return np.empty(0, np.intp) if row_indices is None else row_indices


def compute_column_sums(block: RecordBlock) -> Floats:
    """Return the sums of the first `SUMMED_COLUMN_COUNT` columns, padded with zeros."""
    sums = np.zeros(SUMMED_COLUMN_COUNT)
    for index, cells in enumerate(block.columns[:SUMMED_COLUMN_COUNT]):
        sums[index] = np.nansum(parse_plain_numbers(cells))
    return sums


def _is_sum_row(block: RecordBlock, row_index: int, matching_count: int, previous_sums: Floats) -> bool:
    """Return whether at least two cells, and most of the `matching_count` data cells, are sums of their columns."""
    sum_count = 0
    for cells, previous_sum in zip(block.columns, previous_sums, strict=False):
        [value] = parse_plain_numbers(cells[row_index : row_index + 1])
        sample = parse_plain_numbers(cells[: min(row_index, _SAMPLE_ROWS)])
        if np.count_nonzero(np.nan_to_num(sample)) <= 3 or value == 0:
            continue
        if row_index <= _SAMPLE_ROWS or abs(value) > np.nanmax(np.abs(sample)):
            column_sum = previous_sum + np.nansum(parse_plain_numbers(cells[:row_index]))
            if np.isclose(column_sum, value, rtol=1e-4, atol=0):
                sum_count += 1
    return sum_count >= 2 and 3 * sum_count > 2 * min(matching_count, SUMMED_COLUMN_COUNT)


def _is_prose(label: str, counts: CellCounts) -> bool:
    max_space_count = 0 if counts.novel else 2
    return label.count(" ") > max_space_count or ":" in label or not label[0].isalnum()


def _is_footer_row(
    block: RecordBlock, profile: DataProfile, row_indices: Indices, position: int, previous_sums: Floats
) -> bool:
    row_index = row_indices[position]
    record = block.get_record(row_index)
    filled_count = count_filled_cells(record)
    counts = profile.classify_cells(record)
    label_index, label = next(((index, cell) for index, cell in enumerate(record) if cell), (0, "?"))
    label_cells = block.columns[label_index]
    if label_cells.dtype == pl.String and (label_cells == label).sum() == 1:
        if _TOTAL_LABEL.fullmatch(label):
            return True
        # A name whose other cells are empty is a data row, so a footnote needs further evidence.
        is_short = not counts.matching and filled_count <= min(profile.median_filled_count - 1, 2)
        follows_skipped_row = row_index - row_indices[max(position - 3, 0)] > min(position, 3)
        if is_short and (counts.misplaced or follows_skipped_row or _is_prose(label, counts)):
            return True
    # In a very short table, a full row may equal the sums by chance.
    may_be_sums = position >= 10 or filled_count < profile.median_filled_count
    return may_be_sums and _is_sum_row(block, row_index, counts.matching, previous_sums)


def count_footer_rows(block: RecordBlock, profile: DataProfile, row_indices: Indices, previous_sums: Floats) -> int:
    """Return how many of the last `row_indices` are a footer. `previous_sums` are those of the earlier chunks."""
    max_count = min(_MAX_FOOTER_ROWS, len(row_indices) - 1)
    for count in range(max_count):
        if not _is_footer_row(block, profile, row_indices, len(row_indices) - 1 - count, previous_sums):
            return count
    return max_count


@dataclass(frozen=True)
class ChunkParserState:
    """What the earlier chunks of a file pass to the next. The first chunk with rows determines the columns."""

    names: Record = field(default_factory=list)
    data_column_indices: list[int] = field(default_factory=list)
    column_sums: Floats = field(default_factory=lambda: np.zeros(SUMMED_COLUMN_COUNT))


class BuiltTable(NamedTuple):
    table: NamedTable
    state: ChunkParserState  # with the columns of `table`, and unchanged sums


def create_skipped_rows_note(kind: NoteKind, count: int) -> ReadNote:
    return ReadNote(kind, f"Skipped {format_count(count, SKIPPED_ROW_NOUNS[kind])}.", count)


def create_no_rows_error(source: str) -> EmptyTableError:
    return EmptyTableError(f"{source} has a header but no rows. Add the samples below it.")


def _select_data_rows(
    block: RecordBlock, header: HeaderInfo, previous_sums: Floats, *, is_last: bool
) -> tuple[Indices, list[ReadNote]]:
    notes = []
    data_mask = np.ones(len(block.columns[0]), bool)
    skipped_records = {NoteKind.EMPTY_ROWS: [""] * len(block.columns), NoteKind.REPEATED_HEADERS: header.names or []}
    for kind, record in skipped_records.items():
        if len(skipped_indices := block.find_equal_rows(record)):
            data_mask[skipped_indices] = False
            notes.append(create_skipped_rows_note(kind, len(skipped_indices)))
    row_indices = np.flatnonzero(data_mask)
    if not len(row_indices):
        raise create_no_rows_error(block.source)
    if is_last and (footer_count := count_footer_rows(block, header.profile, row_indices, previous_sums)):
        first_index = row_indices[-footer_count]
        location = block.get_location(first_index)
        excerpt = quote_text(" ".join(filter(None, block.get_record(first_index))), 30)
        message = (
            f"Skipped {format_count(footer_count, block.unit)} of totals or notes from {location.position}: {excerpt}."
        )
        notes.append(ReadNote(NoteKind.FOOTER, message, footer_count, location))
        row_indices = row_indices[:-footer_count]
    return row_indices, notes


def _align_header_names(header: HeaderInfo, columns: Sequence[pl.Series]) -> Record:
    names = [" ".join(name.split()) for name in header.names or []]
    # R writes no name above its row numbers.
    if names and len(names) == len(columns) - 1 and not columns[-1].has_nulls():
        first_values = parse_plain_numbers(columns[0].head(50))
        if len(first_values) > 2 and (first_values == np.arange(1, len(first_values) + 1)).all():
            return ["", *names]
    return names


def _classify_columns(names: Record, columns: Sequence[pl.Series], *, has_header: bool) -> tuple[list[int], list[int]]:
    """Return the indices of the data columns, and of the margin columns, which contain notes. The rest are empty."""
    data_indices: list[int] = []
    margin_indices: list[int] = []
    follows_empty_column = False
    last_named_index = max((index for index, name in enumerate(names) if name), default=-1)
    for index, (name, cells) in enumerate(zip(names, columns, strict=False)):
        if name:
            is_margin = follows_empty_column and name.endswith(":")
        else:
            filled_count = (cells.str.strip_chars() != "").sum() if cells.dtype == pl.String else cells.count()
            if filled_count == 0:
                follows_empty_column = bool(data_indices)
                continue
            is_mostly_empty = 2 * filled_count < len(cells)
            if has_header:
                is_margin = follows_empty_column or (is_mostly_empty and index > last_named_index)
            else:
                is_margin = follows_empty_column and is_mostly_empty
        (margin_indices if is_margin else data_indices).append(index)
    if not has_header:  # only its position identifies a column, so none in between may be removed
        data_indices = list(range(data_indices[0], data_indices[-1] + 1))
    return data_indices, [index for index in margin_indices if index not in data_indices]


def _check_cell_counts(
    block: RecordBlock,
    header: HeaderInfo,
    row_indices: Indices,
    columns: Sequence[pl.Series],
    state: ChunkParserState,
    extra_indices: list[int],
) -> None:
    """Raise ValueError for a line with too few or too many cells, which may have shifted into other columns.

    `extra_indices` are those of the non-empty columns that are not data columns.
    """
    data_width = state.data_column_indices[-1] + 1
    has_unnamed_column = (
        header.names is not None and len(state.data_column_indices) > len(header.names) and bool(state.names[0])
    )
    has_adjacent_extra = data_width in extra_indices
    if block.count_cells is None or not (
        columns[data_width - 1].has_nulls() or has_adjacent_extra or has_unnamed_column
    ):
        return
    cell_counts = block.count_cells()[row_indices]
    if header.names:
        expected_count = len(header.names)
        if data_width > expected_count and not has_unnamed_column:  # the header lacks its first name
            expected_count += 1
    else:
        expected_count = int(np.bincount(cell_counts).argmax())
    invalid_mask = cell_counts < min(data_width, expected_count)
    # With a trailing separator on every line, the overflow starts in the last expected cell.
    overflow_start = expected_count - 1 if has_adjacent_extra and expected_count > data_width else expected_count
    for cells in columns[overflow_start : data_width + 1]:
        is_filled = (cells.cast(pl.String).str.strip_chars().fill_null("") != "").to_numpy()
        invalid_mask |= (cell_counts > expected_count) & is_filled
    if invalid_mask.any():
        position = int(invalid_mask.argmax())
        reference = "the header has" if header.names else "most lines have"
        raise ValueError(
            f"{block.get_location(row_indices[position])}: the line has {format_count(cell_counts[position], 'cell')}, "
            f"but {reference} {expected_count}. Write a cell for each column on every line, and quote any that "
            "contains the separator."
        )


def _deduplicate_names(names: Sequence[str]) -> Iterator[str]:
    existing_names = set(names)
    occurrences = Counter[str]()
    for name in names:
        occurrences[name] += 1
        while occurrences[name] > 1 and f"{name} ({occurrences[name]})" in existing_names:
            occurrences[name] += 1
        yield name if occurrences[name] == 1 else f"{name} ({occurrences[name]})"


def _create_column_names(header: HeaderInfo, state: ChunkParserState) -> tuple[list[str], list[ReadNote]]:
    first_index = 0 if header.names else state.data_column_indices[0]
    names = [state.names[index] or f"column {index - first_index + 1}" for index in state.data_column_indices]
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if not duplicates:
        return names, []
    message = f"Numbered the columns that share a name: {format_quoted_list(duplicates)}."
    return list(_deduplicate_names(names)), [ReadNote(NoteKind.DUPLICATE_NAMES, message, len(duplicates))]


def build_table(
    block: RecordBlock,
    header: HeaderInfo,
    user_format: ColumnFormat,
    format_note: ReadNote,
    state: ChunkParserState,
    *,
    is_last: bool,
) -> BuiltTable:
    """Build the table of one chunk. Only the last chunk of a file may have a footer."""
    check_column_count(len(block.columns), block.source)
    has_header = header.names is not None
    row_indices, row_notes = _select_data_rows(block, header, state.column_sums, is_last=is_last)
    notes = [format_note, *header.notes, *row_notes]
    columns = list(block.columns)
    if len(row_indices) < len(columns[0]):
        columns = [cells.gather(row_indices) for cells in columns]

    names = state.names or _align_header_names(header, columns)
    names = names + [""] * (len(columns) - len(names))
    chunk_data_indices, chunk_margin_indices = _classify_columns(names, columns, has_header=has_header)
    state = ChunkParserState(names, state.data_column_indices or chunk_data_indices, state.column_sums)
    margin_indices = sorted(set(chunk_margin_indices) - set(state.data_column_indices))
    new_data_indices = sorted(set(chunk_data_indices) - set(state.data_column_indices))
    _check_cell_counts(block, header, row_indices, columns, state, margin_indices + new_data_indices)

    def get_location(row_index: int) -> SourceLocation:
        return block.get_location(row_indices[row_index])

    if new_data_indices:
        index = new_data_indices[0]
        raise ValueError(
            f"{get_location(columns[index].is_not_null().arg_true()[0])}: column {index + 1} has no name, "
            "and had no values further up. Name every column in a header."
        )
    if margin_indices:
        numbers = format_list(str(index + 1) for index in margin_indices)
        message = f"Skipped notes beside the table, in column {numbers}."
        notes.append(ReadNote(NoteKind.MARGIN_COLUMNS, message, len(margin_indices)))
    column_names, name_notes = _create_column_names(header, state)
    table_columns = [
        Column(name, columns[index], get_location)
        for name, index in zip(column_names, state.data_column_indices, strict=True)
    ]
    return BuiltTable(NamedTable(block.source, table_columns, notes + name_notes, user_format, has_header), state)
