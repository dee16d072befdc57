"""Whole numbers that never overflow: their bounds decide how many bits the kernel gives them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.kernels import arithmetic, wide, words
from gpukit.query.lowering.terms import Bindings, Operand, Term, fits, machine_type, whole_number
from gpukit.shader.types import F64, I32, I64, U32, UNSIGNED
from gpukit.shader.values import FALSE, TRUE, Value, constant
from gpukit.table.encoding import Encoding

_ROUNDINGS: dict[str, Callable[[Fraction], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "to_zero": math.trunc,
    "half_to_even": round,
    "half_away_from_zero": lambda x: math.trunc(x + Fraction(1 if x > 0 else -1, 2)),
}
_IN_WORDS: dict[Any, Callable[[words.Words, words.Words], list[Value]]] = {
    operator.add: words.add,
    operator.sub: words.subtract,
    operator.mul: lambda a, b: words.multiply(a, b, len(a)),
}


def _length(*bounds: int) -> int:
    """The words that hold these numbers with their signs, and two at least."""
    return max(2, *(max(bound, ~bound).bit_length() // 32 + 1 for bound in bounds))


@dataclass(frozen=True, eq=False)
class Exact:
    """The physical values of a whole, decimal or time operand. It knows nothing of nulls."""

    bindings: Bindings
    low: int
    high: int
    code: Value  # the lowest 64 bits, as an I64
    above: tuple[Value, ...] = ()  # the words past those, if the bounds need any
    is_literal: bool = False

    @staticmethod
    def of(bindings: Bindings, operand: Operand | int) -> Exact:
        if isinstance(operand, Term):
            if operand.upper is not None:
                above = words.split_words(operand.upper)[: _length(operand.low, operand.high) - 2]
                return Exact(bindings, operand.low, operand.high, operand.code, above)
            term = bindings.plain(operand)
            return Exact(bindings, term.low, term.high, term.code.cast(I64), (words.ZERO,) * (term.high >= 2**63))
        number = operand if isinstance(operand, int) else 0 if operand.value is None else whole_number(operand)
        above = tuple(bindings.literal(number >> 32 * at, U32) for at in range(2, _length(number)))
        return Exact(bindings, number, number, bindings.literal(number, I64), above, is_literal=True)

    def term(self, dtype: pl.DataType, valid: Value) -> Term:
        """The values must fit the dtype."""
        if fits(self.low, self.high, dtype):
            return Term(self.code.cast(machine_type(dtype)), valid, Encoding(dtype), self.low, self.high)
        if not (isinstance(dtype, pl.Decimal | pl.Int128) and max(-self.low, self.high) < 10**38):
            raise UnsupportedError(f"a result may be too large for {dtype.base_type()}")
        return Term(self.code, valid, Encoding(dtype), self.low, self.high, upper=self.upper())

    def upper(self) -> Value:
        return words.join_words(*self.in_words(4)[2:]).bitcast(I64)

    def in_words(self, length: int) -> list[Value]:
        """Words that the bounds show to be zero are constants, which cost nothing."""
        own = (*words.split_words(self.code), *self.above)
        if self.low < 0:
            return words.extended(own, length, signed=True)
        return words.extended(own if self.is_literal else own[: -(-self.high.bit_length() // 32) or 1], length)

    def bounded(self, least: int, most: int) -> Exact:
        """The same code, for the rows whose values are known to lie between two numbers."""
        low, high = min(max(self.low, least), most), max(min(self.high, most), least)
        return replace(self, low=low, high=high, above=self.above[: _length(low, high) - 2])

    def within(self, least: int, most: int) -> Value:
        not_below = TRUE if least <= self.low else self.compare(least)[0]
        return not_below & (TRUE if self.high <= most else ~self.compare(most)[1])

    def compare(self, other: Exact | int) -> tuple[Value, Value]:
        """Whether it is at least another number, and whether it is above it."""
        other = self._coerced(other)
        if not (self.above or other.above):
            return self.code >= other.code, self.code > other.code
        length = _length(self.low - other.high, self.high - other.low)
        return wide.compare(self.in_words(length), other.in_words(length))

    def is_negative(self) -> Value:
        if self.low >= 0 and not self.is_literal:
            return FALSE
        return words.is_negative(self.above) if self.above else self.code < 0

    def is_zero(self) -> Value:
        return self.code.eq(0) & (wide.is_zero(self.above) if self.above else TRUE)

    def negated_if(self, condition: Value) -> Exact:
        if condition is FALSE:
            return self
        size = max(-self.low, self.high)
        if _length(size) == 2:
            return Exact(self.bindings, -size, size, condition.select(-self.code, self.code))
        return self.from_words(words.negated_if(condition, self.in_words(_length(size))), -size, size)

    def __abs__(self) -> Exact:
        return self.negated_if(self.is_negative()).bounded(max(self.low, -self.high, 0), max(-self.low, self.high))

    def __neg__(self) -> Exact:
        return self._coerced(0) - self

    def __add__(self, other: Exact | int) -> Exact:
        return self._ring(operator.add, other)

    def __sub__(self, other: Exact | int) -> Exact:
        return self._ring(operator.sub, other)

    def __mul__(self, other: Exact | int) -> Exact:
        return self if other == 1 else self._ring(operator.mul, other)

    def over(self, divisor: Exact | int, mode: str = "floor") -> Exact:
        """The rounded quotient, where the divisor is not zero."""
        if divisor == 1:
            return self
        a, b = self, self._coerced(divisor)
        divisors = [y for y in (b.low, b.high, -1, 1) if y and b.low <= y <= b.high] or [1]
        corners = [_ROUNDINGS[mode](Fraction(x, y)) for x in (a.low, a.high) for y in divisors]
        low, high = min(corners), max(corners)
        if a.is_literal and b.is_literal:
            return self._coerced(low)
        if b.low < 0:
            a, b = (-a, -b) if b.is_literal else (a.negated_if(b.is_negative()), abs(b))
        if a.above or b.above:
            length, digits = _length(a.low, a.high, b.high), -(-max(-low, high, 1).bit_length() // 32)
            return self.from_words(
                wide.rounded_quotient(a.in_words(length), b.in_words(length), digits, mode), low, high
            )
        of = I32 if max(~a.low, a.high, b.high) < 2**31 else I64
        x, y = a.code.cast(of), b.code.cast(of)
        if b.is_literal:
            magic = zip(arithmetic.reciprocal(max(b.low, 1), of.bits), (UNSIGNED[of.bits], U32), strict=True)
            by = (self.bindings.literal(*each, owner=(x, b.low, role)) for role, each in enumerate(magic))
            floor = arithmetic.floored_quotient(x, *by, may_be_negative=a.low < 0)
        else:
            floor, _ = arithmetic.floored_divmod(x, y)
        return Exact(self.bindings, low, high, arithmetic.rounded_quotient(x, y, floor, mode).cast(I64))

    def modulo(self, divisor: Exact | int, mode: str = "floor") -> Exact:
        """What the quotient leaves, rounded down or to zero."""
        b = self._coerced(divisor)
        rest, most = self - self.over(b, mode) * b, max(-b.low, b.high, 1) - 1
        if mode == "to_zero":
            return rest.bounded(max(-most, min(self.low, 0)), min(most, max(self.high, 0)))
        if b.is_literal and b.low > 0 and self.low // b.low == self.high // b.low:
            return rest.bounded(self.low % b.low, self.high % b.low)
        return rest.bounded(min(b.low + 1, 0), max(b.high - 1, 0))

    def nearest_float(self, divisor: int) -> Value:
        """The Float64 nearest to its quotient by a positive number."""
        spare = (divisor.bit_length() + 55 + 31) // 32  # words of fraction, which leave 55 bits of the least quotient
        size = abs(self)
        length = _length(size.high) + spare
        scaled = [words.ZERO] * spare + size.in_words(length - spare)
        digits = -(-((size.high << 32 * spare) // divisor).bit_length() // 32)
        quotient, rest = wide.divide(scaled, self._coerced(divisor).in_words(length), digits)
        quotient[0] |= (~wide.is_zero(rest)).cast(U32)
        result = wide.nearest_float(quotient) * constant(2.0 ** (-32 * spare), F64)
        return self.is_negative().select(-result, result)

    def _coerced(self, other: Exact | int) -> Exact:
        return other if isinstance(other, Exact) else Exact.of(self.bindings, other)

    def from_words(self, parts: words.Words, low: int, high: int) -> Exact:
        above = words.extended(parts, _length(low, high), signed=True)[2:]
        return Exact(self.bindings, low, high, words.join_words(*parts[:2]).bitcast(I64), tuple(above))

    def _ring(self, op: Callable[[Any, Any], Any], operand: Exact | int) -> Exact:
        other = self._coerced(operand)
        corners = [op(x, y) for x in (self.low, self.high) for y in (other.low, other.high)]
        if self.is_literal and other.is_literal:
            return self._coerced(corners[0])
        if (length := _length(*corners)) == 2:
            return Exact(self.bindings, min(corners), max(corners), op(self.code, other.code))
        return self.from_words(_IN_WORDS[op](self.in_words(length), other.in_words(length)), min(corners), max(corners))
