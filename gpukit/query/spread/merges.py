"""Each mergeable aggregate as the aggregates that a part computes, and the expression that merges those."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from gpukit.query.host import column_name
from gpukit.query.plan import Node, unsupported
from gpukit.query.spread.building import Draft
from gpukit.query.spread.replay import REDUCTIONS
from gpukit.table.arrow import WIDE

_COUNT, _FLOAT64 = pl.UInt32(), pl.Float64()
_MICROSECONDS_PER_DAY = 86_400e6
# Veltkamp's way to cut a float into a head of 24 bits, whose sums are exact, and the rest.
_SPLITTER = 2.0**29 + 1


@dataclass
class States:
    """The partial aggregates of a query. Each is given back as the column that holds the parts' values."""

    draft: Draft
    wanted: list[int] = field(default_factory=list)

    def of(self, node: Node, op: str, dtype: pl.DataType, *args: int, option: Any = None) -> pl.Expr:
        """An aggregate of the rows that `node` takes."""
        self.wanted.append(at := self.draft.add(op, dtype, args, option, node.conditions))
        return pl.col(column_name(at))

    def same(self, node: Node) -> pl.Expr:
        return self.of(node, node.op, node.dtype, *node.args, option=node.option)

    def count(self, node: Node) -> pl.Expr:
        return self.of(node, "count", _COUNT, node.args[0], option=False).cast(_FLOAT64)

    def dtype(self, at: int) -> pl.DataType:
        return self.draft.nodes[at].dtype


def check_measurable(op: str, dtype: pl.DataType) -> None:
    if not (dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean):
        raise unsupported(op, dtype)


