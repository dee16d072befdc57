"""The row-wise functions that plan nodes can name, and how to write each as a Polars expression."""

import operator
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import polars as pl

from gpukit.query.lowering.terms import Literal
from gpukit.query.plan import Node


class Function(NamedTuple):
    """`build` takes the operands, and then the options by name. They are in the order of Polars' IR.

    A last option "dtype" is the result's. Every function must be row-wise.
    """

    build: Callable[..., pl.Expr]
    options: tuple[str, ...] = ()


_OPERATORS = "add sub mul truediv floordiv mod and_ or_ xor eq ne lt le gt ge neg invert abs pow"
# The methods of an expression, by namespace, each with its options.
_METHODS = {
    "": """eq_missing ne_missing fill_null is_null is_not_null is_nan is_not_nan is_finite is_infinite is_between:closed
        is_in:nulls_equal is_close:abs_tol,rel_tol,nans_equal to_physical replace floor ceil round:decimals,mode
        truncate:decimals round_sig_figs:digits sign sqrt cbrt exp log log1p sin cos tan cot arcsin arccos arctan
        sinh cosh tanh arcsinh arccosh arctanh degrees radians hash:seed""",
    "str": """contains:literal,strict contains_any:ascii_case_insensitive count_matches:literal starts_with ends_with
        find:literal,strict len_bytes len_chars to_lowercase to_uppercase to_titlecase reverse escape_regex slice head
        tail strip_chars strip_chars_start strip_chars_end strip_prefix strip_suffix pad_start:fill_char
        pad_end:fill_char zfill replace:n,literal replace_many:ascii_case_insensitive,leftmost extract:group_index
        extract_all json_path_match to_decimal:scale split:inclusive splitn:n split_exact:n,inclusive
        from_code_point find_many:ascii_case_insensitive,overlapping,leftmost
        extract_many:ascii_case_insensitive,overlapping,leftmost""",
    "list": """get:null_on_oob len contains:nulls_equal join:ignore_nulls slice min max sum mean
        sort:descending,nulls_last count_matches drop_nulls arg_min arg_max gather:null_on_oob to_struct:fields""",
    "struct": "field:name rename_fields:names",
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
    "str.hex_encode": Function(lambda x: x.str.encode("hex")),
    "str.base64_encode": Function(lambda x: x.str.encode("base64")),
    "str.hex_decode": _with("strict", lambda x, strict: x.str.decode("hex", strict=strict)),
    "str.base64_decode": _with("strict", lambda x, strict: x.str.decode("base64", strict=strict)),
    "list.set_operation": _with("name", lambda x, other, name: getattr(x.list, f"set_{name}")(other)),
    "str.extract_groups": _with("fields pattern", lambda x, pattern, **_: x.str.extract_groups(pattern)),
    "str.split_regex": _with("inclusive strict", lambda x, by, **options: x.str.split(by, literal=False, **options)),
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
    "sum_of_one": Function(lambda x: x.first().sum()),  # the constant may have become a column
    "is_not_true": Function(lambda x: x.ne_missing(True)),
}
# What only Polars' SQL can say.
SQL = {"trunc_rem": "%", "trunc_int_div": "//", "decimal_mul": "*", "decimal_div": "/"}
ARITHMETIC = frozenset({"add", "sub", "mul", "truediv", "floordiv", "mod"})
# Operations that no value makes Polars refuse, and those that only a decimal does.
_TOTAL = frozenset(
    """and or xor eq ne lt le gt ge eq_missing ne_missing invert neg abs when fill_null coalesce is_null is_not_null
    is_nan is_not_nan is_finite is_infinite is_not_true is_between is_in to_physical sum_of_one""".split()
)
_TOTAL_ON_NUMBERS = ARITHMETIC | {"trunc_int_div", "trunc_rem"}


def can_fail(op: str, dtype: pl.DataType, option: Any) -> bool:
    if op == "cast":
        return option == "strict" or dtype.is_decimal()
    return dtype.is_decimal() if op in _TOTAL_ON_NUMBERS else op not in _TOTAL


def constant(dtype: pl.DataType, values: Sequence[Any]) -> pl.Series:
    """A series of the physical values that literal nodes hold."""
    if dtype.is_temporal():
        return pl.Series(values, dtype=pl.Int64).cast(dtype)
    return pl.Series(values, dtype=dtype)


def options_of(node: Node) -> dict[str, Any]:
    return dict(zip(FUNCTIONS[node.op].options, node.option or (), strict=True))
