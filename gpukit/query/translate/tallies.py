"""Spells `value_counts` and `hist` out as a group-by, whose counts the host puts in shape."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.translate import windows
from gpukit.query.translate.expressions import Expressions

_COUNT, _FLOAT64 = pl.UInt32(), pl.Float64()
_DEFAULT_BINS = 10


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
TALLIES: dict[str | None, Callable[[Expressions, Any, pl.DataType, int], tuple[int, int]]] = {
    "value_counts": _value_counts,
    "hist": _hist,
}
