"""Round places at which to cut a range of numbers or times into bins."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import count
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

_TICKS = 6
_HUGE, _TINY = 1e300, 1e-300
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_PER_MILLISECOND = {"ms": 1, "us": 1_000, "ns": 1_000_000}
_DAY = 86_400_000
_MONTH = 365.2425 / 12
_SIXTIETHS = (1, 2, 5, 10, 15, 30)
_CLOCK_STEPS = (
    *(1, 2, 5, 10, 20, 50, 100, 200, 500),
    *(seconds * 1_000 for seconds in _SIXTIETHS),
    *(minutes * 60_000 for minutes in _SIXTIETHS),
    *(hours * 3_600_000 for hours in (1, 2, 3, 6, 12)),
)


@dataclass(frozen=True)
class Scale:
    """The first bin also takes whatever is below it, and the last has no end."""

    starts: Sequence[Any]
    names: Sequence[str]  # of the starts
    ticks: Sequence[int]  # the bins whose starts are worth writing under a chart
    bin: pl.Expr  # from 0, or null
    is_discrete: bool = False  # a bin holds one value


def integers(value: pl.Expr, dtype: pl.DataType, low: int, high: int, most: int, *, is_cut: bool) -> Scale:
    """`is_cut` says whether some values lie outside the range."""
    width = int(_width(low, high, most, 1))
    steps = _steps(low, high, width)
    wide = value if dtype in (pl.UInt64, pl.Int128, pl.UInt128) else value.cast(pl.Int64)
    starts = [step * width for step in steps]
    bin = _evenly(wide, width, steps, is_cut=is_cut)
    return Scale(starts, _names(starts), _round_ones(starts, width), bin, width == 1)


def reals(value: pl.Expr, low: float, high: float, most: int) -> Scale:
    """`value` is a Float64."""
    low, high = (min(max(end, -_HUGE), _HUGE) for end in (low, high))
    finest = max(16 * math.ulp(max(-low, high)), _TINY) if low < high else max(abs(low) / 100, _TINY) if low else 1
    ends = Fraction(repr(float(low))), Fraction(repr(float(high)))
    width = _width(*ends, most, finest)
    exact = [step * width for step in _steps(*ends, width)]
    starts = [float(each) for each in exact]
    known = pl.when(value.is_not_nan()).then(value)
    return Scale(starts, _names(starts), _round_ones(exact, width), _nearly_evenly(known, float(width), starts))


def dates(value: pl.Expr, low: date, high: date, most: int) -> Scale:
    days, width, pattern = _calendar(low, high, most)
    numbers = [(day - _EPOCH.date()).days for day in days]
    return _of_times(days, pattern, _nearly_evenly(value.to_physical(), width, numbers), is_discrete=width == 1)


def datetimes(value: pl.Expr, dtype: pl.Datetime, low: datetime, high: datetime, most: int) -> Scale:
    """Days and months are those of the column's time zone."""
    zone, unit = ZoneInfo(dtype.time_zone) if dtype.time_zone else None, _PER_MILLISECOND[dtype.time_unit]

    def milliseconds(moment: datetime) -> int:
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)

    for width in _CLOCK_STEPS:
        if len(steps := _steps(milliseconds(low), milliseconds(high), width)) <= most:
            moments = (_EPOCH + timedelta(milliseconds=step * width) for step in steps)
            starts = [moment.astimezone(zone) if zone else moment.replace(tzinfo=None) for moment in moments]
            clock = "%H:%M" if width >= 60_000 else "%H:%M:%S" if width >= 1_000 else "%H:%M:%S.%f"
            pattern = clock if starts[0].date() == starts[-1].date() else f"%Y-%m-%d {clock}"
            pattern += " %Z" * (starts[0].utcoffset() != starts[-1].utcoffset())
            return _of_times(starts, pattern, _evenly(value.to_physical(), width * unit, steps))
    first, last = ((end.astimezone(zone) if zone else end).date() for end in (low, high))
    days, days_wide, pattern = _calendar(first, last, most)
    starts = [datetime.combine(day, time(), zone) for day in days]
    numbers = [milliseconds(start) * unit for start in starts]
    if zone:  # a midnight that the zone skips becomes the moment that the day does start
        starts[1:] = (start.astimezone(UTC).astimezone(zone) for start in starts[1:])
    return _of_times(starts, pattern, _nearly_evenly(value.to_physical(), days_wide * _DAY * unit, numbers))


