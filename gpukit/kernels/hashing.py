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
from gpukit.kernels.project import project_one
from gpukit.kernels.rows import INDEX, ROW_COUNT, ROW_PADDING, RowReader, Rows, Scan, buffers_read, group_size, plane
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
# On an H200, a copy roughly breaks even at so many rows for each slot, and in all. Its sample has so many a slot.
_ROWS_PER_SLOT, _MANY_ROWS, _SAMPLED_PER_SLOT = 8, 1 << 22, 8
_LEAST_STRIDE = 9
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

    def __init__(
        self, keep: Value, key: Sequence[Field], capabilities: Capabilities, *, numbers_rows: bool = True
    ) -> None:
        cells, widths = _cells(key, capabilities)
        cell, self._numbers_rows = cells[0].type, numbers_rows
        self._binds_copy = len(buffers_read([keep, *cells])) + 4 <= capabilities.max_bindings
        self._scan = _insert_keys(keep, cells, _hash(key), group_size(capabilities), numbers_rows, self._binds_copy)
        capabilities.check(self._scan.kernel)
        self.slot_words, values = len(cells) * cell.bits // 32, _held("keys", INDEX, cells)
        mask = (1 << cell.bits - 1) - 1
        self.key = [Field(value & mask, width) for value, width in zip(values, widths, strict=True)]
        self.is_used = values[0].ne(0)

    def fill(self, rows: Rows, slots: int) -> Rows | None:
        """The rows with the table among their arguments, or none if it is too small. It `numbers_rows` in `SLOT`."""
        keys = rows.words(slots * self.slot_words, "the hash table", zeroed=True)
        rows = (_with_slots(rows) if self._numbers_rows else rows).given({"keys": keys})
        overflow = rows.queue.scratch(4, zeroed=True)
        no_copy = {"copy": rows.queue.scratch(4, zeroed=False), "has_copy": 0}
        inserting = rows.given({"overflow": overflow, "slot_count": slots, "stride": 1, **no_copy})
        is_worth_a_copy = rows.length >= max(_ROWS_PER_SLOT * slots, _MANY_ROWS) and not rows.are_streamed
        if is_worth_a_copy and self._binds_copy and keys.nbytes <= rows.spare_bytes():
            inserting = inserting.given({"copy": self._sampled(inserting, slots), "has_copy": 1})
        inserting.launch(self._scan)
        return None if rows.queue.download(overflow, 4, metadata=True).any() else rows

    def _sampled(self, rows: Rows, slots: int) -> Buffer:
        """Insert some rows from all over the table, and copy the outcome. The stride is odd, as few periods are."""
        stride = max(rows.length // (_SAMPLED_PER_SLOT * slots) | 1, _LEAST_STRIDE)
        for segment in rows.segments:
            self._scan.launch(
                rows.queue, segment.rows // stride, segment.arguments(rows.arguments) | {"stride": stride}
            )
        return project_one(read("keys", INDEX)[0], 32, rows.numbered(slots * self.slot_words))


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


def _held(table: str, slot: Value, cells: Sequence[Value]) -> list[Value]:
    words = (read(table, slot * len(cells) + at, cell.type.bits // 32) for at, cell in enumerate(cells))
    return [join_words(*each) if len(each) > 1 else each[0] for each in words]


@contextmanager
def _each_row(
    k: Builder, reader: RowReader, mixed: Value, stride: Value
) -> Iterator[tuple[Value, dict[Value, Value], Variable]]:
    """The number, values and first slot of every `stride`th row. The last row fills the padding too."""
    with k.loop(k.global_id, (ROW_COUNT + (ROW_PADDING - 1) & -ROW_PADDING) / stride, k.thread_count) as turn:
        number = turn * stride
        row = reader.row(k, number.min(ROW_COUNT - 1))
        yield number, row, k.variable(scaled((row[mixed] >> 32).cast(U32), _SLOT_COUNT))


def _following(slot: Value) -> Value:
    return (slot + 1 < _SLOT_COUNT).select(slot + 1, 0)


@lru_cache(maxsize=256)
def _insert_keys(
    keep: Value, cells: tuple[Value, ...], mixed: Value, size: int, numbers_rows: bool, binds_copy: bool
) -> Scan:
    """Give each key a slot, and perhaps write each row's to the plane "slots". The latency of random reads bounds it.

    Peeks at one cell take turns, and pass the nearest cache by. So a thread looks first in a "copy" of
    the table, if there is one, which any cache may hold since nothing writes to it.
    """
    k, reader, cell = Builder("insert_keys", size), RowReader([keep, *cells, mixed]), cells[0].type
    table, overflow = Memory("keys", cell, atomic=True), Memory("overflow", U32, atomic=True)
    is_full = k.variable(k.peek(overflow, constant(0)).ne(0))
    with _each_row(k, reader, mixed, parameter("stride")) as (number, row, slot):
        k.compute(*(row[each] for each in cells))
        probes, going = k.variable(constant(0)), k.variable(row[keep] & ~is_full.get())
        with k.repeat(going):
            at, matches, known = slot.get(), TRUE, [k.variable(constant(0, cell)) for _ in cells]
            if binds_copy:
                with k.when(parameter("has_copy").ne(0)):
                    for held, value in zip(known, _held("copy", at, cells), strict=True):
                        held.set(value)
            for offset, (held, wanted) in enumerate(zip(known, (row[each] for each in cells), strict=True)):
                index = at * len(cells) + offset
                with k.when(matches & held.get().eq(0)):
                    held.set(k.peek(table, index))
                    with k.when(held.get().eq(0)):
                        old = k.claim(table, index, wanted)
                        held.set(old.eq(0).select(wanted, old))
                matches &= held.get().eq(wanted)
            slot.set(matches.select(at, _following(at)))
            probes.set(probes.get() + 1)
            is_full.set(~matches & (probes.get() >= _MAX_PROBES))
            going.set(~matches & ~is_full.get())
        if numbers_rows:
            k.store(_SLOTS, number, slot.get())
    with k.when(is_full.get()):
        k.atomic("or", overflow, constant(0), constant(1))
    return Scan(k.finish(), 1, reader.bits_per_row, _ROWS_PER_THREAD)


@lru_cache(maxsize=256)
def _find_keys(keep: Value, cells: tuple[Value, ...], mixed: Value, size: int) -> Scan:
    """No key lies past a free slot, or further from its first slot than an insertion goes."""
    k, reader = Builder("find_keys", size), RowReader([keep, *cells, mixed])
    with _each_row(k, reader, mixed, constant(1)) as (number, row, slot):
        k.compute(*(row[each] for each in cells))
        found, probes, going = k.variable(constant(0)), k.variable(constant(0)), k.variable(row[keep])
        with k.repeat(going):
            held = _held("keys", at := slot.get(), cells)
            matches = reduce(Value.__and__, (each.eq(row[cell]) for each, cell in zip(held, cells, strict=True)))
            found.set(matches.select(at + 1, 0))
            slot.set(_following(at))
            probes.set(probes.get() + 1)
            going.set(~matches & held[0].ne(0) & (probes.get() < _MAX_PROBES))
        k.store(_SLOTS, number, found.get())
    return Scan(k.finish(), 1, reader.bits_per_row, _ROWS_PER_THREAD)
