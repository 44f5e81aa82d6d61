"""The training data of a search: unique samples in weighted folds, and subsamples of both."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gramfit.preprocessing.scaling import compute_mean_and_std
from gramfit.splitting import (
    DEFAULT_FOLD_COUNT,
    Split,
    create_group_folds,
    find_duplicate_groups,
    generate_cv_splits,
    merge_overlapping_groups,
    remove_train_test_overlap,
)
from gramfit.utils.hashing import UniqueSamples
from gramfit.utils.threads import generate_row_slices
from gramfit.utils.typing import Array, Floats, Indices, Matrix
from gramfit.utils.validation import is_integer

# In a subsample, each class has at least this fraction of an equal division, at a weight that preserves its prior.
_MIN_CLASS_FRACTION = 0.25


class FoldSubset(NamedTuple):
    """The training or test samples of a fold, and the weight that each has there."""

    indices: Indices
    weights: Floats


class WeightedFold(NamedTuple):
    train: FoldSubset
    test: FoldSubset


class Fold(NamedTuple):
    """A fold of a `Subsample`."""

    train_weights: Floats  # for each of its training samples; 0 for one that this fold excludes
    test_indices: Indices


class Subsample(NamedTuple):
    """The samples of one round. The first `train_count` are used for training, and are sorted by class."""

    X: Matrix
    targets: Floats
    train_count: int
    folds: list[Fold]
    test_subsets: list[FoldSubset]  # the folds' test samples, as indices into the dataset


class FeatureVariances(NamedTuple):
    """Both are sums over the columns, and are 1 if the true value is too close to zero or to overflow."""

    centered: float  # about each column's own mean
    pooled: float  # about the mean of all values, as in `gamma="scale"`


@dataclass(frozen=True, eq=False)
class SearchDataset:
    """Unique samples, in hash order: it depends on their values only, and is as good as shuffled."""

    X: Matrix
    row_indices: Indices  # each sample's row of X
    targets: Floats  # class codes in classification
    weights: Floats
    class_count: int  # 0 in regression
    folds: list[WeightedFold]

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def target_std(self) -> float | None:
        """None in classification."""
        return None if self.class_count else float(compute_mean_and_std(self.targets, self.weights)[1])

    @np.errstate(over="ignore", invalid="ignore")
    def compute_variances(self) -> FeatureVariances:
        X = self.X
        fractions = self.weights / self.weights.sum()
        means: Any
        if isinstance(X, np.ndarray):
            batches = [(fractions[rows], self.row_indices[rows]) for rows in generate_row_slices(len(self), X.shape[1])]
            means = sum(batch_fractions @ X[indices] for batch_fractions, indices in batches)
            total = sum((batch_fractions @ np.square(X[indices] - means)).sum() for batch_fractions, indices in batches)
        else:
            X = X[self.row_indices]
            means = fractions @ X
            total = (fractions @ X.multiply(X)).sum() - means @ means
        variances = float(total), float(total + len(means) * means.var())
        return FeatureVariances(*(variance if 1e-150 < variance < 1e150 else 1.0 for variance in variances))

    def compute_sampling_weights(self, sample_count: int) -> Floats:
        """Return the factor on each sample's weight in a subsample of about `sample_count`, or 0 if it is excluded."""
        if sample_count >= len(self) or not self.class_count:
            return (np.arange(len(self)) < sample_count).astype(np.float64)
        codes = self.targets.astype(np.intp)
        class_sizes = np.bincount(codes, minlength=self.class_count)
        proportional_counts = class_sizes * sample_count / len(self)
        min_count = _MIN_CLASS_FRACTION * sample_count / self.class_count
        sampled_counts = np.minimum(np.ceil(np.maximum(proportional_counts, min_count)), class_sizes)
        class_starts = class_sizes.cumsum() - class_sizes
        ranks_in_class = np.empty(len(self))
        ranks_in_class[np.argsort(codes, kind="stable")] = np.arange(len(self)) - class_starts.repeat(class_sizes)
        class_factors = proportional_counts / np.maximum(sampled_counts, 1)
        return np.where(ranks_in_class < sampled_counts[codes], class_factors[codes], 0.0)

    def create_subsample(self, train_count: int, test_count: int, fold_count: int) -> Subsample:
        """Return the last `fold_count` folds, restricted to about `train_count` and `test_count` samples in all."""
        train_factors = self.compute_sampling_weights(train_count)
        test_factors = self.compute_sampling_weights(test_count)
        folds = self.folds[-fold_count:]
        if not all(train_factors[train.indices].any() and test_factors[test.indices].any() for train, test in folds):
            return self.create_subsample(2 * train_count, 2 * test_count, fold_count)

        train_mask = np.zeros(len(self), bool)
        test_mask = np.zeros(len(self), bool)
        for train, test in folds:
            train_mask[train.indices] = True
            test_mask[test.indices] = True
        train_mask &= train_factors > 0
        train_indices = train_mask.nonzero()[0]
        if self.class_count:
            train_indices = train_indices[np.argsort(self.targets[train_indices], kind="stable")]
        indices = np.concatenate([train_indices, (test_mask & (test_factors > 0) & ~train_mask).nonzero()[0]])
        subsample_indices = np.empty(len(self), np.intp)
        subsample_indices[indices] = np.arange(len(indices))

        subsample_folds = []
        test_subsets = []
        for train, test in folds:
            train_weights = np.zeros(len(self))
            train_weights[train.indices] = train.weights
            is_sampled = test_factors[test.indices] > 0
            test_indices = test.indices[is_sampled]
            subsample_folds.append(
                Fold((train_weights * train_factors)[train_indices], subsample_indices[test_indices])
            )
            test_subsets.append(FoldSubset(test_indices, test.weights[is_sampled] * test_factors[test_indices]))
        X = self.X[self.row_indices[indices]]
        return Subsample(X, self.targets[indices], len(train_indices), subsample_folds, test_subsets)


