"""Column statistics from which encoders are fitted. They merge with +, and an in-memory table is a single chunk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gramfit.exceptions import Message, Remedy
from gramfit.preprocessing.scaling import compute_mean_and_std
from gramfit.tables.missing_values import MAX_MISSING_TOKENS
from gramfit.tables.table import Column, ColumnFormat
from gramfit.utils.formatting import quote_text
from gramfit.utils.hashing import compute_splitmix64
from gramfit.utils.threads import map_in_threads
from gramfit.utils.typing import Floats, Indices, Mask

MAX_CATEGORIES = 10_000
_MAX_DISTINCT_TEXTS = 3 * MAX_CATEGORIES  # a category may have several spellings


def describe_category_overflow(column_name: str, count_text: str) -> Message:
    return Message(
        f"Column {quote_text(column_name)} contains {count_text} different texts, and the limit for categories is "
        f"{MAX_CATEGORIES:,}.",
        Remedy.GROUP_CATEGORIES,
        "Group them, or drop the column.",
    )


@dataclass(frozen=True)
class NumericStatistics:
    """The moments and missing values of a column of numbers, Booleans, dates or times.

    `count` excludes missing values. `missing_hash` is the sum modulo 2⁶⁴ of the hashes of their row indices, so it is
    equal for columns that are missing in the same rows. `missing_tokens` are the texts that were taken as missing.
    """

    count: int = 0
    mean: float = 0.0
    std: float = 0.0
    missing_count: int = 0
    missing_hash: int = 0
    missing_tokens: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        return self.count == 0

    def __add__(self, other: ColumnStatistics) -> NumericStatistics:
        if not isinstance(other, NumericStatistics):
            return NotImplemented
        count = self.count + other.count
        other_fraction = other.count / max(count, 1)
        mean_difference = other.mean - self.mean
        # The pooled variance, computed by `hypot` so that no square overflows.
        self_factor = math.sqrt(1 - other_fraction)
        other_factor = math.sqrt(other_fraction)
        std = math.hypot(self_factor * self.std, other_factor * other.std, self_factor * other_factor * mean_difference)
        return NumericStatistics(
            count=count,
            mean=self.mean + other_fraction * mean_difference,
            std=std,
            missing_count=self.missing_count + other.missing_count,
            missing_hash=(self.missing_hash + other.missing_hash) % 2**64,
            missing_tokens=tuple(dict.fromkeys(self.missing_tokens + other.missing_tokens))[:MAX_MISSING_TOKENS],
        )


@dataclass(frozen=True)
class CategoryStatistics:
    """The count or total weight of each text in a column, in order of appearance."""

    name: str
    counts: dict[str, float]

    @property
    def is_empty(self) -> bool:
        return not any(self.counts)

    def __add__(self, other: ColumnStatistics) -> CategoryStatistics:
        if not isinstance(other, CategoryStatistics):
            return NotImplemented
        counts = self.counts | {text: self.counts.get(text, 0) + count for text, count in other.counts.items()}
        if len(counts) > _MAX_DISTINCT_TEXTS:
            raise ValueError(describe_category_overflow(self.name, f"over {_MAX_DISTINCT_TEXTS:,}"))
        return CategoryStatistics(self.name, counts)

    def to_column(self, column_format: ColumnFormat) -> tuple[Column, Floats]:
        """Return a column that has each text once, and the counts as its weights."""
        import polars as pl

        column = Column(self.name, pl.Series(list(self.counts), dtype=pl.String), format=column_format)
        return column, np.array(list(self.counts.values()), np.float64)


type ColumnStatistics = NumericStatistics | CategoryStatistics


def _compute_numeric_statistics(
    column: Column, values: Floats, weights: Floats | None = None, row_indices: Indices | None = None
) -> NumericStatistics:
    """`values` are some rows of `column`. `row_indices` are their indices in the whole table, by default from 0."""
    missing_indices = np.flatnonzero(np.isnan(values))
    count = len(values) - len(missing_indices)
    mean, std = compute_mean_and_std(values, weights) if count else (0.0, 0.0)
    missing_hash = 0
    if len(missing_indices):
        table_indices = missing_indices if row_indices is None else row_indices[missing_indices]
        missing_hash = int(compute_splitmix64(table_indices, 0).sum())
    return NumericStatistics(
        count, float(mean), float(std), len(missing_indices), missing_hash, column.format.missing_tokens
    )


def _compute_category_statistics(column: Column, codes: Indices, weights: Floats | None = None) -> CategoryStatistics:
    counts: dict[str, float] = {}
    # Texts that differ only in surrounding spaces have different codes. `bincount` omits trailing zeros.
    for text, count in zip(column.factorized.texts, np.bincount(codes, weights).tolist(), strict=False):
        if count:
            counts[text] = counts.get(text, 0) + count
    return CategoryStatistics(column.name, counts)


def compute_column_statistics(column: Column, weights: Floats | None = None) -> ColumnStatistics:
    """Return the statistics of a whole parsed column."""
    if column.format.kind == "text":
        return _compute_category_statistics(column, column.factorized.codes, weights)
    return _compute_numeric_statistics(column, column.numbers, weights)


def _merge_columns(first: list[ColumnStatistics], second: list[ColumnStatistics]) -> list[ColumnStatistics]:
    if not (first and second):
        return first or second
    return [left + right for left, right in zip(first, second, strict=True)]


@dataclass(frozen=True)
class TableStatistics:
    """The statistics of each column, for the training rows and for all rows. Both lists are empty without rows.

    `row_count` and `test_count` exclude the rows without a target, of which `first_unlabeled_index` is the first.
    """

    row_count: int
    test_count: int
    first_unlabeled_index: int | None
    training: list[ColumnStatistics]
    all_rows: list[ColumnStatistics]

    def __add__(self, other: TableStatistics) -> TableStatistics:
        unlabeled_indices = (self.first_unlabeled_index, other.first_unlabeled_index)
        return TableStatistics(
            row_count=self.row_count + other.row_count,
            test_count=self.test_count + other.test_count,
            first_unlabeled_index=min((index for index in unlabeled_indices if index is not None), default=None),
            training=_merge_columns(self.training, other.training),
            all_rows=_merge_columns(self.all_rows, other.all_rows),
        )


def compute_table_statistics(
    columns: Sequence[Column], row_indices: Indices, test_mask: Mask, unlabeled_indices: Indices
) -> TableStatistics:
    """Return the statistics of one chunk.

    `row_indices` are the indices of its rows in the whole table, and `unlabeled_indices` are those of the rows that
    were removed from it.
    """
    training_rows = np.flatnonzero(~test_mask)
    test_rows = np.flatnonzero(test_mask)

    def compute_training_and_total(column: Column) -> tuple[ColumnStatistics, ColumnStatistics]:
        if column.format.kind == "text":
            codes = column.factorized.codes
            total = _compute_category_statistics(column, codes)
            return _compute_category_statistics(column, codes.take(training_rows)), total
        training, test = (
            _compute_numeric_statistics(column, column.numbers.take(rows), row_indices=row_indices.take(rows))
            for rows in (training_rows, test_rows)
        )
        return training, training + test

    results = map_in_threads(compute_training_and_total, columns) if len(test_mask) else []
    return TableStatistics(
        row_count=len(test_mask),
        test_count=len(test_rows),
        first_unlabeled_index=int(unlabeled_indices[0]) if len(unlabeled_indices) else None,
        training=[training for training, _ in results],
        all_rows=[total for _, total in results],
    )
