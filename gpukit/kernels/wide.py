"""Comparison, division and rounding of integers that are lists of words."""

from functools import reduce

from gpukit.kernels import words
from gpukit.kernels.arithmetic import ROUNDS_UP, Fraction
from gpukit.kernels.words import ZERO, Words
from gpukit.shader.types import F64, U32, U64
from gpukit.shader.values import Value, constant


def is_zero(a: Words) -> Value:
    return reduce(Value.__or__, a).eq(0)


def compare(a: Words, b: Words) -> tuple[Value, Value]:
    """Whether a >= b, and whether a > b. Their difference must fit the length, with its sign."""
    difference = words.subtract(a, b)
    at_least = ~words.is_negative(difference)
    return at_least, at_least & ~is_zero(difference)


def divide(a: Words, b: Words, quotient_words: int) -> tuple[list[Value], list[Value]]:
    """The unsigned quotient and remainder, by long division. Both operands leave their top bit clear.

    A Float64 estimates each word of the quotient. It errs low, so the remainder never turns negative,
    and what it misses goes to the next word.
    """
    length, rest = len(a), list(a)
    inverse = constant(1 - 2.0**-46, F64) / words.to_float(b)
    quotient = [ZERO] * length
    for at in reversed(range(quotient_words)):
        digit = words.split_words((words.to_float(rest) * inverse * constant(2.0 ** (-32 * at), F64)).cast(U64))
        rest[at:] = words.subtract(rest[at:], words.multiply(digit, b, length - at))
        quotient[at:] = words.add(quotient[at:], words.extended(digit, length - at))
    short, _ = compare(rest, b)
    rest = words.subtract(rest, [short.select(word, 0) for word in b])
    return words.add(quotient, [ZERO] * length, short.cast(U32)), rest


def rounded_quotient(a: Words, b: Words, quotient_words: int, mode: str) -> list[Value]:
    """`a / b` for a signed `a` and a positive `b`, of one length."""
    negative = words.is_negative(a)
    sign = -negative.cast(U32)  # a // b is ~(~a // b)
    quotient, rest = divide([word ^ sign for word in a], b, quotient_words)
    floor = [word ^ sign for word in quotient]
    rest = words.add([word ^ sign for word in rest], [word & sign for word in b])
    fraction = Fraction(negative, (floor[0] & 1).ne(0), ~is_zero(rest), *compare(rest, words.subtract(b, rest)))
    return words.add(floor, [ZERO] * len(floor), ROUNDS_UP[mode](fraction).cast(U32))


def nearest_float(a: Words) -> Value:
    """The Float64 nearest to an unsigned number of three words or more."""
    window, scale, dropped = list(a[:3]), constant(1.0, F64), ZERO
    for at in range(1, len(a) - 2):  # the window ends at the highest word that is not zero
        dropped |= a[at - 1]
        is_used, moved = a[at + 2].ne(0), [a[at] | dropped.min(1), a[at + 1], a[at + 2]]
        window = [is_used.select(new, old) for new, old in zip(moved, window, strict=True)]
        scale = is_used.select(constant(2.0 ** (32 * at), F64), scale)
    # Each half is exact, so only their sum rounds.
    high, low = words.join_words(window[1], window[2]) >> 16, words.join_words(window[0], window[1] & 0xFFFF)
    return (high.cast(F64) * constant(2.0**48, F64) + low.cast(F64)) * scale
