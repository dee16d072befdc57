"""Finds the keys of some ranks in each group, so that all rows need not be sorted."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from gpukit.backends.device import Buffer
from gpukit.kernels import ordering
from gpukit.kernels.aggregation import measure, tally
from gpukit.kernels.compact import running_totals
from gpukit.kernels.fields import Field, extract, total_bits
from gpukit.kernels.project import Output, Piece, project, project_one
from gpukit.kernels.rows import INDEX, Rows, buffers_read, most_words, unpack
from gpukit.kernels.states import State, count
from gpukit.kernels.words import GOLDEN, scaled, split_words
from gpukit.shader.types import U32
from gpukit.shader.values import FALSE, TRUE, Value, constant, parameter, read, substitute, walk

# Each row is compared with every rank of its group. Interpolated deciles have 18.
_MOST_RANKS = 20
# With narrower digits, the passes cost more than a sort. Counters for wider ones take too long to sum.
_LEAST_BITS, _MOST_BITS = 5, 11
# A sort takes only the rows that a filter keeps, and each pass takes them all.
_LEAST_KEPT = 1 / 16
# Counters stay in the device's L2 cache.
MOST_COUNTERS = 1 << 23
# A group's first n rows are bounded only if it has this many times n, on average.
_ROWS_PER_SLOT = 8
_SHIFT, _SLOTS, _LAST_BIN = map(parameter, ("digit_shift", "rank_slots", "last_bin"))


class Keyed(NamedTuple):
    """The rows that are kept, each with a bin and a key."""

    rows: Rows
    keep: Value
    bin: Value
    bins: int
    key: Sequence[Field]

    def room(self) -> int:
        """The counters that a further pass may take: none if the rows are few, streamed or in too many planes."""
        rows, reads = self.rows, buffers_read([self.keep, self.bin, *(field.value for field in self.key)])
        if rows.length <= ordering.FEW_ROWS or rows.are_streamed or len(reads) + 2 > rows.capabilities.max_bindings:
            return 0
        return int(min(rows.length, most_words(rows.capabilities), rows.spare_bytes() / 8))


def _digit_bits(keyed: Keyed, ranks: int) -> int | None:
    bits, room = total_bits(keyed.key), keyed.room()
    if ranks <= _MOST_RANKS and 0 < bits <= 64:
        for counters in (keyed.rows.capabilities.workgroup_bytes // 4, MOST_COUNTERS):
            if (most := (min(counters, room) // (keyed.bins * ranks)).bit_length() - 1) >= _LEAST_BITS:
                passes = -(-bits // min(most, _MOST_BITS))
                return -(-bits // passes)
    return None


def select(keyed: Keyed, length: Value, ranks: Sequence[Value]) -> list[Buffer] | None:
    """The words of the keys of some `ranks`, bin after bin, or none if a sort costs less.

    The ranks, and the `length` that they lie within, are those of the bin `INDEX`.

    This is radix selection. A pass settles the next digit of every key wanted: it counts the rows that
    agree so far, by that digit. After the first, few rows agree, and reading the planes bounds it.
    """
    if (width := _digit_bits(keyed, len(ranks))) is None:
        return None
    rows, keep, bin_, bins, key = keyed
    if keep is not TRUE and measure(rows.numbered(bins), "add", length) < _LEAST_KEPT * rows.length:
        return None
    bits, picks = total_bits(key), rows.given({"last_bin": bins - 1}).numbered(bins * len(ranks))
    whole = extract(key, 0, bits)
    agrees, counter = _counting(bin_.min(_LAST_BIN), whole, len(ranks), width)
    outputs = _narrowing(constant(0, whole.type), len(ranks), width)
    found = {
        "found": rows.words(picks.length * whole.type.bits // 32, "the quantiles", zeroed=True),
        "ranks": project_one(_in_turn(tuple(ranks)), 32, picks),
    }
    for shift in reversed(range(0, bits, width)):
        known = picks.given({**found, "digit_shift": shift})
        counts = tally(rows.given(known.arguments), keep & agrees, counter, count(TRUE), picks.length << width)
        totals = running_totals(rows.queue, counts, picks.length << width)
        planes = dict(project(outputs, Piece.whole(known.given({"totals": totals})), zeroed=True))
        found = {"found": planes[outputs[0]], "ranks": planes[outputs[1]]}
    return [project_one(word, 32, picks.given(found)) for word in split_words(_found(INDEX, whole))]


def _found(pick: Value, like: Value) -> Value:
    """The digits that are settled, and zeros below them."""
    return unpack("found", like.type.bits, pick)[0]


@lru_cache(maxsize=256)
def _in_turn(ranks: tuple[Value, ...]) -> Value:
    """With a row for each rank of each bin."""
    of_bin = substitute(walk(ranks), {INDEX: INDEX / len(ranks)})
    return reduce(
        lambda rest, at: (INDEX % len(ranks)).eq(at).select(of_bin[ranks[at]], rest), range(len(ranks)), constant(0)
    )


@lru_cache(maxsize=256)
def _counting(bin_: Value, key: Value, ranks: int, width: int) -> tuple[Value, Value]:
    """Whether a key agrees with one of those wanted, and its counter. Those that agree share the first's."""
    agrees, first = FALSE, constant(0)
    for at in reversed(range(ranks)):
        is_same = ((key ^ _found(bin_ * ranks + at, key)) >> _SHIFT >> width).eq(0)
        agrees, first = agrees | is_same, is_same.select(constant(at), first)
    return agrees, bin_ * ranks + first << width | (key >> _SHIFT).cast(U32) & (1 << width) - 1


@lru_cache(maxsize=64)
def _narrowing(like: Value, ranks: int, width: int) -> tuple[Output, Output]:
    """Each key with its next digit, by binary search, and its rank among the rows that have that too."""
    found = _found(INDEX, like)
    start = _counting(INDEX / ranks, found, ranks, width)[1]

    def before(counter: Value) -> Value:
        return counter.ne(0).select(read("totals", counter.max(1) - 1)[0], 0)

    target, counter = before(start) + read("ranks", INDEX)[0], start
    for bit in reversed(range(width)):
        counter = (read("totals", counter + ((1 << bit) - 1))[0] <= target).select(counter + (1 << bit), counter)
    longer = found | (counter - start).cast(like.type) << _SHIFT
    return Output(longer, like.type.bits), Output(target - before(counter), 32)


def leading(keyed: Keyed, wanted: int) -> Keyed:
    """The first `wanted` rows of each bin by key, and few others if that is worth a pass.

    A bin's rows are dealt to `wanted` slots. That many rows are no higher than the highest of the slots' lowest.
    """
    rows, keep, bin_, bins, key = keyed
    if not 0 < wanted * bins <= min(rows.length // _ROWS_PER_SLOT, keyed.room()):
        return keyed
    bits, rows = min(32, total_bits(key)), rows.given({"rank_slots": wanted, "last_bin": bins - 1})
    lead, slot = extract(key, total_bits(key) - bits, bits), scaled(ordering.ROW_NUMBER * GOLDEN, _SLOTS)
    lowest = tally(rows, keep, bin_ * _SLOTS + slot, State("max", TRUE, (~lead,)), bins * wanted)
    slots = rows.numbered(bins * wanted).given({"lowest": lowest})
    bounds = tally(slots, TRUE, INDEX / _SLOTS, State("max", TRUE, (~read("lowest", INDEX)[0],)), bins)
    is_within = lead <= read("bounds", bin_.min(_LAST_BIN))[0]
    return keyed._replace(rows=rows.given({"bounds": bounds}), keep=keep & is_within)
