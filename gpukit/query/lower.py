"""Turns the row-wise nodes of a query into terms."""

from collections.abc import Callable, Iterable
from functools import reduce

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.kernels.rows import FIRST_ROW, ROW, SCAN_ROWS
from gpukit.query import arithmetic, casts, comparisons, dictionaries, host, logic
from gpukit.query.plan import Query, literal_value, unsupported
from gpukit.query.terms import Bindings, Literal, Operand, Term, truth
from gpukit.shader.types import U32
from gpukit.shader.values import TRUE, Value
from gpukit.table.table import Column, Table

# Each takes the bindings, the node, its operands and then its conditions.
_DEFINITIONS: dict[str, Callable[..., Term]] = {
    "add sub mul truediv floordiv mod trunc_int_div trunc_rem decimal_mul decimal_div": arithmetic.binary,
    "pow": arithmetic.power,
    "floor ceil": arithmetic.whole,
    "round": arithmetic.round_to,
    "neg": arithmetic.negate,
    "abs": arithmetic.absolute,
    "eq ne lt le gt ge eq_missing ne_missing": comparisons.compare,
    "is_in": comparisons.is_in,
    "is_between": logic.is_between,
    "and or xor": logic.connective,
    "invert": logic.invert,
    "is_not_true": logic.is_not_true,
    "is_null is_not_null": logic.null_test,
    "is_nan is_not_nan is_finite is_infinite": logic.float_test,
    "when": logic.when,
    "fill_null coalesce": logic.coalesce,
    "cast": casts.cast,
    "to_physical": casts.to_physical,
}
ROW_OPERATIONS = {op: function for ops, function in _DEFINITIONS.items() for op in ops.split()}


class Lowering:
    """The terms of some nodes, and of the query's filter."""

    def __init__(self, query: Query, table: Table, roots: Iterable[int]) -> None:
        self.query, self.table, self.bindings = query, table, Bindings()
        self.operands: dict[int, Operand] = {}
        for index in query.needed([*query.filters, *roots], conditions=True):
            self.operands[index] = self._lower(index)
        self.keep = self.all_hold(query.filters)

    def all_hold(self, conditions: Iterable[int]) -> Value:
        return reduce(Value.__and__, (self.bindings.holds(self.operands[index]) for index in conditions), TRUE)

    def _lower(self, index: int) -> Operand:
        node = self.query.nodes[index]
        if node.op == "literal":
            return Literal(node.dtype, literal_value(node))
        if node.op == "column":
            column = self.table.columns[node.option]
            if not isinstance(column, Column):
                raise UnsupportedError(f"column {node.option!r} is {node.dtype}, and stays on the host")
            return self.bindings.column(node.option, column)
        if node.op == "in_slice":
            return self._in_slice(*node.option)
        operands = [self.operands[arg] for arg in node.args]
        guards = [self.operands[arg] for arg in node.conditions]
        varying = {arg: term for arg, term in zip(node.args, operands, strict=True) if isinstance(term, Term)}
        if not varying:
            return _as_literal(host.compute_early(self.query, {}, index))
        (arg, term), *others = varying.items()
        if not others and term.encoding.dictionary is not None and node.op not in ("is_null", "is_not_null"):
            return self._of_text(index, arg, term, term.encoding.dictionary, guards)
        if node.op not in ROW_OPERATIONS:
            raise unsupported(node.op)
        return ROW_OPERATIONS[node.op](self.bindings, node, *operands, *guards)

    def _of_text(self, index: int, arg: int, text: Term, dictionary: pl.Series, guards: list[Operand]) -> Term:
        query, node = self.query, self.query.nodes[index]
        if node.op == "to_physical":  # Polars' own codes are not ours
            raise unsupported(node.op, text.dtype)
        if is_strict := node.op == "cast" and node.option == "strict":  # an entry fails only if a row uses it
            query = query._replace(nodes=(*query.nodes[:index], node._replace(option="null")))
        result = dictionaries.mapped(
            self.bindings, text, dictionary, lambda entries: host.compute_early(query, {arg: entries}, index)
        )
        if is_strict and result.valid is not text.valid:
            self.bindings.fail(text.valid & ~result.valid, guards)
        return result

    def _in_slice(self, offset: int, length: int) -> Term:
        # A negative offset counts from the end, so the rows are counted from there too.
        row, start = (FIRST_ROW + ROW, offset) if offset >= 0 else (SCAN_ROWS - 1 - FIRST_ROW - ROW, -offset - length)
        first, stop = (self.bindings.literal(min(max(end, 0), 2**32 - 1), U32) for end in (start, start + length))
        return truth((row >= first) & (row < stop))


def _as_literal(series: pl.Series) -> Literal:
    if series.dtype.is_nested():
        raise unsupported("a computed constant", series.dtype)
    return Literal(series.dtype, (series.to_physical() if series.dtype.is_temporal() else series).item())
