"""Detection of columns that only identify rows, and of columns that leak the target."""

import re
from collections.abc import Collection

import numpy as np

from gramfit.exceptions import Message, Remedy
from gramfit.preprocessing.dataset import Dataset
from gramfit.preprocessing.target import ClassificationTarget
from gramfit.tables.table import Column, NamedTable
from gramfit.utils.formatting import format_quoted_list
from gramfit.utils.typing import Array

_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|idx|no|nr|number|nummer|code|kod)\W*$|^(id[\W_]|(index|row|#)$|unnamed: \d+$)|סמל|מזהה)"
    r"|[a-z]I[dD]$"
)
# An increasing column with such a name is a real variable.
_VARIABLE_NAME = re.compile(
    r"(?i)(^|[\W_])([xt]\d*|(time|second|minute|hour|day|week|month|quarter|year|period|step|age)s?)($|[\W_])"
)
_TEXT_SAMPLE_SIZE = 50_000

_MIN_LEAKAGE_ROWS = 30
_MAX_LEAKAGE_ROWS = 5000
_MAX_LEAKAGE_CELLS = 2_000_000
_LEAKAGE_THRESHOLD = 0.995  # of the target's variation


def _get_text_drop_reason(column: Column) -> str | None:
    row_count = len(column.cells)
    sample = column.cells.gather_every(1 + row_count // _TEXT_SAMPLE_SIZE).drop_nulls()
    distinct_count = sample.n_unique()
    if distinct_count > max(len(sample) / 2, 20) or distinct_count == len(sample) == row_count >= 5:
        return "names or identifiers" if sample.str.count_matches(" ").to_numpy().mean() < 4 else "free text"
    has_long_texts = distinct_count > 20 and sample.head(1000).str.count_matches(" ").to_numpy().mean() >= 8
    return "free text" if has_long_texts else None


def _get_number_drop_reason(column: Column, total_row_count: int) -> str | None:
    values = column.numbers
    row_count = len(values)
    if not 0 <= values[0] == np.floor(values[0]) or _VARIABLE_NAME.search(column.name):
        return None
    has_row_number_range = values[0] <= 10 and values[-1] <= 1.5 * (total_row_count or row_count) + 10
    is_row_number = row_count >= 20 and has_row_number_range and (values[1:] > values[:-1]).all()
    if not (is_row_number or _IDENTIFIER_NAME.search(column.name)) or (values % 1 > 0).any():
        return None
    if is_row_number:
        return "row numbers"
    distinct_count = len(np.unique(values))
    return "identifiers" if distinct_count > max(row_count / 4, 20) or distinct_count == row_count >= 5 else None


def _get_drop_reason(column: Column, total_row_count: int = 0) -> str | None:
    """Describe `column` if it only distinguishes rows. It may be an ordered sample of `total_row_count` rows."""
    if column.format.kind == "text":
        return _get_text_drop_reason(column)
    return _get_number_drop_reason(column, total_row_count) if column.format.kind == "number" else None


def find_drop_reasons(table: NamedTable, keep: Collection[str], total_row_count: int = 0) -> dict[str, str | None]:
    """Map each column name to the reason to drop it, or None. `table` may be a sample of `total_row_count` rows."""
    reasons = {
        column.name: None if column.name in keep else _get_drop_reason(column, total_row_count)
        for column in table.columns
    }
    if all(reasons.values()):  # row numbers may be the only usable feature
        reasons |= {column.name: None for column in table.columns if column.format.kind == "number"}
    return reasons


def _estimate_explained_fraction(column: Column, y: Array, *, is_classification: bool) -> float:
    """Estimate the fraction of the variation of `y` that `column` explains by itself."""
    from scipy.stats import rankdata

    is_text = column.format.kind == "text"
    keys: Array
    if is_text:
        keys = column.factorized.codes
    else:
        present_mask = np.isfinite(column.numbers)
        keys = column.numbers[present_mask]
        if 2 * len(keys) < len(y) or np.ptp(keys) == 0:
            return 0.0
        y = y[present_mask]
    if np.ptp(y) == 0:
        return 0.0
    if not is_classification and not is_text:
        return float(np.corrcoef(rankdata(keys), rankdata(y))[0, 1] ** 2)

    # Sort by the column, with ties shuffled, and predict each row's target by that of the previous row.
    permutation = np.random.default_rng(0).permutation(len(y))
    y = y[permutation]
    keys = keys[permutation]
    order = np.argsort(keys, kind="stable")
    comparable_mask = np.diff(keys[order]) == 0 if is_text else np.ones(len(y) - 1, bool)
    if not comparable_mask.any():
        return 0.0
    if not is_classification:
        ranks = rankdata(y)
        return 1 - float(np.mean(np.diff(ranks[order])[comparable_mask] ** 2) / (2 * ranks.var()))
    frequencies = np.bincount(y) / len(y)
    unavoidable_change_count = 0 if is_text else np.count_nonzero(frequencies) - 1
    change_count = np.count_nonzero(np.diff(y[order])[comparable_mask]) - unavoidable_change_count
    return 1 - change_count / (comparable_mask.sum() * (1 - frequencies @ frequencies))


def detect_target_leakage(dataset: Dataset, y: Array) -> list[str]:
    """Return a caution if some columns nearly determine `y`, which has the class codes or the target values."""
    table = dataset.features
    if not isinstance(table, NamedTable) or len(table.columns) < 2 or len(dataset) < _MIN_LEAKAGE_ROWS:
        return []
    sample_size = min(_MAX_LEAKAGE_ROWS, max(_MAX_LEAKAGE_CELLS // len(table.columns), 200))
    sample_indices = np.sort(np.random.default_rng(0).permutation(len(y))[:sample_size])

    def is_leaking(column: Column) -> bool:
        explained_fraction = _estimate_explained_fraction(
            column.select_rows(sample_indices),
            y[sample_indices],
            is_classification=dataset.task == ClassificationTarget.task,
        )
        if explained_fraction >= _LEAKAGE_THRESHOLD:
            return column.name in dataset.requested_features or not _get_drop_reason(column)
        return False

    names = [column.name for column in table.columns if is_leaking(column)]
    if not names:
        return []
    subject = format_quoted_list(names, 6) + (" each" if len(names) > 1 else "")
    statement = f"{subject} gives the target away: it predicts it almost perfectly by itself."
    advice = "If it will not be known when you predict, drop it."
    return [Message(statement, Remedy.DROP_LEAKING_COLUMN, advice, column_names=names)]
