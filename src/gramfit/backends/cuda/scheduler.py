"""Runs independent solves so that their decompositions reach the device as one batch.

Each solve is ordinary sequential code, in a thread of its own. A request for a decomposition blocks its thread, and
once every thread is blocked, the calling thread runs all requests together. So timing does not affect the batches.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gramfit.backends.cuda.decomposition import Request, run_requests
from gramfit.utils.threads import ThreadScope, generate_slices, get_thread_scope, set_thread_scope

_MAX_CONCURRENT_SOLVES = 256
# Solves that run host code at the same time. More would only contend for the GIL.
_MAX_HOST_SLOTS = 2


class _Solve(NamedTuple):
    scheduler: _Scheduler
    position: tuple[int, ...]  # the problem's index at each level of nesting
    quota: int  # how many threads its nested solves may take


class _PendingRequest(NamedTuple):
    position: tuple[int, ...]
    request: Request
    is_done: threading.Event


@dataclass
class _Group:
    """Solves that were started together."""

    remaining_count: int
    is_done: threading.Event = field(default_factory=threading.Event)


_current_solve = ContextVar[_Solve | None]("gramfit_cuda_solve", default=None)


class _Scheduler:
    def __init__(self, memory_budget: int) -> None:
        scope = get_thread_scope()
        self._memory_budget = memory_budget
        self.slot_count = min(scope.thread_count, _MAX_HOST_SLOTS)
        self._scope = ThreadScope(scope.thread_count // self.slot_count, scope.failures)
        self._slots = threading.Semaphore(self.slot_count)
        self._condition = threading.Condition()
        self._runnable_count = 1  # the caller
        self._pending: list[_PendingRequest] = []

    def submit(self, position: tuple[int, ...], request: Request) -> None:
        """Block until the request has run."""
        pending = _PendingRequest(position, request, threading.Event())
        with self._condition:
            self._raise_if_cancelled()
            self._pending.append(pending)
            self._change_runnable_count(-1)
        self._wait_without_slot(pending.is_done)

    def run_group(self, solves: Sequence[_Solve], run_solve: Callable[[int], None], *, is_nested: bool) -> None:
        """Call `run_solve` with each solve's index, in threads, and wait for them all."""
        group = _Group(len(solves))
        threads = []
        try:
            with self._condition:
                self._change_runnable_count(len(solves) - 1)  # the last solve to end returns the caller's count
            for solve in solves:
                thread = threading.Thread(target=self._run_thread, args=(solve, run_solve, group), daemon=True)
                thread.start()
                threads.append(thread)
            if is_nested:
                self._wait_without_slot(group.is_done)
            else:
                self._run_batches(group)
        except BaseException as failure:
            self._cancel(failure)
            if not is_nested:  # a thread that is inside a CUDA call at exit would abort the process
                for thread in threads:
                    thread.join()
            raise self._scope.failures[0] from self._scope.failures[0].__cause__

    def _run_thread(self, solve: _Solve, run_solve: Callable[[int], None], group: _Group) -> None:
        _current_solve.set(solve)
        set_thread_scope(self._scope)
        try:
            with self._slots:
                self._raise_if_cancelled()
                run_solve(solve.position[-1])
        except BaseException as failure:
            self._cancel(failure)
        with self._condition:
            group.remaining_count -= 1
            if group.remaining_count:
                self._change_runnable_count(-1)
            else:
                group.is_done.set()
                self._condition.notify()

    def _run_batches(self, group: _Group) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: group.is_done.is_set() or not self._runnable_count or bool(self._scope.failures)
                )
                self._raise_if_cancelled()
                if group.is_done.is_set():
                    return
                batch = sorted(self._pending, key=lambda pending: pending.position)
            run_requests([pending.request for pending in batch], self._memory_budget)
            with self._condition:
                self._change_runnable_count(len(batch))
                self._release_pending()

    def _wait_without_slot(self, event: threading.Event) -> None:
        self._slots.release()
        event.wait()
        self._slots.acquire()
        self._raise_if_cancelled()

    def _change_runnable_count(self, change: int) -> None:
        self._runnable_count += change
        if not self._runnable_count:
            self._condition.notify()

    def _release_pending(self) -> None:
        while self._pending:
            self._pending.pop().is_done.set()

    def _cancel(self, failure: BaseException) -> None:
        with self._condition:
            self._scope.failures.append(failure)
            self._release_pending()
            self._condition.notify()

    def _raise_if_cancelled(self) -> None:
        if self._scope.failures:
            raise CancelledError


def submit_request(request: Request, memory_budget: int) -> None:
    """Run a request, together with those of the other solves in the enclosing `map_solves`, if there is one."""
    solve = _current_solve.get()
    if solve is None:
        run_requests([request], memory_budget)
    else:
        solve.scheduler.submit(solve.position, request)


def map_solves[Problem, Result](
    solve_problem: Callable[[Problem, int], Result], problems: Sequence[Problem], memory_budget: int, max_count: int
) -> list[Result]:
    """Return `solve_problem(problem, host_memory_budget)` for each problem, at most `max_count` at a time."""
    if len(problems) <= 1:
        return [solve_problem(problem, memory_budget) for problem in problems]
    parent = _current_solve.get()
    is_nested = parent is not None
    if parent is None:
        parent = _Solve(_Scheduler(memory_budget), (), _MAX_CONCURRENT_SOLVES)
        memory_budget //= parent.scheduler.slot_count
    results: list[Any] = [None] * len(problems)

    def run_solve(index: int) -> None:
        results[index] = solve_problem(problems[index], memory_budget)

    for group_slice in generate_slices(len(problems), max(min(parent.quota, max_count), 1)):
        indices = range(len(problems))[group_slice]
        solves = [
            _Solve(parent.scheduler, (*parent.position, index), parent.quota // len(indices)) for index in indices
        ]
        parent.scheduler.run_group(solves, run_solve, is_nested=is_nested)
    return results
