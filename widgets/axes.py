"""A column as the bins of a chart. A brush is a choice of bins, and stands for a condition on the column."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, date, datetime, time
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from gpukit.widgets import scales

# More bars than these are hard to read, so the rarest values share the last.
_MOST_BARS = 12
_CATEGORIES = (pl.String, pl.Categorical, pl.Enum, pl.Boolean)
_TIMES = (pl.Date, pl.Datetime)

type Brush = Sequence[int]


def column(name: str) -> pl.Expr:
    """`pl.col` would take "*" and "^...$" for patterns."""
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))
    return pl.col(f"^{pl.escape_regex(name)}$" if is_pattern else name)


def can_chart(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or isinstance(dtype, _CATEGORIES + _TIMES)


class Axis(ABC):
    """`bin` is a row's position among the `labels`, or one past the last if its value is null or NaN."""

    def __init__(self, name: str, labels: list[str], bin: pl.Expr) -> None:
        self.name, self.labels, self.bin = name, labels, bin.cast(pl.Int32).fill_null(len(labels))

    @abstractmethod
    def brush(self, wanted: Any) -> list[int]:
        """The bins that cover some values, ascending."""

    @abstractmethod
    def condition(self, brush: Brush) -> pl.Expr:
        """True of just the rows in those bins, in terms of the column's own values."""

    @abstractmethod
    def keeps(self, brush: Brush | None) -> pl.Expr:
        """The same in terms of `bin`. Only its literals depend on the brush, or on there being one."""

    @abstractmethod
    def spec(self) -> dict[str, Any]:
        """What the page needs to draw it."""

    def check(self, brush: Brush) -> None:
        if not brush or sorted(set(brush) & set(range(len(self.labels)))) != list(brush):
            raise ValueError(f"a brush on {self.name!r} is an ascending list of bins below {len(self.labels)}")


class Intervals(Axis):
    """Numbers, dates and datetimes. The bins of a brush are adjacent."""

    def __init__(self, name: str, dtype: pl.DataType, extent: Sequence[Any], shown: Any, most: int) -> None:
        """`extent` is the column's lowest and highest value, and `shown` the range to chart, if not that."""
        self.name, self._dtype, self._value = name, dtype, _compared(name, dtype)
        self._is_real = dtype.is_float() or dtype.is_decimal()
        lowest, highest = (self._own(_nothing(dtype) if end is None else end) for end in extent)
        low, high = self._range((None, None) if shown is None else shown)
        low, high = lowest if low is None else low, highest if high is None else high
        low, high = sorted((low, high))
        if isinstance(dtype, pl.Datetime):
            scale = scales.datetimes(self._value, dtype, low, high, most)
        elif dtype == pl.Date:
            scale = scales.dates(self._value, low, high, most)
        elif self._is_real:
            scale = scales.reals(self._value, low, high, most)
        else:  # the literals must fit the column's type
            low, high = (min(max(end, lowest), highest) for end in (low, high))
            scale = scales.integers(self._value, dtype, math.floor(low), math.floor(high), most, is_cut=bool(shown))
        self._scale, names = scale, scale.names
        labels = list(names) if scale.is_discrete else [*map("{} to under {}".format, names, names[1:]), ""]
        if not scale.is_discrete or highest > scale.starts[-1]:
            labels[-1] = f"{names[-1]} and above"
        if lowest < scale.starts[0]:
            labels[0] = f"under {names[1]}" if len(names) > 1 else "any value"
        super().__init__(name, labels, scale.bin)

    def _own(self, value: Any) -> Any:
        """A value as the kind of object that the starts of the bins are."""
        if isinstance(self._dtype, pl.Datetime) and isinstance(value, date):
            moment = value if isinstance(value, datetime) else datetime.combine(value, time())
            if name := self._dtype.time_zone:
                # Within one zone, Python would compare clock times, which repeat.
                return (moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(name))).astimezone(UTC)
            if not moment.tzinfo:
                return moment
        elif self._dtype == pl.Date and type(value) is date:
            return value
        elif self._dtype.is_numeric() and hasattr(value, "__float__") and not math.isnan(value):
            return int(value) if hasattr(value, "__index__") and not self._is_real else float(value)
        raise TypeError(f"{value!r} cannot bound {self.name!r}, which is {self._dtype}")

    def _range(self, pair: Any) -> tuple[Any, Any]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"a range of {self.name!r} is a pair (low, high), not {pair!r}")
        low, high = (None if end is None else self._own(end) for end in pair)
        if low is not None and high is not None and low > high:
            raise ValueError(f"the range {pair!r} of {self.name!r} ends before it starts")
        return low, high

    def brush(self, wanted: Any) -> list[int]:
        (low, high), starts = self._range(wanted), self._scale.starts
        first = 0 if low is None else bisect_right(starts, low, 1) - 1
        last = len(starts) - 1 if high is None else bisect_left(starts, high, 1) - 1
        return list(range(first, max(first, last) + 1))

    def check(self, brush: Brush) -> None:
        super().check(brush)
        if brush[-1] - brush[0] >= len(brush):
            raise ValueError(f"the bins of a brush on {self.name!r} must be adjacent")

    def condition(self, brush: Brush) -> pl.Expr:
        value, starts, end = self._value, self._scale.starts, brush[-1] + 1
        dtype = self._dtype if self._dtype.is_temporal() else None
        above = value >= pl.lit(starts[brush[0]], dtype) if brush[0] else None
        below = value < pl.lit(starts[end], dtype) if end < len(starts) else None
        if below is None and self._dtype.is_float():  # Polars sorts NaN above every number
            below = value.is_not_nan()
        if above is None or below is None:
            return above if above is not None else below if below is not None else value.is_not_null()
        return above & below

    def keeps(self, brush: Brush | None) -> pl.Expr:
        return self.bin.is_between(*((brush[0], brush[-1]) if brush else (0, len(self.labels))))

    def spec(self) -> dict[str, Any]:
        scale = self._scale
        ticks = [[at + 0.5 * scale.is_discrete, scale.names[at]] for at in scale.ticks]
        shape = {"starts": list(scale.names), "discrete": scale.is_discrete, "ticks": ticks}
        return {"name": self.name, "kind": "histogram", "labels": self.labels, **shape}


