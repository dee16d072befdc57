"""Moves between Polars series and NumPy arrays through Arrow's buffers, without copying them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

type Bitmap = NDArray[np.uint8]

# How values are held in arithmetic. 128-bit types reach the device only if their values fit 64.
PHYSICAL: dict[type[pl.DataType], np.dtype[Any]] = {
    pl.Boolean: np.dtype("?"),
    pl.Int8: np.dtype("i1"),
    pl.Int16: np.dtype("i2"),
    pl.UInt8: np.dtype("u1"),
    pl.UInt16: np.dtype("u2"),
    pl.UInt32: np.dtype("u4"),
    pl.UInt64: np.dtype("u8"),
    pl.Float32: np.dtype("f4"),
    pl.Float64: np.dtype("f8"),
    **dict.fromkeys((pl.Int32, pl.Date), np.dtype("i4")),
    **dict.fromkeys((pl.Int64, pl.Datetime, pl.Duration, pl.Time, pl.Decimal, pl.Int128, pl.UInt128), np.dtype("i8")),
}
TEXT = (pl.String, pl.Categorical, pl.Enum)
WIDE = (pl.Decimal, pl.Int128, pl.UInt128)


class Blocks:
    """A series' physical values, to be read a block at a time on any thread."""

    def __init__(self, series: pl.Series) -> None:
        self._physical = series.to_physical()
        self._chunks = None if isinstance(series.dtype, WIDE) else pa.chunked_array(self._physical)

    def _arrow(self, start: int, rows: int) -> Any:
        if self._chunks is None:
            block = pa.chunked_array(self._physical.slice(start, rows).cast(pl.Int64))
        else:
            block = self._chunks.slice(start, rows)
        return block.chunk(0) if block.num_chunks == 1 else block.combine_chunks()

    def present(self, start: int, rows: int) -> NDArray[Any]:
        """The values that are not null."""
        block = self._arrow(start, rows)
        values: NDArray[Any] = (block.drop_null() if block.null_count else block).to_numpy(zero_copy_only=False)
        return values

    def filled(self, start: int, rows: int, fill: float) -> NDArray[Any]:
        """The values, with `fill` in place of whatever lies under the nulls."""
        block = self._arrow(start, rows)
        values: NDArray[Any] = (block.fill_null(fill) if block.null_count else block).to_numpy(zero_copy_only=False)
        return values

    def validity(self, start: int, rows: int) -> Bitmap:
        return bitmap(self._arrow(start, rows).is_valid().to_numpy(zero_copy_only=False))


def bitmap(flags: NDArray[Any]) -> Bitmap:
    return np.packbits(flags, bitorder="little")


def to_series(dtype: pl.DataType, values: NDArray[Any], validity: Bitmap | None = None) -> pl.Series:
    """A series over physical values. Those of a 128-bit type may be Python integers."""
    if isinstance(dtype, pl.Boolean):
        return booleans(bitmap(values), len(values), validity)
    if isinstance(dtype, WIDE):
        low = (values & 2**64 - 1 if values.dtype == object else values).astype(np.uint64)
        pairs = np.stack([low, (values >> 63 >> 1).astype(np.int64).view(np.uint64)], axis=1)
        digits = (dtype.precision, dtype.scale) if isinstance(dtype, pl.Decimal) else (38, 0)
        series = _from_buffers(pa.decimal128(*digits), len(values), pairs, validity)
    else:
        values = np.ascontiguousarray(values, PHYSICAL[type(dtype)])
        if validity is None:
            series = pl.Series(values)
        else:
            series = _from_buffers(pa.from_numpy_dtype(values.dtype), len(values), values, validity)
    return series.cast(dtype) if dtype.is_temporal() or isinstance(dtype, WIDE) else series


def to_frame(columns: Mapping[str, pl.Series], height: int) -> pl.DataFrame:
    """From a list of series, Polars would rename a column whose name is empty."""
    return pl.DataFrame(columns) if columns else pl.DataFrame(height=height)


def booleans(bits: Bitmap, length: int, validity: Bitmap | None) -> pl.Series:
    return _from_buffers(pa.bool_(), length, bits, validity)


def _from_buffers(arrow_type: Any, length: int, values: NDArray[Any], validity: Bitmap | None) -> pl.Series:
    buffers = [None if validity is None else pa.py_buffer(validity), pa.py_buffer(values)]
    return pl.Series(pa.Array.from_buffers(arrow_type, length, buffers))


def snapshot(series: pl.Series) -> pl.Series:
    """A deep copy. A clone would go on sharing memory that NumPy or Arrow can still change."""
    if isinstance(series.dtype, pl.Object):
        return pl.Series(series.name, series.to_list(), dtype=pl.Object)
    return pl.DataFrame.deserialize(series.to_frame().serialize()).to_series()
