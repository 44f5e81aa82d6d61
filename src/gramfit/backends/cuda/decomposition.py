"""The decomposition loop on the device, for a batch of problems.

An iteration selects a working set for each problem, solves it on one multiprocessor, and updates the gradient. The host
only reads a few numbers per problem every several iterations, to stop, to report progress and to shrink.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
import triton
from torch import Tensor

from gramfit.backends.cuda import selection, smo, state
from gramfit.backends.cuda.device import download, get_torch_dtype
from gramfit.utils.typing import Array, Floats, FloatType

if TYPE_CHECKING:
    from gramfit.backends.cuda.kernel_matrix import CudaKernelMatrix

# Working-set sizes, with the warps that solve one. A batch takes the first that holds its problems whole.
WORKING_SET_WARPS = {128: 1, 1024: 4}
# A working set's violation is reduced by this factor, as the other samples will disturb it again.
_REDUCTION = 0.3
_RETENTION = 0.5
_OVER_RELAXATION = 1.4
_MAX_STEPS_PER_SLOT = 0.5
_MIN_EXACT_STEPS = 200
# A problem gets several working sets while its gradient update is cheaper than the sequential steps on one of them.
_MAX_CONCURRENT_UPDATE_FLOPS = 1.5e8
_MAX_CONCURRENT_SETS = 128
_MIN_SAMPLES_PER_SLOT = 3
_MAX_FREE_FRACTION = 0.3
_ITERATIONS_PER_CHECK = 8
_SHRINK_BELOW = 0.8
# Kernel values between two checks, at the cost of one multiply-add each: an estimated fifth of a second.
_MAX_CHECK_FLOPS = 2e10
_BYTES_PER_SAMPLE = 128
_MAX_BATCH_PROBLEMS = 2**15
_MARKED_ROWS = 1024


@dataclass(frozen=True)
class Request:
    """Problems on the same samples. The tensors have shape (problem_count, sample_count)."""

    matrix: CudaKernelMatrix
    dtype: FloatType
    gradient: Tensor
    dual_coef: Tensor  # receives the result
    lower: Tensor
    upper: Tensor
    epsilon: float
    sign_group_count: int
    tol: float
    remaining_steps: Floats  # decreased by the steps taken
    shrinking: bool
    # Receives a host copy of the status and the iteration count at each check, and returns whether to stop.
    monitor: Callable[[state.Status, int], bool]


def _choose_size(sample_count: int) -> int:
    return next((size for size in WORKING_SET_WARPS if sample_count <= size), max(WORKING_SET_WARPS))


def estimate_problem_bytes(sample_count: int, dtype: FloatType) -> int:
    """Return the device memory for one problem in a batch."""
    return _choose_size(sample_count) ** 2 * np.dtype(dtype).itemsize + _BYTES_PER_SAMPLE * sample_count


class _Batch:
    """The device state of requests that share a layout, a compiled kernel and a working-set size."""

    _working_sets: state.WorkingSets

    def __init__(self, requests: Sequence[Request], memory_budget: int) -> None:
        first = requests[0]
        self._requests = requests
        self._device = first.matrix.layout.device
        self._launcher = first.matrix.create_launcher(first.matrix, first.dtype)
        self._size = _choose_size(len(first.matrix))
        self._shape = {"SIZE": self._size, "SIGN_GROUPS": first.sign_group_count}
        self._entry_cost = first.matrix.entry_cost
        problem_counts = [len(request.dual_coef) for request in requests]
        self._problem_slices = [slice(*ends) for ends in pairwise(accumulate(problem_counts, initial=0))]
        self._active_counts = np.repeat([len(request.matrix) for request in requests], problem_counts)
        self._is_running = np.ones(len(self._active_counts), bool)
        self._iteration_count = 0

        def repeat_for_problems(get_value: Callable[[Request], float | Floats]) -> Floats:
            return np.repeat([get_value(request) for request in requests], problem_counts, axis=0)

        upload = self._device.upload
        self._constants = upload(repeat_for_problems(lambda request: request.matrix.get_constants(first.dtype)))
        self._settings = state.Settings(
            epsilon=upload(repeat_for_problems(lambda request: request.epsilon), np.float64),
            tol=upload(repeat_for_problems(lambda request: request.tol), np.float64),
            max_steps=upload(np.concatenate([request.remaining_steps for request in requests]), np.float64),
            exact_steps=upload(np.maximum(self._active_counts, _MIN_EXACT_STEPS), np.float64),
            mean_diagonal=upload(repeat_for_problems(lambda request: request.matrix.scale.mean_diagonal), np.float64),
        )
        self._dual_coef = torch.cat([request.dual_coef.ravel() for request in requests])
        self._positions: Tensor | slice = slice(None)  # of the active samples in `_dual_coef`
        self._samples = state.ActiveSamples(
            offsets=upload(np.append(0, self._active_counts.cumsum()), np.int64),
            row_indices=torch.cat([request.matrix.device_indices.repeat(len(request.lower)) for request in requests]),
            gradient=torch.cat([request.gradient.ravel() for request in requests]),
            dual_coef=self._dual_coef,
            lower=torch.cat([request.lower.ravel() for request in requests]),
            upper=torch.cat([request.upper.ravel() for request in requests]),
        )
        # One table, so that a check is one copy. An even width keeps its rows aligned.
        problem_count = len(self._active_counts)
        self._status_table = self._device.allocate_zeros(len(state.Status._fields), problem_count + problem_count % 2)
        self._status = state.Status(*self._status_table)
        self._status.is_running.fill_(1)
        self._set_count = 0
        block_budget = memory_budget - _BYTES_PER_SAMPLE * len(self._dual_coef)
        affordable_count = block_budget // (problem_count * self._size**2 * np.dtype(first.dtype).itemsize)
        self._max_set_count = min(state.MAX_WORKING_SETS.value, affordable_count) if first.shrinking else 1

    def run(self) -> None:
        self._restart_selection(self._choose_set_count())
        while self._check_progress():
            has_shrunk = self._shrink_active_sets()
            set_count = self._choose_set_count()
            if has_shrunk or set_count != self._set_count:
                self._restart_selection(set_count)
            for _ in range(self._count_iterations_until_check()):
                self._run_iteration()
        self._store_dual_coef()
        results = self._dual_coef.split([request.dual_coef.numel() for request in self._requests])
        step_counts = download(self._status.step_count)
        for request, dual_coef, problems in zip(self._requests, results, self._problem_slices, strict=True):
            request.dual_coef.copy_(dual_coef.view_as(request.dual_coef))
            request.remaining_steps[:] -= step_counts[problems]

    def _get_running_counts(self) -> Array:
        return self._active_counts[self._is_running]

    def _estimate_update_flops(self) -> float:
        """Return the cost of the gradient updates for one working set of each running problem."""
        return float(self._get_running_counts().sum()) * self._size * self._entry_cost

    def _choose_set_count(self) -> int:
        """Return the working sets per problem, a power of two. More shorten the sequential steps, but not updates."""
        limit = min(
            self._max_set_count,
            self._get_running_counts().min() / (_MIN_SAMPLES_PER_SLOT * self._size),
            _MAX_CONCURRENT_UPDATE_FLOPS / self._estimate_update_flops(),
            _MAX_CONCURRENT_SETS / len(self._active_counts),
        )
        return 2 ** int(math.log2(max(limit, 1)))

    def _count_iterations_until_check(self) -> int:
        if self._get_running_counts().max() <= self._size:
            return 1
        iteration_flops = self._set_count * self._estimate_update_flops()
        return int(min(max(_MAX_CHECK_FLOPS / iteration_flops, 1), _ITERATIONS_PER_CHECK))

    def _restart_selection(self, set_count: int) -> None:
        if set_count != self._set_count:
            self._allocate_working_sets(set_count)
        self._selection.indices.fill_(state.EMPTY_SLOT.value)
        self._select_working_sets(has_solved=False)

    def _allocate_working_sets(self, set_count: int) -> None:
        if self._set_count:
            del self._working_sets  # so that the old and the new blocks never exist together
        self._set_count = set_count
        problem_count = len(self._active_counts)
        total_count = problem_count * set_count
        size = self._size
        dtype = get_torch_dtype(self._requests[0].dtype)
        allocate = self._device.allocate
        self._program_count = set_count * size // 2 // state.GROUPS_PER_PROGRAM.value
        self._slot_offsets = torch.arange(0, total_count * size, size, device=self._device.torch_device)
        self._selection = state.Selection(
            indices=allocate(total_count, size, dtype=torch.int32),
            partial_extremes=allocate(problem_count, self._shape["SIGN_GROUPS"], 2, self._program_count),
            partial_free_counts=allocate(problem_count, self._program_count, dtype=torch.int32),
            extremes=allocate(problem_count, self._shape["SIGN_GROUPS"], 2),
        )
        self._working_sets = state.WorkingSets(
            indices=allocate(total_count, size, dtype=torch.int32),
            row_indices=allocate(total_count, size, dtype=torch.int32),
            blocks=allocate(total_count, size, size, dtype=dtype),
            dual_coef=allocate(total_count, size),
            lower=allocate(total_count, size),
            upper=allocate(total_count, size),
            diagonal=allocate(total_count, size, dtype=dtype),
            changed_rows=allocate(total_count, size, dtype=torch.int32),
            changes=allocate(total_count, size, dtype=dtype),
            changed_count=allocate(total_count, dtype=torch.int32).fill_(1),  # no iteration has been idle
            step_count=allocate(total_count, dtype=torch.int32),
        )

    def _get_state(self) -> tuple[object, ...]:
        return self._samples, self._settings, self._status, self._selection, self._working_sets

    def _select_working_sets(self, *, has_solved: bool) -> None:
        problem_count = len(self._active_counts)
        selection.select_working_sets[self._program_count, problem_count](
            *self._get_state(), self._iteration_count, self._set_count, _RETENTION, **self._shape
        )
        selection.update_status[(problem_count,)](
            *self._get_state(), self._set_count, int(has_solved), num_warps=1, **self._shape
        )

    def _run_iteration(self) -> None:
        working_sets = self._working_sets
        self._iteration_count += 1
        self._launcher.write_blocks(
            working_sets.row_indices,
            working_sets.row_indices,
            self._constants,
            self._status.is_running,
            working_sets.blocks,
        )
        smo.solve_working_sets[self._set_count, len(self._active_counts)](
            *self._get_state(),
            self._set_count,
            _REDUCTION,
            _OVER_RELAXATION,
            int(_MAX_STEPS_PER_SLOT * self._size),
            num_warps=WORKING_SET_WARPS[self._size],
            **self._shape,
        )
        self._launcher.accumulate_products(
            self._samples.row_indices,
            self._samples.offsets,
            int(self._get_running_counts().max()),
            working_sets.changed_rows,
            self._slot_offsets,
            working_sets.changed_count,
            working_sets.changes,
            self._constants,
            self._samples.gradient,
        )
        self._select_working_sets(has_solved=True)

    def _check_progress(self) -> bool:
        """Let each request's monitor see its status and stop problems. Return whether any problem continues."""
        table = download(self._status_table)[:, : len(self._is_running)]
        status = state.Status._make(table)
        is_stopped = np.zeros(len(self._is_running), bool)
        for request, problems in zip(self._requests, self._problem_slices, strict=True):
            if self._is_running[problems].any():
                own_status = state.Status._make(table[:, problems])
                is_stopped[problems] = request.monitor(own_status, self._iteration_count)
        is_running = np.not_equal(status.is_running, 0)
        self._is_running = is_running & ~is_stopped
        if self._is_running.any() and (is_running & is_stopped).any():
            self._status.is_running[: len(is_running)] = self._device.upload(self._is_running, np.float64)
        # Several working sets only help while most coefficients move to a bound.
        is_mostly_free = np.greater(status.free_count, _MAX_FREE_FRACTION * self._active_counts)
        if (self._is_running & (is_mostly_free | np.greater(status.idle_count, 0))).any():
            self._max_set_count = 1
        return bool(self._is_running.any())

    def _shrink_active_sets(self) -> bool:
        """Drop the samples that are unlikely to move again and those of finished problems, if they are many."""
        max_count = int(self._get_running_counts().max())
        if not self._requests[0].shrinking or max_count <= self._size:
            return False
        samples = self._samples
        is_active = self._device.allocate_zeros(len(samples.gradient), dtype=torch.bool)
        selection.mark_active_samples[triton.cdiv(max_count, _MARKED_ROWS), len(self._active_counts)](
            samples, self._settings, self._status, self._selection, is_active, ROWS=_MARKED_ROWS, **self._shape
        )
        retained = is_active.nonzero()[:, 0]
        if len(retained) >= _SHRINK_BELOW * len(is_active):
            return False
        self._store_dual_coef()
        self._positions = retained if isinstance(self._positions, slice) else self._positions[retained]
        offsets = torch.searchsorted(retained, samples.offsets)
        self._samples = state.ActiveSamples(offsets, *(array[retained] for array in samples[1:]))
        self._active_counts = np.diff(download(offsets))
        return True

    def _store_dual_coef(self) -> None:
        if not isinstance(self._positions, slice):
            self._dual_coef[self._positions] = self._samples.dual_coef


def _generate_batches(requests: Sequence[Request], memory_budget: int) -> Iterator[list[Request]]:
    """Group the requests that can share launches, within the memory budget."""
    groups: dict[tuple[object, ...], list[Request]] = {}
    for request in requests:
        matrix = request.matrix
        size = _choose_size(len(matrix))
        key = matrix.layout, matrix.program.structure, request.dtype, request.sign_group_count, request.shrinking, size
        groups.setdefault(key, []).append(request)
    for group in groups.values():
        batch: list[Request] = []
        problem_count = byte_count = 0
        for request in group:
            request_bytes = len(request.dual_coef) * estimate_problem_bytes(len(request.matrix), request.dtype)
            problem_count += len(request.dual_coef)
            byte_count += request_bytes
            if batch and (byte_count > memory_budget or problem_count > _MAX_BATCH_PROBLEMS):
                yield batch
                batch = []
                problem_count = len(request.dual_coef)
                byte_count = request_bytes
            batch.append(request)
        yield batch


def run_requests(requests: Sequence[Request], memory_budget: int) -> None:
    """Run the decomposition method on every problem of every request."""
    for batch in _generate_batches(requests, memory_budget):
        with batch[0].matrix.layout.device.activate():
            _Batch(batch, memory_budget).run()
