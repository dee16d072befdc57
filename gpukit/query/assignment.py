"""Divides a Polars plan between the devices and Polars."""

from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from gpukit.config import settings
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query import translate
from gpukit.query.companions import Companions
from gpukit.query.plan import Query
from gpukit.query.plans.strategy import StrategyError
from gpukit.query.plans.together import can_share
from gpukit.query.resident.scannable import Scannable

LAZY_SINK = "Polars runs the whole plan of a sink made with lazy=True"


@dataclass(frozen=True)
class Assignment:
    """Who works on one scan. With no `query`, Polars pulls the rows from the source itself."""

    sources: tuple[Scannable[Any], ...]  # the table that is scanned, and then those that are looked up
    fallbacks: list[str]
    node: int | None = None
    query: Query | None = None
    prepared: Any = None  # none if it was deferred, to be prepared with the others that share its scan

    @property
    def source(self) -> Scannable[Any]:
        return self.sources[0]


def assign(
    visitor: Any, query: pl.LazyFrame, companions: Companions, *, defers: bool = False
) -> tuple[list[Assignment], list[int]]:
    """An assignment for each scan of a resident table, and the rows of each table on the CPU.

    A scan that another's assignment takes in, as a side of a join or a concat, has none of its own.
    """
    if translate.version_problem(visitor):  # the source reports it, if Polars calls one
        return [], []
    found: list[tuple[list[int], Assignment]] = []  # each with the path from its node to the root
    joined: list[list[int]] = []
    on_cpu = []

    def is_taken_in(path: list[int]) -> bool:
        return any(path[1:][-len(each) :] == each for each in joined)

    for source, path in list(translate.scans(visitor, Scannable)):
        if not isinstance(source, Scannable):
            on_cpu.append(source)
        elif _ends_in_sink(visitor, path[-1], query):  # Polars panics on a replaced node under one
            found.append((path, Assignment((source,), [LAZY_SINK])))
        elif not is_taken_in(path):
            assignment = assign_scan(visitor, source, path, query, companions, defers=defers)
            found.append((path if assignment.node is None else path[path.index(assignment.node) :], assignment))
            if len(assignment.sources) > 1:
                joined.append(found[-1][0])
    assignments: dict[int, Assignment] = {}
    for path, assignment in found:
        if not is_taken_in(path):
            if shared := assignments.get(path[0]):  # a shared sub-plan runs once
                assignment = replace(shared, fallbacks=shared.fallbacks + assignment.fallbacks)
            assignments[path[0]] = assignment
    return list(assignments.values()), on_cpu


def assign_scan(
    visitor: Any,
    source: Scannable[Any],
    path: list[int],
    query: pl.LazyFrame,
    companions: Companions,
    *,
    defers: bool = False,
) -> Assignment:
    try:
        chain = translate.chain(visitor, source, path, query, source.provider or companions)
        return _largest_part(source, chain, defers)
    except DeviceMemoryError as error:  # for rows that were appended, or for a concat
        if settings().strict:
            raise
        return Assignment((source,), [str(error)])


def _ends_in_sink(visitor: Any, root: int, query: pl.LazyFrame) -> bool:
    visitor.set_node(root)
    return not visitor.get_schema() and query.explain(optimized=False).startswith("SINK")


def _largest_part(source: Scannable[Any], chain: translate.Chain, defers: bool) -> Assignment:
    fallbacks = [chain.obstacle] if chain.obstacle else []
    for stage in reversed(chain.stages):
        try:
            prepared = None if defers and can_share(stage.query) else stage.sources[0].prepare(stage.query)
            return Assignment(stage.sources, fallbacks, stage.node, stage.query, prepared)
        except StrategyError:
            raise
        except UnsupportedError as error:
            if stage.is_finishing:
                continue
            if stage.query.keys is not None and (forced := settings().strategy) != "auto":
                raise StrategyError(forced, str(error)) from None
            fallbacks.append(str(error))
    return Assignment((source,), fallbacks)
