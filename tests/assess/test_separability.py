from itertools import product

import numpy as np
import pytest
from scipy import sparse

from gramfit import assess


@pytest.mark.parametrize(
    ("row_count", "feature_count", "bias", "expected_count"), [(4, 2, False, 8), (6, 3, False, 32), (5, 2, True, 22)]
)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_separable_labelings_match_cover_count(row_count, feature_count, bias, expected_count, convert):
    X = convert(np.random.default_rng(0).normal(size=(row_count, feature_count)) * [1e-9, 1e9, 1][:feature_count])
    assert sum(assess.separable(X, labels, bias=bias) for labels in product([0, 1], repeat=row_count)) == expected_count


def test_narrow_margins_conflicting_duplicates_and_many_classes():
    assert assess.separable([[0], [1], [1 + 1e-5], [2]], [0, 0, 1, 1])
    assert not assess.separable([[0], [1], [1]], [0, 0, 1], kernel="rbf")
    assert assess.separable([[0], [1], [2]], ["a", "b", "c"])
    assert not assess.separable([[0], [1], [2], [3]], ["a", "b", "c", "b"])


@pytest.mark.parametrize("bias", [False, True])
def test_separability_increases_with_dimension_as_cover_predicts(bias):
    experiment = assess.cover_experiment(trials=300, bias=bias)
    assert experiment.observed == pytest.approx(experiment.expected, abs=0.08)
    assert experiment.observed[0] < 0.01 < 0.99 < experiment.observed[-1]
