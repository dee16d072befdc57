"""Measures each column of a frame, and writes it to the device in its narrowest lossless form.

Blocks are encoded on all cores, straight into the memory that the device copies from, so only
the narrow codes cross the bus and the host never holds a second copy of a column.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.backends.device import Buffer, Bytes, Device, padded
from gpukit.backends.threads import parallel_map
from gpukit.kernels.rows import ROW_PADDING
from gpukit.table.arrow import PHYSICAL, TEXT, Blocks, bitmap, snapshot
from gpukit.table.encoding import Encoding, narrowest
from gpukit.table.table import Column, Table

# Polars counts rows in 32 bits, and so do the kernels.
MAX_ROWS = 2**32 - 2
_MAX_SEGMENT_ROWS = 1 << 30
_BLOCK_ROWS = 1 << 19
_MAX_DIGITS = 15
_SAMPLE_ROWS = 512

# Fills staging memory with the plane's bytes for so many rows from a start.
type _Fill = Callable[[int, int, Bytes], object]


def store(frame: pl.DataFrame, device: Device) -> Table:
    if frame.height > MAX_ROWS:
        raise ValueError(f"a table holds at most {MAX_ROWS:,} rows, not {frame.height:,}")
    step = min(_MAX_SEGMENT_ROWS, device.capabilities.max_binding_bytes // 8 // ROW_PADDING * ROW_PADDING)
    segments = tuple(range(first, min(first + step, frame.height)) for first in range(0, frame.height or 1, step))
    writer = _Writer(device, segments)
    return Table(device, segments, {series.name: writer.column(series) for series in frame.iter_columns()})


class _NeedsDigitsError(Exception):
    """Carries a value that the chosen number of digits does not bring back to the bit."""


class _Writer:
    def __init__(self, device: Device, segments: tuple[range, ...]) -> None:
        self._device, self._segments = device, segments
        self._blocks = [
            (number, start, min(_BLOCK_ROWS, segment.stop - start))
            for number, segment in enumerate(segments)
            for start in segment[::_BLOCK_ROWS]
        ]

    def column(self, series: pl.Series) -> Column | pl.Series:
        dtype = series.dtype
        if isinstance(dtype, TEXT):
            return self._text(series)
        if type(dtype) not in PHYSICAL:
            return snapshot(series)
        if dtype.is_float():
            return self._floats(series)
        blocks = Blocks(series)
        if isinstance(dtype, pl.Boolean):
            codes = self._plane(1, lambda start, rows, out: np.copyto(out, bitmap(blocks.filled(start, rows, False))))
            return Column(Encoding(dtype, 0), 1, 0, 1, False, codes, self._validity(series, blocks))
        try:
            low, high = self._bounds(blocks)
        except pl.exceptions.InvalidOperationError:  # a value needs more than 64 bits
            return snapshot(series)
        bits, offset = narrowest(low, high)

        def subtract(start: int, rows: int, out: Bytes) -> None:
            values, codes = blocks.filled(start, rows, low), out.view(f"u{bits // 8}")
            np.copyto(codes, values, casting="unsafe")
            if offset:  # both steps wrap alike
                codes -= codes.dtype.type(offset % 2**bits)

        codes = self._plane(bits, subtract)
        return Column(Encoding(dtype, offset), bits, low, high, False, codes, self._validity(series, blocks))

    def _text(self, series: pl.Series) -> Column:
        dtype = series.dtype
        if isinstance(dtype, pl.String):
            own = pl.Categorical(pl.Categories.random())
            parts = self._each_block(lambda start, rows: series.slice(start, rows).cast(own))
            series = pl.concat(parts, rechunk=False) if parts else series.cast(own)
        # Categories are shared between columns, so one column's codes need not be dense.
        blocks = Blocks(series)
        low, high = self._bounds(blocks)
        is_used = np.zeros(high + 1, bool)
        self._each_block(lambda start, rows: is_used.put(blocks.present(start, rows), True))
        used = np.flatnonzero(is_used)
        dictionary = pl.Series(used).cast(series.to_physical().dtype).cat.to(series.dtype).cast(dtype)
        last = max(len(used) - 1, 0)
        bits, _ = narrowest(0, last)
        dense = np.zeros(high + 1, f"u{bits // 8}")
        dense[used] = np.arange(len(used))

        def renumber(start: int, rows: int, out: Bytes) -> None:
            dense.take(blocks.filled(start, rows, low), out=out.view(dense.dtype), mode="clip")

        encoding = Encoding(dtype, 0, dictionary=dictionary)
        return Column(encoding, bits, 0, last, False, self._plane(bits, renumber), self._validity(series, blocks))

    def _floats(self, series: pl.Series) -> Column:
        """As scaled integers if those are narrower and exact. A sample guesses, and every row is checked."""
        blocks = Blocks(series)
        samples = [blocks.present(start, min(rows, _SAMPLE_ROWS)) for _, start, rows in self._blocks[::32]]
        sample = np.concatenate([np.zeros(0, PHYSICAL[type(series.dtype)]), *samples])
        bounds = None
        for digits in range(_MAX_DIGITS + 1):
            try:
                _scaled(sample, digits)
                bounds = bounds or self._bounds(blocks)
                low, high = _scaled(np.array(bounds, sample.dtype), digits).tolist()
                if not max(-low, high) < 2**53 or narrowest(int(low), int(high))[0] >= 8 * sample.itemsize:
                    break
                return self._scaled_floats(series, blocks, digits, int(low), int(high))
            except _NeedsDigitsError as error:
                sample = np.append(sample, error.args[0])
        return self._plain_floats(series, blocks)

    def _scaled_floats(self, series: pl.Series, blocks: Blocks, digits: int, low: int, high: int) -> Column:
        bits, offset = narrowest(low, high)
        encoding = Encoding(series.dtype, offset, digits)
        fill = float(encoding.physical(low))

        def scale(start: int, rows: int, out: Bytes) -> None:
            _scaled(blocks.filled(start, rows, fill), digits, offset, out.view(f"u{bits // 8}"))

        return Column(encoding, bits, low, high, False, self._plane(bits, scale), self._validity(series, blocks))

    def _plain_floats(self, series: pl.Series, blocks: Blocks) -> Column:
        """Measured while they are copied, so that memory is read once."""
        extremes: list[float] = []
        nans = []

        def copy(start: int, rows: int, out: Bytes) -> None:
            values = blocks.filled(start, rows, 0.0)
            np.copyto(out.view(values.dtype), values)
            low, high = values.min(), values.max()
            if np.isnan(low):
                nans.append(True)
                numbers = values[~np.isnan(values)]
                low, high = numbers.min(initial=0), numbers.max(initial=0)
            extremes.extend((float(low), float(high)))

        bits = 8 * PHYSICAL[type(series.dtype)].itemsize
        codes = self._plane(bits, copy)
        low, high = min(extremes, default=0.0), max(extremes, default=0.0)
        return Column(Encoding(series.dtype), bits, low, high, bool(nans), codes, self._validity(series, blocks))

    def _bounds(self, blocks: Blocks) -> tuple[Any, Any]:
        def measure(start: int, rows: int) -> list[Any]:
            values = blocks.present(start, rows)
            return [values.min(), values.max()] if len(values) else []

        extremes = np.array([value for found in self._each_block(measure) for value in found] or [0])
        return extremes.min().item(), extremes.max().item()

    def _validity(self, series: pl.Series, blocks: Blocks) -> tuple[Buffer, ...] | None:
        if not series.has_nulls():
            return None
        return self._plane(1, lambda start, rows, out: np.copyto(out, blocks.validity(start, rows)))

    def _each_block[R](self, function: Callable[[int, int], R]) -> list[R]:
        return parallel_map(lambda block: function(*block[1:]), self._blocks)

    def _plane(self, bits: int, fill: _Fill) -> tuple[Buffer, ...]:
        def size(rows: int) -> int:
            return padded(rows, ROW_PADDING) * bits // 8

        def fill_padded(start: int, rows: int, out: Bytes) -> None:
            used = (rows * bits + 7) // 8
            fill(start, rows, out[:used])
            out[used:] = 0

        def write(block: tuple[int, int, int]) -> None:
            number, start, rows = block
            offset = (start - self._segments[number].start) * bits // 8
            self._device.write(buffers[number], offset, size(rows), partial(fill_padded, start, rows))

        buffers = tuple(self._device.allocate(size(len(segment))) for segment in self._segments)
        parallel_map(write, self._blocks)
        return buffers


def _scaled(values: NDArray[Any], digits: int, offset: int = 0, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """`values * 10**digits - offset` as whole numbers, provided that they divide back to the same bits."""
    scale, bits = float(10**digits), f"u{values.itemsize}"
    with np.errstate(all="ignore"):
        whole = np.multiply(values, scale, dtype=np.float64)
        np.rint(whole, out=whole)
        whole += 0.0  # an integer has no negative zero
        codes: NDArray[Any] = np.subtract(whole, offset, out=out, casting="unsafe")
        whole /= scale
        differs = whole.astype(values.dtype, copy=False).view(bits) != values.view(bits)
    if differs.any():
        raise _NeedsDigitsError(values[differs.argmax()])
    return codes
