"""Has Polars run a part's share of a query, on rows that are on the host."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_, methodcaller

import polars as pl

from gpukit.query.host import column_name
from gpukit.query.host.guarded import GuardedProgram
from gpukit.query.plan import Node, Query
from gpukit.query.plans.scan import PolarsMayRaiseError
from gpukit.query.translate.scalars import DIVISIONS
from gpukit.table.arrow import to_frame

_ROW = "row"


def _sum(node: Node, x: pl.Expr) -> pl.Expr:
    total = x.cast(node.dtype).sum()
    return pl.when(x.count() > 0).then(total) if node.option else total


def _top_k(node: Node, x: pl.Expr) -> pl.Expr:
    descending, nulls_last, length = node.option
    return x.sort(descending=descending, nulls_last=nulls_last).slice(0, length).implode()


# The aggregates that partial states are made of. Each takes the node and its operands.
REDUCTIONS: dict[str, Callable[..., pl.Expr]] = {
    "len": lambda _, x: x.len(),
    "count": lambda _, x: x.count(),
    "null_count": lambda _, x: x.null_count(),
    "has_nulls": lambda _, x: x.has_nulls(),
    "sum": _sum,
    "min": lambda node, x: x.nan_min() if node.option else x.min(),
    "max": lambda node, x: x.nan_max() if node.option else x.max(),
    "first": lambda _, x: x.first(),
    "last": lambda _, x: x.last(),
    "first_non_null": lambda _, x: x.first(ignore_nulls=True),
    "last_non_null": lambda _, x: x.last(ignore_nulls=True),
    "any": lambda node, x: x.any(ignore_nulls=node.option),
    "all": lambda node, x: x.all(ignore_nulls=node.option),
    "var": lambda node, x: x.cast(node.dtype).var(ddof=node.option),
    "cov": lambda node, x, y: pl.cov(x.cast(node.dtype), y.cast(node.dtype), ddof=node.option),
    "top_k": _top_k,
}


def _given_bin(node: Node, x: pl.Expr) -> pl.Expr:
    edges = node.option
    below = pl.lit(pl.Series(edges[1:-1], dtype=pl.Float64)).search_sorted(x, side="left")
    return pl.when(x.is_between(edges[0], edges[-1])).then(below)


def _even_bin(node: Node, x: pl.Expr, lowest: pl.Expr, highest: pl.Expr) -> pl.Expr:
    """A guess, put right by the edges on either side, which are rounded as those of `hist` are."""
    bins, margin = node.option, pl.when(lowest < highest).then(0.0).otherwise(0.5)
    start, stop = lowest - margin, highest + margin
    # Polars would multiply by the reciprocal of a literal.
    width = pl.when(lowest < highest).then(highest - lowest).otherwise(1.0) / (lowest.is_null() + float(bins))
    first = 0 * width + start  # NaN if the width is infinite, and then no value is in a bin
    guess = (bins / (stop - first) * (x - first)).fill_nan(0).floor().clip(0, bins - 1)
    found = guess - (x <= guess * width + start) + (x > (guess + 1) * width + start)
    return pl.when(x.is_between(first, stop) & x.is_not_nan()).then(found.clip(0, bins - 1).cast(node.dtype))


def _by_constant(node: Node, x: pl.Expr, divisor: pl.Expr) -> pl.Expr:
    """Polars multiplies by the reciprocal, but would not in a part of which only one row is left."""
    x, divisor = x.cast(node.dtype), divisor.cast(node.dtype)
    quotient = x * (pl.lit(1, node.dtype) / divisor)
    if node.op == "truediv":
        return quotient
    return quotient.floor() if node.op == "floordiv" else x - divisor * quotient.floor()


def _looked_up(node: Node, _slot: pl.Expr) -> pl.Expr:
    return pl.col(node.option)


def _valid_if(_: Node, x: pl.Expr, condition: pl.Expr) -> pl.Expr:
    return pl.when(condition).then(x)


# What no Polars function stands for. Each takes the node and its operands.
_SPELLED_OUT: dict[str, Callable[..., pl.Expr]] = {
    "joined": lambda *_: pl.lit(True),
    "looked_up": _looked_up,
    "valid_if": _valid_if,
    "given_bin": _given_bin,
    "even_bin": _even_bin,
}


def grouped(rows: pl.LazyFrame, keys: Sequence[str], aggregates: list[pl.Expr], ordered: str | None) -> pl.LazyFrame:
    """Groups in the order of their "last" rows, or else their first. A key is that row's, since zeros differ."""
    if not keys:
        return rows.select(aggregates)
    if ordered != "last":
        return rows.group_by(keys, maintain_order=True).agg(aggregates)
    groups = rows.with_row_index("place").group_by(pl.col(keys).name.prefix("by_"))
    return groups.agg(*aggregates, pl.col(*keys, "place").last()).sort("place")


