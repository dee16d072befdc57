"""Functions of times that are arithmetic on their counts."""

from functools import reduce

import numpy as np
import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query import host
from gpukit.query.host.functions import DURATION_PARTS
from gpukit.query.lowering import arithmetic, casts, zones
from gpukit.query.lowering.calendars import DAY, HOUR, MONTHS, NANOSECONDS, SECOND, Interval
from gpukit.query.lowering.exact import Exact
from gpukit.query.lowering.terms import Bindings, Literal, Operand, Term, validity
from gpukit.query.plan import Node, unsupported
from gpukit.shader.types import I32, U32
from gpukit.shader.values import Value
from gpukit.table.encoding import Encoding

# For each part of the clock, in nanoseconds: what it counts, and within what.
PARTS = {
    "dt.hour": (HOUR, DAY),
    "dt.minute": (60 * SECOND, HOUR),
    "dt.second": (SECOND, 60 * SECOND),
    "dt.millisecond": (10**6, SECOND),
    "dt.microsecond": (10**3, SECOND),
    "dt.nanosecond": (1, SECOND),
    "dt.time": (1, DAY),
}
_LENGTHS = dict(zip(DURATION_PARTS, sorted(NANOSECONDS.values(), reverse=True), strict=True))
TOTALS = {f"dt.total_{name}": length for name, length in _LENGTHS.items() if name != "weeks"}
# Polars' calendar ends a little further out, in nulls and panics.
_MAX_YEAR = 100_000
# The month, day, hour, minute, second and microsecond of `pl.datetime`.
_RANGES = [(1, 12), (1, 31), (0, 23), (0, 59), (0, 59), (0, 999_999)]


def _unit(dtype: pl.DataType) -> int:
    return NANOSECONDS[getattr(dtype, "time_unit", "ns")]


