"""Runs the devices' share of some queries, and has Polars run the rest."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

import polars as pl

from gpukit.backends.discovery import CPU_NAME
from gpukit.config import settings
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query import translate
from gpukit.query.assignment import LAZY_SINK, Assignment, assign
from gpukit.query.companions import Companions
from gpukit.query.plan import Query
from gpukit.query.plans.scan import FAILED_CAST, PolarsMayRaiseError
from gpukit.query.resident.scannable import Scannable
from gpukit.run import Recorder

CPU_REASON = "the table is on the CPU: there is no GPU, or the cpu backend was asked for"
_PYTHON_FILTER = re.compile(r"SELECTION: .*(python_udf|fold|reduce)\(")
_IN_MEMORY = pl.InMemoryEngine()
# On fewer rows, Polars' in-memory engine is as fast as its usual one. On 1e8 it can be ten times slower.
STREAMED_ROWS = 1 << 20


class _Planned:
    """A query, and who works on each of its scans."""

    def __init__(self, query: pl.LazyFrame, flags: pl.QueryOptFlags, companions: Companions, *, defers: bool) -> None:
        self.query, self.flags, self.defers = query, flags, defers
        self._assign(companions)
        if self.fallbacks and settings().strict:
            raise UnsupportedError("; ".join(dict.fromkeys(self.fallbacks)))
        if self.fallbacks and flags.predicate_pushdown and _PYTHON_FILTER.search(query.explain()):
            # To hand a filter to a source, Polars would have to pickle its Python functions.
            self.flags = copy(flags).update(predicate_pushdown=False)
            self._assign(companions)

    def _assign(self, companions: Companions) -> None:
        visitor = translate.visit(self.query, self.flags)
        self.root = visitor.get_node()
        self.assignments, self.on_cpu = assign(visitor, self.query, companions, defers=self.defers)
        self.fallbacks = [reason for assignment in self.assignments for reason in assignment.fallbacks]
        # Other engines divide a morsel of one row differently, and give each use of a `value_counts` its own order.
        self.needs_memory = (self.assignments and LAZY_SINK not in self.fallbacks) or (
            self.on_cpu and translate.repeating_unordered(visitor, self.root)
        )
        self.streams = bool(self.fallbacks) and self._can_stream(visitor)

    def _can_stream(self, visitor: Any) -> bool:
        """Whether all that Polars reads is whole columns of one large table, which it can be handed in any engine."""
        scan = self.assignments[0]
        if scan.query is None or scan.source.rows < STREAMED_ROWS or (picked := scan.query.picked) is None:
            return False
        if any(name != column for name, column in picked.items()):  # Polars pulls them by the table's names
            return False
        return not (translate.branches(visitor, self.root) or translate.repeating_unordered(visitor, self.root))


class Execution:
    """One `collect` or `collect_all`, and so one `Run`.

    Given a callback, Polars runs in memory whatever the engine. So a plan is first read without
    one. It goes to the `usual` engine if it has nothing for a device, and to no engine at all if
    a device can answer it whole.
    """

    def __init__(self, flags: pl.QueryOptFlags, usual: pl.Engine, fallbacks: Iterable[str] = ()) -> None:
        self._flags, self._usual = flags, usual
        self._recorder = Recorder()
        self._recorder.fallbacks += fallbacks
        self._companions = Companions(self._recorder)
        self._ready: dict[tuple[Scannable[Any], Query | None], pl.DataFrame] = {}  # the results of a shared scan
        self._awaiting: list[Scannable[Any]] = []
        self._error: BaseException | None = None
        self._doubted = False

    def collect(self, queries: Sequence[pl.LazyFrame]) -> list[pl.DataFrame]:
        recorder, start = self._recorder, perf_counter()
        planned = [_Planned(query, self._flags, self._companions, defers=len(queries) > 1) for query in queries]
        recorder.timings["plan"] = perf_counter() - start - sum(recorder.timings.values())
        try:
            if len(planned) > 1:
                planned = self._share_scans(planned)
            frames = list(map(self._answer, planned))
        finally:
            for source in self._awaiting:
                source.awaited.pop(recorder, None)
                source.fetched.pop(recorder, None)
        if not recorder.scans:  # Polars did not pull, or another query was charged for it
            for source in self._awaiting:
                recorder.scanned(source.backend, source.device_name, "polars", "a fallback", 0)
        self._finish(start)
        return frames

    def _finish(self, start: float) -> None:
        if self._doubted and settings().strict:
            raise UnsupportedError(FAILED_CAST)
        timings = self._recorder.timings
        timings["polars"] = max(0.0, perf_counter() - start - sum(timings.values()))
        self._recorder.publish()

    def _share_scans(self, planned: list[_Planned]) -> list[_Planned]:
        """Run what was deferred. Queries for which that fails, or that have a table to themselves, are planned anew."""
        deferred: dict[Scannable[Any], dict[Query, None]] = {}
        for assignment in (each for query in planned for each in query.assignments):
            if assignment.query and not assignment.prepared:
                deferred.setdefault(assignment.source, {})[assignment.query] = None
        for source, queries in deferred.items():
            with suppress(PolarsMayRaiseError, UnsupportedError, DeviceMemoryError):
                frames = source.run_together(tuple(queries), self._recorder) if len(queries) > 1 else []
                self._ready |= {(source, query): frame for query, frame in zip(queries, frames, strict=False)}
        return [
            each
            if all(
                part.prepared or not part.query or (part.source, part.query) in self._ready for part in each.assignments
            )
            else _Planned(each.query, self._flags, self._companions, defers=False)
            for each in planned
        ]

    def _answer(self, planned: _Planned) -> pl.DataFrame:
        query, flags, assignments = planned.query, planned.flags, planned.assignments
        self._recorder.fallbacks += planned.fallbacks
        for rows in planned.on_cpu:
            self._recorder.scanned("cpu", CPU_NAME, "polars", CPU_REASON, rows)
        if all(assignment.query is None for assignment in assignments):
            for assignment in assignments:
                self._await(assignment.source)
            return (_IN_MEMORY if planned.needs_memory else self._usual).collect(query, optimizations=flags)
        if planned.streams and self._usual.plan_engine in ("auto", "streaming"):  # others may run elsewhere
            if (frame := self._run(assignments[0])) is not None:
                self._await(source := assignments[0].source)
                source.fetched[self._recorder] = frame
            return self._usual.collect(query, optimizations=flags)
        if assignments[0].node == planned.root:
            frame = self._run(assignments[0])
            return _IN_MEMORY.collect(query, optimizations=flags) if frame is None else frame
        return self._intercepted(query, flags)

    def _intercepted(self, query: pl.LazyFrame, flags: pl.QueryOptFlags) -> pl.DataFrame:
        try:
            return _IN_MEMORY.collect(query, optimizations=flags, post_opt_callback=partial(self._intercept, query))
        except Exception:
            if self._error is None:
                raise
        try:
            raise self._error  # Polars has turned it into a ComputeError
        finally:
            self._error = None  # or its traceback would hold the tables in a cycle

    def _intercept(self, query: pl.LazyFrame, visitor: Any, _duration: object = None) -> None:
        """Polars' callback, which is on the caller's thread. Its plan is a new one, with numbers of its own."""
        try:
            root = visitor.get_node()
            for assignment in self._assign(visitor, query):
                if (frame := self._run(assignment)) is not None and assignment.node is not None:
                    translate.replace(visitor, assignment.node, frame)
            visitor.set_node(root)
        except BaseException as error:
            self._error = error
            raise RuntimeError("gpukit stopped the query") from None

    def _assign(self, visitor: Any, query: pl.LazyFrame) -> list[Assignment]:
        return assign(visitor, query, self._companions, defers=bool(self._ready))[0]

    def _run(self, assignment: Assignment) -> pl.DataFrame | None:
        """The device's result. With none, Polars is expected to pull the rows."""
        source, query = assignment.source, assignment.query
        if query is not None:
            if self._ready and (frame := self._ready.get((source, query))) is not None:
                return frame.clone()
            try:
                return source.run(assignment.prepared or source.prepare(query), self._recorder)
            except PolarsMayRaiseError:
                self._doubted = True
                self._recorder.fallbacks.append(FAILED_CAST)
            except (UnsupportedError, DeviceMemoryError) as error:  # only the data could tell the size of the work
                if settings().strict or settings().strategy != "auto":
                    raise
                self._recorder.fallbacks.append(str(error))
        for source in assignment.sources:
            self._await(source)
        return None

    def _await(self, source: Scannable[Any]) -> None:
        source.awaited[self._recorder] = get_ident()
        self._awaiting.append(source)
