"""A hash table that gives each distinct key a slot, and an estimate of how many it will need.

A slot holds its key in cells whose top bit is set, so that zero means free. A thread claims or
matches the cells one by one, and goes to the next slot at the first that differs. A cell never
changes once it is set, so equal keys stop at the same slot, and no thread ever waits for another.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, reduce
from math import log

import numpy as np

from gpukit.backends.device import Buffer, Capabilities, padded
from gpukit.kernels.aggregation import tally
from gpukit.kernels.fields import Field, recut, total_bits, word_widths
from gpukit.kernels.rows import INDEX, ROW_COUNT, ROW_PADDING, RowReader, Rows, Scan, group_size, plane
from gpukit.kernels.states import State
from gpukit.kernels.words import join_words, scaled
from gpukit.shader.builder import Builder, Variable
from gpukit.shader.ir import Memory
from gpukit.shader.types import U32, U64
from gpukit.shader.values import TRUE, Value, constant, parameter, read

SLOT = plane("slots", 32)
_SLOTS, _SLOT_COUNT = Memory("slots", U32, atomic=False), parameter("slot_count")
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


def _cells(key: Sequence[Field], capabilities: Capabilities) -> tuple[tuple[Value, ...], list[int]]:
    """What a slot holds for a key, and how many of the key's bits each cell has."""
    bits = total_bits(key)
    cell = U64 if bits > 31 and "atomic64" in capabilities.features else U32
    widths = word_widths(bits, cell.bits - 1)
    return tuple(word.cast(cell) | 1 << cell.bits - 1 for word, _ in recut(key, widths)), widths


def _with_slots(rows: Rows) -> Rows:
    planes = (rows.queue.scratch(4 * padded(each.rows, ROW_PADDING), zeroed=False) for each in rows.segments)
    pairs = zip(rows.segments, planes, strict=True)
    return rows._replace(segments=[replace(each, planes={**each.planes, "slots": slots}) for each, slots in pairs])


class HashTable:
    """`key` and `is_used` are those of the slot `INDEX`, once the table is filled."""

    def __init__(self, keep: Value, key: Sequence[Field], capabilities: Capabilities) -> None:
        cells, widths = _cells(key, capabilities)
        cell = cells[0].type
        self._scan = _insert_keys(keep, cells, _hash(key), group_size(capabilities))
        capabilities.check(self._scan.kernel)
        self.slot_words, values = len(cells) * cell.bits // 32, _held(INDEX, cells)
        mask = (1 << cell.bits - 1) - 1
        self.key = [Field(value & mask, width) for value, width in zip(values, widths, strict=True)]
        self.is_used = values[0].ne(0)

    def fill(self, rows: Rows, slots: int) -> Rows | None:
        """The rows with the plane `SLOT` and the table among their arguments, or none if it is too small."""
        keys = rows.words(slots * self.slot_words, "the hash table", zeroed=True)
        rows, overflow = _with_slots(rows).given({"keys": keys}), rows.queue.scratch(4, zeroed=True)
        rows.given({"overflow": overflow, "slot_count": slots}).launch(self._scan)
        return None if rows.queue.download(overflow, 4, metadata=True).any() else rows


class HashSearch:
    """Finds other rows' keys in a filled table. They must be cut into the same fields."""

    def __init__(self, keep: Value, key: Sequence[Field], capabilities: Capabilities) -> None:
        self._scan = _find_keys(keep, _cells(key, capabilities)[0], _hash(key), group_size(capabilities))
        capabilities.check(self._scan.kernel)

    def run(self, rows: Rows, keys: Buffer, slots: int) -> tuple[Buffer, ...]:
        """For each segment, a plane of one more than each row's slot. Zero means that it has none."""
        rows = _with_slots(rows)
        rows.given({"keys": keys, "slot_count": slots}).launch(self._scan)
        return tuple(segment.planes["slots"] for segment in rows.segments)


