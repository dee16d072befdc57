"""Divides a Polars plan between the devices and Polars, and runs the devices' share."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import polars as pl

from gpukit.backends.discovery import CPU_NAME
from gpukit.config import settings
from gpukit.errors import UnsupportedError
from gpukit.query import translate
from gpukit.query.scan import PolarsMayRaiseError
from gpukit.query.source import Plan, Source
from gpukit.query.strategy import StrategyError
from gpukit.run import Recorder

CPU_REASON = "the table is on the CPU: there is no GPU, or the cpu backend was asked for"
_FAILED_CAST = "a strict cast does not fit some value, and only Polars can tell whether that is an error"


@dataclass(frozen=True)
class Assignment:
    """Who works on one scan. With no `plan`, Polars pulls the rows from the source itself."""

    source: Source
    node: int | None
    plan: Plan | None
    fallbacks: list[str]


def assign(visitor: Any, query: pl.LazyFrame) -> tuple[list[Assignment], list[int]]:
    """An assignment for each scan of a resident table, and the rows of each table on the CPU."""
    if translate.version_problem(visitor):  # the source reports it, if Polars calls one
        return [], []
    assignments: dict[int, Assignment] = {}
    on_cpu = []
    for source, path in list(translate.scans(visitor, Source)):
        if isinstance(source, Source):
            assignment = _largest_part(translate.chain(visitor, source, path, query.explain))
            key = path[0] if assignment.node is None else assignment.node
            if assignment.fallbacks or key not in assignments:  # a shared sub-plan runs once
                assignments[key] = assignment
        else:
            on_cpu.append(source)
    return list(assignments.values()), on_cpu


def _largest_part(chain: translate.Chain) -> Assignment:
    fallbacks = [chain.obstacle] if chain.obstacle else []
    for stage in reversed(chain.stages):
        try:
            return Assignment(chain.source, stage.node, chain.source.prepare(stage.query), fallbacks)
        except StrategyError:
            raise
        except UnsupportedError as error:
            if stage.query.keys is not None and (forced := settings().strategy) != "auto":
                raise StrategyError(forced, str(error)) from None
            fallbacks.append(str(error))
    return Assignment(chain.source, None, None, fallbacks)


class Execution:
    """One `collect`. The devices work inside Polars' callback, which is on the caller's thread."""

    def __init__(self, query: pl.LazyFrame) -> None:
        self._query, self._recorder = query, Recorder()
        self._awaiting: list[Source] = []
        self._error: BaseException | None = None
        self._doubted = False

    def collect(self, run_polars: Callable[[Callable[..., None]], pl.DataFrame]) -> pl.DataFrame:
        recorder, start = self._recorder, perf_counter()
        try:
            frame = run_polars(self._intercept)
        except BaseException:
            if self._error is None:
                raise
        finally:
            for source in self._awaiting:
                source.awaited.remove(recorder)
        if self._error is not None:  # Polars has turned it into a ComputeError
            try:
                raise self._error
            finally:
                self._error = None  # or its traceback would hold the tables in a cycle
        if self._doubted and settings().strict:
            raise UnsupportedError(_FAILED_CAST)
        recorder.timings["polars"] = max(0.0, perf_counter() - start - sum(recorder.timings.values()))
        recorder.publish()
        return frame

    def _intercept(self, visitor: Any, _duration: object = None) -> None:
        try:
            self._run_on_devices(visitor)
        except BaseException as error:
            self._error = error
            raise RuntimeError("gpukit failed") from None

    def _run_on_devices(self, visitor: Any) -> None:
        recorder, start, root = self._recorder, perf_counter(), visitor.get_node()
        assignments, on_cpu = assign(visitor, self._query)
        recorder.fallbacks += [reason for assignment in assignments for reason in assignment.fallbacks]
        if recorder.fallbacks and settings().strict:
            raise UnsupportedError("; ".join(dict.fromkeys(recorder.fallbacks)))
        recorder.timings["plan"] = perf_counter() - start
        for assignment in assignments:
            source = assignment.source
            if assignment.plan and assignment.node is not None:
                try:
                    translate.replace(visitor, assignment.node, source.run(assignment.plan, recorder))
                    continue
                except PolarsMayRaiseError:
                    self._doubted = True
                    recorder.fallbacks.append(_FAILED_CAST)
            source.awaited.append(recorder)
            self._awaiting.append(source)
        for rows in on_cpu:
            recorder.scanned("cpu", CPU_NAME, "polars", CPU_REASON, rows)
        visitor.set_node(root)
