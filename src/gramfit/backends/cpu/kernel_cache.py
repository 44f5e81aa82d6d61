"""The kernel values that decomposition needs, a square block and a gradient update, with or without an LRU cache."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gramfit.backends.base import OutputEstimate
from gramfit.backends.cpu.kernel_matrix import CpuKernelMatrix
from gramfit.utils.jit import jit_fastmath, jit_nogil
from gramfit.utils.simd import MIN_FLOAT32_EXPONENT, get_padded_count
from gramfit.utils.threads import generate_row_slices, generate_slices, map_in_threads
from gramfit.utils.typing import Array, Floats, FloatType, Indices

# Below this many multiply-adds, recomputing a kernel value is as fast as storing and fetching it.
MIN_CACHED_ENTRY_COST = 70
_MAX_UNCACHED_SAMPLES = 256
_MIN_SLOT_COUNT = 64
# The rest of the budget is for the working set's block, and for computing rows before they replace others.
_CACHE_BUDGET_FRACTION = 0.6
# The number of new rows in the latest iteration, times this, estimates how many more will be needed.
_FORECAST_ITERATIONS = 3


class ShrunkSamples(NamedTuple):
    indices: Indices
    dual_coef: Floats  # of all samples, when the outputs of these were last updated


class KernelSource:
    """Computes kernel values on demand. Indices refer to the active samples, unless stated otherwise."""

    def __init__(self, matrix: CpuKernelMatrix, dtype: FloatType) -> None:
        self.matrix = matrix
        self.dtype = dtype
        self._active_matrix = matrix
        self._block_buffer: Floats = np.empty(0, dtype)

    def set_active_indices(self, active_indices: Indices) -> None:
        """Restrict later calls to these samples of the matrix."""
        self._active_matrix = self.matrix.select_rows(active_indices)

    def _get_block_buffer(self, size: int) -> Floats:
        """The buffer is reused, so that its pages stay mapped."""
        padded_size = get_padded_count(size, self.dtype)
        if self._block_buffer.size < size * padded_size:
            self._block_buffer = np.empty(padded_size * padded_size, self.dtype)
        return self._block_buffer[: size * padded_size].reshape(size, padded_size)

    def compute_block(self, working_set: Indices) -> Floats:
        """Return the working set's kernel block, padded with finite values. The next call overwrites it."""
        K = self._get_block_buffer(len(working_set))
        selected = self._active_matrix.select_rows(working_set)
        selected.fill_padded_block(selected, K)
        return K

    def update_gradient(self, changed_indices: Indices, changes: Floats, gradient: Floats) -> None:
        """Add K[:, changed_indices] @ changes to `gradient`."""
        changed = self._active_matrix.select_rows(changed_indices)
        self._active_matrix.add_product(changed, changes.astype(self.dtype), gradient)

    def update_shrunk_outputs(self, shrunk: Sequence[ShrunkSamples], dual_coef: Floats, outputs: Floats) -> None:
        """Restore outputs = Kβ for the shrunk samples. Indices and arrays cover all samples."""
        for indices, previous_coef in shrunk:
            changed_indices = (dual_coef != previous_coef).nonzero()[0]
            changes = dual_coef[changed_indices] - previous_coef[changed_indices]
            changed = self.matrix.select_rows(changed_indices)
            outputs[indices] += self.matrix.select_rows(indices).compute_product(changed, changes, self.dtype)

    def estimate_outputs(self, dual_coef: Floats) -> OutputEstimate | None:
        """See `Decomposition.estimate_outputs`."""
        return None


@jit_nogil
def _gather_cached_rows(cache: Floats, slots: Indices, columns: Indices, K: Floats, target_rows: Indices) -> None:
    for i in range(len(slots)):
        source = cache[slots[i]]
        target = K[target_rows[i]]
        for j in range(len(columns)):
            target[j] = source[np.uint64(columns[j])]


@jit_nogil
def _copy_by_symmetry(
    K: Floats, cached_rows: Indices, cached_columns: Indices, missing_rows: Indices, missing_columns: Indices
) -> None:
    """Fill the cached samples' columns in the missing samples' rows of K. Each sample has a row and a column index."""
    for start in range(0, len(missing_rows), 16):  # a few rows at a time, so that they stay in the CPU cache
        for j in range(len(cached_rows)):
            source = K[cached_rows[j]]
            column = np.uint64(cached_columns[j])
            for i in range(start, min(start + 16, len(missing_rows))):
                K[np.uint64(missing_rows[i]), column] = source[np.uint64(missing_columns[i])]


