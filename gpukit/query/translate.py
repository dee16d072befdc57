"""Reads Polars' optimised plan. This is the only module that knows Polars' unstable IR.

Only known node kinds and options are accepted; anything else ends the translation with a reason.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import polars as pl
from polars._plr import PySeries, _expr_nodes  # type: ignore[attr-defined]

from gpukit.errors import UnsupportedError
from gpukit.query import host
from gpukit.query.aggregates import AGGREGATES
from gpukit.query.plan import Node, Query, unsupported

IR_VERSION = (16, 2)
# A frame on the CPU backend carries a last column, projected away, whose name starts so.
CPU_MARKER = "__gpukit_cpu"
MAX_DEPTH, MAX_NODES = 150, 5000

_BOOLEAN = pl.Boolean()
_OPERATORS = {
    getattr(_expr_nodes.Operator, theirs): ours
    for theirs, ours in (
        pair.split(":")
        for pair in """Plus:add Minus:sub Multiply:mul TrueDivide:truediv FloorDivide:floordiv Modulus:mod And:and
        LogicalAnd:and Or:or LogicalOr:or Xor:xor Eq:eq NotEq:ne Lt:lt LtEq:le Gt:gt GtEq:ge EqValidity:eq_missing
        NotEqValidity:ne_missing""".split()
    )
    if hasattr(_expr_nodes.Operator, theirs)
}
_RENAMED = {"not": "invert", "negate": "neg"}
_FUSED = {"fma": ("add", True), "fms": ("sub", True), "fsm": ("sub", False)}  # whether the product comes first
_CAST_MODES = {0: "strict", 1: "null", 2: "wrap"}
# Nodes that hand rows on without working on them.
_PASSIVE = frozenset({"Cache", "Union", "HConcat", "Sink", "SimpleProjection"})

# Which rows an expression has a value for: a tuple of conditions on the table's rows, or one of these.
_CONSTANT, _GROUPS = "constant", "groups"


class _Expression(NamedTuple):
    node: int
    domain: tuple[int, ...] | str


@dataclass(frozen=True)
class Stage:
    """A plan node that can be replaced by the result of a query."""

    node: int
    query: Query


@dataclass(frozen=True)
class Chain:
    """A scan of an IO source, and the ever larger parts of the plan above it that translate."""

    source: Any
    stages: list[Stage]
    obstacle: str | None  # why Polars must work on the rows of the last stage, if it must


def version_problem(visitor: Any) -> str | None:
    if (found := tuple(visitor.version())) == IR_VERSION:
        return None
    return f"Polars {pl.__version__} has plan IR version {found}, and gpukit knows {IR_VERSION}"


def visit(query: pl.LazyFrame) -> Any:
    return query._ldf.visit()


def replace(visitor: Any, node: int, frame: pl.DataFrame) -> None:
    visitor.set_node(node)
    visitor.set_udf(lambda *_: frame)


def scans(visitor: Any, ours: type) -> Iterator[tuple[Any, list[int]]]:
    """Each scan of a table of ours, with the nodes from there to the root.

    It comes with its IO source or, for a frame on the CPU backend, with its number of rows.
    """
    root = visitor.get_node()
    pending = [[root]]
    while pending:
        path = pending.pop()
        visitor.set_node(path[0])
        if inputs := visitor.get_inputs():
            pending += [[each, *path] for each in reversed(inputs)]
            continue
        try:
            leaf = visitor.view_current_node()
        except NotImplementedError:
            continue
        kind = type(leaf).__name__
        if kind == "PythonScan" and isinstance(source := getattr(leaf.options[0], "io_source", None), ours):
            yield source, path
        elif kind == "DataFrameScan" and leaf.df.width() and leaf.df.to_series(-1).name().startswith(CPU_MARKER):
            yield leaf.df.height(), path
    visitor.set_node(root)


def chain(visitor: Any, source: Any, path: list[int], describe: Callable[[], str]) -> Chain:
    """Translate upward from a scan. `describe` gives the plan as text."""
    translator = _Translator(visitor, source.schema, describe)
    stages: list[Stage] = []
    for height, node in enumerate(path):
        try:
            if not translator.add(node):
                continue
        except UnsupportedError as error:
            is_passive = all(_kind(visitor, above) in _PASSIVE for above in path[height:])
            return Chain(source, stages, None if is_passive else str(error))
        stages.append(Stage(node, translator.query()))
        if translator.keys is not None:
            break
    return Chain(source, stages, None)


def translatable_part(visitor: Any, source: Any, describe: Callable[[], str]) -> Iterator[Query]:
    """For a plan that filters a scan: a query for each condition, among those and-ed, that translates."""
    for _, path in scans(visitor, type(source)):
        visitor.set_node(path[0])
        predicate = visitor.view_current_node().options[3]
        pending = [predicate[1]] if predicate else []
        while pending:
            translator, condition = _Translator(visitor, source.schema, describe), pending.pop()
            try:
                view = translator.view(condition)
                if type(view).__name__ == "BinaryExpr" and _OPERATORS.get(view.op) == "and":
                    pending += [view.left, view.right]
                    continue
                translator.filter(condition)
            except UnsupportedError:
                continue
            yield translator.query()


def _kind(visitor: Any, node: int) -> str:
    visitor.set_node(node)
    try:
        return type(visitor.view_current_node()).__name__
    except NotImplementedError:
        return "a step that Polars does not describe"


class _Translator:
    """Folds plan nodes, from a scan upward, into one query."""

    def __init__(self, visitor: Any, schema: Mapping[str, pl.DataType], describe: Callable[[], str]) -> None:
        self._visitor, self._schema, self._describe = visitor, schema, describe
        self._nodes: dict[Node, int] = {}
        self._columns: dict[str, int] = {}
        self._limit: int | None = None
        self._filters: tuple[int, ...] = ()
        self._slice: tuple[int, int] | None = None
        self._ordered, self._at_scan = False, True
        self.keys: tuple[int, ...] | None = None

    def query(self) -> Query:
        outputs = tuple(self._columns.items())
        return Query(tuple(self._nodes), self._limit, self._filters, outputs, self.keys, self._ordered, self._slice)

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
            for name in self._schema if columns is None else columns:
                self._column(name)
            if predicate:
                self.filter(predicate[1])
            self._columns = {name: self._columns[name] for name in (self._schema if columns is None else columns)}
            self._at_scan = False
        elif kind == "SimpleProjection":
            self._columns = {name: self._columns[name] for name in visitor.get_schema()}
        elif kind in ("Filter", "Select", "HStack", "GroupBy", "Slice"):
            visitor.set_node(view.input)  # expressions are typed by the schema of their input
            getattr(self, f"_{kind.lower()}_node")(view)
        elif kind != "Cache":
            name = view.function[0] if kind == "MapFunction" else kind
            raise UnsupportedError(f"the plan's {name} step does not run on the device")
        return kind != "Cache"

    def filter(self, condition: int) -> None:
        self._filters += (self._per_row(self._translate(condition, self._filters)),)

    def _unsliced(self, step: str) -> None:
        if self._slice:
            raise UnsupportedError(f"{step} after a slice does not run on the device")

    def _filter_node(self, view: Any) -> None:
        self._unsliced("a filter")
        self.filter(view.predicate.node)

    def _slice_node(self, view: Any) -> None:
        self._unsliced("a slice")
        self._slice = view.offset, view.len

    def _hstack_node(self, view: Any) -> None:
        self._columns |= {name: self._per_row(each) for name, each in self._named(view.exprs).items()}

    def _select_node(self, view: Any) -> None:
        selected = self._named(view.expr)
        if all(isinstance(each.domain, str) for each in selected.values()):
            self._aggregate({}, selected)
        else:
            self._columns = {name: self._per_row(each) for name, each in selected.items()}

    def _groupby_node(self, view: Any) -> None:
        if view.apply or view.options.dynamic or view.options.rolling or not view.keys:
            raise UnsupportedError("rolling, dynamic and user-defined groups do not run on the device")
        self._aggregate(
            {name: self._per_row(key) for name, key in self._named(view.keys).items()}, self._named(view.aggs)
        )
        self._ordered, self._slice = view.maintain_order, view.options.slice

    def _aggregate(self, keys: dict[str, int], aggregates: dict[str, _Expression]) -> None:
        self._unsliced("an aggregate")
        if not all(isinstance(each.domain, str) for each in aggregates.values()):
            raise UnsupportedError("collecting a group's rows into a list does not run on the device")
        self.keys = tuple(dict.fromkeys(keys.values()))
        self._columns = keys | {name: each.node for name, each in aggregates.items()}

    def _named(self, expressions: list[Any]) -> dict[str, _Expression]:
        return {each.output_name: self._translate(each.node, self._filters) for each in expressions}

    def _per_row(self, expression: _Expression) -> int:
        if expression.domain not in ((), _CONSTANT):
            raise UnsupportedError("an aggregate or a filtered column, used per row, does not run on the device")
        return expression.node

    def _node(self, *fields: Any) -> int:
        if len(self._nodes) >= MAX_NODES:
            raise UnsupportedError(f"the query has more than {MAX_NODES:,} operations")
        return self._nodes.setdefault(Node(*fields), len(self._nodes))

    def _column(self, name: str) -> int:
        if self._at_scan and name not in self._columns:
            self._columns[name] = self._nodes.setdefault(Node("column", self._schema[name], (), name), len(self._nodes))
        return self._columns[name]

    def view(self, expression: int) -> Any:
        try:
            return self._visitor.view_expression(expression)
        except (NotImplementedError, ValueError, OverflowError, pl.exceptions.PanicException) as error:
            raise UnsupportedError(f"Polars does not describe one of the expressions: {error}") from None

    def _translate(self, expression: int, guards: tuple[int, ...], depth: int = 0) -> _Expression:
        """`guards` are the conditions under which Polars evaluates it."""
        view = self.view(expression)
        kind = type(view).__name__
        if kind == "Column":
            return _Expression(self._column(view.name), ())
        if kind == "Literal":
            return _Expression(
                self._node("literal", dtype := view.dtype, (), self._literal(view.value, dtype)), _CONSTANT
            )
        if depth > MAX_DEPTH:
            raise UnsupportedError(f"an expression is nested more than {MAX_DEPTH} deep")
        dtype, depth = self._visitor.get_dtype(expression), depth + 1
        operand = partial(self._translate, guards=guards, depth=depth)
        if kind == "BinaryExpr" and view.op in _OPERATORS:
            return self._apply(_OPERATORS[view.op], dtype, operand(view.left), operand(view.right))
        if kind == "Len":
            return _Expression(self._node("len", dtype), _GROUPS)
        if kind == "Agg" and view.name in AGGREGATES:
            op, option = (
                (view.name, view.options) if view.name != "count" else ("len" if view.options else "count", None)
            )
            return self._reduce(op, dtype, self._translate(view.arguments[0], self._filters, depth), option)
        if kind == "Cast" and view.options in _CAST_MODES:
            value, mode = operand(view.expr), _CAST_MODES[view.options]
            conditions = (*guards, *value.domain) if mode == "strict" and isinstance(value.domain, tuple) else ()
            return value._replace(node=self._node("cast", dtype, (value.node,), mode, conditions))
        if kind == "Ternary":
            condition, sides = operand(view.predicate), [guards, guards]
            if isinstance(condition.domain, tuple):
                sides = [(*guards, condition.node), (*guards, self._node("is_not_true", _BOOLEAN, (condition.node,)))]
            chosen, otherwise = operand(view.truthy, guards=sides[0]), operand(view.falsy, guards=sides[1])
            return self._apply("when", dtype, condition, chosen, otherwise)
        if kind == "Filter":
            return self._narrow(operand(view.input), operand(view.by))
        if kind == "Function":
            return self._function(view, dtype, operand)
        raise unsupported(view.name if kind == "Agg" else str(view.op) if kind == "BinaryExpr" else kind)

    def _function(self, view: Any, dtype: pl.DataType, operand: Callable[..., _Expression]) -> _Expression:
        name, *options = view.function_data
        family, _, op = str(name).rpartition(".")
        op = re.sub(r"(?<=.)(?=[A-Z])", "_", op).lower() if family else op
        op = f"{family}.{op}" if family not in ("", "BooleanFunction") else _RENAMED.get(op, op)
        if op in AGGREGATES:
            return self._reduce(op, dtype, operand(view.input[0], guards=self._filters), tuple(options))
        if (
            op == "repeat"
            and self._counts_rows(view.input[1])
            and (value := operand(view.input[0])).domain == _CONSTANT
        ):
            return _Expression(value.node, ())  # Polars' way to write a null for each row
        if op not in ("fused", "drop_nulls") and op not in host.FUNCTIONS and op not in host.SQL:
            raise unsupported(op)
        args = [operand(each) for each in view.input]
        if op == "drop_nulls":
            return self._narrow(args[0], self._apply("is_not_null", _BOOLEAN, args[0]))
        if op == "fused":  # it rounds twice, just as the two operations do
            outer, product_first = _FUSED[options[0]]
            if product_first:
                return self._apply(outer, dtype, self._apply("mul", dtype, *args[:2]), args[2])
            return self._apply(outer, dtype, args[0], self._apply("mul", dtype, *args[1:]))
        return self._apply(op, dtype, *args, option=tuple(options))

    def _counts_rows(self, expression: int) -> bool:
        view = self.view(expression)
        if type(view).__name__ == "Agg" and view.name == "count" and view.options:
            return type(self.view(view.arguments[0])).__name__ == "Column"
        return type(view).__name__ == "Len"

    def _apply(self, op: str, dtype: pl.DataType, *args: _Expression, option: Any = None) -> _Expression:
        domains = {arg.domain for arg in args} - {_CONSTANT}
        if len(domains) > 1:
            raise UnsupportedError(
                f"`{op}` of rows and aggregates, or of rows filtered apart, does not run on the device"
            )
        index = self._node(op, dtype, tuple(arg.node for arg in args), option)
        return _Expression(index, domains.pop() if domains else _CONSTANT)

    def _narrow(self, value: _Expression, condition: _Expression) -> _Expression:
        if isinstance(value.domain, str) or condition.domain != value.domain:
            raise UnsupportedError("this use of `filter` in an expression does not run on the device")
        return _Expression(value.node, (*value.domain, condition.node))

    def _reduce(self, op: str, dtype: pl.DataType, value: _Expression, option: Any) -> _Expression:
        if value.domain == _CONSTANT and op == "sum":  # from SQL's SUM(1), which Polars turns into 1 * len
            return self._apply("sum_of_one", dtype, value)
        if isinstance(value.domain, str):
            raise UnsupportedError(f"`{op}` of a constant or of an aggregate does not run on the device")
        return _Expression(self._node(op, dtype, () if op == "len" else (value.node,), option, value.domain), _GROUPS)

    def _literal(self, value: Any, dtype: pl.DataType) -> Any:
        """The physical value, in a form that can be hashed."""
        if value is None:
            return None
        if isinstance(dtype, pl.List) and not dtype.inner.is_nested():
            return self._list(value, dtype.inner)
        if isinstance(value, PySeries) or dtype.is_nested() or isinstance(dtype, pl.Object | pl.Unknown):
            raise UnsupportedError(f"a literal series or {dtype.base_type()} does not run on the device")
        if dtype.is_float():
            return float(value).hex()
        return self._list([value], dtype)[0] if dtype.is_temporal() and not isinstance(value, int) else value

    def _list(self, values: Any, dtype: Any) -> tuple[Any, ...]:
        if isinstance(values, PySeries):
            lists = pl.Series._from_pyseries(values)
            if len(lists) != 1 or lists.has_nulls():
                raise UnsupportedError("a literal series of lists does not run on the device")
            series = lists[0]
        elif not dtype.is_temporal():
            return tuple(values)
        else:
            # Polars hands times over as Python objects, which end at microseconds. Only its text has more.
            has_nanoseconds = getattr(dtype, "time_unit", "ns") == "ns" and dtype != pl.Date
            if has_nanoseconds and re.search(
                r"\.\d{9}|\dns" + (r"|…|\.\.\." if len(values) > 1 else ""), self._describe()
            ):
                raise UnsupportedError("Polars does not tell the nanoseconds of a literal time")
            series = pl.Series(values, dtype=dtype)
        return tuple((series.to_physical() if dtype.is_temporal() else series).to_list())
