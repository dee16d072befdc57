"""A resident table as Polars sees it: an IO source."""

from collections import OrderedDict
from collections.abc import Iterator
from threading import Lock, get_ident

import polars as pl
from polars.io.plugins import register_io_source

from gpukit.config import settings
from gpukit.errors import UnsupportedError
from gpukit.query import chained, strategy, translate
from gpukit.query.catalog import ColumnReport, Holding, Resident
from gpukit.query.plan import Node, Query
from gpukit.query.rows import RowsPlan
from gpukit.query.scan import Plan, PolarsMayRaiseError
from gpukit.run import Recorder
from gpukit.table.table import Column, Table

_PLANS_KEPT = 64
BYPASSED = (
    "Polars reads the table without asking gpukit: an engine was named, the engine affinity was "
    "changed after the upload, or the query runs in batches or in the background"
)


class Source(Resident):
    """It never refers to its LazyFrame: the collector could not see that cycle."""

    def __init__(self, table: Table, schema: pl.Schema) -> None:
        self._table: Table | None = table
        self.schema, self.rows = dict(schema), table.rows
        self.backend, self.device_name = table.device.backend, table.device.name
        # The recorders of queries that have left this table's scan to Polars, and their threads.
        self.awaited: dict[Recorder, int] = {}
        self._plans: OrderedDict[tuple[Query, str], Plan] = OrderedDict()
        self._lock = Lock()

    @property
    def table(self) -> Table:
        if (table := self._table) is None:
            raise self.freed()
        return table

    def columns(self) -> Iterator[ColumnReport]:
        for name, column in table.columns.items() if (table := self._table) else ():
            if isinstance(column, Column):
                holdings = [Holding(plane, plane.nbytes, 0) for plane in (*column.codes, *(column.validity or ()))]
                if (dictionary := column.encoding.dictionary) is not None:
                    holdings.append(Holding(dictionary, 0, int(dictionary.estimated_size())))
                yield ColumnReport(name, self.schema[name], column.describe(), holdings)
            else:
                yield ColumnReport(name, column.dtype, "host", [Holding(column, 0, int(column.estimated_size()))])

    def free(self) -> None:
        with self._lock:
            self._table = None
            self._plans.clear()

    def lazy(self) -> pl.LazyFrame:
        detail = f"{self.rows:,} rows on {self.device_name}"
        return register_io_source(self, schema=self.schema, is_pure=True, explain_name="gpukit", explain_detail=detail)

    def prepare(self, query: Query) -> Plan:
        """The plan for a query. Plans are kept for a while; their results never are."""
        key = query, settings().strategy
        plan = self._plans.get(key)
        if plan is None:
            plan = chained.prepare(query, self.table, key[1])
            with self._lock:
                if self._table is not None:
                    self._plans[key] = plan
                if len(self._plans) > _PLANS_KEPT:
                    self._plans.popitem(last=False)
        return plan

    def may_be_large(self, query: Query) -> bool:
        """Whether its result may be worth keeping on the device for the steps that follow."""
        try:
            return self.table.rows > strategy.FEW_GROUPS and self.prepare(query).most_rows > strategy.FEW_GROUPS
        except UnsupportedError:
            return False

    def run(self, plan: Plan, recorder: Recorder) -> pl.DataFrame:
        device = self.table.device
        frame = plan.run(device.queue(recorder), self.table)
        recorder.scanned(device.backend, device.name, plan.strategy, plan.reason, plan.rows)
        return frame

    def __call__(
        self, columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        """Polars pulls rows, often on a thread of its own."""
        awaited = self.awaited.copy()
        # Polars does not say for which query it pulls: this thread's if it has one, else the latest.
        candidates = [each for each, thread in awaited.items() if thread == get_ident()] or list(awaited)
        recorder = candidates[-1] if candidates else Recorder()
        if not awaited:
            reason = translate.version_problem(translate.visit(pl.LazyFrame())) or BYPASSED
            if settings().strict:
                raise UnsupportedError(reason)
            recorder.fallbacks.append(reason)
        names = list(self.schema) if columns is None else columns
        nodes = tuple(Node("column", self.schema[name], (), name) for name in names)
        query = Query(nodes, limit, (), tuple((name, index) for index, name in enumerate(names)))
        try:
            frame = self.run(self.prepare(self._prefiltered(query, predicate)), recorder)
        except (UnsupportedError, PolarsMayRaiseError):
            frame = self.run(self.prepare(query), recorder)
        if not awaited:
            recorder.publish()
        yield frame if predicate is None else frame.lazy().filter(predicate).collect(engine="in-memory")

    def _prefiltered(self, query: Query, predicate: pl.Expr | None) -> Query:
        """The query, filtered by as much of the predicate as the device can run."""
        if predicate is None:
            return query
        filtered = self.lazy().filter(predicate)
        visitor = translate.visit(filtered)
        if translate.version_problem(visitor):
            return query
        for condition in translate.translatable_part(visitor, self, filtered.explain):
            try:
                RowsPlan(condition._replace(outputs=()), self.table)
            except UnsupportedError:
                continue
            query = query.also_filtered(condition)
        return query
