"""Moves between Polars series and NumPy arrays through Arrow's buffers, without copying them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray
from polars._plr import PyDataFrame, PySeries
from polars._utils.wrap import wrap_df, wrap_s

from gpukit.backends.device import padded
from gpukit.backends.threads import parallel_copy, parallel_map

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
_TEMPORAL = (pl.Date, pl.Datetime, pl.Duration, pl.Time)
# Their values point to no other memory.
_FLAT = frozenset({*PHYSICAL, pl.Categorical, pl.Enum})
_UINT32, _VIEW = pl.UInt32(), np.dtype("V16")
_GATHER_ROWS = 1 << 17
# Polars' public constructors take ten times as long, a third of a small query's time in all.
_CONSTRUCTORS: dict[type[pl.DataType], Callable[[NDArray[Any]], PySeries]] = {
    kind: partial(
        lambda new, values: new("", values, False), getattr(PySeries, f"new_{numpy.kind}{8 * numpy.itemsize}")
    )
    for kind, numpy in PHYSICAL.items()
    if kind is not pl.Boolean
}


class Blocks:
    """A series' physical values, or the views of its strings, to be read a block of rows at a time on any thread."""

    def __init__(self, series: pl.Series) -> None:
        self._physical = series.to_physical()
        self._dtype = _VIEW if series.dtype == pl.String else PHYSICAL[type(self._physical.dtype)]
        self._chunks = None if isinstance(series.dtype, WIDE) else pa.chunked_array(self._physical)

    def _arrow(self, rows: range) -> Any:
        if self._chunks is None:
            return pa.chunked_array(self._physical.slice(rows.start, len(rows)).cast(pl.Int64))
        return self._chunks.slice(rows.start, len(rows))

    def present(self, rows: range) -> NDArray[Any]:
        """The values that are not null."""
        values: NDArray[Any] = self._arrow(rows).drop_null().to_numpy()
        return values

    def copy(self, rows: range, out: NDArray[np.uint8]) -> None:
        """The values as they lie in memory, whatever is under the nulls included."""
        block, size = self._arrow(rows), self._dtype.itemsize
        if self._dtype.kind == "b":
            out[:] = bitmap(block.fill_null(False).to_numpy())
        else:
            chunks = (chunk for chunk in block.chunks if len(chunk))
            np.concatenate(
                [np.frombuffer(c.buffers()[1], np.uint8, len(c) * size, c.offset * size) for c in chunks], out=out
            )

    def copy_validity(self, rows: range, out: NDArray[np.uint8]) -> None:
        out[:] = bitmap(self._arrow(rows).is_valid().to_numpy())


def bitmap(flags: NDArray[Any]) -> Bitmap:
    return np.packbits(flags, bitorder="little")


def to_series(
    dtype: pl.DataType, values: NDArray[Any], validity: Bitmap | None = None, upper: NDArray[Any] | None = None
) -> pl.Series:
    """A series over physical values. Those of a 128-bit type may come with their `upper` halves."""
    kind = type(dtype)
    if kind is pl.Boolean:
        return booleans(bitmap(values), len(values), validity)
    if kind is pl.Decimal or upper is not None:
        pairs = np.empty((len(values), 2), np.int64)
        pairs[:, 0], pairs[:, 1] = values, values >> 63 if upper is None else upper
        digits = (dtype.precision, dtype.scale) if isinstance(dtype, pl.Decimal) else (38, 0)
        series = _from_buffers(pa.decimal128(*digits), len(values), pairs, validity)
        return series if kind is pl.Decimal else series.cast(dtype)
    values = np.ascontiguousarray(values, PHYSICAL[kind])
    values = values if values.flags.aligned else values.copy()
    if validity is None:
        series = wrap_s(_CONSTRUCTORS[kind](values))
    else:
        series = _from_buffers(pa.from_numpy_dtype(values.dtype), len(values), values, validity)
    return wrap_s(series._s.cast(dtype, True, False)) if kind in (*_TEMPORAL, *WIDE) else series


def to_frame(columns: Mapping[str, pl.Series], height: int) -> pl.DataFrame:
    if not columns:
        return pl.DataFrame(height=height)
    return wrap_df(PyDataFrame([series.alias(name)._s for name, series in columns.items()]))


