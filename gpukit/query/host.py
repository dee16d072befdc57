"""Turns plan nodes back into Polars expressions.

Polars then does the small work itself: on constants, on a dictionary, on a range of days, or on
aggregated groups.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.finishes import FINISHES
from gpukit.query.plan import Node, Query, literal_value, unsupported
from gpukit.query.terms import Literal


class Function(NamedTuple):
    """`build` takes the operands, and then the options by name. They are in the order of Polars' IR.

    A last option "dtype" is the result's. Every function must be row-wise.
    """

    build: Callable[..., pl.Expr]
    options: tuple[str, ...] = ()


class FailedError(UnsupportedError):
    """Polars raises on some value. It may be one that no row has."""


_OPERATORS = "add sub mul truediv floordiv mod and_ or_ xor eq ne lt le gt ge neg invert abs pow"
# The methods of an expression, by namespace, each with its options.
_METHODS = {
    "": """eq_missing ne_missing fill_null is_null is_not_null is_nan is_not_nan is_finite is_infinite is_between:closed
        is_in:nulls_equal is_close:abs_tol,rel_tol,nans_equal to_physical replace floor ceil round:decimals,mode
        truncate:decimals round_sig_figs:digits sign sqrt cbrt exp log log1p sin cos tan cot arcsin arccos arctan
        sinh cosh tanh arcsinh arccosh arctanh degrees radians""",
    "str": """contains:literal,strict contains_any:ascii_case_insensitive count_matches:literal starts_with ends_with
        find:literal,strict len_bytes len_chars to_lowercase to_uppercase to_titlecase reverse escape_regex slice head
        tail strip_chars strip_chars_start strip_chars_end strip_prefix strip_suffix pad_start:fill_char
        pad_end:fill_char zfill replace:n,literal replace_many:ascii_case_insensitive,leftmost extract:group_index
        extract_all json_path_match to_decimal:scale split:inclusive splitn:n split_exact:n,inclusive""",
    "list": "get:null_on_oob len contains:nulls_equal join:ignore_nulls slice",
    "struct": "field:name",
    "dt": """millennium century year iso_year is_leap_year quarter month days_in_month week weekday day ordinal_day date
        time hour minute second millisecond microsecond nanosecond truncate round offset_by month_start month_end
        to_string:format timestamp:time_unit cast_time_unit:time_unit combine:time_unit convert_time_zone:time_zone
        base_utc_offset dst_offset total_days:fractional total_hours:fractional total_minutes:fractional
        total_seconds:fractional total_milliseconds:fractional total_microseconds:fractional
        total_nanoseconds:fractional""",
}
_DATETIME_PARTS = "year month day hour minute second microsecond ambiguous".split()
DURATION_PARTS = "weeks days hours minutes seconds milliseconds microseconds nanoseconds".split()


def _method(namespace: str, entry: str) -> tuple[str, Function]:
    name, _, options = entry.partition(":")
    path = f"{namespace}.{name}".lstrip(".")
    find = operator.attrgetter(path)
    return path, _with(options.replace(",", " "), lambda x, *args, **named: find(x)(*args, **named))


def _with(options: str, build: Callable[..., pl.Expr]) -> Function:
    return Function(build, tuple(options.split()))


def _clip(x: pl.Expr, *bounds: pl.Expr, has_min: bool, has_max: bool) -> pl.Expr:
    return x.clip(bounds[0] if has_min else None, bounds[-1] if has_max else None)


def _cut(x: pl.Expr, *, breaks: Sequence[float], left_closed: bool, dtype: pl.Enum, **_: Any) -> pl.Expr:
    """`cut` itself is deprecated, and would warn."""
    numbers = x.cast(pl.Float64).fill_nan(None)
    return numbers.bin_intervals(sorted(breaks), labels=dtype.categories.to_list(), right_closed=not left_closed)


def _bins(x: pl.Expr, *, breaks: Literal, labels: Sequence[str] | None, **options: Any) -> pl.Expr:
    return x.bin_intervals(constant(*breaks), labels=list(labels) if labels else False, **options)


def _format(*args: pl.Expr, text: str, insertions: Sequence[int]) -> pl.Expr:
    *pieces, last = (pl.lit(text.encode()[start:stop].decode()) for start, stop in pairwise([0, *insertions, None]))
    return pl.concat_str(*chain.from_iterable(zip(pieces, args, strict=True)), last)


def _replace_strict(x: pl.Expr, old: pl.Expr, new: pl.Expr, *default: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    return x.replace_strict(old, new, return_dtype=dtype, **dict(zip(["default"], default, strict=False)))


def _by_name(function: Callable[..., pl.Expr], names: Sequence[str], args: Sequence[pl.Expr], **more: Any) -> pl.Expr:
    return function(**dict(zip(names, args, strict=True)), **more)


FUNCTIONS: dict[str, Function] = {
    **{name.rstrip("_"): Function(getattr(operator, name)) for name in _OPERATORS.split()},
    **dict(_method(namespace, entry) for namespace, entries in _METHODS.items() for entry in entries.split()),
    "when": Function(lambda condition, chosen, otherwise: pl.when(condition).then(chosen).otherwise(otherwise)),
    "coalesce": Function(pl.coalesce),
    "arctan2": Function(pl.arctan2),
    "min_horizontal": Function(pl.min_horizontal),
    "max_horizontal": Function(pl.max_horizontal),
    "sum_horizontal": _with("ignore_nulls", pl.sum_horizontal),
    "mean_horizontal": _with("ignore_nulls", pl.mean_horizontal),
    "clip": _with("has_min has_max", _clip),
    "cut": _with("breaks labels left_closed include_breaks dtype", _cut),
    "bin_intervals": _with("breaks labels include_intervals right_closed", _bins),
    "replace_strict": _with("dtype", _replace_strict),
    "concat_str": _with("separator ignore_nulls", pl.concat_str),
    "format": _with("text insertions", _format),
    "str.normalize": _with("form", lambda x, form: x.str.normalize(form.upper())),
    "str.to_integer": _with("strict dtype", lambda x, base, **options: x.str.to_integer(base=base, **options)),
    "str.strptime": _with(
        "format strict exact cache dtype", lambda x, rule, **options: x.str.strptime(ambiguous=rule, **options)
    ),
    "dt.replace_time_zone": _with(
        "time_zone non_existent", lambda x, rule, **options: x.dt.replace_time_zone(ambiguous=rule, **options)
    ),
    "dt.replace": Function(lambda x, *parts: _by_name(x.dt.replace, _DATETIME_PARTS, parts)),
    "datetime": _with(
        "time_unit time_zone", lambda *parts, **more: _by_name(pl.datetime, _DATETIME_PARTS, parts, **more)
    ),
    "duration": _with("time_unit", lambda *parts, **more: _by_name(pl.duration, DURATION_PARTS, parts, **more)),
    "sum_of_one": Function(pl.Expr.sum),
    "is_not_true": Function(lambda x: x.ne_missing(True)),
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


def options_of(node: Node) -> dict[str, Any]:
    return dict(zip(FUNCTIONS[node.op].options, node.option or (), strict=True))


def _literal(dtype: pl.DataType, value: Any) -> pl.Expr:
    if isinstance(dtype, pl.List) and value is not None:
        return pl.lit(constant(dtype.inner, value)).implode()  # type: ignore[arg-type]
    return pl.lit(value, pl.Int64).cast(dtype) if dtype.is_temporal() else pl.lit(value, dtype)


def _applied(frame: pl.LazyFrame, node: Node, args: Sequence[pl.Expr], name: str) -> tuple[pl.LazyFrame, pl.Expr]:
    """The node as an expression on a frame, which may need a new column of that name for it."""
    if node.op == "literal":
        return frame, _literal(node.dtype, literal_value(node))
    if node.op == "cast":
        return frame, args[0].cast(node.dtype, strict=node.option == "strict", wrap_numerical=node.option == "wrap")
    if node.op in SQL:
        frame = frame.with_columns(a=args[0], b=args[1])
        return frame.sql(f"SELECT *, a {SQL[node.op]} b AS {name} FROM self"), pl.col(name)
    if node.op in FINISHES:
        return frame, FINISHES[node.op](*args, *node.option)
    if node.op not in FUNCTIONS:
        raise unsupported(node.op)
    return frame, FUNCTIONS[node.op].build(*args, **options_of(node))


def _frame(inputs: Mapping[int, pl.Series]) -> pl.LazyFrame:
    """With no inputs it has one row, for constants."""
    columns = [series.alias(column_name(index)) for index, series in inputs.items()]
    return pl.LazyFrame(columns or [pl.Series("row", [None])])


def compute(query: Query, inputs: Mapping[int, pl.Series], outputs: Sequence[tuple[str, int]]) -> pl.DataFrame:
    """The named nodes, given the values of some nodes under them."""
    frame, built = _frame(inputs), {index: pl.col(column_name(index)) for index in inputs}
    for index in query.needed((index for _, index in outputs), stop=inputs):
        if index not in built:
            node, name = query.nodes[index], column_name(index)
            frame, built[index] = _applied(frame, node, [built[arg] for arg in node.args], name)
            if node.args and not inputs:  # as one expression, constants that build on each other could double in size
                frame, built[index] = frame.with_columns(built[index].alias(name)), pl.col(name)
    names = [f"out{position}" for position in range(len(outputs))]  # a user's name could read as a pattern
    columns = [built[index].alias(name) for name, (_, index) in zip(names, outputs, strict=True)]
    if query.nodes[outputs[0][1]].op != "hist":  # which has a length of its own; constants take that of the inputs
        frame, columns = frame.with_columns(columns), list(map(pl.col, names))
    result = frame.select(columns).collect(engine="in-memory")
    result.columns = [name for name, _ in outputs]
    return result


def compute_early(query: Query, inputs: Mapping[int, pl.Series], index: int) -> pl.Series:
    """One node, while planning, given the values of some nodes under it."""
    node = query.nodes[index]
    types = [query.nodes[arg].dtype for arg in node.args]
    return _checked(node, types, lambda: compute(query, inputs, [("", index)]))


def evaluate(node: Node, operands: Sequence[pl.Series | Literal]) -> pl.Series:
    """One node, while planning, given its operands."""

    def run() -> pl.DataFrame:
        inputs = {at: each for at, each in enumerate(operands) if isinstance(each, pl.Series)}
        args = [_literal(*each) if at not in inputs else pl.col(column_name(at)) for at, each in enumerate(operands)]
        frame, expression = _applied(_frame(inputs), node, args, "applied")
        return frame.select(out=expression).collect(engine="in-memory")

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
