"""Aggregates that need all of a group's values: the device sorts them, or as few of them as it must."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import polars as pl

from gpukit.backends.device import Arguments
from gpukit.kernels import arithmetic, floats, ranks, runs
from gpukit.kernels.distinct import count_distinct
from gpukit.kernels.fields import Field, extract, recut, total_bits
from gpukit.kernels.ordering import sort_keys
from gpukit.kernels.project import Piece, project_one
from gpukit.kernels.rows import INDEX, ROW, Rows
from gpukit.query.aggregates.accumulator import Accumulator, Planes
from gpukit.query.aggregates.reals import from_real, in_unit, real
from gpukit.query.lowering.digits import Digit, Order, digit, joined
from gpukit.query.lowering.terms import Term
from gpukit.query.plan import Node, unsupported
from gpukit.query.plans.results import Results
from gpukit.query.plans.selection import Selection
from gpukit.shader.types import F64, U32
from gpukit.shader.values import TRUE, Value, constant, parameter, read

# Where a group's entries start among the sorted ones, and how many they are.
_START = read("starts", INDEX)[0]
_LENGTH = read("starts", INDEX + 1)[0] - _START


class Lists(NamedTuple):
    """A list for each group. The argument `name` is a series of all their values, bin after bin."""

    lengths: Term
    name: str


class _Sorted:
    """Keys, sorted by bin and then by value."""

    def __init__(self, keyed: ranks.Keyed) -> None:
        rows, keep, bin_, bins, fields = keyed
        self._value_bits, self._bin_bits = total_bits(fields), (bins - 1).bit_length()
        self.bits = self._value_bits + self._bin_bits
        buffers, self.length = sort_keys(rows, keep, [*fields, Field(bin_, self._bin_bits)])
        self.rows = rows.given({**runs.bound(buffers), "last_sorted": max(self.length, 1) - 1})
        self._bins = bins

    def bin_at(self, position: Value) -> Value:
        return extract(runs.key_at(position, self.bits), self._value_bits, self._bin_bits)

    def with_starts(self, bin_of_entry: Value, entries: int) -> Rows:
        """The bins as rows."""
        starts = runs.starts(self.rows, bin_of_entry, entries, self._bins, "the groups' starts")
        return self.rows.numbered(self._bins).given({"starts": starts})


def _value_at(numbered: Digit, position: Value) -> Term:
    key = runs.key_at(position.min(parameter("last_sorted")), total_bits(numbered.fields))
    return numbered.decode([part.value for part in recut(key, [field.bits for field in numbered.fields])])


def _ranking(
    states: Accumulator, fields: Sequence[Field], when: Value, step: Callable[[ranks.Keyed], Arguments], remark: str
) -> None:
    keep, bin_ = states.keep & when, states.bin
    states.steps.append(lambda rows, bins: step(ranks.Keyed(rows, keep, bin_, bins, fields)))
    states.remarks.append(remark)


class _Ascending:
    """The values that have some ranks in their groups."""

    def __init__(self, states: Accumulator, term: Term, known: Value) -> None:
        self._numbered = digit(states.bindings, term._replace(valid=TRUE), Order(), signed_zeros=True)
        self.planes, self.length = Planes(states.name()), states.count(known)
        self._places: dict[Value, Value] = {}  # for each rank, what stands for its place among the keys found
        remark = "quantiles are found by radix selection, or by a sort if the groups have few rows"
        _ranking(states, self._numbered.fields, known, self._find, remark)

    def at(self, rank: Value) -> Term:
        return _value_at(self._numbered, self._places.setdefault(rank, parameter(f"place{len(self._places)}")))

    def _find(self, keyed: ranks.Keyed) -> Arguments:
        places, count = self._places, len(self._places)
        if (words := ranks.select(keyed, self.length, list(places))) is None:
            values = _Sorted(keyed)
            groups = values.with_starts(values.bin_at(ROW), values.length)
            return self.planes.write(Piece.whole(groups), {place: _START + rank for rank, place in places.items()})
        groups = keyed.rows.numbered(keyed.bins).given({**runs.bound(words), "last_sorted": keyed.bins * count - 1})
        leaves = {place: INDEX * count + at for at, place in enumerate(places.values())}
        return self.planes.write(Piece.whole(groups), leaves)


def _ceil(x: Value) -> Value:
    return -(-x).floor()


# The positions, among a group's values, of the two that a quantile lies between. Each takes the exact position.
_POSITIONS: dict[str, tuple[Callable[[Value], Value], ...]] = {
    "nearest": (lambda at: arithmetic.nearest_whole(at, ties_to_even=False),),
    "lower": (Value.floor,),
    "higher": (_ceil,),
    "equiprobable": (lambda at: _ceil(at) - 1,),
    **dict.fromkeys(("median", "linear", "midpoint"), (Value.floor, _ceil)),
}


def quantile(states: Accumulator, node: Node, when: Value, term: Term) -> Term:
    """Positions are rounded as Polars rounds them."""
    (method, share), bindings = node.option, states.bindings
    if term.encoding.dictionary is not None or method not in _POSITIONS:
        raise unsupported(node.op, term.dtype)
    known = when & term.valid
    ascending = states.once((term.code, term.encoding, known), lambda: _Ascending(states, term, known))
    last = ascending.length.max(1) - 1
    exact = (ascending.length if method == "equiprobable" else last).cast(F64) * bindings.literal(share, F64)
    positions = [choose(exact) for choose in _POSITIONS[method]]
    offsets = (floats.is_negative(each).select(constant(0, F64), each).cast(U32) for each in positions)
    lower, *others = (real(bindings, ascending.at(offset.min(last))) for offset in offsets)
    value = lower
    for upper in others:
        between = (lower + upper) / 2 if method == "midpoint" else (exact - positions[0]) * (upper - lower) + lower
        value = floats.total_order(lower).eq(floats.total_order(upper)).select(lower, between)
    return from_real(node.dtype, in_unit(bindings, ascending.planes.add(value), term.dtype), states.any(known))


def n_unique(states: Accumulator, node: Node, when: Value, *terms: Term) -> Term:
    fields, name = joined([digit(states.bindings, term) for term in terms]), states.name()

    def step(keyed: ranks.Keyed) -> Arguments:
        if (counts := count_distinct(keyed)) is not None:
            return {name: counts}
        values = _Sorted(keyed)
        heads, count = runs.heads(values.rows.numbered(values.length), values.bits)
        values.rows = values.rows.given({"heads": heads})
        return {name: project_one(_LENGTH, 32, values.with_starts(values.bin_at(read("heads", ROW)[0]), count))}

    _ranking(states, fields, when, step, "n_unique marks or hashes the values, or sorts them if they are many")
    return states.counted(node.dtype, read(name, INDEX)[0])


def top_k(states: Accumulator, node: Node, when: Value, term: Term) -> Lists:
    (descending, nulls_last, length), bindings, name = node.option, states.bindings, states.name()
    numbered, planes = digit(bindings, term, Order(descending, nulls_last), signed_zeros=True), Planes(name)
    most = bindings.literal(2**32 - 1 if length is None else length, U32)
    results = Results({0: _value_at(numbered, INDEX)}, bindings, stored=False)

    def step(keyed: ranks.Keyed) -> Arguments:
        values = _Sorted(keyed if length is None else ranks.leading(keyed, length))
        groups = values.with_starts(values.bin_at(ROW), values.length)
        leading = Selection(INDEX - read("starts", values.bin_at(INDEX))[0] < most, results, states.device)
        parts = [results.download(piece)[0] for piece in leading.pieces(groups.numbered(values.length))]
        return {**planes.write(Piece.whole(groups)), name: pl.concat(parts)}

    _ranking(states, numbered.fields, when, step, "the values that may be in the top_k are sorted")
    return Lists(states.counted(pl.UInt32(), planes.add(_LENGTH.min(most))), name)