class Categories(Axis):
    """Text and Booleans, commonest first."""

    def __init__(self, name: str, commonest: pl.Series) -> None:
        has_others = len(commonest) > _MOST_BARS
        self._values = values = commonest.head(_MOST_BARS - has_others).to_list()
        self._column = column(name)
        labels = [str(value) for value in values] + ["all others"] * has_others
        bin = self._column.replace_strict(values, range(len(values)), default=len(values), return_dtype=pl.Int32)
        super().__init__(name, labels, pl.when(self._column.is_not_null()).then(bin))

    def brush(self, wanted: Any) -> list[int]:
        chosen = list(wanted) if isinstance(wanted, Collection) and not isinstance(wanted, str) else [wanted]
        if absent := [value for value in chosen if value not in self._values]:
            raise ValueError(f"{self.name!r} has no bar for {absent[0]!r}; its bars are {self._values}")
        return sorted(set(map(self._values.index, chosen)))

    def condition(self, brush: Brush) -> pl.Expr:
        if brush[-1] == len(self._values):
            return ~self._column.is_in([value for at, value in enumerate(self._values) if at not in brush])
        return self._column.is_in([self._values[at] for at in brush])

    def keeps(self, brush: Brush | None) -> pl.Expr:
        return self.bin.is_in(list(brush or range(len(self.labels) + 1)))

    def spec(self) -> dict[str, Any]:
        return {"name": self.name, "kind": "bars", "labels": self.labels}


def _compared(name: str, dtype: pl.DataType) -> pl.Expr:
    is_widened = (dtype.is_float() or dtype.is_decimal()) and dtype != pl.Float64
    return column(name).cast(pl.Float64) if is_widened else column(name)


def _nothing(dtype: pl.DataType) -> date | int:
    """Where the one bin of a column with no values lies."""
    return date(1970, 1, 1) if dtype.is_temporal() else 0


def survey(table: pl.LazyFrame, names: Sequence[str], ranges: Mapping[str, Any], most: int) -> list[Axis]:
    """An axis for each column, from its extent or its commonest values."""
    schema = table.collect_schema()

    def question(name: str) -> pl.LazyFrame:
        if isinstance(schema[name], _CATEGORIES):
            if name in ranges:
                raise TypeError(f"{name!r} is {schema[name]}, and only numbers and dates have a range")
            counts = table.group_by(value=column(name)).len().filter(pl.col("value").is_not_null())
            return counts.sort("len", "value", descending=[True, False]).head(_MOST_BARS + 1)
        value = _compared(name, schema[name])
        value = value.filter(value.is_finite()) if schema[name].is_float() else value
        return table.select(low=value.min(), high=value.max())

    return [
        Categories(name, answer["value"])
        if isinstance(schema[name], _CATEGORIES)
        else Intervals(name, schema[name], answer.row(0), ranges.get(name), most)
        for name, answer in zip(names, pl.collect_all(map(question, names)), strict=True)
    ]
