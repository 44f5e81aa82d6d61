import operator
from functools import reduce

import numpy as np
import pandas as pd
import pytest

from gramfit.exceptions import Remedy, get_message
from gramfit.preprocessing.column_checks import find_drop_reasons
from gramfit.preprocessing.encoders import TableEncoder
from gramfit.preprocessing.scaling import KERNEL_POLICY, LINEAR_POLICY, TargetTransform
from gramfit.preprocessing.statistics import MAX_CATEGORIES, compute_column_statistics, compute_table_statistics
from gramfit.preprocessing.target import RegressionTarget
from gramfit.tables.conversion import convert_frame
from gramfit.tables.type_inference import parse_table

ROW_COUNT = 200
TEST_MASK = np.arange(ROW_COUNT) % 5 == 0


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    row_indices = np.arange(ROW_COUNT)
    frame = pd.DataFrame(
        {
            "huge": 1e200 * rng.normal(3, 1, ROW_COUNT),
            "sparse": np.where(row_indices % 7 == 1, np.nan, rng.normal(size=ROW_COUNT)),
            "same rows": np.where(row_indices % 7 == 1, np.nan, rng.normal(size=ROW_COUNT)),
            "other rows": np.where(row_indices % 7 == 2, np.nan, rng.normal(size=ROW_COUNT)),
            "late": np.where(row_indices < 100, np.nan, rng.normal(size=ROW_COUNT)),
            "color": rng.choice(["red", "Red", "blue"], ROW_COUNT),
        }
    )
    return parse_table(convert_frame(frame))


def merge_chunk_statistics(table, boundaries):
    chunk_statistics = [
        compute_table_statistics(table.select_rows(rows).columns, rows, TEST_MASK[rows], rows[:0])
        for rows in np.split(np.arange(ROW_COUNT), boundaries)
    ]
    return reduce(operator.add, chunk_statistics)


@pytest.mark.parametrize("boundaries", [[], [1], [0, 50, 50, 120]])
@pytest.mark.parametrize("policy", [KERNEL_POLICY, LINEAR_POLICY])
def test_merged_chunks_give_the_in_memory_encoder(table, boundaries, policy):
    statistics = merge_chunk_statistics(table, boundaries)
    assert (statistics.row_count, statistics.test_count) == (ROW_COUNT, 40)
    training_table = table.select_rows(np.flatnonzero(~TEST_MASK))
    for rows, column_statistics in (table, statistics.all_rows), (training_table, statistics.training):
        expected = TableEncoder.fit(rows, policy=policy)
        encoder = TableEncoder.from_statistics(rows, column_statistics, find_drop_reasons(rows, ()), policy)
        assert encoder.decisions == expected.decisions
        assert [name for name in encoder.feature_names if "missing" in name] == [
            "sparse (missing)",
            "other rows (missing)",
            "late (missing)",
        ]
        np.testing.assert_allclose(encoder.encode(table), expected.encode(table), rtol=1e-12, atol=1e-12)


def test_merged_moments_match_numpy(table):
    statistics = merge_chunk_statistics(table, [30, 170]).all_rows[1]
    values = table.columns[1].numbers
    assert (statistics.count, statistics.missing_count) == (171, 29)
    assert (statistics.mean, statistics.std) == pytest.approx((np.nanmean(values), np.nanstd(values)), rel=1e-12)


def test_the_first_unlabeled_row_is_the_minimum_over_chunks():
    no_rows = np.empty(0, np.intp)
    chunks = [
        compute_table_statistics([], no_rows, np.empty(0, bool), np.array(indices, np.intp))
        for indices in ([], [7, 9], [0])
    ]
    assert chunks[0].first_unlabeled_index is None
    assert (chunks[0] + chunks[1]).first_unlabeled_index == 7
    assert (chunks[1] + chunks[2]).first_unlabeled_index == 0


def test_merging_limits_the_number_of_distinct_texts():
    frame = pd.DataFrame({prefix: [f"{prefix}_{index}" for index in range(2 * MAX_CATEGORIES)] for prefix in "ab"})
    first, second = map(compute_column_statistics, parse_table(convert_frame(frame)).columns)
    with pytest.raises(ValueError, match="over 30,000 different texts") as raised:
        first + second
    assert get_message(raised.value).remedy is Remedy.GROUP_CATEGORIES


def test_target_transform_uses_weights_and_only_shifts_a_constant():
    assert TargetTransform.fit(np.array([1.0, 5.0, 100.0]), np.array([2.0, 2.0, 0.0])) == TargetTransform(3.0, 2.0)
    assert TargetTransform.fit(np.full(3, 0.1)) == TargetTransform(0.1, 1.0)


def test_regression_target_follows_the_policy(table):
    column = table.columns[0]
    target = RegressionTarget.fit(column, KERNEL_POLICY)
    y = target.encode(column)
    assert (y.mean(), y.std()) == pytest.approx((0, 1), abs=1e-12)
    np.testing.assert_allclose(target.decode(y), column.numbers, rtol=1e-12)
    statistics = compute_column_statistics(column)
    assert RegressionTarget.from_statistics(column, statistics, KERNEL_POLICY).transform == target.transform
    assert RegressionTarget.fit(column, LINEAR_POLICY).transform == TargetTransform(0.0, 1.0)
