"""Tables from data frames, from arrays of mixed cells, and from the concatenation of other tables."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from gramfit.tables.table import Column, ColumnFormat, NamedTable, RowLocator, check_column_count, locate_row_index

_FRAME_SOURCE = "The data frame"


def _convert_to_strings(values: Sequence[Any]) -> pl.Series:
    def convert_value(value: Any) -> str | None:
        is_missing = value is None or (isinstance(value, float) and math.isnan(value))
        return None if is_missing else str(value)

    return pl.Series([convert_value(value) for value in values], dtype=pl.String)


def convert_series(name: str, cells: pl.Series, get_location: RowLocator = locate_row_index) -> Column:
    """Convert a Polars series. A categorical one stays categorical, even if its categories are numbers."""
    if isinstance(cells.dtype, pl.Categorical | pl.Enum):
        return Column(name, cells.cast(pl.String), get_location, ColumnFormat("text"))
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary):
        cells = _convert_to_strings(cells.to_list())
    elif cells.dtype == pl.Null:
        cells = cells.cast(pl.String)
    return Column(name, cells, get_location)


def _convert_frame_column(series: "nw.Series[Any]") -> Column:
    name = str(series.name)
    dtype = series.dtype
    if isinstance(native_series := series.to_native(), pl.Series):
        return convert_series(name, native_series)
    if dtype.is_numeric():
        return Column(name, pl.Series(series.cast(nw.Float64).to_numpy()))
    if isinstance(dtype, nw.Datetime | nw.Duration):
        if isinstance(dtype, nw.Datetime) and dtype.time_zone:
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        values = series.to_numpy()
        return Column(name, pl.Series(values.astype(f"{values.dtype.kind}8[us]")))
    cells = _convert_to_strings(series.to_list()).scatter(np.flatnonzero(series.is_null().to_numpy()), None)
    return Column(name, cells, format=ColumnFormat("text" if isinstance(dtype, nw.Categorical | nw.Enum) else ""))


def convert_frame(frame: Any) -> NamedTable:
    """Convert a pandas, Polars or Arrow table."""
    frame = nw.from_native(frame)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    check_column_count(len(frame.columns), _FRAME_SOURCE)
    if 0 in frame.shape:
        raise ValueError(f"{_FRAME_SOURCE} has shape {frame.shape}. Expected at least one row and one column.")
    return NamedTable(_FRAME_SOURCE, [_convert_frame_column(series) for series in frame.iter_columns()])


def convert_array(X: Any, names: Sequence[str] | None = None) -> NamedTable:
    """Convert rows of numbers or text. The columns are called `names`, or x0, x1 and so on."""
    values = np.asarray(X.toarray() if hasattr(X, "toarray") else X)
    if values.ndim != 2 or 0 in values.shape or (names is not None and values.shape[1] != len(names)):
        expected = "rows of features" if names is None else f"rows of {len(names)} features"
        raise ValueError(f"X has shape {values.shape}, but the model expects {expected}. Reshape your data.")
    names = names or [f"x{index}" for index in range(values.shape[1])]
    is_numeric = values.dtype.kind in "biuf"
    columns = [
        Column(name, pl.Series(cells.astype(float)) if is_numeric else _convert_to_strings(cells.tolist()))
        for name, cells in zip(names, values.T, strict=True)
    ]
    return NamedTable("X", columns)


def _concatenate_cells(chunks: Sequence[pl.Series]) -> pl.Series:
    """Chunks of different types become float64 if all of them are numeric, and else text."""
    dtypes = {chunk.dtype for chunk in chunks if chunk.count()} or {chunks[0].dtype}
    common_dtype: pl.DataType
    if len(dtypes) == 1:
        [common_dtype] = dtypes
    else:
        common_dtype = pl.Float64() if all(dtype.is_numeric() for dtype in dtypes) else pl.String()

    def cast_chunk(chunk: pl.Series) -> pl.Series:
        if common_dtype == pl.String and chunk.dtype.is_float():
            return chunk.cast(pl.String).str.strip_suffix(".0")
        return chunk.cast(common_dtype)

    return pl.concat([cast_chunk(chunk).alias("") for chunk in chunks], rechunk=True)


def concatenate_tables(tables: Sequence[NamedTable], get_location: RowLocator = locate_row_index) -> NamedTable:
    """Concatenate the rows of unparsed tables with the same columns. The other fields are the first table's."""
    columns = [
        replace(chunks[0], cells=_concatenate_cells([chunk.cells for chunk in chunks]), get_location=get_location)
        for chunks in zip(*(table.columns for table in tables), strict=True)
    ]
    return replace(tables[0], columns=columns)
