"""Load-balanced CSR: every lane has 8 consecutive entries, wherever the rows end.

This is the merge path algorithm, with the path searched once, at upload. A workgroup takes a tile of
lanes, and sums the pieces of rows in it. The pieces of a row that spans tiles are joined afterwards.
Empty rows are left out: if there are any, "rows" lists the others.

A tile's entry in "tiles" has its first row, its number of pieces, and where among the partial sums its
first and its last piece go, unless they are `WHOLE`. A lane's word in "paths" has a byte that marks the
entries that end a piece, a byte for the lanes back to where its first piece starts, and that piece's number.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gpukit.backends.device import Capabilities
from gpukit.kernels import vector_numbers as numbers
from gpukit.kernels.spmv_pack import ENTRIES, FIRST_ENTRY, LANE, Run
from gpukit.kernels.spmv_slices import CHUNK, LANES, SLICE_LANES, STREAMED, Chunk, Product, Slice, Values
from gpukit.kernels.vector_numbers import GROUP_SIZE, Cells, Dense, Number, Total
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel, Memory
from gpukit.shader.types import U32
from gpukit.shader.values import Value, constant, parameter, read

TILE = GROUP_SIZE * CHUNK
WHOLE = 2**32 - 1
LANE_RUN = Run(LANE * CHUNK, (ENTRIES - (LANE * CHUNK).min(ENTRIES)).min(CHUNK))
_JOINS = parameter("join_count")


class Csr(NamedTuple):
    values: Values
    column_bits: int
    most_pieces: int  # in a tile
    rows: Dense | None

    def slice(self, lane: Value) -> Slice:
        return Slice.uniform(lane / SLICE_LANES, constant(CHUNK), self.column_bits, self.values.bits)

    @property
    def cells(self) -> int:
        """How many sums a workgroup keeps in its memory."""
        return self.most_pieces + 2 * GROUP_SIZE


@lru_cache(maxsize=256)
def multiply_csr(csr: Csr, product: Product, partials: Dense, device: Capabilities) -> Kernel:
    """It is bound by the gathers from `x` if the columns are scattered, and else by the bytes of the planes."""
    k = Builder("multiply_csr", GROUP_SIZE)
    pieces = Cells(k, "pieces", product.zero, csr.most_pieces)
    with k.loop(k.group_id, (LANES + (GROUP_SIZE - 1)) / GROUP_SIZE, k.group_count) as tile:
        first_row, piece_count, head, tail = read("tiles", tile, 4)
        is_used, lane = tile * GROUP_SIZE + k.local_id < LANES, (tile * GROUP_SIZE + k.local_id).min(LANES - 1)
        path = is_used.select(read("paths", lane)[0], 0)
        ends, reach, first_piece = path & 0xFF, path >> 8 & 0xFF, path >> 16
        k.compute(piece_count, path)

        chunk = Chunk(csr.slice(lane), lane, constant(0))
        terms = list(map(product.term, chunk.values(csr.values), chunk.columns(csr.column_bits)))
        k.compute(*(part for term in terms for part in term))
        running = product.zero
        for at, term in enumerate(terms):
            running, ends_piece = product.add(running, term), (ends & 1 << at).ne(0)
            k.compute(*running)
            with k.when(ends_piece):
                pieces.store(first_piece + (ends & (1 << at) - 1).popcount(), running)
            running = numbers.select(ends_piece, product.zero, running)

        carried = _carry(k, product, running, ends.eq(0).select(reach, 0))
        with k.when(ends.ne(0) & reach.ne(0)):
            pieces.store(first_piece, product.add(carried, pieces.load(first_piece)))
        k.barrier()

        with k.loop(k.local_id, piece_count, GROUP_SIZE) as piece:
            total, row = pieces.load(piece), first_row + piece
            partial = piece.eq(0).select(head, WHOLE).min((piece + 1).eq(piece_count).select(tail, WHOLE))
            with k.when(partial.eq(WHOLE)):
                product.store(k, product.y, csr.rows.words(row)[0] if csr.rows else row, total)
            with k.when(partial.ne(WHOLE)):
                product.store(k, partials, partial, total)
        k.barrier()
    return device.check(replace(k.finish(), streamed=STREAMED))


def _carry(k: Builder, product: Product, left_over: Number, reach: Value) -> Number:
    """A segmented scan: each lane adds what the `reach` lanes before it left over. Gives the previous lane's sum."""
    cells, half = Cells(k, "carries", left_over, 2 * GROUP_SIZE), 0
    for distance in (1 << step for step in range(GROUP_SIZE.bit_length() - 1)):
        cells.store(k.local_id + half, left_over)
        k.barrier()
        behind = cells.load(k.local_id.max(distance) - distance + half)
        left_over = numbers.select(reach >= distance, product.add(behind, left_over), left_over)
        half = GROUP_SIZE - half
    cells.store(k.local_id + half, left_over)
    k.barrier()
    return cells.load(k.local_id.max(1) - 1 + half)


@lru_cache(maxsize=256)
def join_pieces(product: Product, partials: Dense, device: Capabilities, *, in_teams: bool) -> Kernel:
    """Sum the pieces of each row in "joins", by a thread or by a workgroup. It is bound by latency."""
    k = Builder("join_pieces", GROUP_SIZE)
    member, team = (k.local_id, GROUP_SIZE) if in_teams else (constant(0), 1)
    with k.loop(*((k.group_id, _JOINS, k.group_count) if in_teams else (k.global_id, _JOINS, k.thread_count))) as join:
        row, start, stop = (read("joins", join * 3 + field)[0] for field in range(3))
        total = Total(k, product.zero)
        with k.loop(start + member, stop, team) as partial:
            total.set(product.add(total.get(), product.load(partials, partial)))
        whole = numbers.workgroup_sum(k, total.get(), product.y.dtype) if in_teams else total.get()
        with k.when(member.eq(0)):
            product.store(k, product.y, row, whole)
    return device.check(k.finish())


@lru_cache(maxsize=16)
def search_paths(indptr: Dense) -> Kernel:
    """Write "paths", given the `indptr` of the rows that are not empty."""
    k = Builder("search_paths", GROUP_SIZE)
    with k.loop(k.global_id, LANES, k.thread_count) as lane:
        first_row, piece_count, _, _ = read("tiles", lane / GROUP_SIZE, 4)
        tile_start = FIRST_ENTRY + lane / GROUP_SIZE * TILE
        tile_stop = (tile_start + TILE).min(FIRST_ENTRY + ENTRIES)

        def start_of(piece: Value) -> Value:
            return indptr.words(first_row + piece.min(piece_count))[0].max(tile_start).min(tile_stop)

        entry, piece, ends = FIRST_ENTRY + lane * CHUNK, constant(0), constant(0)
        for step in reversed(range(TILE.bit_length() - 1)):
            piece = (start_of(piece + (1 << step)) <= entry).select(piece + (1 << step), piece)
        for later in range(1, CHUNK + 1):
            last = start_of(piece + later) - 1 - entry
            ends |= (last < CHUNK).select(constant(1) << last.min(CHUNK), 0)
        reach = lane - (start_of(piece) - FIRST_ENTRY) / CHUNK
        path = (entry < tile_stop).select(ends | reach << 8 | piece << 16, 0)
        k.store(Memory("paths", U32, atomic=False), lane, path)
    return k.finish()
