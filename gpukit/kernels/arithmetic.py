"""Arithmetic that is defined for every operand, and the same on every device."""

from gpukit.shader.types import F32, F64
from gpukit.shader.values import Value, constant


def wrap(x: Value, bits: int) -> Value:
    """Overflow as an integer of 8 or 16 bits would."""
    spare = x.type.bits - bits
    return x << spare >> spare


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


def divide(a: Value, b: Value) -> Value:
    """Correctly rounded. WGSL lets Float32 division be 2.5 ulp off; by way of Float64 it is exact."""
    return (a.cast(F64) / b.cast(F64)).cast(F32) if a.type is F32 else a / b
