"""Parsing and formatting of the lines of numbers that all of LIBSVM's files consist of."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from gramfit.io.decoding import read_text
from gramfit.tables.table import SourceLocation, pad_csr_columns
from gramfit.utils.formatting import quote_text
from gramfit.utils.typing import Array, Floats, Indices, Matrix

_DECIMAL_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# From this fraction of nonzero values on, a dense matrix is about as small as a sparse one.
_MIN_DENSE_FRACTION = 0.25
_RESTORE_ADVICE = "Copy or create the file again."


class Line(NamedTuple):
    location: SourceLocation
    text: str


def read_lines(path: Path) -> list[Line]:
    """Return the lines without comments and empty lines. Raise ValueError if the last one has no line terminator."""
    *texts, unterminated_text = (line.partition("#")[0].strip() for line in read_text(path).split("\n"))
    if unterminated_text:
        raise ValueError(
            f"{path} looks truncated: line {len(texts) + 1} has no line terminator, so it may have lost digits. "
            "Copy the file again or, if that line is complete, append a newline."
        )
    source = str(path)
    return [Line(SourceLocation(source, line_number), text) for line_number, text in enumerate(texts, 1) if text]


def parse_number(text: str) -> float:
    """Return NaN unless `text` is a finite decimal number."""
    return value if _DECIMAL_NUMBER.fullmatch(text) and math.isfinite(value := float(text)) else math.nan


def parse_numbers(fields: Sequence[str], expected_count: int, location: SourceLocation, subject: str) -> Floats:
    """Return `fields` as `expected_count` finite numbers, or raise ValueError."""
    if len(fields) != expected_count:
        raise ValueError(
            f"{location}: {subject} needs {expected_count} values, but has {len(fields)}. {_RESTORE_ADVICE}"
        )
    values = np.array([parse_number(field) for field in fields])
    invalid_mask = np.isnan(values)
    if invalid_mask.any():
        invalid_text = quote_text(fields[int(invalid_mask.argmax())])
        raise ValueError(f"{location}: {invalid_text} in {subject} is not a finite number. {_RESTORE_ADVICE}")
    return values


def find_invalid_integers(values: Floats, minimum: float, maximum: float) -> Array:
    """Return a mask of the `values` that are not integers in [minimum, maximum]."""
    return (values % 1 != 0) | (values < minimum) | (values > maximum)


def format_numbers(values: Iterable[float], separator: str = " ") -> str:
    """Format `values` with LIBSVM's 17 significant digits. Zero has no sign."""
    return separator.join(f"{value + 0.0:.17g}" for value in values)


def _format_shortest(values: Floats) -> pl.Series:
    return pl.Series(values + 0.0).cast(pl.String).str.strip_suffix(".0")


def _create_field_frame(fields: pl.Series, row_indices: Indices) -> pl.DataFrame:
    return pl.DataFrame({"row": row_indices, "field": fields + " "})


def format_sparse_rows(leading_values: Floats, X: sparse.csr_array) -> str:
    """Return one line per row: its `leading_values`, then index:value pairs. Every number round-trips."""
    row_indices = np.arange(X.shape[0])
    feature_fields = pl.Series(X.indices).cast(pl.String) + ":" + _format_shortest(X.data)
    frames = [
        _create_field_frame(_format_shortest(leading_values.ravel()), row_indices.repeat(leading_values.shape[1])),
        _create_field_frame(feature_fields, row_indices.repeat(np.diff(X.indptr))),
        pl.DataFrame({"row": row_indices}).with_columns(field=pl.lit("\n")),
    ]
    fields = pl.concat(frames).sort("row", maintain_order=True)["field"]
    return str(fields.str.join("").item())


def slice_features(X: sparse.csr_array, start: int, stop: int) -> Matrix:
    """Return `X[:, start:stop]`, padded with zero columns. It is dense if that takes about as little memory."""
    X = pad_csr_columns(X, stop)[:, start:stop]
    return X.toarray() if X.nnz >= _MIN_DENSE_FRACTION * X.shape[0] * X.shape[1] else X


def get_serial_numbers(X: sparse.csr_array) -> Floats:
    """Return feature 0 of each row. With a precomputed kernel, it is the 1-based index of a training sample."""
    return X[:, [0]].toarray()[:, 0]