def _held(slot: Value, cells: Sequence[Value]) -> list[Value]:
    words = (read("keys", slot * len(cells) + at, cell.type.bits // 32) for at, cell in enumerate(cells))
    return [join_words(*each) if len(each) > 1 else each[0] for each in words]


@contextmanager
def _each_row(k: Builder, reader: RowReader, mixed: Value) -> Iterator[tuple[Value, dict[Value, Value], Variable]]:
    """Each row's number, its values and its first slot. The last row fills the padding too."""
    with k.loop(k.global_id, ROW_COUNT + (ROW_PADDING - 1) & -ROW_PADDING, k.thread_count) as number:
        row = reader.row(k, number.min(ROW_COUNT - 1))
        yield number, row, k.variable(scaled((row[mixed] >> 32).cast(U32), _SLOT_COUNT))


def _following(slot: Value) -> Value:
    return (slot + 1 < _SLOT_COUNT).select(slot + 1, 0)


@lru_cache(maxsize=256)
def _insert_keys(keep: Value, cells: tuple[Value, ...], mixed: Value, size: int) -> Scan:
    """Write each row's slot to the plane "slots". The latency of random reads bounds it.

    Peeks at one cell take turns, which would make few keys slow, so a thread glances first.
    """
    k, reader, cell = Builder("insert_keys", size), RowReader([keep, *cells, mixed]), cells[0].type
    table, overflow = Memory("keys", cell, atomic=True), Memory("overflow", U32, atomic=True)
    is_full = k.variable(k.peek(overflow, constant(0)).ne(0))
    with _each_row(k, reader, mixed) as (number, row, slot):
        k.compute(*(row[each] for each in cells))
        probes, going = k.variable(constant(0)), k.variable(row[keep] & ~is_full.get())
        is_warm = number >= k.thread_count  # by now common keys are in, so the cache takes no zeros for them
        with k.repeat(going):
            at, matches = slot.get(), TRUE
            for offset, wanted in enumerate(row[each] for each in cells):
                index, held = at * len(cells) + offset, k.variable(constant(0, cell))
                with k.when(matches & is_warm):
                    held.set(k.glance(table, index))
                with k.when(matches & held.get().eq(0)):
                    held.set(k.peek(table, index))
                    with k.when(held.get().eq(0)):
                        old = k.claim(table, index, wanted)
                        held.set(old.eq(0).select(wanted, old))
                matches = held.get().eq(wanted)
            slot.set(matches.select(at, _following(at)))
            probes.set(probes.get() + 1)
            is_full.set(~matches & (probes.get() >= _MAX_PROBES))
            going.set(~matches & ~is_full.get())
        k.store(_SLOTS, number, slot.get())
    with k.when(is_full.get()):
        k.atomic("or", overflow, constant(0), constant(1))
    return Scan(k.finish(), 1, reader.bits_per_row, _ROWS_PER_THREAD)


@lru_cache(maxsize=256)
def _find_keys(keep: Value, cells: tuple[Value, ...], mixed: Value, size: int) -> Scan:
    """No key lies past a free slot, or further from its first slot than an insertion goes."""
    k, reader = Builder("find_keys", size), RowReader([keep, *cells, mixed])
    with _each_row(k, reader, mixed) as (number, row, slot):
        k.compute(*(row[each] for each in cells))
        found, probes, going = k.variable(constant(0)), k.variable(constant(0)), k.variable(row[keep])
        with k.repeat(going):
            held = _held(at := slot.get(), cells)
            matches = reduce(Value.__and__, (each.eq(row[cell]) for each, cell in zip(held, cells, strict=True)))
            found.set(matches.select(at + 1, 0))
            slot.set(_following(at))
            probes.set(probes.get() + 1)
            going.set(~matches & held[0].ne(0) & (probes.get() < _MAX_PROBES))
        k.store(_SLOTS, number, found.get())
    return Scan(k.finish(), 1, reader.bits_per_row, _ROWS_PER_THREAD)
