"""Folds the nodes of Polars' plan, from a scan upward, into one query."""

from collections.abc import Callable, Iterable
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.aggregates import AGGREGATES
from gpukit.query.host.finishes import FINISHES
from gpukit.query.plan import Query
from gpukit.query.translate import reductions, scalars, tallies, windows
from gpukit.query.translate.expressions import CONSTANT, Expression, Expressions

# Each is a plan around the one before.
MAX_QUERIES = 64
_KEPT_ROW = {"any": "first", "first": "first", "none": "first", "last": "last"}


class Steps:
    """The query so far. Each plan node that is added filters, computes, sorts, slices or aggregates its rows.

    A query does those in a fixed order. A node that comes out of turn starts a new query on its result.
    """

    def __init__(self, visitor: Any, source: Any, describe: Callable[[], str], *, is_resident: bool = True) -> None:
        self._visitor, self._describe = visitor, describe
        self.source = source  # the table that is scanned
        self.sources: tuple[Any, ...] = (source,)  # and those that are looked up
        self.is_resident = is_resident  # else the rows are those of an ordinary frame
        self.is_grouped = False  # the rows are groups, or are made from groups
        self.expressions = Expressions(visitor, source.schema, describe)
        self._query = Query((), None, (), ())  # all but what the expressions hold
        self._slice_is_filter = False  # the slice is of the scan, and so the only entry of the filters too
        self._queries = 1

    @property
    def weight(self) -> int:
        """Roughly how many rows there are."""
        return 0 if self.is_grouped else self.source.rows

    @property
    def is_single(self) -> bool:
        return self.query().is_single(self.source.rows)

    @property
    def is_aggregate(self) -> bool:
        """Whether it ends in the one row of an aggregate without keys."""
        return self._query.keys == () and not self._query.slice

    def order_groups(self) -> None:
        """If it ends in groups, they come in the same order under every strategy and on every run."""
        if self._query.keys and not self._query.ordered:
            self._query = self._query._replace(ordered="first")

    def absorb(self, other: "Steps", *, takes_rows: bool) -> None:
        """After a join."""
        self.sources += other.sources
        self.is_grouped &= other.is_grouped or not (takes_rows and other.is_resident)
        self.is_resident |= other.is_resident

    def query(self) -> Query:
        found = self.expressions
        filters = () if self._slice_is_filter else found.filters
        return Query(tuple(found.nodes), self._query.limit, filters, tuple(found.columns.items()), *self._query[4:])

    def stored_query(self) -> Query:
        """The query, with no expression left for Polars to compute around its aggregates."""
        query = self.query()
        if query.keys is not None and any(
            at not in query.keys and query.nodes[at].op not in AGGREGATES for _, at in query.outputs
        ):
            self._start_over()
        return self.query()

    def read(self, names: Iterable[str]) -> None:
        self.expressions.columns = {name: self.expressions.column(name) for name in names}

    def add(self, node: int, view: Any) -> None:
        """Take in the next node, which has one input."""
        visitor, kind = self._visitor, type(view).__name__
        kind = view.function[0] if kind == "MapFunction" else kind
        visitor.set_node(node)
        if kind in ("PythonScan", "DataFrameScan"):
            self.read(visitor.get_schema())
            if kind == "PythonScan":
                *_, predicate, limit = view.options
                self._query = Query((), limit, (), ())
                if predicate:
                    self.filter(predicate[1])
        elif kind == "SimpleProjection":
            found, names = self.expressions, visitor.get_schema()
            found.shared = {name: each for name, each in found.shared.items() if name in names}
            found.columns = {name: found.columns[name] for name in names if name not in found.shared}
        elif kind == "Select" and self.is_aggregate and (name := reductions.item_of(view.expr, self.expressions.view)):
            self.expressions.columns = {view.expr[0].output_name: self.expressions.columns[name]}
        elif kind in ("Filter", "Select", "HStack", "GroupBy", "Slice", "Sort", "Distinct", "row_index", "unnest"):
            visitor.set_node(view.input)  # expressions are typed by the schema of their input
            if self._query.keys is not None:
                self._start_over()
            self.expressions.has_its_rows = not (self._query.order or self._query.slice)
            step = getattr(self, f"_{kind.lower()}_node")
            try:
                step(view)
            except windows.OutOfTurnError:
                self.make_way()
                step(view)
            self.is_grouped |= self._query.keys is not None
        elif kind != "Cache":
            raise UnsupportedError(f"the plan's {kind} step does not run on the device")

    def filter(self, condition: int) -> None:
        self.expressions.filters += (self.expressions.per_row(self.expressions.translate(condition)),)

    def _start_over(self) -> None:
        """Make the query so far the source of a new one. The expressions around aggregates move along."""
        self._queries += 1
        if self._queries > MAX_QUERIES:
            raise UnsupportedError(f"the query takes more than {MAX_QUERIES} passes")
        query = self.query()
        roots = [index for _, index in query.outputs]
        if query.keys is None:
            inputs = {index for index in roots if query.nodes[index].op != "literal"}
        else:
            inputs = {*query.keys, *(index for index, node in enumerate(query.nodes) if node.op in AGGREGATES)}
        needed = query.needed(roots, stop=inputs)
        if any(query.nodes[index].op in FINISHES for index in needed):
            raise UnsupportedError("structs and lists cannot stay on the device")
        outputs = tuple((f"n{index}", index) for index in needed if index in inputs)
        found = Expressions(self._visitor, {name: query.nodes[index].dtype for name, index in outputs}, self._describe)
        moved = {index: found.column(name) for name, index in outputs}
        found.scalars = {new for old, new in moved.items() if scalars.are_scalars(self.expressions, old)}
        for index in needed:
            if index not in moved:
                op, dtype, args, option, _ = query.nodes[index]
                operands = tuple(moved[arg] for arg in args)
                if query.keys == ():
                    operands = scalars.among_scalars(found, op, dtype, operands)
                moved[index] = found.node(op, dtype, operands, option)
        found.columns = {name: moved[index] for name, index in query.outputs}
        self.expressions, self._slice_is_filter = found, False
        self._query = Query((), None, (), (), source=query._replace(outputs=outputs))

    def make_way(self, *, keeps_order: bool = False) -> bool:
        """Before a step that comes ahead of slicing, or of sorting too. True if that took a new query."""
        if self._slice_is_filter:
            self._query, self._slice_is_filter = self._query._replace(slice=None), False
        is_late = self._query.keys is not None or self._query.slice or (self._query.order and not keeps_order)
        if is_late:
            self._start_over()
        self.expressions.has_its_rows = not self._query.order
        return bool(is_late)

    def _filter_node(self, view: Any) -> None:
        for condition in self._without_hints(view.predicate.node):
            self.make_way(keeps_order=True)
            self.filter(condition)

    def _without_hints(self, condition: int) -> list[int]:
        """Under a `top_k`, Polars adds a condition that only spares it rows which cannot make the top."""
        if reductions.function_name(self.expressions.view(condition)) == "dynamic_pred":
            return []
        halves = self.expressions.conjuncts(condition)
        kept = [half for half in halves if reductions.function_name(self.expressions.view(half)) != "dynamic_pred"]
        return kept if kept != halves else [condition]

    def _slice_node(self, view: Any) -> None:
        self.slice(view.offset, view.len)

    def slice(self, offset: int, length: int) -> None:
        self.make_way(keeps_order=True)
        self._query = self._query._replace(slice=(offset, length))
        if not (self.expressions.filters or self._query.order):
            self.expressions.filters, self._slice_is_filter = (self.expressions.in_slice(offset, length),), True

    def _row_index_node(self, view: Any) -> None:
        (_, name, offset), count = view.function, pl.UInt32()
        if offset + self.weight >= 2**32:
            raise UnsupportedError("the row index may pass the largest UInt32")
        if not self.make_way() and self.expressions.filters:
            self._start_over()
        found = self.expressions
        index = found.node("add", count, (found.node("row_number", count), found.node("literal", count, (), offset)))
        found.columns = {name: index, **found.columns}

    def _unnest_node(self, view: Any) -> None:
        (_, names, separator), found, columns = view.function, self.expressions, {}
        for name, at in found.columns.items():
            if name not in names:
                columns[name] = at
                continue
            for field in found.dtype(at).fields:  # type: ignore[attr-defined]
                own = field.name if separator is None else name + separator + field.name
                columns[own] = found.applied("struct.field", field.dtype, (at,), (field.name,), found.filters)
        found.columns = columns

    def _sort_node(self, view: Any) -> None:
        self.make_way()
        _, nulls_last, descending = view.sort_options
        keys = [self.expressions.per_row(self.expressions.translate(each.node)) for each in view.by_column]
        flags = (each * len(keys) if len(each) == 1 else each for each in (descending, nulls_last))
        self._query = self._query._replace(
            order=tuple(zip(keys, *flags, strict=True)), slice=view.slice and view.slice[:2]
        )

    def _distinct_node(self, view: Any) -> None:
        keep, subset, is_ordered, slice_ = view.options
        self._distinct(subset, _KEPT_ROW[keep], is_ordered=is_ordered or keep == "last")
        self._query = self._query._replace(slice=slice_, singles=keep == "none")

    def _distinct(self, subset: list[str] | None, kept: str, *, is_ordered: bool) -> None:
        """A group for each distinct key, with the other columns of its first or last row."""
        self.make_way()
        found, nodes = self.expressions, list(self.expressions.nodes)
        keys = dict.fromkeys(found.columns[name] for name in (found.columns if subset is None else subset))
        if not keys:
            raise UnsupportedError("`unique` of no columns does not run on the device")
        found.columns = {
            name: index if index in keys else found.node(kept, nodes[index].dtype, (index,))
            for name, index in found.columns.items()
        }
        self._query = self._query._replace(keys=tuple(keys), ordered=kept if is_ordered else None)

    def _hstack_node(self, view: Any) -> None:
        named = self._named(view.exprs)
        if any(each.domain not in ((), CONSTANT) for each in named.values()) and self.make_way():
            named = self._named(view.exprs)
        for name, each in named.items():
            if view.should_broadcast or each.domain == ():
                self.expressions.columns[name] = self.expressions.per_row(each)
            else:
                self.expressions.shared[name] = each

    def _select_node(self, view: Any) -> None:
        self._select({each.output_name: each.node for each in view.expr})

    def _select(self, expressions: dict[str, int]) -> None:
        if parts := tallies.parse(self._visitor, expressions):
            self._tally(parts)
            return
        if len(expressions) == 1 and self._select_reshaped(*next(iter(expressions.items()))):
            return
        selected = {name: self.expressions.translate(each) for name, each in expressions.items()}
        domains = {each.domain for each in selected.values()} - {CONSTANT}
        if domains != {()} and self.make_way():
            self._select(expressions)
            return
        self.expressions.shared = {}
        if all(isinstance(domain, str) for domain in domains):
            self._aggregate({}, selected)
        elif len(domains) == 1 and isinstance(conditions := domains.pop(), tuple) and conditions:
            self.expressions.filters += conditions
            self.expressions.columns = {name: each.node for name, each in selected.items()}
        else:
            self.expressions.columns = {name: self.expressions.per_row(each) for name, each in selected.items()}

    def _select_reshaped(self, name: str, expression: int) -> bool:
        """A column that is selected alone may be made distinct, sorted or cut to its top."""
        view = self.expressions.view(expression)
        if reductions.function_name(view) == "unique":
            self._select({name: view.input[0]})
            self._distinct(None, "first", is_ordered=view.function_data[1])
        elif ranking := reductions.ranking(view, self.expressions.view):
            self._select({name: ranking.operand})
            self.make_way()
            order = ((self.expressions.columns[name], ranking.descending, ranking.nulls_last),)
            self._query = self._query._replace(
                order=order, slice=None if ranking.length is None else (0, ranking.length)
            )
        else:
            return False
        return True

    def _tally(self, parts: dict[str, tallies.Part]) -> None:
        self._select({name: part.view.input[0] for name, part in parts.items()})
        self.make_way()
        key, self.expressions.columns = tallies.counted(self.expressions, parts)
        self._query = self._query._replace(keys=(key,))

    def _groupby_node(self, view: Any) -> None:
        if view.apply or view.options.dynamic or view.options.rolling or not view.keys:
            raise UnsupportedError("rolling, dynamic and user-defined groups do not run on the device")
        self.make_way()
        keys = {name: self.expressions.per_row(key) for name, key in self._named(view.keys).items()}
        self._aggregate(keys, self._named(view.aggs, tuple(dict.fromkeys(keys.values()))))
        self._query = self._query._replace(ordered="first" if view.maintain_order else None, slice=view.options.slice)

    def _aggregate(self, keys: dict[str, int], aggregates: dict[str, Expression]) -> None:
        if not all(isinstance(each.domain, str) for each in aggregates.values()):
            raise UnsupportedError("collecting a group's rows into a list does not run on the device")
        self._query = self._query._replace(keys=tuple(dict.fromkeys(keys.values())))
        self.expressions.columns = keys | {name: each.node for name, each in aggregates.items()}

    def _named(self, expressions: list[Any], keys: tuple[int, ...] = ()) -> dict[str, Expression]:
        return {each.output_name: self.expressions.translate(each.node, keys) for each in expressions}