@jit_fastmath
def _add_cached_rows(cache: Floats, slots: Indices, coef: Floats, start: int, stop: int, out: Floats) -> None:
    """Add Σ_i coef[k, i]·cache[slots[i]] to out[k], in the columns start:stop. Rows of `coef` end in three zeros."""
    last = len(slots) - 1
    for i in range(0, len(slots), 4):  # four streams hide the memory latency
        row_0 = cache[slots[i], start:stop]
        row_1 = cache[slots[min(i + 1, last)], start:stop]
        row_2 = cache[slots[min(i + 2, last)], start:stop]
        row_3 = cache[slots[min(i + 3, last)], start:stop]
        for k in range(len(coef)):
            coef_0 = coef[k, i]
            coef_1 = coef[k, i + 1]
            coef_2 = coef[k, i + 2]
            coef_3 = coef[k, i + 3]
            total = out[k, start:stop]
            for j in range(len(total)):
                total[j] += coef_0 * row_0[j] + coef_1 * row_1[j] + coef_2 * row_2[j] + coef_3 * row_3[j]


class CachedKernelSource(KernelSource):
    """Stores the full kernel rows of the coefficients that changed, and evicts the least recently used."""

    def __init__(self, matrix: CpuKernelMatrix, dtype: FloatType, slot_count: int) -> None:
        super().__init__(matrix, dtype)
        # Pages are mapped when a slot is first filled, so an unused budget costs nothing.
        self._cache = np.empty((slot_count, get_padded_count(len(matrix), dtype)), dtype)
        self._sample_slots = np.full(len(matrix), -1)
        self._last_access: Array = np.zeros(slot_count, np.int64)
        self._access_count = 0
        self._used_slot_count = 0
        self._last_appended_count = 0
        self._active_indices = np.arange(len(matrix))

    def set_active_indices(self, active_indices: Indices) -> None:
        super().set_active_indices(active_indices)
        self._active_indices = active_indices

    def compute_block(self, working_set: Indices) -> Floats:
        forecast_row_count = self._used_slot_count + _FORECAST_ITERATIONS * self._last_appended_count
        if self._used_slot_count < len(self._cache) == len(self.matrix) < 2 * forecast_row_count:
            self._compute_all_rows()
        columns = self._active_indices[working_set]
        slots = self._sample_slots[columns]
        cached = (slots >= 0).nonzero()[0]
        missing = (slots < 0).nonzero()[0]
        K = self._get_block_buffer(len(working_set))
        K[:, len(working_set) :] = 0
        map_in_threads(
            lambda chunk: _gather_cached_rows(self._cache, slots[cached[chunk]], columns, K, cached[chunk]),
            generate_row_slices(len(cached), 3 * len(working_set)),
        )
        _copy_by_symmetry(K, cached, cached, missing, missing)
        self._active_matrix.select_rows(working_set[missing]).scatter_symmetric_block(K, missing, missing)
        return K

    def _compute_all_rows(self) -> None:
        """Compute every missing row. By symmetry, the whole matrix costs no more than half of its rows."""
        cached = (self._sample_slots >= 0).nonzero()[0]
        missing = (self._sample_slots < 0).nonzero()[0]
        cached_slots = self._sample_slots[cached]
        new_slots = np.arange(self._used_slot_count, len(self._cache))
        self.matrix.select_rows(missing).scatter_symmetric_block(self._cache, new_slots, missing)
        map_in_threads(
            lambda chunk: _copy_by_symmetry(self._cache, cached_slots, cached, new_slots[chunk], missing[chunk]),
            generate_row_slices(len(new_slots), 4 * len(cached)),
        )
        self._sample_slots[missing] = new_slots
        self._used_slot_count = len(self._cache)

    def update_gradient(self, changed_indices: Indices, changes: Floats, gradient: Floats) -> None:
        samples = self._active_indices[changed_indices]
        # When the cache is full and most samples are shrunk, a new row is not worth computing at its full length.
        if self._used_slot_count == len(self._cache) and 2 * len(self._active_indices) < len(self.matrix):
            is_cached = self._sample_slots[samples] >= 0
            super().update_gradient(changed_indices[~is_cached], changes[~is_cached], gradient)
            samples = samples[is_cached]
            changes = changes[is_cached]
        gradient += self._combine_rows(samples, changes[None, :])[0, self._active_indices]

    def update_shrunk_outputs(self, shrunk: Sequence[ShrunkSamples], dual_coef: Floats, outputs: Floats) -> None:
        if not shrunk:
            return
        changed = np.any([dual_coef != group.dual_coef for group in shrunk], axis=0).nonzero()[0]
        if (self._sample_slots[changed] < 0).any():
            super().update_shrunk_outputs(shrunk, dual_coef, outputs)
            return
        changes = np.array([dual_coef[changed] - group.dual_coef[changed] for group in shrunk])
        for group, increments in zip(shrunk, self._combine_rows(changed, changes), strict=True):
            outputs[group.indices] += increments[group.indices]

    def estimate_outputs(self, dual_coef: Floats) -> OutputEstimate | None:
        if self.dtype is not np.float32:
            return None
        support = dual_coef.nonzero()[0]
        relative_errors = self.matrix.compute_float32_error_bounds(support)
        if relative_errors is None:
            return None
        coef = dual_coef[support]
        outputs, magnitudes = self._combine_rows(support, np.array([coef, np.abs(coef)]))
        # `compute_exp2` never returns less than this, however small the true value is.
        min_value = 2.0**MIN_FLOAT32_EXPONENT
        return OutputEstimate(outputs, relative_errors * magnitudes + min_value * np.abs(dual_coef).sum())

    def _combine_rows(self, samples: Indices, coef: Floats) -> Floats:
        """Return coef @ K[samples, :], summed in float64. Indices and columns cover all samples."""
        sample_count = len(self.matrix)
        out = np.zeros((len(coef), sample_count))
        task_count = math.ceil(out.size / 4096)
        if task_count > 1:
            task_count += task_count % 2  # an odd count would leave a thread idle
        column_slices = generate_slices(sample_count, math.ceil(sample_count / task_count))

        def add_rows(slots: Indices, padded_coef: Floats, columns: slice) -> None:
            _add_cached_rows(self._cache, slots, padded_coef, columns.start, columns.stop, out)

        for batch in generate_slices(len(samples), min(len(self._cache), 2**28 // sample_count + 1)):
            slots = self._fetch_rows(samples[batch])
            padded_coef = np.zeros((len(coef), len(slots) + 3))
            padded_coef[:, :-3] = coef[:, batch]
            map_in_threads(partial(add_rows, slots, padded_coef), column_slices, 1 + len(slots) * out.size // 2**19)
        return out

    def _fetch_rows(self, samples: Indices) -> Indices:
        """Return the slots of these samples' rows, after computing those that are missing."""
        self._access_count += 1
        slots = self._sample_slots[samples]
        self._last_access[slots[slots >= 0]] = self._access_count
        missing = samples[slots < 0]
        free_slot_count = len(self._cache) - self._used_slot_count
        self._append_rows(missing[:free_slot_count])
        if len(missing) > free_slot_count:
            self._replace_oldest_rows(missing[free_slot_count:])
        return self._sample_slots[samples]

    def _append_rows(self, samples: Indices) -> None:
        start = self._used_slot_count
        stop = start + len(samples)
        self.matrix.fill_padded_block(self.matrix.select_rows(samples), self._cache[start:stop])
        self._sample_slots[samples] = np.arange(start, stop)
        self._last_access[start:stop] = self._access_count
        self._used_slot_count = stop
        self._last_appended_count = len(samples)

    def _replace_oldest_rows(self, samples: Indices) -> None:
        slots = np.argsort(self._last_access, kind="stable")[: len(samples)]
        self._sample_slots[np.isin(self._sample_slots, slots)] = -1
        for chunk in generate_slices(len(slots), max(len(self._cache) // 4, 1)):
            columns = self.matrix.select_rows(samples[chunk])
            self._cache[slots[chunk]] = self.matrix.compute_padded_block(columns, self.dtype)
        self._sample_slots[samples] = slots
        self._last_access[slots] = self._access_count


def create_kernel_source(matrix: CpuKernelMatrix, dtype: FloatType, memory_budget: int) -> KernelSource:
    """Return a cache if kernel rows are expensive and enough of them fit in `memory_budget` bytes."""
    if matrix.entry_cost < MIN_CACHED_ENTRY_COST or len(matrix) <= _MAX_UNCACHED_SAMPLES:
        return KernelSource(matrix, dtype)
    row_bytes = get_padded_count(len(matrix), dtype) * dtype().itemsize
    slot_count = min(len(matrix), int(_CACHE_BUDGET_FRACTION * memory_budget) // row_bytes)
    if slot_count < _MIN_SLOT_COUNT:
        return KernelSource(matrix, dtype)
    return CachedKernelSource(matrix, dtype, slot_count)
