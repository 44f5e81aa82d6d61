"""One thread pool for all host computation, with BLAS limited to one thread meanwhile.

A public call opens `use_threads`. Code below it calls `map_in_threads`, and passes no pool around.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the libraries are listed)
from threadpoolctl import ThreadpoolController

# Multiply-adds that justify waking another thread.
MIN_THREAD_FLOPS = 6e6
_MAX_WORKERS = 512  # a worker starts only when none is idle
_VALUES_PER_ROW_SLICE = 2**18


@cache
def _get_blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_blas_threads(library: Any, thread_count: int) -> None:
    """threadpoolctl obeys only the first thread that set a limit, but any thread may restore this one."""
    library.clear_controlling_thread(force=True)
    library.set_num_threads(thread_count)
    library.clear_controlling_thread(force=True)


class _ProcessState:
    """The pool and the BLAS limit. The limit is process-wide, so it is reference-counted."""

    def __init__(self) -> None:
        self._original_blas_threads: list[tuple[Any, int]] = []
        self.reset()

    def reset(self) -> None:
        """Create a new pool. A forked child needs one, as it has none of its parent's threads."""
        self.pool = ThreadPoolExecutor(_MAX_WORKERS, thread_name_prefix="gramfit")
        self._lock = threading.Lock()
        self._reference_count = 0
        self._restore_blas_threads()

    def acquire_blas_limit(self) -> None:
        with self._lock:
            self._reference_count += 1
            if self._reference_count == 1:
                for library in _get_blas_libraries():
                    self._original_blas_threads.append((library, library.get_num_threads()))
                    _set_blas_threads(library, 1)

    def release_blas_limit(self) -> None:
        with self._lock:
            self._reference_count = max(self._reference_count - 1, 0)
            if self._reference_count == 0:
                self._restore_blas_threads()

    def _restore_blas_threads(self) -> None:
        while self._original_blas_threads:
            _set_blas_threads(*self._original_blas_threads.pop())


_process_state = _ProcessState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process_state.reset)


class ThreadScope(NamedTuple):
    thread_count: int
    failures: list[BaseException]  # shared by all tasks below one `use_threads`


_scope = ContextVar[ThreadScope | None]("gramfit_thread_scope", default=None)


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Let `map_in_threads` use `thread_count` threads inside the block. Outside any such block it uses one."""
    _process_state.acquire_blas_limit()
    token = _scope.set(ThreadScope(thread_count, []))
    try:
        yield
    finally:
        _scope.reset(token)
        _process_state.release_blas_limit()


def get_thread_scope() -> ThreadScope:
    """Return the calling code's scope, for a scheduler that starts threads of its own."""
    return _scope.get() or ThreadScope(1, [])


def set_thread_scope(scope: ThreadScope) -> None:
    """Give a scope to a new thread, for the rest of its life."""
    _scope.set(scope)


def raise_if_cancelled() -> None:
    """Raise CancelledError if another task of the calling code's scope has failed."""
    if get_thread_scope().failures:
        raise CancelledError


def get_thread_count() -> int:
    """Return the number of threads available to the calling code."""
    scope = _scope.get()
    return 1 if scope is None else scope.thread_count


def map_in_threads[Item, Result](
    task: Callable[[Item], Result], items: Sequence[Item], max_threads: int | None = None
) -> list[Result]:
    """Return `task(item)` for each item, in order, computed on at most `max_threads` threads.

    The available threads are divided among the concurrent tasks, so calls may be nested. After a task raises,
    every call in the same `use_threads` block stops before its next task. That is how Ctrl-C reaches the workers.
    """
    scope = _scope.get()
    if scope is None or (len(items) <= 1 and not scope.failures):
        return [task(item) for item in items]
    failures = scope.failures
    worker_count = max(min(max_threads or scope.thread_count, scope.thread_count, len(items)), 1)
    task_scope = ThreadScope(scope.thread_count // worker_count, failures)
    results: list[Any] = [None] * len(items)
    queue = iter(range(len(items)))

    def run_worker() -> None:
        token = _scope.set(task_scope)
        try:
            for index in queue:
                if failures:
                    raise CancelledError
                results[index] = task(items[index])
        except BaseException as failure:
            failures.append(failure)
            raise
        finally:
            _scope.reset(token)

    try:
        futures = [_process_state.pool.submit(run_worker) for _ in range(worker_count - 1)]
        run_worker()
        for future in futures:
            if not future.cancel():
                future.result()
    except CancelledError:
        raise failures[0] from None
    except BaseException as failure:
        failures.append(failure)
        raise
    return results


def count_useful_threads(flop_count: float) -> int:
    """Return the `max_threads` for a job of `flop_count` multiply-adds."""
    return 1 + int(flop_count / MIN_THREAD_FLOPS)


def generate_slices(count: int, size: int) -> list[slice]:
    """Split `range(count)` into slices of at most `size`."""
    if 0 < count <= size:
        return [slice(0, count)]
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def generate_row_slices(row_count: int, values_per_row: int) -> list[slice]:
    """Split rows into slices that justify a task and fit in the CPU cache."""
    return generate_slices(row_count, max(_VALUES_PER_ROW_SLICE // max(values_per_row, 1), 1))
