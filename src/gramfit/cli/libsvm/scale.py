"""The command svm-scale."""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import sparse

from gramfit.cli.libsvm.arguments import ScaleOptions
from gramfit.cli.libsvm.data import check_output_path, read_data_file
from gramfit.serialization.libsvm.lines import format_sparse_rows
from gramfit.serialization.libsvm.range_file import Limits, RangeFile, TargetRange, read_range_file, write_range_file
from gramfit.tables.table import IndexedTable, pad_csr_columns
from gramfit.utils.formatting import format_list
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Floats

_MAX_CHUNK_VALUES = 2**20


def run_command(options: ScaleOptions, data_path: Path) -> None:
    limits = Limits(options.lower, options.upper)
    target_limits = None if options.target_limits is None else Limits(*options.target_limits)
    if limits.lower >= limits.upper or (target_limits is not None and target_limits.lower >= target_limits.upper):
        raise ValueError("inconsistent lower/upper specification. Pass a lower limit below the upper one.")
    if options.save_path and options.restore_path:
        raise ValueError("cannot use -r and -s simultaneously. Use -s for the training file, and -r for the others.")
    if options.save_path:
        check_output_path(options.save_path, data_path)
    table, y = read_data_file(data_path)
    if options.restore_path:
        ranges = _restore_ranges(options.restore_path, table, requires_target=target_limits is not None)
    else:
        ranges = _compute_ranges(table.matrix, y, limits, target_limits)
    if ranges.target is not None:
        y = _scale_values(y, ranges.target.minimum, ranges.target.maximum, ranges.target.limits)

    nonzero_count = 0
    for row_slice, X_scaled in _generate_scaled_chunks(table.matrix, ranges):
        sys.stdout.write(format_sparse_rows(y[row_slice, None], X_scaled))
        nonzero_count += X_scaled.nnz
    if options.save_path:
        write_range_file(ranges, options.save_path)
    if nonzero_count > table.matrix.nnz:
        print(
            f"WARNING: original #nonzeros {table.matrix.nnz}\n       > new      #nonzeros {nonzero_count}\n"
            "If feature values are non-negative and sparse, use -l 0 rather than the default -l -1",
            file=sys.stderr,
        )


def _compute_ranges(X: sparse.csr_array, y: Floats, limits: Limits, target_limits: Limits | None) -> RangeFile:
    minima = X.min(axis=0).toarray().ravel()
    maxima = X.max(axis=0).toarray().ravel()
    feature_indices = np.flatnonzero(minima < maxima)
    target = None if target_limits is None else TargetRange(target_limits, float(y.min()), float(y.max()))
    return RangeFile(limits, feature_indices, minima[feature_indices], maxima[feature_indices], target)


def _restore_ranges(path: Path, table: IndexedTable, *, requires_target: bool) -> RangeFile:
    ranges = read_range_file(path)
    if requires_target and ranges.target is None:
        raise ValueError(
            f"{path} has no range for y, and the range in {table.source} would differ from the training file's. "
            "Omit -y, or save the range file with -y too."
        )
    unseen_indices = np.setdiff1d(table.matrix.indices[table.matrix.data != 0], ranges.feature_indices)
    if len(unseen_indices):
        warnings.warn(
            f"feature index {format_list(map(str, unseen_indices))} appeared in file {table.source} was not seen in "
            f"the scaling factor file {path}. The feature is scaled to 0.",
            stacklevel=1,
        )
    return ranges


def _scale_values(values: Floats, minima: Floats | float, maxima: Floats | float, limits: Limits) -> Floats:
    """Return lower + (upper − lower)·(x − minimum) / (maximum − minimum), exactly at both ends of the range."""
    lower, upper = limits
    with np.errstate(all="ignore"):
        interpolated = lower + (upper - lower) * (values - minima) / (maxima - minima)
        scaled = np.where(values == minima, lower, np.where(values == maxima, upper, interpolated))
        if not (np.isfinite(scaled).all() and np.isfinite(maxima - minima).all()):
            raise ValueError(
                "A scaled value is not finite: a range is empty, or its numbers are too large. "
                "Check the data, the limits and the range file."
            )
    return scaled


def _generate_scaled_chunks(X: sparse.csr_array, ranges: RangeFile) -> Iterator[tuple[slice, sparse.csr_array]]:
    """Yield the scaled rows in chunks, because a feature whose zero maps to another value becomes dense."""
    X = pad_csr_columns(X, int(ranges.feature_indices.max(initial=0)) + 1)
    row_count, output_column_count = X.shape
    X = X[:, ranges.feature_indices]
    is_dense = _scale_values(np.zeros(X.shape[1]), ranges.minima, ranges.maxima, ranges.limits) != 0
    dense_columns = np.flatnonzero(is_dense)
    # An overflow must raise before anything is written.
    _scale_values(X.data, ranges.minima[X.indices], ranges.maxima[X.indices], ranges.limits)

    values_per_row = len(dense_columns) + X.nnz // row_count + 1
    for row_slice in generate_slices(row_count, max(_MAX_CHUNK_VALUES // values_per_row, 1)):
        chunk = X[row_slice]
        chunk_size = chunk.shape[0]
        entries = chunk.tocoo()
        is_sparse_entry = ~is_dense[entries.col]
        rows = np.append(entries.row[is_sparse_entry], np.arange(chunk_size).repeat(len(dense_columns)))
        columns = np.append(entries.col[is_sparse_entry], np.tile(dense_columns, chunk_size))
        values = np.append(entries.data[is_sparse_entry], chunk[:, dense_columns].toarray())
        values = _scale_values(values, ranges.minima[columns], ranges.maxima[columns], ranges.limits)
        X_scaled = sparse.csr_array(
            (values, (rows, ranges.feature_indices[columns])), shape=(chunk_size, output_column_count)
        )
        X_scaled.eliminate_zeros()
        yield row_slice, X_scaled
