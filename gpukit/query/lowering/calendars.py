"""Calendar functions of a datetime, through a table.

Each is constant, or adds a constant, over a cell: a local day, say, or the part of one on either side
of a change of the zone. Polars evaluates the first instant of each cell.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.lowering import tabulation, zones
from gpukit.query.lowering.exact import Exact
from gpukit.query.lowering.tabulation import Tabulated
from gpukit.query.lowering.terms import Bindings, Literal, Operand, Term
from gpukit.query.plan import Node
from gpukit.shader.types import U32

SECOND, HOUR, DAY = 10**9, 3600 * 10**9, 86_400 * 10**9
NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND, "m": 60 * SECOND, "h": HOUR, "d": DAY, "w": 7 * DAY}
_LONGEST = NANOSECONDS | {"mo": 31 * DAY, "q": 92 * DAY, "y": 366 * DAY}
_PART = re.compile(r"(\d+)(ns|us|ms|mo|[smhdwqy])")
MONTHS = frozenset({"mo", "q", "y"})

DAILY = frozenset(
    f"dt.{name}"
    for name in """millennium century year iso_year is_leap_year quarter month days_in_month week weekday day
    ordinal_day base_utc_offset dst_offset""".split()
)
SHIFTS = frozenset({"dt.offset_by", "dt.month_start", "dt.month_end", "dt.replace_time_zone"})
# The fields of `to_string` that are constant over a day, an hour and a minute.
_FIELDS = {DAY: "YCyqmbBhdeaAwuUWGgVjDxFvZz%", HOUR: "HkIlPp", 60 * SECOND: "MR"}


class Interval(NamedTuple):
    """A duration as text, such as "1mo2d"."""

    units: frozenset[str]
    nanoseconds: int  # at most, and without its sign

    @staticmethod
    def of(operand: Operand) -> "Interval":
        text = operand.value if isinstance(operand, Literal) else None
        if not isinstance(text, str) or _PART.sub("", text) not in ("", "-", "+"):
            raise UnsupportedError('an interval runs on the device only as a literal such as "1mo2d"')
        parts = _PART.findall(text)
        return Interval(frozenset(unit for _, unit in parts), sum(int(n) * _LONGEST[unit] for n, unit in parts))


def cell_length(node: Node, operands: Sequence[Operand]) -> int | None:
    """In the unit of the first operand. None unless this is such a function of a datetime and literals."""
    term, *others = operands
    dtype = term.dtype
    if not (isinstance(term, Term) and isinstance(dtype, pl.Datetime) and all(isinstance(x, Literal) for x in others)):
        return None
    unit = NANOSECONDS[dtype.time_unit]
    if node.op in DAILY:
        length = DAY
    elif node.op == "dt.truncate":
        every = Interval.of(others[0])
        is_daily = every.units & MONTHS or (every.nanoseconds and not every.nanoseconds % DAY)
        length = DAY if is_daily else every.nanoseconds
    elif node.op == "dt.to_string":
        fields = re.findall(r"%[-_0:]?(.)", node.option[0]) if "%" in node.option[0] else ["iso"]
        length = min((next((n for n, some in _FIELDS.items() if x in some), unit) for x in fields), default=unit)
    elif node.op in SHIFTS and isinstance(node.dtype, pl.Datetime):
        # The shift also changes where the result meets a change of its own zone.
        reach = (33 * DAY + (Interval.of(others[0]).nanoseconds if node.op == "dt.offset_by" else 0)) // unit
        changes, offsets = zones.periods(node.dtype, term.low - reach, term.high + reach)
        edges = [*(changes + offsets[:-1]).tolist(), *(changes + offsets[1:]).tolist()]
        return math.gcd((HOUR if edges else DAY) // unit, *edges)
    else:
        return None
    return max(length // unit, 1)


def cells(bindings: Bindings, term: Term, length: int, limit: int) -> Tabulated:
    """A datetime as the first instant of its cell."""
    dtype, instant = term.dtype, Exact.of(bindings, term)
    assert isinstance(dtype, pl.Datetime)
    changes, offsets = zones.periods(dtype, term.low, term.high)
    starts, ends = [term.low, *changes.tolist()], [*(changes - 1).tolist(), term.high]
    periods = list(zip(starts, ends, offsets.tolist(), strict=True))
    counts = [(end + offset) // length - (start + offset) // length + 1 for start, end, offset in periods]
    if sum(counts) > limit:
        raise UnsupportedError(f"the times span more than {limit:,} steps of the calendar")
    if max(-term.low, term.high) + (len(periods) + 1) * length + DAY // NANOSECONDS[dtype.time_unit] >= 2**63:
        raise UnsupportedError("local times may need more than 64 bits")
    # Each period's offset also moves its cells to follow those of the period before.
    first = next_cell = (term.low + periods[0][2]) // length
    shifts, instants = [], []
    for (start, _, offset), count in zip(periods, counts, strict=True):
        own = (start + offset) // length
        shifts.append(offset + (next_cell - own) * length)
        instants.append(np.maximum(np.arange(own, own + count) * length - offset, start))
        next_cell += count
    if dtype.time_zone not in (None, "UTC"):
        instant += Exact.of(bindings, zones.stepped(bindings, instant, changes, np.array(shifts)))
    cell = instant.over(length).code.cast(U32) - bindings.literal(first, U32)
    index = cell.min(bindings.literal(sum(counts) - 1, U32))
    return tabulation.entries(bindings, index, term.valid, pl.Series(np.concatenate(instants)).cast(dtype))


def shifted(bindings: Bindings, term: Term, firsts: Tabulated, moved: Tabulated, length: int) -> Term:
    """Each instant, moved as far as the first of its cell was."""
    ends = moved.values.to_physical()
    shift = tabulation.looked_up(bindings, Tabulated(firsts.domain, ends - firsts.values.to_physical()))
    result, known = Exact.of(bindings, term) + Exact.of(bindings, shift), ends.drop_nulls().to_numpy()
    if len(known):
        result = result.bounded(int(known.min()), int(known.max()) + length - 1)
    return result.term(moved.values.dtype, shift.valid)
