"""Train/test splits: stratified group folds, time-ordered splits, and the removal of train/test overlap."""

import math
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gramfit.utils.hashing import deduplicate_samples
from gramfit.utils.typing import Array, Floats, Indices, Mask, Matrix

type Split = tuple[Indices, Indices]  # training indices, test indices

DEFAULT_FOLD_COUNT = 5
TEST_FRACTION = 1 / DEFAULT_FOLD_COUNT
# From this many groups on, one fold tests 500 of them, and the other folds add little precision.
_SINGLE_FOLD_MIN_GROUPS = 2500
# A search uses time-ordered folds only with more rows than this.
_TIME_ORDERED_SEARCH_MIN_ROWS = 4 * DEFAULT_FOLD_COUNT


class SplitPlan(NamedTuple):
    """The result of `create_splits`."""

    splits: list[Split]
    description: str  # which rows are tested, for display only
    max_removed_count: int  # the most training rows that one split lost to overlap with its test rows


class OutOfFoldPredictions(NamedTuple):
    """The test rows of all splits in turn, and the prediction for each."""

    test_indices: Indices
    values: Array


def are_duplicates_expected(X: Matrix) -> bool:
    """Return whether the columns have so few values that independent rows would often be equal.

    That is, if the columns were independent, a row would be expected to equal more than two rows of X.
    """
    row_count = X.shape[0]
    columns: Iterable[Array]
    if isinstance(X, np.ndarray):
        columns = X.T
    else:
        csc = X.tocsc()
        columns = np.split(csc.data, csc.indptr[1:-1])
    log_collision_probability = 0.0
    for values in columns:
        frequencies = np.unique(values, return_counts=True)[1] / row_count
        implicit_zero_frequency = 1 - len(values) / row_count
        log_collision_probability += np.log(frequencies @ frequencies + implicit_zero_frequency**2)
        # The threshold is above 1, because a row always equals itself.
        if log_collision_probability + np.log(row_count) <= np.log(2):
            return False
    return True


def find_duplicate_groups(X: Matrix) -> Indices:
    """Return a group index for each row, numbered from 0 by the rows' values and independent of their order.

    Duplicate rows share a group, so that no test row is also a training row. If `are_duplicates_expected`, new data
    would repeat training rows too, and every row is its own group.

    >>> groups = find_duplicate_groups(np.array([[0.1, 7.0], [0.2, 8.0], [0.1, 7.0], [0.3, 9.0]]))
    >>> bool(groups[0] == groups[2]), len(set(groups))
    (True, 3)
    """
    row_count = X.shape[0]
    unique = deduplicate_samples(X, np.zeros(row_count), np.ones(row_count))
    groups = np.empty(row_count, np.intp)
    if len(unique.row_indices) < row_count and not are_duplicates_expected(X):
        groups[unique.duplicate_indices] = np.arange(len(unique.row_indices)).repeat(unique.counts)
    else:
        groups[unique.duplicate_indices] = np.arange(row_count)
    return groups


def merge_overlapping_groups(groups: Indices, duplicate_groups: Indices) -> Indices:
    """Merge the `groups` that contain duplicates of one row, unless one group would then hold over half of the rows."""
    from scipy.sparse.csgraph import connected_components

    row_count = len(groups)
    edges = sparse.coo_array(
        (np.ones(row_count), (groups, row_count + duplicate_groups)), shape=(2 * row_count, 2 * row_count)
    )
    merged = connected_components(edges, directed=False)[1][groups]
    return merged if np.bincount(merged).max() <= row_count / 2 else groups


def _assign_folds(groups: Indices, strata: Array | None, fold_count: int, seed: int) -> Indices:
    """Return each row's fold index, or -1 for a row that every training set needs. Groups go round-robin."""
    groups = np.unique(groups, return_inverse=True)[1]
    group_sizes = np.bincount(groups)
    group_count = len(group_sizes)
    strata = np.zeros(len(groups), np.intp) if strata is None else np.unique(strata, return_inverse=True)[1]
    # Strata are renumbered from the rarest, and a mixed group belongs to its rarest stratum.
    strata = np.bincount(strata).argsort(kind="stable").argsort()[strata]
    group_strata = np.full(group_count, len(strata))
    np.minimum.at(group_strata, groups, strata)

    order = np.lexsort((np.random.default_rng(seed).permutation(group_count), -group_sizes, group_strata))
    group_folds = np.empty(group_count, np.intp)
    group_folds[order] = np.arange(group_count) % fold_count

    # If a stratum lies in a single fold, one of its groups is never tested.
    first_folds = np.full(strata.max() + 1, fold_count)
    last_folds = np.full(strata.max() + 1, -1)
    np.minimum.at(first_folds, strata, group_folds[groups])
    np.maximum.at(last_folds, strata, group_folds[groups])
    is_in_single_fold = (first_folds == last_folds)[strata]
    first_rows = np.unique(strata[is_in_single_fold], return_index=True)[1]
    group_folds[groups[is_in_single_fold][first_rows]] = -1
    return group_folds[groups]


