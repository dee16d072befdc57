"""Floats handled as their bits: tests, order and exact sums.

None of this needs float hardware, and no driver's fast-math can fold it away.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.kernels.states import State
from gpukit.kernels.words import join_words, split_words
from gpukit.shader.types import F32, F64, I32, I64, SIGNED, U32, U64, UNSIGNED, Type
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


def from_rank(ranks: NDArray[Any], of: Type) -> NDArray[Any]:
    sign = UNSIGNED[of.bits].numpy.type(_sign_bit(of))
    return np.where(ranks & sign, ranks ^ sign, ~ranks).view(of.numpy)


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
        fraction_bits, field = _FRACTION_BITS[x.type], _exponent_field(x)
        # Taking all but one from the exponent field leaves the implicit bit in its place.
        *low, top_word = split_words(x)
        top_word = (top_word & 0x7FFFFFFF) - (field.max(1) - 1) * (1 << fraction_bits % 32)
        significand = join_words(low[0], top_word) if low else top_word.cast(U64)
        # One product applies the sign and aligns the bits, on a GPU's multiplier, which is otherwise idle.
        align = 1 << 62 - fraction_bits
        signed = significand.bitcast(I64) * is_negative(x).select(constant(-align, I64), align)
        drop = top - field.max(1)  # it wraps, to drop everything, if x is above the window
        high = signed >> drop.min(63)
        words: tuple[Value, ...] = (high.cast(U32), (high >> 32).cast(I32))
        if x.type is F64:
            below = (drop < 32).select(signed << constant(32) - drop, signed >> (drop - 32).min(63))
            words = (below.cast(U32), *words)
        misfit = (drop > 32 * len(words) - 2 - fraction_bits) & magnitude(x).ne(0)
        infinity = is_negative(x).select(constant(_NEGATIVE_INFINITY), _POSITIVE_INFINITY)
        special = is_nan(x).select(constant(_POSITIVE_INFINITY | _NEGATIVE_INFINITY), infinity)
        flag = is_finite(x).select((field > top).select(constant(_TOO_LARGE), _TRUNCATED), special)
        return FixedPoint(State("add", when, words), State("or", when & misfit, (flag,)), x.type)

    def finish(
        self, words: NDArray[np.uint32], flags: NDArray[np.uint32], top: Any, rows: int
    ) -> tuple[NDArray[np.float64], bool]:
        """The sums, and whether all are as accurate as their type can show."""
        negative = words[:, -1] >= 1 << 31
        if signed := np.count_nonzero(negative):
            words = np.where(negative[:, None], ~words, words)
        # Each half holds at most 64 bits, so a sum that a Float64 can hold comes out exact.
        low = words[:, :2].view(np.uint64)[:, 0]
        high = words[:, 2] if self.type is F32 else words[:, 2:].view(np.uint64)[:, 0]
        if signed:
            low = low + negative
            high = high + (negative & (low == 0))
        size = high * 2.0**64 + low
        unit = top - (_BIAS[self.type] + 32 * len(self.total.operand) - 2)
        sums = np.ldexp(np.where(negative, -size, size) if signed else size, unit)
        if not np.count_nonzero(flags):
            return sums, True
        infinities = flags & _POSITIVE_INFINITY + _NEGATIVE_INFINITY
        # Truncation loses under a unit a row, which must stay below half of the sum's last place.
        blurred = (flags & _TRUNCATED != 0) & (size < rows * 2.0 ** (_FRACTION_BITS[self.type] + 3))
        accurate = not ((infinities == 0) & (blurred | (flags & _TOO_LARGE != 0))).any()
        return np.where(infinities, np.array([0, np.inf, -np.inf, np.nan])[infinities], sums), accurate
