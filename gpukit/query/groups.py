"""A prepared query that aggregates."""

from collections.abc import Callable, Sequence

import polars as pl

from gpukit.backends.device import Queue
from gpukit.errors import UnsupportedError
from gpukit.kernels.aggregation import Aggregation
from gpukit.kernels.hashing import estimate_distinct
from gpukit.kernels.rows import Rows
from gpukit.kernels.sharing import run_together
from gpukit.query import host
from gpukit.query.aggregates import AGGREGATES
from gpukit.query.grouping import Grouping, WindowMissedError
from gpukit.query.plan import Query
from gpukit.query.scan import Plan, PolarsMayRaiseError
from gpukit.table.arrow import to_frame
from gpukit.table.table import Table


class GroupsPlan(Plan):
    """It remembers what runs teach it about the table: how many groups, and whether sums share a window.

    Polars computes the expressions around the aggregates.
    """

    def __init__(self, query: Query, table: Table, forced: str, *, stored: bool = False) -> None:
        self._query, self._table, self._forced, self._stored = query, table, forced, stored
        self._estimate: int | None = None
        self._own_windows = False
        self._grouping = self._plan()
        self.strategy, self.reason = self._grouping.strategy, self._grouping.reason
        self.rows, self.most_rows = query.scanned(table.rows), query.sliced(self._grouping.most_groups)
        inputs = [
            index for index, node in enumerate(query.nodes) if node.op in AGGREGATES or index in (query.keys or ())
        ]
        self._is_direct = {index for _, index in query.outputs} <= set(inputs)
        if not self._is_direct:
            self._check_finishing(inputs)

    def _plan(self) -> Grouping:
        return Grouping(
            self._query, self._table, self._forced, self._estimate, own_windows=self._own_windows, stored=self._stored
        )

    def _check_finishing(self, inputs: list[int]) -> None:
        query = self._query
        empty = {index: pl.Series(dtype=query.nodes[index].dtype) for index in inputs}
        try:
            found = host.compute(query, empty, query.outputs).dtypes
        except pl.exceptions.PolarsError:
            found = []
        if found != [query.nodes[index].dtype for _, index in query.outputs]:
            raise UnsupportedError("the expressions around the aggregates cannot be handed back to Polars")

    def _aggregate[T](self, queue: Queue, table: Table, finish: Callable[[Grouping, Rows], T]) -> T:
        while True:
            grouping = self._grouping
            rows = grouping.scan.begin(queue, table)
            if grouping.numbering.groups is None:
                self._estimate = estimate_distinct(rows, grouping.keep, grouping.key)
            else:
                try:
                    result = finish(grouping, Aggregation.run(*grouping.begin(rows)))
                except WindowMissedError:
                    self._own_windows = True
                else:
                    self.strategy, self.reason = grouping.strategy, grouping.reason
                    return result
            self._grouping = self._plan()

    def run(self, queue: Queue, table: Table) -> pl.DataFrame:
        return self._frame(*self._aggregate(queue, table, Grouping.columns))

    @property
    def can_share_a_scan(self) -> bool:
        """Other keys take a scan of their own to find their bins."""
        return self._grouping.numbering.name == "dense"

    def _frame(self, columns: dict[int, pl.Series], length: int) -> pl.DataFrame:
        query = self._query
        if self._is_direct:
            return to_frame({name: columns[index] for name, index in query.outputs}, length)
        try:
            return host.compute(query, columns, query.outputs)
        except pl.exceptions.PolarsError:  # its message would name our columns, not the user's
            raise PolarsMayRaiseError from None

    def store(self, queue: Queue, table: Table) -> Table:
        return self._aggregate(queue, table, lambda grouping, rows: grouping.store(rows, table))

    def prototype(self) -> Table:
        return self._grouping.prototype(self._table, self.most_rows)


def run_in_one_scan(plans: Sequence[GroupsPlan], queue: Queue, table: Table) -> dict[Plan, pl.DataFrame]:
    """The results of plans that can share a scan of the same rows."""
    groupings = [plan._grouping for plan in plans]
    frames: dict[Plan, pl.DataFrame] = {}
    filled = run_together([each.begin(each.scan.begin(queue, table)) for each in groupings])
    for plan, grouping, rows in zip(plans, groupings, filled, strict=True):
        try:
            frames[plan] = plan._frame(*grouping.columns(rows))
        except WindowMissedError:
            frames[plan] = plan.run(queue, table)
    return frames
