"""Kernels that filter rows, compute on them and fold them into bins of states, in one pass."""

from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import NamedTuple

from gpukit.kernels.rows import ROW_COUNT, RowReader, Scan
from gpukit.kernels.states import Bins, Registers, State, Update
from gpukit.kernels.words import scaled
from gpukit.shader.builder import Builder
from gpukit.shader.ir import GROUP_ID, Kernel, Memory
from gpukit.shader.types import U32
from gpukit.shader.values import Value, constant, parameter

BIN_COUNT = parameter("bin_count")
# Copies of each bin in workgroup memory, a power of two. With 32, no two lanes ever collide.
COPIES = parameter("copies")
PARTIALS = parameter("partials")
_FIRST_BIN = GROUP_ID % PARTIALS * BIN_COUNT
_GOLDEN = 0x9E3779B1
# Operations that updating one cell adds to a row's code, roughly.
_UPDATE_WORK = 4


class Reduction(NamedTuple):
    keep: Value  # the filter
    bin: Value | None  # none if the whole table is one group
    states: tuple[State, ...]
    record: tuple[State, ...]  # all the states that share a bin's place in the result

    def expressions(self) -> list[Value]:
        operands = (value for state in self.states for value in (state.when, *state.operand))
        return [self.keep, *([] if self.bin is None else [self.bin]), *operands]

    def reader(self, targets: int = 1) -> RowReader:
        return RowReader(self.expressions(), targets * _UPDATE_WORK * sum(state.cells() for state in self.states))


@lru_cache(maxsize=256)
def reduce_in_workgroup(job: Reduction, group_size: int, slots: int) -> Scan:
    """Fill bins in workgroup memory, and fold them into partial `group_id % partials` of "result".

    Reading the planes bounds the speed.
    """
    k, reader = Builder("reduce_in_workgroup", group_size), job.reader()
    result, local = Bins(k, "result", job.record), Bins(k, "bins", job.states, slots)
    copy = k.local_id & COPIES - 1
    with k.loop(k.local_id, BIN_COUNT * COPIES, group_size) as slot:
        local.clear(slot)
    k.barrier()
    k.compute(copy)
    if (bin_of_row := job.bin) is None:
        registers = {state: Registers(k, state, of_rows=True) for state in job.states}
        _scan(k, job, reader, lambda row: _update(k, job, row, lambda state, operand: registers[state].update(operand)))
        for state in job.states:
            local.update(state, copy, registers[state].total())
    else:
        _scan(k, job, reader, lambda row: _update(k, job, row, local.updater(row[bin_of_row] * COPIES + copy)))
    k.barrier()
    with k.loop(k.local_id, BIN_COUNT, group_size) as bin_:
        # Neighbouring threads start at different copies, which are in different banks.
        at = _FIRST_BIN + bin_
        _fold(k, local, lambda turn: bin_ * COPIES + (turn + bin_ & COPIES - 1), (0, COPIES, 1), result, at)
    return Scan(k.finish(), reader.tile_size, reader.bits_per_row)


