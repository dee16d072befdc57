"""What every prepared query has: the planes that it reads, its arguments, and its check for errors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import polars as pl

from gpukit.backends.device import Queue
from gpukit.kernels.aggregation import any_row, searching
from gpukit.kernels.rows import Rows, Segment
from gpukit.query.lowering.lower import Lowering
from gpukit.query.plan import Query
from gpukit.shader.values import FALSE, Value
from gpukit.table.table import Column, Table

FAILED_CAST = "a strict cast does not fit some value, and only Polars can tell whether that is an error"


class PolarsMayRaiseError(Exception):
    """Some row fails a strict cast. Polars is given the query, so that the error is its own."""


class Plan(ABC):
    """A prepared query. It runs on the table that it was made for, or on one with the same columns."""

    strategy: str
    reason: str
    rows: int  # that it scans
    most_rows: int  # of the result

    @abstractmethod
    def run(self, queue: Queue, table: Table) -> pl.DataFrame: ...

    @abstractmethod
    def store(self, queue: Queue, table: Table) -> Table:
        """The result on the device. The plan must have been made as `stored`."""

    @abstractmethod
    def prototype(self) -> Table:
        """What `store` gives, with as many rows as it may have, and no memory."""


def as_table(query: Query, table: Table, lengths: Sequence[int], columns: Mapping[int, Column | pl.Series]) -> Table:
    """A query's result, given its segments' lengths and its nodes' columns."""
    segments = tuple(range(*ends) for ends in pairwise(accumulate(lengths, initial=0)))
    return Table(table.device, segments, {name: columns[index] for name, index in query.outputs})


class TableScan:
    """Make it last, once nothing more is added to the bindings."""

    def __init__(self, lowering: Lowering) -> None:
        bindings = lowering.bindings
        self._query, self._planes, self._tables = lowering.query, bindings.planes, bindings.tables
        self._arguments: dict[str, Any] = dict(bindings.literals)
        self._failure = reduce(Value.__or__, lowering.failures, FALSE)
        if self._failure is not FALSE:
            searching(self._failure, lowering.table.device.capabilities)

    def begin(self, queue: Queue, table: Table) -> Rows:
        if tables := self._tables:
            uploaded = {name: queue.upload(words) for name, words in tables.items()}
            queue.device.memory.share(uploaded.values())
            self._arguments, self._tables = self._arguments | uploaded, {}
        length, columns = self._query.scanned(table.rows), table.columns
        segments = [
            Segment(
                span.start,
                min(span.stop, length) - span.start,
                {name: getattr(columns[column], part)[number] for name, (column, part) in self._planes.items()},
            )
            for number, span in enumerate(table.segments)
            if span.start < length or not number
        ]
        rows = Rows(queue, segments, {**self._arguments, "scan_rows": length})
        if self._failure is not FALSE and any_row(rows, self._failure):
            raise PolarsMayRaiseError
        return rows
