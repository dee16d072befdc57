"""A prepared query that first makes, on the device, the table that it scans."""

from abc import abstractmethod
from collections.abc import Callable

import polars as pl

from gpukit.backends.device import Queue
from gpukit.query.plan import Query
from gpukit.query.plans.scan import Plan
from gpukit.table.table import Table

# Prepares a query on a table, given the forced strategy and whether its result is to be stored.
type Prepare = Callable[[Query, Table, str, bool], Plan]


class StagedPlan(Plan):
    def __init__(self, rest: Plan, rows: int) -> None:
        self._rest, self.rows, self.most_rows = rest, rows, rest.most_rows
        self._describe()

    @abstractmethod
    def _input(self, queue: Queue, table: Table) -> Table: ...

    @abstractmethod
    def _describe(self) -> None:
        """Set the strategy and the reason, which a run may change."""

    def run(self, queue: Queue, table: Table) -> pl.DataFrame:
        frame = self._rest.run(queue, self._input(queue, table))
        self._describe()
        return frame

    def store(self, queue: Queue, table: Table) -> Table:
        result = self._rest.store(queue, self._input(queue, table))
        self._describe()
        return result

    def prototype(self) -> Table:
        return self._rest.prototype()


class ChainedPlan(StagedPlan):
    """A query on the result of another. The first aggregation takes the forced strategy, and names the run."""

    def __init__(self, prepare: Prepare, query: Query, source: Query, table: Table, forced: str, stored: bool) -> None:
        nodes = (query.nodes[index] for index in query.needed(query.roots(), conditions=True))
        used = {node.option for node in nodes if node.op == "column"}
        outputs = tuple(output for output in source.outputs if output[0] in used)
        self._first = prepare(source._replace(outputs=outputs), table, forced, True)
        forced = "auto" if source.aggregates else forced
        rest = prepare(query._replace(source=None), self._first.prototype(), forced, stored)
        self._leading = rest if query.keys is not None and not source.aggregates else self._first
        super().__init__(rest, self._first.rows)

    def _describe(self) -> None:
        self.strategy, self.reason = self._leading.strategy, f"{self._first.reason}; then {self._rest.reason}"

    def _input(self, queue: Queue, table: Table) -> Table:
        return self._first.store(queue, table)
