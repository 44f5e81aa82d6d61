"""Every list of missing-value tokens, and the detection of sentinel codes such as -999.

The lists differ on purpose: the more likely a token is to be real data in its context, the shorter the list.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gramfit.exceptions import Message, Remedy
from gramfit.tables.table import Column, NoteKind, ReadNote
from gramfit.utils.formatting import format_quoted_list
from gramfit.utils.typing import Floats

# Among numbers or dates, these are missing values. Among words, they are categories like any other.
# The pattern is valid for both `re` and Polars.
NUMERIC_MISSING_PATTERN = (
    r"(?i)^([\W_]*|n/?a|n\.a\.?|[-+]?nan|nat|null|none|nil|missing|unknown|<na>|#[\w/]+[!?]?|[-+]?inf(inity)?)$"
)
_NUMERIC_MISSING = re.compile(NUMERIC_MISSING_PATTERN)
# At prediction, one of these normalized categories stands in for another that occurred in training.
_CATEGORY_MISSING = re.compile(r"[\W_]*|n/?a|nan|null|<na>")
# An ONNX graph has no regular expressions, so it lists the common spellings of those.
EXPORTED_MISSING_TOKENS = ("", "?", "-", "NA", "N/A", "NaN", "null", "<NA>")
# In a text target, these normalized labels mean that the row has no label. "NA" and "None" may be classes.
MISSING_LABELS = frozenset({"", "?", "nan", "#n/a", "<na>"})
# `str` of the missing values of Python, NumPy and pandas.
MISSING_OBJECT_STRINGS = frozenset({"None", "nan", "<NA>", "NaT"})

MAX_MISSING_TOKENS = 100  # that are recorded for one column

_ALL_NINES = re.compile(r"-?9{2,}(\.9+|\.0)")
_ROUND_NEGATIVE = re.compile(r"-[1-9]0*\.0")
_MIN_COLUMNS_WITH_CODE = 3


def is_numeric_missing_token(text: str) -> bool:
    """Return whether `text` is a missing value in a column of numbers or dates."""
    return _NUMERIC_MISSING.match(text) is not None


def is_missing_category(key: str) -> bool:
    """Return whether the normalized category `key` is a spelling of a missing value."""
    return _CATEGORY_MISSING.fullmatch(key) is not None


def _find_sentinel_code(values: Floats) -> float | None:
    """Return a round or all-nines extreme of `values` that is far from all the other values."""
    for sign, extreme in (-1, np.fmin.reduce(values)), (1, np.fmax.reduce(values)):
        text = repr(float(extreme))
        if not (sign * extreme > 0 and (_ALL_NINES.fullmatch(text) or _ROUND_NEGATIVE.fullmatch(text))):
            continue
        other_values = sign * values[np.isfinite(values) & (values != extreme)]
        min_occurrences = 1 if abs(extreme) >= 999 and "9" in text else 2
        max_ratio = 0.2 if sign < 0 else 0.5
        if (
            np.count_nonzero(values == extreme) >= min_occurrences
            and len(np.unique(other_values[:10_000])) > 5
            and other_values.max() < abs(extreme) * max_ratio
        ):
            return float(extreme)
    return None


def _create_code_note(code: float, column_names: Sequence[str], *, is_certain: bool) -> ReadNote:
    names = format_quoted_list(column_names, 6)
    if is_certain:
        statement = f"Took {code:g} as a code for a missing value in {names}."
        return ReadNote(NoteKind.MISSING_CODE, Message(statement, Remedy.KEEP_MISSING_CODE))
    statement = f"{code:g} in {names} may be a code for a missing value."
    message = Message(statement, Remedy.DECLARE_MISSING_CODE, "If so, replace it with NaN.", code=code)
    return ReadNote(NoteKind.SUSPECTED_MISSING_CODE, message)


def _mask_codes(column: Column, column_code: float | None, certain_codes: set[float]) -> Column:
    values = column.numbers
    if column_code is None:
        # A new file may have a code in a column that had none in training, unless such values are plausible there.
        minimum = np.fmin.reduce(values)
        codes = [code for code in certain_codes if not 5 * minimum < code]
    else:
        codes = [column_code] if column_code in certain_codes else []
    column_format = replace(column.format, missing_codes=tuple(sorted({*column.format.missing_codes, *codes})))
    return replace(column, format=column_format, values=np.where(np.isin(values, codes), np.nan, values))


def mask_sentinel_codes(columns: Sequence[Column]) -> tuple[list[Column], list[ReadNote]]:
    """Return the columns with NaN in place of certain codes, and notes on certain and suspected codes.

    A code is certain if it is below -9, and either consists of nines or occurs in three columns.
    """
    column_codes = [
        _find_sentinel_code(column.numbers) if column.format.kind == "number" else None for column in columns
    ]
    column_counts = Counter(code for code in column_codes if code is not None)
    certain_codes = {
        code
        for code, column_count in column_counts.items()
        if code < -9 and (column_count >= _MIN_COLUMNS_WITH_CODE or _ALL_NINES.fullmatch(repr(code)))
    }
    pairs = list(zip(columns, column_codes, strict=True))
    notes = []
    for code in column_counts:
        names = [column.name for column, column_code in pairs if column_code == code]
        notes.append(_create_code_note(code, names, is_certain=code in certain_codes))
    masked_columns = [
        _mask_codes(column, column_code, certain_codes) if certain_codes and column.format.kind == "number" else column
        for column, column_code in pairs
    ]
    return masked_columns, notes
