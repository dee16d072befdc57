"""A prepared query that aggregates."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from gpukit.backends.device import Queue
from gpukit.errors import UnsupportedError
from gpukit.kernels.aggregation import Aggregation, passes
from gpukit.kernels.reduce import Reduction
from gpukit.kernels.rows import FIRST_ROW, ROW
from gpukit.kernels.states import State, count
from gpukit.kernels.totals import Totals, as_cells
from gpukit.query import float_sums, host, strategy
from gpukit.query.aggregates import AGGREGATES, Accumulator
from gpukit.query.keys import DenseKeys
from gpukit.query.lower import Lowering
from gpukit.query.plan import Query
from gpukit.query.scan import PolarsMayRaiseError, TableScan
from gpukit.query.terms import Literal, Term, truth
from gpukit.shader.types import U32
from gpukit.shader.values import TRUE, Value, constant
from gpukit.table.arrow import to_frame
from gpukit.table.table import Table


class GroupsPlan:
    """Filter, keys and every aggregate fuse into one reduction. Polars finishes the groups."""

    def __init__(self, query: Query, table: Table, forced: str, *, own_windows: bool = False) -> None:
        self._query, self._table, self._forced = query, table, forced
        self._key_nodes, capabilities = query.keys or (), table.device.capabilities
        aggregates = [index for index, node in enumerate(query.nodes) if node.op in AGGREGATES]
        operands = (arg for index in aggregates for arg in (*query.nodes[index].args, *query.nodes[index].conditions))
        lowering = Lowering(query, table, [*self._key_nodes, *operands])
        bindings = lowering.bindings
        self._keys = DenseKeys(bindings, [lowering.operands[index] for index in self._key_nodes])
        self._windows = float_sums.OwnWindows(self._keys.bin) if own_windows else None
        float_sum = self._windows or float_sums.in_shared_window
        states = Accumulator(bindings, table.rows, float_sum, grouped=bool(self._key_nodes))
        self._finishes = {}
        for index in aggregates:
            node = query.nodes[index]
            operand = lowering.operands[node.args[0]] if node.args else truth(TRUE)
            term = bindings.coded(operand) if isinstance(operand, Literal) and not operand.dtype.is_float() else operand
            term = term if isinstance(term, Term) else bindings.plain(term)
            self._finishes[index] = AGGREGATES[node.op](states, node, term, lowering.all_hold(node.conditions))
        self._first_rows = states.add(State("max", TRUE, (~(FIRST_ROW + ROW),))) if query.ordered else None

        self._tally = _Tally(states) if forced == "histogram" and not self._key_nodes else None
        if self._tally:
            job, bins = Reduction(lowering.keep, self._tally.bin, self._tally.states), self._tally.count
        else:
            presence = _presence(states)
            job = Reduction(
                lowering.keep, self._keys.bin if self._key_nodes else None, tuple({presence: None} | states.states)
            )
            bins = self._keys.count
        jobs = passes(job, capabilities)
        chosen = strategy.choose(forced, jobs, bins, table.rows, capabilities)
        self.strategy, self.reason = chosen.name, chosen.reason
        self._aggregation = Aggregation(jobs, bins, chosen.placement, capabilities)
        if self._windows:
            first = passes(job._replace(states=(count(TRUE), *self._windows.exponents)), capabilities)
            self._exponents = Aggregation(first, bins, chosen.placement, capabilities)
        self.scan = TableScan(lowering)
        self._refined: GroupsPlan | None = None
        self._is_direct = all(index in self._finishes or index in self._key_nodes for _, index in query.outputs)
        if not self._is_direct:
            self._check_finishing([*self._key_nodes, *aggregates])

    def _check_finishing(self, inputs: list[int]) -> None:
        query = self._query
        empty = {index: pl.Series(dtype=query.nodes[index].dtype) for index in inputs}
        try:
            found = host.compute(query, empty, query.outputs).dtypes
        except pl.exceptions.PolarsError:
            found = []
        if found != [query.nodes[index].dtype for _, index in query.outputs]:
            raise UnsupportedError("the expressions around the aggregates cannot be handed back to Polars")

    def run(self, queue: Queue) -> pl.DataFrame:
        arguments: Mapping[str, Any] = self.scan.begin(queue)
        if self._windows:
            arguments = {**arguments, **self._tops(queue, self._windows, arguments)}
        totals = self._totals(self._aggregation, queue, arguments)
        if self._first_rows:
            totals = totals.take(np.argsort(~totals[self._first_rows]))
        try:
            with np.errstate(over="ignore"):
                columns = {index: finish(totals) for index, finish in self._finishes.items()}
        except float_sums.WindowMissedError:
            self._refined = self._refined or GroupsPlan(self._query, self._table, self._forced, own_windows=True)
            return self._refined.run(queue)
        columns.update(zip(self._key_nodes, self._keys.decode(totals.bins), strict=True))
        query = self._query
        if self._is_direct:
            frame = to_frame({name: columns[index] for name, index in query.outputs}, len(totals.bins))
        else:
            try:
                frame = host.compute(query, columns, query.outputs)
            except pl.exceptions.PolarsError:  # its message would name our columns, not the user's
                raise PolarsMayRaiseError from None
        return frame if query.slice is None else frame.slice(*query.slice)

    def _totals(self, aggregation: Aggregation, queue: Queue, arguments: Mapping[str, Any]) -> Totals:
        totals = aggregation.run(queue, self.scan.segments, arguments)
        return self._tally.merge(totals) if self._tally else totals

    def _tops(self, queue: Queue, windows: float_sums.OwnWindows, arguments: Mapping[str, Any]) -> dict[str, Any]:
        totals, buffers = self._totals(self._exponents, queue, arguments), {}
        for state, name in windows.exponents.items():
            tops = np.zeros(self._keys.count, np.uint32)
            tops[totals.bins] = totals[state]
            buffers[name] = queue.upload(tops)
        return buffers


def _presence(states: Accumulator) -> State:
    """A state that no group with a row leaves at zero. A sum of positive codes spares the count."""
    if states.grouped and count(TRUE) not in states.states:
        for state, term in states.whole_sums.items():
            if state.when is TRUE and 0 < term.bits <= 32 and term.low > (term.encoding.offset or 0):
                return state
    return count(TRUE)


class _Tally:
    """The histogram of an ungrouped sum: a count for each value, multiplied out afterwards."""

    def __init__(self, accumulator: Accumulator) -> None:
        sums = {state: term for state, term in accumulator.whole_sums.items() if not term.dtype.is_float()}
        if not sums:
            raise strategy.StrategyError("histogram", "without keys, it needs a sum of integers in a small range")
        self._sum, term = min(sums.items(), key=lambda item: item[1].high - item[1].low)
        self._first_code, self.count = term.low - (term.encoding.offset or 0), term.high - term.low + 1
        value = term.code.cast(U32) - accumulator.bindings.literal(self._first_code, U32)
        self.bin: Value = self._sum.when.select(value, constant(0))
        self._rows = count(self._sum.when)
        others = (state for state in accumulator.states if state != self._sum)
        self.states = tuple(dict.fromkeys([count(TRUE), self._rows, *others]))

    def merge(self, totals: Totals) -> Totals:
        merged = totals.merged()
        if self._rows not in totals.cells:
            return merged
        total = (totals.exact(self._rows) * (totals.bins.astype(object) + self._first_code)).sum()
        return Totals(merged.bins, {**merged.cells, self._sum: as_cells(total, self._sum)})
