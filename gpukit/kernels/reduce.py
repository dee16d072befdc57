"""Kernels that filter rows, compute on them and fold them into bins of states, in one pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from gpukit.kernels.rows import ROW_COUNT, RowReader, Scan, drawn_row
from gpukit.kernels.states import Bins, Layout, Registers, State, Update
from gpukit.kernels.words import GOLDEN
from gpukit.shader.builder import Builder
from gpukit.shader.ir import GROUP_ID, Kernel, Memory
from gpukit.shader.types import U32
from gpukit.shader.values import Value, constant, parameter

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


class Target(NamedTuple):
    """A job, and the `slots` that it has in workgroup memory: for all its bins, or only for common ones.

    Its outcome goes to partial `group_id % partials` of "result". The names of its arguments start with `prefix`.
    """

    job: Reduction
    in_workgroup: bool
    slots: int
    prefix: str = ""

    @property
    def nbytes(self) -> int:
        return self.slots * (Layout.of(self.job.states, in_workgroup=True).nbytes + (0 if self.in_workgroup else 4))

    def copies(self, bins: int) -> int:
        """Of each bin in workgroup memory, a power of two. With 32, no two lanes ever collide."""
        return 1 << min(32, max(1, self.slots // bins)).bit_length() - 1


class _Sink(ABC):
    """A target's part of a kernel. Making it clears the workgroup memory."""

    def __init__(self, k: Builder, target: Target) -> None:
        self.k, self.job, prefix = k, target.job, target.prefix
        self.result = Bins(k, prefix + "result", self.job.record)
        self.local = Bins(k, prefix + "bins", self.job.states, target.slots)
        self.bins = parameter(prefix + "bin_count")
        self.first_bin = GROUP_ID % parameter(prefix + "partials") * self.bins

    @abstractmethod
    def prepare(self, reader: RowReader) -> None: ...

    @abstractmethod
    def take(self, row: Mapping[Value, Value]) -> None: ...

    def flush(self) -> None:  # noqa: B027, since only registers need it
        """Once the thread has seen all its rows."""

    @abstractmethod
    def fold(self) -> None:
        """Once the workgroup has."""


class _InWorkgroup(_Sink):
    """Reading the planes bounds the speed. A single group is summed in registers first."""

    def __init__(self, k: Builder, target: Target) -> None:
        super().__init__(k, target)
        self._copies = parameter(target.prefix + "copies")
        self._copy = k.local_id & self._copies - 1
        self._registers: dict[State, Registers] = {}
        with k.loop(k.local_id, self.bins * self._copies, k.group_size) as slot:
            self.local.clear(slot)

    def prepare(self, reader: RowReader) -> None:
        self.k.compute(self._copy)
        if self.job.bin is None:
            self._registers = {state: Registers(self.k, state, of_rows=True) for state in self.job.states}

    def take(self, row: Mapping[Value, Value]) -> None:
        if self.job.bin is None:
            _update(self.k, self.job, row, lambda state, operand: self._registers[state].update(operand))
        else:
            _update(self.k, self.job, row, self.local.updater(row[self.job.bin] * self._copies + self._copy))

    def flush(self) -> None:
        for state, registers in self._registers.items():
            self.local.update(state, self._copy, registers.total())

    def fold(self) -> None:
        k, copies = self.k, self._copies
        with k.loop(k.local_id, self.bins, k.group_size) as bin_:
            # Neighbouring threads start at different copies, which are in different banks.
            at = self.first_bin + bin_
            _fold(
                k, self.local, lambda turn: bin_ * copies + (turn + bin_ & copies - 1), (0, copies, 1), self.result, at
            )


