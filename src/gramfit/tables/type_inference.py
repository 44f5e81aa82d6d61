"""Inference of each column's kind, format and values, for a whole table or for the successive chunks of one file.

A column's own cells decide first, then the other columns of its file, then the format of the training file.
What is still ambiguous after that is an error.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from gramfit.exceptions import InvalidCellsWarning, Message, Remedy
from gramfit.tables.date_parsing import convert_temporal_cells, parse_date_candidates, parse_iso_dates, parse_times
from gramfit.tables.missing_values import MAX_MISSING_TOKENS, NUMERIC_MISSING_PATTERN, mask_sentinel_codes
from gramfit.tables.number_parsing import (
    KNOWN_UNIT,
    OTHER_SEPARATOR,
    NumberCandidates,
    detect_decimal_separators,
    parse_number_candidates,
    parse_plain_numbers,
)
from gramfit.tables.table import Column, ColumnFormat, NamedTable, NoteKind, ReadNote, normalize_text
from gramfit.utils.formatting import format_quoted_list, quote_text
from gramfit.utils.typing import Array, Floats, Mask

_BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_KIND_DESCRIPTIONS = {"number": "a number", "boolean": "true or false", "date": "a date", "time": "a time of day"}
# A separator that cannot be grouping thousands.
_UNAMBIGUOUS_DECIMAL = r"(^|\D)(0|\d{4,})?[.,]\d|[.,](\d{0,2}|\d{4,})(\D|$)"
_DATE_COLUMN_NAME = re.compile(r"(^|[\W_])(date|datum|(time)?stamp|datetime)$", re.IGNORECASE)
_SPREADSHEET_EPOCH = 25_569  # a spreadsheet's serial number for 1 January 1970
_SAMPLE_SIZE = 1000
_MIN_KIND_FRACTION = 0.9  # of a column's non-missing cells
_MAX_CONTEXT_COLUMNS = 500


class _ParsedCells(NamedTuple):
    format: ColumnFormat
    values: Floats | None  # None for text


_TEXT = _ParsedCells(ColumnFormat("text"), None)


class ColumnParser:
    """Parses the columns of one table. Its other columns resolve what is ambiguous in one of them."""

    def __init__(self, table: NamedTable) -> None:
        self._table = table
        self._user_format = table.user_format
        self._user_codes: list[float] = []
        if numeric_tokens := [token for token in table.user_format.missing_tokens if re.search(r"\d", token)]:
            codes = parse_number_candidates(pl.Series(numeric_tokens)).merge_values()
            self._user_codes = codes[np.isfinite(codes)].tolist()

    @cached_property
    def _string_columns(self) -> list[pl.Series]:
        return [column.cells for column in self._table.columns if column.cells.dtype == pl.String][
            :_MAX_CONTEXT_COLUMNS
        ]

    @cached_property
    def _table_decimal_separators(self) -> set[str]:
        separators = detect_decimal_separators(self._string_columns)
        if any(column.cells.dtype.is_float() for column in self._table.columns):
            separators.add(".")
        return separators

    @cached_property
    def _table_date_orders(self) -> set[str]:
        return {
            date_order
            for cells in self._string_columns
            for date_order in parse_date_candidates(cells.unique().head(5000)).find_required_orders()
        }

    def parse_column(self, column: Column, training_format: ColumnFormat) -> Column:
        """Return `column` with its format and values. `training_format` is empty during training."""
        expected_kind = training_format.kind or column.format.kind
        if column.values is not None and column.format.kind == expected_kind:
            return column
        if expected_kind == "text":
            tokens = tuple(dict.fromkeys(self._user_format.missing_tokens + training_format.missing_tokens))
            text_format = ColumnFormat("text", missing_tokens=tokens)
            return column if column.format == text_format else replace(column, format=text_format, values=None)

        if column.cells.dtype == pl.String:
            column_format, values = self._parse_strings(column, training_format)
        else:
            column_format, values = _convert_typed_cells(column.cells)
        if values is None:
            return replace(column, format=replace(column_format, missing_tokens=self._user_format.missing_tokens))

        if column_format.kind == "number" and _has_spreadsheet_dates(column.name, values, training_format):
            column_format = replace(column_format, kind="date")
            values = values - _SPREADSHEET_EPOCH
        codes: tuple[float, ...] = ()
        if column_format.kind == "number":
            codes = tuple(sorted({*self._user_codes, *training_format.missing_codes}))
        if codes or np.isinf(values).any():
            values = np.where(np.isin(values, codes) | np.isinf(values), np.nan, values)
        column = replace(column, format=replace(column_format, missing_codes=codes), values=values)
        return _conform_to_training(column, training_format) if training_format.kind else column

    def _find_missing(self, texts: pl.Series, training_format: ColumnFormat) -> Mask:
        texts = texts.str.strip_chars()
        tokens = [*self._user_format.missing_tokens, *training_format.missing_tokens]
        return (texts.str.contains(NUMERIC_MISSING_PATTERN) | texts.is_in(tokens)).fill_null(True).to_numpy()

    def _sample_present_cells(self, cells: pl.Series, training_format: ColumnFormat) -> pl.Series:
        sample = cells.gather_every(1 + len(cells) // _SAMPLE_SIZE)
        missing_mask = self._find_missing(sample, training_format)
        if missing_mask.mean() > 0.9:
            return cells.filter(~self._find_missing(cells, training_format)).head(_SAMPLE_SIZE)
        return sample.filter(~missing_mask)

    def _parse_strings(self, column: Column, training_format: ColumnFormat) -> _ParsedCells:
        if (parsed := self._parse_ungrouped_numbers(column.cells, training_format)) is not None:
            return parsed
        kind = _infer_kind(self._sample_present_cells(column.cells, training_format), training_format.kind)
        if kind == "text":
            return _TEXT
        if kind == "date" and (days := parse_iso_dates(column.cells)) is not None:
            return _ParsedCells(ColumnFormat(kind), days)

        # Each distinct text is parsed once.
        texts = pl.Series(column.factorized.texts, dtype=pl.String)
        codes = column.factorized.codes
        missing_mask = self._find_missing(texts, training_format)
        present_texts = texts.clone().scatter(np.flatnonzero(missing_mask), None)
        column_format = ColumnFormat(kind)
        if kind == "number":
            column_format, values = self._parse_numbers(column, present_texts, training_format)
        elif kind == "date":
            column_format, values = self._parse_dates(column, present_texts, training_format)
        elif kind == "time":
            values = parse_times(present_texts)
        else:
            values = np.fmin(_parse_booleans(present_texts), parse_plain_numbers(present_texts))

        invalid_mask = np.isnan(values) & ~missing_mask
        if invalid_mask.any():
            if training_format.kind:
                _report_invalid_cells(column, invalid_mask[codes], missing_mask[codes], training_format.kind)
            elif kind == "boolean":
                return _TEXT
        detected_tokens = texts.filter(np.isnan(values) & (texts != "").to_numpy()).head(MAX_MISSING_TOKENS).to_list()
        tokens = tuple(dict.fromkeys([*self._user_format.missing_tokens, *detected_tokens]))
        return _ParsedCells(replace(column_format, missing_tokens=tokens), values[codes])

    def _parse_ungrouped_numbers(self, cells: pl.Series, training_format: ColumnFormat) -> _ParsedCells | None:
        """Fast path for a column in which every number is like -1234.5, or every number is like -1234,5."""
        sample = cells.head(_SAMPLE_SIZE)
        separator = "," if sample.str.contains(",", literal=True).any() else "."
        for texts in sample, cells:
            with_points = texts if separator == "." else texts.str.replace(",", ".", literal=True)
            numbers = with_points.cast(pl.Float64, strict=False)
            unparsed = texts.clear()
            if numbers.null_count() > texts.null_count():
                unparsed = texts.filter(numbers.is_null()).drop_nulls().unique(maintain_order=True).str.strip_chars()
            if not numbers.is_finite().any():
                return None
            if len(unparsed) and not self._find_missing(unparsed, training_format).all():
                return None
        if separator == "," and cells.str.contains(".", literal=True).any():
            return None

        user_separator = self._user_format.decimal_separator
        if sample.str.contains(_UNAMBIGUOUS_DECIMAL).any() or user_separator == separator:
            decimal_separator = separator
        elif separator == "," or cells.str.contains(".", literal=True).any():
            return None
        else:  # only integers
            decimal_separator = user_separator
        if user_separator not in ("", decimal_separator):
            return None
        detected_tokens = filter(None, unparsed.head(MAX_MISSING_TOKENS))
        tokens = tuple(dict.fromkeys([*self._user_format.missing_tokens, *detected_tokens]))
        return _ParsedCells(ColumnFormat("number", decimal_separator, missing_tokens=tokens), numbers.to_numpy())

    def _parse_numbers(
        self, column: Column, texts: pl.Series, training_format: ColumnFormat
    ) -> tuple[ColumnFormat, Floats]:
        candidates = parse_number_candidates(texts)
        user_separator = self._user_format.decimal_separator
        required_separators = [separator for separator in ".," if candidates.requires_separator(separator).any()]
        if len({user_separator, *required_separators} - {""}) > 1:
            separator = _resolve_mixed_separators(column, candidates, user_separator)
            values = candidates.merge_values()
        else:
            separator = user_separator or "".join(required_separators)
            if not separator and candidates.is_ambiguous.any():
                separator = self._resolve_ambiguous_separator(column, candidates, training_format)
            values = candidates.values[separator or "."]

        units = candidates.units.to_numpy()
        unit = _infer_unit(column, np.where(np.isnan(values), "", units), values)
        values = np.where((units == unit) | (units == ""), values, np.nan)
        thousands_separator = OTHER_SEPARATOR.get(separator, "")
        if separator and not texts.filter(np.isfinite(values)).str.contains(thousands_separator, literal=True).any():
            thousands_separator = ""
        return ColumnFormat("number", separator, thousands_separator, unit=unit), values

    def _resolve_ambiguous_separator(
        self, column: Column, candidates: NumberCandidates, training_format: ColumnFormat
    ) -> str:
        """Return the decimal separator of a column whose only separators are like that of 1,234."""
        is_ambiguous = candidates.is_ambiguous
        example = column.factorized.texts[int(is_ambiguous.argmax())]
        used_separator = "," if "," in example else "."
        if len(self._table_decimal_separators) == 1:
            return next(iter(self._table_decimal_separators))
        if used_separator in (training_format.decimal_separator, training_format.thousands_separator):
            return training_format.decimal_separator
        # If some numbers have no decimals, the others would not all have exactly three.
        integer_count = np.count_nonzero(candidates.is_number & ~is_ambiguous & (candidates.values["."] != 0))
        if integer_count >= 2 and np.count_nonzero(is_ambiguous) >= 20:
            return OTHER_SEPARATOR[used_separator]
        may_group_with_points = training_format.decimal_separator == "," or self._user_format.thousands_separator
        if used_separator == "." and not may_group_with_points:
            return "."
        problem = f"contains {quote_text(example)}, where {used_separator!r} may separate decimals or thousands"
        advice = Message("", Remedy.SET_DECIMAL_SEPARATOR, "Convert the column to a numeric type.")
        raise column.create_cell_error(is_ambiguous[column.factorized.codes], problem, advice)

    def _parse_dates(
        self, column: Column, texts: pl.Series, training_format: ColumnFormat
    ) -> tuple[ColumnFormat, Floats]:
        candidates = parse_date_candidates(texts)
        if np.array_equal(candidates.dmy, candidates.mdy, equal_nan=True):
            return ColumnFormat("date"), candidates.dmy
        codes = column.factorized.codes
        column_orders = candidates.find_required_orders()
        date_order = self._user_format.date_order
        if not date_order:
            required_orders = column_orders or self._table_date_orders
            if len(required_orders) == 1:
                [date_order] = required_orders
            elif not required_orders:
                date_order = training_format.date_order
        if not date_order and not column_orders:
            ambiguous_mask = (np.nan_to_num(candidates.dmy) != np.nan_to_num(candidates.mdy))[codes]
            problem = f"contains {column.quote_first(ambiguous_mask)}, where day or month may come first"
            advice = Message("", Remedy.SET_DATE_ORDER, "Convert the column to a date type.")
            raise column.create_cell_error(ambiguous_mask, problem, advice)

        date_order = date_order or "dmy"  # the column requires both orders, which is reported next
        values = candidates.get_values(date_order)
        invalid_mask = (np.isnan(values) & np.isfinite(candidates.merge_values()))[codes]
        if invalid_mask.any():
            problem = f"contains {column.quote_first(invalid_mask)}, which is no date in the order {date_order}"
            advice = Message("", Remedy.UNIFY_DATE_ORDER, "Write all its dates the same way.")
            raise column.create_cell_error(invalid_mask, problem, advice)
        return ColumnFormat("date", date_order=date_order), values


def _convert_typed_cells(cells: pl.Series) -> _ParsedCells:
    dtype = cells.dtype
    if not dtype.is_temporal():
        return _ParsedCells(ColumnFormat("boolean" if dtype == pl.Boolean else "number"), parse_plain_numbers(cells))
    if dtype == pl.Duration:
        return _ParsedCells(ColumnFormat("number"), convert_temporal_cells(cells))
    return _ParsedCells(ColumnFormat("time" if dtype == pl.Time else "date"), convert_temporal_cells(cells))


def _has_spreadsheet_dates(name: str, values: Floats, training_format: ColumnFormat) -> bool:
    """Return whether dates are expected, and `values` are plausible as a spreadsheet's serial numbers."""
    expects_dates = training_format.kind == "date" if training_format.kind else _DATE_COLUMN_NAME.search(name)
    return bool(expects_dates and 1e4 < np.fmin.reduce(values) <= np.fmax.reduce(values) < 7e4)