def create_group_folds(
    groups: Indices, strata: Array | None, fold_count: int = DEFAULT_FOLD_COUNT, seed: int = 0
) -> list[Split]:
    """Return up to `fold_count` shuffled, stratified group folds. `strata` is None for regression.

    Every training set contains every stratum, so a stratum with a single group is never tested. With few groups there
    are fewer folds, down to none.

    >>> splits = create_group_folds(np.array([0, 0, 1, 2, 3, 4]), np.array([0, 0, 0, 1, 1, 2]), 2)
    >>> [test.tolist() for _, test in splits]
    [[2, 3], [0, 1, 4]]
    """
    if fold_count < 2:
        raise ValueError(f"Cross-validation needs 2 folds or more. Got {fold_count}.")
    row_folds = _assign_folds(groups, strata, fold_count, seed)
    nonempty_folds = np.flatnonzero(np.bincount(row_folds[row_folds >= 0]))
    return [(np.flatnonzero(row_folds != fold), np.flatnonzero(row_folds == fold)) for fold in nonempty_folds]


def assign_test_weights(weights: Floats, class_masks: Mask, row_hashes: Array) -> Floats:
    """Return the weight that each fold holds out of each unique sample, of shape (DEFAULT_FOLD_COUNT, sample_count).

    The samples must be in hash order, which is as good as shuffled. `class_masks` has a row for each class, or a
    single row of True in regression. A sample is held out with all its weight, or its duplicates would leak it. But a
    row that also occurs with another target is expected to repeat, so its weight goes to the folds in units of 1.
    """
    first_folds = np.zeros(len(weights), np.intp)
    for class_mask in class_masks:
        first_folds[class_mask] = np.arange(class_mask.sum())
    fold_offsets = (np.arange(DEFAULT_FOLD_COUNT)[:, None] - first_folds) % DEFAULT_FOLD_COUNT
    test_weights = np.where(fold_offsets == 0, weights, 0.0)
    sorted_hashes = np.sort(row_hashes)
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    if len(repeated_hashes):
        quotients, remainders = np.divmod(weights, DEFAULT_FOLD_COUNT)
        distributed_weights = quotients + np.clip(remainders - fold_offsets, 0, 1)
        test_weights = np.where(np.isin(row_hashes, repeated_hashes), distributed_weights, test_weights)
    is_only_sample_of_class = class_masks[class_masks.sum(axis=1) == 1].any(axis=0)
    return np.where(is_only_sample_of_class, 0.0, test_weights)


def _create_too_few_rows_error(row_count: int) -> ValueError:
    return ValueError(
        f"No row of the {row_count} can be held out, because duplicates and groups are never split and every "
        "training set needs every class. Add distinct rows."
    )


def _compute_strata(y: Array, groups: Indices) -> Indices:
    """Return class codes. Classes with a single group share a stratum, so that they are tested and count as errors."""
    codes = np.unique(y, return_inverse=True)[1]
    representative_groups = np.empty(codes.max() + 1, np.intp)
    representative_groups[codes] = groups
    has_single_group = np.bincount(codes, groups != representative_groups[codes]) == 0
    if has_single_group.all() or len(has_single_group) == 2:  # a training set could be left with one class
        return codes
    shared_stratum = -1 if has_single_group.sum() > 1 else has_single_group.argmin()
    return np.where(has_single_group[codes], shared_stratum, codes)


def create_shuffled_splits(
    y: Array,
    groups: Indices,
    weights: Floats,
    *,
    is_classification: bool,
    fold_count: int = DEFAULT_FOLD_COUNT,
    seed: int = 0,
) -> list[Split]:
    """Return group folds of the rows with nonzero weight, for assessment. Raise ValueError if there is none."""
    row_indices = np.flatnonzero(weights)
    strata = _compute_strata(y[row_indices], groups[row_indices]) if is_classification else None
    splits = create_group_folds(groups[row_indices], strata, fold_count, seed)
    if not splits:
        raise _create_too_few_rows_error(len(row_indices))
    return [(row_indices[train], row_indices[test]) for train, test in splits]


def create_time_splits(row_indices: Indices, fold_count: int | None = None) -> list[Split]:
    """Return `fold_count` expanding-window splits, or by default one split that tests the last `TEST_FRACTION`."""
    if len(row_indices) <= (fold_count or 1):
        raise _create_too_few_rows_error(len(row_indices))
    if fold_count:
        from sklearn.model_selection import TimeSeriesSplit

        splits = TimeSeriesSplit(fold_count).split(row_indices)
        return [(row_indices[train], row_indices[test]) for train, test in splits]
    train_count = len(row_indices) - math.ceil(TEST_FRACTION * len(row_indices))
    return [(row_indices[:train_count], row_indices[train_count:])]


def create_search_time_splits(row_count: int) -> list[Split] | None:
    """Return the folds of a search on time-ordered rows, or None if there are so few that it should shuffle."""
    if row_count <= _TIME_ORDERED_SEARCH_MIN_ROWS:
        return None
    return create_time_splits(np.arange(row_count), DEFAULT_FOLD_COUNT)


