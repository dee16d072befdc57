"""A prepared query that returns rows."""

import numpy as np
import polars as pl

from gpukit.backends.device import Buffer, Queue
from gpukit.kernels.project import Piece
from gpukit.query import host
from gpukit.query.lowering.digits import Order, as_term, digit, joined
from gpukit.query.lowering.lower import Lowering
from gpukit.query.lowering.terms import Literal
from gpukit.query.plan import Query
from gpukit.query.plans.results import Results
from gpukit.query.plans.scan import Plan, TableScan, as_table
from gpukit.query.plans.selection import Selection
from gpukit.shader.values import TRUE
from gpukit.table.arrow import to_frame
from gpukit.table.table import Table

_REASONS = {
    "project": "no filter: each row is computed in place",
    "compact": "the filter is written as a bit mask, and its rows gathered in order",
    "sort": "the rows' keys go through a radix sort, and the rows are gathered in that order",
}


class RowsPlan(Plan):
    def __init__(self, query: Query, table: Table, *, stored: bool = False) -> None:
        self._query, self._table = query, table
        self._on_host: dict[int, str] = {}
        for _, index in query.outputs:
            node = query.nodes[index]
            if node.op == "column" and isinstance(table.columns[node.option], pl.Series):
                self._on_host[index] = node.option
        computed = dict.fromkeys(index for _, index in query.outputs if index not in self._on_host)
        lowering = Lowering(query, table, [*computed, *(index for index, _, _ in query.order)])
        bindings, operands = lowering.bindings, lowering.operands
        constants = [] if stored else [index for index in computed if isinstance(operands[index], Literal)]
        self._constants = {index: host.compute_early(query, {}, index) for index in constants}
        terms = {index: as_term(bindings, operands[index]) for index in computed if index not in self._constants}
        self._results = Results(terms, bindings, stored=stored)
        order = joined([digit(bindings, operands[index], Order(*how)) for index, *how in query.order])
        self._selection = Selection(lowering.keep, self._results, table.device.capabilities, order, query.slice)
        self.strategy = "sort" if order else "project" if lowering.keep is TRUE else "compact"
        self.reason, self.rows = _REASONS[self.strategy], query.scanned(table.rows)
        self.most_rows = query.sliced(self.rows)
        self._scan = TableScan(lowering)

    def run(self, queue: Queue, table: Table) -> pl.DataFrame:
        frames = []
        for piece in self._selection.pieces(self._scan.begin(queue, table)):
            columns = self._results.download(piece) | self._host_columns(table, piece)
            columns |= {index: series.new_from_index(0, piece.length) for index, series in self._constants.items()}
            frames.append(to_frame({name: columns[index] for name, index in self._query.outputs}, piece.length))
        return frames[0] if len(frames) == 1 else pl.concat(frames, rechunk=False)

    def store(self, queue: Queue, table: Table) -> Table:
        return self._store(table, self._selection.pieces(self._scan.begin(queue, table)))

    def store_listed(self, queue: Queue, table: Table, listed: Buffer, length: int) -> Table:
        """`store`, of these rows instead of the query's."""
        return self._store(table, self._selection.cut([Piece(self._scan.begin(queue, table), listed, 0, length)]))

    def _store(self, table: Table, pieces: list[Piece]) -> Table:
        parts = [self._host_columns(table, piece) for piece in pieces]
        on_host = {index: pl.concat(part[index] for part in parts) for index in self._on_host}
        return as_table(
            self._query, table, [each.length for each in pieces], {**self._results.store(pieces), **on_host}
        )

    def prototype(self) -> Table:
        on_host = {index: self._table.columns[name] for index, name in self._on_host.items()}
        return as_table(self._query, self._table, [self.most_rows], {**self._results.store([]), **on_host})

    def _host_columns(self, table: Table, piece: Piece) -> dict[int, pl.Series]:
        columns = {index: table.columns[name] for index, name in self._on_host.items()}
        series = {index: column for index, column in columns.items() if isinstance(column, pl.Series)}
        first = piece.rows.segments[0].first_row
        if piece.listed is None or not series or not piece.length:
            return {index: each.slice(first + piece.skip, piece.length) for index, each in series.items()}
        listed = piece.rows.queue.download(piece.listed, 4 * (piece.skip + piece.length)).view(np.uint32)
        rows = listed[piece.skip :] + first
        return {index: each[rows] for index, each in series.items()}
