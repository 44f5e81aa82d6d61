"""Excel and OpenDocument workbooks."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import polars as pl

from gramfit.exceptions import Message, Remedy
from gramfit.io.decoding import ReadOptions
from gramfit.io.header_detection import HEADER_SAMPLE_RECORDS, detect_header
from gramfit.io.table_builder import ChunkParserState, RecordBlock, build_table
from gramfit.tables.table import NamedTable, NoteKind, ReadNote, normalize_name
from gramfit.utils.formatting import format_quoted_list, quote_text
from gramfit.utils.resources import check_data_memory

if TYPE_CHECKING:
    from fastexcel import DType, ExcelReader

WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Bytes of memory while reading, for each byte of the decompressed file.
_MEMORY_PER_XLS_BYTE = 10
_MEMORY_PER_XML_BYTE = 4


def _check_workbook_memory(content: bytes, source: str) -> None:
    """A workbook cannot be read in chunks."""
    required_bytes = _MEMORY_PER_XLS_BYTE * len(content)
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        required_bytes = _MEMORY_PER_XML_BYTE * sum(member.file_size for member in archive.infolist())
    check_data_memory(required_bytes, f"The workbook {source}", "Save its sheet as CSV, which can be streamed.")


def _find_sheet(names: Sequence[str], requested: str, source: str) -> str:
    """Match by exact name, then by normalized name, then by number."""
    matches = [name for name in names if name == requested]
    matches += [name for name in names if normalize_name(name) == normalize_name(requested)]
    matches += [name for number, name in enumerate(names, 1) if str(number) == requested]
    if not matches:
        raise ValueError(f"{source} has no sheet {quote_text(requested)}. Its sheets are {format_quoted_list(names)}.")
    return matches[0]


def _load_cells(workbook: ExcelReader, sheet_name: str) -> list[pl.Series]:
    """Return the columns of a sheet as strings, which are then parsed like those of a CSV file."""

    @cache
    def load_columns(dtype: DType) -> list[pl.Series]:
        return workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes=dtype).to_polars().get_columns()

    columns = []
    for index, raw_cells in enumerate(load_columns("string")):
        cells = raw_cells.str.strip_chars().str.replace(r"^1899-12-3[01] ", "")  # a time of day has this date
        # As a string, a number has only nine decimals.
        numbers = load_columns("float")[index]
        is_rounded = (cells.cast(float, strict=False) != numbers).fill_null(False)
        cells = numbers.cast(pl.String).zip_with(is_rounded, cells)
        # The number 1.234 gets a fourth decimal, so that it is not parsed as 1234. Only text loads as a null Boolean.
        is_ambiguous = cells.str.contains(r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$").fill_null(False)
        if is_ambiguous.any():
            cells = (cells + "0").zip_with(is_ambiguous & load_columns("boolean")[index].is_not_null(), cells)
        columns.append(cells.replace("", None))
    return columns


def _parse_sheet(columns: list[pl.Series], source: str, sheet_name: str, options: ReadOptions) -> NamedTable:
    sample_columns = (cells.head(HEADER_SAMPLE_RECORDS).fill_null("") for cells in columns)
    records = [list(row) for row in zip(*sample_columns, strict=True)]
    if not any(map(any, records)):
        raise ValueError(
            f"{source}: sheet {quote_text(sheet_name)} starts with {HEADER_SAMPLE_RECORDS} empty rows. "
            "Move its table up."
        )
    header = detect_header(records, range(1, len(records) + 1), source, options, "row")
    start = header.first_data_index
    block = RecordBlock(source, [cells[start:] for cells in columns], lambda index: start + index + 1, unit="row")
    note = ReadNote(NoteKind.SHEET, f"Read the sheet {quote_text(sheet_name)}.")
    return build_table(block, header, options.format, note, ChunkParserState(), is_last=True).table


def _select_table(tables: dict[str, NamedTable], source: str, expected_names: Sequence[str]) -> NamedTable:
    expected_keys = set(map(normalize_name, expected_names))

    def score_table(table: NamedTable) -> tuple[int, bool]:
        return len(expected_keys & {normalize_name(column.name) for column in table.columns}), len(table.columns) > 1

    best_score = max(map(score_table, tables.values()))
    best_sheets = [sheet_name for sheet_name, table in tables.items() if score_table(table) == best_score]
    if len(best_sheets) > 1:
        statement = f"{source} has tables on the sheets {format_quoted_list(best_sheets)}."
        raise ValueError(Message(statement, Remedy.SET_SHEET, "Choose one."))
    return tables[best_sheets[0]]


def parse_workbook(content: bytes, source: str, options: ReadOptions) -> NamedTable:
    """Parse `options.sheet`, or else the only sheet that has a table with the expected columns."""
    import fastexcel

    _check_workbook_memory(content, source)
    try:
        workbook = fastexcel.read_excel(content)
        names = [_find_sheet(workbook.sheet_names, options.sheet, source)] if options.sheet else workbook.sheet_names
        sheets = {name: _load_cells(workbook, name) for name in names}
    except fastexcel.FastExcelError as error:
        raise ValueError(
            f"{source} cannot be read as a workbook ({quote_text(str(error).splitlines()[0], 90)}). "
            "Extract it if it is an archive, or save it again without a password."
        ) from None
    tables: dict[str, NamedTable] = {}
    errors: list[ValueError] = []
    for name, columns in sheets.items():
        if any(cells.count() for cells in columns):
            try:
                tables[name] = _parse_sheet(columns, source, name, options)
            except ValueError as error:
                errors.append(error)
    if not tables:
        raise errors[0] if errors else ValueError(f"{source} has only empty cells. Pass a table with rows.")
    return _select_table(tables, source, options.expected_names)