def _parse_booleans(texts: pl.Series) -> Floats:
    return np.array([_BOOLEANS.get(normalize_text(text or ""), np.nan) for text in texts])


def _infer_kind(sample: pl.Series, training_kind: str) -> str:
    """Return the kind of nearly all cells in `sample`, or else the kind in training, or else "text"."""
    default_kind = training_kind or "text"
    if training_kind == "boolean" or sample.is_empty():
        return default_kind
    if not sample.str.contains(r"\d").any():
        distinct_texts = sample.unique()
        is_boolean = len(distinct_texts) < 20 and np.isfinite(_parse_booleans(distinct_texts)).all()
        return "boolean" if is_boolean else default_kind
    candidates = parse_number_candidates(sample)
    unit_counts = candidates.units.filter(candidates.is_number).value_counts()
    number_count = sum(
        count for unit, count in unit_counts.rows() if not unit or KNOWN_UNIT.fullmatch(unit) or len(unit_counts) == 1
    )
    # A single invalid cell is tolerated in a short column too.
    min_count = min(_MIN_KIND_FRACTION * len(sample), max(len(sample) - 1, 3))
    if number_count >= min_count:
        return "number"
    if np.isfinite(parse_date_candidates(sample).merge_values()).sum() >= min_count:
        return "date"
    return "time" if np.isfinite(parse_times(sample)).sum() >= min_count else default_kind


