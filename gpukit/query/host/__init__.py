"""Turns plan nodes back into Polars expressions.

Polars then does the small work itself: on constants, on a dictionary, on a range of days, or on
aggregated groups.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from math import inf
from operator import methodcaller
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.host.finishes import FINISHES
from gpukit.query.host.functions import FUNCTIONS, SQL, constant, options_of
from gpukit.query.lowering.terms import Literal
from gpukit.query.plan import Node, Query, literal_value, unsupported
from gpukit.table.arrow import to_frame

type Step = Callable[[pl.LazyFrame], pl.LazyFrame]

# An expression of more operations becomes a column.
_LARGEST_TREE = 64


class FailedError(UnsupportedError):
    """Polars raises on some value. It may be one that no row has."""


def column_name(index: int) -> str:
    return f"n{index}"


def _literal(dtype: pl.DataType, value: Any) -> pl.Expr:
    if isinstance(dtype, pl.List) and value is not None:
        return pl.lit(constant(dtype.inner, value)).implode()  # type: ignore[arg-type]
    return pl.lit(value, pl.Int64).cast(dtype) if dtype.is_temporal() else pl.lit(value, dtype)


def _applied(steps: list[Step], node: Node, args: Sequence[pl.Expr], name: str) -> pl.Expr:
    """The node as an expression on a frame, which may need a further step and a column of that name for it."""
    if node.op == "literal":
        return _literal(node.dtype, literal_value(node))
    if node.op == "cast":
        return args[0].cast(node.dtype, strict=node.option == "strict", wrap_numerical=node.option == "wrap")
    if node.op in SQL:
        text = f"SELECT *, a {SQL[node.op]} b AS {name} FROM self"
        steps += [methodcaller("with_columns", a=args[0], b=args[1]), methodcaller("sql", text)]
        return pl.col(name)
    if node.op in FINISHES:
        return FINISHES[node.op](*args, *node.option)
    if node.op not in FUNCTIONS:
        raise unsupported(node.op)
    return FUNCTIONS[node.op].build(*args, **options_of(node))


def _frame(inputs: Mapping[int, pl.Series]) -> pl.DataFrame:
    """With no inputs it has one row, for constants."""
    columns = {column_name(index): series for index, series in inputs.items()} or {"row": pl.Series([None])}
    return to_frame(columns, 1)


def _through(steps: Sequence[Step], frame: pl.DataFrame, **options: Any) -> pl.DataFrame:
    query = reduce(lambda lazy, step: step(lazy), steps, frame.lazy())
    result: pl.DataFrame = query.collect(engine="in-memory", **options)
    return result


class Program:
    """The named nodes, given the values of some nodes under them in columns of their `column_name`.

    One that `selects` applies the query's filters, order and slice too.
    """

    def __init__(
        self, query: Query, inputs: Collection[int], outputs: Sequence[tuple[str, int]], *, selects: bool = False
    ) -> None:
        self._query, self._names = query, [name for name, _ in outputs]
        self._built = {index: pl.col(column_name(index)) for index in inputs}
        self._sizes: dict[int, float] = {}  # of the trees; what is not row-wise cannot be a column, and has -inf
        self._steps: list[Step] = []
        if selects:
            self._select()
        names = [f"out{position}" for position in range(len(outputs))]  # a user's name could read as a pattern
        columns = [self._expression(index).alias(name) for name, (_, index) in zip(names, outputs, strict=True)]
        computed = [at for at in query.needed((at for _, at in outputs), stop=inputs) if at not in inputs]
        if computed and not any(query.nodes[at].op in FINISHES for at in computed):
            self._steps.append(methodcaller("with_columns", columns))  # so constants take the length of the frame
            columns = list(map(pl.col, names))
        self._steps.append(methodcaller("select", columns))

    def _select(self) -> None:
        for index in self._query.filters:
            self._filter(index)
        self._arrange()

    def _filter(self, index: int) -> None:
        if (node := self._query.nodes[index]).op == "in_slice":
            self._steps.append(methodcaller("slice", *node.option))
        else:
            self._steps.append(methodcaller("filter", self._expression(index)))

    def _arrange(self) -> None:
        query = self._query
        if query.order:
            indices, descending, nulls_last = map(list, zip(*query.order, strict=True))
            keys = list(map(self._expression, indices))
            how = {"descending": descending, "nulls_last": nulls_last, "maintain_order": True, "multithreaded": False}
            self._steps.append(methodcaller("sort", keys, **how))
        if query.slice:
            self._steps.append(methodcaller("slice", *query.slice))

    def _expression(self, root: int) -> pl.Expr:
        built = self._built
        for index in () if root in built else self._query.needed([root], stop=built):
            if index not in built:
                node, name = self._query.nodes[index], column_name(index)
                built[index] = self._kept(index, self._written(node, [built[arg] for arg in node.args], name))
        return built[root]

    def _kept(self, index: int, value: pl.Expr) -> pl.Expr:
        """What later nodes take for a node. Polars' expressions are trees, which a node used twice doubles."""
        node = self._query.nodes[index]
        size = -inf if node.op in FINISHES else 1 + sum(self._sizes.get(arg, 1) for arg in node.args)
        if size > _LARGEST_TREE:
            return pl.col(self._added(column_name(index), value))
        self._sizes[index] = size
        return value

    def _added(self, name: str, value: pl.Expr) -> str:
        self._steps.append(methodcaller("with_columns", value.alias(name)))
        return name

    def _written(self, node: Node, args: Sequence[pl.Expr], name: str) -> pl.Expr:
        return _applied(self._steps, node, args, name)

    def run(self, frame: pl.DataFrame, **options: Any) -> pl.DataFrame:
        """The options are those of `collect`."""
        result = _through(self._steps, frame, **options)
        result.columns = self._names
        return result


def compute_early(query: Query, inputs: Mapping[int, pl.Series], index: int) -> pl.Series:
    """One node, while planning, given the values of some nodes under it."""
    node = query.nodes[index]
    types = [query.nodes[arg].dtype for arg in node.args]
    return _checked(node, types, lambda: Program(query, inputs, [("", index)]).run(_frame(inputs)))


def evaluate(node: Node, operands: Sequence[pl.Series | Literal]) -> pl.Series:
    """One node, while planning, given its operands."""

    def run() -> pl.DataFrame:
        inputs = {at: each for at, each in enumerate(operands) if isinstance(each, pl.Series)}
        args = [_literal(*each) if at not in inputs else pl.col(column_name(at)) for at, each in enumerate(operands)]
        steps: list[Step] = []
        expression = _applied(steps, node, args, "applied")
        return _through([*steps, methodcaller("select", out=expression)], _frame(inputs))

    return _checked(node, [each.dtype for each in operands], run)


def _checked(node: Node, types: Sequence[pl.DataType], run: Callable[[], pl.DataFrame]) -> pl.Series:
    """An error may concern no row of the table, so Polars is left to judge."""
    try:
        series = run().to_series()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise FailedError(f"`{node.op}` fails on some value: {str(error).splitlines()[0]}") from None
    if series.dtype != node.dtype:
        raise unsupported(node.op, *types)
    return series
