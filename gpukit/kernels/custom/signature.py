"""What a kernel is compiled for, and what it is given at each launch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpukit.backends.array import Array
from gpukit.kernels.custom.arrays import Cells, KernelArray
from gpukit.kernels.custom.numbers import Number, natural_type, register_type
from gpukit.kernels.custom.trace import Trace
from gpukit.kernels.vector_numbers import Dense
from gpukit.shader.ir import Memory
from gpukit.shader.types import U32, Type
from gpukit.shader.values import bit_pattern, parameter

# Indices and sizes are Int32.
MAX_COUNT = 2**31 - 1


class NumberSlot(NamedTuple):
    name: str
    type: Type
    is_weak: bool

    def traced(self, trace: Trace) -> Number:
        return Number(trace, parameter(self.name, self.type), is_weak=self.is_weak)

    def bind(self, number: float) -> dict[str, Any]:
        return {self.name: bit_pattern(number, self.type)}


class ArraySlot(NamedTuple):
    label: str
    dense: Dense
    lengths: tuple[str, ...]

    def traced(self, trace: Trace) -> KernelArray:
        buffers, dtype, per_buffer = self.dense
        cell = register_type(dtype) if dtype.itemsize >= 4 else U32
        cells = Cells([Memory(name, cell, atomic=False, label=self.label) for name in buffers], per_buffer)
        return KernelArray(trace, self.label, dtype, [parameter(name) for name in self.lengths], cells)

    def bind(self, array: Array) -> dict[str, Any]:
        return self.dense.bind(array) | dict(zip(self.lengths, array.shape, strict=True))


type Slot = NumberSlot | ArraySlot


def slots(arguments: Mapping[str, Any]) -> tuple[Slot, ...]:
    """An array that is given twice has one slot, since compilers assume that buffers do not overlap."""
    found: dict[object, Slot] = {}
    return tuple(
        found.setdefault(argument if isinstance(argument, Array) else at, _slot(at, label, argument))
        for at, (label, argument) in enumerate(arguments.items())
    )


def _slot(at: int, label: str, argument: object) -> Slot:
    if isinstance(argument, int | float | np.bool_ | np.number):
        return NumberSlot(f"number{at}", natural_type(argument), is_weak=not isinstance(argument, np.generic))
    if not isinstance(argument, Array):
        raise TypeError(
            f"{label} must be a number or a gpukit.Array, not {type(argument).__name__}; gpukit.to_device makes one"
        )
    if max(argument.size, *argument.shape, 0) > MAX_COUNT:
        raise ValueError(f"a kernel's array can have at most {MAX_COUNT:,} items, and {label} has {argument.size:,}")
    lengths = tuple(f"array{at}_length{axis}" for axis in range(len(argument.shape)))
    return ArraySlot(label, Dense.of(f"array{at}", argument), lengths)
