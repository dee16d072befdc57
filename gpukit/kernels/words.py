"""Integers of any width, as lists of 32-bit words, lowest first. They wrap at their length.

Words that are the constant zero cost nothing, so a narrow number may be extended freely.
"""

from collections.abc import Sequence

from gpukit.shader.types import F64, I32, U32, U64
from gpukit.shader.values import Value, constant

type Words = Sequence[Value]

ZERO = constant(0)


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


def to_float(words: Words, *, signed: bool = False) -> Value:
    """As a Float64: exact if one can hold it, and else within two units in the last place."""
    if signed:
        negative = is_negative(words)
        size = to_float(negated_if(negative, words))
        return negative.select(-size, size)
    low = (words[0] if len(words) == 1 else join_words(words[0], words[1])).cast(F64)
    return to_float(words[2:]) * constant(2.0**64, F64) + low if len(words) > 2 else low