class _Replay(GuardedProgram):
    """Its inputs are the query's columns and the rows' numbers, which may be positions in a slice."""

    def __init__(self, query: Query, inputs: Sequence[int], lookups: Sequence[pl.DataFrame]) -> None:
        self._lookups = lookups
        super().__init__(query, inputs, query.outputs, selects=True)
        if not query.outputs:  # a selection of no columns would lose the number of rows
            self._steps[-1] = methodcaller("drop", pl.selectors.all())

    def _select(self) -> None:
        super()._select()
        query = self._query
        if query.keys is None:
            return
        keys = list(map(self._column, query.keys))
        names = {at: column_name(at) for _, at in query.outputs}
        aggregates = [self._aggregate(query.nodes[at]).alias(name) for at, name in names.items() if name not in keys]
        self._steps.append(lambda rows: grouped(rows, keys, aggregates, query.ordered))
        self._built = {at: pl.col(name) for at, name in names.items()}

    def _column(self, index: int) -> str:
        """The name of a column with the node's value for every row, even if it is a constant."""
        return self._added(column_name(index), self._expression(index))

    def _aggregate(self, node: Node) -> pl.Expr:
        operands = [pl.col(self._column(at)) for at in node.args] or [pl.col(_ROW)]
        if node.conditions:
            holds = reduce(and_, map(self._expression, node.conditions))
            taken = pl.col(self._added(f"taken{len(self._steps)}", holds))
            operands = [each.filter(taken) for each in operands]
        return REDUCTIONS[node.op](node, *operands).cast(node.dtype)

    def _written(self, node: Node, args: Sequence[pl.Expr], name: str) -> pl.Expr:
        if node.op == "slot":
            return self._joined(node, args, name)
        if node.op in DIVISIONS and node.dtype.is_float() and list(map(self._is_constant, node.args)) == [False, True]:
            return _by_constant(node, *args)
        return _SPELLED_OUT[node.op](node, *args) if node.op in _SPELLED_OUT else super()._written(node, args, name)

    def _is_constant(self, index: int) -> bool:
        under = (self._query.nodes[at] for at in self._query.needed([index]))
        return all(node.op == "literal" or (node.args and node.op != "valid_if") for node in under)

    def _joined(self, node: Node, args: Sequence[pl.Expr], name: str) -> pl.Expr:
        """A left join with the lookup, whose first columns are its keys."""
        lookup = self._lookups[node.option.level]
        ours = [self._added(f"key{len(self._steps)}", each) for each in args or [pl.lit(True)]]
        theirs = lookup.lazy().rename(dict(zip(lookup.columns[: len(args)], ours, strict=False)))
        theirs = theirs.with_columns(pl.lit(True).alias(each) for each in ([name] if args else [name, *ours]))
        self._steps.append(methodcaller("join", theirs, ours, "left", nulls_equal=True, maintain_order="left_right"))
        return pl.col(name)


def replay(query: Query, frame: pl.DataFrame, lookups: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The result of a query whose aggregates are its outputs. `lookups` has a frame for each level of slots."""
    frame = (frame if query.source is None else replay(query.source, frame, lookups)).slice(0, query.limit)
    kinds = ("column", "row_number", "in_slice")
    inputs = {at: node for at, node in enumerate(query.nodes) if node.op in kinds}
    columns = {column_name(at): _input(node, frame) for at, node in inputs.items()}
    columns[_ROW] = pl.Series([True]).new_from_index(0, frame.height)
    try:
        return _Replay(query, list(inputs), lookups).run(to_frame(columns, frame.height))
    except pl.exceptions.PolarsError:  # its message would name our columns, not the user's
        raise PolarsMayRaiseError from None


def _input(node: Node, frame: pl.DataFrame) -> pl.Series:
    if node.op == "column":
        return frame.get_column(node.option)
    numbers = pl.int_range(frame.height, dtype=pl.UInt32, eager=True)
    if node.op == "row_number":
        return numbers
    start, length = node.option
    return numbers.is_between(start, start + length, closed="left")
