"""The first pass of a Nyström fit, and the rows that it holds out to calibrate probabilities and intervals.

The first pass collects the landmarks, a sample of the data, the classes and the variance of X.
"""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gramfit.backends.base import Backend
from gramfit.estimators.kernel_model import KernelExpansion
from gramfit.kernels.resolution import ValueMoments, compute_value_moments
from gramfit.parallel.chunks import BottomKSample, Chunk, ChunkSource, ChunkTask
from gramfit.solvers.svm.out_of_fold import OutOfFoldValues
from gramfit.splitting import DEFAULT_FOLD_COUNT, assign_test_weights
from gramfit.utils.hashing import compute_row_hashes, compute_splitmix64
from gramfit.utils.matrices import estimate_values_per_row
from gramfit.utils.threads import generate_row_slices, map_in_threads
from gramfit.utils.typing import Array, Floats, Mask, Matrix
from gramfit.utils.validation import is_finite_number, validate_labels

_MIN_SAMPLE_CAPACITY = 8192

_SUFFICIENT_TEST_ROWS = 1000  # in cross-validation
_HOLDOUT_ROWS = 5000
_MIN_HOLDOUT_ROWS_PER_CLASS = 200
_MIN_CLASS_ROWS = 25  # no row of a smaller class is held out: it is calibrated on its training rows
_HOLDOUT_SEED = 2**32


@dataclass(frozen=True)
class FirstPassStatistics:
    """Mergeable statistics of the training data."""

    row_count: int
    moments: ValueMoments
    landmarks: BottomKSample  # of the unique rows of X
    sample: BottomKSample  # of the unique (row, target) pairs
    class_totals: Counter[Any]  # the total weight of each label
    class_row_counts: Counter[Any]  # the rows of positive weight for each label; in regression, for None

    @property
    def variance(self) -> float:
        """A complete sample is preferred, because even its rounding is independent of row order and duplicates."""
        if self.sample.is_complete:
            return compute_value_moments(self.sample.rows.X, self.sample.rows.weights).variance
        return self.moments.variance

    def __add__(self, other: FirstPassStatistics) -> FirstPassStatistics:
        class_totals = self.class_totals.copy()
        class_totals.update(other.class_totals)  # unlike `+`, this retains labels of zero weight
        return FirstPassStatistics(
            row_count=self.row_count + other.row_count,
            moments=self.moments.merge(other.moments),
            landmarks=self.landmarks + other.landmarks,
            sample=self.sample + other.sample,
            class_totals=class_totals,
            class_row_counts=self.class_row_counts + other.class_row_counts,
        )


def _convert_label_to_number(label: Any) -> float:
    """Return a number that identifies the label in every chunk, to be hashed."""
    if isinstance(label, bool) or is_finite_number(label):
        return float(label)
    return zlib.crc32(str(label).encode(errors="replace"))


def _compute_chunk_moments(chunk: Chunk) -> ValueMoments:
    row_slices = generate_row_slices(len(chunk.y), estimate_values_per_row(chunk.X))
    moments = map_in_threads(lambda rows: compute_value_moments(chunk.X[rows], chunk.weights[rows]), row_slices)
    return reduce(ValueMoments.merge, moments)


