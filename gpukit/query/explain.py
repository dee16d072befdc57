"""Says what would run where, without running it."""

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query import hook, translate
from gpukit.query.assignment import assign
from gpukit.query.companions import Companions
from gpukit.query.execute import CPU_REASON
from gpukit.query.plans.scan import FAILED_CAST, PolarsMayRaiseError
from gpukit.query.resident.scannable import BYPASSED
from gpukit.run import Recorder


class Explanation(str):
    """Text that a notebook shows without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def explain(query: pl.LazyFrame) -> str:
    """What `query.collect()` would run on which device, by which strategy, and why.

    It lists every reason for which rows would go to Polars. The query is not run, but the tables
    that it scans are made, since the plan depends on their values: a joined frame is uploaded,
    appended rows are encoded, and the parts of a concat are put together. For a table on
    several devices, so are the lookups of its joins and windows.
    """
    if not isinstance(query, pl.LazyFrame):
        raise TypeError(f"explain takes a Polars LazyFrame, not {type(query).__name__}")
    visitor = translate.visit(query)
    if problem := translate.version_problem(visitor):
        return Explanation(f"Polars runs the whole query\n  fallback: {problem}")
    assignments, on_cpu = assign(visitor, query, Companions(Recorder()))
    if assignments and not hook.is_installed():
        return Explanation(f"Polars runs the whole query\n  fallback: {BYPASSED}")
    lines = []
    for each in assignments:
        lines.append(f"{each.source.rows:,} rows on {each.source.backend}: {each.source.device_name}")
        fallbacks = each.fallbacks
        if each.prepared:
            try:
                strategy, reason, more = each.source.outlook(each.prepared)
            except (UnsupportedError, PolarsMayRaiseError) as error:  # which only its lookups could tell
                strategy, reason, more = "polars", "a fallback", [str(error) or FAILED_CAST]
            lines += [f"  strategy: {strategy}", f"  reason: {reason}"]
            fallbacks = [*fallbacks, *more]
        lines += [f"  fallback to Polars: {reason}" for reason in dict.fromkeys(fallbacks)]
    lines += [f"{rows:,} rows on cpu: Polars\n  reason: {CPU_REASON}" for rows in on_cpu]
    return Explanation("\n".join(lines) or "Polars runs the whole query, which reads no uploaded table")
