"""Polars' and Arrow's columns as NumPy arrays. NumPy's own conversion would turn a null into a NaN, in silence."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from gpukit.table.arrow import WIDE


def check_dtype(dtype: pl.DataType, name: str) -> None:
    if not (dtype.is_numeric() or dtype == pl.Boolean) or isinstance(dtype, WIDE):
        raise TypeError(f"{name} is {dtype}; cast it to Boolean, or to numbers of 8 to 64 bits")


def null_error(name: str) -> ValueError:
    return ValueError(f"{name} has nulls, and an array cannot; use fill_null or drop_nulls")


def dense(data: Any, name: str) -> np.ndarray[Any, Any]:
    """Anything else goes to NumPy as it is."""
    if isinstance(data, pa.Array | pa.ChunkedArray):
        data = pl.Series(data)
    elif isinstance(data, pa.Table | pa.RecordBatch):
        data = pl.DataFrame(data)
    if isinstance(data, pl.Series):
        _check(data, name)
    elif isinstance(data, pl.DataFrame):
        for series in data.iter_columns():
            _check(series, f"column {series.name!r} of {name}")
    array: np.ndarray[Any, Any] = np.asanyarray(data)
    return array


def _check(series: pl.Series, name: str) -> None:
    if series.has_nulls():
        raise null_error(name)
    if isinstance(series.dtype, pl.Array):
        _check(series.alias("values").arr.explode(), name)
    else:
        check_dtype(series.dtype, name)
