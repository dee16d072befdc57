"""Circular functions of Float64, for arguments of any size."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.typing import NDArray

from gpukit.kernels import floats, words
from gpukit.kernels.elementary import (
    ONE,
    ZERO,
    Pair,
    as_pair,
    below,
    exact_product,
    exact_sum,
    number,
    polynomial,
    size,
    special,
    sqrt,
    with_sign,
)
from gpukit.shader.types import F64, I32
from gpukit.shader.values import Value, constant

# A Float64 comes within 2 ** -61 of a quarter turn, and has 53 bits. Six words leave over 60 beyond those.
_WORDS = 6
_LEAST_EXPONENT = 1022  # biased; below it no angle needs reducing
_SINE = [Fraction((-1) ** n, math.factorial(2 * n + 1)) for n in range(1, 9)]
_COSINE = [Fraction((-1) ** n, math.factorial(2 * n)) for n in range(2, 10)]
_ARCTANGENT = [Fraction((-1) ** n, 2 * n + 1) for n in range(1, 26)]


@cache
def _pi() -> Fraction:
    """To 1,250 bits, by Machin's formula."""
    one = 1 << 1280
    fifth, other = (sum((-1) ** n * (one // (x ** (2 * n + 1) * (2 * n + 1))) for n in range(280)) for x in (5, 239))
    return Fraction(16 * fifth - 4 * other, one)


@cache
def turns_table() -> NDArray[np.uint32]:
    """For each exponent, the fraction of a turn in one unit of the last place."""
    top = int(2 ** (2047 - 1075 + 32 * _WORDS) / (2 * _pi()))
    entries = ((top >> 2047 - exponent) % 2 ** (32 * _WORDS) for exponent in range(_LEAST_EXPONENT, 2048))
    return np.frombuffer(b"".join(entry.to_bytes(4 * _WORDS, "little") for entry in entries), np.uint32)


def _reduced(x: Value, table: Callable[[Value], Value]) -> tuple[Value, Pair]:
    """The nearest quarter turn to |x|, and the angle from there, in the manner of Payne and Hanek."""
    row = (floats.exponent(x).max(_LEAST_EXPONENT) - _LEAST_EXPONENT) * _WORDS
    significand = words.split_words(x.bits() & (1 << 52) - 1 | 1 << 52)
    *lower, top = words.multiply(significand, [table(row + at) for at in range(_WORDS)], _WORDS)
    quarters = top + (1 << 29) >> 30
    turns, rest = (top - (quarters << 30)).bitcast(I32).cast(F64) * number(2.0**-32), ZERO
    for place in (1, 2, 3):
        turns, lost = exact_sum(turns, lower[-place].cast(F64) * number(2.0 ** (-32 * place - 32)))
        rest += lost
    full, full_rest = as_pair(2 * _pi(), 50)
    angle, angle_rest = exact_product(turns, full)
    angle, angle_rest = exact_sum(angle, angle_rest + turns * full_rest + rest * full)
    is_small = below(x, math.pi / 4)
    return (~is_small).select(quarters, 0), (is_small.select(size(x), angle), is_small.select(ZERO, angle_rest))


def sine_and_cosine(x: Value, table: Callable[[Value], Value]) -> Pair:
    """`table` reads `turns_table`."""
    quarters, (r, rest) = _reduced(x, table)
    square = r * r
    half = square * number(0.5)
    first = ONE - half
    sine = r + (r * square * polynomial(square, _SINE) + rest * first)
    cosine = first + (ONE - first - half + (square * square * polynomial(square, _COSINE) - r * rest))
    is_odd, is_undefined = (quarters & 1).ne(0), ~floats.is_finite(x)
    return (
        special(
            is_undefined, math.nan, with_sign(is_odd.select(cosine, sine), (quarters >= 2) ^ floats.is_negative(x))
        ),
        special(is_undefined, math.nan, with_sign(is_odd.select(sine, cosine), (quarters + 1 & 2).ne(0))),
    )


def arctan2(y: Value, x: Value) -> Value:
    """Some eighths of a turn, plus or minus the arctangent of a ratio of at most a half."""
    rise, run = floats.magnitude(y), floats.magnitude(x)
    ratio = rise.eq(run).select(rise.ne(0).cast(F64), rise.min(run).bitcast(F64) / rise.max(run).bitcast(F64))
    is_large, is_steep, is_behind = ~below(ratio, 0.5), rise > run, floats.is_negative(x)
    t = is_large.select((ratio - ONE) / (ratio + ONE), ratio)
    rest = with_sign(t + t * (t * t) * polynomial(t * t, _ARCTANGENT), is_steep ^ is_behind)
    eighths = is_large.cast(I32)
    eighths = is_steep.select(constant(2, I32) - eighths, eighths)
    eighths = is_behind.select(constant(4, I32) - eighths, eighths).cast(F64)
    eighth, eighth_rest = as_pair(_pi() / 4, 50)
    angle = with_sign(eighths * eighth + (rest + eighths * eighth_rest), floats.is_negative(y))
    return special(floats.is_nan(x) | floats.is_nan(y), math.nan, angle)


def _other_side(x: Value) -> Value:
    """Of a right triangle whose hypotenuse is one."""
    return sqrt(below(x, 0.7).select(ONE - x * x, (ONE - x) * (ONE + x)))


def arctan(x: Value) -> Value:
    return arctan2(x, ONE)


def arcsin(x: Value) -> Value:
    return arctan2(x, _other_side(x))


def arccos(x: Value) -> Value:
    return arctan2(_other_side(x), x)
