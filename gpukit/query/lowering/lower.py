"""Turns the row-wise nodes of a query into terms."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from copy import copy
from functools import partial, reduce
from math import prod

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.kernels.project import SMALLEST_TILE
from gpukit.kernels.rows import FIRST_ROW, ROW, SCAN_ROWS, size_of
from gpukit.query import host
from gpukit.query.lowering import (
    arithmetic,
    calendars,
    casts,
    choices,
    clocks,
    comparisons,
    histograms,
    logic,
    probing,
    tabulation,
    transcendentals,
)
from gpukit.query.lowering.recall import Recall
from gpukit.query.lowering.tabulation import FEW_ENTRIES, MAX_ENTRIES, Tabulated
from gpukit.query.lowering.terms import Bindings, Literal, Operand, Term, truth
from gpukit.query.plan import Node, Query, literal_value, unsupported
from gpukit.shader.types import U32
from gpukit.shader.values import TRUE, Value
from gpukit.table.encoding import Encoding
from gpukit.table.table import Column, Table

# Each takes the bindings, the node and its operands.
_DEFINITIONS: dict[str, Callable[..., Term]] = {
    "add sub mul truediv floordiv mod trunc_int_div trunc_rem decimal_mul decimal_div": arithmetic.binary,
    "floor ceil round truncate": arithmetic.rounded,
    "neg": arithmetic.negate,
    "abs": arithmetic.absolute,
    "sign": arithmetic.sign,
    "pow": transcendentals.power,
    "log": transcendentals.log,
    "arctan2": transcendentals.arctan2,
    " ".join(transcendentals.UNARY): transcendentals.unary,
    " ".join(transcendentals.CIRCULAR): transcendentals.circular,
    " ".join(transcendentals.FACTORS): transcendentals.scaled,
    "eq ne lt le gt ge eq_missing ne_missing": comparisons.compare,
    "is_in": comparisons.is_in,
    "is_between": logic.is_between,
    "and or xor": logic.connective,
    "invert": logic.invert,
    "is_not_true": logic.is_not_true,
    "is_null is_not_null": logic.null_test,
    "is_nan is_not_nan is_finite is_infinite": logic.float_test,
    "when": choices.when,
    "fill_null coalesce": choices.coalesce,
    "replace": choices.replace,
    "clip": choices.clip,
    "min_horizontal max_horizontal": choices.extreme,
    "sum_horizontal mean_horizontal": choices.total,
    "cut bin_intervals": choices.binned,
    "cast": casts.cast,
    "to_physical": casts.to_physical,
    " ".join(clocks.PARTS): clocks.part,
    " ".join(clocks.TOTALS): clocks.total,
    "dt.date": clocks.date,
    "dt.truncate dt.round": clocks.truncate,
    "dt.offset_by": clocks.offset_by,
    "dt.replace_time_zone": clocks.replace_time_zone,
    "dt.convert_time_zone dt.cast_time_unit": clocks.recast,
    "dt.timestamp": clocks.timestamp,
    "dt.combine": clocks.combine,
    "datetime": clocks.datetime,
    "duration": clocks.duration,
}
ROW_OPERATIONS = {op: function for ops, function in _DEFINITIONS.items() for op in ops.split()}
# In one kernel. NVRTC and lavapipe each take about ten seconds for so many, on one slow core.
MAX_OPERATIONS = 20_000


class Lowering:
    """The terms of some nodes, and of the query's filter.

    A node has kernel code if there is any for it, and else a table. What is computed from one table
    and literals alone becomes another table, so a chain of functions costs a row one lookup.
    """

    def __init__(self, query: Query, table: Table, roots: Iterable[int]) -> None:
        self.query, self.table, self.bindings = query, table, Bindings()
        self.operands: dict[int, Operand] = {}
        self._tables: dict[int, Tabulated] = {}
        self._limit = min(max(table.rows, FEW_ENTRIES), MAX_ENTRIES)
        wanted = [*query.filters, *roots]
        needed = query.needed(wanted, conditions=True)
        self._numbered = _numbered_keys(query, set(needed))
        self.failures: list[Value] = []  # conditions under which Polars raises
        recall = Recall(table, self.bindings)
        self._names: dict[int, Hashable] = {}  # by which other queries know the same nodes
        for index in needed:
            node = query.nodes[index]
            if node.op == "literal":
                self._names[index], self.operands[index] = node, Literal(node.dtype, literal_value(node))
                continue
            inputs = map(self._names.__getitem__, _inputs(node))
            what: Hashable = node.op, node.dtype, node.option, query.limit, index in self._numbered, *inputs
            self._names[index] = step = recall.step(what, partial(self._lower, index))
            (self._tables if isinstance(step.result, Tabulated) else self.operands)[index] = step.result
            self.failures += (self.all_hold(node.conditions) & each for each in step.failures)
        for index in wanted:
            if index in self._tables and index not in self.operands:
                what = self._names[index], index in self._numbered
                self.operands[index] = recall.step(what, partial(self._looked_up, index)).result
        self._check_size([self.operands[index] for index in wanted])
        self.keep = self.all_hold(query.filters)

    def all_hold(self, conditions: Iterable[int]) -> Value:
        return reduce(Value.__and__, (self.bindings.holds(self._operand(index)) for index in conditions), TRUE)

    def _check_size(self, operands: list[Operand]) -> None:
        terms = (each for each in operands if isinstance(each, Term))
        values = (value for term in terms for value in (term.code, term.valid, term.upper) if value is not None)
        most = MAX_OPERATIONS // (SMALLEST_TILE if self.query.keys is None else 1)
        if size_of((*values, *self.failures)) > most:
            raise UnsupportedError(f"a row needs more than {most:,} operations, too many to compile")

    def _operand(self, index: int) -> Operand:
        if index in self.operands:
            return self.operands[index]
        return self.bindings.once(
            ("looked up", self._names[index]), lambda: tabulation.looked_up(self.bindings, self._tables[index])
        )

    def _looked_up(self, index: int) -> Operand:
        if index in self._numbered:
            return tabulation.looked_up(self.bindings, self._tables[index], as_codes=True)
        return self._operand(index)

    def _lower(self, index: int) -> Operand | Tabulated:
        node = self.query.nodes[index]
        if node.op == "column":
            column = self.table.columns[node.option]
            if not isinstance(column, Column):
                raise UnsupportedError(f"column {node.option!r} is {node.dtype}, and stays on the host")
            return self.bindings.column(node.option, column)
        if node.op == "in_slice":
            return self._in_slice(*node.option)
        if node.op == "row_number":
            last = self.query.scanned(self.table.rows) - 1
            return Term(FIRST_ROW + ROW, TRUE, Encoding(node.dtype), 0, max(last, 0))
        if node.op in probing.OPERATIONS:
            operands = map(self._operand, _inputs(node))
            return probing.OPERATIONS[node.op](self.bindings, node, self.table, *operands)
        if node.op in histograms.OPERATIONS:
            return histograms.OPERATIONS[node.op](self.bindings, node, *map(self._operand, node.args))
        literals = {arg: each for arg in node.args if isinstance(each := self.operands.get(arg), Literal)}
        if not (varying := [arg for arg in dict.fromkeys(node.args) if arg not in literals]):
            return _as_literal(host.evaluate(node, [literals[arg] for arg in node.args]))
        if node.op == "hash" and (dtype := self.query.nodes[node.args[0]].dtype) != pl.String:
            raise unsupported(node.op, dtype)  # numbers are seldom few
        if self._share_a_table(node, varying):
            return self._tabulate(node, {arg: self._enumerated(arg) for arg in varying})
        if index in self._numbered and node.op == "dt.truncate":
            with suppress(UnsupportedError):
                return self._through_table(node, varying, self._limit)
        try:
            if node.op not in ROW_OPERATIONS:
                raise unsupported(node.op, *(self.query.nodes[arg].dtype for arg in varying))
            return ROW_OPERATIONS[node.op](self.bindings, node, *map(self._operand, node.args))
        except UnsupportedError as error:
            is_calendar = node.op.startswith("dt.")
            return self._through_table(node, varying, MAX_ENTRIES if is_calendar else self._limit, error)

    def _share_a_table(self, node: Node, varying: list[int]) -> bool:
        if not all(arg in self._tables or self._is_text(arg) for arg in varying):
            return False
        if node.op in ("is_null", "is_not_null") and varying[0] not in self._tables:
            return False
        return len({self._enumerated(arg).domain for arg in varying}) == 1

    def _is_text(self, index: int) -> bool:
        return isinstance(term := self.operands[index], Term) and term.encoding.dictionary is not None

    def _enumerated(self, index: int) -> Tabulated:
        if index in self._tables:
            return self._tables[index]
        return self.bindings.once(
            ("values", self._names[index]), lambda: tabulation.enumerated(self.bindings, self._term(index))
        )

    def _term(self, index: int) -> Term:
        term = self._operand(index)
        assert isinstance(term, Term)
        return term

    def _through_table(
        self, node: Node, varying: list[int], limit: int, obstacle: UnsupportedError | None = None
    ) -> Term | Tabulated:
        """Raises the obstacle if the operands have too many values."""
        first = node.args[0]
        if length := calendars.cell_length(node, [self._operand(arg) for arg in node.args]):
            term = self._term(first)
            cells = self.bindings.once(
                ("cells", self._names[first], length), lambda: calendars.cells(self.bindings, term, length, limit)
            )
            result = self._tabulate(node, {first: cells})
            if node.op in calendars.SHIFTS:
                return calendars.shifted(self.bindings, term, cells, result, length)
            return result
        terms = [self._term(arg) for arg in varying]
        if prod(tabulation.size_of(term) for term in terms) > limit:
            raise copy(obstacle) or unsupported(node.op)  # itself, it would hold the table in a cycle
        # A term may have far fewer values than the table that it came from has entries.
        parts = [
            tabulation.enumerated(self.bindings, term) if arg in self._tables else self._enumerated(arg)
            for arg, term in zip(varying, terms, strict=True)
        ]
        return self._tabulate(node, dict(zip(varying, tabulation.combined(self.bindings, parts), strict=True)))

    def _tabulate(self, node: Node, tables: dict[int, Tabulated]) -> Tabulated:
        literals = {arg: each for arg in node.args if isinstance(each := self.operands.get(arg), Literal)}
        result, fails = tabulation.applied(self.bindings, node, [tables.get(arg) or literals[arg] for arg in node.args])
        if fails is not None:
            self.bindings.fail(fails)
        return result

    def _in_slice(self, offset: int, length: int) -> Term:
        # A negative offset counts from the end, so the rows are counted from there too.
        row, start = (FIRST_ROW + ROW, offset) if offset >= 0 else (SCAN_ROWS - 1 - FIRST_ROW - ROW, -offset - length)
        first, stop = (self.bindings.literal(min(max(end, 0), 2**32 - 1), U32) for end in (start, start + length))
        return truth((row >= first) & (row < stop))


def _inputs(node: Node) -> tuple[int, ...]:
    """Conditions only say where a failure counts, but for a slot's, which spare rows the search."""
    return (*node.args, *node.conditions) if node.op == "dense_slot" else node.args


def _numbered_keys(query: Query, lowered: set[int]) -> set[int]:
    """Times that no aggregate takes. As group keys they are numbered, since their values are far apart."""
    keys = {key for key in query.keys or () if isinstance(query.nodes[key].dtype, pl.Date | pl.Datetime)}
    if query.binned:
        return set()
    return keys and keys - {arg for index, node in enumerate(query.nodes) if index not in lowered for arg in node.args}


def _as_literal(series: pl.Series) -> Literal:
    if series.dtype.is_nested():
        raise unsupported("a computed constant", series.dtype)
    return Literal(series.dtype, (series.to_physical() if series.dtype.is_temporal() else series).item())
