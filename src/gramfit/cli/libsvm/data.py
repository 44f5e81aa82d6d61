"""What the three commands share: reading data files, checking the output path, and regression scores."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from gramfit.io.decoding import read_text
from gramfit.io.svmlight import parse_svmlight
from gramfit.tables.table import IndexedTable
from gramfit.utils.files import check_writable
from gramfit.utils.formatting import quote_text
from gramfit.utils.typing import Floats


class RegressionScores(NamedTuple):
    mean_squared_error: float
    squared_correlation: float  # NaN if the targets or the predictions are constant


def read_data_file(path: Path) -> tuple[IndexedTable, Floats]:
    """Return the samples and their numeric labels."""
    table = parse_svmlight(read_text(path), str(path))
    if not len(table):
        raise ValueError(f"{path} has no rows. Write each as a line: label 1:value 2:value")
    if table.labels is None:
        raise ValueError(f"{path} has no labels. Start each line with one; if it is unknown, use any number.")
    y = table.labels.numbers
    is_finite = np.isfinite(y)
    if not is_finite.all():
        row_index = int(is_finite.argmin())
        raise ValueError(
            f"{table.get_location(row_index)}: the label {quote_text(table.labels.get_text(row_index))} is not a "
            "finite number. Write each line as: label 1:value 2:value"
        )
    return table, y


def check_output_path(output_path: Path, *input_paths: Path) -> None:
    """Raise before the work if writing `output_path` would fail or destroy an input."""
    if output_path.is_file() and any(path.exists() and output_path.samefile(path) for path in input_paths):
        raise ValueError(f"{output_path} is also an input, and would be overwritten. Choose another output path.")
    check_writable(output_path)


def _normalize_deviations(values: Floats) -> Floats:
    """Return the deviations from the mean, divided by the largest, so that their products cannot overflow."""
    shifted = values - values[0]
    deviations = shifted - shifted.mean()
    return deviations / np.abs(deviations).max()


def compute_regression_scores(y_true: Floats, y_pred: Floats) -> RegressionScores:
    with np.errstate(all="ignore"):
        u = _normalize_deviations(y_true)
        v = _normalize_deviations(y_pred)
        return RegressionScores(
            mean_squared_error=float(np.mean((y_pred - y_true) ** 2)),
            squared_correlation=float((u @ v) ** 2 / (u @ u) / (v @ v)),
        )