@dataclass(frozen=True, eq=False)
class FoldBuilder:
    """Converts `cv` and `groups`, which refer to rows, into folds of unique samples."""

    X: Matrix
    targets: Floats
    weights: Floats
    groups: Array | None
    unique: UniqueSamples
    is_classification: bool

    def create_folds(self, cv: Any, *, match_sklearn: bool) -> list[WeightedFold]:
        """With `match_sklearn`, a `cv` gives scikit-learn's folds, even if they separate duplicate rows."""
        if cv is None or (is_integer(cv) and not (match_sklearn and self.groups is None)):
            return self._create_shuffled_folds(DEFAULT_FOLD_COUNT if cv is None else int(cv))
        splits: Iterable[Split] = generate_cv_splits(
            cv, self.X, self.targets, self.groups, is_classification=self.is_classification
        )
        if not match_sklearn:
            duplicate_groups = np.zeros(len(self.weights), np.intp)  # rows of zero weight are dropped in any group
            duplicate_groups[self.unique.duplicate_indices] = self._find_duplicate_groups()
            splits, _ = remove_train_test_overlap(splits, duplicate_groups, self.weights, allow_full_overlap=True)
        return self._merge_duplicates(splits)

    def _find_duplicate_groups(self) -> Indices:
        """Return a group for each row of nonzero weight, in the order of the unique samples."""
        row_indices = self.unique.duplicate_indices
        if len(row_indices) == len(self.weights) == len(self.unique.row_indices):
            return find_duplicate_groups(self.X)[row_indices]  # avoids a copy of X
        return find_duplicate_groups(self.X[row_indices])

    def _create_shuffled_folds(self, fold_count: int) -> list[WeightedFold]:
        """Return stratified folds that keep groups and duplicates together, and do not depend on the row order."""
        unique = self.unique
        groups = self._find_duplicate_groups()
        if self.groups is not None:
            groups = merge_overlapping_groups(
                np.unique(self.groups[unique.duplicate_indices], return_inverse=True)[1], groups
            )
        elif np.array_equal(groups, groups[unique.starts].repeat(unique.counts)):
            # One row represents its duplicates, so that repeated rows get the same folds as weighted ones.
            return [
                WeightedFold(FoldSubset(train, unique.weights[train]), FoldSubset(test, unique.weights[test]))
                for train, test in self._split_rows(unique.row_indices, groups[unique.starts], fold_count)
            ]
        splits = self._split_rows(unique.duplicate_indices, groups, fold_count)
        return self._merge_duplicates(
            (unique.duplicate_indices[train], unique.duplicate_indices[test]) for train, test in splits
        )

    def _split_rows(self, row_indices: Indices, groups: Indices, fold_count: int) -> list[Split]:
        """Return positions in `row_indices`. Groups are numbered by first occurrence, so their labels do not matter."""
        _, first_positions, group_codes = np.unique(groups, return_index=True, return_inverse=True)
        strata = self.targets[row_indices] if self.is_classification else None
        return create_group_folds(first_positions[group_codes], strata, fold_count)

    def _merge_duplicates(self, splits: Iterable[Split]) -> list[WeightedFold]:
        """Convert splits of rows to folds of unique samples. Drop a fold with no training weight or no test weight."""
        sample_indices = np.zeros(len(self.weights), np.intp)
        sample_indices[self.unique.duplicate_indices] = np.arange(len(self.unique.row_indices)).repeat(
            self.unique.counts
        )

        def create_subset(row_indices: Indices) -> FoldSubset:
            totals = np.bincount(sample_indices[row_indices], self.weights[row_indices]).astype(np.float64, copy=False)
            indices = totals.nonzero()[0]
            return FoldSubset(indices, totals[indices])

        folds = (WeightedFold(create_subset(train), create_subset(test)) for train, test in splits)
        return [fold for fold in folds if len(fold.train.indices) and len(fold.test.indices)]
