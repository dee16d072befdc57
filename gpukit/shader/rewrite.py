"""Copies a kernel, with the values of some types each replaced by one or more of another type."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import ClassVar

from gpukit.shader.builder import Builder, Variable
from gpukit.shader.functions import Function
from gpukit.shader.ir import Kernel, Memory, Statement
from gpukit.shader.types import Type
from gpukit.shader.values import Value, rebuilt, walk

type Parts = tuple[Value, ...]


class Rewriter(ABC):
    """A pass says what its types become and how to compute on them. Variables and memory follow."""

    layouts: ClassVar[Mapping[Type, tuple[Type, int]]]  # the type of the parts, and how many they are

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._k = kernel, Builder(kernel.name, kernel.group_size, kernel.label)
        self._parts: dict[Value, Parts] = {}

    def rewritten(self) -> Kernel:
        self._block(self._kernel.body)
        return self._k.finish()

    @abstractmethod
    def expression(self, value: Value, *operands: Parts) -> Parts:
        """The parts of a pure value that has or takes one of the replaced types."""

    def parts(self, root: Value) -> Parts:
        """What stands for a value of the old kernel, or for an expression of such values."""
        for value in walk([root], self._parts):
            operands = [self._parts[arg] for arg in value.args]
            if value.op == "call":
                name, parameters, results = value.attribute
                function = Function(name, self._all_parts(parameters), self._all_parts(results))
                self._parts[value] = function(*self._all_parts(value.args))
            elif any(each.type in self.layouts for each in (value, *value.args)):
                self._parts[value] = self.expression(value, *operands)
            else:
                self._parts[value] = (rebuilt(value, *(operand for (operand,) in operands)),)
        return self._parts[root]

    def _all_parts(self, values: Iterable[Value]) -> Parts:
        return tuple(part for value in values for part in self.parts(value))

    def _block(self, body: Iterable[Statement]) -> None:
        k = self._k
        for step in body:
            args, k.origin = self._all_parts(step.args), step.origin
            match step:
                case Statement(memory=Memory() as memory):
                    self._access(step, memory, *args)
                case Statement("let", Value() as result):
                    k.compute(*self.parts(result))
                case Statement("declare" | "get", Value() as result):
                    self._parts[result] = tuple(k.define(step.op, part.type, part) for part in args)
                case Statement("assign", Value() as variable):
                    for slot, part in zip(self._parts[variable], args, strict=True):
                        k.emit("assign", slot, part)
                case Statement("loop", Value() as result):
                    with k.loop(*args) as counter:
                        self._parts[result] = (counter,)
                        self._block(step.body)
                case Statement("when" | "while"):
                    with k.when(*args) if step.op == "when" else k.repeat(Variable(k, *args)):
                        self._block(step.body)
                case _:
                    k.emit(step.op, None)

    def _access(self, step: Statement, memory: Memory, index: Value, *stored: Value) -> None:
        """The parts of a cell are neighbours, so that a buffer holds the same bytes as before."""
        of, count = self.layouts.get(memory.type, (memory.type, 1))
        memory = replace(memory, type=of, length=memory.length and memory.length * count)
        accesses = [(index * count + at, *stored[at : at + 1]) for at in range(count)]
        if step.result is None:
            for args in accesses:
                self._k.emit(step.op, None, *args, memory=memory)
        else:
            self._parts[step.result] = tuple(self._k.define(step.op, of, *args, memory=memory) for args in accesses)