def _resolve_mixed_separators(column: Column, candidates: NumberCandidates, user_separator: str) -> str:
    """Return the main decimal separator of a column that has both. That is valid only if no cell is ambiguous."""
    codes = column.factorized.codes
    separator = user_separator or max(".,", key=lambda option: candidates.requires_separator(option)[codes].sum())
    if candidates.is_ambiguous.any():
        invalid_mask = candidates.requires_separator(OTHER_SEPARATOR[separator])[codes]
        problem = f"contains {column.quote_first(invalid_mask)}, but its decimal separator is {separator!r}"
        raise column.create_cell_error(invalid_mask, problem, "Write all its numbers the same way.")
    return separator


def _infer_unit(column: Column, units: Array, values: Floats) -> str:
    """Return the one unit written beside the numbers. A rare suffix that is no known unit is a typing error."""
    distinct_units = sorted(set(units.tolist()) - {""})
    unitless_mask = (units == "") & np.isfinite(values) & (values != 0)
    is_uniform = len(distinct_units) == 1 and not unitless_mask.any()
    real_units: list[str] = [unit for unit in distinct_units if is_uniform or KNOWN_UNIT.fullmatch(unit)]
    if len(real_units) > 1 or (real_units == ["%"] and unitless_mask.any()):
        invalid_mask = (units == real_units[-1] if len(real_units) > 1 else unitless_mask)[column.factorized.codes]
        problem = f"contains {column.quote_first(invalid_mask)}, while other cells are in {quote_text(real_units[0])}"
        advice = Message("", Remedy.UNIFY_UNITS, "Write all its numbers in one unit, or drop the column.")
        raise column.create_cell_error(invalid_mask, problem, advice)
    return real_units[0] if real_units else ""


