"""Detection of the header, the preamble above it and the first data row, among the first records of a file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gramfit.exceptions import Message, Remedy
from gramfit.io.decoding import ReadOptions
from gramfit.tables.missing_values import is_numeric_missing_token
from gramfit.tables.number_parsing import MISDECODED_CURRENCIES
from gramfit.tables.table import LocationUnit, NoteKind, ReadNote, SourceLocation, normalize_name
from gramfit.utils.formatting import format_count

type Record = list[str]  # the stripped cells of a row

HEADER_SAMPLE_RECORDS = 400
# A number, date or time: digits first, and no more consecutive letters than a unit or a month has.
_VALUE = re.compile(
    rf"[-+−(]?\s*[$€£₪¥{''.join(MISDECODED_CURRENCIES)}]?\s*-?[.,]?\d(?!.*[^\W\d]{{5}})(?!(st|nd|rd|th)\b).*"
)
_LETTER = re.compile(r"(?![eE][-+\d])[^\W\d]")
_UNIT_SYMBOLS = "%‰°$€£₪¥₹" + "".join(MISDECODED_CURRENCIES)
_MAX_PROFILED_COLUMNS = 300
_MAX_SUBHEADER_ROWS = 2


def count_filled_cells(record: Record) -> int:
    return len(record) - record.count("")


class CellCounts(NamedTuple):
    """How the cells of one record compare with the data in their columns."""

    matching: int  # cells like the data
    misplaced: int  # words in a column of values
    novel: int  # new words in a column where a few words repeat


class _ColumnProfile(NamedTuple):
    has_values: bool  # whether most cells are numbers, dates or times
    has_letters: bool
    text_counts: Counter[str]  # among the distinct records


class DataProfile:
    """What the data rows look like, estimated from the second half of the sampled records."""

    def __init__(self, records: Sequence[Record]) -> None:
        rows = [record[:_MAX_PROFILED_COLUMNS] for record in records if any(record)]
        multicell_rows = [row for row in rows if count_filled_cells(row) > 1] or rows
        data_rows = multicell_rows[len(multicell_rows) // 2 :]
        self.median_filled_count = sorted(map(count_filled_cells, data_rows))[len(data_rows) // 2]
        self._columns: list[_ColumnProfile] = []
        distinct_rows = set(map(tuple, rows))
        for index in range(max(map(len, data_rows))):
            cells = [row[index] for row in data_rows if index < len(row) and not is_numeric_missing_token(row[index])]
            value_count = sum(1 for cell in cells if _VALUE.fullmatch(cell))
            column = _ColumnProfile(
                has_values=2 * value_count > len(cells),
                has_letters=any(map(_LETTER.search, cells)),
                text_counts=Counter(row[index] for row in distinct_rows if index < len(row)),
            )
            self._columns.append(column)

    def classify_cells(self, record: Record) -> CellCounts:
        matching_count = misplaced_count = novel_count = 0
        for cell, column in zip(record, self._columns, strict=False):
            if is_numeric_missing_token(cell):
                continue
            if column.has_values:
                # Above plain numbers, 400nm is a name.
                if _VALUE.fullmatch(cell) and (column.has_letters or not _LETTER.search(cell)):
                    matching_count += 1
                else:
                    misplaced_count += 1
            elif column.text_counts[cell] > 1:
                matching_count += 1
            elif 2 * len(column.text_counts) <= column.text_counts.total():
                novel_count += 1
        return CellCounts(matching_count, misplaced_count, novel_count)

    def is_full_width(self, record: Record) -> bool:
        """Return whether `record` has about as many cells as the data. A header may lack its first name."""
        filled_count = count_filled_cells(record[:_MAX_PROFILED_COLUMNS])
        lacks_only_first = filled_count > 0 and not record[0] and filled_count == self.median_filled_count - 1
        return 2 * filled_count > self.median_filled_count or lacks_only_first

    def has_only_names(self, record: Record) -> bool:
        counts = self.classify_cells(record)
        return counts.matching == 0 and counts.misplaced > 0


@dataclass(frozen=True)
class HeaderInfo:
    names: Record | None  # None if there is no header
    first_data_index: int  # among the records
    notes: list[ReadNote]
    profile: DataProfile


def _has_only_symbols(record: Record) -> bool:
    """Return whether `record` has only unit symbols and dashes, which underline the names or stand for no unit."""
    text = "".join(record)
    has_unit_symbol = not set(_UNIT_SYMBOLS).isdisjoint(text)
    return (count_filled_cells(record) > 1 or has_unit_symbol) and not text.strip(f"-–=:[]() {_UNIT_SYMBOLS}")


def _has_numeric_names(record: Record) -> bool:
    """Return whether the integers are evenly spaced like column names: 0, 1, 2 or 2019, 2020 or 400, 402, 404…"""
    numbers = [int(cell) for cell in record if re.fullmatch(r"[0-9]{1,9}", cell)]
    steps = {second - first for first, second in pairwise(numbers)}
    if len(steps) != 1 or 0 in steps:
        return False
    return len(numbers) >= 6 or 1900 <= numbers[0] <= numbers[-1] <= 2100 or numbers[:3] == [0, 1, 2]


def _find_header_by_content(records: Sequence[Record], full_indices: Sequence[int], profile: DataProfile) -> int | None:
    def score_header(index: int) -> tuple[int, bool]:
        return len(set(records[index]) - {""}), not records[index][0].endswith(":")

    top_record = records[full_indices[0]]
    counts = profile.classify_cells(top_record)
    has_names = counts.misplaced > 0 or counts.novel > counts.matching or counts.matching == 0
    has_numeric_names = _has_numeric_names(top_record) and not any(
        _has_numeric_names(records[index]) for index in full_indices[1:3]
    )
    header_index = full_indices[0] if has_names or has_numeric_names else None
    data_row_count = 1 if header_index is None else 0  # between the header and the current record
    for position, index in enumerate(full_indices[1:-1], 1):
        record = records[index]
        if not profile.has_only_names(record) or (header_index is not None and record == records[header_index]):
            data_row_count += 1
            continue
        follows_empty_row = not any(records[index - 1])
        max_filled_above = max(count_filled_cells(records[other]) for other in full_indices[:position])
        # A preamble may contain small tables of its own.
        starts_larger_table = (
            follows_empty_row or count_filled_cells(record) > max_filled_above
        ) and data_row_count < len(full_indices) - position
        is_better_header = (
            data_row_count == 0 and header_index is not None and score_header(index) > score_header(header_index)
        )
        if starts_larger_table or is_better_header:
            header_index = index
            data_row_count = 0
    return header_index


def _find_header_by_names(
    records: Sequence[Record], header_index: int | None, expected_names: Sequence[str]
) -> int | None:
    """Return a record with more of `expected_names` than the one at `header_index` has, or else that index."""
    expected_keys = set(map(normalize_name, expected_names[:_MAX_PROFILED_COLUMNS]))

    def count_matches(index: int) -> int:
        cells = records[index][: 2 * _MAX_PROFILED_COLUMNS]
        keys = {normalize_name(cell) for cell in cells if not _VALUE.fullmatch(cell) or len(cell) >= 4}
        return len(expected_keys & keys)

    match_count = 0 if header_index is None else count_matches(header_index)
    if 2 * match_count >= len(expected_keys):
        return header_index
    best_index = max(range(min(len(records), 10 + (header_index or 0))), key=count_matches)
    best_count = count_matches(best_index)
    return best_index if best_count > match_count and 2 * best_count >= len(expected_keys) else header_index


def detect_header(
    records: Sequence[Record],
    line_numbers: Sequence[int],
    source: str,
    options: ReadOptions,
    unit: LocationUnit = "line",
) -> HeaderInfo:
    """`line_numbers` has the number of each record in its file, and `unit` is what that number counts."""
    profile = DataProfile(records)
    nonempty_indices = [index for index, record in enumerate(records) if any(record)]
    full_indices = [index for index in nonempty_indices if profile.is_full_width(records[index])]
    if options.header is None:
        header_index = _find_header_by_content(records, full_indices, profile)
        header_index = _find_header_by_names(records, header_index, options.expected_names)
    elif options.header == 0:
        header_index = None
    else:
        header_index = next((index for index in nonempty_indices if line_numbers[index] == options.header), None)
        if header_index is None:
            statement = f"The header cannot be at {unit} {options.header}, which is empty or too far down."
            raise ValueError(Message(statement, Remedy.CORRECT_HEADER, "Check the number."))

    start_index = header_index
    if start_index is None:
        start_index = next(
            index
            for index in nonempty_indices
            if index >= full_indices[0] or profile.classify_cells(records[index]).matching
        )
    notes = []
    if preamble_count := nonempty_indices.index(start_index):
        location = SourceLocation(source, line_numbers[start_index], unit)
        message = f"Skipped {format_count(preamble_count, unit)} of titles or notes above {location.position}."
        notes.append(ReadNote(NoteKind.PREAMBLE, message, preamble_count, location))
    if header_index is None:
        message = Message("Found no header, so the columns are numbered.", Remedy.OVERRIDE_MISSING_HEADER)
        return HeaderInfo(None, start_index, [*notes, ReadNote(NoteKind.NO_HEADER, message)], profile)

    data_index = header_index + 1
    max_data_index = min(data_index + _MAX_SUBHEADER_ROWS, nonempty_indices[-1])
    while data_index < max_data_index and (
        profile.has_only_names(records[data_index]) or _has_only_symbols(records[data_index])
    ):
        location = SourceLocation(source, line_numbers[data_index], unit)
        message = f"Skipped {location.position}, which holds units or more names."
        notes.append(ReadNote(NoteKind.SUBHEADER, message, 1, location))
        data_index += 1
    first_name, *other_names = records[header_index]
    return HeaderInfo([first_name.removeprefix("# ").strip(), *other_names], data_index, notes, profile)