@lru_cache(maxsize=256)
def reduce_in_place(job: Reduction, group_size: int, slots: int) -> Scan:
    """Add each row to partial `group_id % partials` of "result". The cache's rate of atomics bounds it.

    Atomics on one cell take turns, so a common key would stall the device. Each thread therefore
    draws a row first, and the bins so drawn get one of `slots`, a power of two, in workgroup memory.
    """
    k, reader, bin_of_row = Builder("reduce_in_place", group_size), job.reader(2), job.bin
    assert bin_of_row is not None
    result, local = Bins(k, "result", job.record), Bins(k, "bins", job.states, slots)
    tags = Memory("tags", U32, atomic=True, length=slots)
    multiplier = (k.group_id * 2 + 1) * _GOLDEN  # each workgroup has other bins collide
    k.compute(_FIRST_BIN, multiplier)

    def slot_of(bin_: Value) -> Value:
        return bin_ * multiplier >> 33 - slots.bit_length()

    with k.loop(k.local_id, slots, group_size) as slot:
        k.store(tags, slot, constant(0))
        local.clear(slot)
    k.barrier()
    drawn = reader.row(k, scaled(k.global_id * _GOLDEN, ROW_COUNT))
    with k.when(drawn[job.keep]):
        k.claim(tags, slot_of(drawn[bin_of_row]), drawn[bin_of_row] + 1)
    k.barrier()

    def visit(row: Mapping[Value, Value]) -> None:
        bin_ = row[bin_of_row]
        is_local = k.load(tags, slot_of(bin_)).eq(bin_ + 1)
        with k.when(is_local):
            _update(k, job, row, local.updater(slot_of(bin_)))
        with k.when(~is_local):
            _update(k, job, row, result.updater(_FIRST_BIN + bin_))

    _scan(k, job, reader, visit)
    k.barrier()
    with k.loop(k.local_id, slots, group_size) as slot:
        tag = k.load(tags, slot)
        with k.when(tag.ne(0)):
            _fold(k, local, lambda _: slot, (0, constant(1), 1), result, _FIRST_BIN + tag - 1)
    return Scan(k.finish(), reader.tile_size, reader.bits_per_row)


@lru_cache(maxsize=256)
def merge_partials(states: tuple[State, ...], record: tuple[State, ...], group_size: int) -> Kernel:
    """Fold the buffer "partial" into "result". `lanes` threads share each bin's partials."""
    k, lanes = Builder("merge_partials", group_size), parameter("lanes")
    partial, result = Bins(k, "partial", states), Bins(k, "result", record)
    with k.loop(k.global_id, BIN_COUNT * lanes, k.thread_count) as item:
        bin_ = item % BIN_COUNT
        _fold(k, partial, lambda turn: turn * BIN_COUNT + bin_, (item / BIN_COUNT, PARTIALS, lanes), result, bin_)
    return k.finish()


def _update(k: Builder, job: Reduction, row: Mapping[Value, Value], update: Update) -> None:
    by_condition: dict[Value, list[State]] = {}
    for state in job.states:
        by_condition.setdefault(state.when, []).append(state)
    for condition, states in by_condition.items():
        with k.when(row[condition]):
            for state in states:
                update(state, [row[word] for word in state.operand])


def _scan(k: Builder, job: Reduction, reader: RowReader, use: Callable[[Mapping[Value, Value]], None]) -> None:
    """Use each row that is kept: whole tiles first, with no bounds to check, then the few left over."""
    # Flags are rarely raised, so their operands are left inside their branches.
    common = [value for state in job.states for value in (state.when, *(state.operand if state.op != "or" else ()))]
    common += [] if job.bin is None else [job.bin]

    def visit(row: Mapping[Value, Value]) -> None:
        with k.when(row[job.keep]):
            k.compute(*(row[value] for value in common))
            use(row)

    tiles = ROW_COUNT / reader.tile_size
    with k.loop(k.global_id, tiles, k.thread_count) as tile:
        for row in reader.tile(k, tile, reader.tile_size):
            visit(row)
    if reader.tile_size > 1:
        last = tiles * reader.tile_size + k.global_id
        with k.when(last < ROW_COUNT):
            visit(reader.row(k, last))


def _fold(
    k: Builder,
    source: Bins,
    locate: Callable[[Value], Value],
    turns: tuple[Value | int, Value, Value | int],
    target: Bins,
    at: Value,
) -> None:
    """Combine several bins of `source` in registers, and add the outcome to one bin of `target`."""
    registers = [Registers(k, state, of_rows=False) for state in source.layout.places]
    with k.loop(*turns) as turn:
        for each in registers:
            each.update(source.load(each.state, locate(turn)))
    for each in registers:
        total = each.total()
        with k.when(reduce(Value.__or__, total).ne(0)):
            target.update(each.state, at, total)
