"""A kernel: structured statements over values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpukit.shader.types import F32, U32, Type
from gpukit.shader.values import Value, node

LOCAL_ID = node("builtin", U32, (), "local_id")
GROUP_ID = node("builtin", U32, (), "group_id")
GROUP_COUNT = node("builtin", U32, (), "group_count")

# Values that need no statement to define them.
LEAVES = frozenset({"constant", "parameter", "builtin"})


@dataclass(frozen=True)
class Memory:
    """Writable cells: a buffer that is bound at launch or, given a length, workgroup memory."""

    name: str
    type: Type
    atomic: bool
    length: int | None = None
    label: str = ""  # what messages call it, if not its name. Labels and origins never enter source


@dataclass(frozen=True, slots=True)
class Statement:
    """One step of a kernel.

    | op | result | args | other |
    |---|---|---|---|
    | let | a pure value | its operands | |
    | declare, assign | the variable | the new value | |
    | get | a copy | the variable | |
    | load, atomic_load | the cell | index | memory |
    | store, atomic_min, atomic_max, atomic_or | | index, value | memory |
    | atomic_add | the old cell, or none | index, value | memory |
    | atomic_claim | the old cell | index, value to store if that is zero | memory |
    | when | | condition | body |
    | while | | a Boolean variable | body |
    | loop | the counter | start, stop, step | body |
    | barrier | | | |
    """

    op: str
    result: Value | None = None
    args: tuple[Value, ...] = ()
    memory: Memory | None = None
    body: tuple[Statement, ...] = ()
    origin: str = ""  # the line of a user's Python that it was traced from


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    group_size: int
    parameters: tuple[Value, ...]
    inputs: tuple[str, ...]  # read-only buffers of words
    outputs: tuple[Memory, ...]
    shared: tuple[Memory, ...]
    features: frozenset[str]  # of "int64", "float32", "float64" and "atomic64"
    body: tuple[Statement, ...]
    streamed: frozenset[str] = frozenset()  # a hint: these inputs are read once, so caches need not keep them
    label: str = ""  # what messages call it, if not its name

    @property
    def buffers(self) -> tuple[str, ...]:
        return (*self.inputs, *(memory.name for memory in self.outputs))

    @property
    def shared_bytes(self) -> int:
        return sum((memory.length or 0) * memory.type.bits // 8 for memory in self.shared)


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones included."""
    for statement in body:
        yield statement
        yield from statements(statement.body)


def features(values: Iterable[Value]) -> frozenset[str]:
    """The optional device features that these values need."""
    needed = set()
    for value in values:
        if value.type.bits == 64 and value.type.kind != "v":
            needed.add("float64" if value.type.kind == "f" else "int64")
        if value.op not in ("bitcast", "select") and any(each.type is F32 for each in (value, *value.args)):
            needed.add("float32")
    return frozenset(needed)
