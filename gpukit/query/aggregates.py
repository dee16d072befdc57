"""Each aggregate as the states that rows update, and the function that finishes them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.kernels import floats
from gpukit.kernels.states import State, count
from gpukit.kernels.totals import Totals
from gpukit.kernels.words import split_words
from gpukit.query import dictionaries
from gpukit.query.arithmetic import scale_of
from gpukit.query.plan import Node, unsupported
from gpukit.query.terms import Bindings, Term
from gpukit.shader.values import TRUE, Value, constant
from gpukit.table.arrow import WIDE, Bitmap, bitmap, to_series

type Finish = Callable[[Totals], pl.Series]
type Numbers = Callable[[Totals], NDArray[Any]]
# Gives the sum of a float expression over the rows that meet a condition.
type FloatSum = Callable[["Accumulator", Term, Value], Numbers]

_MICROSECONDS_PER_DAY = 86_400e6


class Accumulator:
    """Collects the states of a query's aggregates. Equal states are kept once."""

    def __init__(self, bindings: Bindings, rows: int, float_sum: FloatSum, *, grouped: bool) -> None:
        self.bindings, self.rows, self.float_sum, self.grouped = bindings, rows, float_sum, grouped
        self.states: dict[State, None] = {}
        self.whole_sums: dict[State, Term] = {}

    def add(self, state: State) -> State:
        self.states[state] = None
        return state

    def validity(self, when: Value) -> Callable[[Totals], Bitmap | None]:
        """Null for the groups in which no row meets the condition."""
        if when is TRUE and self.grouped:
            return lambda _: None
        rows = self.add(count(when))
        return lambda totals: None if totals.is_everywhere(rows) else bitmap(totals[rows])

    def whole_sum(self, operand: Term, when: Value, *, wraps: bool = False) -> Numbers:
        """The sum of `code + offset`: modulo 2**64 if it `wraps`, else exact, in Python integers if need be."""
        term = self.bindings.coded(operand)
        offset = term.encoding.offset or 0
        total = self.add(State("add", when, split_words(term.code), term.bits or term.code.type.bits))
        self.whole_sums[total] = term
        # An offset that comes from a literal may be zero by chance, which must not change the kernel.
        rows = self.add(count(when)) if offset or not term.bits else None
        is_large = not wraps and max(-term.low, term.high) * self.rows >= 2**63

        def finish(totals: Totals) -> NDArray[Any]:
            if is_large:
                exact = totals.exact(total)
                return exact if rows is None else np.add(exact, totals.exact(rows) * offset)
            low_bits = totals[total].astype(np.uint64, copy=False)
            if rows is not None and offset:
                low_bits = low_bits + totals[rows] * np.uint64(offset % 2**64)
            return low_bits.view(np.int64)

        return finish

    def real_sum(self, term: Term, when: Value) -> Numbers:
        """The sum of the physical values, as Float64."""
        encoding = term.encoding
        # A scaled Float32 is too far from the decimal fraction that it stands for.
        if term.dtype.is_float() and (encoding.offset is None or (encoding.digits and term.dtype == pl.Float32)):
            return self.float_sum(self, self.bindings.plain(term), when)
        total, scale = self.whole_sum(term, when), float(10**encoding.digits)
        return lambda totals: np.divide(total(totals), scale, dtype=np.float64, casting="unsafe")


def _sum(states: Accumulator, node: Node, term: Term, when: Value) -> Finish:
    dtype, when = node.dtype, when & term.valid
    if not (term.dtype.is_numeric() or isinstance(term.dtype, pl.Boolean | pl.Duration)):
        raise unsupported(node.op, term.dtype)
    total = (
        states.real_sum(term, when)
        if dtype.is_float()
        else states.whole_sum(term, when, wraps=not isinstance(dtype, WIDE))
    )
    validity = states.validity(when) if node.option else lambda _: None  # in SQL, a sum of nothing is null
    return lambda totals: to_series(dtype, total(totals), validity(totals))


def _mean(states: Accumulator, node: Node, term: Term, when: Value) -> Finish:
    if term.encoding.dictionary is not None:
        raise unsupported(node.op, term.dtype)
    when &= term.valid
    total, rows, validity = states.real_sum(term, when), states.add(count(when)), states.validity(when)
    source = term.dtype
    per_unit = _MICROSECONDS_PER_DAY if isinstance(source, pl.Date) else 0
    scale, is_temporal = 10 ** scale_of(source), node.dtype.is_temporal()

    def finish(totals: Totals) -> pl.Series:
        means, present = total(totals) * per_unit if per_unit else total(totals), validity(totals)
        means /= totals[rows] if present is None else np.maximum(totals[rows], 1)
        if is_temporal:
            means = means.clip(-(2.0**63), np.nextafter(2.0**63, 0))
        return to_series(node.dtype, means / scale if scale > 1 else means, present)

    return finish


def _extreme(states: Accumulator, node: Node, term: Term, when: Value) -> Finish:
    """States only rise from zero, so a minimum is the maximum of the inverted codes."""
    when &= term.valid
    is_min, validity = node.op == "min", states.validity(when)
    if term.encoding.dictionary is not None:
        (term,) = dictionaries.unified(states.bindings, [term])
    if term.code.type.kind == "f":
        of, key = term.code.type, ~floats.rank(term.code) if is_min else floats.rank(term.code)
        # Both zero and all ones come back as NaN: the first loses to any number, the second wins.
        key = floats.is_nan(term.code).select(constant(-1 if node.option else 0, key.type), key)
    else:
        term = states.bindings.coded(term)
        of, key = None, ~term.code if is_min else term.code
    best, encoding = states.add(State("max", when, (key,))), term.encoding

    def finish(totals: Totals) -> pl.Series:
        codes = ~totals[best] if is_min else totals[best]
        return encoding.decode(codes if of is None else floats.from_rank(codes, of), validity(totals))

    return finish


def _any_or_all(states: Accumulator, node: Node, term: Term, when: Value) -> Finish:
    """One true decides `any`, and one false `all`. Failing that, a null that is not ignored leaves it open."""
    is_any, ignores_nulls, value = node.op == "any", node.option, states.bindings.plain(term)
    if term.dtype != pl.Boolean:
        raise unsupported(node.op, term.dtype)
    deciding = states.add(count(when & term.valid & (value.code if is_any else ~value.code)))
    nulls = None if ignores_nulls else states.add(count(when & ~term.valid))

    def finish(totals: Totals) -> pl.Series:
        decided = totals[deciding] > 0
        return to_series(
            node.dtype, decided == is_any, None if nulls is None else bitmap(decided | (totals[nulls] == 0))
        )

    return finish


def _has_nulls(states: Accumulator, node: Node, term: Term, when: Value) -> Finish:
    nulls = states.add(count(when & ~term.valid))
    return lambda totals: to_series(node.dtype, totals[nulls] > 0)


def _count(states: Accumulator, node: Node, term: Term, when: Value) -> Finish:
    rows = states.add(count(when & {"len": TRUE, "count": term.valid, "null_count": ~term.valid}[node.op]))
    return lambda totals: to_series(node.dtype, totals[rows])


# Each takes the accumulator, the node, its operand, and the condition that picks its rows.
AGGREGATES: dict[str, Callable[[Accumulator, Node, Term, Value], Finish]] = {
    "len": _count,
    "count": _count,
    "null_count": _count,
    "has_nulls": _has_nulls,
    "sum": _sum,
    "mean": _mean,
    "min": _extreme,
    "max": _extreme,
    "any": _any_or_all,
    "all": _any_or_all,
}
