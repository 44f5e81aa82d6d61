"""Passes and predictions over the partitions of Dask arrays and data frames."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any, NamedTuple, cast

import numpy as np

from gramfit.parallel.chunks import Chunk, ChunkTask, LocalSource, add_results
from gramfit.parallel.dask import compute_delayed, create_delayed_calls, import_dask_module
from gramfit.utils.threads import generate_slices, use_threads

_MERGE_FAN_IN = 8  # results merged in one task


def is_dask_collection(X: object) -> bool:
    """Return whether X is a Dask array, data frame or series."""
    return hasattr(type(X), "__dask_graph__")


def _is_dask_array(collection: Any) -> bool:
    return hasattr(type(collection), "chunks")


def _get_partition_lengths(collection: Any) -> list[int] | None:
    """Return the row count of each partition, if Dask knows them without computing."""
    if _is_dask_array(collection) and not math.isnan(collection.shape[0]):
        return list(collection.chunks[0])
    return None


def _get_partitions(collection: Any) -> list[Any]:
    """Return delayed partitions of complete rows.

    The graph is not optimized, so that X and y share the tasks that read them, and keep their partition boundaries.
    """
    if _is_dask_array(collection) and math.prod(collection.numblocks[1:]) > 1:
        collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    partitions = collection.to_delayed(optimize_graph=False)
    return list(np.ravel(partitions) if isinstance(partitions, np.ndarray) else partitions)


def _count_rows(partition: Any) -> int:
    return int(partition.shape[0])


def _slice_first_row(*partitions: Any) -> list[Any]:
    return [getattr(partition, "iloc", partition)[:1] for partition in partitions]


def _fetch_first_row(inputs: Sequence[Sequence[Any]]) -> list[Any]:
    """Return the first row of each input, given the partitions of each."""
    for partitions in zip(*inputs, strict=True):
        first_row: list[Any] = compute_delayed(create_delayed_calls(_slice_first_row, [partitions])[0])
        if _count_rows(first_row[0]):
            return first_row
    raise ValueError("X has no rows. Pass at least one.")


def _align_partitions(X: Any, values: Any, name: str) -> list[Any]:
    """Return the targets or weights `values`, partitioned like X."""
    feature_partitions = _get_partitions(X)
    if not is_dask_collection(values) or _get_partition_lengths(values) is not None:
        lengths = _get_partition_lengths(X) or compute_delayed(
            create_delayed_calls(_count_rows, [[partition] for partition in feature_partitions])
        )
        if not is_dask_collection(values):
            values = np.asarray(values)
        if values.shape[:1] != (sum(lengths),):
            raise ValueError(
                f"X has {sum(lengths)} rows, but {name} has shape {values.shape}. Pass one value for each row."
            )
        if not is_dask_collection(values):
            delayed = import_dask_module("dask").delayed
            return [delayed(partition, traverse=False) for partition in np.split(values, np.cumsum(lengths)[:-1])]
        values = values.rechunk({0: tuple(lengths)})
    partitions = _get_partitions(values)
    if len(partitions) != len(feature_partitions):
        raise ValueError(
            f"X has {len(feature_partitions)} partitions, but {name} has {len(partitions)}. "
            "Select both from one data frame, or partition them identically."
        )
    return partitions


class _PartialResult(NamedTuple):
    """The result of a pass over consecutive partitions."""

    partition_lengths: list[int]
    total: Any


def _run_on_partition(
    validate: Callable[..., Chunk], task: ChunkTask[Any], partition_index: int, row_offset: int, *inputs: Any
) -> _PartialResult:
    if not any(map(_count_rows, inputs)):
        return _PartialResult([0], None)
    try:
        chunk = validate(*inputs)
    except ValueError as error:
        raise ValueError(f"In the partition at index {partition_index}: {error}") from None
    with use_threads(1):  # Dask runs one task per core
        return _PartialResult([len(chunk.y)], LocalSource.from_chunk(chunk, row_offset).map_reduce(task))


def _merge_results(*results: _PartialResult) -> _PartialResult:
    lengths = [length for result in results for length in result.partition_lengths]
    with use_threads(1):
        return _PartialResult(lengths, reduce(add_results, (result.total for result in results)))


class DaskSource:
    """A `ChunkSource` whose rows stay in Dask. In the first pass, every partition has a row offset of 0.

    `validate(X, y, sample_weight=None, *, reset)` returns a `Chunk`. The constructor calls it on the first row with
    `reset=True`, and workers call it on each partition with `reset=False`.
    """

    def __init__(self, validate: Callable[..., Chunk], X: Any, y: Any, sample_weight: Any) -> None:
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        self._inputs = [_get_partitions(X), _align_partitions(X, y, "y")]
        validate(*_fetch_first_row(self._inputs), reset=True)
        self._validate = partial(validate, reset=False)
        if np.isscalar(sample_weight):
            self._validate = partial(self._validate, sample_weight=sample_weight)
        elif sample_weight is not None:
            self._inputs.append(_align_partitions(X, sample_weight, "sample_weight"))
        self._row_offsets = [0] * len(self._inputs[0])

    def map_reduce[Result](self, task: ChunkTask[Result]) -> Result | None:
        argument_lists = list(zip(range(len(self._row_offsets)), self._row_offsets, *self._inputs, strict=True))
        results = create_delayed_calls(partial(_run_on_partition, self._validate, task), argument_lists)
        merge_results = import_dask_module("dask").delayed(_merge_results)
        while len(results) > 1:
            results = [merge_results(*results[group]) for group in generate_slices(len(results), _MERGE_FAN_IN)]
        result: _PartialResult = compute_delayed(results[0])
        self._row_offsets = np.cumsum([0, *result.partition_lengths[:-1]]).tolist()
        return cast("Result | None", result.total)


def _predict_partition(predict: Callable[[Any], Any], empty_result: Any, partition: Any) -> Any:
    return np.asarray(predict(partition)) if _count_rows(partition) else empty_result


def _map_partitions(predict: Callable[[Any], Any], X: Any) -> Any:
    """Return a lazy Dask array of `predict(partition)`.

    One row is predicted immediately, to determine the dtype and shape, and to report invalid input early.
    """
    dask_array = import_dask_module("dask.array")
    partitions = _get_partitions(X)
    empty_result = np.asarray(predict(*_fetch_first_row([partitions])))[:0]
    predictions = create_delayed_calls(
        partial(_predict_partition, predict, empty_result), [[partition] for partition in partitions]
    )
    lengths: Sequence[float] = _get_partition_lengths(X) or [np.nan] * len(partitions)
    blocks = [
        dask_array.from_delayed(prediction, (length, *empty_result.shape[1:]), empty_result.dtype)
        for prediction, length in zip(predictions, lengths, strict=True)
    ]
    return dask_array.concatenate(blocks)


def support_dask_input[Method: Callable[..., Any]](method: Method) -> Method:
    """Let a method `(self, X, ...)` with one result per row accept a Dask array or data frame as X."""

    @wraps(method)
    def dispatch_method(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dask_collection(X):
            return method(self, X, *args, **kwargs)
        return _map_partitions(lambda partition: getattr(self, method.__name__)(partition, *args, **kwargs), X)

    return cast(Method, dispatch_method)
