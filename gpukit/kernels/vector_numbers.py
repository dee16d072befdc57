"""NumPy's numbers in a kernel: their arithmetic, and the arrays that hold them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from gpukit.backends.array import Array
from gpukit.backends.device import Buffer
from gpukit.kernels.rows import unpack
from gpukit.kernels.words import join_words
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import F32, F64, I32, SIGNED, U32, UNSIGNED, Type
from gpukit.shader.values import TRUE, Value, constant, read

type DType = np.dtype[Any]
# One register, or the two of a complex number. Several numbers may be laid end to end and added at once.
type Number = tuple[Value, ...]

# The most workgroups that WebGPU dispatches. Kernels stride over whatever is left.
MAX_GROUPS = 65_535
# Every device has workgroups of this size.
GROUP_SIZE = 128


def groups_for(threads: int) -> int:
    return min(-(-threads // GROUP_SIZE), MAX_GROUPS)


def registers(dtype: DType) -> tuple[Type, ...]:
    """Narrow integers and Booleans take a word, and wrap when they are stored."""
    count = 2 if dtype.kind == "c" else 1
    types = {32: F32, 64: F64} if dtype.kind in "fc" else SIGNED if dtype.kind == "i" else UNSIGNED
    return (types[max(32, 8 * dtype.itemsize // count)],) * count


def zero(dtype: DType) -> Number:
    return tuple(constant(0, each) for each in registers(dtype))


def from_words(words: Sequence[Value], dtype: DType) -> Number:
    """The number with these bits. One narrower than a word has zeros above it."""
    register, spare = registers(dtype)[0], max(0, 32 - 8 * dtype.itemsize)
    if dtype.kind == "b":
        return (words[0].min(1),)
    if dtype.kind == "i" and spare:
        return ((words[0] << spare).bitcast(I32) >> spare,)
    if register.bits == 64:
        words = [join_words(*pair) for pair in batched(words, 2)]
    return tuple(word.bitcast(register) for word in words)


def promote(number: Number, dtype: DType) -> Number:
    padded = (*number, constant(0))
    return tuple(part.cast(register) for part, register in zip(padded, registers(dtype), strict=False))


def add(a: Number, b: Number, dtype: DType) -> Number:
    return tuple(x | y if dtype.kind == "b" else x + y for x, y in zip(a, b, strict=True))


def multiply(a: Number, b: Number, dtype: DType) -> Number:
    if dtype.kind == "c":
        return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
    return (a[0] * b[0],)


def select(condition: Value, chosen: Number, otherwise: Number) -> Number:
    return tuple(condition.select(x, y) for x, y in zip(chosen, otherwise, strict=True))


class Dense(NamedTuple):
    """How a kernel addresses an `Array`, which takes several buffers if one binding cannot hold it."""

    buffers: tuple[str, ...]
    dtype: DType
    per_buffer: int = 0

    @staticmethod
    def of(name: str, array: Array) -> "Dense":
        count = len(array.buffers)
        return _dense(name, array.dtype, count, array.buffers[0].nbytes if count > 1 else 0)

    def bind(self, array: Array) -> dict[str, Buffer]:
        return dict(zip(self.buffers, array.buffers, strict=True))

    def words(self, index: Value) -> Number:
        found: Number = ()
        for name, is_inside, place in self._places(index):
            at, size = is_inside.select(place, 0), self.dtype.itemsize
            words = tuple(unpack(name, 8 * size, at) if size < 4 else read(name, at, size // 4))
            found = select(is_inside, words, found) if found else words
        return found

    def load(self, index: Value) -> Number:
        return from_words(self.words(index), self.dtype)

    def store(self, k: Builder, index: Value, number: Number) -> None:
        """An item may be stored once only."""
        bits = 8 * self.dtype.itemsize
        for name, is_inside, place in self._places(index):
            with k.when(is_inside):
                if bits < 32:
                    field = (number[0].bits() & (1 << bits) - 1) << (place % (32 // bits) * bits)
                    k.atomic("or", Memory(name, U32, atomic=True), place / (32 // bits), field)
                else:
                    for at, part in enumerate(number):
                        k.store(Memory(name, part.bits().type, atomic=False), place * len(number) + at, part.bits())

    def _places(self, index: Value) -> list[tuple[str, Value, Value]]:
        places = [(name, index - at * self.per_buffer) for at, name in enumerate(self.buffers)]
        return [(name, place < self.per_buffer if self.per_buffer else TRUE, place) for name, place in places]


@lru_cache(maxsize=1024)
def _dense(name: str, dtype: DType, count: int, nbytes: int) -> Dense:
    return Dense(tuple(f"{name}_{at}" for at in range(count)), dtype, nbytes // dtype.itemsize)


class Total:
    """A running sum in a thread's registers."""

    def __init__(self, k: Builder, initial: Number) -> None:
        self._parts = [k.variable(part) for part in initial]

    def get(self) -> Number:
        return tuple(part.get() for part in self._parts)

    def set(self, number: Number) -> None:
        for part, value in zip(self._parts, number, strict=True):
            part.set(value)


class Cells:
    """Workgroup memory for `length` numbers shaped like `sample`."""

    def __init__(self, k: Builder, name: str, sample: Number, length: int) -> None:
        self._k = k
        self._parts = [Memory(f"{name}_{at}", part.type, False, length) for at, part in enumerate(sample)]

    def load(self, index: Value) -> Number:
        return tuple(self._k.load(part, index) for part in self._parts)

    def store(self, index: Value, number: Number) -> None:
        for part, value in zip(self._parts, number, strict=True):
            self._k.store(part, index, value)


def workgroup_sum(k: Builder, number: Number, dtype: DType) -> Number:
    """The sum over a workgroup, in its first thread. It is a fixed tree, so it gives the same bits on every run."""
    cells = Cells(k, "tree", number, k.group_size)
    cells.store(k.local_id, number)
    for distance in (k.group_size >> step for step in range(1, k.group_size.bit_length())):
        k.barrier()
        with k.when(k.local_id < distance):
            cells.store(k.local_id, add(cells.load(k.local_id), cells.load(k.local_id + distance), dtype))
    return cells.load(k.local_id)
