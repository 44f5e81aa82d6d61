"""Numeric, cyclic and one-hot encoding of a single column."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from gramfit.preprocessing.scaling import EncodingPolicy
from gramfit.preprocessing.statistics import (
    MAX_CATEGORIES,
    CategoryStatistics,
    NumericStatistics,
    describe_category_overflow,
)
from gramfit.tables.missing_values import is_missing_category
from gramfit.tables.table import Column, ColumnFormat, normalize_text
from gramfit.utils.typing import Array, Floats, Indices

CYCLE_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}
_CYCLE_SAMPLE_SIZE = 5000
_MIN_CYCLE_COVERAGE = 0.9
_MIN_PHASE_STD = 0.05


def _select_cycles(column: Column) -> tuple[str, ...]:
    """Return the cycles that the dates or times in `column` cover."""
    values = column.numbers[np.isfinite(column.numbers)]
    if not len(values):
        return ()
    span_days = np.ptp(values) if column.format.kind == "date" else 1.0
    sample = values[:: 1 + len(values) // _CYCLE_SAMPLE_SIZE]
    # Rows that all have the same phase, such as each New Year's Day, carry no information about the cycle.
    return tuple(
        cycle
        for cycle, days in CYCLE_DAYS.items()
        if span_days >= _MIN_CYCLE_COVERAGE * days and np.std(np.exp(2j * np.pi * sample / days)) > _MIN_PHASE_STD
    )


@dataclass(frozen=True, eq=False)
class NumericColumnEncoder:
    """Encodes a column of numbers, Booleans, dates or times. A missing value is imputed with the training mean."""

    name: str
    format: ColumnFormat
    mean: float
    scale: float | None  # None leaves the value in its own units
    has_value_feature: bool = True
    has_missing_indicator: bool = False
    cycles: tuple[str, ...] = ()  # each adds a sine and a cosine

    @classmethod
    def from_statistics(cls, sample: Column, statistics: NumericStatistics, policy: EncodingPolicy) -> Self:
        """`sample` has some or all of the rows that `statistics` describes."""
        kind = sample.format.kind
        varies = statistics.std > 0
        cycles = _select_cycles(sample) if varies and kind in ("date", "time") else ()
        missing_tokens = tuple(dict.fromkeys(sample.format.missing_tokens + statistics.missing_tokens))
        return cls(
            sample.name,
            replace(sample.format, missing_tokens=missing_tokens),
            statistics.mean,
            scale=(statistics.std or 1.0) if policy.standardize else None,
            has_value_feature=varies and not (kind == "time" and cycles),
            cycles=cycles,
        )

    @cached_property
    def feature_names(self) -> list[str]:
        names = []
        if self.has_value_feature:
            names.append(f"{self.name} (days from 1970)" if self.format.kind == "date" else self.name)
        names += [f"{self.name} ({function} {cycle})" for cycle in self.cycles for function in ("sin", "cos")]
        if self.has_missing_indicator:
            names.append(f"{self.name} (missing)")
        return names

    def extract_values(self, column: Column) -> Floats:
        return column.numbers

    def write_features(self, values: Array, out: Floats) -> None:
        """`out` has shape (feature_count, len(values))."""
        feature_rows = iter(out)
        missing_mask = np.isnan(values)
        if self.has_value_feature:
            row = next(feature_rows)
            np.subtract(values, 0.0 if self.scale is None else self.mean, out=row)
            row /= self.scale or 1.0
            row[missing_mask] = self.mean if self.scale is None else 0.0
        for cycle in self.cycles:
            periods = values / CYCLE_DAYS[cycle]
            # The sine is several times faster in float32.
            angle = (2 * np.pi * (periods - np.floor(periods))).astype(np.float32)
            for function in np.sin, np.cos:
                row = next(feature_rows)
                function(angle, out=row)
                row[missing_mask] = 0.0
        if self.has_missing_indicator:
            next(feature_rows)[:] = missing_mask


def _normalize_category(text: str) -> str:
    return re.sub(r"^(-?\d+)\.0$", r"\1", normalize_text(text))


def _compute_keys(texts: Iterable[str], column_format: ColumnFormat) -> list[str]:
    missing_keys = set(map(normalize_text, column_format.missing_tokens))
    return ["" if key in missing_keys else key for key in map(_normalize_category, texts)]


def compute_category_keys(column: Column) -> list[str]:
    """Return the normalized category of each text in `column.factorized`, or "" for a missing value."""
    return _compute_keys(column.factorized.texts, column.format)


@dataclass(frozen=True, eq=False)
class OneHotColumnEncoder:
    """Encodes each category as a 0/1 feature. An unseen category gets the training frequencies: the mean row."""

    name: str
    format: ColumnFormat
    labels: list[str]  # most frequent first, each in its first spelling
    frequencies: list[float]
    drop_first: bool = False

    @classmethod
    def from_statistics(cls, sample: Column, statistics: CategoryStatistics, policy: EncodingPolicy) -> Self:
        """Only the name and the format of `sample` are used."""
        spellings: dict[str, str] = {}
        weights: dict[str, float] = {}
        keys = _compute_keys(statistics.counts, sample.format)
        for key, (text, count) in zip(keys, statistics.counts.items(), strict=True):
            spellings.setdefault(key, text if key else "")
            weights[key] = weights.get(key, 0.0) + count
        if len(weights) > MAX_CATEGORIES:
            raise ValueError(describe_category_overflow(sample.name, f"{len(weights):,}"))
        sorted_keys = sorted(weights, key=lambda key: (-weights[key], key))
        total_weight = sum(weights.values())
        labels = [spellings[key] for key in sorted_keys]
        frequencies = [weights[key] / total_weight for key in sorted_keys]
        return cls(sample.name, sample.format, labels, frequencies, policy.drop_first_category)

    @property
    def first_encoded_index(self) -> int:
        """The index of the first label that has a feature."""
        return 1 if self.drop_first else 0

    @cached_property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={label or '(missing)'}" for label in self.labels[self.first_encoded_index :]]

    @cached_property
    def _label_indices(self) -> dict[str, int]:
        return {_normalize_category(label): index for index, label in enumerate(self.labels)}

    @cached_property
    def _missing_label_index(self) -> int:
        return next((index for key, index in self._label_indices.items() if is_missing_category(key)), -1)

    def extract_values(self, column: Column) -> Indices:
        """Return each row's index in `labels`, or -1. One spelling of a missing value may stand in for another."""
        label_indices = [
            self._label_indices.get(key, self._missing_label_index if is_missing_category(key) else -1)
            for key in compute_category_keys(column)
        ]
        return np.array(label_indices)[column.factorized.codes]

    def write_features(self, label_indices: Array, out: Floats) -> None:
        """`out` has shape (feature_count, len(label_indices))."""
        np.equal(label_indices, np.arange(self.first_encoded_index, len(self.labels))[:, None], out=out)
        if (unseen_mask := label_indices < 0).any():
            out[:, unseen_mask] = np.array(self.frequencies[self.first_encoded_index :])[:, None]

    def create_sparse_features(self, label_indices: Array) -> sparse.csr_array:
        """For many categories. Their frequencies are small, so an unseen one is all zeros."""
        row_indices = np.flatnonzero(label_indices >= self.first_encoded_index)
        feature_indices = label_indices[row_indices] - self.first_encoded_index
        shape = (len(label_indices), len(self.feature_names))
        return sparse.csr_array((np.ones(len(row_indices)), (row_indices, feature_indices)), shape)


type ColumnEncoder = NumericColumnEncoder | OneHotColumnEncoder
