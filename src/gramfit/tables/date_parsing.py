"""Dates and times of day in common formats. A date is in days since 1970, and a time is a fraction of a day."""

import calendar
from typing import NamedTuple

import numpy as np
import polars as pl

from gramfit.utils.typing import Floats

_TIME_PATTERN = (
    r"(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}(?:\.[0-9]+)?))? ?(?P<meridiem>[ap]m)?"
    r" ?(?:z|utc|gmt|(?P<offset_hour>[-+][0-9]{2}):?(?P<offset_minute>[0-9]{2})?)?"
)
_WEEKDAY_PATTERN = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_FIELD_PATTERN = r"[0-9]{1,4}(?:st|nd|rd|th)?|[a-z]{3,9}"
_DATE_PATTERN = (
    rf"^{_WEEKDAY_PATTERN}(?P<first>{_FIELD_PATTERN})(?P<separator>[-./ ])+(?P<middle>{_FIELD_PATTERN})"
    rf"(?:[-./, ]+(?P<last>[0-9]{{1,4}}))?(?:[t, ]+{_TIME_PATTERN})?$"
)
# The members of `calendar.Month` are English in every locale.
_MONTH_NUMBERS = {month.name.lower()[:length]: month.value for month in calendar.Month for length in (3, 4, 9)}
_ISO_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S")
_ISO_SAMPLE_SIZE = 50
_SECONDS_PER_DAY = 86_400
_MICROSECONDS_PER_DAY = 86_400e6
_TWO_DIGIT_YEAR_PIVOT = 69  # as in POSIX: 69 is 1969, and 68 is 2068


class DateCandidates(NamedTuple):
    """The value of each text with the day first and with the month first, or NaN where it is invalid."""

    dmy: Floats
    mdy: Floats

    def get_values(self, date_order: str) -> Floats:
        return self.dmy if date_order == "dmy" else self.mdy

    def merge_values(self) -> Floats:
        """Return each text's only value, or the earlier one if it is ambiguous."""
        return np.fmin(self.dmy, self.mdy)

    def find_required_orders(self) -> set[str]:
        """Return the orders that some text requires, as it is no date in the other order."""
        orders = set()
        if (np.isfinite(self.dmy) & np.isnan(self.mdy)).any():
            orders.add("dmy")
        if (np.isfinite(self.mdy) & np.isnan(self.dmy)).any():
            orders.add("mdy")
        return orders


class _DateField(NamedTuple):
    number: Floats  # NaN unless the field is a number
    named_month: Floats  # NaN unless it is the name of a month
    length: Floats


def _select_number(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.Float64, strict=False)


def _build_day_fraction_expression() -> pl.Expr:
    hour = _select_number("hour")
    meridiem = pl.col("meridiem")
    hour = pl.when(meridiem.is_null()).then(hour).when(meridiem == "pm").then(hour % 12 + 12).otherwise(hour % 12)
    offset_sign = pl.when(pl.col("offset_hour").str.starts_with("-")).then(-1).otherwise(1)
    offset_minutes = 60 * _select_number("offset_hour") + _select_number("offset_minute").fill_null(0) * offset_sign
    minutes = 60 * hour + _select_number("minute") - offset_minutes.fill_null(0)
    return (60 * minutes + _select_number("second").fill_null(0)) / _SECONDS_PER_DAY


def _extract_fields(texts: pl.Series, pattern: str) -> pl.DataFrame:
    return texts.str.strip_chars().str.to_lowercase().str.extract_groups(pattern).struct.unnest()


def parse_times(texts: pl.Series) -> Floats:
    """Return NaN where a text is not a time of day."""
    is_valid = (_select_number("hour") <= 24) & (_select_number("minute") < 60)
    fields = _extract_fields(texts, f"^{_TIME_PATTERN}$")
    return fields.select(pl.when(is_valid).then(_build_day_fraction_expression())).to_series().to_numpy()


def _parse_date_field(texts: pl.Series) -> _DateField:
    digits = texts.str.strip_chars_end("stndrh")  # the letters of 1st, 2nd, 3rd and 4th
    return _DateField(
        number=digits.cast(pl.Float64, strict=False).to_numpy(),
        named_month=texts.replace_strict(_MONTH_NUMBERS, default=None, return_dtype=pl.Float64).to_numpy(),
        length=digits.str.len_chars().to_numpy(),
    )


