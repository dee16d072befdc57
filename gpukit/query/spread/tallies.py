"""Aggregates that need all of a group's values, from each distinct value and the number of rows that have it."""

from collections.abc import Callable, Sequence

import polars as pl

from gpukit.query.plan import Node, unsupported
from gpukit.query.spread.merges import check_measurable, from_real, in_unit

# The positions, among a group's values, of the two that a quantile lies between. Each takes the exact position.
_POSITIONS: dict[str, tuple[Callable[[pl.Expr], pl.Expr], ...]] = {
    "nearest": (lambda at: at.round(mode="half_away_from_zero"),),
    "lower": (pl.Expr.floor,),
    "higher": (pl.Expr.ceil,),
    "equiprobable": (lambda at: at.ceil() - 1,),
    **dict.fromkeys(("median", "linear", "midpoint"), (pl.Expr.floor, pl.Expr.ceil)),
}


def _quantile(node: Node, values: Sequence[pl.Expr], counts: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """The values ascend, nulls first. Positions are rounded as Polars rounds them."""
    (method, share), (value,) = node.option, values
    check_measurable(node.op, dtype)
    if method not in _POSITIONS:
        raise unsupported(node.op, dtype)
    real = (value.to_physical() if dtype.is_temporal() else value).cast(pl.Float64)
    counts = counts.cast(pl.Float64) * value.is_not_null()
    exact = (counts.sum() if method == "equiprobable" else counts.sum() - 1) * share
    positions = [choose(exact) for choose in _POSITIONS[method]]
    lower, *others = (real.filter(counts.cum_sum() > at).first(ignore_nulls=True) for at in positions)
    result = lower
    for upper in others:
        between = (lower + upper) / 2 if method == "midpoint" else (exact - positions[0]) * (upper - lower) + lower
        result = pl.when(lower == upper).then(lower).otherwise(between)
    return from_real(in_unit(result, dtype), node.dtype)


def _n_unique(node: Node, values: Sequence[pl.Expr], _counts: pl.Expr, _dtype: pl.DataType) -> pl.Expr:
    fields = [value.alias(str(at)) for at, value in enumerate(values)]
    return (pl.struct(fields) if len(fields) > 1 else fields[0]).n_unique().cast(node.dtype)


# Each takes the node, its operands, their counts and the first one's dtype.
TALLIED: dict[str, Callable[[Node, Sequence[pl.Expr], pl.Expr, pl.DataType], pl.Expr]] = {
    "quantile": _quantile,
    "n_unique": _n_unique,
}
