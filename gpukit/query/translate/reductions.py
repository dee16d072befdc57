"""Recognises Polars' aggregates, some of which its IR writes as functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpukit.errors import UnsupportedError
from gpukit.query.aggregates import AGGREGATES

type View = Callable[[int], Any]


class Found(NamedTuple):
    op: str
    operands: list[int]
    option: Any = None


class Ranking(NamedTuple):
    """The first `length` values of an expression in sorted order; all of them if that is none."""

    operand: int
    descending: bool
    nulls_last: bool
    length: int | None


def parse(view: Any, view_of: View) -> Found | None:
    """The aggregate that an "Agg" or a "Function" stands for, if the device has it."""
    found = _agg(view, view_of) if type(view).__name__ == "Agg" else _function(view, view_of)
    return found if found and (found.op in AGGREGATES or found.op == "quantiles") else None


def _agg(view: Any, view_of: View) -> Found | None:
    match view.name:
        case "count":
            return Found("len" if view.options else "count", view.arguments)
        case "median":
            return Found("quantile", view.arguments, ("median", 0.5))
        case "implode":
            ranked = ranking(view_of(view.arguments[0]), view_of)
            return ranked and Found("top_k", [ranked.operand], ranked[1:])
        case "n_unique" if function_name(inner := view_of(view.arguments[0])) == "as_struct":
            return Found("n_unique", inner.input)
    return Found(view.name, view.arguments, view.options)


def _function(view: Any, view_of: View) -> Found | None:
    match str(view.function_data[0]), *view.function_data[1:]:
        case "quantile", method:
            shares = view_of(view.input[1])
            if type(shares).__name__ == "Literal" and isinstance(shares.value, list) and shares.value:
                return Found("quantiles", view.input[:1], [(method, _share(each)) for each in shares.value])
            return Found("quantile", view.input[:1], (method, _share(_number(shares, "quantile"))))
        case "corr", "pearson":
            return Found("corr", view.input)
        case "corr", "covariance", ddof:
            return Found("cov", view.input, ddof)
        case ("null_count",):
            return Found("null_count", view.input)
        case ("BooleanFunction.HasNulls",):
            return Found("has_nulls", view.input)
        case "BooleanFunction.Any" | "BooleanFunction.All" as name, ignores_nulls:
            return Found(name[-3:].lower(), view.input, ignores_nulls)
    return None


def _share(share: Any) -> float:
    if share is None or not 0 <= share <= 1:  # Polars raises, or gives nulls, depending on the data
        raise UnsupportedError(f"a quantile of {share} does not run on the device")
    return float(share)


def function_name(view: Any) -> str | None:
    return str(view.function_data[0]) if type(view).__name__ == "Function" else None


def ranking(view: Any, view_of: View) -> Ranking | None:
    """`top_k`, `bottom_k`, and `sort` with or without `head`."""
    kind = type(view).__name__
    if function_name(view) == "top_k":
        return Ranking(view.input[0], not view.function_data[1], True, _length(view_of(view.input[1]), "top_k"))
    if kind == "Sort":
        _, nulls_last, descending = view.options
        return Ranking(view.expr, descending, nulls_last, None)
    if kind == "Slice" and (whole := ranking(view_of(view.input), view_of)) and whole.length is None:
        offset, length = slice_of(view, view_of)
        return None if offset else whole._replace(length=length)
    return None


def of_ranking(view: Any, view_of: View) -> tuple[Ranking, str, tuple[bool, ...]] | None:
    """For an "Agg" of each group's top values: those, and the function of their list, with its options."""
    inner, options = view_of(view.arguments[0]), tuple[bool, ...]()
    if view.name == "implode" and (order := ranking(inner, view_of)) and order.length is None:
        op, inner, options = "sort", view_of(order.operand), (order.descending, order.nulls_last)
    elif (op := view.name) not in ("sum", "mean", "min", "max") or view.options:
        return None
    top = ranking(inner, view_of)
    return (top, f"list.{op}", options) if top and top.length is not None else None


def item_of(selected: list[Any], view_of: View) -> str | None:
    """The column whose `item` is all that is selected. SQL ends a scalar subquery so."""
    if len(selected) == 1 and type(view := view_of(selected[0].node)).__name__ == "Agg" and view.name == "item":
        return column.name if type(column := view_of(view.arguments[0])).__name__ == "Column" else None
    return None


def slice_of(view: Any, view_of: View) -> tuple[int, int]:
    length = view_of(view.length)
    is_open = type(length).__name__ == "Literal" and length.value is None
    return int(_number(view_of(view.offset), "slice")), 2**32 - 1 if is_open else _length(length, "slice")


def _number(view: Any, op: str) -> int | float:
    if type(view).__name__ != "Literal" or type(view.value) not in (int, float):
        raise UnsupportedError(f"`{op}` runs on the device only with a literal number")
    return view.value  # type: ignore[no-any-return]


def _length(view: Any, op: str) -> int:
    length = _number(view, op)
    if not (isinstance(length, int) and 0 <= length < 2**32):
        raise UnsupportedError(f"`{op}` of {length} rows does not run on the device")
    return length
