"""Divides a Polars plan between the devices and Polars, and runs the devices' share."""

import re
from copy import copy
from dataclasses import dataclass, replace
from threading import get_ident
from time import perf_counter
from typing import Any

import polars as pl

from gpukit.backends.discovery import CPU_NAME
from gpukit.config import settings
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query import translate
from gpukit.query.scan import PolarsMayRaiseError
from gpukit.query.source import Prepared, Source
from gpukit.query.strategy import StrategyError
from gpukit.query.streaming import turn
from gpukit.run import Recorder

CPU_REASON = "the table is on the CPU: there is no GPU, or the cpu backend was asked for"
_FAILED_CAST = "a strict cast does not fit some value, and only Polars can tell whether that is an error"
_LAZY_SINK = "Polars runs the whole plan of a sink made with lazy=True"
_PYTHON_FILTER = re.compile(r"SELECTION: .*(python_udf|fold|reduce)\(")
_IN_MEMORY = pl.InMemoryEngine()


@dataclass(frozen=True)
class Assignment:
    """Who works on one scan. With nothing `prepared`, Polars pulls the rows from the source itself."""

    source: Source
    node: int | None
    prepared: Prepared | None
    fallbacks: list[str]


def assign(visitor: Any, query: pl.LazyFrame) -> tuple[list[Assignment], list[int]]:
    """An assignment for each scan of a resident table, and the rows of each table on the CPU."""
    if translate.version_problem(visitor):  # the source reports it, if Polars calls one
        return [], []
    assignments: dict[int, Assignment] = {}
    on_cpu = []
    for source, path in list(translate.scans(visitor, Source)):
        if not isinstance(source, Source):
            on_cpu.append(source)
        elif _ends_in_sink(visitor, path[-1], query):  # Polars panics on a replaced node under one
            assignments[path[0]] = Assignment(source, None, None, [_LAZY_SINK])
        else:
            assignment = _largest_part(translate.chain(visitor, source, path, query.explain))
            key = path[0] if assignment.node is None else assignment.node
            if shared := assignments.get(key):  # a shared sub-plan runs once
                assignment = replace(shared, fallbacks=shared.fallbacks + assignment.fallbacks)
            assignments[key] = assignment
    return list(assignments.values()), on_cpu


def _ends_in_sink(visitor: Any, root: int, query: pl.LazyFrame) -> bool:
    visitor.set_node(root)
    return not visitor.get_schema() and query.explain(optimized=False).startswith("SINK")


def _largest_part(chain: translate.Chain) -> Assignment:
    fallbacks = [chain.obstacle] if chain.obstacle else []
    for stage in reversed(chain.stages):
        try:
            return Assignment(chain.source, stage.node, chain.source.prepare(stage.query), fallbacks)
        except StrategyError:
            raise
        except DeviceMemoryError as error:  # for the fresh rows
            if settings().strict:
                raise
            return Assignment(chain.source, None, None, [str(error)])
        except UnsupportedError as error:
            if stage.is_finishing:
                continue
            if stage.query.keys is not None and (forced := settings().strategy) != "auto":
                raise StrategyError(forced, str(error)) from None
            fallbacks.append(str(error))
    return Assignment(chain.source, None, None, fallbacks)


class Execution:
    """One `collect`.

    Given a callback, Polars runs in memory whatever the engine. So the plan is first read without
    one. It goes to the `usual` engine if it has nothing for a device, and to no engine at all if
    a device can answer it whole.
    """

    def __init__(self, query: pl.LazyFrame, flags: pl.QueryOptFlags, usual: pl.Engine) -> None:
        self._query, self._flags, self._usual = query, flags, usual
        self._recorder = Recorder()
        self._awaiting: list[Source] = []
        self._error: BaseException | None = None
        self._doubted = False

    def collect(self) -> pl.DataFrame:
        recorder, start = self._recorder, perf_counter()
        try:
            frame = self._answer(start)
        finally:
            for source in self._awaiting:
                source.awaited.pop(recorder, None)
        if self._doubted and settings().strict:
            raise UnsupportedError(_FAILED_CAST)
        if not recorder.scans:  # Polars did not pull, or another query was charged for it
            for source in self._awaiting:
                recorder.scanned(source.backend, source.device_name, "polars", "a fallback", 0)
        recorder.timings["polars"] = max(0.0, perf_counter() - start - sum(recorder.timings.values()))
        recorder.publish()
        return frame

    def _answer(self, start: float) -> pl.DataFrame:
        recorder, visitor = self._recorder, translate.visit(self._query, self._flags)
        root = visitor.get_node()
        assignments, on_cpu = assign(visitor, self._query)
        if fallbacks := [reason for assignment in assignments for reason in assignment.fallbacks]:
            if settings().strict:
                raise UnsupportedError("; ".join(dict.fromkeys(fallbacks)))
            if self._flags.predicate_pushdown and _PYTHON_FILTER.search(self._query.explain()):
                # To hand a filter to a source, Polars would have to pickle its Python functions.
                self._flags = copy(self._flags).update(predicate_pushdown=False)
                return self._answer(start)
            recorder.fallbacks += fallbacks
        recorder.timings["plan"] = perf_counter() - start
        for rows in on_cpu:
            recorder.scanned("cpu", CPU_NAME, "polars", CPU_REASON, rows)
        if all(assignment.prepared is None for assignment in assignments):
            for assignment in assignments:
                self._await(assignment.source)
            # Other engines divide a morsel of one row differently, and so give other answers.
            engine = _IN_MEMORY if assignments and _LAZY_SINK not in fallbacks else self._usual
            return engine.collect(self._query, optimizations=self._flags)
        if assignments[0].node == root:
            frame = self._run(assignments[0])
            return _IN_MEMORY.collect(self._query, optimizations=self._flags) if frame is None else frame
        try:
            return _IN_MEMORY.collect(self._query, optimizations=self._flags, post_opt_callback=self._intercept)
        except Exception:
            if self._error is None:
                raise
        try:
            raise self._error  # Polars has turned it into a ComputeError
        finally:
            self._error = None  # or its traceback would hold the tables in a cycle

    def _intercept(self, visitor: Any, _duration: object = None) -> None:
        """Polars' callback, which is on the caller's thread. Its plan is a new one, with numbers of its own."""
        try:
            root = visitor.get_node()
            for assignment in assign(visitor, self._query)[0]:
                if (frame := self._run(assignment)) is not None and assignment.node is not None:
                    translate.replace(visitor, assignment.node, frame)
            visitor.set_node(root)
        except BaseException as error:
            self._error = error
            raise RuntimeError("gpukit stopped the query") from None

    def _run(self, assignment: Assignment) -> pl.DataFrame | None:
        """The device's result. With none, Polars is expected to pull the rows."""
        if assignment.prepared:
            try:
                with turn(assignment.source.device):
                    return assignment.source.run(assignment.prepared, self._recorder)
            except PolarsMayRaiseError:
                self._doubted = True
                self._recorder.fallbacks.append(_FAILED_CAST)
            except (UnsupportedError, DeviceMemoryError) as error:  # only the data could tell the size of the work
                if settings().strict or settings().strategy != "auto":
                    raise
                self._recorder.fallbacks.append(str(error))
        self._await(assignment.source)
        return None

    def _await(self, source: Source) -> None:
        source.awaited[self._recorder] = get_ident()
        self._awaiting.append(source)
