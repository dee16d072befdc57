"""Counts each group's distinct keys without a sort, where they are few beside the rows."""

from typing import NamedTuple

from gpukit.backends.device import Buffer
from gpukit.kernels.aggregation import tally
from gpukit.kernels.fields import Field, extract, total_bits
from gpukit.kernels.hashing import HashTable, estimate_distinct
from gpukit.kernels.ranks import MOST_COUNTERS, Keyed
from gpukit.kernels.rows import INDEX, Rows
from gpukit.kernels.states import State, count
from gpukit.shader.values import TRUE, Value, constant, read

# With so many rows for each key, a hash table on an H200 takes a third of a sort's time if keys have 64 bits.
_ROWS_PER_KEY = 8


class _Seen(NamedTuple):
    """A row for each place that a pair of a bin and a key may have taken."""

    places: Rows
    is_used: Value
    bin: Value


def count_distinct(keyed: Keyed) -> Buffer | None:
    """For each bin, or none if a sort costs less."""
    pair, room = [*keyed.key, Field(keyed.bin, (keyed.bins - 1).bit_length())], keyed.room()
    seen: _Seen | None
    if keyed.bins << total_bits(keyed.key) <= min(room, MOST_COUNTERS):
        seen = _marked(keyed, pair)
    else:
        seen = _hashed(keyed, pair, room) if room else None
    return None if seen is None else tally(seen.places, seen.is_used, seen.bin, count(TRUE), keyed.bins)


def _marked(keyed: Keyed, pair: list[Field]) -> _Seen:
    """Every possible pair has a place."""
    rows, bits = keyed.rows, total_bits(keyed.key)
    marks = tally(rows, keyed.keep, extract(pair, 0, 32), State("or", TRUE, (constant(1),)), keyed.bins << bits)
    return _Seen(
        rows.numbered(keyed.bins << bits).given({"marks": marks}), read("marks", INDEX)[0].ne(0), INDEX >> bits
    )


def _hashed(keyed: Keyed, pair: list[Field], room: int) -> _Seen | None:
    rows, keep = keyed.rows, keyed.keep
    if (estimate := estimate_distinct(rows, keep, pair)) * _ROWS_PER_KEY > rows.length:
        return None
    table, slots = HashTable(keep, pair, rows.capabilities, numbers_rows=False), 2 * estimate + 16
    if slots * table.slot_words > room or (filled := table.fill(rows, slots)) is None:
        return None
    return _Seen(filled.numbered(slots), table.is_used, extract(table.key, total_bits(keyed.key), pair[-1].bits))