@dataclass(frozen=True)
class FirstPassTask:
    """Sampling keys are hashes of the values, so neither row order nor duplicates affect the samples."""

    landmark_count: int
    memory_budget: int
    seed: int
    is_classification: bool
    ignored_classes: tuple[Any, ...] = ()  # their rows get a weight of zero

    def __call__(self, chunk: Chunk) -> FirstPassStatistics:
        class_totals = Counter[Any]()
        class_row_counts = Counter[Any]()
        if self.is_classification:
            labels, codes = validate_labels(chunk.y, len(chunk.y))
            class_totals.update(dict(zip(labels, np.bincount(codes, chunk.weights).tolist(), strict=True)))
            class_row_counts.update(dict(zip(labels, np.bincount(codes, chunk.weights > 0).tolist(), strict=True)))
            targets = np.array([_convert_label_to_number(label) for label in labels.tolist()], np.float64)[codes, None]
            if self.ignored_classes:
                is_ignored = np.array([label in self.ignored_classes for label in labels])[codes]
                chunk = chunk._replace(weights=np.where(is_ignored, 0.0, chunk.weights))
        else:
            class_row_counts[None] = int(np.count_nonzero(chunk.weights))
            targets = np.ascontiguousarray(chunk.y)
        row_keys = compute_splitmix64(compute_row_hashes(chunk.X), self.seed)
        sample_keys = compute_splitmix64(row_keys + compute_row_hashes(targets), self.seed)
        affordable_capacity = self.memory_budget // (32 * chunk.X.shape[1])
        capacity = max(
            _MIN_SAMPLE_CAPACITY, 8 * self.landmark_count, min(32 * self.landmark_count, affordable_capacity)
        )
        return FirstPassStatistics(
            row_count=len(chunk.y),
            moments=_compute_chunk_moments(chunk),
            landmarks=BottomKSample.from_chunk(chunk, row_keys, self.landmark_count),
            sample=BottomKSample.from_chunk(chunk, sample_keys, capacity),
            class_totals=class_totals,
            class_row_counts=class_row_counts,
        )


def encode_labels(classes: Array, chunk: Chunk) -> Chunk:
    """Replace each label by its index in `classes`. Rows of other classes get a weight of zero."""
    labels, label_indices = validate_labels(chunk.y, len(chunk.y))
    code_by_label = {label: code for code, label in enumerate(classes)}
    codes = np.array([code_by_label.get(label, -1) for label in labels], np.intp)[label_indices]
    return chunk._replace(y=np.maximum(codes, 0), weights=np.where(codes >= 0, chunk.weights, 0.0))


@dataclass(frozen=True)
class _CountedResult:
    row_count: int
    result: Any

    def __add__(self, other: _CountedResult) -> _CountedResult:
        return _CountedResult(self.row_count + other.row_count, self.result + other.result)


def _run_counted_task(task: ChunkTask[Any], classes: Array | None, chunk: Chunk) -> _CountedResult:
    return _CountedResult(len(chunk.y), task(chunk if classes is None else encode_labels(classes, chunk)))


class TrainingSource(NamedTuple):
    """The source of the later passes. It encodes the labels, and checks that the row count has not changed."""

    source: ChunkSource
    row_count: int
    classes: Array | None

    def map_reduce[Result](self, task: ChunkTask[Result]) -> Result | None:
        counted = self.source.map_reduce(partial(_run_counted_task, task, self.classes)) or _CountedResult(0, None)
        if counted.row_count != self.row_count:
            raise ValueError(
                f"The first pass over the chunks read {self.row_count:,} rows, and a later pass {counted.row_count:,}. "
                "The chunks must restart from the first row on each call, and must not change during the fit."
            )
        result: Result = counted.result
        return result


def _compute_values(expansion: KernelExpansion, X: Matrix, backend: Backend) -> Floats:
    """Return the decision values, of shape (output_count, row_count)."""
    if not X.shape[0]:
        return np.empty((expansion.output_count, 0))
    return expansion.compute_outputs(X, backend).T


def _concatenate_values(batches: list[OutOfFoldValues]) -> OutOfFoldValues:
    return OutOfFoldValues(*(np.concatenate(arrays, axis=-1) for arrays in zip(*batches, strict=True)))


def compute_cross_validated_values(
    sample: BottomKSample, classes: Array | None, fit: Callable[[BottomKSample], KernelExpansion], backend: Backend
) -> OutOfFoldValues:
    """Cross-validate a complete sample on the folds of the exact SVMs, until enough rows have been tested."""
    X, y, weights, _ = sample.rows
    class_masks = np.ones((1, len(y)), bool) if classes is None else y == np.arange(len(classes))[:, None]
    fold_test_weights = assign_test_weights(weights, class_masks, compute_row_hashes(X))
    fold_count = math.ceil(DEFAULT_FOLD_COUNT * _SUFFICIENT_TEST_ROWS / len(y))
    batches = []
    for fold_index, test_weights in enumerate(fold_test_weights[:fold_count]):
        train_indices = np.flatnonzero(weights > test_weights)
        train_rows = sample.rows._replace(weights=weights - test_weights).select_rows(train_indices)
        if fold_index == 0:
            # No fold holds out the only sample of a class, so the first fold evaluates it in-sample.
            test_weights = np.where(fold_test_weights.any(axis=0), test_weights, weights)
        test_indices = np.flatnonzero(test_weights)
        if len(test_indices):
            expansion = fit(replace(sample, rows=train_rows, keys=sample.keys[train_indices]))
            values = _compute_values(expansion, X[test_indices], backend)
            batches.append(OutOfFoldValues(values, y[test_indices].ravel(), test_weights[test_indices]))
    result = _concatenate_values(batches)
    return result._replace(weights=result.weights / min(1.0, float(weights.mean())))


