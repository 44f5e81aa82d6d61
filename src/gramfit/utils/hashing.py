"""Row hashes, and the merging of duplicate samples into weights, in an order that depends only on their values.

So row order cannot change a model, and a weight of 3 gives exactly the model of three duplicates.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit.utils.jit import as_read_only, jit_inline, jit_nogil
from gramfit.utils.matrices import DeviceMatrix, estimate_values_per_row
from gramfit.utils.threads import generate_row_slices, map_in_threads
from gramfit.utils.typing import Array, Floats, Indices, Matrix

SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # shift and multiplier
SPLITMIX_LAST_SHIFT = 31


def _mix_bits(bits: Any) -> Any:
    """Apply SplitMix64's finalizer to a uint64, or to an array of them."""
    bits = (bits ^ (bits >> np.uint64(SPLITMIX_ROUNDS[0][0]))) * np.uint64(SPLITMIX_ROUNDS[0][1])
    bits = (bits ^ (bits >> np.uint64(SPLITMIX_ROUNDS[1][0]))) * np.uint64(SPLITMIX_ROUNDS[1][1])
    return bits ^ (bits >> np.uint64(SPLITMIX_LAST_SHIFT))


_mix_scalar_bits = jit_inline(_mix_bits)


def compute_splitmix64(numbers: Array, seed: int) -> Array:
    """Return uniformly distributed uint64 keys, which differ for different integers."""
    return _mix_bits(numbers.astype(np.uint64) + np.uint64((seed + 1) * SPLITMIX_INCREMENT % 2**64))


@jit_inline
def _hash_entry(value: float, column_index: int) -> np.uint64:
    """Zeros hash to 0, so that dense and sparse rows agree."""
    bits = np.float64(value).view(np.uint64) + np.uint64(column_index) * np.uint64(SPLITMIX_INCREMENT)
    mixed_bits = _mix_scalar_bits(bits)
    return mixed_bits if value != 0 else np.uint64(0)


@jit_nogil
def _hash_dense_samples(X: Floats, targets: Floats, out: Array) -> None:
    for i in range(len(out)):
        total = _hash_entry(targets[i], X.shape[1])
        for column_index in range(X.shape[1]):
            total += _hash_entry(X[i, column_index], column_index)
        out[i] = total


@jit_nogil
def _hash_sparse_samples(
    indptr: Array, indices: Array, values: Floats, feature_count: int, targets: Floats, out: Array
) -> None:
    for i in range(len(out)):
        total = _hash_entry(targets[i], feature_count)
        for k in range(indptr[i], indptr[i + 1]):
            total += _hash_entry(values[k], indices[k])
        out[i] = total


def _compute_sample_hashes(X: Matrix, targets: Floats) -> Array:
    hashes = np.empty(len(targets), np.uint64)
    targets = as_read_only(targets)
    if isinstance(X, np.ndarray):
        rows = as_read_only(X)
        map_in_threads(
            lambda row_slice: _hash_dense_samples(rows[row_slice], targets[row_slice], hashes[row_slice]),
            generate_row_slices(*X.shape),
        )
    elif isinstance(X, DeviceMatrix):
        hashes = X.compute_sample_hashes(targets)
    else:
        indptr = X.indptr.astype(np.int64)
        indices = X.indices.astype(np.int64)
        _hash_sparse_samples(indptr, indices, as_read_only(X.data), X.shape[1], targets, hashes)
    return hashes


def compute_row_hashes(X: Matrix) -> Array:
    """Return a uint64 hash of each row's values."""
    return _compute_sample_hashes(X, np.zeros(X.shape[0]))


def _find_unequal_pairs(X: Matrix, targets: Floats, left_rows: Indices, right_rows: Indices) -> Indices:
    """Return the indices i, with repeats, at which the samples `left_rows[i]` and `right_rows[i]` differ."""
    if isinstance(X, np.ndarray):
        unequal_pairs = np.flatnonzero(X.take(left_rows, axis=0) != X.take(right_rows, axis=0)) // X.shape[1]
    elif isinstance(X, DeviceMatrix):
        unequal_pairs = X.compare_rows(left_rows, right_rows)
    else:
        unequal_pairs = (X[left_rows] != X[right_rows]).nonzero()[0]
    return np.concatenate([unequal_pairs, np.flatnonzero(targets[left_rows] != targets[right_rows])])


