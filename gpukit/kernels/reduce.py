"""Kernels that filter rows, compute on them and fold them into bins of states, in one pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from gpukit.kernels.rows import ROW_COUNT, RowReader, Scan
from gpukit.kernels.states import Bins, Registers, State
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel
from gpukit.shader.values import Value, constant, parameter

BIN_COUNT = parameter("bin_count")
# Copies of each bin in workgroup memory, a power of two. With 32, no two lanes ever collide.
COPIES = parameter("copies")
PARTIALS = parameter("partials")
# Operations that updating one cell adds to a row's code, roughly.
_UPDATE_WORK = 4


class Reduction(NamedTuple):
    keep: Value  # the filter
    bin: Value | None  # none if the whole table is one group
    states: tuple[State, ...]

    def expressions(self) -> list[Value]:
        operands = (value for state in self.states for value in (state.when, *state.operand))
        return [self.keep, *([] if self.bin is None else [self.bin]), *operands]

    def reader(self) -> RowReader:
        return RowReader(self.expressions(), _UPDATE_WORK * sum(state.cells() for state in self.states))


@lru_cache(maxsize=256)
def reduce_rows(job: Reduction, group_size: int, slots: int | None) -> Scan:
    """Fold every row into partial number `group_id % partials` of the buffer "result".

    Given `slots` of workgroup memory, a workgroup fills bins of its own first, and reading the
    planes bounds the speed. Otherwise each row is an atomic on the buffer, and those bound it.
    """
    k, reader = Builder("reduce_rows", group_size), job.reader()
    result = Bins(k, "result", job.states)
    first_bin = k.group_id % PARTIALS * BIN_COUNT
    bin_of_row = constant(0) if job.bin is None else job.bin
    if slots is None:
        k.compute(first_bin)
        _scan(k, job, reader, lambda state, row, operand: result.update(state, first_bin + row[bin_of_row], operand))
        return Scan(k.finish(), reader.tile_size, reader.bits_per_row)

    local = Bins(k, "bins", job.states, slots)
    copy = k.local_id & COPIES - 1
    with k.loop(k.local_id, BIN_COUNT * COPIES, group_size) as slot:
        local.clear(slot)
    k.barrier()
    k.compute(copy)
    if job.bin is None:
        registers = {state: Registers(k, state, of_rows=True) for state in job.states}
        _scan(k, job, reader, lambda state, _, operand: registers[state].update(operand))
        for state in job.states:
            local.update(state, copy, registers[state].total())
    else:
        _scan(k, job, reader, lambda state, row, operand: local.update(state, row[bin_of_row] * COPIES + copy, operand))
    k.barrier()
    with k.loop(k.local_id, BIN_COUNT, group_size) as bin_:
        # Neighbouring threads start at different copies, which are in different banks.
        _fold(
            k, local, lambda turn: bin_ * COPIES + (turn + bin_ & COPIES - 1), (0, COPIES, 1), result, first_bin + bin_
        )
    return Scan(k.finish(), reader.tile_size, reader.bits_per_row)


@lru_cache(maxsize=256)
def merge_partials(states: tuple[State, ...], group_size: int) -> Kernel:
    """Fold the buffer "partial" into "result". `lanes` threads share each bin's partials."""
    k, lanes = Builder("merge_partials", group_size), parameter("lanes")
    partial, result = Bins(k, "partial", states), Bins(k, "result", states)
    with k.loop(k.global_id, BIN_COUNT * lanes, k.thread_count) as item:
        bin_ = item % BIN_COUNT
        _fold(k, partial, lambda turn: turn * BIN_COUNT + bin_, (item / BIN_COUNT, PARTIALS, lanes), result, bin_)
    return k.finish()


type _Update = Callable[[State, Mapping[Value, Value], Sequence[Value]], None]


def _scan(k: Builder, job: Reduction, reader: RowReader, update: _Update) -> None:
    """Whole tiles first, with no bounds to check, then the few rows left over."""
    by_condition: dict[Value, list[State]] = {}
    for state in job.states:
        by_condition.setdefault(state.when, []).append(state)
    # Flags are rarely raised, so their operands are left inside their branches.
    common = [value for state in job.states for value in (state.when, *(state.operand if state.op != "or" else ()))]
    common += [] if job.bin is None else [job.bin]

    def visit(row: Mapping[Value, Value]) -> None:
        with k.when(row[job.keep]):
            k.compute(*(row[value] for value in common))
            for condition, states in by_condition.items():
                with k.when(row[condition]):
                    for state in states:
                        update(state, row, [row[word] for word in state.operand])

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
