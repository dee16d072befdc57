"""Partial states: integers that start at zero, and combine by add, max or or in any order.

A sum is a run of 32-bit words, one more than its addend has, so that 2**32 rows cannot overflow
it. Carries pass between words explicitly, which needs only 32-bit atomics.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from gpukit.kernels.words import extended
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import I32, I64, U32, U64
from gpukit.shader.values import TRUE, Value, constant


class State(NamedTuple):
    """What each row contributes to one state."""

    op: str  # "add", "max" or "or"
    when: Value  # rows where this is false contribute nothing
    # For "add", 32-bit words, lowest first; an I32 last word makes the addend signed.
    # Otherwise one U32 or, for "max", one U64.
    operand: tuple[Value, ...]
    bits: int = 32  # an unsigned addend is below 2**bits

    @property
    def is_wide(self) -> bool:
        return self.operand[0].type is U64

    def cells(self, *, in_workgroup: bool = False) -> int:
        """The cells that hold it. A workgroup sees at most 2**24 rows, and a table 2**32."""
        fits_one = self.op != "add" or self.bits <= (8 if in_workgroup else 1)
        return 1 if fits_one else len(self.operand) + 1


type Update = Callable[[State, Sequence[Value]], None]


def count(when: Value) -> State:
    return State("add", when, (constant(1),), bits=1)


@dataclass(frozen=True)
class Layout:
    """Where each state sits among a bin's 32-bit cells, or among its 64-bit ones if it is wide."""

    places: dict[State, range]
    narrow: int
    wide: int

    @staticmethod
    def of(states: Sequence[State], *, in_workgroup: bool = False) -> "Layout":
        places: dict[State, range] = {}
        totals = []
        for wide in (False, True):
            chosen = [state for state in states if state.is_wide is wide]
            ends = list(accumulate((state.cells(in_workgroup=in_workgroup) for state in chosen), initial=0))
            places |= {state: range(ends[at], ends[at + 1]) for at, state in enumerate(chosen)}
            totals.append(ends[-1])
        return Layout(places, *totals)

    @property
    def nbytes(self) -> int:
        return 4 * self.narrow + 8 * self.wide


class Bins:
    """A set of states for each bin, in a buffer or, given a number of `slots`, in workgroup memory.

    A buffer keeps a bin's cells together, in one cache line. Workgroup memory keeps each cell of
    all bins together, so that neighbouring bins fall in different banks.
    """

    def __init__(self, k: Builder, name: str, states: Sequence[State], slots: int | None = None) -> None:
        self.k, self.slots = k, slots
        self.layout = Layout.of(states, in_workgroup=slots is not None)
        self._narrow = Memory(name, U32, atomic=True, length=slots and slots * self.layout.narrow)
        self._wide = Memory(f"{name}_wide", U64, atomic=True, length=slots and slots * self.layout.wide)

    def _cells(self, state: State, at: Value) -> tuple[Memory, list[Value]]:
        memory, stride = (self._wide, self.layout.wide) if state.is_wide else (self._narrow, self.layout.narrow)
        place = self.layout.places[state]
        return memory, [at + cell * self.slots if self.slots else at * stride + cell for cell in place]

    def clear(self, at: Value) -> None:
        for state in self.layout.places:
            memory, cells = self._cells(state, at)
            for cell in cells:
                self.k.store(memory, cell, constant(0, memory.type))

    def load(self, state: State, at: Value) -> list[Value]:
        memory, cells = self._cells(state, at)
        return [self.k.load(memory, cell) for cell in cells]

    def updater(self, at: Value) -> Update:
        return lambda state, operand: self.update(state, at, operand)

    def update(self, state: State, at: Value, operand: Sequence[Value]) -> None:
        k = self.k
        memory, cells = self._cells(state, at)
        if state.op == "add":
            self._add(memory, cells, operand)
            return
        # After the first few rows, nearly every operand changes nothing, and a read costs less.
        value, present = operand[0], k.peek(memory, cells[0])
        with k.when(value > present if state.op == "max" else (value & ~present).ne(0)):
            k.atomic(state.op, memory, cells[0], value)

    def _add(self, memory: Memory, cells: Sequence[Value], operand: Sequence[Value]) -> None:
        """Long addition. The thread whose add wraps a word passes on the carry; zeros are skipped."""
        k, carry = self.k, constant(0)
        for cell, word in zip(cells, extended(operand, len(cells), signed=operand[-1].type is I32), strict=True):
            addend = word + carry
            needed = TRUE if cell is cells[0] and len(operand) == 1 else addend.ne(0)
            if cell is cells[-1]:
                with k.when(needed):
                    k.atomic("add", memory, cell, addend)
            else:
                old = k.variable(constant(0))
                with k.when(needed):
                    old.set(k.fetch_add(memory, cell, addend))
                carry = ((addend < carry) | (old.get() + addend < addend)).cast(U32)


_COMBINE: dict[str, Callable[[Value, Value], Value]] = {"add": Value.__add__, "max": Value.max, "or": Value.__or__}


class Registers:
    """One thread's own copy of a state. Each word of a sum has room to spare, so carries can wait."""

    def __init__(self, k: Builder, state: State, *, of_rows: bool) -> None:
        """It takes the operands of rows, or else whole states."""
        self.state = state
        if state.op != "add":
            types = [state.operand[0].type]
        elif of_rows:
            types = [U32 if state.bits <= 16 else I64] * len(state.operand)
        else:
            types = [*[I64] * (state.cells() - 1), U32]
        self._limbs = [k.variable(constant(0, each)) for each in types]

    def update(self, operand: Sequence[Value]) -> None:
        for limb, word in zip(self._limbs, operand, strict=False):
            limb.set(_COMBINE[self.state.op](limb.get(), word.cast(limb.slot.type)))

    def total(self) -> list[Value]:
        """The state, as an operand for `Bins.update`."""
        limbs = [limb.get() for limb in self._limbs]
        if limbs[0].type is not I64:
            return limbs
        words, carry = [], constant(0, I64)
        for limb in limbs:
            carry += limb.cast(I64)
            words.append(carry.cast(U32))
            carry >>= 32
        return [*words, carry.cast(U32)][: self.state.cells()]
