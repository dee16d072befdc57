"""What every prepared query has: its table's segments, its arguments, and its check for errors."""

from functools import reduce
from typing import Any

from gpukit.backends.device import Queue
from gpukit.kernels.aggregation import Aggregation
from gpukit.kernels.reduce import Reduction
from gpukit.kernels.rows import Segment
from gpukit.kernels.states import count
from gpukit.query import strategy
from gpukit.query.lower import Lowering
from gpukit.shader.values import TRUE, Value


class PolarsMayRaiseError(Exception):
    """Some row fails a strict cast. Polars is given the query, so that the error is its own."""


class TableScan:
    """Make it last, once nothing more is added to the bindings."""

    def __init__(self, lowering: Lowering) -> None:
        table, bindings, limit = lowering.table, lowering.bindings, lowering.query.limit
        self.rows = table.rows if limit is None else min(limit, table.rows)
        self.segments = [
            Segment(
                span.start,
                min(span.stop, self.rows) - span.start,
                {name: getattr(table.columns[of], part)[number] for name, (of, part) in bindings.planes.items()},
            )
            for number, span in enumerate(table.segments)
            if span.start < self.rows or not number
        ]
        self._arguments: dict[str, Any] = {**bindings.literals, "scan_rows": self.rows}
        self._tables = bindings.tables
        self._check = None
        if bindings.failures:
            job = Reduction(TRUE, None, (count(reduce(Value.__or__, bindings.failures)),))
            placement = strategy.choose("auto", [job], 1, self.rows, table.device.capabilities).placement
            self._check = Aggregation([job], 1, placement, table.device.capabilities)

    def begin(self, queue: Queue) -> dict[str, Any]:
        """The arguments that all segments share."""
        if tables := self._tables:
            self._arguments = self._arguments | {name: queue.upload(words) for name, words in tables.items()}
            self._tables = {}
        if self._check and any(
            cells.any() for cells in self._check.run(queue, self.segments, self._arguments).cells.values()
        ):
            raise PolarsMayRaiseError
        return self._arguments