class _InPlace(_Sink):
    """Adds each row to the result itself. The cache's rate of atomics bounds it.

    Atomics on one cell take turns, so a common key would stall the device. Each thread therefore
    draws one of its rows first, and the bins so drawn get one of the slots, a power of two, in
    workgroup memory. If the rows are sorted, those are the few bins that this workgroup meets.
    """

    def __init__(self, k: Builder, target: Target) -> None:
        super().__init__(k, target)
        assert target.job.bin is not None
        self._bin, self._slots = target.job.bin, target.slots
        self._tags = Memory(target.prefix + "tags", U32, atomic=True, length=target.slots)
        self._multiplier = (k.group_id * 2 + 1) * GOLDEN  # each workgroup has other bins collide
        k.compute(self.first_bin, self._multiplier)
        with k.loop(k.local_id, target.slots, k.group_size) as slot:
            k.store(self._tags, slot, constant(0))
            self.local.clear(slot)

    def _slot_of(self, bin_: Value) -> Value:
        return bin_ * self._multiplier >> 33 - self._slots.bit_length()

    def prepare(self, reader: RowReader) -> None:
        k = self.k
        drawn = reader.row(k, drawn_row(k, reader.tile_size))
        with k.when(drawn[self.job.keep]):
            k.claim(self._tags, self._slot_of(drawn[self._bin]), drawn[self._bin] + 1)
        k.barrier()

    def take(self, row: Mapping[Value, Value]) -> None:
        k, bin_ = self.k, row[self._bin]
        is_local = k.load(self._tags, self._slot_of(bin_)).eq(bin_ + 1)
        with k.when(is_local):
            _update(k, self.job, row, self.local.updater(self._slot_of(bin_)))
        with k.when(~is_local):
            _update(k, self.job, row, self.result.updater(self.first_bin + bin_))

    def fold(self) -> None:
        k = self.k
        with k.loop(k.local_id, self._slots, k.group_size) as slot:
            tag = k.load(self._tags, slot)
            with k.when(tag.ne(0)):
                _fold(k, self.local, lambda _: slot, (0, constant(1), 1), self.result, self.first_bin + tag - 1)


@lru_cache(maxsize=256)
def reduce_rows(targets: tuple[Target, ...], group_size: int) -> Scan:
    """Read each row once, and add it to every target whose filter keeps it."""
    k = Builder("reduce_in_workgroup" if all(each.in_workgroup for each in targets) else "reduce_in_place", group_size)
    cells = sum((2 - each.in_workgroup) * state.cells() for each in targets for state in each.job.states)
    reader = RowReader([value for each in targets for value in each.job.expressions()], _UPDATE_WORK * cells)
    sinks = [_InWorkgroup(k, each) if each.in_workgroup else _InPlace(k, each) for each in targets]
    k.barrier()
    for sink in sinks:
        sink.prepare(reader)
    _scan(k, reader, sinks)
    for sink in sinks:
        sink.flush()
    k.barrier()
    for sink in sinks:
        sink.fold()
    return Scan(k.finish(), reader.tile_size, reader.bits_per_row)


@lru_cache(maxsize=256)
def merge_partials(states: tuple[State, ...], record: tuple[State, ...], group_size: int) -> Kernel:
    """Fold the buffer "partial" into "result". `lanes` threads share each bin's partials."""
    k, (bins, partials, lanes) = (
        Builder("merge_partials", group_size),
        map(parameter, ("bin_count", "partials", "lanes")),
    )
    partial, result = Bins(k, "partial", states), Bins(k, "result", record)
    with k.loop(k.global_id, bins * lanes, k.thread_count) as item:
        bin_ = item % bins
        _fold(k, partial, lambda turn: turn * bins + bin_, (item / bins, partials, lanes), result, bin_)
    return k.finish()


def _update(k: Builder, job: Reduction, row: Mapping[Value, Value], update: Update) -> None:
    by_condition: dict[Value, list[State]] = {}
    for state in job.states:
        by_condition.setdefault(state.when, []).append(state)
    for condition, states in by_condition.items():
        with k.when(row[condition]):
            for state in states:
                update(state, [row[word] for word in state.operand])


def _scan(k: Builder, reader: RowReader, sinks: Sequence[_Sink]) -> None:
    """Hand each row to those that keep it: whole tiles first, with no bounds to check, then the few left over."""

    def visit(row: Mapping[Value, Value]) -> None:
        for sink in sinks:
            job = sink.job
            # Flags are rarely raised, so their operands are left inside their branches.
            common = [value for each in job.states for value in (each.when, *(each.operand if each.op != "or" else ()))]
            with k.when(row[job.keep]):
                k.compute(*(row[value] for value in (*common, *([] if job.bin is None else [job.bin]))))
                sink.take(row)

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
