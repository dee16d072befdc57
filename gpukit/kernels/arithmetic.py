"""Arithmetic that is defined for every operand, and the same on every device."""

from collections.abc import Callable
from typing import NamedTuple

from gpukit.kernels import floats, words
from gpukit.shader.values import FALSE, Value, constant


def wrap(x: Value, bits: int) -> Value:
    """Overflow as an integer of 8 or 16 bits would."""
    spare = x.type.bits - bits
    return x << spare >> spare if spare else x


def absolute(x: Value) -> Value:
    """MIN wraps."""
    if x.type.kind == "u":
        return x
    sign = x >> x.type.bits - 1
    return (x ^ sign) - sign


def truncated_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Quotient toward zero, and remainder. MIN / -1 wraps; a zero divisor gives some number."""
    if a.type.kind == "u":
        quotient = a / b.max(1)
    else:
        negates = b.eq(-1)
        quotient = negates.select(-a, a / (negates | b.eq(0)).select(constant(1, b.type), b))
    return quotient, a - quotient * b


def floored_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """As Python's `divmod`."""
    quotient, remainder = truncated_divmod(a, b)
    if a.type.kind == "u":
        return quotient, remainder
    overshot = remainder.ne(0) & ((remainder ^ b) < 0)
    return quotient - overshot.cast(a.type), remainder + overshot.select(b, 0)


def reciprocal(divisor: int, bits: int) -> tuple[int, int]:
    """The multiplier and the shift for `floored_quotient`. The divisor is positive, as a signed number."""
    shift = (divisor - 1).bit_length()
    return -(-(1 << bits - 1 + shift) // divisor), shift


def floored_quotient(a: Value, multiplier: Value, shift: Value, *, may_be_negative: bool) -> Value:
    """Divides a signed number by multiplying, after Granlund and Montgomery. No GPU divides integers in hardware."""
    sign = a >> a.type.bits - 1 if may_be_negative else constant(0, a.type)  # a // d is ~(~a // d)
    factor = words.split_words((a ^ sign).bits() << 1)
    high = words.multiply(factor, words.split_words(multiplier), 2 * len(factor))[len(factor) :]
    return ((high[0] if len(high) == 1 else words.join_words(*high)) >> shift).bitcast(a.type) ^ sign


class Fraction(NamedTuple):
    """What rounding asks about a quotient and its floor."""

    negative: Value
    odd: Value  # of the floor
    inexact: Value
    half_or_more: Value
    more_than_half: Value


# For each way to round: whether it gives one more than the floor.
ROUNDS_UP: dict[str, Callable[[Fraction], Value]] = {
    "floor": lambda _: FALSE,
    "ceil": lambda x: x.inexact,
    "to_zero": lambda x: x.inexact & x.negative,
    "half_to_even": lambda x: x.more_than_half | x.half_or_more & x.odd,
    "half_away_from_zero": lambda x: x.more_than_half | x.half_or_more & ~x.negative,
}


def rounded_quotient(a: Value, b: Value, floor: Value, mode: str) -> Value:
    """`a / b` for a positive `b`, given its floor."""
    rest = a - floor * b
    fraction = Fraction(floor < 0, (floor & 1).ne(0), rest.ne(0), rest >= b - rest, rest > b - rest)
    return floor + ROUNDS_UP[mode](fraction).cast(floor.type)


def nearest_whole(x: Value, *, ties_to_even: bool = True) -> Value:
    """A float rounded to a whole number, with its sign kept. Otherwise ties go away from zero."""
    half, size = constant(0.5, x.type), floats.magnitude(x).bitcast(x.type)
    whole = size.floor()
    fraction = (size - whole).bits()
    is_odd = (whole * half).floor().bits().ne((whole * half).bits())
    up = (fraction > half.bits()) | fraction.eq(half.bits()) & is_odd if ties_to_even else fraction >= half.bits()
    rounded = up.select(whole + 1, whole)
    return floats.is_finite(x).select(floats.is_negative(x).select(-rounded, rounded), x)
