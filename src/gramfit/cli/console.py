"""Terminal output, and the command-line flags that a library message gains there.

Control characters in users' text are escaped, so that the terminal does not interpret them.
"""

import json
import math
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TextIO

from gramfit.exceptions import Remedy, format_message
from gramfit.utils.formatting import escape_control_characters
from gramfit.utils.progress import enable_progress_bars

# These commands take LIBSVM's own flags. The entry point dispatches them without Typer, which only lists them.
LIBSVM_COMMAND_HELP = {
    "svm-train": "Train, with LIBSVM's flags and model files.",
    "svm-predict": "Predict, with LIBSVM's flags and model files.",
    "svm-scale": "Scale LIBSVM text, with LIBSVM's flags.",
}

_LABEL_WIDTH = 16
_MIN_TEXT_WIDTH = 40

# `str.format` templates over `Message.values`.
FLAG_ADVICE = {
    Remedy.SET_ENCODING: "Pass the right --encoding.",
    Remedy.SET_ENCODING_IF_TEXT: "Save it as CSV or, if it is text, pass --encoding.",
    Remedy.SET_SEPARATOR: "Name the separator with --separator.",
    Remedy.SET_HEADER: "It seems to have no header: add one, or point to it with --header.",
    Remedy.OVERRIDE_MISSING_HEADER: "--header 1 overrides.",
    Remedy.CORRECT_HEADER: "Check the number passed to --header.",
    Remedy.SET_SHEET: "Choose one with --sheet.",
    Remedy.OMIT_SHEET: "Leave out --sheet.",
    Remedy.STREAM_FILE: "Pass a CSV or Parquet file, which fit reads in chunks with --stream.",
    Remedy.SET_DECIMAL_SEPARATOR: "Pass --decimal point or --decimal comma.",
    Remedy.UNIFY_DECIMAL_SEPARATOR: "Write all its numbers the same way, or pass --decimal.",
    Remedy.SET_DATE_ORDER: "Pass --dates dmy or --dates mdy.",
    Remedy.UNIFY_DATE_ORDER: "Write all its dates the same way, or check --dates.",
    Remedy.UNIFY_UNITS: "Write all its numbers in one unit, or leave it out with --drop.",
    Remedy.DECLARE_MISSING_TOKEN: "Correct it or, if it stands for no value, pass it to --missing.",
    Remedy.DECLARE_MISSING_CODE: "If so, pass --missing={code:g}.",
    Remedy.KEEP_MISSING_CODE: "--missing '' keeps it as a number.",
    Remedy.GROUP_CATEGORIES: "Group them, or leave the column out (--drop).",
    Remedy.DROP_LEAKING_COLUMN: "If it will not be known when you predict, leave it out with --drop.",
    Remedy.SELECT_FEATURES: "Add columns that vary, or name those to use with --features.",
    Remedy.REMOVE_TARGET_FROM_FEATURES: "Take it off --features.",
    Remedy.IGNORE_EXTRA_FEATURES: "Check the file, or pass --ignore-extra-features.",
    Remedy.OMIT_COLUMN_SELECTION: "Leave out --features, --drop and --group.",
    Remedy.OMIT_TARGET: "Leave out --target.",
    Remedy.FILL_TARGET: "Fill it in, or choose another with --target.",
    Remedy.SET_CLASSIFICATION_TASK: (
        "Pass --task classification if these are labels, or choose another column with --target."
    ),
    Remedy.ADD_SECOND_CLASS: "Add rows of another class, or choose another column with --target.",
    Remedy.SET_REGRESSION_TASK: (
        "If it is a quantity, write it as numbers and pass --task regression; else choose another --target."
    ),
    Remedy.SET_TIME_ORDER: "To see how well later dates are predicted, sort the rows by date and pass --ordered.",
    Remedy.REDUCE_LINEAR_FEATURES: "Use --drop, or --model nystroem.",
    Remedy.INCREASE_MAX_TIME: "Its fits would run well past --max-time.",
    Remedy.FIT_WITH_PROBABILITIES: "Fit it again without --no-calibration or, in Python, with probability=True.",
    Remedy.FIT_WITH_INTERVALS: "Fit it again without --no-calibration or, in Python, with intervals=True.",
    Remedy.FIT_NYSTROEM_SVR: "Fit again with --epsilon 0.1, for an SVR.",
    Remedy.EXTEND_TIME_FOR_CONVERGENCE: "Allow more time with --max-time, as the fit was cut short.",
    Remedy.EXTEND_TIME_FOR_EXACT_MODEL: "Allow more time with --max-time, as the model is approximate.",
    Remedy.INCREASE_COMPONENTS: "Raise --basis, as the model is approximate.",
    Remedy.ALLOW_MORE_COMPONENTS: "--basis asks for more.",
    Remedy.ALLOW_NONLINEAR_MODELS: "Leave out --model linear, to see whether another model does better.",
    Remedy.RANK_BY_PROBABILITY: (
        "If those matter most, pick them by their probability, from gramfit predict --probabilities."
    ),
    Remedy.EVALUATE_ON_NEW_ROWS: (
        "Try it on newer rows, with gramfit evaluate. The figures hold only for rows like these."
    ),
    Remedy.CHOOSE_ANOTHER_TARGET: "Choose another column with --target.",
}


class SummaryLine(NamedTuple):
    label: str  # empty if the line continues the previous label
    text: str


def print_line(line: str, stream: TextIO | None = None) -> None:
    """Print to `stream` or standard output, escaping what the stream's encoding cannot represent."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(escape_control_characters(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def print_paragraph(text: str) -> None:
    """Print an empty line, then the lines of `text`."""
    for line in ["", *text.split("\n")]:
        print_line(line)


def print_summary(lines: Iterable[SummaryLine]) -> None:
    """Print labels and texts in two columns. Texts are wrapped only if standard output is a terminal."""
    text_width = max(shutil.get_terminal_size().columns - _LABEL_WIDTH, _MIN_TEXT_WIDTH)
    for label, text in lines:
        text_lines = [text]
        if sys.stdout.isatty():
            text_lines = textwrap.wrap(text, text_width, break_long_words=False, break_on_hyphens=False)
        for index, text_line in enumerate(text_lines):
            print_line(f"{label if index == 0 else '':{_LABEL_WIDTH}}{text_line}")
    sys.stdout.flush()


def print_message(text: str) -> None:
    """Print an error, a warning or a note to standard error."""
    print_line(f"gramfit: {text}", sys.stderr)


def _to_json_value(value: Any) -> Any:
    """Convert NumPy values to Python values, and NaN and infinity, which JSON lacks, to None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def print_json(record: Mapping[str, Any]) -> None:
    print(json.dumps(_to_json_value(record), default=str))


def show_progress() -> AbstractContextManager[None]:
    """Return a context in which long operations show a progress bar, if standard error is a terminal."""
    return enable_progress_bars() if sys.stderr.isatty() else nullcontext()


def add_flag_advice(source: str | BaseException) -> str:
    """Return the text of a note, warning or exception, with its advice in terms of command-line flags."""
    return format_message(source, FLAG_ADVICE)