@dataclass(slots=True)
class UniqueSamples:
    """The unique (row, target) samples of positive weight, in the order of their hashes."""

    row_indices: Indices  # the first row of each unique sample
    weights: Floats  # the total weight of each unique sample
    duplicate_indices: Indices  # all rows of positive weight, grouped by unique sample
    starts: Indices  # where each unique sample begins in `duplicate_indices`
    counts: Indices  # the number of rows of each unique sample
    duplicate_weights: Floats  # the weights of the rows in `duplicate_indices`

    def distribute_coefficients(
        self, sample_indices: Indices, coef: Floats, unit_bounds: Floats
    ) -> tuple[Indices, Indices, Floats]:
        """Divide the coefficients of unique samples among their rows, which are filled to their bounds in order.

        A row's bound is its weight times `unit_bounds`. Return the rows that receive a coefficient, the index
        into `sample_indices` that each came from, and their coefficients.
        """
        counts = self.counts[sample_indices]
        if counts.sum() == len(sample_indices):
            return self.row_indices[sample_indices], np.arange(len(sample_indices)), coef
        source_indices = np.repeat(np.arange(len(sample_indices)), counts)
        ranks = np.arange(len(source_indices)) - (counts.cumsum() - counts)[source_indices]
        offsets = self.starts[sample_indices][source_indices] + ranks
        capacities = self.duplicate_weights[offsets] * unit_bounds[source_indices]
        magnitudes = np.abs(coef)[source_indices]
        remaining = magnitudes - _compute_segmented_prefix_sums(capacities, ranks)
        # A remainder of the size of a rounding error neither adds a row nor keeps one off its bound.
        rounding_error = 1e-12 * magnitudes
        assigned = np.where(remaining >= capacities - rounding_error, capacities, remaining)
        is_used = remaining > rounding_error
        row_coef = np.sign(coef)[source_indices] * assigned
        return self.duplicate_indices[offsets[is_used]], source_indices[is_used], row_coef[is_used]


def _compute_segmented_prefix_sums(values: Floats, ranks: Indices) -> Floats:
    """Return exclusive prefix sums within each segment, where `ranks` is each value's index in its segment.

    Doubling steps keep the segments separate. One running total would lose small weights after a large one.
    """
    sums = np.zeros(len(values))
    sums[1:] = np.where(ranks[1:] > 0, values[:-1], 0.0)
    step = 1
    while len(indices := (ranks > step).nonzero()[0]):
        sums[indices] += sums[indices - step]
        step *= 2
    return sums


def deduplicate_samples(X: Matrix, targets: Floats, weights: Floats) -> UniqueSamples:
    """Merge samples with equal rows and targets, and drop those of zero weight."""
    # The low bits of each key are the row index, so one unstable sort orders both hashes and duplicates.
    index_bit_count = np.uint64(max(24, len(targets).bit_length()))
    hashes = _compute_sample_hashes(X, targets)
    keys = hashes >> index_bit_count << index_bit_count | np.arange(len(targets), dtype=np.uint64)
    keys = np.sort(keys[weights > 0])
    rows = (keys & ((np.uint64(1) << index_bit_count) - np.uint64(1))).astype(np.intp)
    sorted_hashes = hashes[rows]
    if (sorted_hashes[1:] < sorted_hashes[:-1]).any():  # two hashes share their high bits
        rows = rows[np.argsort(sorted_hashes, kind="stable")]
        sorted_hashes = hashes[rows]
    is_start = np.ones(len(rows) + 1, bool)
    is_start[1:-1] = sorted_hashes[1:] != sorted_hashes[:-1]
    repeated_offsets = (~is_start).nonzero()[0]

    def split_hash_collisions(offset_slice: slice) -> None:
        offsets = repeated_offsets[offset_slice]
        is_start[offsets[_find_unequal_pairs(X, targets, rows[offsets], rows[offsets - 1])]] = True

    map_in_threads(split_hash_collisions, generate_row_slices(len(repeated_offsets), 2 * estimate_values_per_row(X)))
    boundaries = is_start.nonzero()[0]
    starts = boundaries[:-1]
    row_weights = weights[rows]
    return UniqueSamples(
        row_indices=rows[starts],
        weights=np.add.reduceat(row_weights, starts),
        duplicate_indices=rows,
        starts=starts,
        counts=boundaries[1:] - starts,
        duplicate_weights=row_weights,
    )
