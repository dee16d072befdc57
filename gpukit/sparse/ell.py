"""Puts a matrix into sliced ELL, which `gpukit.kernels.spmv_ell` describes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.backends.array import Array, scratch, store
from gpukit.backends.device import Arguments, Capabilities, Queue
from gpukit.kernels import spmv_ell
from gpukit.kernels.spmv_ell import Ell
from gpukit.kernels.spmv_pack import LANE, Run, code_of, pack_plane
from gpukit.kernels.spmv_slices import CHUNK, SLICE_LANES, Product, bits_for, lines
from gpukit.kernels.vector_numbers import Dense, DType, groups_for
from gpukit.sparse.compressed import Compressed, in_blocks
from gpukit.sparse.conversion import MAX_KEYS, Conversion, Keys, find_keys, key_arguments, launch_lanes, plane_bytes
from gpukit.sparse.layout import Launch, Layout

# Slices that all have one width need no table and no clamps, which is worth this much more padding.
_UNIFORM_PADDING = 1.03


def slice_widths(matrix: Compressed) -> NDArray[np.int64]:
    """The longest row of each slice, or of all slices if that adds little."""

    def longest(rows: slice) -> NDArray[Any]:
        lengths = np.diff(matrix.indptr[rows.start : rows.stop + 1])
        return np.maximum.reduceat(lengths, np.arange(0, len(lengths), SLICE_LANES))

    widths: NDArray[np.int64] = np.concatenate(in_blocks(longest, matrix.shape[0]), dtype=np.int64)
    return np.full_like(widths, widths.max()) if widths.max() <= _UNIFORM_PADDING * widths.mean() else widths


def cut_rows(widths: NDArray[np.int64], rows: int, most_slots: int) -> list[int]:
    """The first row of each segment, and then `rows`. An empty slice counts too, for its place in the table."""
    ends, cuts = np.r_[0, np.cumsum(np.maximum(widths, 1) * SLICE_LANES)], [0]
    while cuts[-1] < len(widths):
        cuts.append(int(np.searchsorted(ends, ends[cuts[-1]] + most_slots, "right")) - 1)
    return [min(cut * SLICE_LANES, rows) for cut in cuts]


class EllLayout(Layout):
    def __init__(self, rows: int, ell: Ell, segments: Sequence[Arguments]) -> None:
        super().__init__(rows, segments)
        self.ell, self._segments = ell, segments

    def multiply(self, queue: Queue, x: Array, dtype: DType) -> Array:
        y = scratch(queue, (self.rows, *x.shape[1:]), dtype)
        self._launch(queue, x=x, y=y)
        return y

    def _kernels(self, device: Capabilities, product: Product, *_: Dense) -> Iterator[Launch]:
        kernel = spmv_ell.multiply_ell(self.ell, product, device)
        return ((kernel, groups_for(segment["row_count"]), segment) for segment in self._segments)


@dataclass(frozen=True)
class _Segment:
    widths: NDArray[np.int64]
    kept: dict[str, Any]  # the arguments of its product
    raw: Arguments

    def lines(self, bits: int) -> int:
        return int(lines(self.widths, bits).sum())

    def locate_slices(self, queue: Queue, ell: Ell) -> None:
        if ell.tail is None:
            sizes = self.widths, lines(self.widths, ell.column_bits), lines(self.widths, ell.values.bits)
            slot, column_line, value_line = (np.cumsum(size) - size for size in sizes)
            table = np.stack([slot, self.widths, column_line, value_line], axis=1).astype(np.uint32)
            self.kept["slices"] = queue.upload(table.ravel())


class EllSurvey:
    """Finds the narrowest way to store the columns. That tells the layout's size before it is built."""

    def __init__(self, conversion: Conversion, widths: NDArray[np.int64], row_cuts: Sequence[int]) -> None:
        self._conversion, indptr = conversion, store(conversion.queue.device, conversion.matrix.indptr)
        starts = Dense.of("indptr", indptr)
        self._run: Run = spmv_ell.row_run(starts)
        self._segments = []
        for segment, (start, stop) in zip(conversion.segments, pairwise(row_cuts), strict=True):
            own = widths[start // SLICE_LANES : -(-stop // SLICE_LANES)]
            kept = {"first_row": start, "row_count": stop - start, "width": int(own[0])}
            raw = {**segment.arguments, **starts.bind(indptr), "lanes": len(own) * SLICE_LANES}
            self._segments.append(_Segment(own, kept, raw))

        tail = int(widths[0]) % CHUNK if widths.min() == widths.max() else None
        self.ell = Ell(conversion.values, 32, has_table=False, tail=tail)
        offset_bits = self._find_bases()
        self._diagonals = self._find_diagonals(min(1 << offset_bits, MAX_KEYS) - 1)
        bits = offset_bits if self._diagonals is None else bits_for(len(self._diagonals) + 1)
        self.ell = self.ell._replace(column_bits=bits, has_table=self._diagonals is not None)

    @property
    def nbytes(self) -> int:
        ell, widths = self.ell, np.concatenate([segment.widths for segment in self._segments])
        planes = sum(plane_bytes(int(lines(widths, bits).sum()), bits) for bits in (ell.column_bits, ell.values.bits))
        diagonals = 4 << ell.column_bits if ell.has_table else 4 * int(widths.sum())
        return planes + diagonals + (16 * len(widths) if ell.tail is None else 0)

    def _find_bases(self) -> int:
        """Gives the bits that offsets from them need."""
        queue, where = self._conversion.queue, self.ell.slice(LANE)
        spread = queue.scratch(4, zeroed=True)
        for segment in self._segments:
            segment.locate_slices(queue, self.ell)
            segment.kept["bases"] = queue.device.allocate(4 * int(segment.widths.sum()))
            kernel = spmv_ell.find_bases(self._run, where.slot, where.width)
            launch_lanes(queue, kernel, {**segment.raw, **segment.kept, "spread": spread})
        return bits_for(int(queue.download(spread, 4, metadata=True).view(np.uint32)[0]) + 2)

    def _find_diagonals(self, most: int) -> Keys | None:
        matrix = self._conversion.matrix

        def diagonals_of(entries: NDArray[np.intp]) -> Keys:
            rows = np.searchsorted(matrix.indptr, entries.astype(np.int32), "right") - 1
            return (matrix.indices[entries] - rows).astype(np.uint32)[:, None]

        segments = [{**segment.raw, **segment.kept} for segment in self._segments]
        key = (spmv_ell.diagonal_of(self._run),)
        return find_keys(self._conversion.queue, segments, self._run.length, key, diagonals_of, most)

    def build(self) -> EllLayout:
        conversion, ell, run = self._conversion, self.ell, self._run
        queue, where = conversion.queue, ell.slice(LANE)
        code, keys = spmv_ell.offset_of(run, where), {}
        if self._diagonals is not None:
            code, keys = code_of((spmv_ell.diagonal_of(run),)), key_arguments(queue, self._diagonals)
            table = queue.upload(np.resize(self._diagonals, 1 << ell.column_bits))  # padding is looked up too
            for segment in self._segments:
                del segment.kept["bases"]
                segment.kept["diagonals"] = table
        kernel = pack_plane(run.length, (code,), ell.column_bits, where.column_line, where.width, ell.padding)
        for segment in self._segments:
            segment.locate_slices(queue, ell)
            arguments = {**segment.raw, **segment.kept, **keys}
            segment.kept["columns"] = conversion.pack(
                kernel, segment.lines(ell.column_bits), ell.column_bits, arguments
            )
            segment.kept.update(conversion.pack_values(run, where, segment.lines(ell.values.bits), arguments))
        return EllLayout(conversion.matrix.shape[0], ell, [segment.kept for segment in self._segments])
