"""Spells arithmetic on times out as the casts and the arithmetic on numbers that Polars does for it."""

from collections.abc import Callable
from typing import Any

import polars as pl

from gpukit.query.plan import unsupported

_INT64, _FLOAT64 = pl.Int64(), pl.Float64()
_UNITS = ("ms", "us", "ns")
_SUMS: dict[str, set[tuple[type, type]]] = {
    "add": {
        *((each, pl.Duration) for each in (pl.Date, pl.Datetime, pl.Duration)),
        *((pl.Duration, each) for each in (pl.Date, pl.Datetime)),
    },
    "sub": {
        *((left, right) for left in (pl.Date, pl.Datetime) for right in (pl.Date, pl.Datetime, pl.Duration)),
        (pl.Duration, pl.Duration),
        (pl.Time, pl.Time),
    },
}

type Typed = tuple[int, pl.DataType]  # a node and its dtype


def arithmetic(node: Callable[..., int], op: str, dtype: pl.DataType, left: Typed, right: Typed) -> int:
    """`node` adds a node to the plan, from its fields."""

    def cast(value: Typed, *steps: pl.DataType) -> int:
        index, current = value
        for step in steps:
            index, current = index if step == current else node("cast", step, (index,), "null"), step
        return index

    if op == "mul" and right[1] == pl.Duration:
        left, right = right, left
    a, b = left[1], right[1]
    zones = {each.time_zone for each in (a, b) if isinstance(each, pl.Datetime)}
    if (type(a), type(b)) in _SUMS.get(op, ()) and len(zones) < 2:
        # Both sides go to the coarser unit. A date meets anything but a datetime in microseconds.
        units = [getattr(each, "time_unit", "ns" if zones or each == pl.Time else "us") for each in (a, b)]
        unit: Any = min(units, key=_UNITS.index)
        instant, span = pl.Datetime(unit, *zones), pl.Duration(unit)
        counts = tuple(
            cast(each, instant if each[1] in (pl.Date, pl.Datetime) else span, _INT64) for each in (left, right)
        )
        return cast((node(op, _INT64, counts), _INT64), span if dtype == pl.Duration else instant, dtype)
    if op == "truediv" and a == pl.Duration and b == pl.Duration:
        return node(op, _FLOAT64, (cast(left, _FLOAT64), cast(right, a, _FLOAT64)))
    if op in ("mul", "truediv") and a == pl.Duration and (b.is_integer() or b.is_float()):
        number = b if b.is_float() else _INT64
        op = "floordiv" if op == "truediv" and b.is_integer() else op
        return cast((node(op, number, (cast(left, number), cast(right, number))), number), _INT64, dtype)
    raise unsupported(op, a, b)
