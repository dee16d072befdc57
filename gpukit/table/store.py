"""Writes each column of a frame to the device in its narrowest lossless form.

The host's memory is the bottleneck, so the host reads each value once, to copy it. A sample
proposes an encoding, and a kernel applies it and measures every row. If the measures show that
the sample misled, they join it and the column goes again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.backends.device import Buffer, Bytes, Device
from gpukit.backends.threads import parallel_map
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.kernels.project import OUTPUT_COUNT, SKIP
from gpukit.kernels.rows import ROW, ROW_PADDING, Rows, Segment, plane_bytes, unpack
from gpukit.kernels.transcode import transcode
from gpukit.run import Recorder
from gpukit.shader.values import TRUE
from gpukit.table import compaction, distinct_text, narrowing, short_text
from gpukit.table.arrow import PHYSICAL, TEXT, Blocks, snapshot
from gpukit.table.encoding import Encoding
from gpukit.table.table import Column, Table

# The rows that the device holds at their full width at any time.
_PIECE_ROWS = 1 << 26
# One thread's share. With less, threads mostly wait for the GIL; measured on 16 cores.
_BLOCK_BYTES = 8 << 20
_SAMPLE_RUNS, _SAMPLE_RUN_ROWS = 16, 256
_TEXT_BLOCK_ROWS = 1 << 21
# After so many wrong guesses at their digits, floats are stored as they are.
_MAX_GUESSES = 3

# Fills staging memory with the plane's bytes for some rows.
type _Fill = Callable[[range, Bytes], object]
# The parts of a segment, each with the arguments that give its plane "raw".
type _Pieces = Iterator[tuple[range, dict[str, Any]]]
_IS_VALID = unpack("validity", 1, SKIP + ROW)[0].ne(0)


def store(frame: pl.DataFrame, device: Device) -> Table:
    compaction.check_length(frame.height)
    writer = _Writer(device, tuple(_split(range(frame.height), compaction.segment_rows(device))) or (range(0),))
    # A series' methods would read its name as a pattern.
    columns = {series.name: writer.column(series.alias("values")) for series in frame.iter_columns()}
    return Table(device, writer.segments, columns)


def _split(rows: range, step: int) -> list[range]:
    return [rows[first : first + step] for first in range(0, len(rows), step)]


def _categorised(parts: Sequence[pl.Series]) -> list[pl.Series]:
    """Strings, as categories that no other column has."""
    own = pl.Categorical(pl.Categories.random())
    return parallel_map(lambda part: part.cast(own), parts)


def _used(parts: Sequence[pl.Series]) -> tuple[pl.Series, NDArray[np.uint32]]:
    """The categories that occur, and each code's position among them. One column's codes need not be dense."""

    def occurring(part: pl.Series) -> NDArray[np.bool_]:
        codes = part.to_physical().drop_nulls().to_numpy()
        flags = np.zeros(int(codes.max(initial=0)) + 1, bool)
        flags[codes] = True
        return flags

    is_used, *others = sorted(parallel_map(occurring, parts), key=len, reverse=True)
    for flags in others:
        is_used[: len(flags)] |= flags
    categories = pl.Series(np.flatnonzero(is_used)).cast(parts[0].to_physical().dtype).cat.to(parts[0].dtype)
    return categories, np.maximum(is_used.cumsum(dtype=np.uint32), 1) - 1


class _Writer:
    def __init__(self, device: Device, segments: tuple[range, ...]) -> None:
        self._device, self.segments, self._rows = device, segments, range(segments[-1].stop)
        self._queue = device.queue(Recorder())
        self._raw = device.allocate(plane_bytes(len(segments[0][:_PIECE_ROWS]), 64))

    def column(self, series: pl.Series) -> Column | pl.Series:
        dtype = series.dtype
        if isinstance(dtype, TEXT):
            return self._text(series)
        if type(dtype) not in PHYSICAL:
            return snapshot(series)
        blocks = Blocks(series)
        try:
            validity = self._bitmaps(blocks.copy_validity) if series.has_nulls() else None
            if isinstance(dtype, pl.Boolean):
                return Column(Encoding(dtype, 0), 1, 0, 1, False, self._bitmaps(blocks.copy), validity)
            return self._numbers(dtype, blocks, validity)
        except pl.exceptions.InvalidOperationError:  # a value needs more than 64 bits
            return snapshot(series)

    def _numbers(self, dtype: pl.DataType, blocks: Blocks, validity: tuple[Buffer, ...] | None) -> Column:
        last = max(len(self._rows) - _SAMPLE_RUN_ROWS, 0)
        starts = {last, *range(0, last, max(_SAMPLE_RUN_ROWS, last // _SAMPLE_RUNS))}
        known = np.concatenate([blocks.present(self._rows[start : start + _SAMPLE_RUN_ROWS]) for start in starts])
        guesses = _MAX_GUESSES if "float64" in self._device.capabilities.features else 0
        while True:
            proposal = narrowing.for_values(dtype, known, may_scale=guesses > 0)
            codes, witnesses = self._encode(proposal, partial(self._sent, blocks, proposal, {}), validity)
            known, guesses = np.append(known, witnesses), guesses - 1
            is_odd = len(witnesses) % 2 == 1  # for floats stored as they are, that is a NaN
            if (bounds := proposal.bounds(known)) and not (is_odd and proposal.encoding.offset is not None):
                return Column(proposal.encoding, proposal.bits, *bounds, is_odd, codes, validity, not len(known))
            del codes

    def _text(self, series: pl.Series) -> Column:
        dtype, validity = series.dtype, self._bitmaps(Blocks(series).copy_validity) if series.has_nulls() else None
        parts = [series.slice(rows.start, len(rows)) for rows in _split(self._rows, _TEXT_BLOCK_ROWS)] or [series]
        if isinstance(dtype, pl.String):
            with suppress(DeviceMemoryError, UnsupportedError):
                if short_text.is_promising(series, self._device) and (column := self._short_text(series, validity)):
                    return column
            if distinct_text.is_promising(series):
                dictionary, codes = distinct_text.number(series)
                return self._by_codes(codes, dictionary, np.arange(len(dictionary), dtype=np.uint32), validity)
            parts = _categorised(parts)
            series = pl.concat(parts, rechunk=False)
        dictionary, positions = _used(parts)
        return self._by_codes(series.to_physical(), dictionary.cast(dtype), positions, validity)

    def _by_codes(
        self, codes: pl.Series, dictionary: pl.Series, positions: NDArray[Any], validity: tuple[Buffer, ...] | None
    ) -> Column:
        proposal = narrowing.for_dictionary(dictionary, PHYSICAL[type(codes.dtype)])
        given = {"positions": self._queue.upload(positions), "last_code": len(positions) - 1}
        return self._coded(proposal, partial(self._sent, Blocks(codes), proposal, given), validity)

    def _short_text(self, series: pl.Series, validity: tuple[Buffer, ...] | None) -> Column | None:
        blocks, step = Blocks(series), self._raw.nbytes * 8 // short_text.VIEW_BITS // ROW_PADDING * ROW_PADDING
        numbered: dict[range, short_text.Numbered] = {}
        for at, segment in enumerate(self.segments):
            for piece in _split(segment, step):
                self._write(self._raw, piece, short_text.VIEW_BITS, blocks.copy)
                given = {"raw": self._raw, "validity": validity and validity[at], "skip": piece.start - segment.start}
                rows = Rows(self._queue, [Segment(0, len(piece), {})], given)
                if (found := short_text.number(rows, TRUE if validity is None else _IS_VALID)) is None:
                    return None
                numbered[piece] = found
        categories = dict(zip(numbered, _categorised([found.strings for found in numbered.values()]), strict=True))
        dictionary, positions = _used(list(categories.values()))

        def pieces(segment: range) -> _Pieces:
            for piece in _split(segment, step):
                slots, slot_count, used, _ = numbered[piece]
                by_slot = np.zeros(slot_count, np.uint32)
                by_slot[used] = positions[categories[piece].to_physical().to_numpy()]
                yield piece, {"raw": slots, "positions": self._queue.upload(by_slot), "last_code": slot_count - 1}

        return self._coded(narrowing.for_dictionary(dictionary.cast(pl.String), np.dtype("u4")), pieces, validity)

    def _coded(
        self, proposal: narrowing.Narrowing, pieces: Callable[[range], _Pieces], validity: tuple[Buffer, ...] | None
    ) -> Column:
        dictionary, (planes, _) = proposal.encoding.dictionary, self._encode(proposal, pieces, validity)
        assert dictionary is not None
        return Column(proposal.encoding, proposal.bits, 0, max(len(dictionary) - 1, 0), False, planes, validity)

    def _sent(self, blocks: Blocks, proposal: narrowing.Narrowing, given: dict[str, Any], segment: range) -> _Pieces:
        for piece in _split(segment, _PIECE_ROWS):
            self._write(self._raw, piece, 8 * proposal.raw.itemsize, blocks.copy)
            yield piece, given | {"raw": self._raw}

    def _encode(
        self, proposal: narrowing.Narrowing, pieces: Callable[[range], _Pieces], validity: tuple[Buffer, ...] | None
    ) -> tuple[tuple[Buffer, ...], NDArray[Any]]:
        """The planes of codes, and the column's lowest, highest and odd values, those that it has."""
        output, measures = proposal.kernel_code(ROW < OUTPUT_COUNT if validity is None else _IS_VALID)
        planes, maxima = [], [0] * len(measures)
        for number, segment in enumerate(self.segments):
            planes.append(codes := self._device.allocate(plane_bytes(len(segment), proposal.bits)))
            arguments = proposal.literals | {"codes": codes, "validity": validity and validity[number]}
            for piece, given in pieces(segment):
                skip = piece.start - segment.start
                found = transcode(self._queue, output, measures, skip, len(piece), arguments | given)
                maxima = list(map(max, maxima, found))
            self._device.memory.share([codes])
        return tuple(planes), proposal.witnesses(*maxima)

    def _bitmaps(self, fill: _Fill) -> tuple[Buffer, ...]:
        planes = []
        for segment in self.segments:
            planes.append(plane := self._device.allocate(plane_bytes(len(segment), 1)))
            self._write(plane, segment, 1, fill)
            self._device.memory.share([plane])
        return tuple(planes)

    def _write(self, buffer: Buffer, rows: range, bits: int, fill: _Fill) -> None:
        def fill_padded(block: range, out: Bytes) -> None:
            used = (len(block) * bits + 7) // 8
            fill(block, out[:used])
            out[used:] = 0

        def write(block: range) -> None:
            offset = (block.start - rows.start) * bits // 8
            self._device.write(buffer, offset, plane_bytes(len(block), bits), partial(fill_padded, block))

        parallel_map(write, _split(rows, _BLOCK_BYTES * 8 // max(bits, 8)))
