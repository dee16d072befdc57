"""Spells arithmetic on times out as the casts and the arithmetic on numbers that Polars does for it."""

from collections.abc import Callable
from typing import Any

import polars as pl

from gpukit.query.lowering.calendars import HOUR, NANOSECONDS, SECOND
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

# The parts that `DATEDIFF` counts: how many make a year, and how long they are.
_PER_YEAR = {"year": 1, "quarter": 4, "month": 12}
_LENGTHS = {"hour": HOUR, "minute": 60 * SECOND, "second": SECOND, "millisecond": 10**6, "microsecond": 10**3}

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


def boundaries(node: Callable[..., int], part: str, start: Typed, end: Typed) -> int:
    """SQL's `DATEDIFF`: how many times a day, or another part, begins between two times."""
    types = start[1], end[1]
    zones = {getattr(each, "time_zone", None) for each in types}
    if len(zones) > 1 or not all(each in (pl.Date, pl.Datetime) for each in types):
        raise unsupported("DATEDIFF", *types)

    def whole(index: int) -> int:
        return node("cast", _INT64, (index,), "null")

    def by(op: str, index: int, number: int) -> int:
        return node(op, _INT64, (index, node("literal", _INT64, (), number)))

    def passed(index: int, dtype: pl.DataType) -> int:
        if part in _PER_YEAR:
            count = by("mul", whole(node("dt.year", pl.Int32(), (index,), ())), _PER_YEAR[part])
            within = () if part == "year" else (whole(node(f"dt.{part}", pl.Int8(), (index,), ())),)
            return node("add", _INT64, (count, *within)) if within else count
        if part in ("day", "week"):
            days = whole(index if dtype == pl.Date else node("dt.date", pl.Date(), (index,), ()))
            return days if part == "day" else by("floordiv", by("add", days, 3), 7)  # 1970 began on a Thursday
        if not isinstance(dtype, pl.Datetime):
            index = node("cast", dtype := pl.Datetime("us" if part == "microsecond" else "ms"), (index,), "null")
        if (length := _LENGTHS.get(part, 0) // NANOSECONDS[dtype.time_unit]) == 0:
            raise unsupported(f"DATEDIFF in {part}s", *types)
        if dtype.time_zone and part in ("hour", "minute"):  # a zone's own may begin at odd times
            every = node("literal", pl.String(), (), f"1{part[0]}")
            index = node("dt.truncate", dtype, (index, every), ())
        return by("floordiv", whole(index), length)

    return node("sub", _INT64, (passed(*end), passed(*start)))