class _HoldoutBatch(NamedTuple):
    out_of_fold: OutOfFoldValues
    probabilities: Floats  # with which each row was selected


@dataclass(frozen=True, eq=False)
class HashHoldout:
    """A test set selected by a hash of the values, so that duplicates stay together and no pass must store it."""

    class_fractions: Floats  # the held-out fraction of each class; one value in regression
    fraction: float  # of all rows

    @classmethod
    def from_row_counts(cls, row_counts: Array) -> HashHoldout:
        """`row_counts` has one entry for each class, or one in regression."""
        rows_per_class = max(_HOLDOUT_ROWS / len(row_counts), _MIN_HOLDOUT_ROWS_PER_CLASS)
        class_fractions = np.minimum(rows_per_class / row_counts, 1 / DEFAULT_FOLD_COUNT)
        if len(row_counts) > 1:
            class_fractions[row_counts < _MIN_CLASS_ROWS] = 0
        return cls(class_fractions, float(class_fractions @ row_counts / row_counts.sum()))

    @property
    def _is_classification(self) -> bool:
        return len(self.class_fractions) > 1

    def _get_probabilities(self, chunk: Chunk) -> Floats:
        return self.class_fractions[chunk.y] if self._is_classification else self.class_fractions.repeat(len(chunk.y))

    def compute_test_mask(self, chunk: Chunk) -> Mask:
        targets = np.ascontiguousarray(chunk.y, np.float64).reshape(-1, 1)
        keys = compute_splitmix64(compute_row_hashes(chunk.X) + compute_row_hashes(targets), _HOLDOUT_SEED)
        return keys / 2.0**64 < self._get_probabilities(chunk)

    def _predict_chunk(self, expansion: KernelExpansion, backend: Backend, chunk: Chunk) -> list[_HoldoutBatch]:
        probabilities = self._get_probabilities(chunk)
        test_mask = self.compute_test_mask(chunk)
        indices = np.flatnonzero((test_mask | (probabilities == 0)) & (chunk.weights > 0))
        X, y, weights, _ = chunk.select_rows(indices)
        out_of_fold = OutOfFoldValues(_compute_values(expansion, X, backend), y.ravel(), weights)
        return [_HoldoutBatch(out_of_fold, np.where(test_mask, probabilities, 1.0)[indices])]

    def compute_values(self, source: ChunkSource, expansion: KernelExpansion, backend: Backend) -> OutOfFoldValues:
        """Evaluate the held-out rows in one pass. Their weights restore the class frequencies of all rows."""
        batches = source.map_reduce(partial(self._predict_chunk, expansion, backend))
        assert batches is not None  # the source has rows
        values, targets, weights = _concatenate_values([batch.out_of_fold for batch in batches])
        if len(weights):
            weights /= min(1.0, float(weights.mean()))
        if self._is_classification:
            weights /= np.concatenate([batch.probabilities for batch in batches])
        return OutOfFoldValues(values, targets, weights)


def _run_on_training_rows[Result](holdout: HashHoldout, task: ChunkTask[Result], chunk: Chunk) -> Result:
    return task(chunk._replace(weights=np.where(holdout.compute_test_mask(chunk), 0.0, chunk.weights)))


class SourceWithoutHoldout(NamedTuple):
    """A source in which the held-out rows have a weight of zero."""

    source: ChunkSource
    holdout: HashHoldout

    def map_reduce[Result](self, task: ChunkTask[Result]) -> Result | None:
        return self.source.map_reduce(partial(_run_on_training_rows, self.holdout, task))
