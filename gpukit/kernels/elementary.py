"""Exponentials and logarithms of Float64, from the four basic operations.

WGSL's own are garbage at this width. Where one rounding would cost too much, a number is a pair:
its nearest float and the rest. So a result that a float can hold, such as 10 ** 2, comes out exact.
"""

import math
from collections.abc import Sequence
from decimal import Context, Decimal
from fractions import Fraction

from gpukit.kernels import floats
from gpukit.shader.types import F64, I32, I64, U64
from gpukit.shader.values import Value, bit_pattern, constant

type Pair = tuple[Value, Value]


def number(x: float | Fraction) -> Value:
    return constant(float(x), F64)


def as_pair(x: Fraction, bits: int = 53) -> Pair:
    """Its first part has so many bits, for a number between a half and one."""
    first = float(Fraction(round(x * 2**bits), 2**bits))
    return number(first), number(x - Fraction(first))


# Its first part times any exponent is exact.
_LN2 = as_pair(Fraction(Decimal(2).ln(Context(50))), 41)
_TWO_THIRDS = as_pair(Fraction(2, 3))
_EXP_SERIES = [Fraction(1, math.factorial(n)) for n in range(2, 15)]
_LOG_SERIES = [Fraction(2, n) for n in range(5, 27, 2)]
ZERO, ONE = number(0), number(1)


def size(x: Value) -> Value:
    return floats.magnitude(x).bitcast(F64)


def with_sign(x: Value, is_negative: Value) -> Value:
    """Negated under a condition."""
    return (x.bits() ^ is_negative.cast(U64) << 63).bitcast(F64)


def below(x: Value, limit: float) -> Value:
    """By magnitude. NaN is below nothing."""
    return floats.magnitude(x) < bit_pattern(limit, F64)


def special(condition: Value, value: float, otherwise: Value) -> Value:
    """Chosen as bits, since a shader has no literal for infinity or NaN."""
    return condition.select(constant(bit_pattern(value, F64), U64), otherwise.bits()).bitcast(F64)


def _capped(x: Value, limit: float) -> Value:
    return with_sign(floats.magnitude(x).min(bit_pattern(limit, F64)).bitcast(F64), floats.is_negative(x))


def polynomial(x: Value, coefficients: Sequence[Fraction]) -> Value:
    result = number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + number(coefficient)
    return result


def exact_sum(a: Value, b: Value) -> Pair:
    """Knuth's two-sum."""
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def exact_product(a: Value, b: Value) -> Pair:
    """Dekker's: halves of 26 bits multiply exactly."""
    a1, b1 = ((x.bits() + (1 << 26) & -(1 << 27)).bitcast(F64) for x in (a, b))
    a2, b2, product = a - a1, b - b1, a * b
    return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2


def _two_to(exponent: Value) -> Value:
    return ((exponent + 1023).cast(U64) << 52).bitcast(F64)


def _exp_parts(x: Value, rest: Value) -> tuple[Value, Pair]:
    """e ** (x + rest) as a power of two and a pair near one."""
    x, rest = _capped(x, 800), below(x, 800).select(rest, ZERO)
    k = (x * number(1 / math.log(2)) + number(0.5)).floor()
    r, r_rest = exact_sum(x - k * _LN2[0], rest - k * _LN2[1])
    first, lost = exact_sum(ONE, r)
    return k.cast(I32), (first, lost + (r_rest * first + r * r * polynomial(r, _EXP_SERIES)))


def _exp(x: Value, rest: Value = ZERO, halvings: int = 0) -> Value:
    k, (first, second) = _exp_parts(x, rest)
    k -= halvings
    return (first + second) * _two_to(k >> 1) * _two_to(k - (k >> 1))  # one factor could overflow by itself


def _expm1(x: Value) -> Value:
    """For numbers from 0 to 700."""
    k, (first, second) = _exp_parts(x, ZERO)
    return (first * _two_to(k) - ONE) + second * _two_to(k)


