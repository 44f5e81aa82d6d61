"""The exceptions and warnings that callers may want to catch, and the advice that their messages carry.

No library message names a command-line flag. Where a flag would help, the message is a `Message`: a string for the
Python caller that also carries a `Remedy`, for which `gramfit.cli` has its own wording.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, Self


class Remedy(Enum):
    """An action that resolves an error or a note. A comment lists the keys that it needs in `Message.values`."""

    # Reading a file
    SET_ENCODING = auto()
    SET_ENCODING_IF_TEXT = auto()
    SET_SEPARATOR = auto()
    SET_HEADER = auto()
    OVERRIDE_MISSING_HEADER = auto()
    CORRECT_HEADER = auto()
    SET_SHEET = auto()
    OMIT_SHEET = auto()
    STREAM_FILE = auto()

    # Parsing cells
    SET_DECIMAL_SEPARATOR = auto()
    UNIFY_DECIMAL_SEPARATOR = auto()
    SET_DATE_ORDER = auto()
    UNIFY_DATE_ORDER = auto()
    UNIFY_UNITS = auto()
    DECLARE_MISSING_TOKEN = auto()
    DECLARE_MISSING_CODE = auto()  # code
    KEEP_MISSING_CODE = auto()

    # Selecting columns
    GROUP_CATEGORIES = auto()
    DROP_LEAKING_COLUMN = auto()  # column_names
    SELECT_FEATURES = auto()
    REMOVE_TARGET_FROM_FEATURES = auto()
    IGNORE_EXTRA_FEATURES = auto()
    OMIT_COLUMN_SELECTION = auto()
    OMIT_TARGET = auto()
    FILL_TARGET = auto()
    SET_CLASSIFICATION_TASK = auto()

    # Training from a table, and using the model
    ADD_SECOND_CLASS = auto()
    SET_REGRESSION_TASK = auto()
    SET_TIME_ORDER = auto()
    REDUCE_LINEAR_FEATURES = auto()
    INCREASE_MAX_TIME = auto()
    FIT_WITH_PROBABILITIES = auto()
    FIT_WITH_INTERVALS = auto()
    FIT_NYSTROEM_SVR = auto()

    # Next steps in the report
    EXTEND_TIME_FOR_CONVERGENCE = auto()
    EXTEND_TIME_FOR_EXACT_MODEL = auto()
    INCREASE_COMPONENTS = auto()
    ALLOW_MORE_COMPONENTS = auto()
    ALLOW_NONLINEAR_MODELS = auto()
    RANK_BY_PROBABILITY = auto()
    EVALUATE_ON_NEW_ROWS = auto()
    CHOOSE_ANOTHER_TARGET = auto()


class Message(str):
    """The text of an error or a note, together with the remedy that it recommends.

    It is passed wherever a string would be, as in ``raise ValueError(Message(...))``.

    Parameters
    ----------
    statement : str
        The sentences that state the problem.
    remedy : Remedy
        The recommended action.
    advice : str, default=""
        That action in words for a Python caller. It is empty if the Python API has no equivalent.
    **values : object
        The values that another wording of `remedy` needs.

    Examples
    --------
    >>> message = Message("'1,234' is ambiguous.", Remedy.SET_DECIMAL_SEPARATOR, "Convert the column to numbers.")
    >>> print(message)
    '1,234' is ambiguous. Convert the column to numbers.
    >>> print(format_message(ValueError(message), {Remedy.SET_DECIMAL_SEPARATOR: "Choose a locale."}))
    '1,234' is ambiguous. Choose a locale.
    """

    statement: str
    remedy: Remedy
    advice: str
    values: dict[str, object]

    def __new__(cls, statement: str, remedy: Remedy, advice: str = "", **values: object) -> Self:
        message = super().__new__(cls, _join_sentences(statement, advice))
        message.statement = statement
        message.remedy = remedy
        message.advice = advice
        message.values = values
        return message

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.statement, self.remedy, self.advice


def _join_sentences(first: str, second: str) -> str:
    return f"{first} {second}" if first and second else first or second


def get_message(source: str | BaseException) -> str:
    """Return the message of an exception or warning. Unlike `str`, this preserves a `Message`."""
    if isinstance(source, str):
        return source
    if len(source.args) == 1 and isinstance(source.args[0], Message):
        return source.args[0]
    return str(source)


def prefix_message(prefix: str, source: str | BaseException) -> str:
    """Return the message of `source` after the sentences `prefix`. Unlike an f-string, this preserves its remedy."""
    message = get_message(source)
    if isinstance(message, Message):
        return Message(_join_sentences(prefix, message.statement), message.remedy, message.advice, **message.values)
    return _join_sentences(prefix, message)


def format_message(source: str | BaseException, advice_templates: Mapping[Remedy, str]) -> str:
    """Return the message of `source`, with its advice replaced by the `str.format` template for its remedy."""
    message = get_message(source)
    if isinstance(message, Message) and message.remedy in advice_templates:
        return _join_sentences(message.statement, advice_templates[message.remedy].format_map(message.values))
    return str(message)


class ParameterError(ValueError, TypeError):
    """A parameter has an invalid value or type. It is both kinds of error, as in scikit-learn."""


class NotSeparableError(ValueError):
    """With ``C=inf``, no function in the kernel's feature space satisfies every constraint."""


class ConflictingLabelsError(NotSeparableError):
    """With ``C=inf``, two equal rows have different labels.

    Parameters
    ----------
    first_index : int
        Row index of one of them.
    second_index : int
        Row index of the other.

    Attributes
    ----------
    row_indices : tuple of (int, int)
        Both row indices.
    """

    def __init__(self, first_index: int, second_index: int) -> None:
        super().__init__(
            f"The classes are not separable: the rows at indices {first_index} and {second_index} are equal but have "
            "different labels. C=inf allows no slack: use a finite C."
        )
        self.row_indices = (first_index, second_index)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.row_indices


class DeviceError(RuntimeError):
    """The requested ``device`` is not available, or has too little memory for the job."""


class NonFiniteInputError(ValueError):
    """An input array contains NaN or infinity.

    Parameters
    ----------
    message : str
        The error message.
    row_index : int
        Row index of the first such value.
    column_index : int or None, default=None
        Its column index, or None if the array has one dimension.
    value : float, default=nan
        The value: NaN, or infinity of either sign.
    """

    def __init__(self, message: str, row_index: int, column_index: int | None = None, value: float = math.nan) -> None:
        super().__init__(message)
        self.row_index = row_index
        self.column_index = column_index
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.row_index, self.column_index, self.value)


class EmptyTableError(ValueError):
    """A data file has no rows. In a directory of partitions, such a file is skipped."""


class InvalidCellsWarning(UserWarning):
    """A column of numbers or dates contains other text, which is treated as missing.

    Parameters
    ----------
    message : str
        The warning message.
    column_name : str, default=""
        The name of the column. Each chunk of a file warns again, so a caller may show one warning per column.
    """

    def __init__(self, message: str, column_name: str = "") -> None:
        super().__init__(message)
        self.column_name = column_name
