"""Pure expressions.

A `Value` belongs to no kernel until a builder places it, so it can be put together anywhere.
Equal expressions are one object: that removes common subexpressions, and lets a value serve as
a cache key at the cost of a pointer.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gpukit.shader.types import BOOL, COMPARISONS, U32, UNSIGNED, WORDS, Type, evaluate

type Operand = Value | int


class Value:
    """An operation on other values. `==` is identity: compare in a kernel with `eq` and `ne`."""

    __slots__ = ("__weakref__", "args", "attribute", "op", "type")
    op: str
    type: Type
    args: tuple[Value, ...]
    attribute: Any

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known while tracing: use `when` or `select`")

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __mod__(self, other: Operand) -> Value:
        return apply("rem", self, other)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __lshift__(self, by: Operand) -> Value:
        return apply("shl", self, _as_value(by, U32))

    def __rshift__(self, by: Operand) -> Value:
        return apply("shr", self, _as_value(by, U32))

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", _as_value(other, self.type), self)

    def __ge__(self, other: Operand) -> Value:
        return apply("le", _as_value(other, self.type), self)

    def __invert__(self) -> Value:
        return self.args[0] if self.op == "not" else _folded("not", self.type, self)

    def __neg__(self) -> Value:
        if self.type.kind == "f":
            return (self.bits() ^ (1 << (self.type.bits - 1))).bitcast(self.type)
        return constant(0, self.type) - self

    def eq(self, other: Operand) -> Value:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Value:
        return ~self.eq(other)

    def min(self, other: Operand) -> Value:
        return apply("min", self, other)

    def max(self, other: Operand) -> Value:
        return apply("max", self, other)

    def floor(self) -> Value:
        return _folded("floor", self.type, self)

    def trunc(self) -> Value:
        return _folded("trunc", self.type, self)

    def sqrt(self) -> Value:
        return _folded("sqrt", self.type, self)

    def popcount(self) -> Value:
        return _folded("popcount", self.type, self)

    def leading_zeros(self) -> Value:
        return _folded("leading_zeros", self.type, self)

    def cast(self, to: Type) -> Value:
        """Convert as C does: integers wrap or extend their sign, floats round or truncate."""
        return self if self.type is to else _folded("cast", to, self)

    def bitcast(self, to: Type) -> Value:
        source = self.args[0] if self.op == "bitcast" else self
        return source if source.type is to else _folded("bitcast", to, source)

    def bits(self) -> Value:
        """The same bits as an unsigned integer."""
        return self.bitcast(UNSIGNED[self.type.bits])

    def select(self, chosen: Value, otherwise: Operand) -> Value:
        """`chosen` where this is true. Both sides are evaluated."""
        other = _as_value(otherwise, chosen.type)
        if self is TRUE or chosen is other:
            return chosen
        return other if self is FALSE else node("select", chosen.type, (self, chosen, other))


_interned: WeakValueDictionary[Hashable, Value] = WeakValueDictionary()


def node(op: str, result: Type, args: tuple[Value, ...] = (), attribute: Hashable = None) -> Value:
    key = (op, result, args, attribute)
    value = _interned.get(key)
    if value is None:
        value = Value()
        value.op, value.type, value.args, value.attribute = key
        _interned[key] = value
    return value


def bit_pattern(number: float, of: Type) -> int:
    """A number's bits as an unsigned integer. Integers wrap."""
    if of.kind == "f":
        return int(of.numpy.type(number).view(UNSIGNED[of.bits].numpy))
    return int(number) & ((1 << of.bits) - 1)


def constant(number: float, of: Type = U32) -> Value:
    return node("constant", of, (), bit_pattern(number, of))


def scalar(value: Value) -> Any:
    """The NumPy scalar that a constant holds."""
    if value.type is BOOL:
        return np.bool_(value.attribute)
    return UNSIGNED[value.type.bits].numpy.type(value.attribute).view(value.type.numpy)


TRUE, FALSE = constant(1, BOOL), constant(0, BOOL)


def parameter(name: str, of: Type = U32) -> Value:
    """A scalar that is given, as its `bit_pattern`, at each launch."""
    if of is BOOL:
        return parameter(name).ne(0)
    return node("parameter", UNSIGNED[of.bits], (), name).bitcast(of)


def read(buffer: str, index: Value, count: int = 1) -> list[Value]:
    """The `index`th run of 1, 2 or 4 words in a read-only buffer, fetched by one load."""
    return lanes(node("read", WORDS[count], (index,), buffer))


def lanes(value: Value) -> list[Value]:
    """The words of a vector. Any other value is its own only lane."""
    if value.type.kind != "v":
        return [value]
    return [node("lane", U32, (value,), lane) for lane in range(value.type.bits // 32)]


def _as_value(operand: Operand, of: Type) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, of)


def _folded(op: str, result: Type, *args: Value) -> Value:
    if args[0].op == "constant" and args[-1].op == "constant":
        with np.errstate(all="ignore"):
            return constant(evaluate(op, result, *map(scalar, args)), result)
    return node(op, result, args)


_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor"})
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1, "and": -1}
_ABSORBING = {"mul": 0, "and": 0, "or": -1}


def apply(op: str, left: Value, right: Operand) -> Value:
    """A binary operation, less the work that constants make needless."""
    right = _as_value(right, left.type)
    if left.type.kind != "f" and (left.type is right.type or op in ("shl", "shr")):
        if left.op == "constant" and op in _COMMUTATIVE:
            left, right = right, left
        if right.op == "constant":
            if op in _NEUTRAL and right.attribute == bit_pattern(_NEUTRAL[op], right.type):
                return left
            if op in _ABSORBING and right.attribute == bit_pattern(_ABSORBING[op], right.type):
                return right
            if op == "lt" and left.type.kind == "u" and right.attribute == 0:
                return FALSE
        elif left is right and op in ("and", "or"):
            return left
        elif left is right and op == "lt":
            return FALSE
        elif left.op == "constant" and left.attribute == 0 and op in ("shl", "shr"):
            return left
    return _folded(op, BOOL if op in COMPARISONS else left.type, left, right)


def rebuilt(value: Value, *args: Value) -> Value:
    """The same operation on other operands, folded where they are constants."""
    if not args or value.op in ("read", "lane"):
        return node(value.op, value.type, args, value.attribute)
    if value.op == "select":
        return Value.select(*args)
    if len(args) == 2:
        return apply(value.op, *args)
    return _folded(value.op, value.type if value.op in ("cast", "bitcast") else args[0].type, *args)


def walk(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """The roots and all they depend on, operands first. It does not descend into `known`."""
    order: dict[Value, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order[value] = None
        elif value not in order and value not in known:
            stack.append((value, True))
            stack.extend((arg, False) for arg in reversed(value.args))
    return list(order)


def substitute(order: Iterable[Value], leaves: Mapping[Value, Value]) -> dict[Value, Value]:
    """What each value of a `walk` becomes when some leaves are replaced."""
    new = dict(leaves)
    for value in order:
        if value not in new:
            new[value] = node(value.op, value.type, tuple(new[arg] for arg in value.args), value.attribute)
    return new
