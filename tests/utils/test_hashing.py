import numpy as np
import pytest
from scipy import sparse

from gramfit.utils import hashing

X = np.array([[1.0, 0.0], [2.0, 3.0], [1.0, -0.0], [1.0, 0.0], [0.0, 1.0], [2.0, 3.0]])
TARGETS = np.array([0.0, 0, 0, 1, 0, 0])
WEIGHTS = np.array([1.0, 2, 3, 4, 5, 0])
parametrize_containers = pytest.mark.parametrize("container", [np.array, sparse.csr_array])


@parametrize_containers
def test_duplicates_are_merged_and_zero_weight_rows_are_dropped(container):
    samples = hashing.deduplicate_samples(container(X), TARGETS, WEIGHTS)
    assert dict(zip(samples.row_indices, samples.weights, strict=True)) == {0: 4, 1: 2, 3: 4, 4: 5}


@parametrize_containers
def test_hash_collisions_never_merge_different_rows(container, monkeypatch):
    monkeypatch.setattr(hashing, "_compute_sample_hashes", lambda X, targets: np.zeros(len(targets), np.uint64))
    assert hashing.deduplicate_samples(container(X), TARGETS, WEIGHTS).row_indices.tolist() == [0, 1, 2, 3, 4]


def test_duplicates_are_filled_in_order_despite_a_very_large_weight():
    rows = np.array([[1.0]] * 2 + [[2.0]] * 5)
    samples = hashing.deduplicate_samples(rows, np.zeros(7), np.array([1e20, 1e20, 1, 1, 1, 1, 1]))
    coef = np.where(samples.row_indices == 0, 3e20, -7.0)
    row_indices, _, row_coef = samples.distribute_coefficients(np.arange(2), coef, np.full(2, 2.0))
    assert dict(zip(row_indices, row_coef, strict=True)) == {0: 2e20, 1: 1e20, 2: -2, 3: -2, 4: -2, 5: -1}


@parametrize_containers
def test_row_hashes_are_stable(container):
    """Folds and landmarks are drawn by these hashes, so a change would change fitted models."""
    assert hashing.compute_row_hashes(container(np.eye(2))).tolist() == [3035652100526550566, 9860564707913756141]


def test_splitmix64_gives_the_first_output_of_the_reference_generator():
    assert hashing.compute_splitmix64(np.zeros(1, int), seed=0).tolist() == [0xE220A8397B1DCDAF]