def _log(x: Value) -> Pair:
    """Of a positive finite number, to 64 bits: 2 atanh((m - 1) / (m + 1)) for its significand m."""
    is_tiny = below(x, 2.0**-1022)
    bits = is_tiny.select(x * number(2.0**54), x).bitcast(I64)
    exponent = bits - bit_pattern(math.sqrt(0.5), F64) >> 52
    m = (bits - (exponent << 52)).bitcast(F64)
    k = (exponent.cast(I32) - is_tiny.select(constant(54, I32), 0)).cast(F64)
    divisor, divisor_rest = exact_sum(m, ONE)
    inverse = ONE / divisor
    s = (m - ONE) * inverse
    back, back_rest = exact_product(s, divisor)
    s_rest = (m - ONE - back - back_rest - s * divisor_rest) * inverse
    square, square_rest = exact_product(s, s)
    cube, cube_rest = exact_product(square, s)
    cubic, cubic_rest = exact_product(cube, _TWO_THIRDS[0])
    cubic_rest += (cube_rest + square_rest * s) * _TWO_THIRDS[0] + cube * _TWO_THIRDS[1]
    small = cubic_rest + (s_rest + s_rest) * (ONE + square + square * square) + k * _LN2[1]
    head, first_lost = exact_sum(s + s, cubic)
    head, second_lost = exact_sum(k * _LN2[0], head)
    return exact_sum(head, cube * square * polynomial(square, _LOG_SERIES) + (small + first_lost + second_lost))


def _is_zero(x: Value) -> Value:
    return floats.magnitude(x).eq(0)


def _where_positive(x: Value, logarithm: Value) -> Value:
    result = special(floats.is_negative(x), math.nan, floats.is_finite(x).select(logarithm, x))
    return special(_is_zero(x), -math.inf, result)


def sqrt(x: Value) -> Value:
    return _is_zero(x).select(x, special(floats.is_negative(x), math.nan, x.sqrt()))


def cbrt(x: Value) -> Value:
    first, rest = _log(size(x))
    third = first * number(1 / 3)
    root = _exp(third, (first - (third + third) - third + rest) * number(1 / 3))
    return (floats.is_finite(x) & ~_is_zero(x)).select(with_sign(root, floats.is_negative(x)), x)


def exp(x: Value) -> Value:
    return floats.is_nan(x).select(x, _exp(x))


def log(x: Value) -> Value:
    return _where_positive(x, _log(x)[0])


def log1p(x: Value) -> Value:
    total, lost = exact_sum(ONE, x)
    first, rest = _log(total)
    return _is_zero(x).select(x, _where_positive(total, first + (rest + lost / total)))


def power(x: Value, y: Value) -> Value:
    """As C's `pow`."""
    exponent = _capped(y, 2.0**64)  # from there on, any base but one overflows or vanishes
    logarithm, logarithm_rest = _log(size(x))
    product, product_rest = exact_product(logarithm, exponent)
    result = _exp(product, product_rest + logarithm_rest * exponent)
    is_ordinary = floats.is_finite(x) & ~_is_zero(x)
    result = is_ordinary.select(result, special(~(_is_zero(x) ^ floats.is_negative(y)), math.inf, ZERO))
    is_whole, is_even = (each.trunc().bits().eq(each.bits()) for each in (exponent, exponent * number(0.5)))
    result = with_sign(result, floats.is_negative(x) & is_whole & ~is_even)
    is_nan = floats.is_nan(x) | floats.is_nan(y) | floats.is_negative(x) & is_ordinary & ~is_whole
    return (_is_zero(y) | x.bits().eq(ONE.bits())).select(ONE, special(is_nan, math.nan, result))


def sinh(x: Value) -> Value:
    grown = _expm1(size(_capped(x, 22)))
    result = below(x, 22).select((grown + grown / (grown + ONE)) * number(0.5), _exp(size(x), halvings=1))
    return floats.is_nan(x).select(x, with_sign(result, floats.is_negative(x)))


def cosh(x: Value) -> Value:
    half = _exp(size(x), halvings=1)
    return floats.is_nan(x).select(x, half + number(0.25) / half)


def tanh(x: Value) -> Value:
    grown = _expm1(size(_capped(x, 22)) * number(2))
    return floats.is_nan(x).select(x, with_sign(grown / (grown + number(2)), floats.is_negative(x)))