def _describe_wrong_kind(column: Column, mask: Mask, training_kind: str) -> str:
    return f"contains {column.quote_first(mask)}, which is not {_KIND_DESCRIPTIONS[training_kind]} as in training"


def _report_invalid_cells(column: Column, invalid_mask: Mask, missing_mask: Mask, training_kind: str) -> None:
    """Raise ValueError if most non-missing cells are invalid, and else warn."""
    problem = _describe_wrong_kind(column, invalid_mask, training_kind)
    if 2 * np.count_nonzero(invalid_mask) > np.count_nonzero(~missing_mask):
        advice = Message("", Remedy.DECLARE_MISSING_TOKEN, "Correct it or, if it is a missing value, use None or NaN.")
        raise column.create_cell_error(invalid_mask, problem, advice)
    location = column.get_location(int(invalid_mask.argmax()))
    message = f"{location}: column {quote_text(column.name)} {problem}; such cells will count as missing."
    warnings.warn(InvalidCellsWarning(message, column.name), stacklevel=2)


def _conform_to_training(column: Column, training_format: ColumnFormat) -> Column:
    """Return `column` with its kind in training, or raise ValueError if its kind or unit is incompatible."""
    present_mask = np.isfinite(column.numbers)
    if present_mask.any():
        advice = "Write it as the training file did."
        kinds = {column.format.kind, training_format.kind}
        if len(kinds) == 2 and kinds != {"number", "boolean"}:
            problem = _describe_wrong_kind(column, present_mask, training_format.kind)
            raise column.create_cell_error(present_mask, problem, advice)
        units = {column.format.unit, training_format.unit}
        if len(units) == 2 and ("" not in units or "%" in units):
            training_unit = quote_text(training_format.unit) if training_format.unit else "absent"
            problem = f"contains {column.quote_first(present_mask)}, but in training its unit was {training_unit}"
            raise column.create_cell_error(present_mask, problem, advice)
    return replace(column, format=replace(column.format, kind=training_format.kind))


