"""Numbers in locale and accounting formats, such as 1 234,5 and (12.50) and 7 % and $3."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from gramfit.utils.typing import Floats, Mask

OTHER_SEPARATOR = {".": ",", ",": "."}
KNOWN_UNIT = re.compile(
    r"[%‰$€£₪¥₹]|°[CF]?|[kmμ]?g|lbs?|oz|[kcmμ]?m[23]?|ft|in|mi|m?[lL]|m?s|sec|min|h|[kM]?Wh?|[kMG]B|km/h|mph|m/s"
    r"|USD|EUR|GBP|SEK|ILS|kr"
)
# If a cp1252 file has no other non-ASCII character than these symbols, it is equally valid cp1250 or cp1251.
# The keys are what those code pages make of them.
MISDECODED_CURRENCIES = {"Ł": "£", "Ј": "£", "Ą": "¥", "Ґ": "¥"}
_MISDECODED_SYMBOLS = MISDECODED_CURRENCIES | {"m˛": "m2", "mІ": "m2", "mł": "m3", "mі": "m3"}

_NUMBER_FIELDS = (
    r"^(?P<open>\()?(?P<sign>[-+])? ?(?P<currency>[$€£₪¥₹])? ?(?P<minus>-)?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?\.?)(?P<exponent>[eE][-+]?[0-9]+)?"
    r" ?(?P<unit>[\p{L}%‰°$€£₪¥₹][\p{L}%°/]{0,9}[23]?)?(?P<close>[-)])?$"
)
_SPACED_GROUPS = r"[0-9]{1,3}(?:[ '][0-9]{3})+"
# For each decimal separator. The integer part may be grouped in threes or, as in India, in twos before the last three.
_VALID_DIGITS = {
    ".": rf"^(?:[0-9]*|[1-9][0-9]{{0,2}}(?:,[0-9]{{2,3}})*,[0-9]{{3}}|{_SPACED_GROUPS})(?:\.[0-9]*)?$",
    ",": rf"^(?:[0-9]*|[1-9][0-9]{{0,2}}(?:\.[0-9]{{3}})+|{_SPACED_GROUPS})(?:,[0-9]+)?$",
}
_SAMPLE_CELLS_PER_COLUMN = 100


def parse_plain_numbers(cells: pl.Series) -> Floats:
    """Return NaN where a cell is not written like -1234.5."""
    return cells.cast(pl.Float64, strict=False).to_numpy()


@dataclass(frozen=True)
class NumberCandidates:
    """The value of each text for each decimal separator, or NaN where it is invalid; and each text's unit."""

    values: dict[str, Floats]
    units: pl.Series

    @property
    def is_number(self) -> Mask:
        return np.isfinite(self.values["."]) | np.isfinite(self.values[","])

    @property
    def is_ambiguous(self) -> Mask:
        """The texts with two different values, such as 1,234."""
        return np.abs(self.values["."] - self.values[","]) > 0

    def requires_separator(self, decimal_separator: str) -> Mask:
        """Return which texts are numbers only with this decimal separator."""
        return np.isfinite(self.values[decimal_separator]) & np.isnan(self.values[OTHER_SEPARATOR[decimal_separator]])

    def merge_values(self) -> Floats:
        """Return each text's only value, or the smaller one if it is ambiguous."""
        return np.fmin(self.values["."], self.values[","])


def _build_value_expression(decimal_separator: str) -> pl.Expr:
    has_open_parenthesis = pl.col("open").is_not_null()
    closing = pl.col("close").fill_null("")
    is_negative = has_open_parenthesis | (closing == "-") | (pl.coalesce("sign", "minus", pl.lit("")) == "-")
    digits = pl.col("digits").str.replace_many(
        [OTHER_SEPARATOR[decimal_separator], " ", "'", decimal_separator], ["", "", "", "."]
    )
    magnitude = (digits + pl.col("exponent").fill_null("")).cast(pl.Float64, strict=False)
    is_balanced = has_open_parenthesis == (closing == ")")
    is_valid = pl.col("digits").str.contains(_VALID_DIGITS[decimal_separator]) & is_balanced
    return pl.when(is_valid).then(pl.when(is_negative).then(-magnitude).otherwise(magnitude)).alias(decimal_separator)


def parse_number_candidates(texts: pl.Series) -> NumberCandidates:
    """Parse `texts` once with a decimal point and once with a decimal comma."""
    # The misdecoded symbols are replaced first, as normalization would decompose some of them.
    text = pl.col("text").str.replace_many(list(_MISDECODED_SYMBOLS), list(_MISDECODED_SYMBOLS.values()))
    text = text.str.normalize("NFKC").str.strip_chars(" \t\n\r\0\u200e\u200f")
    text = text.str.replace_many(["−", "–", "’"], ["-", "-", "'"])
    fields = texts.to_frame("text").select(text.str.extract_groups(_NUMBER_FIELDS)).unnest("text")
    parsed = fields.select(
        _build_value_expression("."), _build_value_expression(","), unit=pl.coalesce("currency", "unit", pl.lit(""))
    )
    # After a currency sign, a unit is a multiplier such as the k of $5k.
    has_multiplier = (fields["currency"].is_not_null() & fields["unit"].is_not_null()).to_numpy()
    values = {separator: np.where(has_multiplier, np.nan, parsed[separator].to_numpy()) for separator in _VALID_DIGITS}
    return NumberCandidates(values, parsed["unit"])


def detect_decimal_separators(columns: Iterable[pl.Series]) -> set[str]:
    """Return the decimal separators that some mostly numeric column requires."""
    samples = [cells.gather_every(1 + len(cells) // _SAMPLE_CELLS_PER_COLUMN).alias("") for cells in columns]
    if not samples:
        return set()
    candidates = parse_number_candidates(pl.concat(samples))
    sample_sizes = np.array([len(sample) for sample in samples])
    column_indices = np.repeat(np.arange(len(samples)), sample_sizes)
    is_numeric_column = np.bincount(column_indices, candidates.is_number, len(samples)) > sample_sizes / 2
    return {
        separator
        for separator in _VALID_DIGITS
        if (candidates.requires_separator(separator) & is_numeric_column[column_indices]).any()
    }
