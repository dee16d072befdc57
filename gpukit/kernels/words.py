"""Integers of any width, as lists of 32-bit words, lowest first. They wrap at their length.

Words that are the constant zero cost nothing, so a narrow number may be extended freely.
"""

from collections.abc import Sequence
from functools import reduce

from gpukit.shader.types import F64, I32, I64, U32, U64
from gpukit.shader.values import FALSE, Value, constant

type Words = Sequence[Value]

ZERO = constant(0)
# Multiples of this spread evenly over a word.
GOLDEN = 0x9E3779B1


def join_words(low: Value, high: Value) -> Value:
    return low.cast(U64) | high.cast(U64) << 32


def split_words(value: Value) -> tuple[Value, ...]:
    """The words of a number of 32 or 64 bits."""
    bits = value.bits()
    return (bits,) if bits.type is U32 else (bits.cast(U32), (bits >> 32).cast(U32))


def extended(words: Words, length: int, *, signed: bool = False) -> list[Value]:
    """Cut or padded to a length."""
    fill = (words[-1].bitcast(I32) >> 31).bits() if signed else ZERO
    return [*(word.bits() for word in words), *[fill] * length][:length]


def is_negative(words: Words) -> Value:
    return words[-1].bitcast(I32) < 0


def add(a: Words, b: Words, carry: Value = ZERO) -> list[Value]:
    total, running = [], carry.cast(U64)
    for x, y in zip(a, b, strict=True):
        running += x.cast(U64) + y.cast(U64)
        total.append(running.cast(U32))
        running >>= 32
    return total


def subtract(a: Words, b: Words) -> list[Value]:
    return add(a, [~word for word in b], constant(1))


def negated_if(condition: Value, words: Words) -> list[Value]:
    one = condition.cast(U32)
    return add([word ^ -one for word in words], [ZERO] * len(words), one)


def multiply(a: Words, b: Words, length: int) -> list[Value]:
    """The lowest words of the unsigned product, by long multiplication."""
    product = [ZERO] * length
    for shift, x in enumerate(a[:length]):
        carry = constant(0, U64)
        for at, y in enumerate([*b, ZERO][: length - shift], shift):
            carry += x.cast(U64) * y.cast(U64) + product[at].cast(U64)
            product[at] = carry.cast(U32)
            carry >>= 32
    return product


def scaled(fraction: Value, limit: Value) -> Value:
    """A word, read as a fraction of 2**32, times a limit: a number below that limit."""
    return (fraction.cast(U64) * limit.cast(U64) >> 32).cast(U32)


def to_float(words: Words) -> Value:
    """A signed number as a Float64: exact if one can hold it, and else off by a rounding per 64 bits."""
    if len(words) == 1:
        return words[0].bitcast(I32).cast(F64)
    words = extended(words, len(words) + len(words) % 2, signed=True)
    # Each 64 bits are read as signed, and the next make up for it. So no two parts cancel.
    parts, borrows = [], FALSE
    for at in range(0, len(words), 2):
        limb = join_words(words[at], words[at + 1]).bitcast(I64)
        balanced = limb + borrows.cast(I64)
        borrows = (limb | balanced) < 0 if at else limb < 0
        parts.append(balanced.cast(F64))
    return reduce(lambda higher, part: higher * constant(2.0**64, F64) + part, reversed(parts))
