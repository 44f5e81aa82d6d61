"""Columns and tables before any encoding, with the locations of their rows and the notes on how they were read.

This module does not import Polars, so that encoders and model files can use its record types without it.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np
from scipy import sparse

from gramfit.exceptions import Message, Remedy, prefix_message
from gramfit.utils.formatting import format_quoted_list, quote_text
from gramfit.utils.typing import Floats, Indices, Mask

if TYPE_CHECKING:
    import polars as pl

type LocationUnit = Literal["line", "row", "row index"]

MAX_COLUMNS = 100_000

type RowLocator = Callable[[int], SourceLocation]


@dataclass(frozen=True)
class SourceLocation:
    """The position of a row in its file or data frame.

    Lines and rows are numbered from 1, and a row index from 0. `source` is empty for in-memory data.

    >>> print(SourceLocation("data.csv", 3))
    data.csv, line 3
    """

    source: str
    number: int
    unit: LocationUnit = "line"

    @property
    def position(self) -> str:
        """The position without the source, such as "line 3"."""
        return f"{self.unit} {self.number}"

    def __str__(self) -> str:
        return f"{self.source}, {self.position}" if self.source else self.position.capitalize()


def locate_row_index(row_index: int) -> SourceLocation:
    """Return the location of a row of in-memory data."""
    return SourceLocation("", row_index, "row index")


class NoteKind(Enum):
    """What a `ReadNote` reports."""

    # The format of a file
    ASCII_TEXT = auto()
    UNICODE_TEXT = auto()
    LEGACY_TEXT = auto()  # in a code page, which detection may have confused with another
    LIBSVM_TEXT = auto()
    PARQUET = auto()
    SHEET = auto()
    PARTITIONS = auto()

    # Its layout
    PREAMBLE = auto()
    NO_HEADER = auto()
    SUBHEADER = auto()
    EMPTY_ROWS = auto()
    REPEATED_HEADERS = auto()
    FOOTER = auto()
    MARGIN_COLUMNS = auto()
    DUPLICATE_NAMES = auto()

    # Its cells
    COLUMN_FORMAT = auto()
    MISSING_CODE = auto()
    SUSPECTED_MISSING_CODE = auto()
    UNLABELED_ROWS = auto()
    LABEL_VARIANTS = auto()
    UNSEEN_CATEGORY = auto()
    IMPUTED_VALUES = auto()


_ROUTINE_KINDS = frozenset(
    {NoteKind.ASCII_TEXT, NoteKind.UNICODE_TEXT, NoteKind.LIBSVM_TEXT, NoteKind.PARQUET, NoteKind.SHEET}
)


@dataclass(frozen=True)
class ReadNote:
    """One decision taken while reading a table.

    Attributes
    ----------
    kind : NoteKind
        What the note reports. Code inspects this, never `message`.
    message : str
        The note as a sentence. It is a `Message` if it recommends a remedy.
    count : int
        The number of rows or values concerned, or 0 if that does not apply.
    location : SourceLocation or None
        The first row concerned, if the message names it.
    """

    kind: NoteKind
    message: str
    count: int = 0
    location: SourceLocation | None = None

    @property
    def is_routine(self) -> bool:
        """Whether the note only names a file format that cannot have been misdetected."""
        return self.kind in _ROUTINE_KINDS

    def __str__(self) -> str:
        return str(self.message)


def normalize_text(text: str) -> str:
    """Remove the differences that come from typing: letter case, spacing, a final period and Unicode forms.

    Case distinguishes grades and genotypes, so a, A, aa and Aa keep theirs.
    """
    text = " ".join(unicodedata.normalize("NFKC", text).replace("\0", "").split())
    is_case_sensitive = len(text) <= 2 and len(set(text.casefold())) <= 1
    return text if is_case_sensitive else text.casefold().removesuffix(".")


def normalize_name(name: str) -> str:
    """Return the key by which column names are matched. It is the same for `Weight (kg)` and `weight_kg`."""
    return re.sub(r"[\s_()\[\]]", "", normalize_text(name).casefold())


def check_column_count(column_count: int, source: str) -> None:
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"{source} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Pass the data as LIBSVM text "
            "or as a matrix, or transpose it if each column is a sample."
        )


def pad_csr_columns(X: sparse.csr_array | sparse.csr_matrix, column_count: int) -> sparse.csr_array:
    """Return a view of `X` with zero columns appended, so that it has at least `column_count` columns."""
    return sparse.csr_array((X.data, X.indices, X.indptr), shape=(X.shape[0], max(X.shape[1], column_count)))


@dataclass(frozen=True)
class ColumnFormat:
    """How the cells of a column are written. A field is empty where nothing is known.

    Attributes
    ----------
    kind : {"", "number", "boolean", "date", "time", "text"}
        The type of the values.
    decimal_separator : {"", ".", ","}
        The character before the decimals.
    thousands_separator : {"", ".", ","}
        The character between groups of digits.
    date_order : {"", "dmy", "mdy"}
        Whether the day or the month comes first.
    unit : str
        The unit or currency written beside the numbers.
    missing_tokens : tuple of str
        Texts that stand for a missing value.
    missing_codes : tuple of float
        Numbers that stand for a missing value.
    """

    kind: str = ""
    decimal_separator: str = ""
    thousands_separator: str = ""
    date_order: str = ""
    unit: str = ""
    missing_tokens: tuple[str, ...] = ()
    missing_codes: tuple[float, ...] = ()


class Factorization(NamedTuple):
    """The distinct texts of a column in order of appearance, and each cell's index among them."""

    texts: list[str]
    codes: Indices