def parse_columns(
    table: NamedTable, columns: Sequence[Column], training_formats: Sequence[ColumnFormat] | None = None
) -> list[Column]:
    """Return `columns`, which belong to `table`, with their formats and values."""
    parser = ColumnParser(table)
    training_formats = training_formats or [ColumnFormat()] * len(columns)
    return [
        parser.parse_column(column, training_format)
        for column, training_format in zip(columns, training_formats, strict=True)
    ]


def parse_table(table: NamedTable, columns: Sequence[Column] = ()) -> NamedTable:
    """Parse a training table, and add notes on its formats. Only `columns` are kept, unless that is empty."""
    if not columns and all(column.format.kind for column in table.columns):
        return table
    parsed_columns = parse_columns(table, columns or table.columns)
    code_notes: list[ReadNote] = []
    if not table.user_format.missing_tokens:
        parsed_columns, code_notes = mask_sentinel_codes(parsed_columns)
    notes = [*table.notes, *_create_format_notes(parsed_columns), *code_notes]
    return replace(table, columns=parsed_columns, notes=notes)


def _describe_format(column_format: ColumnFormat) -> Iterator[str]:
    if column_format.decimal_separator == ",":
        yield "with a decimal comma"
    if column_format.thousands_separator:
        yield f"with {column_format.thousands_separator!r} between thousands"
    if column_format.unit:
        yield f"as numbers in {quote_text(column_format.unit)}"
    if column_format.date_order:
        yield "with the day first" if column_format.date_order == "dmy" else "with the month first"
    if column_format.missing_tokens and column_format.kind != "text":
        yield f"with {format_quoted_list(column_format.missing_tokens, 4)} as missing"


