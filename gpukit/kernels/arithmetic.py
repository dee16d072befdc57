"""Arithmetic that is defined for every operand, and the same on every device."""

from gpukit.kernels import floats
from gpukit.shader.values import Value, constant


def wrap(x: Value, bits: int) -> Value:
    """Overflow as an integer of 8 or 16 bits would."""
    spare = x.type.bits - bits
    return x << spare >> spare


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


def nearest_quotient(a: Value, b: Value) -> Value:
    """The whole number nearest to a / b. A tie goes to the even one."""
    dividend, divisor = absolute(a).bits(), absolute(b).bits()
    quotient, remainder = truncated_divmod(dividend, divisor)
    size = (quotient + (remainder + (quotient & 1) > divisor - remainder).cast(quotient.type)).bitcast(a.type)
    return ((a ^ b) < 0).select(-size, size)


def nearest_whole(x: Value, *, ties_to_even: bool = True) -> Value:
    """A float rounded to a whole number, with its sign kept. Otherwise ties go away from zero."""
    half, size = constant(0.5, x.type), floats.magnitude(x).bitcast(x.type)
    whole = size.floor()
    fraction = (size - whole).bits()
    is_odd = (whole * half).floor().bits().ne((whole * half).bits())
    up = (fraction > half.bits()) | fraction.eq(half.bits()) & is_odd if ties_to_even else fraction >= half.bits()
    rounded = up.select(whole + 1, whole)
    return floats.is_finite(x).select(floats.is_negative(x).select(-rounded, rounded), x)
