"""Several unsigned numbers side by side in one long key. A list of fields starts with the lowest."""

from collections.abc import Sequence
from typing import NamedTuple

from gpukit.shader.types import U32, U64
from gpukit.shader.values import Value, constant


class Field(NamedTuple):
    value: Value  # a U32 or a U64, below 2**bits
    bits: int


def total_bits(fields: Sequence[Field]) -> int:
    return sum(field.bits for field in fields)


def extract(fields: Sequence[Field], start: int, bits: int) -> Value:
    """Up to 64 bits of the key, as a U32 if they fit one."""
    of = U32 if bits <= 32 else U64
    result, at = constant(0, of), 0
    for value, width in fields:
        if max(at, start) < min(at + width, start + bits):
            result |= (value >> start - at).cast(of) if at < start else value.cast(of) << at - start
        at += width
    return result & (1 << bits) - 1 if at > start + bits else result


def recut(fields: Sequence[Field], widths: Sequence[int]) -> list[Field]:
    """The same key, cut in other places."""
    return [Field(extract(fields, sum(widths[:at]), bits), bits) for at, bits in enumerate(widths)]


def word_widths(bits: int, word_bits: int = 32) -> list[int]:
    """The widths of the words that hold a key. There is at least one."""
    return [min(word_bits, bits - start) for start in range(0, bits, word_bits)] or [0]
