"""Bottom-k samples and local passes, against direct computations on all rows."""

from functools import reduce
from operator import add

import numpy as np
import pytest

from gramfit.parallel.chunks import BottomKSample, Chunk, LocalSource


@pytest.mark.parametrize("capacity", [1, 7, 39, 40, 100])
@pytest.mark.parametrize("chunk_count", [1, 3, 50])
def test_merged_samples_equal_smallest_unique_keys(capacity, chunk_count):
    rng = np.random.default_rng(0)
    keys = rng.permutation(np.arange(41, dtype=np.uint64).repeat(10))
    weights = np.where(keys == 3, 0.0, rng.integers(1, 4, len(keys)))
    rows = Chunk(keys[:, None].astype(float), keys, weights)
    samples = [
        BottomKSample.from_chunk(rows.select_rows(indices), keys[indices], capacity)
        for indices in np.array_split(np.arange(len(keys)), chunk_count)
    ]
    expected_keys = np.delete(np.arange(41), 3)[:capacity]
    for merged in reduce(add, samples), reduce(add, reversed(samples)):
        np.testing.assert_array_equal(merged.keys, expected_keys)
        np.testing.assert_array_equal(merged.rows.y, expected_keys)
        np.testing.assert_array_equal(merged.rows.weights, np.bincount(keys.astype(int), weights)[expected_keys])
        assert merged.is_complete == (capacity >= 40)


@pytest.mark.parametrize("chunk_count", [1, 1000])
def test_local_pass_visits_rows_in_order_with_their_offsets(chunk_count):
    row_indices = np.arange(300_000)
    chunks = [Chunk(np.zeros((len(y), 1)), y, np.ones(len(y))) for y in np.split(row_indices, chunk_count)]
    visited = LocalSource(lambda: chunks).map_reduce(lambda chunk: [chunk])
    assert 1 < len(visited) <= 10  # long chunks are split, and short ones joined
    np.testing.assert_array_equal(np.concatenate([chunk.y for chunk in visited]), row_indices)
    assert [chunk.row_offset for chunk in visited] == [chunk.y[0] for chunk in visited]
