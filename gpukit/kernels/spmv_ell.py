"""Sliced ELL: a lane for each row.

An entry's column is kept as its diagonal, which is the column less the row. That is either a position
in the table "diagonals", or an offset from the least diagonal in its line, which is in "bases". The
highest code marks padding.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gpukit.backends.device import Capabilities
from gpukit.kernels import vector_numbers as numbers
from gpukit.kernels.spmv_pack import FIRST_ENTRY, LANE, POSITION, Run, at
from gpukit.kernels.spmv_slices import CHUNK, LANES, SLICE_LANES, STREAMED, Chunk, Product, Slice, Values
from gpukit.kernels.vector_numbers import GROUP_SIZE, Dense, Total
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel, Memory
from gpukit.shader.types import I32, U32
from gpukit.shader.values import Value, constant, parameter, read

_FIRST_ROW, _ROW_COUNT, _WIDTH = parameter("first_row"), parameter("row_count"), parameter("width")


class Ell(NamedTuple):
    values: Values
    column_bits: int
    has_table: bool
    tail: int | None  # if all slices have one width, what is left of it after whole chunks

    @property
    def padding(self) -> int:
        return (1 << self.column_bits) - 1

    def slice(self, lane: Value) -> Slice:
        if self.tail is None:
            return Slice(*read("slices", lane / SLICE_LANES, 4))
        return Slice.uniform(lane / SLICE_LANES, _WIDTH, self.column_bits, self.values.bits)


@lru_cache(maxsize=256)
def multiply_ell(ell: Ell, product: Product, device: Capabilities) -> Kernel:
    """Each thread sums a row from left to right, as SciPy does. It is bound by the bytes of the planes."""
    k = Builder("multiply_ell", GROUP_SIZE)
    with k.loop(k.global_id, _ROW_COUNT, k.thread_count) as lane:
        row, where, total = _FIRST_ROW + lane, ell.slice(lane), Total(k, product.zero)
        k.compute(*where)

        def add_chunk(chunk: Chunk) -> None:
            running = total.get()
            entries = zip(chunk.positions(), chunk.columns(ell.column_bits), chunk.values(ell.values), strict=True)
            for position, code, value in entries:
                is_stored = code.ne(ell.padding)
                if chunk.may_overrun:
                    is_stored, position = is_stored & (position < where.width), position.min(where.width - 1)
                diagonal = read("diagonals", code)[0] if ell.has_table else _base(where, position) + code
                # Padding is left out, not multiplied by zero: x may hold an infinity.
                term = product.term(value, is_stored.select(row + diagonal, 0))
                running = numbers.select(is_stored, product.add(running, term), running)
            total.set(running)

        is_ragged = ell.tail is None
        chunks = (where.width + (CHUNK - 1 if is_ragged else 0)) / CHUNK
        with k.loop(0, chunks) as index:
            add_chunk(Chunk(where, lane, index, may_overrun=is_ragged))
        if ell.tail:
            add_chunk(Chunk(where, lane, chunks, ell.tail))
        product.store(k, product.y, row, total.get())
    return device.check(replace(k.finish(), streamed=STREAMED))


def _base(where: Slice, position: Value) -> Value:
    return read("bases", where.slot + position)[0]


def row_run(indptr: Dense) -> Run:
    """The lanes that fill up the last slice have no entries."""
    start, stop = (indptr.words(_FIRST_ROW + (LANE + step).min(_ROW_COUNT))[0] for step in (0, 1))
    return Run(start - FIRST_ENTRY, stop - start)


def diagonal_of(run: Run) -> Value:
    return run.column() - (_FIRST_ROW + LANE)


def offset_of(run: Run, where: Slice) -> Value:
    return diagonal_of(run) - _base(where, POSITION)


@lru_cache(maxsize=16)
def find_bases(run: Run, slot: Value, width: Value) -> Kernel:
    """Write the least diagonal of each line to "bases", and the largest offset from one to "spread"."""
    k, spread = Builder("find_bases", GROUP_SIZE), Memory("spread", U32, atomic=True)
    with k.loop(k.global_id, LANES, k.thread_count) as lane:
        (slot, width), first_lane = at([slot, width], lane), lane - lane % SLICE_LANES
        with k.loop(lane % SLICE_LANES, width, SLICE_LANES) as position:
            least, most = k.variable(constant(2**31 - 1, I32)), k.variable(constant(-(2**31), I32))
            with k.loop(first_lane, first_lane + SLICE_LANES) as other, k.when(position < at([run.length], other)[0]):
                diagonal = at([diagonal_of(run)], other, position)[0].bitcast(I32)
                least.set(least.get().min(diagonal))
                most.set(most.get().max(diagonal))
            k.store(Memory("bases", U32, atomic=False), slot + position, least.get().bits())
            largest = (most.get() - least.get()).bits()  # 1 if the line is all padding
            with k.when(largest > k.peek(spread, constant(0))):
                k.atomic("max", spread, constant(0), largest)
    return k.finish()
