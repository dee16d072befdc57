"""One contiguous range of a table's rows, and its share of a query."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from weakref import ref

import polars as pl

from gpukit.backends.device import Device
from gpukit.backends.discovery import CPU_NAME
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query.companions import Companions
from gpukit.query.plan import Query
from gpukit.query.plans.strategy import StrategyError
from gpukit.query.resident.catalog import ColumnReport, Holding
from gpukit.query.resident.source import Source
from gpukit.query.spread.replay import replay
from gpukit.run import Recorder

# Its rows are on a device, or else on the host.
type Part = Source | pl.DataFrame

_ON_CPU = "the rows are on the CPU"


@dataclass(frozen=True)
class Task:
    """What a part is asked. It has all that a worker needs, whose settings are not the client's."""

    queries: tuple[Query, ...]
    lookups: tuple[pl.DataFrame, ...]  # one for each level of slots
    forced: str  # the strategy of the first query
    strict: bool
    is_dry: bool  # the queries are prepared, and not run


@dataclass(frozen=True)
class Answer:
    frames: list[pl.DataFrame]
    recorder: Recorder
    seconds: float
    place: str  # tells this part's device or worker from the others


class Crew(ABC):
    """Whoever does the ranges of one scan, in the order of their rows."""

    lengths: list[int]
    is_table = True  # else the rows are the other side of a join, or an earlier step's result

    def __str__(self) -> str:
        return "one part runs the query" if len(self.lengths) == 1 else f"{len(self.lengths):,} parts run the query"

    @abstractmethod
    def answer(self, tasks: Sequence[Task]) -> list[Answer]:
        """Give each range its task."""


class Parts(Crew):
    """Those of one table."""

    backend: str
    name: str

    def crew(self, names: Sequence[str], *, rounds_off: bool) -> Crew:
        """For a scan of some columns. If its merge `rounds_off`, the ranges must be the same on every run."""
        return self

    def merging_device(self) -> Device | None:
        """One of this process, for when the parts give many groups."""
        return None

    @abstractmethod
    def columns(self) -> list[list[ColumnReport]]:
        """The columns of each part."""

    @abstractmethod
    def followed_by(self, other: "Parts") -> "Parts | None":
        """Both tables' parts, if one way reaches them all."""


def answer(part: Part, task: Task, place: str) -> Answer:
    start, recorder, frames = perf_counter(), Recorder(), []
    for at, query in enumerate(task.queries):
        if isinstance(part, Source):
            frames.append(_on_device(part, query, "auto" if at else task.forced, task, recorder))
        else:
            frames.append(pl.DataFrame() if task.is_dry else replay(query, part, task.lookups))
            recorder.scanned("cpu", CPU_NAME, "polars", _ON_CPU, _scanned(query, part.height))
        if not at:
            rows = recorder.rows
    recorder.rows = rows
    return Answer(frames, recorder, perf_counter() - start, place)


def _scanned(query: Query, rows: int) -> int:
    return query.scanned(rows) if query.source is None else _scanned(query.source, rows)


def _on_device(part: Source, query: Query, forced: str, task: Task, recorder: Recorder) -> pl.DataFrame:
    """What the device cannot do, Polars does where the part is, so that its rows stay there."""
    try:
        companions = Companions(recorder)
        lookups = [companions.beside(part, frame) for frame in task.lookups]
        prepared = part.prepare(_bound(query, lookups), forced)
        if task.is_dry:
            recorder.scanned(part.backend, part.device_name, prepared.plan.strategy, prepared.plan.reason, 0)
            return pl.DataFrame()
        frame = part.run(prepared, recorder)
    except (UnsupportedError, DeviceMemoryError) as error:
        if forced != "auto" and query.keys is not None and isinstance(error, UnsupportedError):
            refusal = error if isinstance(error, StrategyError) else StrategyError(forced, str(error))
            raise UnsupportedError(str(refusal)) from None  # which, unlike its subclass, can be pickled
        if task.strict and not task.is_dry:
            raise
        recorder.fallbacks.append(str(error))
        if task.is_dry:
            recorder.scanned(part.backend, part.device_name, "polars", "a fallback", 0)
            return pl.DataFrame()
        frame = replay(query, part.pull(list(dict.fromkeys(query.columns)), None, None, recorder), task.lookups)
    recorder.rows = _scanned(query, part.rows)
    return frame


def _bound(query: Query, lookups: Sequence[Source]) -> Query:
    """The query, with the tables that its slots look up on this device."""
    nodes = tuple(
        node._replace(option=node.option._replace(source=ref(lookups[node.option.level])))
        if node.op == "slot"
        else node
        for node in query.nodes
    )
    return query._replace(nodes=nodes, source=query.source and _bound(query.source, lookups))


def length(part: Part) -> int:
    return part.rows if isinstance(part, Source) else part.height


def whereabouts(part: Part) -> tuple[str, str]:
    """Its backend, and the name of its device."""
    return (part.backend, part.device_name) if isinstance(part, Source) else ("cpu", CPU_NAME)


def columns(part: Part) -> Iterator[ColumnReport]:
    if isinstance(part, Source):
        return part.columns()
    sizes = ((each, Holding((id(part), each.name), 0, int(each.estimated_size()))) for each in part.iter_columns())
    return (ColumnReport(each.name, each.dtype, "host", [holding]) for each, holding in sizes)