def _in_units(count: Exact, old: int, new: int, mode: str = "floor") -> Exact:
    return count * (old // new) if old >= new else count.over(new // old, mode)


def _instant(bindings: Bindings, node: Node, operand: Operand) -> tuple[Exact, pl.Datetime]:
    if not isinstance(operand.dtype, pl.Datetime):
        raise unsupported(node.op, operand.dtype)
    instant = Exact.of(bindings, operand)
    if max(-instant.low, instant.high) * _unit(operand.dtype) > _MAX_YEAR * 365 * DAY:
        raise UnsupportedError(f"`{node.op}` runs on the device only within {_MAX_YEAR:,} years of 1970")
    return instant, operand.dtype


def part(bindings: Bindings, node: Node, operand: Operand) -> Term:
    (length, period), unit = PARTS[node.op], _unit(operand.dtype)
    if isinstance(operand.dtype, pl.Time):
        clock = Exact.of(bindings, operand)
    else:
        clock = zones.local(bindings, *_instant(bindings, node, operand))
    if length < unit:
        return (clock.modulo(period // unit) * (unit // length)).term(node.dtype, validity(operand))
    return clock.over(length // unit).modulo(period // length).term(node.dtype, validity(operand))


def date(bindings: Bindings, node: Node, operand: Operand) -> Term:
    clock = zones.local(bindings, *_instant(bindings, node, operand))
    return clock.over(DAY // _unit(operand.dtype)).term(node.dtype, validity(operand))


def truncate(bindings: Bindings, node: Node, operand: Operand, every: Operand) -> Term:
    """`truncate` and `round` to a fixed length, where no change of the zone falls inside a step."""
    (instant, dtype), interval = _instant(bindings, node, operand), Interval.of(every)
    if interval.units & (MONTHS | {"w"}) or not isinstance(every, Literal):
        raise UnsupportedError(f"`{node.op}` to weeks or months does not run on the device")
    length = max(interval.nanoseconds // _unit(dtype), 1)
    ahead = length // 2 if node.op == "dt.round" else 0
    changes, offsets = zones.periods(dtype, instant.low - length - DAY // _unit(dtype), instant.high + ahead)
    probes = np.concatenate([[instant.low + ahead], changes - 1, changes])
    ours = probes - (probes + offsets[np.searchsorted(changes, probes, side="right")]) % length
    theirs = host.evaluate(node, [pl.Series(probes - ahead).cast(dtype), every])
    if not np.array_equal(ours, theirs.to_physical().to_numpy()):
        raise UnsupportedError(f"`{node.op}` across a change of the time zone does not run on the device")
    instant = instant + ahead if node.op == "dt.round" else instant
    return (instant - zones.local(bindings, instant, dtype).modulo(length)).term(dtype, validity(operand))


def offset_by(bindings: Bindings, node: Node, operand: Operand, by: Operand) -> Term:
    """By a fixed length."""
    instant, dtype = _instant(bindings, node, operand)
    varying = MONTHS if dtype.time_zone in (None, "UTC") else MONTHS | {"d", "w"}
    if Interval.of(by).units & varying or not isinstance(by, Literal):
        raise unsupported(node.op, dtype)
    length = host.evaluate(node, [Literal(dtype, 0), by]).to_physical().item()
    return arithmetic.wrapped(instant + length, dtype, validity(operand))


def replace_time_zone(bindings: Bindings, node: Node, operand: Operand, ambiguous: Operand) -> Term:
    """To no zone, or to UTC."""
    if node.option[0] not in (None, "UTC") or ambiguous != Literal(pl.String(), "raise"):
        raise unsupported(node.op, operand.dtype)
    return zones.local(bindings, *_instant(bindings, node, operand)).term(node.dtype, validity(operand))


def recast(bindings: Bindings, node: Node, operand: Operand) -> Term:
    """`convert_time_zone` and `cast_time_unit`."""
    if type(operand.dtype) is not type(node.dtype):
        raise unsupported(node.op, operand.dtype)
    return casts.cast(bindings, node._replace(option="strict"), operand)


def timestamp(bindings: Bindings, node: Node, operand: Operand) -> Term:
    if not isinstance(operand.dtype, pl.Date | pl.Datetime):
        raise unsupported(node.op, operand.dtype)
    return casts.lenient(bindings, casts.lenient(bindings, operand, pl.Datetime(*node.option)), node.dtype)


def total(bindings: Bindings, node: Node, operand: Operand) -> Term:
    if not isinstance(operand.dtype, pl.Duration):
        raise unsupported(node.op, operand.dtype)
    dtype, unit, length = node.dtype, _unit(operand.dtype), TOTALS[node.op]
    if dtype.is_float():
        count = casts.lenient(bindings, operand, dtype)
        return arithmetic.binary(bindings, Node("truediv", dtype), count, Literal(dtype, length / unit))
    return _in_units(Exact.of(bindings, operand), unit, length, "to_zero").term(dtype, validity(operand))


def combine(bindings: Bindings, node: Node, day: Operand, clock: Operand) -> Term:
    if day.dtype != pl.Date or clock.dtype != pl.Time:
        raise unsupported(node.op, day.dtype, clock.dtype)
    unit = _unit(node.dtype)
    count = Exact.of(bindings, day) * (DAY // unit) + Exact.of(bindings, clock).over(unit)
    return count.term(node.dtype, validity(day) & validity(clock))


def _whole_parts(bindings: Bindings, node: Node, operands: tuple[Operand, ...]) -> tuple[list[Exact], Value]:
    if not all(each.dtype.is_integer() for each in operands):
        raise unsupported(node.op, *dict.fromkeys(each.dtype for each in operands))
    return [Exact.of(bindings, each) for each in operands], reduce(Value.__and__, map(validity, operands))


def _sum(counts: list[Exact], lengths: list[int], unit: int) -> Exact:
    """The literals go first, so that the host adds them up."""
    scaled = (_in_units(count, length, unit, "to_zero") for count, length in zip(counts, lengths, strict=True))
    return reduce(Exact.__add__, sorted(scaled, key=lambda each: not each.is_literal))


def duration(bindings: Bindings, node: Node, *operands: Operand) -> Term:
    parts = zip(operands, _LENGTHS.values(), strict=True)
    given = [(each, length) for each, length in parts if not (isinstance(each, Literal) and each.value == 0)]
    if len(given) == 1 and given[0][0].dtype == pl.Float64 and given[0][1] >= _unit(node.dtype):
        (count, length), real = given[0], pl.Float64()
        product = arithmetic.binary(bindings, Node("mul", real), count, Literal(real, length / _unit(node.dtype)))
        return casts.lenient(bindings, product, node.dtype)
    counts, valid = _whole_parts(bindings, node, operands)
    return _sum(counts, list(_LENGTHS.values()), _unit(node.dtype)).term(node.dtype, valid)


def datetime(bindings: Bindings, node: Node, *operands: Operand) -> Term:
    """`pl.date`, `pl.time` and `pl.datetime`, with a table of the day on which each month starts."""
    (year, *parts), valid = _whole_parts(bindings, node, operands[:7])
    if node.option[1] is not None or not isinstance(operands[7], Literal) or max(-year.low, year.high) > _MAX_YEAR:
        raise UnsupportedError(f"`datetime` runs on the device only with no time zone, and years within {_MAX_YEAR:,}")
    for number, operand, bounds in zip(parts, operands[1:7], _RANGES, strict=True):
        bindings.fail(validity(operand) & ~number.within(*bounds))
    month, day, *clock = (number.bounded(*bounds) for number, bounds in zip(parts, _RANGES, strict=True))
    months = (year - 1970) * 12 + month - 1
    starts = np.arange(months.low, months.high + 2).astype("M8[M]").astype("M8[D]").astype(np.int32)
    index = (months - months.low).code.cast(U32).min(bindings.literal(len(starts) - 2, U32))
    start_of = bindings.table(starts)
    start, end = (start_of(index + step).bitcast(I32) for step in (0, 1))
    if day.high > 28:
        is_dated = reduce(Value.__and__, map(validity, operands[:3]))
        bindings.fail(is_dated & (day.code.cast(I32) > end - start))
    first = Exact.of(bindings, Term(start, valid, Encoding(pl.Int32()), int(starts[0]), int(starts[-2])))
    lengths = [DAY, HOUR, 60 * SECOND, SECOND, 10**3]
    return _sum([first + day - 1, *clock], lengths, _unit(node.dtype)).term(node.dtype, valid)
