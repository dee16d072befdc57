"""Rewrites 64-bit integers as pairs of 32-bit words, the low one first."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from gpukit.shader.functions import Function
from gpukit.shader.ir import Kernel
from gpukit.shader.longhand import divide_64, high_product
from gpukit.shader.rewrite import Parts, Rewriter
from gpukit.shader.types import I32, I64, U32, U64, Type
from gpukit.shader.values import Value, constant, parameter, rebuilt


def _word_names(name: str) -> tuple[str, str]:
    return f"{name}_word0", f"{name}_word1"


def split_arguments(kernel: Kernel, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A kernel's arguments, and those that it takes once its parameters are pairs."""
    words = dict(arguments)
    for name in (value.attribute for value in kernel.parameters if value.type is U64):
        low, high = _word_names(name)
        words[high], words[low] = divmod(int(arguments[name]), 1 << 32)
    return words


def _high(x: Parts, of: Type) -> Value:
    """The high word, which has the number's sign."""
    return x[1].bitcast(I32 if of.kind == "i" else U32)


def _extension(word: Value) -> Value:
    return (word >> 31).bits() if word.type is I32 else constant(0)


def _shift_left(x: Parts, by: Value) -> Parts:
    near, within = (by & 32).eq(0), by & 31
    crossing = within.ne(0).select(x[0] >> (-within & 31), 0)
    low, high = x[0] << within, x[1] << within | crossing
    return near.select(low, 0), near.select(high, low)


def _shift_right(x: Parts, by: Value, of: Type) -> Parts:
    near, within = (by & 32).eq(0), by & 31
    crossing = within.ne(0).select(x[1] << (-within & 31), 0)
    low, high = x[0] >> within | crossing, (_high(x, of) >> within).bits()
    return near.select(low, high), near.select(high, _extension(_high(x, of)))


@cache
def _division() -> Function:
    return Function.traced("soft_div_u64", divide_64, U64, U64)


def _quotient(a: Value, b: Value) -> Value:
    (size,) = _division()(*((x < 0).select(-x, x).bits() for x in (a, b)))
    return ((a ^ b) < 0).select(-size, size).bitcast(a.type)


# Each takes its operands' words, and their type.
_ON_WORDS: dict[str, Callable[[Parts, Parts, Type], Parts]] = {
    "add": lambda a, b, _: (a[0] + b[0], a[1] + b[1] + (a[0] + b[0] < a[0]).cast(U32)),
    "sub": lambda a, b, _: (a[0] - b[0], a[1] - b[1] - (a[0] < b[0]).cast(U32)),
    "mul": lambda a, b, _: (a[0] * b[0], high_product(a[0], b[0]) + a[0] * b[1] + a[1] * b[0]),
    "shl": lambda a, by, _: _shift_left(a, by[0]),
    "shr": lambda a, by, of: _shift_right(a, by[0], of),
    "eq": lambda a, b, _: (a[0].eq(b[0]) & a[1].eq(b[1]),),
    "lt": lambda a, b, of: ((_high(a, of) < _high(b, of)) | a[1].eq(b[1]) & (a[0] < b[0]),),
}
# Each is written with other 64-bit operations, which are rewritten in turn.
_DERIVED: dict[str, Callable[[Value, Value], Value]] = {
    "le": lambda a, b: ~(b < a),
    "min": lambda a, b: (a < b).select(a, b),
    "max": lambda a, b: (a < b).select(b, a),
    "div": _quotient,
    "rem": lambda a, b: a - a / b * b,
}


class WordPairs(Rewriter):
    """For a kernel that has no floats."""

    layouts = {I64: (U32, 2), U64: (U32, 2)}

    def expression(self, value: Value, *operands: Parts) -> Parts:
        match value.op, operands:
            case "constant", _:
                return constant(value.attribute), constant(value.attribute >> 32)
            case "parameter", _:
                return tuple(map(parameter, _word_names(value.attribute)))
            case "cast", [(narrow,)]:
                return narrow.cast(U32), _extension(narrow)
            case "cast" | "bitcast", [words]:
                return words if value.type.bits == 64 else (words[0].bitcast(value.type),)
            case "select", [(condition,), chosen, otherwise]:
                return tuple(map(condition.select, chosen, otherwise))
            case "and" | "or" | "xor" | "not", _:
                return tuple(rebuilt(value, *words) for words in zip(*operands, strict=True))
            case op, [a, b] if op in _ON_WORDS:
                return _ON_WORDS[op](a, b, value.args[0].type)
        return self.parts(_DERIVED[value.op](*value.args))