class InvalidCellError(ValueError):
    """A column has `cell_count` cells that cannot be parsed, the first at `location`. `advice` may be a `Message`."""

    def __init__(
        self, location: SourceLocation, column_name: str, problem: str, advice: str, cell_count: int = 1
    ) -> None:
        total = f" ({cell_count:,} such cells in all)" if cell_count > 1 else ""
        super().__init__(prefix_message(f"{location}: column {quote_text(column_name)} {problem}{total}.", advice))
        self.location = location
        self.column_name = column_name
        self.problem = problem
        self.advice = advice
        self.cell_count = cell_count

    @property
    def row_index(self) -> int | None:
        """The index of the first such cell in a data frame, or None if the cell comes from a file."""
        return self.location.number if self.location.unit == "row index" else None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.location, self.column_name, self.problem, self.advice, self.cell_count)


@dataclass(frozen=True, eq=False)
class Column:
    """The raw cells of a column and, once they are parsed, their format and values.

    `values` is NaN where a cell is missing. A date is in days since 1970, and a time is a fraction of a day.
    """

    name: str
    cells: pl.Series
    get_location: RowLocator = locate_row_index
    format: ColumnFormat = ColumnFormat()
    values: Floats | None = None

    def select_rows(self, row_indices: Indices) -> Self:
        return replace(
            self,
            cells=self.cells.gather(row_indices),
            values=None if self.values is None else self.values[row_indices],
            get_location=lambda row_index: self.get_location(int(row_indices[row_index])),
        )

    def with_format(self, column_format: ColumnFormat) -> Self:
        """Return a copy with another format. It shares `factorized`, if that has been computed."""
        column = replace(self, format=column_format)
        if "factorized" in vars(self):
            vars(column)["factorized"] = self.factorized
        return column

    @cached_property
    def numbers(self) -> Floats:
        """The parsed values, or else the cells as numbers; NaN where a cell is not a number."""
        return self.cells.cast(float, strict=False).to_numpy() if self.values is None else self.values

    @cached_property
    def factorized(self) -> Factorization:
        import polars as pl

        is_float = self.cells.dtype.is_float()
        cells = self.cells.fill_nan(None) if is_float else self.cells
        cells = cells.cast(pl.String).fill_null("")
        texts = cells.unique(maintain_order=True)
        codes = cells.cast(pl.Enum(texts)).to_physical().to_numpy().astype(np.intp)
        if is_float:
            texts = texts.str.strip_suffix(".0")
        elif self.cells.dtype == pl.Boolean:
            texts = texts.str.to_titlecase()
        return Factorization(texts.str.strip_chars().to_list(), codes)

    def get_text(self, row_index: int) -> str:
        cell = self.cells[row_index]
        return "" if cell is None else str(cell).strip()

    def quote_first(self, mask: Mask) -> str:
        """Quote the first cell for which `mask` is true."""
        return quote_text(self.get_text(int(mask.argmax())))

    def get_finite_numbers(self) -> Floats:
        """Return `numbers`, or raise ValueError if one of them is missing."""
        invalid_mask = ~np.isfinite(self.numbers)
        if invalid_mask.any():
            text = self.get_text(int(invalid_mask.argmax()))
            problem = f"contains {quote_text(text)}, which is not a finite number" if text else "is empty"
            raise self.create_cell_error(invalid_mask, problem, "Correct the cell or remove the row.")
        return self.numbers

    def create_cell_error(self, invalid_mask: Mask, problem: str, advice: str) -> InvalidCellError:
        """Return an error that locates the first invalid cell. `advice` may be a `Message`."""
        location = self.get_location(int(invalid_mask.argmax()))
        return InvalidCellError(location, self.name, problem, advice, int(np.count_nonzero(invalid_mask)))


