"""The column to predict: its task, and the conversion between its cells and an estimator's `y`."""

import re
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import ClassVar, Self

import numpy as np

from gramfit.exceptions import Message, Remedy
from gramfit.preprocessing.scaling import EncodingPolicy, TargetTransform
from gramfit.preprocessing.statistics import NumericStatistics
from gramfit.tables.missing_values import MISSING_LABELS, is_numeric_missing_token
from gramfit.tables.table import Column, ColumnFormat, normalize_text
from gramfit.utils.formatting import quote_text
from gramfit.utils.typing import Array, Floats, Indices, Mask

_MAX_INTEGER_CLASSES = 20
_MAX_INTEGER_DIGITS = 18  # so that a label fits in int64
_CLASS_COLUMN_NAME = re.compile(r"class|label|type|kind|categor|digit|cluster|group|species", re.IGNORECASE)


def _parse_decimal(text: str) -> Decimal | None:
    try:
        return None if "_" in text else Decimal(text)
    except InvalidOperation:
        return None


def _normalize_label(text: str) -> int | str:
    """Return the key of a class. 1, +1 and 1.0 have the same key, and so have Yes and yes."""
    number = _parse_decimal(text)
    if number is not None and number.is_finite() and number.adjusted() < _MAX_INTEGER_DIGITS and number == int(number):
        return int(number)
    return normalize_text(text)


@dataclass(frozen=True, eq=False)
class ClassificationTarget:
    """A column of class labels.

    Attributes
    ----------
    name : str
        The name of the column.
    format : ColumnFormat
        How its cells were written in training.
    labels : list of str
        The classes in sorted order, each in its most frequent spelling.
    task : str
        "classification".
    """

    task: ClassVar[str] = "classification"
    name: str
    format: ColumnFormat
    labels: list[str]

    @classmethod
    def fit(cls, column: Column, weights: Floats | None = None) -> Self:
        """Collect the classes of `column`."""
        texts, codes = column.factorized
        spellings: dict[int | str, str] = {}
        for index in np.argsort(-np.bincount(codes, weights), kind="stable"):
            spellings.setdefault(_normalize_label(texts[index]), texts[index])
        sorted_keys = sorted(spellings, key=lambda key: (isinstance(key, str), key))
        return cls(column.name, column.format, [spellings[key] for key in sorted_keys])

    def encode(self, column: Column) -> Indices:
        """Return each row's index in `labels`, or -1 for a label that did not occur in training."""
        label_indices = {_normalize_label(label): index for index, label in enumerate(self.labels)}
        texts, codes = column.factorized
        return np.array([label_indices.get(_normalize_label(text), -1) for text in texts])[codes]

    def decode(self, label_indices: Array) -> Array:
        """Return the labels as integers, floats or strings: the first type that keeps all of them distinct."""
        keys = [_normalize_label(label) for label in self.labels]
        if all(isinstance(key, int) for key in keys):
            return np.array(keys).take(label_indices)
        numbers = [_parse_decimal(label) for label in self.labels]
        if None not in numbers and len(np.unique(np.array(numbers, float))) == len(numbers):
            return np.array(numbers, float).take(label_indices)
        return np.array(self.labels).take(label_indices)


@dataclass(frozen=True, eq=False)
class RegressionTarget:
    """A numeric column to predict.

    Attributes
    ----------
    name : str
        The name of the column.
    format : ColumnFormat
        How its cells were written in training.
    transform : TargetTransform
        The map from its values to those that the estimator is fitted on.
    task : str
        "regression".
    """

    task: ClassVar[str] = "regression"
    name: str
    format: ColumnFormat
    transform: TargetTransform = TargetTransform()  # noqa: RUF009  (immutable)

    @classmethod
    def fit(cls, column: Column, policy: EncodingPolicy) -> Self:
        """Fit the transform to all rows of `column`."""
        transform = TargetTransform.fit(column.numbers) if policy.standardize else TargetTransform()
        return cls(column.name, column.format, transform)

    @classmethod
    def from_statistics(cls, column: Column, statistics: NumericStatistics, policy: EncodingPolicy) -> Self:
        """Fit the transform to `statistics`. Only the name and the format of `column` are used."""
        if not policy.standardize:
            return cls(column.name, column.format)
        return cls(column.name, column.format, TargetTransform.from_moments(statistics.mean, statistics.std))

    @property
    def shift(self) -> float:
        """The estimator is fitted on (y − shift) / scale."""
        return self.transform.shift

    @property
    def scale(self) -> float:
        """The estimator is fitted on (y − shift) / scale."""
        return self.transform.scale

    def encode(self, column: Column) -> Floats:
        """Return the scaled values of `column`."""
        return self.transform.apply(column.get_finite_numbers())

    def decode(self, values: Array) -> Array:
        """Return scaled `values` in the units of the column."""
        return self.transform.invert(values)


type Target = ClassificationTarget | RegressionTarget


def _is_unimodal(counts: Array) -> bool:
    """Return whether `counts` rise to one peak and fall, within their noise, as a rating's do and codes' do not."""
    peak_index = int(counts.argmax())
    z_scores = np.diff(counts) / np.sqrt(counts[1:] + counts[:-1])
    has_thin_tails = max(counts[0], counts[-1]) <= counts[peak_index] / 3
    rises_and_falls = (z_scores[:peak_index] > -2).all() and (z_scores[peak_index:] < 2).all()
    return bool(len(counts) >= 5 and has_thin_tails and rises_and_falls)


def infer_task(column: Column, *, prefer_regression: bool = False) -> str:
    """Text, two values or a few integers are classes, unless those integers are distributed like a rating."""
    if column.format.kind in ("text", "boolean"):
        return ClassificationTarget.task
    if len(np.unique(column.numbers[:1000])) > _MAX_INTEGER_CLASSES + 1:  # NaN counts as one
        return RegressionTarget.task
    numbers = column.numbers[np.isfinite(column.numbers)]
    distinct_values, counts = np.unique(numbers, return_counts=True)
    max_class_count = _MAX_INTEGER_CLASSES if (distinct_values % 1 == 0).all() else 2
    if len(counts) > min(max_class_count, max(2, len(numbers) / 2)):
        return RegressionTarget.task
    is_ordinal = len(counts) > 2 and (prefer_regression or _is_unimodal(counts))
    if is_ordinal and not _CLASS_COLUMN_NAME.search(column.name):
        return RegressionTarget.task
    return ClassificationTarget.task


def find_unlabeled_rows(column: Column, task: str) -> Mask:
    """Return the mask of the rows without a target. NA may be a label among words, but not among numbers."""
    if task == RegressionTarget.task:
        if column.format.kind in ("text", "date", "time"):
            statement = (
                f"{column.get_location(0)}: column {quote_text(column.name)} contains "
                f"{quote_text(column.get_text(0))}, which is not a number."
            )
            raise ValueError(Message(statement, Remedy.SET_CLASSIFICATION_TASK, "Use a classifier for labels."))
        return ~np.isfinite(column.numbers)
    texts, codes = column.factorized
    if column.format.kind == "text":
        missing_labels = MISSING_LABELS | set(map(normalize_text, column.format.missing_tokens))
        return np.array([normalize_text(text) in missing_labels for text in texts])[codes]
    # A rare word among numeric classes is a class too.
    is_word = np.array(
        [not is_numeric_missing_token(text) and _parse_decimal(text.replace(",", ".")) is None for text in texts]
    )
    return ~np.isfinite(column.numbers) & ~is_word[codes]
