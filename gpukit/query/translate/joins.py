"""Folds an equality join into the query of one side. The other side becomes a lookup.

A single row, such as a scalar subquery gives, is a lookup without keys.
"""

from typing import Any, NamedTuple
from weakref import ref

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.plan import Lookup
from gpukit.query.translate import scalars, windows
from gpukit.query.translate.expressions import OPERATORS
from gpukit.query.translate.steps import Steps

_BOOLEAN = pl.Boolean()
# For each kind: how its lookup is used, the test of a row's slot, and the sides whose rows may be the ones scanned.
_KINDS: dict[Any, tuple[str, str, set[int]]] = {
    "Inner": ("inner", "is_not_null", {0, 1}),
    ("Inner", "fused_predicate"): ("inner", "is_not_null", {0, 1}),
    "Cross": ("inner", "is_not_null", {0, 1}),
    ("Cross", "cross_and_filter"): ("inner", "is_not_null", {0, 1}),
    "IEJoin": ("inner", "is_not_null", {0, 1}),
    "Left": ("left", "joined", {0}),
    "Right": ("left", "joined", {1}),
    "Semi": ("member", "is_not_null", {0}),
    "Anti": ("member", "is_null", {0}),
}
# The result has the order of the scanned side, and then of the other.
_ORDERS = {"none": {0, 1}, "left": {0}, "left_right": {0}, "right": {1}, "right_left": {1}}


class Join(NamedTuple):
    node: int
    view: Any
    how: str
    test: str
    scannable: set[int]
    comparisons: tuple[str, ...] = ()  # of its keys, in a join on inequality

    @property
    def has_keys(self) -> bool:
        return bool(self.view.left_on) and not self.comparisons


class _Side(NamedTuple):
    steps: Steps
    keys: tuple[int, ...] = ()


def parse(node: int, view: Any) -> Join:
    kind, *_, order = view.options
    if not isinstance(name := kind if isinstance(kind, str) else kind[0], str) or name not in _KINDS:
        raise UnsupportedError(f"a join of the kind {str(name).lower()!r} does not run on the device")
    if name == "IEJoin" and order == "none":
        return Join(node, view, *_KINDS[name], tuple(OPERATORS[op] for op in kind[1:] if op is not None))
    if kind not in _KINDS or bool(view.left_on) == (name == "Cross"):
        raise UnsupportedError(f"a {name.lower()} join on more than equal keys does not run on the device")
    how, test, sides = _KINDS[kind]
    if how != "member" and view.left_on and not (sides := sides & _ORDERS.get(order, set())):
        raise UnsupportedError(f"a {name.lower()} join with maintain_order={order!r} does not run on the device")
    return Join(node, view, how, test, sides)


def refuse_validation(query: pl.LazyFrame) -> None:
    """The IR does not show `validate`, but the streaming engine leaves such a join to the other."""
    if all("in-memory-join" in query._ldf.to_dot_streaming_phys(optimized) for optimized in (False, True)):
        raise UnsupportedError("a query with `validate` on a join, or with a join on inequality, joins in Polars")


def joined(visitor: Any, join: Join, sides: list[Steps]) -> Steps:
    """The steps of the side that is scanned, with the join added. That is the larger, if there is a choice."""
    view = join.view
    scannable = [side for side in sorted(join.scannable) if join.has_keys or sides[1 - side].is_single]
    if not scannable:
        raise UnsupportedError("a cross join or a join on inequality runs on the device only with a single row")
    scanned = max(scannable, key=lambda side: sides[side].weight)
    _, nulls_equal, slice_, *_ = view.options
    keys = []
    for steps, node, on in zip(sides, (view.input_left, view.input_right), (view.left_on, view.right_on), strict=True):
        visitor.set_node(node)
        steps.make_way()
        keys.append(tuple(steps.expressions.per_row(steps.expressions.translate(each.node)) for each in on))
    own, found = sides[scanned], sides[scanned].expressions
    pair = _Side(own, keys[scanned]), _Side(sides[1 - scanned], keys[1 - scanned])
    if join.comparisons:
        added = _compared(*pair, join.comparisons, is_right=bool(scanned))
    else:
        added = _look_up(*pair, join.how, join.test, nulls_equal=nulls_equal)
    columns = [found.columns, added]
    found.columns = _named(view, *(columns[::-1] if scanned else columns))
    visitor.set_node(join.node)
    if [(name, found.dtype(at)) for name, at in found.columns.items()] != list(visitor.get_schema().items()):
        raise UnsupportedError("a join has columns that gpukit cannot account for")
    if view.predicate is not None:
        own.filter(view.predicate.node)
    if slice_:
        own.slice(*slice_)
    return own


