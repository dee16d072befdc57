"""A table on one device."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import polars as pl

from gpukit.backends import ledger
from gpukit.backends.device import Buffer, Device
from gpukit.config import settings
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query.plan import Query
from gpukit.query.plans import chained, strategy
from gpukit.query.plans.rows import RowsPlan
from gpukit.query.plans.scan import Plan
from gpukit.query.plans.together import SharedPlan
from gpukit.query.resident.catalog import ColumnReport, Holding
from gpukit.query.resident.scannable import Outlook, Scannable
from gpukit.query.resident.streaming import Reader, turn
from gpukit.query.resident.tiers import Tiers
from gpukit.run import Recorder
from gpukit.table.arrow import to_frame
from gpukit.table.decode import decode
from gpukit.table.store import store
from gpukit.table.table import Column, Table

_NO_ROOM = "the device has no room for a kernel to write to, so the host decodes the table"


def _holding(plane: Buffer) -> Holding:
    return Holding(id(plane), 0, plane.nbytes) if plane.handle is None else Holding(id(plane), plane.nbytes, 0)


class Prepared(NamedTuple):
    plan: Plan
    reader: Reader
    counting: Query | None = None  # the query, if all that it gives is a number of rows


class Source(Scannable[Prepared]):
    def __init__(self, tiers: Tiers, schema: Mapping[str, pl.DataType]) -> None:
        self._tiers: Tiers | None = tiers
        self.device = tiers.encoded.device
        super().__init__(schema, tiers.encoded.rows + tiers.fresh_rows, self.device.backend, self.device.name)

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
            self._tiers, self._keeps_plans = None, False
            self._plans.clear()
        if not self.device.fault:
            self.device.trim()

    def prepare(self, query: Query, forced: str | None = None) -> Prepared:
        """`forced` is a strategy to take instead of the configured one."""

        def afresh(strategy: str) -> Prepared:
            plan = chained.prepare(query, self.table, strategy)
            return Prepared(plan, self.reader(query), query if query.is_row_count else None)

        return self._kept(query, afresh, forced)

    def outlook(self, prepared: Prepared) -> Outlook:
        return Outlook(prepared.plan.strategy, prepared.plan.reason)

    def reader(self, query: Query) -> Reader:
        return Reader(self.table, query.columns)

    def store(self, query: Query, recorder: Recorder) -> Table:
        """The result on the device. Columns that it takes whole are shared."""
        if (picked := query.picked) is not None:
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
        try:
            return self.rows > strategy.FEW_GROUPS and self.prepare(query).plan.most_rows > strategy.FEW_GROUPS
        except (UnsupportedError, DeviceMemoryError):
            return False

    def run(self, prepared: Prepared, recorder: Recorder) -> pl.DataFrame:
        plan, reader, counting = prepared
        if counting and ledger.is_guarded():  # metadata, which the guard lets through
            counts, queue = self.store(counting, recorder), self.device.queue(recorder)
            return to_frame({name: decode(queue, counts, name, metadata=True) for name in counts.columns}, counts.rows)
        with turn(self.device):
            frame = reader.run(plan.run, recorder)
        recorder.scanned(self.backend, self.device_name, plan.strategy, plan.reason, plan.rows)
        return frame

    def run_together(self, queries: tuple[Query, ...], recorder: Recorder) -> list[pl.DataFrame]:
        plan = self._kept(queries, lambda forced: SharedPlan(queries, self.table, forced))
        with turn(self.device):
            frames = self.reader(plan.query).run(plan.run, recorder)
        recorder.scanned(self.backend, self.device_name, plan.strategy, plan.reason, plan.rows)
        return frames

    def pull(self, names: list[str], predicate: pl.Expr | None, limit: int | None, recorder: Recorder) -> pl.DataFrame:
        try:
            return super().pull(names, predicate, limit, recorder)
        except DeviceMemoryError as error:
            if settings().strict:
                raise
            recorder.fallbacks.append(str(error))
        return self._decoded(names, limit, recorder)

    def _decoded(self, names: list[str], limit: int | None, recorder: Recorder) -> pl.DataFrame:
        (table, fresh, _), queue = self.tiers, self.device.queue(recorder)
        columns = {
            name: pl.concat([decode(queue, table, name), *(each.get_column(name) for each in fresh)]) for name in names
        }
        recorder.morsels = 0
        recorder.scanned(self.backend, self.device_name, "polars", _NO_ROOM, self.rows)
        return to_frame(columns, self.rows).slice(0, limit)

    def _can_filter(self, condition: Query) -> bool:
        try:
            RowsPlan(condition._replace(outputs=()), self.table)
        except UnsupportedError:
            return False
        return True
