"""The values of Polars' literals, in a form that can be hashed."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta
from typing import Any

import polars as pl
from polars._plr import PySeries

from gpukit.errors import UnsupportedError

_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
_NANOSECONDS = {"ms": 10**6, "us": 10**3, "ns": 1}
# In a plan's text: a time or a duration that is no whole number of microseconds, and a list cut short.
_FINER, _CUT = re.compile(r":\d\d\.\d{6}(?!000)\d{3}|\dns"), re.compile(r"…|\.\.\.")


def physical(value: Any, dtype: pl.DataType, describe: Callable[[], str]) -> Any:
    """`describe` gives the plan as text."""
    if value is None:
        return None
    if isinstance(dtype, pl.List) and not dtype.inner.is_nested():
        members = _members(value, dtype.inner, describe)
        return tuple(float(x).hex() if x == 0 else x for x in members) if dtype.inner.is_float() else members
    if isinstance(value, PySeries) or dtype.is_nested() or isinstance(dtype, pl.Object | pl.Unknown):
        raise UnsupportedError(f"a literal series or {dtype.base_type()} does not run on the device")
    if dtype.is_float():
        return float(value).hex()
    return _members([value], dtype, describe)[0] if dtype.is_temporal() and not isinstance(value, int) else value


def _members(values: Any, dtype: Any, describe: Callable[[], str]) -> tuple[Any, ...]:
    if isinstance(values, PySeries):
        lists = pl.Series._from_pyseries(values)
        if len(lists) != 1 or lists.has_nulls():
            raise UnsupportedError("a literal series of lists does not run on the device")
        return tuple((lists[0].to_physical() if dtype.is_temporal() else lists[0]).to_list())
    if not dtype.is_temporal():
        return tuple(values)
    if dtype == pl.Date:
        return tuple(None if value is None else (value - _EPOCH.date()).days for value in values)
    unit = getattr(dtype, "time_unit", "ns")
    counts = [None if value is None else _microseconds(value) * 1000 // _NANOSECONDS[unit] for value in values]
    # Polars hands times over as Python objects, which end at microseconds. Only its text has more.
    if unit == "ns" and (_FINER.search(text := describe()) or (len(values) > 1 and _CUT.search(text))):
        return tuple(
            None if count is None else count + _nanoseconds(value, text, alone=len(values) == 1)
            for value, count in zip(values, counts, strict=True)
        )
    return tuple(counts)


def _nanoseconds(value: datetime | time | timedelta, text: str, *, alone: bool) -> int:
    """Those past the microsecond, if every time in the text that could be this one agrees on them.

    They are common: Polars turns `x > t`, for a `t` in microseconds, into `x > t + 999 ns`.
    """
    if not isinstance(value, timedelta) and (alone or not _CUT.search(text)):
        second = re.escape(value.replace(tzinfo=None, microsecond=0).isoformat()).replace("T", " ")
        fractions = (digits.ljust(9, "0") for digits in re.findall(second + r"(?:\.(\d+))?", text))
        found = {int(digits[6:]) for digits in fractions if int(digits[:6]) == value.microsecond}
        if len(found) == 1:
            return found.pop()
    raise UnsupportedError("Polars does not tell the nanoseconds of a literal time")


def _microseconds(value: datetime | time | timedelta) -> int:
    if isinstance(value, time):
        value = datetime.combine(_EPOCH, value)
    if isinstance(value, datetime):
        value = value - (_EPOCH.replace(tzinfo=UTC) if value.tzinfo else _EPOCH)
    return value // _MICROSECOND