def check_broadcast(view: Any) -> None:
    """Of the horizontal concats, only that of SQL's scalar subqueries repeats a single row."""
    _parallel, _strict, broadcasts = view.options
    if not broadcasts:
        raise UnsupportedError("a horizontal concat does not run on the device")


def with_scalars(own: Steps, *others: Steps) -> Steps:
    """The steps of a horizontal concat's first input, with the one row of each other input beside every row."""
    own.make_way()
    for other in others:
        if not other.is_aggregate:
            raise UnsupportedError("a horizontal concat runs on the device only with aggregates")
        other.make_way()
        own.expressions.columns |= _look_up(_Side(own), _Side(other), "inner", "is_not_null")
    return own


def _compared(own: _Side, other: _Side, comparisons: tuple[str, ...], *, is_right: bool) -> dict[str, int]:
    """A join on inequality with a single row, whose keys are looked up with its columns."""
    found, names = own.steps.expressions, [f"\0key{at}" for at in range(len(other.keys))]  # no user's column starts so
    other.steps.expressions.columns |= dict(zip(names, other.keys, strict=True))
    added = _look_up(_Side(own.steps), _Side(other.steps), "inner", "is_not_null")
    for op, key, name in zip(comparisons, own.keys, names, strict=True):
        operands = key, added.pop(name)
        found.filters += (found.applied(op, _BOOLEAN, operands[::-1] if is_right else operands),)
    return added


def _look_up(own: _Side, other: _Side, how: str, test: str, *, nulls_equal: bool = False) -> dict[str, int]:
    """Keep the own rows whose slots pass the test. Gives the other side's columns, as those rows see them."""
    found, theirs = own.steps.expressions, other.steps.expressions
    if len(set(other.keys)) < len(other.keys):
        raise UnsupportedError("a join that names a key of its lookup twice does not run on the device")
    if list(map(found.dtype, own.keys)) != list(map(theirs.dtype, other.keys)):
        raise UnsupportedError("a join on keys of different types does not run on the device")

    if not nulls_equal:
        theirs.filters += tuple(theirs.node("is_not_null", _BOOLEAN, (key,)) for key in other.keys)
    values = {} if how == "member" else theirs.columns
    firsts = tuple((name, theirs.node("first", theirs.dtype(at), (at,))) for name, at in values.items())
    lookup = Lookup(0, how, ref(other.steps.source), other.steps.query()._replace(keys=other.keys, outputs=firsts))
    slot = windows.slot(found, own.keys, lookup, list(found.nodes.values()))
    found.filters += (found.node(test, _BOOLEAN, (slot,)),)
    own.steps.absorb(other.steps, takes_rows=how != "member")

    def looked_up(name: str, at: int) -> int:
        dtype = theirs.dtype(at)
        if how == "inner" and at in other.keys and not dtype.is_float():  # both zeros are one key
            return own.keys[other.keys.index(at)]
        value = found.node("looked_up", dtype, (slot,), name)
        if how == "inner":
            return value
        return found.node("valid_if", dtype, (value, found.node("is_not_null", _BOOLEAN, (slot,))))

    columns = {name: looked_up(name, at) for name, at in values.items()}
    for name, at in values.items():
        if not own.keys or (how == "inner" and at not in other.keys and scalars.are_scalars(theirs, at)):
            found.scalars.add(columns[name])
    return columns


def _named(view: Any, left: dict[str, int], right: dict[str, int]) -> dict[str, int]:
    kind, _, _, suffix, coalesce, _ = view.options
    if coalesce and kind == "Right":
        left = _without(left, view.left_on)
    elif coalesce:
        right = _without(right, view.right_on)
    return left | {name + suffix if name in left else name: at for name, at in right.items()}


def _without(columns: dict[str, int], keys: list[Any]) -> dict[str, int]:
    dropped = {key.output_name for key in keys}
    return {name: at for name, at in columns.items() if name not in dropped}