@dataclass(frozen=True)
class NamedTable:
    """Named columns, as in a CSV file.

    `user_format` is what the user has specified about the cells. Without `has_header`, the names only number the
    columns, and the table has all the columns of its file.
    """

    source: str
    columns: Sequence[Column]
    notes: Sequence[ReadNote] = ()
    user_format: ColumnFormat = ColumnFormat()
    has_header: bool = True

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    def get_location(self, row_index: int) -> SourceLocation:
        return self.columns[0].get_location(row_index)

    def select_rows(self, row_indices: Indices) -> Self:
        return replace(self, columns=[column.select_rows(row_indices) for column in self.columns])

    def find_columns(self, names: Sequence[str], purpose: str) -> list[Column]:
        """Return the columns called `names`. Case and spacing matter only where they distinguish two columns.

        `purpose` completes the error message for an absent column, as in "which the model needs".
        """
        by_name = {column.name: column for column in self.columns}
        requested_names = set(names)
        by_key: dict[str, list[Column]] = {}
        if not requested_names <= by_name.keys():
            for column in self.columns:
                if column.name not in requested_names:
                    by_key.setdefault(normalize_name(column.name), []).append(column)
        columns = []
        for name in names:
            matches = [by_name[name]] if name in by_name else by_key.pop(normalize_name(name), [])
            if len(matches) != 1:
                raise ValueError(self._describe_missing_column(name, purpose, requested_names))
            columns.append(matches[0])
        return columns

    def _describe_missing_column(self, name: str, purpose: str, requested_names: set[str]) -> str:
        names = list(dict.fromkeys(column.name for column in self.columns))
        statement = (
            f"{self.source} has no column {quote_text(name)}, {purpose}. Its columns are {format_quoted_list(names)}."
        )
        if not self.has_header:
            return Message(statement, Remedy.SET_HEADER, "It seems to have no header: add one.")
        similar_names = get_close_matches(name, [other for other in names if other not in requested_names], 1)
        advice = f"Is it {quote_text(similar_names[0])}?" if similar_names else "Check the header."
        return f"{statement} {advice}"


@dataclass(frozen=True)
class IndexedTable:
    """Numbered features, as in LIBSVM text.

    Column j of `matrix` is the file's feature index j. `index_base` is 0 if the file uses that index, and else 1.
    """

    source: str
    matrix: sparse.csr_array
    get_location: RowLocator
    labels: Column | None
    index_base: int = 1
    notes: Sequence[ReadNote] = ()

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def select_rows(self, row_indices: Indices) -> Self:
        return replace(
            self,
            matrix=self.matrix[row_indices],
            get_location=lambda row_index: self.get_location(int(row_indices[row_index])),
            labels=None if self.labels is None else self.labels.select_rows(row_indices),
        )


type Table = NamedTable | IndexedTable
