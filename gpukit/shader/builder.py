"""Traces Python into a kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from gpukit.shader.ir import GROUP_COUNT, GROUP_ID, LEAVES, LOCAL_ID, Kernel, Memory, Statement, features, statements
from gpukit.shader.types import U32, Type
from gpukit.shader.values import TRUE, Operand, Value, constant, node, walk
from gpukit.shader.verify import verify


class Builder:
    """Collects statements. A pure value is computed where a statement first needs it."""

    local_id, group_id, group_count = LOCAL_ID, GROUP_ID, GROUP_COUNT

    def __init__(self, name: str, group_size: int, label: str = "") -> None:
        self.name, self.group_size, self.label = name, group_size, label
        self.origin = ""  # given to the statements that follow
        self.global_id = GROUP_ID * group_size + LOCAL_ID
        self.thread_count = GROUP_COUNT * group_size
        self._block: list[Statement] = []
        self._placed: dict[Value, None] = {}
        self._numbers = count()

    def compute(self, *values: Value) -> None:
        """Evaluate here, so that the branches that follow share the work."""
        for value in walk(values, self._placed):
            if value.op not in LEAVES and value.op != "local":
                self._placed[value] = None
                self._block.append(Statement("let", value, value.args, origin=self.origin))

    def variable(self, initial: Value) -> "Variable":
        return Variable(self, self.define("declare", initial.type, initial))

    def load(self, memory: Memory, index: Value) -> Value:
        return self.define("load", memory.type, index, memory=memory)

    def store(self, memory: Memory, index: Value, value: Value) -> None:
        self.emit("store", None, index, value, memory=memory)

    def atomic(self, op: str, memory: Memory, index: Value, value: Value) -> None:
        """Combine a cell with a value by "add", "min", "max" or "or"."""
        self.emit(f"atomic_{op}", None, index, value, memory=memory)

    def fetch_add(self, memory: Memory, index: Value, value: Value) -> Value:
        return self.define("atomic_add", memory.type, index, value, memory=memory)

    def claim(self, memory: Memory, index: Value, value: Value) -> Value:
        """Store a value if the cell is zero. Gives what the cell held."""
        return self.define("atomic_claim", memory.type, index, value, memory=memory)

    def peek(self, memory: Memory, index: Value) -> Value:
        """Read a cell that other threads may be updating atomically."""
        return self.define("atomic_load", memory.type, index, memory=memory)

    def barrier(self) -> None:
        """Wait for the workgroup, and see what it wrote to workgroup memory."""
        self.emit("barrier", None)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition is TRUE:
            yield
        else:
            with self._nested("when", None, condition):
                yield

    @contextmanager
    def repeat(self, going: "Variable") -> Iterator[None]:
        """Run the block for as long as a Boolean variable is true."""
        with self._nested("while", None, going.slot):
            yield

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = node("local", U32, (), next(self._numbers))
        bounds = (bound if isinstance(bound, Value) else constant(bound) for bound in (start, stop, step))
        with self._nested("loop", counter, *bounds):
            yield counter

    def define(self, op: str, result: Type, *args: Value, memory: Memory | None = None) -> Value:
        value = node("local", result, (), next(self._numbers))
        self.emit(op, value, *args, memory=memory)
        return value

    def emit(self, op: str, result: Value | None, *args: Value, memory: Memory | None = None) -> None:
        self.compute(*args)
        self._block.append(Statement(op, result, args, memory, origin=self.origin))

    @contextmanager
    def _nested(self, op: str, result: Value | None, *args: Value) -> Iterator[None]:
        self.compute(*args)
        outer, placed = self._block, len(self._placed)
        self._block = []
        yield
        outer.append(Statement(op, result, args, None, tuple(self._block)))
        self._block = outer
        while len(self._placed) > placed:
            self._placed.popitem()

    def finish(self) -> Kernel:
        """The verified kernel. It takes just the parameters and buffers that it uses."""
        steps = list(statements(self._block))
        values = dict.fromkeys(value for step in steps for value in (*step.args, step.result) if value is not None)
        memories = dict.fromkeys(step.memory for step in steps if step.memory)
        wide_atomics = any(memory.atomic and memory.type.bits == 64 for memory in memories)
        kernel = Kernel(
            self.name,
            self.group_size,
            parameters=tuple(value for value in values if value.op == "parameter"),
            inputs=tuple(dict.fromkeys(value.attribute for value in values if value.op == "read")),
            outputs=tuple(memory for memory in memories if memory.length is None),
            shared=tuple(memory for memory in memories if memory.length is not None),
            features=features(values) | ({"atomic64"} if wide_atomics else set()),
            body=tuple(self._block),
            label=self.label,
        )
        verify(kernel)
        return kernel


@dataclass(frozen=True)
class Variable:
    """A mutable register of one thread."""

    builder: Builder
    slot: Value

    def get(self) -> Value:
        return self.builder.define("get", self.slot.type, self.slot)

    def set(self, value: Value) -> None:
        self.builder.emit("assign", self.slot, value)
