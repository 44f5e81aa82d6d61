"""Numbers, lists, tables and user-supplied text, formatted for messages and plain-text output."""

import math
import textwrap
import unicodedata
from collections.abc import Container, Iterable, Sequence

_LINE_WIDTH = 100
_BIDIRECTIONAL_CONTROLS = frozenset({"LRO", "RLO", "LRE", "RLE", "PDF", "LRI", "RLI", "FSI", "PDI"})
# Control characters, surrogates, and line and paragraph separators.
_ESCAPED_CATEGORIES = frozenset({"Cc", "Cs", "Zl", "Zp"})
_NONCHARACTERS = "\ufffe\uffff"  # invalid in XML


class TextReprMixin:
    """Makes `repr` return `str`, so that a record shows its formatted text at an interactive prompt."""

    def __repr__(self) -> str:
        return str(self)


def _escape_character(character: str) -> str:
    is_control = (
        unicodedata.category(character) in _ESCAPED_CATEGORIES
        or unicodedata.bidirectional(character) in _BIDIRECTIONAL_CONTROLS
        or character in _NONCHARACTERS
    )
    return ascii(character)[1:-1] if is_control else character


def escape_control_characters(text: object) -> str:
    """Escape the characters that could break a line, control a terminal or reorder the surrounding text."""
    string = str(text)
    return string if string.isprintable() else "".join(map(_escape_character, string))


def truncate_text(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` characters, the last of which is an ellipsis."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def quote_text(text: object, max_length: int = 60) -> str:
    """Quote user-supplied text for a message, truncated and with control characters escaped."""
    return repr(truncate_text(str(text), max_length))


def format_list(phrases: Iterable[str], max_count: int = 12) -> str:
    """Join at most `max_count` phrases with commas.

    >>> format_list("abcd", 2)
    'a, b and 2 more'
    """
    items = list(phrases)
    text = ", ".join(items[:max_count])
    return f"{text} and {len(items) - max_count:,} more" if len(items) > max_count else text


def format_quoted_list(texts: Iterable[object], max_count: int = 12) -> str:
    """Quote each text, and join at most `max_count` of them with commas."""
    return format_list(map(quote_text, texts), max_count)


def format_conjunction(phrases: Sequence[str], max_count: int = 12) -> str:
    """Join one or more phrases with commas and a final "and".

    >>> format_conjunction(["a", "b", "c"])
    'a, b and c'
    """
    if len(phrases) > max_count:
        return format_list(phrases, max_count)
    *leading, last = phrases
    return f"{', '.join(leading)} and {last}" if leading else last


def format_count(count: int, noun: str) -> str:
    """Format a count and its noun.

    >>> format_count(1, "row"), format_count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_significant(value: float, digits: int = 6) -> str:
    """Format `value` with `digits` significant digits. NaN is a dash, and zero has no sign."""
    return "-" if math.isnan(value) else f"{value + 0.0:.{digits}g}"


def format_number(value: float | None) -> str:
    """Format `value` with four significant digits, or with all digits of its integer part. None is a dash."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def format_score(score: float) -> str:
    """Format `score` with four significant digits, or with six if it is just below 1."""
    return f"{score:.6g}" if 0.999 < score < 1 else f"{score:.4g}"


def format_linear_function(intercept: float, coefficients: Iterable[float], names: Sequence[str], digits: int) -> str:
    """Format a linear function of the variables `names`.

    >>> format_linear_function(-1, [2, -1], ["a", "b"], 6)
    '-1 + 2*a - b'
    """
    terms = [(intercept, format_significant(abs(intercept), digits))] if intercept else []
    for coefficient, name in zip(coefficients, names, strict=True):
        magnitude = format_significant(abs(coefficient), digits)
        terms.append((coefficient, name if magnitude == "1" else f"{magnitude}*{name}"))
    if not terms:
        return "0"
    first_value, first_term = terms[0]
    leading = f"-{first_term}" if first_value < 0 else first_term
    return leading + "".join(f" - {term}" if value < 0 else f" + {term}" for value, term in terms[1:])


def format_table_lines(rows: Sequence[Sequence[str]], left_columns: Container[int] = (0,)) -> list[str]:
    """Return one line per row. The columns with an index in `left_columns` are left-aligned, the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def format_row(row: Sequence[str]) -> str:
        cells = (
            cell.ljust(widths[index]) if index in left_columns else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        )
        return "  ".join(cells).rstrip()

    return [format_row(row) for row in rows]


def format_table(rows: Sequence[Sequence[str]], left_columns: Container[int] = (0,)) -> str:
    """Return `format_table_lines` as one string."""
    return "\n".join(format_table_lines(rows, left_columns))


def format_paragraphs(texts: Iterable[str]) -> str:
    """Wrap each non-empty text, and start it on a new line."""
    return "\n".join(textwrap.fill(text, _LINE_WIDTH) for text in texts if text)
