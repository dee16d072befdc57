"""Puts a matrix into load-balanced CSR, which `gpukit.kernels.spmv_csr` describes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukit.backends.array import Array, scratch, store
from gpukit.backends.device import Arguments, Buffer, Capabilities, Queue
from gpukit.kernels import spmv_columns, spmv_csr, vector_ops
from gpukit.kernels.spmv_csr import LANE_RUN, TILE, WHOLE, Csr
from gpukit.kernels.spmv_pack import LANE, pack_plane
from gpukit.kernels.spmv_slices import CHUNK, SLICE_LANES, Product, bits_for, lines
from gpukit.kernels.vector_numbers import GROUP_SIZE, Dense, DType, groups_for
from gpukit.shader.values import read
from gpukit.sparse.compressed import Compressed, in_blocks
from gpukit.sparse.conversion import Conversion, launch_lanes
from gpukit.sparse.layout import MAX_BATCH, Launch, Layout

# A row in more pieces than this is joined by a workgroup, which takes about as long as a thread does for these.
_PIECES_PER_THREAD = 16
# Renumbering columns costs each product a pass over x. With fewer than these, x stays in the cache anyway.
_RENUMBERED_COLUMNS = 1 << 20
_RENUMBERED_DEGREE = 4
# What "paths", "tiles" and "joins" take for each entry, rounded up.
_PATH_BITS = 5


class Joins(NamedTuple):
    """Rows that span tiles."""

    arguments: Arguments
    in_teams: bool


class CsrLayout(Layout):
    def __init__(
        self,
        rows: int,
        csr: Csr,
        segments: Sequence[Arguments],
        joins: Sequence[Joins],
        partials: int,
        order: Array | None,
    ) -> None:
        listed = Dense.of("order", order).bind(order) if order else {}
        super().__init__(rows, [*segments, *(each.arguments for each in joins), listed])
        self.csr, self.order, self._segments, self._joins, self._partials = csr, order, segments, joins, partials

    def multiply(self, queue: Queue, x: Array, dtype: DType) -> Array:
        y = scratch(queue, (self.rows, *x.shape[1:]), dtype, zeroed=self.csr.rows is not None)
        partials = scratch(queue, (self._partials, *x.shape[1:]), dtype)
        self._launch(queue, x=vector_ops.take(queue, x, self.order) if self.order else x, y=y, partials=partials)
        return y

    def _batch(self, device: Capabilities, dtype: DType) -> int:
        return max(1, min(MAX_BATCH, device.workgroup_bytes // (self.csr.cells * max(4, dtype.itemsize))))

    def _kernels(self, device: Capabilities, product: Product, *others: Dense) -> Iterator[Launch]:
        (partials,) = others
        for segment in self._segments:
            yield spmv_csr.multiply_csr(self.csr, product, partials, device), groups_for(segment["lanes"]), segment
        for arguments, in_teams in self._joins:
            groups = groups_for(arguments["join_count"] * (GROUP_SIZE if in_teams else 1))
            yield spmv_csr.join_pieces(product, partials, device, in_teams=in_teams), groups, arguments


def build_csr(conversion: Conversion) -> CsrLayout:
    queue, matrix = conversion.queue, conversion.matrix
    rows, indptr = _without_empty_rows(matrix)
    tile_starts = [np.arange(segment.start, segment.stop, TILE) for segment in conversion.segments]
    tiles, joins = _search_tiles(indptr, np.concatenate(tile_starts))
    shared: dict[str, Buffer] = {}
    listing = None
    if rows is not None:
        joins[:, 0], listed = rows[joins[:, 0]], store(queue.device, rows)
        listing = Dense.of("rows", listed)
        shared = listing.bind(listed)

    order, ranks = _renumber_columns(conversion)
    column = read("ranks", LANE_RUN.column())[0] if order else LANE_RUN.column()
    bits = bits_for(len(order) if order else matrix.shape[1])
    csr = Csr(conversion.values, bits, max(GROUP_SIZE, 1 << (int(tiles[:, 1].max()) - 1).bit_length()), listing)
    where, starts = csr.slice(LANE), store(queue.device, indptr)
    pack_columns = pack_plane(LANE_RUN.length, (column,), bits, where.column_line, where.width, 0)

    segments = []
    own_tiles = np.split(tiles, np.cumsum([len(each) for each in tile_starts[:-1]], dtype=int))
    for segment, own in zip(conversion.segments, own_tiles, strict=True):
        if lanes := segment.arguments["lanes"] * (segment.stop > segment.start):
            kept = {"lanes": lanes, "tiles": queue.upload(own.ravel()), "paths": queue.device.allocate(4 * lanes)}
            layout, slices = Dense.of("indptr", starts), lanes // SLICE_LANES
            arguments = {**segment.arguments, **kept, **ranks, **layout.bind(starts)}
            launch_lanes(queue, spmv_csr.search_paths(layout), arguments)
            kept["columns"] = conversion.pack(pack_columns, slices * lines(CHUNK, bits), bits, arguments)
            kept |= conversion.pack_values(LANE_RUN, where, slices * lines(CHUNK, csr.values.bits), arguments)
            segments.append(kept | shared)

    is_long = joins[:, 2] - joins[:, 1] > _PIECES_PER_THREAD
    by_length = [
        Joins({"joins": queue.upload(some.ravel()), "join_count": len(some)}, in_teams)
        for in_teams, some in ((False, joins[~is_long]), (True, joins[is_long]))
        if len(some)
    ]
    return CsrLayout(matrix.shape[0], csr, segments, by_length, len(tiles) + len(joins), order)


def _without_empty_rows(matrix: Compressed) -> tuple[NDArray[np.int32] | None, NDArray[np.int32]]:
    """The rows that have entries, unless all do, and their `indptr`."""
    indptr, count = matrix.indptr, matrix.shape[0]

    def is_filled(rows: slice) -> NDArray[Any]:
        return np.not_equal(indptr[rows], indptr[rows.start + 1 : rows.stop + 1])

    def filled(rows: slice) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        found = np.flatnonzero(is_filled(rows))
        return found.astype(np.int32) + rows.start, indptr[rows][found]

    if all(in_blocks(lambda rows: is_filled(rows).all(), count)):
        return None, indptr
    rows, starts = zip(*in_blocks(filled, count), strict=True)
    return np.concatenate(rows), np.concatenate([*starts, indptr[-1:]])


def _search_tiles(indptr: NDArray[np.int32], starts: NDArray[Any]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """The kernels' "tiles", and their "joins": each row that spans tiles, with the range of its partial sums."""
    cuts = np.append(starts, indptr[-1]).astype(np.int32)
    row = np.searchsorted(indptr, cuts, "right") - 1
    is_split = indptr[row] != cuts
    split_rows, first, count = np.unique(row[is_split], return_index=True, return_counts=True)
    # A piece's place is its tile's number plus the number of split rows before its own.
    before, tile = np.searchsorted(split_rows, row), np.arange(len(starts))
    head = np.where(is_split[:-1], tile + before[:-1], WHOLE)
    tail = np.where(is_split[1:], tile + before[1:], WHOLE)
    tiles = np.stack([row[:-1], np.diff(row) + is_split[1:], head, tail], axis=1)
    first_piece = tail[np.flatnonzero(is_split)[first] - 1]
    joins = np.stack([split_rows, first_piece, first_piece + count + 1], axis=1)
    return tiles.astype(np.uint32), joins.astype(np.uint32)


