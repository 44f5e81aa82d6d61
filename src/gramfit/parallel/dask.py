"""The connection to a Dask cluster, and independent tasks on its workers. Only `import_dask_module` imports Dask.

All work is submitted as tasks that the scheduler can run again, so a lost worker costs only time.
"""

from __future__ import annotations

import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distributed import Client
    from distributed.deploy import Cluster

_current_client = ContextVar[Any]("gramfit_dask_client", default=None)


def import_dask_module(name: str) -> Any:
    """Import a module of the extra `gramfit[dask]`."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"Clusters need Dask ({error}). Install it with: pip install 'gramfit[dask]'") from None


@contextmanager
def cluster(scheduler: str | Client | Cluster) -> Iterator[Client]:
    """Run independent work, such as class pairs and tuning, on the workers of a Dask cluster.

    This is a context manager, and applies to the calling thread. Workers need the same version of gramfit.

    Parameters
    ----------
    scheduler : str, distributed.Client or distributed.deploy.Cluster
        A scheduler address such as "tcp://10.0.0.5:8786", a client, or a cluster object. A client that is passed
        in stays open after the block.

    Yields
    ------
    client : distributed.Client
        The client through which tasks are submitted.

    Raises
    ------
    ImportError
        If the extra ``gramfit[dask]`` is not installed.
    ConnectionError
        If no scheduler responds at the address.

    See Also
    --------
    NystroemSVC : Fits Dask arrays and data frames without collecting their rows.
    """
    distributed = import_dask_module("distributed")
    is_client = isinstance(scheduler, distributed.Client)
    address = getattr(scheduler, "scheduler_address", scheduler)
    if not (is_client or (scheduler and isinstance(address, str))):
        raise TypeError(
            f"Expected scheduler to be an address, a distributed.Client or a cluster object. Got {scheduler!r}."
        )
    with ExitStack() as stack:
        client: Any = scheduler
        if not is_client:
            try:
                client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            except (OSError, ValueError) as error:
                raise ConnectionError(
                    f"No Dask scheduler responds at {address!r} ({error}). "
                    "Check the address, or start one with `dask scheduler`."
                ) from None
        stack.enter_context(client.as_current())
        stack.callback(_current_client.reset, _current_client.set(client))
        yield client


def is_on_cluster() -> bool:
    """Return whether this thread is inside a `cluster` block."""
    return _current_client.get() is not None


def count_worker_threads() -> int:
    """Return how many tasks the current cluster runs concurrently, or 0 outside a `cluster` block."""
    return sum(_current_client.get().nthreads().values()) if is_on_cluster() else 0


class Deadline(float):
    """A time on the monotonic clock. It is pickled as wall-clock time, which machines share."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _convert_to_monotonic_time, (time.time() + self - time.monotonic(),)


def _convert_to_monotonic_time(wall_clock_time: float) -> float:
    return time.monotonic() + wall_clock_time - time.time()


class _SerializedPayload:
    """A pickled object. Dask does not traverse it, and a worker deserializes it once for all its tasks."""

    def __init__(self, content: Any) -> None:
        self._pickled = import_dask_module("cloudpickle").dumps(content)

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled}

    def __sizeof__(self) -> int:
        return len(self._pickled)

    @cached_property
    def content(self) -> Any:
        return pickle.loads(self._pickled)


def _store_payload(payload: _SerializedPayload) -> _SerializedPayload:
    """Make the payload a task's result, which workers retain and the scheduler can recompute."""
    return payload


def _call_with_arguments(function: _SerializedPayload, *arguments: Any) -> Any:
    return function.content(*arguments)


def _call_with_payload(function: _SerializedPayload, item: _SerializedPayload) -> Any:
    return function.content(item.content)


@contextmanager
def _ignore_large_graph_warning() -> Iterator[None]:
    # Dask recommends `scatter` for large data, but cannot recover scattered data when its worker dies.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def create_delayed_calls(function: Callable[..., Any], argument_lists: Sequence[Sequence[Any]]) -> list[Any]:
    """Return a delayed `function(*arguments)` for each argument list. The function is serialized once."""
    delayed = import_dask_module("dask").delayed
    payload = delayed(_store_payload, pure=False)(_SerializedPayload(function))
    return [delayed(_call_with_arguments, pure=False)(payload, *arguments) for arguments in argument_lists]


def compute_delayed(delayed: Any) -> Any:
    """Compute a delayed value, or a list of them, on the current cluster or else on Dask's default scheduler."""
    with _ignore_large_graph_warning():
        return import_dask_module("dask").compute(delayed, scheduler=_current_client.get())[0]


class RemoteTask[Item, Result]:
    """A function on the current cluster.

    It is sent to each worker once, with everything that it references, and stays there while this object lives.
    It may run twice on an item, and should use one thread.
    """

    def __init__(self, task: Callable[[Item], Result]) -> None:
        self._client = _current_client.get()
        with _ignore_large_graph_warning():
            self._task_future = self._client.submit(_store_payload, _SerializedPayload(task), pure=False)

    def map_items(self, items: Sequence[Item], callback: Callable[[int, Result], object] | None = None) -> list[Result]:
        """Return `task(item)` for each item, in order. `callback(index, result)` is called as each result arrives."""
        client = self._client
        payloads = [_SerializedPayload(item) for item in items]
        with _ignore_large_graph_warning():
            futures = client.map(_call_with_payload, [self._task_future] * len(items), payloads, pure=False)
        index_by_key = {future.key: index for index, future in enumerate(futures)}
        results: dict[int, Result] = {}
        try:
            for future in import_dask_module("distributed").as_completed(futures, loop=client.loop):
                index = index_by_key[future.key]
                results[index] = future.result()
                if callback is not None:
                    callback(index, results[index])
        except BaseException:
            client.cancel(futures)
            raise
        return [results[index] for index in range(len(items))]
