"""Floats handled as their bits: tests, order and exact sums.

None of this needs float hardware, and no driver's fast-math can fold it away.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.kernels.states import State
from gpukit.kernels.words import Words, join_words, split_words, to_float
from gpukit.shader.types import F32, F64, I32, I64, SIGNED, U32, U64, Type
from gpukit.shader.values import Value, bit_pattern, constant

_FRACTION_BITS = {F32: 23, F64: 52}
_BIAS = {F32: 127, F64: 1023}


def _sign_bit(of: Type) -> int:
    return 1 << of.bits - 1


def magnitude(x: Value) -> Value:
    """The bits without the sign. They order as the absolute value does, NaN last."""
    return x.bits() & _sign_bit(x.type) - 1


def is_nan(x: Value) -> Value:
    return magnitude(x) > bit_pattern(np.inf, x.type)


def is_finite(x: Value) -> Value:
    return magnitude(x) < bit_pattern(np.inf, x.type)


def is_negative(x: Value) -> Value:
    return _top_word(x).bitcast(I32) < 0


def _top_word(x: Value) -> Value:
    return split_words(x)[-1]


def rank(x: Value) -> Value:
    """An unsigned integer that rises with x, from -0.0 to 0.0 too. NaNs lie beyond both infinities."""
    return x.bits() ^ ((x.bitcast(SIGNED[x.type.bits]) >> x.type.bits - 1).bits() | _sign_bit(x.type))


def rank_of(number: float, of: Type) -> int:
    bits = bit_pattern(number, of)
    return bits ^ ((1 << of.bits) - 1 if bits & _sign_bit(of) else _sign_bit(of))


def from_rank(ranks: Value, of: Type) -> Value:
    return (ranks ^ (((~ranks).bitcast(SIGNED[of.bits]) >> of.bits - 1).bits() | _sign_bit(of))).bitcast(of)


def total_order(x: Value) -> Value:
    """A signed integer that orders as Polars does: the zeros are equal, and all NaNs above infinity."""
    size = magnitude(x).min(bit_pattern(np.inf, x.type) + 1).bitcast(SIGNED[x.type.bits])
    return (is_negative(x) & ~is_nan(x)).select(-size, size)


def total_order_of(numbers: NDArray[Any]) -> NDArray[Any]:
    signed = f"i{numbers.itemsize}"
    size: NDArray[Any] = np.minimum(np.abs(numbers).view(signed), np.array(np.inf, numbers.dtype).view(signed) + 1)
    size[numbers < 0] *= -1
    return size


def exponent(x: Value) -> Value:
    """The biased exponent. Subnormals share that of the least normal number."""
    return _exponent_field(x).max(1)


def exponent_of(number: float, of: Type) -> int:
    return max(1, bit_pattern(abs(number), of) >> _FRACTION_BITS[of])


def _exponent_field(x: Value) -> Value:
    return (_top_word(x) & 0x7FFFFFFF) >> _FRACTION_BITS[x.type] % 32


def is_finite_exponent(biased: Value, of: Type) -> Value:
    return biased <= 2 * _BIAS[of]


def or_nan(condition: Value, x: Value) -> Value:
    """x where the condition holds, and NaN elsewhere. No shader language has a literal for it."""
    return condition.select(x.bits(), bit_pattern(np.nan, x.type)).bitcast(x.type)


def times_power_of_two(x: Value, power: Value) -> Value:
    """A Float64 times 2**power, for an I32 within 3,000 of zero. One factor could not span that."""
    third = power / 3
    for part in (third, third, power - third * 2):
        x *= join_words(constant(0), (part + _BIAS[F64]).bits() << 20).bitcast(F64)
    return x


def _aligned(x: Value) -> Value:
    """The significand with its sign, as an I64 whose bit 62 is worth x's exponent."""
    fraction_bits = _FRACTION_BITS[x.type]
    # Taking all but one from the exponent field leaves the implicit bit in its place.
    *low, top_word = split_words(x)
    top_word = (top_word & 0x7FFFFFFF) - (exponent(x) - 1) * (1 << fraction_bits % 32)
    significand = join_words(low[0], top_word) if low else top_word.cast(U64)
    # One product applies the sign and aligns the bits, on a GPU's multiplier, which is otherwise idle.
    align = 1 << 62 - fraction_bits
    return significand.bitcast(I64) * is_negative(x).select(constant(-align, I64), align)


def quantised(x: Value, top: Value) -> Value:
    """x as an I64 whose bit 62 is worth the exponent `top`. Above that, x is dropped."""
    return _aligned(x) >> (top - exponent(x)).min(63)


def unit_of(top: Value, of: Type, bits: int = 64) -> Value:
    """The power of two that the lowest of so many bits is worth, as an I32."""
    return top.bitcast(I32) - (_BIAS[of] + bits - 2)


_POSITIVE_INFINITY, _NEGATIVE_INFINITY, _TOO_LARGE, _TRUNCATED = 1, 2, 4, 8


@dataclass(frozen=True)
class FixedPoint:
    """A float sum as an integer, which is the same in any order of addition.

    Each addend is placed in a window of 96 bits (Float32: 64) whose highest is worth the exponent
    `top`. Values within 42 binary orders of that (Float32: 39) fit whole. Flags tell of the rest.
    """

    total: State
    flags: State
    type: Type

    @staticmethod
    def of(x: Value, when: Value, top: Value) -> "FixedPoint":
        high, drop = quantised(x, top), top - exponent(x)  # it wraps, to drop everything, if x is above the window
        addend: tuple[Value, ...] = (high.cast(U32), (high >> 32).cast(I32))
        if x.type is F64:
            below = (drop < 32).select(_aligned(x) << constant(32) - drop, _aligned(x) >> (drop - 32).min(63))
            addend = (below.cast(U32), *addend)
        misfit = (drop > 32 * len(addend) - 2 - _FRACTION_BITS[x.type]) & magnitude(x).ne(0)
        infinity = is_negative(x).select(constant(_NEGATIVE_INFINITY), _POSITIVE_INFINITY)
        special = is_nan(x).select(constant(_POSITIVE_INFINITY | _NEGATIVE_INFINITY), infinity)
        flag = is_finite(x).select((_exponent_field(x) > top).select(constant(_TOO_LARGE), _TRUNCATED), special)
        return FixedPoint(State("add", when, addend), State("or", when & misfit, (flag,)), x.type)

    def finish(self, total: Words, flags: Value, top: Value) -> Value:
        """The sum, as a Float64."""
        finite = times_power_of_two(to_float(total), unit_of(top, self.type, 32 * len(self.total.operand)))
        infinities = flags & _POSITIVE_INFINITY + _NEGATIVE_INFINITY
        infinite = infinities.eq(_POSITIVE_INFINITY).select(
            constant(bit_pattern(np.inf, F64), U64), bit_pattern(-np.inf, F64)
        )
        either = infinities.eq(0).select(finite.bits(), infinite).bitcast(F64)
        return or_nan(infinities < _POSITIVE_INFINITY + _NEGATIVE_INFINITY, either)

    def is_inaccurate(self, total: Words, flags: Value, rows: Value) -> Value:
        """Truncation loses under a unit a row, which must stay below half of the sum's last place."""
        least = rows.cast(F64) * constant(2.0 ** (_FRACTION_BITS[self.type] + 3), F64)
        blurred = flags.eq(_TRUNCATED) & (magnitude(to_float(total)) < least.bits())
        return blurred | (flags & _TRUNCATED - 1).eq(_TOO_LARGE)
