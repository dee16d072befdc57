"""Kernels that turn a segment of freshly uploaded CSR arrays into slices.

They take expressions of a `LANE` and of a `POSITION` in its run. The bus that brought the arrays is
ten times slower than any of them.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from gpukit.kernels.spmv_slices import LANES, SLICE_LANES
from gpukit.kernels.vector_numbers import GROUP_SIZE, Dense, DType, Number, Total
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel, Memory
from gpukit.shader.types import U32, U64
from gpukit.shader.values import TRUE, Value, constant, node, parameter, read, substitute, walk

LANE, POSITION = node("lane_number", U32), node("position", U32)
# Where the segment lies among the matrix's entries.
FIRST_ENTRY, ENTRIES = parameter("first_entry"), parameter("entries")
DICTIONARY_BITS, STRANGER_BITS = 8, 10
_LAST_KEY = parameter("last_key")


class Run(NamedTuple):
    """The entries of `LANE`, counted from the segment's first."""

    start: Value
    length: Value

    def column(self) -> Value:
        return read("indices", self.start + POSITION)[0]

    def value(self, dtype: DType) -> Number:
        """The value's words."""
        return Dense(("data",), dtype).words(self.start + POSITION)


def at(expressions: Sequence[Value], lane: Value, position: Value = POSITION) -> Number:
    """The expressions for one lane and position."""
    replaced = substitute(walk(expressions), {LANE: lane, POSITION: position})
    return tuple(replaced[expression] for expression in expressions)


def code_of(key: Number) -> Value:
    """Where some words are in the sorted buffer "keys", by bisection."""
    code = constant(0)
    for step in reversed(range(DICTIONARY_BITS)):
        probe, is_not_past = (code + (1 << step)).min(_LAST_KEY), TRUE
        for word, wanted in zip(read("keys", probe, len(key))[::-1], key[::-1], strict=True):
            is_not_past = word.eq(wanted).select(is_not_past, word < wanted)
        code = is_not_past.select(probe, code)
    return code


@lru_cache(maxsize=64)
def find_strangers(length: Value, key: Number) -> Kernel:
    """Report some of the keys that "keys" lacks: a cell of the hash table "strangers" is a one and then a key."""
    k, strangers = Builder("find_strangers", GROUP_SIZE), Memory("strangers", U32, atomic=True)
    with k.loop(k.global_id, LANES, k.thread_count) as lane, k.loop(0, *at([length], lane)) as position:
        words = at(key, lane, position)
        nearest = read("keys", code_of(words), len(key))
        hashed = reduce(lambda so_far, word: (so_far ^ word) * 0x9E3779B1, words, constant(0))
        cell = (hashed >> 32 - STRANGER_BITS) * (len(key) + 1)
        with (
            k.when(reduce(Value.__or__, map(Value.ne, nearest, words))),
            k.when(k.peek(strangers, cell).eq(0)),
            k.when(k.claim(strangers, cell, constant(1)).eq(0)),
        ):
            for offset, word in enumerate(words, 1):
                k.store(strangers, cell + offset, word)
    return k.finish()


@lru_cache(maxsize=64)
def pack_plane(length: Value, item: Number, bits: int, first_line: Value, width: Value, filler: int) -> Kernel:
    """Write each entry's item to "plane", and `filler` for the positions past the end of a run."""
    k, plane = Builder("pack_plane", GROUP_SIZE), Memory("plane", U32, atomic=False)
    with k.loop(k.global_id, LANES, k.thread_count) as lane:
        length, first_line, width = at([length, first_line, width], lane)
        place = k.variable(first_line * SLICE_LANES + lane % SLICE_LANES)
        pending, filled = k.variable(constant(0, U64)), k.variable(constant(0))

        def write_line(words: Number) -> None:
            for offset, word in enumerate(words):
                k.store(plane, place.get() * len(words) + offset, word)
            place.set(place.get() + SLICE_LANES)

        with k.loop(0, width) as position:
            words = Total(k, (constant(filler),) * len(item))
            with k.when(position < length):
                words.set(at(item, lane, position))
            if bits >= 32:
                write_line(words.get())
            else:
                pending.set(pending.get() | words.get()[0].cast(U64) << filled.get())
                filled.set(filled.get() + bits)
                with k.when(filled.get() >= 32):
                    write_line((pending.get().cast(U32),))
                    pending.set(pending.get() >> 32)
                    filled.set(filled.get() - 32)
        with k.when(filled.get() > 0):
            write_line((pending.get().cast(U32),))
    return k.finish()