def in_unit(physical: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """A statistic of dates is a datetime."""
    return physical * _MICROSECONDS_PER_DAY if dtype == pl.Date else physical


def from_real(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """A time is cut to a whole number, and saturates."""
    if dtype.is_float():
        return value.cast(dtype)
    return value.cast(pl.Int128).clip(-(2**63), 2**63 - 1).cast(pl.Int64).cast(dtype)


def _count(states: States, node: Node) -> pl.Expr:
    """The cast fails where Polars' counts would wrap, which takes more rows than a frame of its own can have."""
    return states.same(node).cast(pl.Int64).sum().cast(node.dtype)


def _sum(states: States, node: Node) -> pl.Expr:
    dtype = _FLOAT64 if node.dtype.is_float() else node.dtype
    sums = states.of(node, "sum", dtype, *node.args, option=node.option)
    total = (sums.cast(pl.Int64) if states.dtype(node.args[0]) == pl.Boolean else sums).sum().cast(node.dtype)
    return pl.when(sums.count() > 0).then(total) if node.option else total  # in SQL, a sum of nothing is null


def _real_sum(states: States, node: Node, at: int) -> pl.Expr:
    """Each part's sum of the physical values, which is exact unless they are floats or could pass 128 bits."""
    dtype = states.dtype(at)
    if dtype in (pl.Int128, pl.UInt128):
        at = states.draft.add("cast", dtype := _FLOAT64, (at,), "null")
    if dtype.is_temporal():
        at = states.draft.add("to_physical", pl.Int32() if dtype == pl.Date else pl.Int64(), (at,), ())
    wide = pl.Decimal(38, dtype.scale) if isinstance(dtype, pl.Decimal) else pl.Int128()
    return states.of(node, "sum", _FLOAT64 if dtype.is_float() else wide, at, option=False)


def _mean(states: States, node: Node) -> pl.Expr:
    check_measurable(node.op, dtype := states.dtype(node.args[0]))
    total, rows = _real_sum(states, node, node.args[0]).sum().cast(_FLOAT64), states.count(node).sum()
    return from_real(pl.when(rows > 0).then(in_unit(total / rows, dtype)), node.dtype)


def _itself(states: States, node: Node) -> pl.Expr:
    return REDUCTIONS[node.op](node, states.same(node))


def _has_nulls(states: States, node: Node) -> pl.Expr:
    return states.same(node).any()


def _first_or_last(states: States, node: Node) -> pl.Expr:
    """The parts come in the order of their rows."""
    return REDUCTIONS[node.op](node, states.same(node).filter(states.of(node, "len", _COUNT) > 0))


def _top_k(states: States, node: Node) -> pl.Expr:
    return REDUCTIONS[node.op](node, states.same(node).list.explode(empty_as_null=False, keep_nulls=False))


class _Moments:
    """Chan's formula, on the rows in which no operand is null."""

    def __init__(self, states: States, node: Node) -> None:
        for dtype in map(states.dtype, node.args):
            if not (dtype.is_numeric() or dtype == pl.Boolean):
                raise unsupported(node.op, dtype)
        if len(node.args) > 1:
            known = (states.draft.add("is_not_null", pl.Boolean(), (at,), ()) for at in node.args)
            node = node._replace(conditions=(*node.conditions, *known))
        self._states, self._node, self._counts = states, node, states.count(node)
        self.rows = self._counts.sum()

    def _within(self, a: int, b: int) -> pl.Expr:
        op, args = ("var", (a,)) if a == b else ("cov", (a, b))
        return self._states.of(self._node, op, _FLOAT64, *args, option=0)

    def _offsets(self, at: int) -> pl.Expr:
        """Of the parts' means from the whole one, by way of the highest value, since rounded means would cancel."""
        states, node, counts, dtype = self._states, self._node, self._counts, self._states.dtype(at)
        highest = states.of(node, "max", dtype, at, option=False)
        if dtype == pl.Boolean or (dtype.is_integer() and not isinstance(dtype, WIDE)):
            excess = _real_sum(states, node, at) - counts.cast(pl.Int128) * highest.max().cast(pl.Int128)
            shifted: pl.Expr = pl.when(counts > 0).then(excess.cast(_FLOAT64) / counts)
        else:
            highest, draft = highest.cast(_FLOAT64), states.draft
            x = at if dtype == _FLOAT64 else draft.add("cast", _FLOAT64, (at,), "null")
            scaled = draft.add("mul", _FLOAT64, (x, draft.add("literal", _FLOAT64, (), _SPLITTER.hex())))
            head = draft.add("sub", _FLOAT64, (scaled, draft.add("sub", _FLOAT64, (scaled, x))))
            heads, tails = (_real_sum(states, node, each) for each in (head, draft.add("sub", _FLOAT64, (x, head))))
            top = highest.max()
            top_head = top * _SPLITTER - (top * _SPLITTER - top)
            excess = (heads - counts * top_head) + (tails - counts * (top - top_head))
            is_settled = (self._within(at, at) == 0) | excess.is_nan()  # by equal values, or by one too large to cut
            shifted = pl.when(is_settled).then(highest - top).when(counts > 0).then(excess / counts)
        return shifted - (shifted * counts).sum() / self.rows

    def comoment(self, a: int, b: int) -> pl.Expr:
        return ((self._within(a, b) + self._offsets(a) * self._offsets(b)) * self._counts).sum()


def _covariance(states: States, node: Node) -> pl.Expr:
    """`cov`, and `var` and `std`, for which an operand is paired with itself."""
    moments = _Moments(states, node)
    value = moments.comoment(node.args[0], node.args[-1]) / (moments.rows - node.option)
    if node.op == "cov":
        value = pl.when(moments.rows > 1).then(value).otherwise(0.0)
    return pl.when(moments.rows > node.option).then(value.sqrt() if node.op == "std" else value).cast(node.dtype)


def _correlation(states: States, node: Node) -> pl.Expr:
    moments, (a, b) = _Moments(states, node), node.args
    spread = (moments.comoment(a, a) * moments.comoment(b, b)).sqrt()
    value = pl.when(spread > 0).then(moments.comoment(a, b) / spread).otherwise(float("nan"))
    return pl.when(moments.rows > 0).then(value).cast(node.dtype)


_DEFINITIONS: dict[str, Callable[[States, Node], pl.Expr]] = {
    "len count null_count": _count,
    "has_nulls": _has_nulls,
    "sum": _sum,
    "mean": _mean,
    "min max any all first_non_null last_non_null": _itself,
    "first last": _first_or_last,
    "var std cov": _covariance,
    "corr": _correlation,
    "top_k": _top_k,
}
MERGES = {op: function for ops, function in _DEFINITIONS.items() for op in ops.split()}
