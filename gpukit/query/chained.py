"""A prepared query on the result of another, which stays on the device."""

import polars as pl

from gpukit.backends.device import Queue
from gpukit.query.groups import GroupsPlan
from gpukit.query.plan import Query
from gpukit.query.rows import RowsPlan
from gpukit.query.scan import Plan
from gpukit.table.table import Table


def prepare(query: Query, table: Table, forced: str, *, stored: bool = False) -> Plan:
    """Raises `UnsupportedError` if the device cannot run the query."""
    if query.source is not None:
        return _ChainedPlan(query, query.source, table, forced, stored=stored)
    return (
        RowsPlan(query, table, stored=stored) if query.keys is None else GroupsPlan(query, table, forced, stored=stored)
    )


class _ChainedPlan(Plan):
    """The first aggregation takes the forced strategy, and gives the run its name."""

    def __init__(self, query: Query, source: Query, table: Table, forced: str, *, stored: bool) -> None:
        nodes = (query.nodes[index] for index in query.needed(query.roots(), conditions=True))
        used = {node.option for node in nodes if node.op == "column"}
        outputs = tuple(output for output in source.outputs if output[0] in used)
        self._first = prepare(source._replace(outputs=outputs), table, forced, stored=True)
        forced = "auto" if source.aggregates else forced
        self._rest = prepare(query._replace(source=None), self._first.prototype(), forced, stored=stored)
        self._leading = self._rest if query.keys is not None and not source.aggregates else self._first
        self.rows, self.most_rows = self._first.rows, self._rest.most_rows
        self._describe()

    def _describe(self) -> None:
        self.strategy, self.reason = self._leading.strategy, f"{self._first.reason}; then {self._rest.reason}"

    def run(self, queue: Queue, table: Table) -> pl.DataFrame:
        frame = self._rest.run(queue, self._first.store(queue, table))
        self._describe()
        return frame

    def store(self, queue: Queue, table: Table) -> Table:
        result = self._rest.store(queue, self._first.store(queue, table))
        self._describe()
        return result

    def prototype(self) -> Table:
        return self._rest.prototype()
