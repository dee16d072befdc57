"""Reads the name and the options of a function in Polars' IR."""

import re
from functools import cache
from typing import Any, NamedTuple

import polars as pl
from polars._plr import PySeries

from gpukit.errors import UnsupportedError
from gpukit.query.host.functions import FUNCTIONS, SQL
from gpukit.query.lowering.terms import Literal
from gpukit.query.plan import unsupported

_NAMESPACES = {
    "": "",
    "BooleanFunction": "",
    "StringFunction": "str.",
    "TemporalFunction": "dt.",
    "ListFunction": "list.",
    "StructFunction": "struct.",
}
# Where the IR's name is not the one that users write.
_RENAMED = dict(
    pair.split(":")
    for pair in """not:invert negate:neg atan2:arctan2 str.lowercase:str.to_lowercase str.uppercase:str.to_uppercase
    str.titlecase:str.to_titlecase str.z_fill:str.zfill str.split_n:str.splitn str.concat_horizontal:concat_str
    str.format:format list.length:list.len struct.field_by_name:struct.field dt.week_day:dt.weekday
    dt.time_stamp:dt.timestamp dt.d_s_t_offset:dt.dst_offset dt.datetime_function:datetime dt.duration:duration
    """.split()
)
# Functions that cast their numbers to the result's dtype, which the IR does not show.
_ON_ANY_NUMBER = frozenset("sqrt cbrt exp log log1p".split())
_ON_FLOATS = _ON_ANY_NUMBER.union(
    "pow sin cos tan cot arcsin arccos arctan arctan2 sinh cosh tanh degrees radians".split()
)


class Function(NamedTuple):
    """Stands for the view of a function whose name Polars does not put in a tuple."""

    function_data: tuple[Any, ...]
    input: list[int]


def view_of(visitor: Any, expression: int) -> Any:
    try:
        view = visitor.view_expression(expression)
    except (NotImplementedError, ValueError, OverflowError, pl.exceptions.PanicException) as error:
        raise UnsupportedError(f"Polars does not describe one of the expressions: {error}") from None
    data = getattr(view, "function_data", ())
    return view if isinstance(data, tuple) else Function((data,), view.input)


def parse(view: Any) -> tuple[str, list[Any]]:
    name, *options = view.function_data
    return _our_name(str(name)), options


@cache
def _our_name(name: str) -> str:
    family, _, op = name.rpartition(".")
    op = _NAMESPACES.get(family, f"{family}.") + re.sub(r"(?<=.)(?=[A-Z])", "_", op).lower()
    return _RENAMED.get(op, op)


def checked_options(op: str, options: list[Any], dtype: pl.DataType) -> tuple[Any, ...]:
    """The options of a known row-wise function, in a form that can be hashed."""
    if op in SQL:
        return tuple(options)
    if op not in FUNCTIONS:
        raise unsupported(op)
    names = FUNCTIONS[op].options
    values = (*map(_hashable, options), *([dtype] if "dtype" in names else []))
    if len(values) != len(names):
        raise UnsupportedError(f"`{op}` has options that gpukit does not know")
    if op == "str.strptime" and options[0] is None:
        raise UnsupportedError("with no format, Polars parses times by the first row, which is not row-wise")
    # Polars' schema names the intervals of unsorted breaks wrongly.
    if op == "cut" and not (isinstance(dtype, pl.Enum) and (options[1] or options[0] == sorted(options[0]))):
        raise UnsupportedError("`cut` runs on the device only with ascending breaks, and without `include_breaks`")
    return values


def _hashable(option: Any) -> Any:
    if isinstance(option, PySeries):
        series = pl.Series._from_pyseries(option)
        if series.dtype.is_nested():
            raise unsupported("an option", series.dtype)
        return Literal(series.dtype, tuple(series.to_physical() if series.dtype.is_temporal() else series))
    return tuple(option) if isinstance(option, list) else option


def casts_operand(op: str, dtype: pl.DataType, operand: pl.DataType) -> bool:
    """Whether a function first casts such an operand to its result's dtype."""
    if operand == dtype:
        return False
    if op == "clip":
        return True
    is_taken = operand.is_numeric() and (not operand.is_decimal() or op in _ON_ANY_NUMBER)
    return is_taken and dtype.is_float() and op in _ON_FLOATS
