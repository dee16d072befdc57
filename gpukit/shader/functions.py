"""Pure code that a shader holds once, however many of its unrolled rows call it."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from gpukit.shader.ir import LEAVES
from gpukit.shader.types import WORDS, Type
from gpukit.shader.values import Value, lanes, node, walk


class Function(NamedTuple):
    name: str
    parameters: tuple[Value, ...]
    results: tuple[Value, ...]  # one value, or two words

    @staticmethod
    def traced(name: str, define: Callable[..., Value], *types: Type) -> "Function":
        parameters = tuple(node("parameter", of, (), f"x{at}") for at, of in enumerate(types))
        return Function(name, parameters, (define(*parameters),))

    @property
    def type(self) -> Type:
        return self.results[0].type if len(self.results) == 1 else WORDS[len(self.results)]

    def __call__(self, *args: Value) -> tuple[Value, ...]:
        return tuple(lanes(node("call", self.type, args, self)))


@cache
def body_of(function: Function) -> tuple[Value, ...]:
    """What it computes, operands first."""
    return tuple(value for value in walk(function.results) if value.op not in LEAVES)
