"""A hash table that gives each distinct key a slot, and an estimate of how many it will need.

A slot holds its key in cells whose top bit is set, so that zero means free. A thread claims or
matches the cells one by one, and goes to the next slot at the first that differs. A cell never
changes once it is set, so equal keys stop at the same slot, and no thread ever waits for another.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import log

import numpy as np

from gpukit.backends.device import Capabilities, padded
from gpukit.kernels.aggregation import tally
from gpukit.kernels.fields import Field, recut, total_bits, word_widths
from gpukit.kernels.rows import INDEX, ROW_COUNT, ROW_PADDING, RowReader, Rows, Scan, group_size, plane
from gpukit.kernels.states import State
from gpukit.kernels.words import join_words, scaled
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import U32, U64, Type
from gpukit.shader.values import TRUE, Value, constant, parameter, read

SLOT = plane("slots", 32)
_SLOT_COUNT = parameter("slot_count")
# In a table that is half full, a run of this many slots is all but impossible.
_MAX_PROBES = 128
# Lavapipe allows a thread 65,535 loop iterations.
_ROWS_PER_THREAD = 64
# 1,024 registers estimate within about 3%.
_REGISTER_BITS = 10


def _hash(key: Sequence[Field]) -> Value:
    mixed = constant(0, U64)
    for word, _ in recut(key, word_widths(total_bits(key), 64)):
        mixed = (mixed ^ word.cast(U64)) * 0x9E3779B97F4A7C15
        mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93
        mixed ^= mixed >> 32
    return mixed


def estimate_distinct(rows: Rows, keep: Value, key: Sequence[Field]) -> int:
    """HyperLogLog, in one pass at the speed of memory. Neither skew nor order misleads it."""
    mixed, size = _hash(key), 1 << _REGISTER_BITS
    low = mixed.cast(U32)
    rarity = State("max", TRUE, ((low ^ low - 1).popcount(),))
    registers = tally(rows, keep, (mixed >> 64 - _REGISTER_BITS).cast(U32), rarity, size)
    highest = rows.queue.download(registers, 4 * size, metadata=True).view(np.int32)
    estimate, unused = 0.7213 * size**2 / np.ldexp(1.0, -highest).sum(), size - np.count_nonzero(highest)
    return min(rows.length, round(size * log(size / unused) if unused and estimate < 2.5 * size else estimate))


class HashTable:
    """`key` and `is_used` are those of the slot `INDEX`, once the table is filled."""

    def __init__(self, keep: Value, key: Sequence[Field], capabilities: Capabilities) -> None:
        bits = total_bits(key)
        cell = U64 if bits > 31 and "atomic64" in capabilities.features else U32
        widths, mark = word_widths(bits, cell.bits - 1), 1 << cell.bits - 1
        cells = tuple(word.cast(cell) | mark for word, _ in recut(key, widths))
        self._scan = _insert_keys(keep, cells, (_hash(key) >> 32).cast(U32), cell, group_size(capabilities))
        capabilities.check(self._scan.kernel)
        self.slot_words = len(cells) * cell.bits // 32
        stored = [read("keys", INDEX * len(cells) + at, cell.bits // 32) for at in range(len(cells))]
        values = [join_words(*words) if cell is U64 else words[0] for words in stored]
        self.key = [Field(value & mark - 1, width) for value, width in zip(values, widths, strict=True)]
        self.is_used = stored[0][-1].ne(0)

    def fill(self, rows: Rows, slots: int) -> Rows | None:
        """The rows with the plane `SLOT` and the table among their arguments, or none if it is too small."""
        queue = rows.queue
        keys, overflow = (
            rows.words(slots * self.slot_words, "the hash table", zeroed=True),
            queue.scratch(4, zeroed=True),
        )
        segments = [
            replace(
                each, planes={**each.planes, "slots": queue.scratch(4 * padded(each.rows, ROW_PADDING), zeroed=False)}
            )
            for each in rows.segments
        ]
        rows = rows._replace(segments=segments).given({"keys": keys})
        rows.given({"overflow": overflow, "slot_count": slots}).launch(self._scan)
        return None if queue.download(overflow, 4, metadata=True).any() else rows


@lru_cache(maxsize=256)
def _insert_keys(keep: Value, cells: tuple[Value, ...], fraction: Value, cell: Type, size: int) -> Scan:
    """Write each row's slot to the plane "slots". The latency of random reads bounds it."""
    k, reader = Builder("insert_keys", size), RowReader([keep, *cells, fraction])
    table, overflow = Memory("keys", cell, atomic=True), Memory("overflow", U32, atomic=True)
    is_full = k.variable(k.peek(overflow, constant(0)).ne(0))
    with k.loop(k.global_id, ROW_COUNT + (ROW_PADDING - 1) & -ROW_PADDING, k.thread_count) as number:
        row = reader.row(k, number.min(ROW_COUNT - 1))
        slot, probes = k.variable(scaled(row[fraction], _SLOT_COUNT)), k.variable(constant(0))
        k.compute(*(row[each] for each in cells))
        going = k.variable(row[keep] & ~is_full.get())
        with k.repeat(going):
            at, matches = slot.get(), TRUE
            for offset, wanted in enumerate(row[each] for each in cells):
                index, held = at * len(cells) + offset, k.variable(constant(0, cell))
                with k.when(matches):
                    held.set(k.peek(table, index))
                    with k.when(held.get().eq(0)):
                        old = k.claim(table, index, wanted)
                        held.set(old.eq(0).select(wanted, old))
                matches = held.get().eq(wanted)
            slot.set(matches.select(at, (at + 1 < _SLOT_COUNT).select(at + 1, 0)))
            probes.set(probes.get() + 1)
            is_full.set(~matches & (probes.get() >= _MAX_PROBES))
            going.set(~matches & ~is_full.get())
        k.store(Memory("slots", U32, atomic=False), number, slot.get())
    with k.when(is_full.get()):
        k.atomic("or", overflow, constant(0), constant(1))
    return Scan(k.finish(), 1, reader.bits_per_row, _ROWS_PER_THREAD)