def gather(series: pl.Series, positions: NDArray[Any], validity: Bitmap | None = None) -> pl.Series:
    """Polars gathers on one core, so a long result is made in chunks."""

    def block(start: int) -> pl.Series:
        known = None if validity is None else validity[start // 8 :]
        return wrap_s(series._s.gather_with_series(to_series(_UINT32, positions[start : start + step], known)._s))

    if series.is_empty():
        return series.clear(len(positions))
    step = padded(max(_GATHER_ROWS, len(positions) // 16), 8)
    if len(positions) <= step:
        return block(0)
    in_parallel = parallel_map if series.dtype.is_nested() else parallel_copy
    return pl.concat(in_parallel(block, range(0, len(positions), step)))


def entries(dictionary: pl.Series, codes: NDArray[Any], validity: Bitmap | None) -> pl.Series:
    """`gather`, but consecutive codes, such as the keys of groups often are, share the dictionary's memory."""
    if validity is not None and len(codes) > _GATHER_ROWS:
        known = np.unpackbits(validity, count=len(codes), bitorder="little")
        if known[1:].all():  # the group of null keys is the first
            return pl.concat([gather(dictionary, codes[:1], validity), entries(dictionary, codes[1:], None)])
    is_span = validity is None and len(codes) > 0 and int(codes[-1]) - int(codes[0]) == len(codes) - 1
    if is_span and np.count_nonzero(codes[1:] <= codes[:-1]) == 0:
        return wrap_s(dictionary._s.slice(int(codes[0]), len(codes)))
    return gather(dictionary, codes, validity)


def to_lists(values: pl.Series, lengths: pl.Series) -> pl.Series:
    """Consecutive values, cut into lists of these lengths."""
    if len(values) and len(lengths) * int((counts := lengths.to_numpy()).max()) == len(values):
        return values.reshape((len(counts), -1)).arr.to_list()
    offsets = np.concatenate([[0], lengths.to_numpy()], dtype=np.int64)
    offsets.cumsum(out=offsets)  # three times as fast as a sum that widens as it goes
    dtype = values.dtype  # Arrow does not know all of Polars' types
    portable = (
        pl.String if isinstance(dtype, TEXT) else pl.Decimal(38, 0) if dtype in (pl.Int128, pl.UInt128) else dtype
    )
    return pl.Series(pa.LargeListArray.from_arrays(offsets, values.cast(portable).to_arrow())).cast(pl.List(dtype))


def booleans(bits: Bitmap, length: int, validity: Bitmap | None) -> pl.Series:
    return _from_buffers(pa.bool_(), length, bits, validity)


def _from_buffers(arrow_type: Any, length: int, values: NDArray[Any], validity: Bitmap | None) -> pl.Series:
    buffers = [None if validity is None else pa.py_buffer(validity), pa.py_buffer(values)]
    return wrap_s(PySeries.from_arrow("", pa.Array.from_buffers(arrow_type, length, buffers)))


def snapshot(series: pl.Series) -> pl.Series:
    """A deep copy. A clone would go on sharing memory that NumPy or Arrow can still change."""
    if isinstance(series.dtype, pl.Object):
        return pl.Series(series.name, series.to_list(), dtype=pl.Object)
    is_flat = type(series.dtype) in _FLAT
    if len(series) <= _GATHER_ROWS:
        return gather(series, np.arange(len(series), dtype=np.uint32)) if is_flat else _rewritten(series)
    blocks = [series.slice(start, _GATHER_ROWS) for start in range(0, len(series), _GATHER_ROWS)]
    # Joining chunks copies values, but not the text or the items that they point to.
    return pl.concat(blocks if is_flat else parallel_map(_rewritten, blocks), rechunk=True)


def _rewritten(series: pl.Series) -> pl.Series:
    return pl.DataFrame.deserialize(series.to_frame().serialize()).to_series()


def uncategorised(dtype: Any) -> Any:
    """With String for each Categorical in it, whose codes each process gives out as it meets the categories."""
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: uncategorised(field.dtype) for field in dtype.fields})
    if isinstance(dtype, pl.Array):
        return pl.Array(uncategorised(dtype.inner), dtype.size)
    if isinstance(dtype, pl.List):
        return pl.List(uncategorised(dtype.inner))
    return pl.String() if isinstance(dtype, pl.Categorical) else dtype


def snapshot_frame(frame: pl.DataFrame) -> pl.DataFrame:
    if frame.width and frame.height <= _GATHER_ROWS and _FLAT.issuperset(map(type, frame.dtypes)):
        return wrap_df(frame._df.gather_with_series(to_series(_UINT32, np.arange(frame.height))._s))
    # A series' methods would read its name as a pattern.
    return to_frame({series.name: snapshot(series.alias("values")) for series in frame.iter_columns()}, frame.height)
