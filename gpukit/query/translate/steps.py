"""Folds the nodes of Polars' plan, from a scan upward, into one query."""

from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.plan import Query
from gpukit.query.translate.expressions import CONSTANT, Expression, Expressions


class Steps:
    """The query so far. Each plan node that is added filters, computes, slices or aggregates its rows."""

    def __init__(self, visitor: Any, schema: Mapping[str, pl.DataType], describe: Callable[[], str]) -> None:
        self._visitor, self._schema = visitor, schema
        self.expressions = Expressions(visitor, schema, describe)
        self._limit: int | None = None
        self._slice: tuple[int, int] | None = None
        self._slice_is_filter = False  # the slice is of the scan, and so the only entry of the filters too
        self._ordered = False
        self.keys: tuple[int, ...] | None = None

    def query(self) -> Query:
        found = self.expressions
        outputs = tuple(found.columns.items())
        filters = () if self._slice_is_filter else found.filters
        return Query(tuple(found.nodes), self._limit, filters, outputs, self.keys, self._ordered, self._slice)

    def add(self, node: int) -> bool:
        """Take in the next node. False if it is one that cannot be replaced."""
        visitor = self._visitor
        visitor.set_node(node)
        try:
            view = visitor.view_current_node()
        except NotImplementedError as error:
            raise UnsupportedError(f"a step of the plan does not run on the device: {error}") from None
        kind = type(view).__name__
        if kind == "PythonScan":
            _, columns, _, predicate, self._limit = view.options
            names = self._schema if columns is None else columns
            self.expressions.columns = {name: self.expressions.column(name) for name in names}
            if predicate:
                self.filter(predicate[1])
        elif kind == "SimpleProjection":
            found, names = self.expressions, visitor.get_schema()
            found.shared = {name: each for name, each in found.shared.items() if name in names}
            found.columns = {name: found.columns[name] for name in names if name not in found.shared}
        elif kind in ("Filter", "Select", "HStack", "GroupBy", "Slice"):
            visitor.set_node(view.input)  # expressions are typed by the schema of their input
            getattr(self, f"_{kind.lower()}_node")(view)
        elif kind != "Cache":
            name = view.function[0] if kind == "MapFunction" else kind
            raise UnsupportedError(f"the plan's {name} step does not run on the device")
        return kind != "Cache" and not self.expressions.shared

    def filter(self, condition: int) -> None:
        self.expressions.filters += (self._per_row(self.expressions.translate(condition)),)

    def _unsliced(self, step: str) -> None:
        if self._slice and not self._slice_is_filter:
            raise UnsupportedError(f"{step} after a slice of filtered rows does not run on the device")
        self._slice, self._slice_is_filter = None, False

    def _filter_node(self, view: Any) -> None:
        self._unsliced("a filter")
        self.filter(view.predicate.node)

    def _slice_node(self, view: Any) -> None:
        self._unsliced("a slice")
        self._slice = view.offset, view.len
        if not self.expressions.filters:
            self.expressions.filters, self._slice_is_filter = (self.expressions.in_slice(*self._slice),), True

    def _hstack_node(self, view: Any) -> None:
        for name, each in self._named(view.exprs).items():
            if view.should_broadcast or each.domain == ():
                self.expressions.columns[name] = self._per_row(each)
            else:
                self.expressions.shared[name] = each

    def _select_node(self, view: Any) -> None:
        selected = self._named(view.expr)
        self.expressions.shared = {}
        domains = {each.domain for each in selected.values()} - {CONSTANT}
        if all(isinstance(domain, str) for domain in domains):
            self._aggregate({}, selected)
        elif len(domains) == 1 and isinstance(conditions := domains.pop(), tuple) and conditions:
            self._unsliced("a filter")
            self.expressions.filters += conditions
            self.expressions.columns = {name: each.node for name, each in selected.items()}
        else:
            self.expressions.columns = {name: self._per_row(each) for name, each in selected.items()}

    def _groupby_node(self, view: Any) -> None:
        if view.apply or view.options.dynamic or view.options.rolling or not view.keys:
            raise UnsupportedError("rolling, dynamic and user-defined groups do not run on the device")
        self._aggregate(
            {name: self._per_row(key) for name, key in self._named(view.keys).items()},
            self._named(view.aggs, per_group=True),
        )
        self._ordered, self._slice = view.maintain_order, view.options.slice

    def _aggregate(self, keys: dict[str, int], aggregates: dict[str, Expression]) -> None:
        self._unsliced("an aggregate")
        if not all(isinstance(each.domain, str) for each in aggregates.values()):
            raise UnsupportedError("collecting a group's rows into a list does not run on the device")
        self.keys = tuple(dict.fromkeys(keys.values()))
        self.expressions.columns = keys | {name: each.node for name, each in aggregates.items()}

    def _named(self, expressions: list[Any], *, per_group: bool = False) -> dict[str, Expression]:
        return {each.output_name: self.expressions.translate(each.node, per_group=per_group) for each in expressions}

    def _per_row(self, expression: Expression) -> int:
        if expression.domain not in ((), CONSTANT):
            raise UnsupportedError("an aggregate or a filtered column, used per row, does not run on the device")
        return expression.node