def _create_format_notes(columns: Sequence[Column]) -> list[ReadNote]:
    names_by_description: dict[str, list[str]] = {}
    for column in columns:
        for description in _describe_format(column.format):
            names_by_description.setdefault(description, []).append(column.name)
    return [
        ReadNote(NoteKind.COLUMN_FORMAT, f"Read {format_quoted_list(names, 6)} {description}.")
        for description, names in names_by_description.items()
    ]


def _merge_formats(column_format: ColumnFormat, previous: ColumnFormat) -> ColumnFormat:
    """Return `column_format` with the separators, date order and unit of `previous`, where that has them."""
    separator_source = previous if previous.decimal_separator else column_format
    return replace(
        column_format,
        decimal_separator=separator_source.decimal_separator,
        thousands_separator=separator_source.thousands_separator,
        date_order=previous.date_order or column_format.date_order,
        unit=previous.unit or column_format.unit,
    )


def _are_conflicting(first: str, second: str) -> bool:
    return bool(first and second and first != second)


def _check_decimal_separator(column: Column, previous_separator: str) -> None:
    """Raise ValueError if a cell is a number only with the column's own separator."""
    texts, codes = column.factorized
    candidates = parse_number_candidates(pl.Series(texts, dtype=pl.String))
    invalid_mask = candidates.requires_separator(column.format.decimal_separator)[codes]
    if invalid_mask.any():
        example = column.quote_first(invalid_mask)
        problem = f"contains {example}, but other rows were read with {previous_separator!r} for decimals"
        advice = Message("", Remedy.UNIFY_DECIMAL_SEPARATOR, "Write all its numbers the same way.")
        raise column.create_cell_error(invalid_mask, problem, advice)


@dataclass
class FormatTracker:
    """Parses the chunks of one file with one decimal separator, date order and unit for each column.

    `formats` maps each column name to its format in the chunks so far.
    """

    formats: dict[str, ColumnFormat] = field(default_factory=dict)

    def parse_columns(
        self, table: NamedTable, columns: Sequence[Column], training_formats: Sequence[ColumnFormat]
    ) -> list[Column]:
        """Parse the next chunk, as the function `parse_columns` does."""
        parser = ColumnParser(table)
        parsed_columns = []
        for column, training_format in zip(columns, training_formats, strict=True):
            previous = self.formats.get(column.name, ColumnFormat())
            expected_format = _merge_formats(training_format, previous)
            parsed = parser.parse_column(column, expected_format)
            has_other_separator = _are_conflicting(previous.decimal_separator, parsed.format.decimal_separator)
            if has_other_separator:
                _check_decimal_separator(parsed, previous.decimal_separator)
            if has_other_separator or _are_conflicting(previous.date_order, parsed.format.date_order):
                # Parse again with the previous format enforced. That raises for a date that is invalid in its order.
                enforced_format = replace(
                    table.user_format, decimal_separator=previous.decimal_separator, date_order=previous.date_order
                )
                [parsed] = parse_columns(replace(table, user_format=enforced_format), [column], [expected_format])
            self.formats[column.name] = _merge_formats(parsed.format, previous)
            parsed_columns.append(parsed)
        return parsed_columns
