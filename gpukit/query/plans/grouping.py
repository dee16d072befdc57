"""One way to aggregate a table: its keys, states and finishing, as kernel code."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.errors import UnsupportedError
from gpukit.kernels import floats
from gpukit.kernels.aggregation import Aggregation, any_row, measure
from gpukit.kernels.fields import Field
from gpukit.kernels.on_host import HostProgram
from gpukit.kernels.ordering import ROW_NUMBER
from gpukit.kernels.project import Piece, projections
from gpukit.kernels.records import Records
from gpukit.kernels.rows import Rows, most_words
from gpukit.query.aggregates import AGGREGATES
from gpukit.query.aggregates.accumulator import Accumulator
from gpukit.query.aggregates.ranked import Lists
from gpukit.query.lowering import probing
from gpukit.query.lowering.digits import as_term, digit, joined
from gpukit.query.lowering.lower import Lowering
from gpukit.query.lowering.terms import Term, truth
from gpukit.query.plan import Query
from gpukit.query.plans import strategy
from gpukit.query.plans.keys import NUMBERINGS, combinations
from gpukit.query.plans.results import Results
from gpukit.query.plans.scan import TableScan, as_table
from gpukit.query.plans.selection import Selection
from gpukit.shader.types import U64
from gpukit.shader.values import FALSE, TRUE
from gpukit.table.arrow import to_lists
from gpukit.table.table import Table

# NumPy does this many operations on an element in the time that finishing on the device takes.
_HOST_WORK = 1 << 18
# The numbers of the results by which the host orders the groups, and by which a lookup tells used bins.
_ORDER, _USED = -1, -2


class WindowMissedError(Exception):
    """The shared window of a float sum was too high or too low for some group."""


class _Sized(NamedTuple):
    """What depends on the number of bins. With few, the host finishes them."""

    strategy: str
    reason: str
    aggregation: Aggregation
    on_host: HostProgram | None


def row_values(query: Query) -> list[int]:
    """The keys, and what the aggregates take."""
    nodes = (query.nodes[index] for index in query.needed(index for _, index in query.outputs))
    return [
        *(query.keys or ()),
        *(arg for node in nodes if node.op in AGGREGATES for arg in (*node.args, *node.conditions)),
    ]


class Grouping:
    def __init__(
        self, query: Query, lowering: Lowering, forced: str, estimate: int | None, *, own_windows: bool, stored: bool
    ) -> None:
        """`lowering` has the query's filters and its `row_values`."""
        self._query, self._forced, self._device = query, forced, lowering.table.device.capabilities
        key_nodes, rows = query.keys or (), query.scanned(lowering.table.rows)
        nodes = {index: query.nodes[index] for index in query.needed(index for _, index in query.outputs)}
        aggregates = {index: node for index, node in nodes.items() if node.op in AGGREGATES}
        bindings, self.keep = lowering.bindings, lowering.all_hold(query.filters)
        keys = [as_term(bindings, lowering.operands[index]) for index in key_nodes]
        if query.binned:
            keys = [probing.comparable(bindings, key) for key in keys]
        digits = [digit(bindings, key) for key in keys]
        self.key, span = joined(digits), combinations(digits)
        self.most_groups = min(span, rows) if keys else 1
        if query.binned:
            self.numbering = strategy.number_lookup(span, rows, estimate, self._device)
        else:
            self.numbering = strategy.number(forced, span, rows, estimate) if keys else strategy.Numbering("dense")
        self._keys = NUMBERINGS[self.numbering.name](bindings, digits, self.keep, self._device)

        bins = self._keys.bins(rows, self.numbering.groups or 0)
        room = 4 * most_words(self._device) // max(bins, self.most_groups)
        records = Records("records", room if self.numbering.groups is not None else max(room, 32))
        states = Accumulator(bindings, self.keep, self._keys.bin if keys else None, rows, records, self._device)
        states.own_windows, states.tallies = own_windows, 0 if forced == "histogram" and not keys else None
        terms = {
            index: self._with_sign(states, key, decoded)
            for index, key, decoded in zip(key_nodes, keys, self._keys.terms, strict=True)
            if index in nodes
        }
        self._lists: dict[int, str] = {}
        for index, node in aggregates.items():
            values = (as_term(bindings, lowering.operands[arg]) for arg in node.args)
            finished = AGGREGATES[node.op](states, node, lowering.all_hold(node.conditions), *values)
            if isinstance(finished, Lists):
                finished, self._lists[index] = finished
            terms[index] = finished
        if states.tallies == 0:
            raise strategy.StrategyError(forced, "without keys, it needs a sum of integers in a small range")
        if stored and self._lists:
            raise UnsupportedError("lists cannot stay on the device")

        self._order = states.row(TRUE, last=query.ordered == "last")[0] if query.ordered else None
        if query.singles:
            self._is_used = states.count(TRUE).eq(1)
        elif not keys and query.binned != "single":  # an aggregate of no rows is a row, but no match for a join
            self._is_used = TRUE
        else:
            self._is_used = states.has_rows() if self._keys.is_used is None else self._keys.is_used
        if self._lists and self._order is not None:
            terms[_ORDER] = states.counted(pl.UInt32(), self._order)
        if query.binned and self.numbering.name == "dense":
            terms[_USED] = truth(self._is_used)
        self._group_rows = states.count(TRUE) if query.binned == "single" else None
        self._key_columns = probing.key_columns(keys) if query.binned else {}
        exists = self._is_used if query.binned else TRUE
        self.results, self._states = Results(terms, bindings, exists, stored=stored), states
        self._sized: dict[int, _Sized] = {}
        self._selection: Selection | None = None
        self.scan = TableScan(lowering)
        self.strategy, self.reason, self.aggregation, on_host = self._size(bins)
        if query.binned:
            projections(self.results.outputs, "tiles", self._device)
        elif on_host is None:
            self._select()

    def _with_sign(self, states: Accumulator, key: Term, decoded: Term) -> Term:
        """Both zeros are one key, and Polars shows the one in the group's first row."""
        if decoded.code.type.kind != "f" or not decoded.low <= 0 <= decoded.high:
            return decoded
        x, row = states.bindings.plain(key).code, ROW_NUMBER if self._query.ordered == "last" else ~ROW_NUMBER
        marks = states.highest(
            key.valid & floats.magnitude(x).eq(0), row.cast(U64) << 1 | floats.is_negative(x).cast(U64)
        )
        return decoded._replace(code=(marks & 1).ne(0).select(-decoded.code, decoded.code))

    def _size(self, bins: int) -> _Sized:
        if bins not in self._sized:
            states, numbering = self._states, self.numbering
            is_dense = numbering.name == "dense"
            name, reason, placement = strategy.place(
                self._forced if is_dense else "auto", states.records, bins if states.is_grouped else None, self._device
            )
            bin_ = states.bin if states.is_grouped else None
            aggregation = Aggregation(states.records, self.keep, bin_, bins, placement, self._device)
            passes = [f"the aggregates take {count} passes"] if (count := len(aggregation.passes)) > 1 else []
            name, reason = (name, reason) if is_dense else numbering[:2]
            reason = "; ".join([reason, *passes, *dict.fromkeys(states.remarks)])
            self._sized[bins] = _Sized(name, reason, aggregation, self._host_program(bins, aggregation))
        return self._sized[bins]

    def _host_program(self, bins: int, aggregation: Aggregation) -> HostProgram | None:
        if self.results.stored or bins > strategy.FEW_GROUPS:
            return None
        values = [self._is_used, self._states.window_missed, *(output.value for output in self.results.outputs)]
        values += [] if self._order is None else [self._order]
        program = HostProgram(values, bins, {**self._states.bindings.literals, **aggregation.widths})
        return program if program.work <= _HOST_WORK else None

    def _select(self) -> Selection:
        """Lists come bin after bin, so the host must order and slice the groups that have them."""
        if self._selection is None:
            is_free, bits = not self._lists, max(self._states.rows - 1, 0).bit_length()
            order = [Field(self._order, bits)] if is_free and self._order is not None else []
            sliced = self._query.slice if is_free else None
            self._selection = Selection(self._is_used, self.results, self._device, order, sliced)
        return self._selection

    def fill(self, rows: Rows) -> Rows:
        """The rows with their records, for `store` or `columns`. With dense keys, `aggregation` does the same."""
        rows, bins = self._keys.assign(rows, self.numbering.groups or 0)
        self.strategy, self.reason, aggregation, _ = self._size(bins)
        return aggregation.run(rows)

    def _bins_as_rows(self, filled: Rows) -> Rows:
        bins = filled.arguments["bin_count"]
        for step in self._states.steps:
            filled = filled.given(step(filled, bins))
        return filled.numbered(bins)

    def _check_windows(self, groups: Rows) -> None:
        if self._states.window_missed is not FALSE and any_row(groups, self._states.window_missed):
            raise WindowMissedError

    def _pieces(self, groups: Rows) -> list[Piece]:
        self._check_windows(groups)
        return self._select().pieces(groups)

    def store(self, filled: Rows, table: Table) -> Table:
        groups = self._bins_as_rows(filled)
        if not self._query.binned:
            pieces = self._pieces(groups)
            return self._as_table(table, [piece.length for piece in pieces], pieces)
        self._check_windows(groups)
        if self._group_rows is not None and (most := measure(groups, "max", self._group_rows)) > 1:
            raise probing.RepeatedKeysError(most)
        if 2 * groups.length > most_words(self._device):
            raise UnsupportedError(f"a lookup of {groups.length:,} bins is more than the device binds at once")
        return self._as_table(table, [groups.length], [Piece.whole(groups)])

    def prototype(self, table: Table, rows: int) -> Table:
        return self._as_table(table, [rows], [])

    def _as_table(self, table: Table, lengths: list[int], pieces: list[Piece]) -> Table:
        columns = self.results.store(pieces)
        result = as_table(self._query, table, lengths, columns)
        if not self._query.binned:
            return result
        cells = (piece.rows.arguments["keys"] for piece in pieces)
        finder = {probing.USED: columns[_USED]} if _USED in columns else {probing.CELLS: probing.words(tuple(cells))}
        return replace(result, columns={**result.columns, **self._key_columns, **finder})

    def columns(self, filled: Rows) -> tuple[dict[int, pl.Series], int]:
        """The keys and the aggregates, and the number of groups."""
        groups = self._bins_as_rows(filled)
        if (on_host := self._size(groups.length).on_host) is not None:
            columns, length = self._finish_on_host(groups, on_host)
        else:
            pieces = self._pieces(groups)
            parts, length = [self.results.download(piece) for piece in pieces], sum(piece.length for piece in pieces)
            columns = {index: pl.concat([part[index] for part in parts], rechunk=False) for index in parts[0]}
        if self._lists:
            columns |= {index: to_lists(groups.arguments[name], columns[index]) for index, name in self._lists.items()}
            chosen = self._chosen(length, columns.pop(_ORDER).to_numpy() if _ORDER in columns else None)
            if chosen is not None:
                columns, length = {index: series[chosen] for index, series in columns.items()}, len(chosen)
        return columns, length

    def _finish_on_host(self, groups: Rows, program: HostProgram) -> tuple[dict[int, pl.Series], int]:
        parts = groups.queue.download_all(
            [(each, each.nbytes) for each in map(groups.arguments.__getitem__, program.buffers)]
        )
        arrays = program.run({name: part.view(np.uint32) for name, part in zip(program.buffers, parts, strict=True)})
        if self._states.window_missed is not FALSE and np.count_nonzero(arrays[self._states.window_missed]):
            raise WindowMissedError
        used = arrays[self._is_used]
        length = int(np.count_nonzero(used))
        chosen = None if length == len(used) else used.nonzero()[0]
        if not self._lists and (self._order is not None or self._query.slice):
            chosen = used.nonzero()[0]
            chosen = chosen[self._chosen(length, None if self._order is None else arrays[self._order][chosen])]
        if chosen is not None:
            arrays, length = {value: array[chosen] for value, array in arrays.items()}, len(chosen)
        return self.results.from_arrays(arrays, length), length

    def _chosen(self, length: int, order: NDArray[Any] | None) -> NDArray[Any] | None:
        """The positions of the groups in the result, unless that is all of them as they are."""
        if order is None and self._query.slice is None:
            return None
        positions = pl.Series(np.arange(length) if order is None else np.argsort(order))
        return positions.slice(*self._query.slice or (0, None)).to_numpy()
