"""Folds keep groups together, and no training row duplicates a test row."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut

from gramfit.splitting import (
    assign_test_weights,
    create_group_folds,
    create_search_time_splits,
    create_splits,
    find_duplicate_groups,
    predict_out_of_fold,
    remove_train_test_overlap,
    splitter_uses_groups,
)


def convert_to_lists(splits):
    return [(train.tolist(), test.tolist()) for train, test in splits]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 3)), min_size=1, max_size=40), st.integers(2, 7))
def test_folds_keep_groups_together_and_train_on_every_class(rows, fold_count):
    groups, classes = np.array(rows).T
    splits = create_group_folds(groups, classes, fold_count)
    assert len(splits) <= fold_count
    for train, test in splits:
        assert len(test) > 0
        assert sorted([*train, *test]) == list(range(len(rows)))
        assert not set(groups[train]) & set(groups[test])
        assert set(classes[train]) == set(classes)
    test_indices = [index for _, test in splits for index in test]
    assert len(test_indices) == len(set(test_indices))


def test_folds_are_balanced_shuffled_and_stratified():
    classes = np.repeat(["a", "b", "c"], [70, 27, 3])
    splits = create_group_folds(np.arange(100), classes, 5)
    assert [len(test) for _, test in splits] == [20] * 5
    for label in "abc":
        assert np.ptp([np.sum(classes[test] == label) for _, test in splits]) <= 1
    assert len(set(np.diff(splits[0][1]))) > 3
    assert not np.array_equal(splits[0][1], create_group_folds(np.arange(100), classes, 5, seed=1)[0][1])


@pytest.mark.parametrize(("row_count", "expected_fold_count"), [(1, 0), (2, 2), (3, 3), (9, 5)])
def test_few_rows_give_fewer_folds(row_count, expected_fold_count):
    assert len(create_group_folds(np.arange(row_count), None, 5)) == expected_fold_count


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_duplicates_share_a_group_unless_they_are_expected_by_chance(convert):
    rng = np.random.default_rng(0)
    groups = find_duplicate_groups(convert(np.tile(rng.normal(size=(60, 2)), (3, 1)))).reshape(3, 60)
    assert (groups == groups[0]).all()
    assert sorted(groups[0]) == list(range(60))
    assert len(set(find_duplicate_groups(convert(rng.integers(0, 2, (200, 3)) * 1.0)))) == 200


def test_groups_do_not_depend_on_row_order():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 2))
    order = rng.permutation(30)
    assert np.array_equal(find_duplicate_groups(X)[order], find_duplicate_groups(X[order]))


def test_overlap_removal_drops_shared_groups_and_zero_weights():
    groups = np.array([0, 0, 1, 2, 3, 3])
    weights = np.array([1.0, 1, 1, 0, 1, 0])
    splits = [(np.arange(1, 5), np.array([0, 5])), (np.arange(3), np.array([3]))]
    disjoint_splits, max_removed_count = remove_train_test_overlap(splits, groups, weights)
    assert convert_to_lists(disjoint_splits) == [([2, 4], [0])]
    assert max_removed_count == 1


def test_full_overlap_raises_unless_it_is_allowed():
    arguments = [(np.array([0, 1]), np.array([2]))], np.zeros(3, np.intp), np.ones(3)
    with pytest.raises(ValueError, match="no training rows other than duplicates"):
        remove_train_test_overlap(*arguments)
    splits, _ = remove_train_test_overlap(*arguments, allow_full_overlap=True)
    assert convert_to_lists(splits) == [([0, 1], [2])]


@pytest.mark.parametrize(("row_count", "expected_fold_count"), [(2499, 5), (2500, 1)])
def test_many_groups_need_only_one_default_fold(row_count, expected_fold_count):
    plan = create_splits(np.zeros(row_count), np.arange(row_count), np.ones(row_count), is_classification=False)
    assert len(plan.splits) == expected_fold_count
    assert len(plan.splits[0][1]) == 500


def test_time_ordered_splits_train_on_earlier_rows():
    groups = np.array([0, 1, 2, 3, 4, 5, 6, 7, 7, 8])
    plan = create_splits(np.zeros(10), groups, np.ones(10), is_classification=False, time_ordered=True)
    assert convert_to_lists(plan.splits) == [(list(range(7)), [8, 9])]
    assert plan.max_removed_count == 1
    assert create_search_time_splits(20) is None
    assert [train.max() + 1 == test.min() for train, test in create_search_time_splits(21)] == [True] * 5


def test_a_splitter_receives_groups_if_it_requests_them():
    class SplitBySite(LeaveOneGroupOut):
        pass

    assert splitter_uses_groups(GroupKFold())
    assert not splitter_uses_groups(KFold())
    assert not splitter_uses_groups([([0], [1])])
    plan = create_splits(np.zeros(4), np.array([0, 1, 0, 1]), np.ones(4), SplitBySite(), is_classification=False)
    assert convert_to_lists(plan.splits) == [([1, 3], [0, 2]), ([0, 2], [1, 3])]


def test_test_weights_are_divided_only_for_a_row_with_several_targets():
    class_masks = np.array([[True, True, False, False, False], [False, False, True, True, False], np.arange(5) == 4])
    test_weights = assign_test_weights(np.array([7.0, 3, 1, 2, 9]), class_masks, np.array([10, 11, 10, 12, 13]))
    expected = [[2, 2, 1, 1, 1], [0, 3, 0, 0, 0], [1, 0, 0, 0, 0], [0, 2, 0, 0, 0], [0, 0, 0, 0, 0]]
    np.testing.assert_array_equal(test_weights.T, expected)


def test_out_of_fold_predictions_are_aligned_with_their_indices():
    y = np.array([1.0, 2, 4, 8])
    splits = [(np.array([0, 1]), np.array([3, 2])), (np.array([2, 3]), np.array([0]))]
    predictions = predict_out_of_fold(lambda train, test: y[train].sum() + 100 * test, iter(splits))
    assert predictions.test_indices.tolist() == [3, 2, 0]
    assert predictions.values.tolist() == [303, 203, 12]
