"""The first argument of a user's kernel: who the thread is, and its control flow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from gpukit.kernels import arithmetic
from gpukit.kernels.custom.arrays import Cells, KernelArray
from gpukit.kernels.custom.lines import user_line
from gpukit.kernels.custom.numbers import Number, Operand, as_value, common_type, exact_type, natural_type, stored_value
from gpukit.kernels.custom.trace import Check, Trace
from gpukit.shader.ir import Memory
from gpukit.shader.types import BOOL, I32, U32
from gpukit.shader.values import Value, constant, parameter

GROUPS = parameter("all_groups")


class Variable:
    """A register of each thread. Read and assign its `value`."""

    __slots__ = ("_block", "_is_guessed", "_register", "_trace", "_type")

    def __init__(self, trace: Trace, initial: Operand, dtype: DTypeLike | None) -> None:
        of, self._is_guessed = natural_type(initial) if dtype is None else exact_type(dtype), dtype is None
        self._trace, self._block, self._type = trace, trace.block, of
        self._register = trace.variable(stored_value(initial, of, "the variable"))

    def __repr__(self) -> str:
        return "<a variable, whose number is its .value>"

    @property
    def value(self) -> Number:
        self._block.require_open("a variable")
        return Number(self._trace, self._register.get())

    @value.setter
    def value(self, number: Operand) -> None:
        self._block.require_open("a variable")
        given, own = natural_type(number), self._type
        if self._is_guessed and given.kind in "iu" and own.kind in "iu" and given.bits > own.bits:
            raise TypeError(f"the variable holds {own.numpy} and was given {given.numpy}; give k.variable a dtype")
        self._register.set(stored_value(number, self._type, "the variable"))


class Thread:
    """What a kernel's function is given first, by convention as `k`.

    Attributes:
        local_id: The thread's number in its workgroup. Like the other numbers here, an Int32.
        group_id: The workgroup's number.
        global_id: `group_id * group_size + local_id`.
        group_count: The workgroups of the dispatch.
        thread_count: `group_count * group_size`.
        group_size: The threads of a workgroup, as a Python integer.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, self._memories = trace, count()
        self.group_size = trace.group_size
        self.local_id = Number(trace, trace.local_id.cast(I32))
        self.group_id = Number(trace, trace.group_id.cast(I32))
        self.global_id = Number(trace, trace.global_id.cast(I32))
        self.group_count = Number(trace, GROUPS.cast(I32))
        self.thread_count = Number(trace, (GROUPS * trace.group_size).cast(I32))

    def variable(self, initial: Operand, dtype: DTypeLike | None = None) -> Variable:
        """A number that blocks and loops can change. Its dtype is by default that of `initial`."""
        return Variable(self._trace, initial, dtype)

    def shared(self, shape: int | tuple[int, ...], dtype: DTypeLike, name: str | None = None) -> KernelArray:
        """Memory that the threads of one workgroup share. It starts undefined. Messages call it `name`."""
        lengths = [whole_number("a length of workgroup memory", each, 1) for each in _as_tuple(shape)]
        if (of := exact_type(dtype)) is BOOL:
            raise TypeError("workgroup memory holds numbers of 32 or 64 bits, not Booleans")
        ours = f"shared{next(self._memories)}"
        memory = Memory(ours, of, atomic=False, length=prod(lengths), label=name or ours)
        return KernelArray(self._trace, memory.label, of.numpy, [constant(each) for each in lengths], Cells([memory]))

    def barrier(self) -> None:
        """Wait for the workgroup, and see what it wrote to workgroup memory. All of its threads must get here."""
        self._trace.origin = user_line()
        self._trace.barrier()

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        """A block for the threads whose condition is true."""
        with self._trace.when(_condition(condition)), self._trace.user_block():
            yield

    @contextmanager
    def loop(self, start: Operand, stop: Operand | None = None, step: Operand = 1) -> Iterator[Number]:
        """A block that runs for each number of `range(start, stop, step)`, or of `range(start)`."""
        k, origin = self._trace, user_line()
        bounds = (0, start, step) if stop is None else (start, stop, step)
        if (of := common_type(*bounds)).kind not in "iu":
            raise TypeError(f"the bounds of a loop must be integers, not {of.numpy}")
        if not isinstance(step, Number) and step == 0:
            raise ValueError("the step of a loop must not be zero")
        first, last, stride = (as_value(bound, of) for bound in bounds)
        turns, taken = _turns(first, last, stride), k.variable(constant(0))
        with k.loop(0, turns) as turn:
            with k.user_block():
                yield Number(k, first + turn.cast(of) * stride)
            taken.set(turn + 1)
        k.fault_if(taken.get().ne(turns), Check(origin, None))  # lavapipe ends long loops in silence

    @contextmanager
    def repeat(self, condition: Callable[[], Operand]) -> Iterator[None]:
        """A block that runs for as long as `condition()` is true, or until the thread uses a bad index."""
        if not callable(condition):
            raise TypeError("repeat asks its condition anew each turn, so give it a function: k.repeat(lambda: ...)")
        k, origin = self._trace, user_line()
        going = k.variable(_condition(condition()) & k.is_sound())
        with k.repeat(going):
            with k.user_block():
                yield
            going.set(_condition(condition()) & k.is_sound())
        k.fault_if(going.get(), Check(origin, None))


def whole_number(name: str, number: object, least: int) -> int:
    if isinstance(number, bool) or not isinstance(number, int | np.integer):
        raise TypeError(f"{name} must be a Python integer, not {number!r:.80}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return int(number)


def _as_tuple(shape: object) -> tuple[object, ...]:
    return shape if isinstance(shape, tuple) else (shape,)


def _condition(operand: Operand) -> Value:
    if (of := natural_type(operand)) is not BOOL:
        raise TypeError(f"a condition must be a Boolean, not {of.numpy}; compare it with something")
    return as_value(operand, BOOL)


def _turns(first: Value, last: Value, stride: Value) -> Value:
    """The length of the range, which is counted so that no bound can overflow. A zero stride gives none."""
    rises = stride > 0
    is_empty = ~rises.select(first < last, (last < first) & stride.ne(0))
    span = rises.select(last - first, first - last).bits()
    turns = (span - 1) / arithmetic.absolute(stride).bits().max(1) + 1
    return is_empty.select(constant(0), turns.min(2**32 - 1).cast(U32))