def _renumber_columns(conversion: Conversion) -> tuple[Array | None, dict[str, Buffer]]:
    """If a few columns have most entries, put those side by side, so that their part of x stays in the caches.

    Gives the columns in their new order, and the buffer "ranks" with the new number of each.
    """
    queue, columns, entries = conversion.queue, conversion.matrix.shape[1], len(conversion.matrix.data)
    most_columns = min(entries // _RENUMBERED_DEGREE, queue.device.capabilities.max_binding_bytes // 4)
    if not _RENUMBERED_COLUMNS <= columns <= most_columns:
        return None, {}
    degrees, counters = (queue.scratch(4 * cells, zeroed=True) for cells in (columns, spmv_columns.CLASSES))
    arguments = {"degrees": degrees, "counters": counters, "column_count": columns}
    for segment in conversion.segments:
        groups = groups_for(max(1, segment.stop - segment.start))
        queue.launch(spmv_columns.count_degrees(), groups, {**segment.arguments, **arguments})
    queue.launch(spmv_columns.rank_columns(places=False), groups_for(columns), arguments)
    sizes = queue.download(counters, counters.nbytes, metadata=True).view(np.uint32)[::-1].astype(np.int64)
    ends, weights = np.cumsum(sizes), np.cumsum(sizes * 2.0 ** np.arange(len(sizes))[::-1])
    if np.interp(columns / 8, np.r_[0, ends], np.r_[0, weights]) < weights[-1] / 2:
        return None, {}
    # The list of columns must fit in what narrow columns and values save over the CSR arrays.
    values, device = conversion.values, queue.device
    if 32 * ends[-1] > entries * (32 - _PATH_BITS - bits_for(int(ends[-1])) + 8 * values.dtype.itemsize - values.bits):
        return None, {}
    order, ranks = device.allocate(4 * int(ends[-1])), device.allocate(4 * columns)
    arguments |= {"counters": queue.upload((ends - sizes)[::-1].astype(np.uint32)), "order": order, "ranks": ranks}
    queue.launch(spmv_columns.rank_columns(places=True), groups_for(columns), arguments)
    return Array((int(ends[-1]),), np.dtype(np.uint32), device.backend, device, (order,)), {"ranks": ranks}
