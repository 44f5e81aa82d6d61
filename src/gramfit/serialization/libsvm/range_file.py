"""The range files of `svm-scale`, which define a linear map for each feature."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gramfit.io.svmlight import MAX_FEATURE_INDEX
from gramfit.serialization.libsvm.lines import Line, find_invalid_integers, format_numbers, parse_numbers, read_lines
from gramfit.utils.files import write_atomically
from gramfit.utils.typing import Floats, Indices

_TARGET_LINE_COUNT = 3  # "y", the limits, and the range
_FORMAT_ADVICE = "Expected a range file saved by svm-scale."


class Limits(NamedTuple):
    """The interval that values are scaled to."""

    lower: float
    upper: float


class TargetRange(NamedTuple):
    """The target's interval [minimum, maximum] maps to `limits`."""

    limits: Limits
    minimum: float
    maximum: float


@dataclass(frozen=True, eq=False)
class RangeFile:
    """Each listed feature's interval [minimum, maximum] maps to `limits`. The other features become 0."""

    limits: Limits
    feature_indices: Indices  # increasing
    minima: Floats
    maxima: Floats
    target: TargetRange | None


def write_range_file(ranges: RangeFile, path: Path) -> None:
    lines = []
    if (target := ranges.target) is not None:
        lines += ["y", format_numbers(target.limits), format_numbers([target.minimum, target.maximum])]
    lines += ["x", format_numbers(ranges.limits)]
    lines += map(format_numbers, zip(ranges.feature_indices, ranges.minima, ranges.maxima, strict=True))
    write_atomically(path, "\n".join([*lines, ""]).encode())


def _parse_interval_line(line: Line, field_count: int, *, allow_equal: bool) -> Floats:
    """Return the numbers of a line whose last two are the bounds of an interval."""
    values = parse_numbers(line.text.split(), field_count, line.location, "this line")
    lower, upper = values[-2:]
    if lower > upper or (lower == upper and not allow_equal):
        raise ValueError(
            f"{line.location}: the lower bound, {lower:g}, is not below the upper bound, {upper:g}. {_FORMAT_ADVICE}"
        )
    return values


def _parse_limits(line: Line) -> Limits:
    return Limits(*_parse_interval_line(line, 2, allow_equal=False))


def read_range_file(path: Path) -> RangeFile:
    lines = read_lines(path)
    has_target = bool(lines) and lines[0].text == "y"
    x_index = _TARGET_LINE_COUNT if has_target else 0
    if len(lines) < x_index + 2 or lines[x_index].text != "x":
        raise ValueError(
            f"{path} is truncated or not a range file: it lacks the line x and its limits. {_FORMAT_ADVICE}"
        )
    target = None
    if has_target:
        target = TargetRange(_parse_limits(lines[1]), *_parse_interval_line(lines[2], 2, allow_equal=True))

    feature_lines = lines[x_index + 2 :]
    rows = np.array([_parse_interval_line(line, 3, allow_equal=True) for line in feature_lines]).reshape(-1, 3)
    feature_indices, minima, maxima = rows.T
    invalid_mask = find_invalid_integers(feature_indices, 0, MAX_FEATURE_INDEX)
    invalid_mask[1:] |= feature_indices[1:] <= feature_indices[:-1]
    if invalid_mask.any():
        raise ValueError(
            f"{feature_lines[invalid_mask.argmax()].location}: feature indices must be increasing integers from 0 to "
            f"{MAX_FEATURE_INDEX}. {_FORMAT_ADVICE}"
        )
    is_varying = minima < maxima
    return RangeFile(
        limits=_parse_limits(lines[x_index + 1]),
        feature_indices=feature_indices[is_varying].astype(np.intp),
        minima=minima[is_varying],
        maxima=maxima[is_varying],
        target=target,
    )
