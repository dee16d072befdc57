"""Turns plan nodes back into Polars expressions.

Polars then does the small work itself: on constants, on a dictionary, or on aggregated groups.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.plan import Node, Query, literal_value, unsupported

_OPERATORS = "add sub mul truediv floordiv mod and_ or_ xor eq ne lt le gt ge neg invert abs pow"
_METHODS = (
    "eq_missing ne_missing fill_null is_null is_not_null is_nan is_not_nan is_finite is_infinite is_between "
    "to_physical floor ceil round round_sig_figs sign sqrt cbrt exp log log1p"
)
# Each takes the operands, and then the node's options.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name.rstrip("_"): getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(pl.Expr, name) for name in _METHODS.split()},
    "when": lambda condition, chosen, otherwise: pl.when(condition).then(chosen).otherwise(otherwise),
    "coalesce": pl.coalesce,
    "is_in": lambda x, values, nulls_equal: x.is_in(values, nulls_equal=nulls_equal),
    "clip": lambda x, *rest: x.clip(rest[0] if rest[-2] else None, rest[-3] if rest[-1] else None),
    "min_horizontal": pl.min_horizontal,
    "max_horizontal": pl.max_horizontal,
    "sum_horizontal": lambda *args: pl.sum_horizontal(args[:-1], ignore_nulls=args[-1]),
    "mean_horizontal": lambda *args: pl.mean_horizontal(args[:-1], ignore_nulls=args[-1]),
    "TemporalFunction.datetime_function": lambda *args: pl.datetime(
        *args[:7], ambiguous=args[7], time_unit=args[8], time_zone=args[9]
    ),
    "sum_of_one": pl.Expr.sum,
    "is_not_true": lambda x: x.ne_missing(True),
}
# What only Polars' SQL can say.
SQL = {"trunc_rem": "%", "trunc_int_div": "//", "decimal_mul": "*", "decimal_div": "/"}


def column_name(index: int) -> str:
    return f"n{index}"


def constant(dtype: pl.DataType, values: Sequence[Any]) -> pl.Series:
    """A series of the physical values that literal nodes hold."""
    if dtype.is_temporal():
        return pl.Series(values, dtype=pl.Int64).cast(dtype)
    return pl.Series(values, dtype=dtype)


def _literal(node: Node) -> pl.Expr:
    if isinstance(node.dtype, pl.List):
        return pl.lit(constant(node.dtype.inner, node.option)).implode()  # type: ignore[arg-type]
    if node.dtype.is_temporal():
        return pl.lit(node.option, pl.Int64).cast(node.dtype)
    return pl.lit(literal_value(node), node.dtype)


def compute(query: Query, inputs: Mapping[int, pl.Series], outputs: Sequence[tuple[str, int]]) -> pl.DataFrame:
    """The named nodes, given the values of some nodes under them."""
    frame = pl.LazyFrame([series.alias(column_name(index)) for index, series in inputs.items()])
    built = {index: pl.col(column_name(index)) for index in inputs}
    for index in query.needed((index for _, index in outputs), stop=inputs):
        node = query.nodes[index]
        if index in built:
            continue
        args = [built[arg] for arg in node.args]
        if node.op == "literal":
            built[index] = _literal(node)
        elif node.op == "cast":
            built[index] = args[0].cast(
                node.dtype, strict=node.option == "strict", wrap_numerical=node.option == "wrap"
            )
        elif node.op in SQL:
            frame = frame.with_columns(a=args[0], b=args[1])
            frame = frame.sql(f"SELECT *, a {SQL[node.op]} b AS {column_name(index)} FROM self")
            built[index] = pl.col(column_name(index))
        elif node.op in FUNCTIONS:
            built[index] = FUNCTIONS[node.op](*args, *node.option or ())
        else:
            raise unsupported(node.op)
    names = [f"out{position}" for position in range(len(outputs))]  # a user's name could read as a pattern
    widen = frame.with_columns if inputs else frame.select
    frame = widen(built[index].alias(name) for name, (_, index) in zip(names, outputs, strict=True)).select(names)
    result = frame.collect(engine="in-memory")
    result.columns = [name for name, _ in outputs]
    return result


def compute_early(query: Query, inputs: Mapping[int, pl.Series], index: int) -> pl.Series:
    """One node, while planning. An error may concern no row of the table, so Polars is left to judge."""
    node = query.nodes[index]
    try:
        series = compute(query, inputs, [("", index)]).to_series()
    except pl.exceptions.PolarsError as error:
        raise UnsupportedError(f"`{node.op}` fails on some value: {str(error).splitlines()[0]}") from None
    if series.dtype != node.dtype:
        raise unsupported(node.op, *(query.nodes[arg].dtype for arg in node.args))
    return series
