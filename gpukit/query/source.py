"""A resident table as Polars sees it: an IO source."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from threading import Lock, get_ident
from typing import Any, NamedTuple

import polars as pl
from polars.io.plugins import register_io_source

from gpukit.backends.device import Buffer, Device
from gpukit.config import settings
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query import catalog, chained, strategy, translate
from gpukit.query.catalog import ColumnReport, Holding, Resident
from gpukit.query.plan import Node, Query
from gpukit.query.rows import RowsPlan
from gpukit.query.scan import Plan, PolarsMayRaiseError
from gpukit.query.streaming import Reader, turn
from gpukit.query.tiers import Tiers
from gpukit.query.together import SharedPlan
from gpukit.run import Recorder
from gpukit.table.arrow import to_frame
from gpukit.table.decode import decode
from gpukit.table.store import store
from gpukit.table.table import Column, Table

_PLANS_KEPT = 64
_NO_ROOM = "the device has no room for a kernel to write to, so the host decodes the table"
BYPASSED = (
    "Polars reads the table without asking gpukit: an engine was named, the engine affinity was "
    "changed after the upload, or the query runs in batches or in the background"
)


def _holding(plane: Buffer) -> Holding:
    return Holding(id(plane), 0, plane.nbytes) if plane.handle is None else Holding(id(plane), plane.nbytes, 0)


class Prepared(NamedTuple):
    plan: Plan
    reader: Reader


class Source(Resident):
    """It never refers to its LazyFrame: the collector could not see that cycle."""

    def __init__(self, tiers: Tiers, schema: Mapping[str, pl.DataType]) -> None:
        self._tiers: Tiers | None = tiers
        self.schema, self.rows, self.device = dict(schema), tiers.encoded.rows + tiers.fresh_rows, tiers.encoded.device
        self.backend, self.device_name = self.device.backend, self.device.name
        # The recorders of queries that have left this table's scan to Polars, and their threads.
        self.awaited: dict[Recorder, int] = {}
        # While `compare` times Polars, this answers its pulls from a copy on the host.
        self.stand_in: Callable[[list[str] | None, pl.Expr | None, int | None], pl.DataFrame] | None = None
        self._plans: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = Lock()

    @staticmethod
    def of(frame: pl.DataFrame, device: Device) -> "Source":
        with turn(device):
            return Source(Tiers(store(frame, device)), frame.schema)

    @property
    def tiers(self) -> Tiers:
        self.device.check()
        if (tiers := self._tiers) is None:
            raise self.freed()
        return tiers

    @property
    def table(self) -> Table:
        """Fresh rows are encoded first. If threads race to do that, all take the first one's table."""
        while (tiers := self.tiers).fresh:
            settled = tiers.settled()
            with self._lock:
                if self._tiers is tiers:
                    self._tiers = settled
        return tiers.encoded

    def columns(self) -> Iterator[ColumnReport]:
        if (tiers := self._tiers) is None or self.device.fault:
            return
        for at, (name, column) in enumerate(tiers.encoded.columns.items()):
            held = [Holding((id(each), at), 0, int(each.to_series(at).estimated_size())) for each in tiers.fresh]
            if isinstance(column, Column):
                held += map(_holding, column.planes())
                encoding, series = column.describe(), column.encoding.dictionary
            else:
                encoding, series = "host", column
            if series is not None:
                held.append(Holding(id(series), 0, int(series.estimated_size())))
            yield ColumnReport(name, self.schema[name], encoding, held)

    def free(self) -> None:
        with self._lock:
            self._tiers = None
            self._plans.clear()
        if not self.device.fault:
            self.device.trim()

    def lazy(self) -> pl.LazyFrame:
        detail = f"{self.rows:,} rows on {self.device_name}"
        return register_io_source(self, schema=self.schema, is_pure=True, explain_name="gpukit", explain_detail=detail)

    def listed(self) -> pl.LazyFrame:
        """The table as its user gets it."""
        return catalog.enter(self, self.lazy())

    def prepare(self, query: Query) -> Prepared:
        return self._kept(
            query, lambda forced: Prepared(chained.prepare(query, self.table, forced), self.reader(query))
        )

    def _kept[T](self, work: Hashable, prepare: Callable[[str], T]) -> T:
        """Plans are kept for a while; their results never are."""
        key = work, settings().strategy
        prepared: T | None = self._plans.get(key)
        if prepared is None:
            prepared = prepare(key[1])
            with self._lock:
                if self._tiers is not None:
                    self._plans[key] = prepared
                if len(self._plans) > _PLANS_KEPT:
                    self._plans.popitem(last=False)
        return prepared

    def reader(self, query: Query) -> Reader:
        return Reader(self.table, query.columns)

    def store(self, query: Query, recorder: Recorder) -> Table:
        """The result on the device. Columns that it takes whole are shared."""
        picked = {name: query.nodes[at].option for name, at in query.outputs if query.nodes[at].op == "column"}
        if query.is_row_wise and not query.filters and len(picked) == len(query.outputs):
            recorder.scanned(self.backend, self.device_name, "project", "the columns are shared, not copied", 0)
            return self.table.selected(picked)
        plan = chained.prepare(query, self.table, settings().strategy, stored=True)
        with turn(self.device):
            table = self.reader(query).run(
                lambda queue, table: plan.store(queue, table).published(queue), recorder, lasting=True
            )
        recorder.scanned(self.backend, self.device_name, plan.strategy, plan.reason, plan.rows)
        return table

    def may_be_large(self, query: Query) -> bool:
        """Whether its result may be worth keeping on the device for the steps that follow."""
        try:
            return self.rows > strategy.FEW_GROUPS and self.prepare(query).plan.most_rows > strategy.FEW_GROUPS
        except (UnsupportedError, DeviceMemoryError):
            return False

    def run(self, prepared: Prepared, recorder: Recorder) -> pl.DataFrame:
        plan, reader = prepared
        with turn(self.device):
            frame = reader.run(plan.run, recorder)
        recorder.scanned(self.backend, self.device_name, plan.strategy, plan.reason, plan.rows)
        return frame

    def run_together(self, queries: tuple[Query, ...], recorder: Recorder) -> list[pl.DataFrame]:
        """Queries that `can_share` a scan."""
        plan = self._kept(queries, lambda forced: SharedPlan(queries, self.table, forced))
        with turn(self.device):
            frames = self.reader(plan.query).run(plan.run, recorder)
        recorder.scanned(self.backend, self.device_name, plan.strategy, plan.reason, plan.rows)
        return frames

    def __call__(
        self, columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        """Polars pulls rows, often on a thread of its own."""
        if (stand_in := self.stand_in) is not None:
            yield stand_in(columns, predicate, limit)
            return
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
        try:
            frame = self._pulled(names, predicate, limit, recorder)
        except DeviceMemoryError as error:
            if settings().strict:
                raise
            recorder.fallbacks.append(str(error))
            frame = self._decoded(names, limit, recorder)
        if not awaited:
            recorder.publish()
        yield frame if predicate is None else frame.lazy().filter(predicate).collect(engine="in-memory")

    def _pulled(
        self, names: list[str], predicate: pl.Expr | None, limit: int | None, recorder: Recorder
    ) -> pl.DataFrame:
        nodes = tuple(Node("column", self.schema[name], (), name) for name in names)
        query = Query(nodes, limit, (), tuple((name, index) for index, name in enumerate(names)))
        try:
            return self.run(self.prepare(self._prefiltered(query, predicate)), recorder)
        except (UnsupportedError, PolarsMayRaiseError):
            return self.run(self.prepare(query), recorder)

    def _decoded(self, names: list[str], limit: int | None, recorder: Recorder) -> pl.DataFrame:
        (table, fresh, _), queue = self.tiers, self.device.queue(recorder)
        columns = {
            name: pl.concat([decode(queue, table, name), *(each.get_column(name) for each in fresh)]) for name in names
        }
        recorder.morsels = 0
        recorder.scanned(self.backend, self.device_name, "polars", _NO_ROOM, self.rows)
        return to_frame(columns, self.rows).slice(0, limit)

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
