"""Spells `value_counts` and `hist` out as a group-by, whose counts the host puts in shape."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.translate import functions, reductions, windows
from gpukit.query.translate.expressions import Expressions

_COUNT, _FLOAT64 = pl.UInt32(), pl.Float64()
_DEFAULT_BINS = 10


class Part(NamedTuple):
    """A tally, or a field or a slice of one."""

    view: Any
    dtype: pl.DataType
    steps: list[tuple[str, pl.DataType, tuple[Any, ...]]]  # the op, dtype and option of each node on top of it


def _value_counts(found: Expressions, view: Any, dtype: pl.DataType, value: int) -> tuple[int, int]:
    _, sort, _parallel, _name, normalize = view.function_data
    return value, found.node("value_counts", dtype, (value, found.node("len", _COUNT)), (sort, normalize, dtype))


def _hist(found: Expressions, view: Any, dtype: pl.DataType, value: int) -> tuple[int, int]:
    _, count, *shape = view.function_data
    if not (found.dtype(value).is_integer() or found.dtype(value).is_float()) or count == 0:
        raise UnsupportedError("`hist` runs on the device only with some bins, and integers or floats")
    x = found.node("cast", _FLOAT64, (value,), "null")
    ends = tuple(found.node(op, _FLOAT64, (x,), False) for op in ("min", "max"))
    if len(view.input) == 1:
        edges, per_row = None, (windows.broadcast(found, end, ()) for end in ends)
        key = found.node("even_bin", _COUNT, (x, *per_row), count or _DEFAULT_BINS)
    else:
        key = found.node("given_bin", _COUNT, (x,), edges := _edges(found.view(view.input[1])))
    return key, found.node("hist", dtype, (key, found.node("len", _COUNT), *ends), (edges, count, *shape, dtype))


def _edges(view: Any) -> tuple[float, ...]:
    if type(view).__name__ == "Literal" and type(view.value).__name__ == "PySeries" and view.dtype.is_numeric():
        edges = pl.Series._from_pyseries(view.value).cast(_FLOAT64)
        if len(edges) > 1 and not edges.has_nulls() and all(a < b for a, b in pairwise(edges)):
            return tuple(edges)
    raise UnsupportedError("`hist` runs on the device only with literal, rising edges")


# Each takes the function's view, its dtype and its operand. It gives the key and the result.
_TALLIES: dict[str | None, Callable[[Expressions, Any, pl.DataType, int], tuple[int, int]]] = {
    "value_counts": _value_counts,
    "hist": _hist,
}


def parse(visitor: Any, expressions: dict[str, int]) -> dict[str, Part]:
    """The selected expressions, if each is a part of a tally."""
    parts = {}
    for name, expression in expressions.items():
        if (part := _part(visitor, expression)) is None:
            return {}
        parts[name] = part
    return parts


def _part(visitor: Any, expression: int) -> Part | None:
    view = functions.view_of(visitor, expression)
    if (name := reductions.function_name(view)) in _TALLIES:
        return Part(view, visitor.get_dtype(expression), [])
    if type(view).__name__ == "Slice" and (part := _part(visitor, view.input)):
        op, option = "slice", reductions.slice_of(view, partial(functions.view_of, visitor))
    elif name == "StructFunction.FieldByName" and (part := _part(visitor, view.input[0])):
        op, option = "struct.field", view.function_data[1:]
    else:
        return None
    return part._replace(steps=[*part.steps, (op, visitor.get_dtype(expression), option)])


def counted(found: Expressions, parts: dict[str, Part]) -> tuple[int, dict[str, int]]:
    """The key and the results. Each part's operand is the column of its name."""
    keys, results = set(), {}
    for name, (view, dtype, steps) in parts.items():
        key, results[name] = _TALLIES[reductions.function_name(view)](found, view, dtype, found.columns[name])
        keys.add(key)
        for op, step_dtype, option in steps:
            results[name] = found.node(op, step_dtype, (results[name],), option)
    if len(keys) > 1:
        raise UnsupportedError("several tallies in one `select` do not run on the device")
    return keys.pop(), results