def splitter_uses_groups(cv: Any) -> bool:
    """Return whether `cv.split` needs `groups`: by its metadata request or, if it declares none, by its class name."""
    from sklearn.utils.metadata_routing import get_routing_for_object

    return bool(get_routing_for_object(cv).consumes("split", ["groups"])) or "Group" in type(cv).__name__


def generate_cv_splits(cv: Any, X: Any, y: Array, groups: Array | None, *, is_classification: bool) -> Iterator[Split]:
    """Yield scikit-learn's splits for `cv` as index arrays. Raise ValueError for a malformed or empty one."""
    from sklearn.model_selection import check_cv

    row_indices = np.arange(len(y))
    fold_index = -1
    for fold_index, split in enumerate(check_cv(cv, y, classifier=is_classification).split(X, y, groups)):
        try:
            train, test = (row_indices[np.asarray(subset)] if len(subset) else row_indices[:0] for subset in split)
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"Fold {fold_index} of cv is not a pair of lists of row indices below {len(y)} ({error}). "
                "Pass (training indices, test indices) for each fold."
            ) from None
        if not (len(train) and len(test)):
            empty_subset = "test" if len(train) else "training"
            raise ValueError(f"Fold {fold_index} of cv has no {empty_subset} rows. Remove that fold.")
        yield train, test
    if fold_index < 0:
        raise ValueError("cv yielded no folds. If it is a generator, it may be exhausted: pass a list or a splitter.")


def remove_train_test_overlap(
    splits: Iterable[Split], groups: Indices, weights: Floats, *, allow_full_overlap: bool = False
) -> tuple[list[Split], int]:
    """Return the splits without training rows in a test row's group, and the most rows that one split lost.

    Rows of zero weight are dropped, and so are splits left with no test row. If no training row would remain, this
    raises ValueError, because a reported error must not leak. A search only ranks candidates, so it passes
    `allow_full_overlap`, which keeps the training rows of such a split.
    """
    disjoint_splits = []
    max_removed_count = 0
    for all_train, all_test in splits:
        train = all_train[weights[all_train] > 0]
        test = all_test[weights[all_test] > 0]
        disjoint_train = train[~np.isin(groups[train], groups[test])]
        if not len(disjoint_train):
            if not allow_full_overlap:
                raise ValueError(
                    "A split has no training rows other than duplicates of its test rows, or rows of their groups. "
                    "Omit cv and ordered, or pass groups that the split does not divide."
                )
            disjoint_train = train
        max_removed_count = max(max_removed_count, len(train) - len(disjoint_train))
        if len(test):
            disjoint_splits.append((disjoint_train, test))
    return disjoint_splits, max_removed_count


def _select_splits(
    y: Array, groups: Indices, weights: Floats, cv: Any, *, is_classification: bool, time_ordered: bool
) -> tuple[list[Split], str]:
    row_indices = np.arange(len(y))
    if not (cv is None or isinstance(cv, Integral)):
        from sklearn.model_selection import check_cv

        group_arguments = [groups] if splitter_uses_groups(cv) else []
        user_splits = check_cv(cv).split(row_indices[:, None], y, *group_arguments)
        splits = [(row_indices[train], row_indices[test]) for train, test in user_splits]
        return splits, "the given split" if len(splits) == 1 else f"the {len(splits)} given splits, pooled"
    if time_ordered:
        splits = create_time_splits(row_indices[weights > 0], None if cv is None else int(cv))
        return splits, "the last fifth of the rows" if cv is None else f"{cv} folds in time order, pooled"
    fold_count = DEFAULT_FOLD_COUNT if cv is None else int(cv)
    splits = create_shuffled_splits(y, groups, weights, is_classification=is_classification, fold_count=fold_count)
    if cv is None and np.count_nonzero(np.bincount(groups, weights)) >= _SINGLE_FOLD_MIN_GROUPS:
        return splits[:1], "a random fifth of the rows"
    return splits, f"{len(splits)} shuffled folds, pooled"


def create_splits(
    y: Array, groups: Indices, weights: Floats, cv: Any = None, *, is_classification: bool, time_ordered: bool = False
) -> SplitPlan:
    """Return the splits that assess a model, without train/test overlap.

    `cv` is None, a fold count, a scikit-learn splitter, or (train, test) pairs. `groups` are integers from 0.
    """
    splits, description = _select_splits(
        y, groups, weights, cv, is_classification=is_classification, time_ordered=time_ordered
    )
    splits, max_removed_count = remove_train_test_overlap(splits, groups, weights)
    if not splits:
        raise ValueError("cv yields no test rows. Pass a number of folds, a splitter, or (train, test) pairs.")
    return SplitPlan(splits, description, max_removed_count)


def predict_out_of_fold(
    fit_predict: Callable[[Indices, Indices], Array], splits: Iterable[Split]
) -> OutOfFoldPredictions:
    """Call `fit_predict(train, test)` for each split in turn, and concatenate its values for the test rows."""
    splits = list(splits)
    values = [fit_predict(train, test) for train, test in splits]
    return OutOfFoldPredictions(np.concatenate([test for _, test in splits]), np.concatenate(values))
