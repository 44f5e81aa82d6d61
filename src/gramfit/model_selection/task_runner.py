"""Runs the tasks of a search: from a checkpoint, on the local back end or on a Dask cluster, until a deadline."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Protocol

import joblib
import numpy as np
from safetensors import numpy as safetensors

from gramfit.backends.base import Backend
from gramfit.kernels import Custom, Kernel
from gramfit.parallel.dask import Deadline, RemoteTask, is_on_cluster
from gramfit.qp.options import SolverOptions
from gramfit.utils.files import write_atomically
from gramfit.utils.resources import get_memory_budget
from gramfit.utils.threads import use_threads
from gramfit.utils.typing import Floats

_CHECKSUM_BYTES = 32

type TaskResult = list[Floats] | None  # None if the deadline came first


def _is_identified_by_repr(kernel: object) -> bool:
    """Return whether `repr(kernel)` differs from that of every other kernel, which a user's function cannot ensure."""
    if not callable(kernel):
        return True
    is_built_in = type(kernel).__module__.startswith("gramfit.") and not isinstance(kernel, Custom)
    return is_built_in and all(
        _is_identified_by_repr(operand) for operand in vars(kernel).values() if isinstance(operand, Kernel)
    )


@cache
def get_code_version() -> str:
    """Return gramfit's version or, in a source tree that is not installed, a hash of its source files."""
    try:
        return metadata.version("gramfit")
    except metadata.PackageNotFoundError:
        digest = hashlib.sha256()
        for path in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(path.read_bytes())
        return digest.hexdigest()


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


class Checkpoint:
    """`kernels` are all those that the search may try."""

    def __init__(self, directory: str | os.PathLike[str], kernels: Iterable[object] = ()) -> None:
        if not all(map(_is_identified_by_repr, kernels)):
            raise ValueError(
                "A checkpoint cannot detect whether a kernel function has changed. "
                "Use one of gramfit.kernels, or set checkpoint=None."
            )
        self._directory = Path(directory)
        self._has_warned = False
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._directory).close()
        except OSError as error:
            raise OSError(
                f"Cannot store a checkpoint in {directory}: {error.strerror}. Pass a writable directory."
            ) from None

    def compute_digest(self, content: object) -> str:
        """Return a hash of `content` and of the code version."""
        return str(joblib.hash((get_code_version(), content), "sha1"))

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{key}.task"

    def load_result(self, key: str) -> list[Floats] | None:
        """Return None if the entry is missing or corrupt."""
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        payload = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _compute_checksum(key, payload):
            return None
        arrays = safetensors.load(payload)
        return [arrays[str(index)] for index in range(len(arrays))]

    def store_result(self, key: str, arrays: Sequence[Floats]) -> None:
        """A failed write only warns. There is no fsync, as the checksum detects corruption by a power loss."""
        payload = safetensors.save({str(index): np.ascontiguousarray(array) for index, array in enumerate(arrays)})
        try:
            write_atomically(self._get_path(key), _compute_checksum(key, payload) + payload, sync=False)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                cause = error.__cause__.strerror if isinstance(error.__cause__, OSError) else str(error).rstrip(".")
                warnings.warn(
                    f"Cannot add to the checkpoint in {self._directory}: {cause}. The search continues, but an "
                    "interruption would lose its newer results. Free disk space, or choose another directory.",
                    stacklevel=1,
                )


class TaskEvaluator[Task](Protocol):
    """The data that the tasks share, with the function that they apply to it. Each Dask worker gets one copy."""

    def evaluate_task(self, task: Task, options: SolverOptions) -> TaskResult: ...

    def get_data_key(self) -> object:
        """Return all shared data that results depend on, for the checkpoint to hash."""

    def get_task_key(self, task: Task) -> object:
        """Return everything else that the result of `task` depends on."""


def _evaluate_on_worker[Task](evaluator: TaskEvaluator[Task], options: SolverOptions, task: Task) -> TaskResult:
    memory_budget = min(options.memory_budget, get_memory_budget(None))
    with use_threads(1):  # Dask runs a task on each core
        return evaluator.evaluate_task(task, replace(options, memory_budget=memory_budget))


class TaskRunner[Task]:
    """Local tasks go to `backend` as one batch. With None they run in sequence, and each has all the threads."""

    def __init__(
        self,
        evaluator: TaskEvaluator[Task],
        options: SolverOptions,
        checkpoint: Checkpoint | None,
        backend: Backend | None,
    ) -> None:
        self._evaluator = evaluator
        self._options = options
        self._checkpoint = checkpoint
        self._backend = backend
        self._data_digest = checkpoint.compute_digest(evaluator.get_data_key()) if checkpoint else ""

    @cached_property
    def _remote_task(self) -> RemoteTask[Task, TaskResult]:
        options = replace(self._options, deadline=Deadline(self._options.deadline))
        return RemoteTask(partial(_evaluate_on_worker, self._evaluator, options))

    def run_tasks(
        self, tasks: Sequence[Task], on_finished: Callable[[], object] | None = None, *, require_result: bool = False
    ) -> list[TaskResult]:
        """Return each task's result, and call `on_finished` as each one arrives, possibly from another thread.

        No task starts after the deadline, except the first if `require_result` is set and no result is stored.
        """
        checkpoint = self._checkpoint
        results: list[TaskResult] = [None] * len(tasks)
        keys = []
        if checkpoint:
            keys = [
                checkpoint.compute_digest((self._data_digest, self._evaluator.get_task_key(task))) for task in tasks
            ]
            results = [checkpoint.load_result(key) for key in keys]
        pending_indices = [index for index, result in enumerate(results) if result is None]
        required_index = 0 if require_result and len(pending_indices) == len(tasks) else None
        if on_finished:
            for _ in range(len(tasks) - len(pending_indices)):
                on_finished()

        def record_result(index: int, result: TaskResult) -> None:
            results[index] = result
            # A result that arrives after the deadline may come from a fit that was stopped early.
            if checkpoint and result is not None and not self._options.is_past_deadline():
                checkpoint.store_result(keys[index], result)
            if on_finished:
                on_finished()

        def run_local_task(index: int, memory_budget: int) -> None:
            if index == required_index or not self._options.is_past_deadline():
                options = replace(self._options, memory_budget=memory_budget)
                record_result(index, self._evaluator.evaluate_task(tasks[index], options))

        if not pending_indices or (required_index is None and self._options.is_past_deadline()):
            return results
        if is_on_cluster():
            self._remote_task.map_items(
                [tasks[index] for index in pending_indices],
                lambda position, result: record_result(pending_indices[position], result),
            )
        elif self._backend:
            self._backend.map_problems(run_local_task, pending_indices, self._options.memory_budget)
        else:
            for index in pending_indices:
                run_local_task(index, self._options.memory_budget)
        return results
