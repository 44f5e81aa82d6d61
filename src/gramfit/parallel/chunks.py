"""Map-reduce over rows that need not fit in memory. A pass runs a task on each chunk, and adds up the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from gramfit.utils.matrices import estimate_values_per_row
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Array, Floats, Indices, Matrix, VectorLike
from gramfit.utils.validation import validate_sample_weight

_MIN_CHUNK_ROWS = 1024
_MAX_CHUNK_ROWS = 2**17
_MAX_CHUNK_VALUES = 2**22


class Chunk(NamedTuple):
    """Validated samples. `row_offset` is the number of rows in the preceding chunks."""

    X: Matrix
    y: Array
    weights: Floats
    row_offset: int = 0

    def select_rows(self, indices: Indices | slice) -> Chunk:
        return Chunk(self.X[indices], self.y[indices], self.weights[indices])


# The result supports `+`, and its size does not grow with the rows. On a cluster, task and result must pickle.
type ChunkTask[Result] = Callable[[Chunk], Result]


class ChunkSource(Protocol):
    """Samples that can be read repeatedly."""

    def map_reduce[Result](self, task: ChunkTask[Result]) -> Result | None:
        """Run one pass. Return the sum of the task's results in row order, or None if there are no rows."""


def check_chunk_weights(sample_weight: VectorLike | None, row_count: int) -> Floats:
    """Validate the weights of one chunk. Unlike the weights of a whole fit, they may all be zero."""
    if sample_weight is not None:
        zeros = np.zeros(row_count)
        if np.array_equal(np.asarray(sample_weight), zeros):
            return zeros
    return validate_sample_weight(sample_weight, row_count)


def add_results(total: Any, result: Any) -> Any:
    """Return `total + result`, where None is the result for no rows."""
    if total is None:
        return result
    if result is None:
        return total
    return total + result


def _concatenate_chunks(chunks: list[Chunk]) -> Chunk:
    """Join consecutive chunks. X is sparse if any chunk's is."""
    if len(chunks) == 1:
        return chunks[0]
    matrices: list[Any] = [chunk.X for chunk in chunks]
    if any(map(sparse.issparse, matrices)):
        X = sparse.vstack([sparse.csr_array(matrix) for matrix in matrices], "csr")
    else:
        X = np.vstack(matrices)
    y = np.concatenate([chunk.y for chunk in chunks])
    weights = np.concatenate([chunk.weights for chunk in chunks])
    return Chunk(X, y, weights, chunks[0].row_offset)


def _rebatch_chunks(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield the same rows, with long chunks split and short ones joined."""
    pending: list[Chunk] = []
    pending_row_count = 0
    for chunk in chunks:
        max_rows = max(min(_MAX_CHUNK_ROWS, _MAX_CHUNK_VALUES // estimate_values_per_row(chunk.X)), _MIN_CHUNK_ROWS)
        for row_slice in generate_slices(len(chunk.y), max_rows):
            pending.append(chunk if len(chunk.y) <= max_rows else chunk.select_rows(row_slice))
            pending_row_count += row_slice.stop - row_slice.start
            if pending_row_count >= max_rows // 4:
                yield _concatenate_chunks(pending)
                pending = []
                pending_row_count = 0
    if pending:
        yield _concatenate_chunks(pending)


@dataclass(frozen=True)
class LocalSource:
    """Chunks that this process reads. Each call of `read_chunks` starts from the first row."""

    read_chunks: Callable[[], Iterable[Chunk]]
    row_offset: int = 0

    @classmethod
    def from_chunk(cls, chunk: Chunk, row_offset: int = 0) -> LocalSource:
        return cls(lambda: [chunk], row_offset)

    def map_reduce[Result](self, task: ChunkTask[Result]) -> Result | None:
        total: Result | None = None
        row_offset = self.row_offset
        for chunk in _rebatch_chunks(self.read_chunks()):
            total = add_results(total, task(chunk._replace(row_offset=row_offset)))
            row_offset += len(chunk.y)
        return total


def _select_smallest_keys(keys: Array, weights: Floats, capacity: int) -> tuple[Indices, Floats, bool]:
    """Select one row for each of the `capacity` smallest unique keys of positive weight.

    Return the row indices, each key's total weight, and whether there are no further keys.
    """
    active_indices = np.flatnonzero(weights)
    active_keys = keys[active_indices]
    candidate_count = capacity + 1
    while True:
        candidates = active_indices
        if candidate_count < len(active_indices):
            candidates = active_indices[active_keys <= np.partition(active_keys, candidate_count)[candidate_count]]
        candidates = candidates[np.argsort(keys[candidates], kind="stable")]
        sorted_keys = keys[candidates]
        run_starts = np.flatnonzero(np.append(True, sorted_keys[1:] != sorted_keys[:-1]))[: len(candidates)]
        if len(run_starts) > capacity or len(candidates) == len(active_indices):
            total_weights = np.add.reduceat(weights[candidates], run_starts)
            return candidates[run_starts[:capacity]], total_weights[:capacity], len(run_starts) <= capacity
        candidate_count *= 4  # duplicate keys left too few unique ones


@dataclass(frozen=True, eq=False)
class BottomKSample:
    """Up to `capacity` rows in ascending key order. Rows with equal keys count as one, with their total weight."""

    rows: Chunk
    keys: Array
    capacity: int
    is_complete: bool  # whether every row of positive weight is represented

    @classmethod
    def from_chunk(cls, chunk: Chunk, keys: Array, capacity: int) -> BottomKSample:
        indices, weights, is_complete = _select_smallest_keys(keys, chunk.weights, capacity)
        return cls(chunk.select_rows(indices)._replace(weights=weights), keys[indices], capacity, is_complete)

    def __len__(self) -> int:
        return len(self.keys)

    def __add__(self, other: BottomKSample) -> BottomKSample:
        capacity = min(self.capacity, other.capacity)
        # If this sample is full, keys above its largest cannot enter.
        eligible_count = len(other)
        if len(self) >= capacity:
            eligible_count = int(np.searchsorted(other.keys, self.keys[-1], "right"))
        rows = _concatenate_chunks([self.rows, other.rows.select_rows(slice(eligible_count))])
        merged = BottomKSample.from_chunk(rows, np.append(self.keys, other.keys[:eligible_count]), capacity)
        is_complete = merged.is_complete and self.is_complete and other.is_complete and eligible_count == len(other)
        return BottomKSample(merged.rows, merged.keys, capacity, is_complete)

    def select_smallest(self, capacity: int) -> BottomKSample:
        """Return the sample of the `capacity` smallest keys."""
        if len(self) <= capacity:
            return self
        return BottomKSample(self.rows.select_rows(slice(capacity)), self.keys[:capacity], capacity, is_complete=False)