def _of_times(starts: Sequence[date], pattern: str, bin: pl.Expr, *, is_discrete: bool = False) -> Scale:
    stride = math.ceil(len(starts) / (2 if len(pattern) > 10 else 3))
    names = [start.strftime(pattern) for start in starts]
    return Scale(starts, names, range(stride // 2, len(starts), stride), bin, is_discrete)


def _calendar(low: date, high: date, most: int) -> tuple[list[date], float, str]:
    """The first days of the bins, their mean width in days, and how to write one."""
    for width in (1, 2, 7, 14):  # the calendar's first day was a Monday
        if len(steps := _steps(low.toordinal() - 1, high.toordinal() - 1, width)) <= most:
            return [date.fromordinal(step * width + 1) for step in steps], width, "%Y-%m-%d"
    first, last = (12 * day.year + day.month - 1 for day in (low, high))
    width = next((months for months in (1, 2, 3, 6) if len(_steps(first, last, months)) <= most), 0)
    width = width or 12 * int(_width(low.year, high.year, most, 1))
    months = (divmod(step * width, 12) for step in _steps(first, last, width))
    return [date(max(year, 1), month + 1, 1) for year, month in months], width * _MONTH, "%Y-%m" if width < 12 else "%Y"


def _round_numbers(least: float) -> Iterator[Fraction]:
    for exponent in count(math.floor(math.log10(least))):
        yield from (digit * Fraction(10) ** exponent for digit in (1, 2, 5))


def _steps(low: Fraction | int, high: Fraction | int, width: Fraction | int) -> range:
    return range(low // width, high // width + 1)


def _width(low: Fraction | int, high: Fraction | int, most: int, least: float) -> Fraction:
    """The least round width at which no more than `most` bins cover a range."""
    least = max(least, float((high - low) / most))
    return next(each for each in _round_numbers(least) if high // each - low // each < most)


def _round_ones(starts: Sequence[Fraction | int], width: Fraction | int) -> list[int]:
    longest = max(map(len, _names([float(starts[0]), float(starts[-1])])))
    for apart in _round_numbers(float(width)):
        ticks = [at for at, start in enumerate(starts) if start % apart == 0]
        if len(ticks) <= (_TICKS if longest < 8 else _TICKS // 2):
            break
    return ticks or [0]


def _names(numbers: Sequence[float]) -> list[str]:
    """All their digits, so that no two look alike. Years stay free of commas."""
    exact = [Decimal(repr(number)) for number in numbers]
    magnitude = max(map(abs, exact)).adjusted()
    write: Callable[[Decimal], str] = ("{:,f}" if magnitude > 3 else "{:f}").format
    return [write(each.normalize()) if -6 < magnitude < 12 else f"{each.normalize():g}" for each in exact]


def _evenly(whole: pl.Expr, width: int, steps: range, *, is_cut: bool = True) -> pl.Expr:
    """With no operation that would do nothing, since every brush plans and runs each of them."""
    step = whole if width == 1 else whole // width
    step = step.clip(steps[0], steps[-1]) if is_cut else step
    return step - steps[0] if steps[0] else step


def _nearly_evenly(value: pl.Expr, width: float, starts: Sequence[float]) -> pl.Expr:
    """Division finds the nearest start, and a comparison with it settles the side.

    Division alone would misplace 0.29 among hundredths, and cannot follow months.
    """
    origin, last = starts[-1] / width - (len(starts) - 1), len(starts) - 1
    nearest = (
        (value.cast(pl.Float64) * (1 / width) + (0.5 - origin)).clip(0.0, float(last)).cast(pl.Int32, strict=False)
    )
    dtype = pl.Float64 if isinstance(starts[0], float) else pl.Int64
    start = nearest.replace_strict(range(len(starts)), pl.Series([starts[-1], *starts[1:]], dtype=dtype), default=None)
    return (nearest - (value < start).cast(pl.Int32)).clip(0, last)
