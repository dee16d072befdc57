"""A resident table as Polars sees it: an IO source."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from threading import Lock, get_ident
from typing import Any, NamedTuple, Never

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from gpukit.config import settings
from gpukit.errors import UnsupportedError
from gpukit.query import translate
from gpukit.query.plan import Node, Query
from gpukit.query.plans.scan import PolarsMayRaiseError
from gpukit.query.resident import catalog
from gpukit.query.resident.catalog import Resident
from gpukit.run import Recorder
from gpukit.table.arrow import gather, to_frame

_PLANS_KEPT = 64
BYPASSED = (
    "Polars reads the table without asking gpukit: an engine was named, the engine affinity was "
    "changed after the upload, or the query runs in batches or in the background"
)


class Outlook(NamedTuple):
    """How a prepared query would run."""

    strategy: str
    reason: str
    fallbacks: Sequence[str] = ()


class Scannable[P](Resident):
    """`P` is a prepared query. A table never refers to its LazyFrame: the collector could not see that cycle."""

    provider: translate.Provider | None = None  # of the further tables that its queries need, if not `Companions`

    def __init__(self, schema: Mapping[str, pl.DataType], rows: int, backend: str, device_name: str) -> None:
        self.schema, self.rows, self.backend, self.device_name = dict(schema), rows, backend, device_name
        # The recorders of queries that have left this table's scan to Polars, and their threads.
        self.awaited: dict[Recorder, int] = {}
        # Whole columns that they have downloaded already, on a thread that hears Ctrl-C.
        self.fetched: dict[Recorder, pl.DataFrame] = {}
        # While `compare` times Polars, this answers its pulls from a copy on the host.
        self.stand_in: Callable[[list[str] | None, pl.Expr | None, int | None], pl.DataFrame] | None = None
        self._plans: OrderedDict[Hashable, Any] = OrderedDict()
        self._keeps_plans = True  # until it is freed, since they may hold its memory
        self._lock = Lock()

    def __reduce__(self) -> Never:
        raise TypeError(f"a table on {self.backend} cannot be pickled; collect() it, and upload the frame again")

    @abstractmethod
    def prepare(self, query: Query) -> P:
        """Raises `UnsupportedError` if Polars must be given the rows."""

    @abstractmethod
    def run(self, prepared: P, recorder: Recorder) -> pl.DataFrame: ...

    @abstractmethod
    def outlook(self, prepared: P) -> Outlook: ...

    def run_together(self, queries: tuple[Query, ...], recorder: Recorder) -> list[pl.DataFrame]:
        """Queries that `can_share` a scan."""
        return [self.run(self.prepare(query), recorder) for query in queries]

    def may_be_large(self, query: Query) -> bool:
        """Whether its result may be worth keeping on the device for the steps that follow."""
        return False

    def lazy(self) -> pl.LazyFrame:
        detail = f"{self.rows:,} rows on {self.device_name}"
        return register_io_source(self, schema=self.schema, is_pure=True, explain_name="gpukit", explain_detail=detail)

    def listed(self) -> pl.LazyFrame:
        """The table as its user gets it."""
        return catalog.enter(self, self.lazy())

    def _kept[T](self, work: Hashable, prepare: Callable[[str], T], forced: str | None = None) -> T:
        """Plans are kept for a while; their results never are."""
        key = work, forced or settings().strategy
        prepared: T | None = self._plans.get(key)
        if prepared is None:
            prepared = prepare(key[1])
            with self._lock:
                if self._keeps_plans:
                    self._plans[key] = prepared
                if len(self._plans) > _PLANS_KEPT:
                    self._plans.popitem(last=False)
        return prepared

    def __call__(
        self, columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        """Polars pulls rows, often on a thread of its own. Its streaming engine gives each batch to one core."""
        frame = (self.stand_in or self._pulled)(columns, predicate, limit)
        # Equal batches, since Polars would divide a last one of a single row differently.
        count = max(1, frame.height // batch_size) if batch_size else 1
        for start, stop in pairwise(frame.height * at // count for at in range(count + 1)):
            yield frame.slice(start, stop - start)

    def _pulled(self, columns: list[str] | None, predicate: pl.Expr | None, limit: int | None) -> pl.DataFrame:
        names, awaited = list(self.schema) if columns is None else columns, self.awaited.copy()
        for frame in self.fetched.copy().values():
            if predicate is None and set(names) <= set(frame.columns):
                return to_frame({name: frame.get_column(name) for name in names}, frame.height).slice(0, limit)
        # Polars does not say for which query it pulls: this thread's if it has one, else the latest.
        candidates = [each for each, thread in awaited.items() if thread == get_ident()] or list(awaited)
        recorder = candidates[-1] if candidates else Recorder()
        if not awaited:
            reason = translate.version_problem(translate.visit(pl.LazyFrame())) or BYPASSED
            if settings().strict:
                raise UnsupportedError(reason)
            recorder.fallbacks.append(reason)
        frame = self.pull(names, predicate, limit, recorder)
        if not awaited:
            recorder.publish()
        if predicate is None:
            return frame
        if (height := frame.height) == 1:  # Polars would divide in it differently than the device did in keeping it
            frame = to_frame({each.name: gather(each, np.zeros(2, np.uint32)) for each in frame.iter_columns()}, 2)
        return frame.lazy().filter(predicate).collect(engine="in-memory").head(height)

    def pull(self, names: list[str], predicate: pl.Expr | None, limit: int | None, recorder: Recorder) -> pl.DataFrame:
        """Some columns, on the host. Rows that fail the predicate may be left out."""
        nodes = tuple(Node("column", self.schema[name], (), name) for name in names)
        query = Query(nodes, limit, (), tuple((name, index) for index, name in enumerate(names)))
        try:
            return self.run(self.prepare(self._prefiltered(query, predicate)), recorder)
        except (UnsupportedError, PolarsMayRaiseError):
            return self.run(self.prepare(query), recorder)

    def _can_filter(self, condition: Query) -> bool:
        return True

    def _prefiltered(self, query: Query, predicate: pl.Expr | None) -> Query:
        """The query, filtered by as much of the predicate as the device can run."""
        if predicate is None:
            return query
        filtered = self.lazy().filter(predicate)
        visitor = translate.visit(filtered)
        if translate.version_problem(visitor):
            return query
        for condition in filter(self._can_filter, translate.translatable_part(visitor, self, filtered.explain)):
            query = query.also_filtered(condition)
        return query
