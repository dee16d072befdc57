"""Arrays as a user's kernel sees them. No access is made before its index is checked."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import mul
from typing import Any, NamedTuple, Never

import numpy as np

from gpukit.kernels.custom.lines import user_line
from gpukit.kernels.custom.numbers import Number, Operand, as_value, natural_type, register_type, stored_value
from gpukit.kernels.custom.trace import Check, Trace
from gpukit.kernels.vector_numbers import from_words
from gpukit.shader.ir import Memory
from gpukit.shader.types import BOOL, I32, U32
from gpukit.shader.values import TRUE, Value, constant

type Index = Operand | tuple[Operand, ...]


class Cells(NamedTuple):
    """Where an array's items are: in one memory, or in several if one binding cannot hold them."""

    memories: Sequence[Memory]
    per_memory: int = 0


class KernelArray:
    """A `gpukit.Array`, or workgroup memory. It takes one integer index for each dimension."""

    def __init__(self, trace: Trace, label: str, dtype: np.dtype[Any], shape: Sequence[Value], cells: Cells) -> None:
        self._trace, self._label, self._lengths, self._cells = trace, label, shape, cells
        self._type = register_type(dtype)
        self.dtype = dtype
        self.shape = tuple(Number(trace, length.cast(I32), is_weak=True) for length in shape)
        self.size = Number(trace, reduce(mul, shape, constant(1)).cast(I32), is_weak=True)

    def __repr__(self) -> str:
        return f"<array {self._label} of {self.dtype} in a kernel>"

    def __iter__(self) -> Never:
        raise TypeError(f"the length of {self._label} is not known while tracing: use {self._label}.size and k.loop")

    __len__ = __iter__

    def __getitem__(self, index: Index) -> Number:
        k, per_word = self._trace, max(1, 4 // self.dtype.itemsize)
        item = k.variable(constant(0, self._cells.memories[0].type))
        for memory, place in self._reach(index):
            cell = k.load(memory, place / per_word)
            bits = 8 * self.dtype.itemsize
            item.set(cell >> place % per_word * bits & (1 << bits) - 1 if per_word > 1 else cell)
        if per_word == 1:
            return Number(k, item.get())
        (widened,) = from_words([item.get()], self.dtype)
        return Number(k, widened.ne(0) if self._type is BOOL else widened.cast(I32))

    def __setitem__(self, index: Index, item: Operand) -> None:
        value = self._stored(item)
        for memory, place in self._reach(index):
            self._trace.store(memory, place, value)

    def atomic_add(self, index: Index, item: Operand) -> Number:
        """Add to an item, and give what it held just before."""
        value, old = self._atomic_operand(item), self._trace.variable(constant(0, self._type))
        for memory, place in self._reach(index):
            old.set(self._trace.fetch_add(memory, place, value))
        return Number(self._trace, old.get())

    def atomic_min(self, index: Index, item: Operand) -> None:
        self._atomic("min", index, item)

    def atomic_max(self, index: Index, item: Operand) -> None:
        self._atomic("max", index, item)

    def atomic_or(self, index: Index, item: Operand) -> None:
        self._atomic("or", index, item)

    def _atomic(self, op: str, index: Index, item: Operand) -> None:
        value = self._atomic_operand(item)
        for memory, place in self._reach(index):
            self._trace.atomic(op, memory, place, value)

    def _atomic_operand(self, item: Operand) -> Value:
        if self.dtype.kind == "f":
            raise TypeError(
                f"atomics take integers, and {self._label} holds {self.dtype}; scale the numbers to integers, "
                "or add them up in workgroup memory and write one sum for each workgroup"
            )
        return self._stored(item)

    def _stored(self, item: Operand) -> Value:
        if self.dtype.itemsize < 4:
            raise TypeError(f"a kernel writes items of 32 or 64 bits, and {self._label} holds {self.dtype}")
        return stored_value(item, self._type, self._label)

    def _reach(self, index: Index) -> Iterator[tuple[Memory, Value]]:
        """Each memory and the place in it. The caller's loop body is traced for the threads that may go there."""
        k, (memories, per_memory) = self._trace, self._cells
        k.origin = user_line()
        is_inside, flat = self._checked(index if isinstance(index, tuple) else (index,))
        for at, memory in enumerate(memories):
            place = flat - at * per_memory
            with k.when(is_inside & (place < per_memory) if per_memory else is_inside):
                yield memory, place

    def _checked(self, indices: tuple[Operand, ...]) -> tuple[Value, Value]:
        """Whether the item exists, and its number in row-major order."""
        if len(indices) != len(self._lengths):
            raise TypeError(f"{self._label} takes {len(self._lengths)} indices, one a dimension, not {len(indices)}")
        k, all_inside, flat = self._trace, TRUE, constant(0)
        for axis, (index, length) in enumerate(zip(indices, self._lengths, strict=True)):
            if (of := natural_type(index)).kind not in "iu":
                raise TypeError(f"an index of {self._label} must be an integer, not {of.numpy}")
            value = as_value(index, of)
            is_inside = value.bits() < length.cast(value.bits().type)  # a negative index has large bits
            if is_inside is not TRUE:
                check = Check(k.origin, self._label, axis if len(indices) > 1 else None, of.kind == "i")
                k.fault_if(~is_inside, check, value, length)
            all_inside, flat = all_inside & is_inside, flat * length + value.cast(U32)
        return all_inside, flat
