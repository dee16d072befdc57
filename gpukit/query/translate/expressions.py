"""Turns Polars' expressions and literals into plan nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import polars as pl
from polars._plr import _expr_nodes  # type: ignore[attr-defined]

from gpukit.errors import UnsupportedError
from gpukit.query.host.functions import ARITHMETIC, SQL, can_fail
from gpukit.query.plan import Node, unsupported
from gpukit.query.translate import functions, literals, reductions, scalars, times, windows
from gpukit.table.arrow import uncategorised

MAX_DEPTH, MAX_NODES = 150, 5000

_BOOLEAN, _COUNT, _INT64 = pl.Boolean(), pl.UInt32(), pl.Int64()
OPERATORS = {
    getattr(_expr_nodes.Operator, theirs): ours
    for theirs, ours in (
        pair.split(":")
        for pair in """Plus:add Minus:sub Multiply:mul TrueDivide:truediv FloorDivide:floordiv Modulus:mod And:and
        LogicalAnd:and Or:or LogicalOr:or Xor:xor Eq:eq NotEq:ne Lt:lt LtEq:le Gt:gt GtEq:ge EqValidity:eq_missing
        NotEqValidity:ne_missing Divide:divide""".split()
    )
    if hasattr(_expr_nodes.Operator, theirs)
}
_FUSED = {"fma": ("add", True), "fms": ("sub", True), "fsm": ("sub", False)}  # whether the product comes first
# Beside a strict cast, what Polars evaluates only for the rows that a `when` gives it. The rest fails on any row.
_SHIELDED = frozenset({"str.strptime", "str.to_integer", "replace_strict", "list.get", *SQL})
# What Polars makes of a Categorical's codes, which differ between processes and with the order of reading.
_BY_CODES = frozenset(
    """to_physical hash min_horizontal max_horizontal list.min list.max list.arg_min list.arg_max list.sum
    list.mean""".split()
)
_COUNTS = frozenset({"len", "count", "null_count", "n_unique"})
_FILLS = {"zero": 0, "one": 1}
_SPELLED_OUT = frozenset({"fused", "drop_nulls", "drop_nans", "fill_null_with_strategy"})
_CAST_MODES = {0: "strict", 1: "null", 2: "wrap"}

# Which rows an expression has a value for: a tuple of conditions on the table's rows, or one of these.
CONSTANT, GROUPS = "constant", "groups"


class Expression(NamedTuple):
    node: int
    domain: tuple[int, ...] | str


class Expressions:
    """The nodes of one query. Equal expressions are one node."""

    def __init__(self, visitor: Any, schema: Mapping[str, pl.DataType], describe: Callable[[], str]) -> None:
        self._visitor, self._schema, self._describe = visitor, schema, describe
        self.nodes: dict[Node, int] = {}
        self.columns: dict[str, int] = {}  # what each name means at this step of the plan
        self.shared: dict[str, Expression] = {}  # Polars' common subexpressions that are no plain columns
        self.filters: tuple[int, ...] = ()
        self.scalars: set[int] = set()  # columns of one value, other than literals
        self.has_its_rows = True  # no sort or slice is still to come
        self._keys: tuple[int, ...] = ()  # of the groups that an aggregate would take, at this point of an expression
        self._broadcasts = 0
        self._fallible: set[int] = set()  # nodes that may raise, or stand on one that may

    def translate(self, expression: int, keys: tuple[int, ...] = ()) -> Expression:
        self._keys = keys
        return self._translate(expression, self.filters)

    def at(self, index: int) -> Node:
        return next(islice(self.nodes, index, None))

    def dtype(self, index: int) -> pl.DataType:
        return self.at(index).dtype

    def column(self, name: str) -> int:
        """A name that no step has given is the table's own."""
        if name in self.columns:
            return self.columns[name]
        return self.nodes.setdefault(Node("column", self._schema[name], (), name), len(self.nodes))

    def in_slice(self, offset: int, length: int) -> int:
        """The condition that a row is in a slice of the scan."""
        return self.node("in_slice", _BOOLEAN, (), (offset, length))

    def conjuncts(self, expression: int) -> list[int]:
        """The two sides of an `and`; none for any other expression."""
        view = self.view(expression)
        is_and = type(view).__name__ == "BinaryExpr" and OPERATORS.get(view.op) == "and"
        return [view.left, view.right] if is_and else []

    def node(self, *fields: Any) -> int:
        """Add a node, given its fields."""
        if len(self.nodes) >= MAX_NODES:
            raise UnsupportedError(f"the query has more than {MAX_NODES:,} operations")
        return self.nodes.setdefault(Node(*fields), len(self.nodes))

    def view(self, expression: int) -> Any:
        return functions.view_of(self._visitor, expression)

    def _translate(self, expression: int, guards: tuple[int, ...], depth: int = 0) -> Expression:
        """`guards` are the conditions under which Polars evaluates it."""
        view = self.view(expression)
        kind = type(view).__name__
        if kind == "Column":
            return self.shared.get(view.name) or Expression(self.column(view.name), ())
        if kind == "Literal":
            value = literals.physical(view.value, dtype := view.dtype, self._describe)
            return Expression(self.node("literal", dtype, (), value), CONSTANT)
        if depth > MAX_DEPTH:
            raise UnsupportedError(f"an expression is nested more than {MAX_DEPTH} deep")
        dtype, depth = self._visitor.get_dtype(expression), depth + 1
        operand = partial(self._translate, guards=guards, depth=depth)
        if kind == "BinaryExpr" and view.op in OPERATORS:
            op, left, right = OPERATORS[view.op], operand(view.left), operand(view.right)
            if op == "divide":  # as SQL's date parts have it
                op = "floordiv" if dtype.is_integer() else "truediv"
            if op == "floordiv" and self._visitor.get_dtype(view.left) == _BOOLEAN:  # Polars raises
                raise unsupported(op, _BOOLEAN)
            if op in ARITHMETIC and (dtype.is_temporal() or op == "truediv"):
                types = self._visitor.get_dtype(view.left), self._visitor.get_dtype(view.right)
                if any(each.is_temporal() for each in types):
                    left, right = self._aligned(left, right)
                    index = times.arithmetic(self.node, op, dtype, (left.node, types[0]), (right.node, types[1]))
                    return Expression(index, _domain(op, left, right))
            if op in scalars.DIVISIONS and dtype.is_float() and (self._keys or isinstance(left.domain, tuple)):
                left, right = self._aligned(left, right)
                if scalars.is_by_scalar(self, left.node, right.node, is_constant=right.domain == CONSTANT):
                    index = scalars.quotient(self, op, dtype, left.node, right.node)
                    return Expression(index, _domain(op, left, right))
            return self._apply(op, dtype, left, right, guards=self.filters)
        if kind == "Window":
            return self._window(view, partial(operand, guards=self.filters))
        if kind == "Len":
            return Expression(self.node("len", dtype), GROUPS)
        if kind == "Agg" and view.name == "item" and view.options:
            return self._only(dtype, operand(view.arguments[0], guards=self.filters))
        if kind == "Agg" and (ranked := reductions.of_ranking(view, self.view)):
            top, op, options = ranked
            value = operand(top.operand, guards=self.filters)
            listed = self._reduce("top_k", pl.List(self.dtype(value.node)), value, option=top[1:])
            return self._apply(op, dtype, listed, option=options)
        if kind in ("Agg", "Function") and (found := reductions.parse(view, self.view)):
            values = [self._translate(each, self.filters, depth) for each in found.operands]
            if found.op == "quantiles":
                return self._quantiles(dtype, values[0], found.option)
            return self._reduce(found.op, dtype, *values, option=found.option)
        if kind == "Cast" and view.options in _CAST_MODES:
            mode, value = _CAST_MODES[view.options], operand(view.expr)
            if value.domain == GROUPS and dtype == pl.Int64 and (count := self.at(value.node)).op in _COUNTS:
                return Expression(self.node(*count._replace(dtype=dtype)), GROUPS)  # as SQL has them
            return self._apply("cast", dtype, value, option=mode, guards=guards if mode == "strict" else self.filters)
        if kind == "Ternary":
            condition, sides = self._condition(operand(view.predicate)), [guards, guards]
            if isinstance(condition.domain, tuple) and not self._keys:  # in groups, Polars evaluates both sides
                sides = [(*guards, condition.node), (*guards, self.node("is_not_true", _BOOLEAN, (condition.node,)))]
            chosen, otherwise = operand(view.truthy, guards=sides[0]), operand(view.falsy, guards=sides[1])
            return self._apply("when", dtype, condition, chosen, otherwise)
        if kind == "Filter":
            return self._narrow(operand(view.input), self._condition(operand(view.by)))
        if kind == "Slice":
            return self._slice(operand(view.input, guards=self.filters), *reductions.slice_of(view, self.view))
        if kind == "Function":
            return self._function(view, dtype, operand, guards)
        raise unsupported(view.name if kind == "Agg" else str(view.op) if kind == "BinaryExpr" else kind)

    def _window(self, view: Any, operand: Callable[..., Expression]) -> Expression:
        if view.order_by is not None or view.options.kind != "groups_to_rows":
            raise UnsupportedError("`over` with an order or a mapping strategy does not run on the device")
        outer, before = self._keys, self._broadcasts
        partition = [self.per_row(operand(each), self._keys) for each in view.partition_by]
        if outer and self._broadcasts > before:
            raise UnsupportedError("within groups, Polars refuses a partition by an aggregate")
        self._keys = tuple(dict.fromkeys([*outer, *partition]))
        value = operand(view.function)
        if value.domain == CONSTANT:
            raise UnsupportedError("`over` of a constant does not run on the device")
        index, self._keys = self.per_row(value, self._keys), outer
        return Expression(index, ())

    def per_row(self, expression: Expression, keys: tuple[int, ...] = ()) -> int:
        if expression.domain == GROUPS:
            self._broadcasts += 1
            return windows.broadcast(self, expression.node, keys)
        if expression.domain not in ((), CONSTANT):
            raise UnsupportedError("a filtered column, used per row, does not run on the device")
        return expression.node

    def _aligned(self, *args: Expression) -> tuple[Expression, ...]:
        """Beside rows, an aggregate has a value for each of them."""
        rows = next((arg.domain for arg in args if isinstance(arg.domain, tuple)), None)
        return tuple(
            Expression(self.per_row(arg, self._keys), rows) if arg.domain == GROUPS and rows is not None else arg
            for arg in args
        )

    def _only(self, dtype: pl.DataType, value: Expression) -> Expression:
        """The value of the one row, if any. With more rows a cast fails, which has Polars raise its own error."""
        one, rows = Expression(self.node("literal", _INT64, (), 1), CONSTANT), self._reduce("len", _INT64, value)
        spare = self._apply("cast", _COUNT, self._apply("sub", _INT64, one, rows), option="strict")
        first, null = self._reduce("first", dtype, value), Expression(self.node("literal", dtype), CONSTANT)
        return self._apply("when", dtype, self._apply("is_null", _BOOLEAN, spare), null, first)

    def _quantiles(self, dtype: Any, value: Expression, options: Sequence[Any]) -> Expression:
        if self._keys:
            raise UnsupportedError("a list of quantiles for each group does not run on the device")
        each = tuple(self._reduce("quantile", dtype.inner, value, option=option).node for option in options)
        return Expression(self.node("quantiles", dtype, each, ()), GROUPS)

    def _function(
        self, view: Any, dtype: pl.DataType, operand: Callable[..., Expression], guards: tuple[int, ...]
    ) -> Expression:
        op, options = functions.parse(view)
        if op == "is_empty":  # Polars also writes `len() > 0` and `is_not_null().any()` with it
            rows = self._reduce("count" if options[0] else "len", _COUNT, operand(view.input[0], guards=self.filters))
            return self._apply("eq", dtype, rows, Expression(self.node("literal", _COUNT, (), 0), CONSTANT))
        if op == "repeat":
            return self._repeated(*map(operand, view.input))
        if op == "dt.date_diff":
            start, end = self._aligned(*map(operand, view.input))
            ends = ((each.node, self.dtype(each.node)) for each in (start, end))
            return Expression(times.boundaries(self.node, *options, *ends), _domain(op, start, end))
        option = None if op in _SPELLED_OUT else functions.checked_options(op, options, dtype)
        args = [operand(each) for each in view.input]
        if op == "drop_nulls":
            return self._narrow(args[0], self._apply("is_not_null", _BOOLEAN, args[0]))
        if op == "drop_nans":
            return self._narrow(args[0], self._apply("is_not_true", _BOOLEAN, self._apply("is_nan", _BOOLEAN, args[0])))
        if op == "fill_null_with_strategy":
            return self._apply("fill_null", dtype, args[0], self._filling(args[0], dtype, *options))
        if op == "fused":  # it rounds twice, just as the two operations do
            outer, product_first = _FUSED[options[0]]
            apply = partial(self._apply, guards=self.filters)
            if product_first:
                return apply(outer, dtype, apply("mul", dtype, *args[:2]), args[2])
            return apply(outer, dtype, args[0], apply("mul", dtype, *args[1:]))
        guards = guards if op in _SHIELDED else self.filters
        if op == "datetime" and (zone := options[1]):
            clock = self._apply(op, pl.Datetime(options[0]), *args, option=(options[0], None), guards=guards)
            return self._apply("dt.replace_time_zone", dtype, clock, args[-1], option=(zone, "raise"), guards=guards)
        for at, each in enumerate(view.input):
            if functions.casts_operand(op, dtype, self._visitor.get_dtype(each)):
                args[at] = self._apply("cast", dtype, args[at], option="strict", guards=guards)
        return self._apply(op, dtype, *args, option=option, guards=guards)

    def _filling(self, value: Expression, dtype: pl.DataType, strategy: str, limit: int | None) -> Expression:
        if limit is None and dtype.is_numeric():
            if strategy in _FILLS:
                fill = literals.physical(_FILLS[strategy], dtype, self._describe)
                return Expression(self.node("literal", dtype, (), fill), CONSTANT)
            if strategy in ("min", "max") or (strategy == "mean" and dtype.is_float()):
                return self._reduce(strategy, dtype, value)
        raise unsupported(f"fill_null(strategy={strategy!r})")

    def _repeated(self, value: Expression, times: Expression) -> Expression:
        """Polars' way to write a constant, such as a comparison with null, for each row."""
        counter = self.at(times.node)
        if value.domain != CONSTANT or counter.op != "len":
            raise unsupported("repeat")
        if counter.args:  # Polars evaluates what it counts, which may fail
            counted = self._apply("is_null", _BOOLEAN, Expression(counter.args[0], counter.conditions))
            return self._apply("when", self.dtype(value.node), counted, value, value)
        return Expression(value.node, counter.conditions)

    def _apply(
        self, op: str, dtype: pl.DataType, *args: Expression, option: Any = None, guards: tuple[int, ...] = ()
    ) -> Expression:
        if any(arg.domain == GROUPS for arg in args):
            args = self._aligned(*args)
        domain = _domain(op, *args)
        conditions = (*guards, *domain) if isinstance(domain, tuple) else ()
        return Expression(self.applied(op, dtype, tuple(arg.node for arg in args), option, conditions), domain)

    def applied(
        self, op: str, dtype: pl.DataType, args: tuple[int, ...], option: Any = None, guards: tuple[int, ...] = ()
    ) -> int:
        """Add a row-wise node, which keeps its guards if it can fail."""
        for operand in map(self.dtype, args if op in _BY_CODES else ()):
            if uncategorised(operand) != operand:
                raise unsupported(op, pl.Categorical())
        is_fallible = can_fail(op, dtype, option)
        index = self.node(op, dtype, args, option, guards if is_fallible else ())
        if is_fallible or (self._fallible and not self._fallible.isdisjoint(args)):
            self._fallible.add(index)
        return index

    def _condition(self, value: Expression) -> Expression:
        if (dtype := self.dtype(value.node)) not in (pl.Boolean, pl.Null):
            raise UnsupportedError(f"a condition is {dtype}, and not Boolean")
        return value

    def _narrow(self, value: Expression, condition: Expression) -> Expression:
        if isinstance(value.domain, str) or condition.domain not in (value.domain, CONSTANT):
            raise UnsupportedError("this use of `filter` in an expression does not run on the device")
        return Expression(value.node, (*value.domain, condition.node))

    def _slice(self, value: Expression, offset: int, length: int) -> Expression:
        """Polars also puts one under a `first` or a `last`, to compute on that row alone."""
        if value.domain == () and not (self.filters or self._keys):
            return self._narrow(value, Expression(self.in_slice(offset, length), ()))
        if isinstance(value.domain, str) or (offset, length) not in ((0, 1), (-1, 1)):
            raise UnsupportedError("a slice of a filtered or grouped expression does not run on the device")
        number = Expression(self.node("row_number", _COUNT, (), None, self.filters), value.domain)
        return self._narrow(
            value, self._apply("eq", _BOOLEAN, number, self._reduce("max" if offset else "min", _COUNT, number))
        )

    def _reduce(self, op: str, dtype: pl.DataType, *values: Expression, option: Any = None) -> Expression:
        domain = _domain(op, *values)
        if domain == CONSTANT and op == "sum":  # from SQL's SUM(1), which Polars turns into 1 * len
            return self._apply("sum_of_one", dtype, *values)
        if isinstance(domain, str) or any(value.domain == CONSTANT for value in values):
            raise UnsupportedError(f"`{op}` of a constant or of an aggregate does not run on the device")
        args = tuple(value.node for value in values if op != "len" or value.node in self._fallible)
        return Expression(self.node(op, dtype, args, option, domain), GROUPS)


def _domain(op: str, *args: Expression) -> tuple[int, ...] | str:
    domains = {arg.domain for arg in args} - {CONSTANT}
    if len(domains) > 1:
        raise UnsupportedError(f"`{op}` of rows that are filtered apart does not run on the device")
    return domains.pop() if domains else CONSTANT
