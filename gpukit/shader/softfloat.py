"""Rewrites floats as their bits, and IEEE 754 arithmetic as arithmetic on integers.

Results are exact, subnormals included. A NaN does not keep its payload.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from gpukit.shader.functions import Function
from gpukit.shader.longhand import high_product, long_divide, normalised, square_root, top_word
from gpukit.shader.rewrite import Parts, Rewriter
from gpukit.shader.types import BOOL, F32, F64, I32, SIGNED, U32, U64, UNSIGNED, Type
from gpukit.shader.values import FALSE, Value, constant


@dataclass(frozen=True)
class _Format:
    word: Type
    fraction_bits: int
    bias: int

    @property
    def sign(self) -> int:
        return 1 << self.word.bits - 1

    @property
    def top_field(self) -> int:
        """The exponent field of infinities and NaNs."""
        return 2 * self.bias + 1

    @property
    def infinity(self) -> int:
        return self.top_field << self.fraction_bits


_FORMATS = {32: _Format(U32, 23, 127), 64: _Format(U64, 52, 1023)}


class _Float:
    """A float taken apart. If finite, its size is `significand * 2**exponent`."""

    def __init__(self, bits: Value) -> None:
        self.bits, self.width = bits, bits.type.bits
        self.format = of = _FORMATS[self.width]
        self.is_negative, self.magnitude = top_word(bits).bitcast(I32) < 0, bits & of.sign - 1
        self.is_zero, self.is_infinite = self.magnitude.eq(0), self.magnitude.eq(of.infinity)
        self.is_nan = self.magnitude > of.infinity
        self.field = (self.magnitude >> of.fraction_bits).cast(U32)
        # Taking all but one from the exponent field leaves the implicit bit in its place.
        self.significand = self.magnitude - ((self.field.max(1) - 1).cast(of.word) << of.fraction_bits)
        self.exponent = self.field.max(1).bitcast(I32) - (of.bias + of.fraction_bits)
        self.is_below_one = self.field < of.bias

    def normalised(self) -> tuple[Value, Value]:
        """The significand with its top bit set, and the exponent that goes with that."""
        significand, shift = normalised(self.significand)
        return significand, self.exponent - shift.bitcast(I32)


def _sticky(kept: Value, is_inexact: Value) -> Value:
    """The lowest bit stands for all that was lost below it, which is enough to break a tie."""
    return kept | is_inexact.cast(kept.type)


def _shift_right(x: Value, by: Value) -> Value:
    by = by.bits().min(x.type.bits - 1)
    return _sticky(x >> by, (x >> by << by).ne(x))


def _rounded(
    of: _Format,
    negative: Value,
    significand: Value,
    exponent: Value,
    *,
    zero: Value,
    infinite: Value = FALSE,
    nan: Value = FALSE,
) -> Value:
    """The float nearest to `significand * 2**exponent`, ties to even, unless a flag says what it is."""
    width = max(significand.type.bits, of.word.bits)
    significand, shift = normalised(significand.cast(UNSIGNED[width]))
    field = exponent - shift.bitcast(I32) + (width - 1 + of.bias)
    significand = _shift_right(significand, field.max(1) - field)  # a subnormal has fewer bits
    spare = width - 1 - of.fraction_bits
    kept, rest = significand >> spare, significand & (1 << spare) - 1
    up = (rest | kept & 1) > 1 << spare - 1
    # The implicit bit adds one to the field, and so does a carry out of the fraction.
    size = ((field.max(1) - 1).bits().cast(of.word) << of.fraction_bits) + kept.cast(of.word) + up.cast(of.word)
    size = (infinite | (field >= of.top_field)).select(constant(of.infinity, of.word), size)
    bits = (~zero).select(size, 0) | negative.cast(of.word) << of.word.bits - 1
    return (~nan).select(bits, of.infinity | 1 << of.fraction_bits - 1)


def _add(a: _Float, b: _Float) -> Value:
    swap = a.magnitude < b.magnitude
    large, small = _Float(swap.select(b.bits, a.bits)), _Float(swap.select(a.bits, b.bits))
    guard = a.width - 2 - a.format.fraction_bits  # all but one bit, which a carry takes
    x, y = large.significand << guard, _shift_right(small.significand << guard, large.exponent - small.exponent)
    opposed = a.is_negative ^ b.is_negative
    total = opposed.select(x - y, x + y)
    negative = large.is_negative & ~(opposed & total.eq(0))
    nan = large.is_nan | small.is_infinite & opposed
    exponent = large.exponent - guard
    return _rounded(a.format, negative, total, exponent, zero=total.eq(0), infinite=large.is_infinite, nan=nan)


def _multiply(a: _Float, b: _Float) -> Value:
    (x, p), (y, q) = a.normalised(), b.normalised()
    product = _sticky(high_product(x, y), (x * y).ne(0))
    return _scaled(a, b, product, p + q + a.width, a.is_zero | b.is_zero, a.is_infinite | b.is_infinite)


def _divide(a: _Float, b: _Float) -> Value:
    (x, p), (y, q) = a.normalised(), b.normalised()
    quotient, remainder = long_divide(x >> 1, constant(0, x.type), y)
    quotient = _sticky(quotient, remainder.ne(0))
    return _scaled(a, b, quotient, p - q - (a.width - 1), a.is_zero | b.is_infinite, a.is_infinite | b.is_zero)


def _scaled(a: _Float, b: _Float, significand: Value, exponent: Value, zero: Value, infinite: Value) -> Value:
    """A product or quotient. It is NaN if one operand makes it zero and the other infinite."""
    negative, nan = a.is_negative ^ b.is_negative, a.is_nan | b.is_nan | zero & infinite
    return _rounded(a.format, negative, significand, exponent, zero=zero, infinite=infinite, nan=nan)


def _sqrt(a: _Float) -> Value:
    (x, p), bits = a.normalised(), a.format.fraction_bits + 3
    odd = p & 1
    root, remainder = square_root(x >> odd.bits(), bits)
    root, exponent = _sticky(root, remainder.ne(0)), ((p + odd) >> 1) + (a.width // 2 - bits)
    nan = a.is_nan | a.is_negative & ~a.is_zero
    return _rounded(a.format, a.is_negative, root, exponent, zero=a.is_zero, infinite=a.is_infinite, nan=nan)


def _whole(a: _Float, away_from_zero: Value) -> Value:
    of = a.format
    below_unit = (constant(1, of.word) << (-a.exponent).max(0).min(of.fraction_bits).bits()) - 1
    whole = (a.bits + away_from_zero.select(below_unit, 0)) & ~below_unit
    one = (away_from_zero & ~a.is_zero).select(constant(of.bias << of.fraction_bits, of.word), 0)
    return a.is_below_one.select(a.bits & of.sign | one, whole)


def _order(a: _Float) -> Value:
    return a.is_negative.select(-a.magnitude, a.magnitude).bitcast(SIGNED[a.width])


def _from_integer(x: Value, to: _Format) -> Value:
    x = x.cast(U32) if x.type is BOOL else x
    return _rounded(to, x < 0, (x < 0).select(-x, x).bits(), constant(0, I32), zero=x.eq(0))


def _to_integer(a: _Float, to: Type) -> Value:
    width = max(a.width, to.bits)
    spare = width - 1 - a.format.fraction_bits
    size = a.significand.cast(UNSIGNED[width]) << spare >> (-a.exponent + spare).bits().min(width - 1)
    return (~a.is_below_one).select(a.is_negative.select(-size, size), 0).cast(to)


def _cast(x: Value, source: Type, to: Type) -> Value:
    if source.kind != "f":
        return _from_integer(x, _FORMATS[to.bits])
    a = _Float(x)
    if to.kind != "f":
        return _to_integer(a, to)
    flags = {"zero": a.is_zero, "infinite": a.is_infinite, "nan": a.is_nan}
    return _rounded(_FORMATS[to.bits], a.is_negative, a.significand, a.exponent, **flags)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _Float(b.bits ^ b.format.sign)),
    "mul": _multiply,
    "div": _divide,
    "sqrt": _sqrt,
    "floor": lambda a: _whole(a, a.is_negative),
    "trunc": lambda a: _whole(a, FALSE),
    "lt": lambda a, b: _order(a) < _order(b),
    "le": lambda a, b: _order(a) <= _order(b),
}


@cache
def _function(op: str, source: Type, result: Type, *operands: Type) -> Function:
    if op == "cast":
        return Function.traced(f"soft_{source}_to_{result}", lambda x: _cast(x, source, result), *operands)
    return Function.traced(f"soft_{op}_{source}", lambda *bits: _OPERATIONS[op](*map(_Float, bits)), *operands)


class SoftFloats(Rewriter):
    layouts = {F32: (U32, 1), F64: (U64, 1)}

    def expression(self, value: Value, *operands: Parts) -> Parts:
        args = [operand for (operand,) in operands]
        match value.op:
            case "constant":
                return (value.bits(),)
            case "bitcast":
                return (args[0].bits() if value.type.kind == "f" else args[0].bitcast(value.type),)
            case "select":
                return (Value.select(*args),)
        return _function(value.op, value.args[0].type, value.type, *(arg.type for arg in args))(*args)
