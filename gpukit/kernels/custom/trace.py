"""A builder that knows which line of the user's Python it is on, and that has faults reported."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukit.errors import KernelError
from gpukit.kernels.custom.lines import jumps_out, user_line
from gpukit.kernels.words import extended, split_words
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel, Memory, Statement, statements
from gpukit.shader.types import U32
from gpukit.shader.values import Value, constant, parameter

# One thread that faulted leaves its check's number, its own, the index in two words, and the bound.
FAULT, FAULT_BYTES = Memory("fault", U32, atomic=True), 20
# A dispatch of more workgroups than one launch takes is made in several.
FIRST_GROUP = parameter("first_group")


@dataclass
class Block:
    """The kernel's body, or that of a `with`. What is made in one can be used only until it ends."""

    is_open: bool = True

    def require_open(self, what: str) -> None:
        if not self.is_open:
            raise KernelError(
                f"{what} is used after the `with` block that made it; "
                f"to carry a value out of a block, make a k.variable before it\n  {user_line()}"
            )


class Check(NamedTuple):
    """A fault that a kernel looks out for."""

    origin: str
    array: str | None  # none for a loop that the driver ended
    axis: int | None = None  # none if the array has only one
    is_signed: bool = False

    def describe(self, words: NDArray[np.uint32]) -> str:
        thread, bound = words[1], words[4]
        if self.array is None:
            what = f"the driver cut a loop of thread {thread} short; give each thread less to do"
        else:
            index = int.from_bytes(words[2:4].tobytes(), "little", signed=self.is_signed)
            axis = self.array if self.axis is None else f"axis {self.axis} of {self.array}"
            what = f"out of bounds: thread {thread} used index {index} in {axis}, which has length {bound}"
        return f"{what}\n  {self.origin}"


class Trace(Builder):
    """A thread keeps its first fault in registers and carries on, so that it still meets every barrier."""

    def __init__(self, label: str, group_size: int) -> None:
        super().__init__("user_kernel", group_size, label)
        self.group_id = FIRST_GROUP + Builder.group_id
        self.global_id = self.group_id * group_size + self.local_id
        self.block = Block()
        self.checks: list[Check] = []
        self._fault = [self.variable(constant(0)) for _ in range(4)]

    @contextmanager
    def user_block(self) -> Iterator[None]:
        outer, start, origin = self.block, len(self._block), user_line()
        if jumps_out():
            raise KernelError(
                "`return`, `break` and `continue` cannot leave a `with` block, since they act while the function is "
                f"traced; put the rest under k.when, or use k.repeat\n  {origin}"
            )
        self.block = Block()
        yield
        self.block.is_open, self.block = False, outer
        if len(self._block) == start:
            raise KernelError(
                "a `with` block does nothing on the device. Assigning to a Python name acts while the function "
                f"is traced; use a k.variable\n  {origin}"
            )

    def is_sound(self) -> Value:
        """Whether this thread has had no fault yet."""
        return self._fault[0].get().eq(0)

    def fault_if(self, condition: Value, check: Check, index: Value | None = None, bound: Value | None = None) -> None:
        self.checks.append(check)
        details = [] if index is None or bound is None else [*_two_words(index), bound]
        with self.when(condition), self.when(self.is_sound()):
            for register, word in zip(self._fault, [constant(len(self.checks)), *details], strict=False):
                register.set(word)

    def finish(self) -> Kernel:
        self.origin, self.block.is_open = "", False
        with self.when(~self.is_sound()):
            number, *details = (register.get() for register in self._fault)
            with self.when(self.claim(FAULT, constant(0), number).eq(0)):
                for at, word in enumerate([self.global_id, *details], 1):
                    self.store(FAULT, constant(at), word)
        atomic = {step.memory for step in statements(self._block) if step.op.startswith("atomic")}
        self._block = [_declared_atomic(step, atomic) for step in self._block]
        return super().finish()


def _two_words(index: Value) -> list[Value]:
    return extended(split_words(index), 2, signed=index.type.kind == "i")


def _declared_atomic(step: Statement, atomic: set[Memory | None]) -> Statement:
    """WGSL declares memory as atomic or not, which is known only once all of its uses are."""
    memory = replace(step.memory, atomic=True) if step.memory and step.memory in atomic else step.memory
    return replace(step, memory=memory, body=tuple(_declared_atomic(each, atomic) for each in step.body))