def _compute_epoch_days(year: Floats, month: Floats, day: Floats) -> Floats:
    is_valid = (year >= 1500) & (year <= 2500) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(is_valid, 12 * (year - 1970) + month - 1, 0).astype(np.int64).astype("M8[M]")
    month_start = months.astype("M8[D]").astype(np.int64)
    next_month_start = (months + np.timedelta64(1, "M")).astype("M8[D]").astype(np.int64)
    return np.where(is_valid & (month_start + day <= next_month_start), month_start + day - 1, np.nan)


def parse_date_candidates(texts: pl.Series) -> DateCandidates:
    """Parse `texts` once with the day first and once with the month first.

    The two agree where the format leaves no choice: 2024-01-31, 31 Jan 2024, or 31.01.2024 with periods.
    """
    fields = _extract_fields(texts, _DATE_PATTERN)
    first = _parse_date_field(fields["first"])
    middle = _parse_date_field(fields["middle"])
    last = _parse_date_field(fields["last"])
    has_periods = (fields["separator"] == ".").fill_null(False).to_numpy()
    has_spaces = (fields["separator"] == " ").fill_null(False).to_numpy()
    day_fraction = fields.select(_build_day_fraction_expression().fill_null(0)).to_series().to_numpy()

    starts_with_year = (first.length == 4) & ~np.isnan(first.number)
    starts_with_month_name = ~np.isnan(first.named_month)
    has_no_day = np.isnan(last.number)
    has_only_digits = ~starts_with_month_name & np.isnan(middle.named_month)

    century = np.where(last.number < _TWO_DIGIT_YEAR_PIVOT, 2000, 1900)
    trailing_year = np.where(last.length == 4, last.number, np.where(last.length == 2, last.number + century, np.nan))
    trailing_year = np.where(has_no_day & (middle.length == 4), middle.number, trailing_year)
    year = np.where(starts_with_year, first.number, trailing_year)
    # These are numbers, such as 2024.01.
    year[has_only_digits & (has_spaces | (has_no_day & (has_periods | (middle.length < 2))))] = np.nan
    middle_value = np.fmin(middle.number, middle.named_month)

    def compute_values(*, prefer_month_first: bool) -> Floats:
        is_month_first = starts_with_month_name | has_no_day
        if prefer_month_first:
            is_month_first |= has_only_digits & ~has_periods
        is_month_first &= ~starts_with_year
        month = np.where(is_month_first, np.fmin(first.number, first.named_month), middle_value)
        day = np.where(starts_with_year, last.number, np.where(is_month_first, middle_value, first.number))
        return _compute_epoch_days(year, month, np.where(has_no_day, 1, day)) + day_fraction

    return DateCandidates(dmy=compute_values(prefer_month_first=False), mdy=compute_values(prefer_month_first=True))


def convert_temporal_cells(cells: pl.Series) -> Floats:
    """Convert a series of dates, times or durations to days."""
    if cells.dtype == pl.Time:
        return cells.cast(pl.Int64).to_numpy() / (1000 * _MICROSECONDS_PER_DAY)
    microseconds = cells.dt.total_microseconds() if cells.dtype == pl.Duration else cells.dt.epoch("us")
    return microseconds.to_numpy() / _MICROSECONDS_PER_DAY


def _parse_with_format(cells: pl.Series, date_format: str) -> pl.Series | None:
    parsed = cells.str.to_datetime(date_format, strict=False, cache=False)
    if parsed.null_count() > cells.null_count() or not cells.head(_ISO_SAMPLE_SIZE).str.contains("^[0-9]{4}-").all():
        return None
    return parsed


def parse_iso_dates(cells: pl.Series) -> Floats | None:
    """Fast path for the most common formats. Return None unless one of them fits every cell."""
    for date_format in _ISO_FORMATS:
        if _parse_with_format(cells.head(_ISO_SAMPLE_SIZE), date_format) is None:
            continue
        if (parsed := _parse_with_format(cells, date_format)) is not None:
            return convert_temporal_cells(parsed)
    return None
