"""A prepared query that aggregates."""

from collections.abc import Callable
from contextlib import suppress

import polars as pl

from gpukit.backends.device import Queue
from gpukit.kernels.aggregation import Aggregation
from gpukit.kernels.hashing import estimate_distinct
from gpukit.kernels.rows import Rows
from gpukit.query import host
from gpukit.query.aggregates import AGGREGATES
from gpukit.query.lowering.lower import Lowering
from gpukit.query.plan import Query
from gpukit.query.plans import finished
from gpukit.query.plans.grouping import Grouping, WindowMissedError, row_values
from gpukit.query.plans.scan import Plan
from gpukit.table.arrow import to_frame
from gpukit.table.table import Table


class GroupsPlan(Plan):
    """It remembers what runs teach it about the table: how many groups, and whether sums share a window.

    Polars computes the expressions around the aggregates.
    """

    def __init__(
        self, query: Query, table: Table, forced: str, *, stored: bool = False, lowering: Lowering | None = None
    ) -> None:
        self._query, self._table, self._forced, self._stored = query, table, forced, stored
        self._estimate: int | None = None
        self._own_windows = False
        self._grouping = self._first = self._plan(lowering)
        self.strategy, self.reason = self._grouping.strategy, self._grouping.reason
        self.rows, self.most_rows = query.scanned(table.rows), query.sliced(self._grouping.most_groups)
        inputs = {at for at, node in enumerate(query.nodes) if node.op in AGGREGATES or at in (query.keys or ())}
        self._columns, self._finish = query.outputs, None
        if not inputs.issuperset(index for _, index in query.outputs):
            used = [at for at in query.needed((index for _, index in query.outputs), stop=inputs) if at in inputs]
            self._columns = tuple((host.column_name(at), at) for at in used)
            self._finish = finished.checked(query, used, selects=False)

    def _plan(self, lowering: Lowering | None = None) -> Grouping:
        query, forced = self._query, self._forced
        lowering = lowering or Lowering(query, self._table, row_values(query))
        return Grouping(query, lowering, forced, self._estimate, own_windows=self._own_windows, stored=self._stored)

    @property
    def aggregation(self) -> Aggregation | None:
        """What a scan of the given lowering's rows can do for it. Hashed or sorted keys take scans of their own."""
        grouping = self._grouping
        return grouping.aggregation if grouping is self._first and grouping.numbering.name == "dense" else None

    def _aggregate[T](self, queue: Queue, table: Table, finish: Callable[[Grouping, Rows], T]) -> T:
        while True:
            grouping = self._grouping
            rows = grouping.scan.begin(queue, table)
            if grouping.numbering.groups is None:
                self._estimate = estimate_distinct(rows, grouping.keep, grouping.key)
            else:
                try:
                    result = finish(grouping, grouping.fill(rows))
                except WindowMissedError:
                    self._own_windows = True
                else:
                    self.strategy, self.reason = grouping.strategy, grouping.reason
                    return result
            self._grouping = self._plan()

    def run(self, queue: Queue, table: Table, filled: Rows | None = None) -> pl.DataFrame:
        """`filled` is what `aggregation` gave, if it has run."""
        found = None
        if filled is not None:
            with suppress(WindowMissedError):
                found = self._first.columns(filled)
        columns, length = found or self._aggregate(queue, table, Grouping.columns)
        frame = to_frame({name: columns[index] for name, index in self._columns}, length)
        return frame if self._finish is None else self._finish(frame)

    def store(self, queue: Queue, table: Table) -> Table:
        return self._aggregate(queue, table, lambda grouping, rows: grouping.store(rows, table))

    def prototype(self) -> Table:
        return self._grouping.prototype(self._table, self.most_rows)
