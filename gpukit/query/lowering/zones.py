"""Time zones as step functions of the instant. Polars is asked for them, so that the rules are its own."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.query.lowering.exact import Exact
from gpukit.query.lowering.terms import Bindings, Literal, Operand, Term
from gpukit.shader.types import I64, U32
from gpukit.shader.values import TRUE
from gpukit.table.encoding import Encoding

PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
# Polars knows no change outside these years, and no zone has two within a day.
_DAYS = np.datetime64("1800-01-01"), np.datetime64("2101-01-01")


class Periods(NamedTuple):
    """The changes of a zone's rules, and its offset before the first and after each."""

    changes: NDArray[np.int64]
    offsets: NDArray[np.int64]


def periods(dtype: pl.Datetime, low: int, high: int) -> Periods:
    """Those between two instants, in the dtype's unit."""
    changes, offsets = _all_periods(dtype.time_zone or "UTC")
    unit = PER_SECOND[dtype.time_unit]
    first, last = np.searchsorted(changes, [low // unit, high // unit], side="right")
    return Periods(changes[first:last] * unit, offsets[first : last + 1] * unit)


@lru_cache(maxsize=64)
def _all_periods(zone: str) -> Periods:
    """In seconds. A day over which the rules differ is halved down to the second."""
    if zone == "UTC":
        return Periods(np.zeros(0, np.int64), np.zeros(1, np.int64))

    def rules(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
        at = pl.lit(pl.Series(seconds * 1000)).cast(pl.Datetime("ms", zone)).dt
        frame = pl.select(base=at.base_utc_offset().dt.total_seconds(), summer=at.dst_offset().dt.total_seconds())
        return frame.to_numpy()

    days = np.arange(*_DAYS).astype(np.int64) * 86_400
    daily = rules(days)
    changed = np.flatnonzero((daily[1:] != daily[:-1]).any(axis=1))
    before, after = days[changed], days[changed + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_old = (rules(middle) == daily[changed]).all(axis=1)
        before, after = np.where(is_old, middle, before), np.where(is_old, after, middle)
    return Periods(after, daily[np.append(0, changed + 1)].sum(axis=1))


def stepped(bindings: Bindings, instant: Exact, changes: NDArray[np.int64], values: NDArray[np.int64]) -> Operand:
    """`values[n]` where `n` changes have passed.

    Time is cut into slots too short to hold two changes, so a shift and two small loads find it.
    """
    if not len(changes):
        return Literal(pl.Int64(), int(values[0]))
    origin, last = int(changes[0]) - 1, int(changes[-1])
    shift = int(np.diff(changes).min(initial=2**62)).bit_length() - 1
    starts = np.array(range(origin, last + 1, 1 << shift), np.int64)
    passed = np.searchsorted(changes, starts, side="right")
    following = np.minimum(passed, len(changes) - 1)
    first = bindings.literal(origin, I64)
    clamped = instant.code.max(first).min(bindings.literal(last, I64))
    slot = ((clamped - first).bits() >> bindings.literal(shift, U32)).cast(U32)
    is_past = clamped >= bindings.table(changes[following])(slot).bitcast(I64)
    code = bindings.table(np.stack([values[passed], values[following + 1]], axis=1).ravel())(
        slot * 2 + is_past.cast(U32)
    )
    return Term(code.bitcast(I64), TRUE, Encoding(pl.Int64()), int(values.min()), int(values.max()))


def local(bindings: Bindings, instant: Exact, dtype: pl.Datetime) -> Exact:
    """What the wall clock shows."""
    if dtype.time_zone in (None, "UTC"):
        return instant
    key = instant.code, instant.low, instant.high, dtype
    offset = bindings.once(key, lambda: stepped(bindings, instant, *periods(dtype, instant.low, instant.high)))
    return instant + Exact.of(bindings, offset)
