"""Polars computes a repeated part of a plan once, so all its uses see one order, even an arbitrary one."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from gpukit.errors import UnsupportedError
from gpukit.query.translate import functions, reductions
from gpukit.query.translate.leaves import view_of

# Steps that give the same set of rows in whatever order their input comes, unless they are sliced.
_BLIND_TO_ORDER = frozenset({"Cache", "Filter", "HStack", "Join", "Select", "SimpleProjection", "Union"})
_IN_ANY_ORDER = frozenset({"value_counts", "unique", "mode"})
_OPERANDS = {
    "Agg": ["arguments"],
    "BinaryExpr": ["left", "right"],
    "Cast": ["expr"],
    "Filter": ["input", "by"],
    "Function": ["input"],
    "Gather": ["expr", "idx"],
    "Slice": ["input"],
    "SortBy": ["expr", "by"],
    "Ternary": ["predicate", "truthy", "falsy"],
}


def in_fixed_order(visitor: Any, root: int) -> set[int]:
    """Each use of a shared sub-plan is computed anew. For the uses to agree, these nodes' rows need a fixed order."""
    found = set()
    for path, view, is_cached, order_shows in _nodes(visitor, root) if branches(visitor, root) else ():
        if is_cached and (order_shows or _is_sliced(view)):
            found.add(path[0])
    return found


def needing_shared_expressions(visitor: Any, root: int, describe: Callable[[], str]) -> list[tuple[int, ...]]:
    """Once any node is replaced, Polars no longer shares expressions. Gives the path up from each node that must.

    Only the plan's text, from `describe`, shows whether Polars would.
    """
    paths = repeating_unordered(visitor, root)
    return paths if paths and "__POLARS_CSER" in describe() else []


def repeating_unordered(visitor: Any, root: int) -> list[tuple[int, ...]]:
    """The path up from each node that has several calls of functions whose values come in any order."""
    return [
        path
        for path, view, _, _ in _nodes(visitor, root)
        if type(view).__name__ in ("Select", "HStack") and _count_unordered(visitor, visitor.get_exprs()) > 1
    ]


def branches(visitor: Any, root: int) -> bool:
    inputs = [root]
    while len(inputs) == 1:
        visitor.set_node(inputs[0])
        inputs = visitor.get_inputs()
    return bool(inputs)


def _nodes(visitor: Any, root: int) -> Iterator[tuple[tuple[int, ...], Any, bool, bool]]:
    """Each one's path to the root, its view, whether it is in a shared sub-plan, and whether its order shows there."""
    seen = set()
    pending: list[tuple[tuple[int, ...], bool, bool]] = [((root,), False, False)]
    while pending:
        path, is_cached, order_shows = pending.pop()
        if (state := (path[0], is_cached, order_shows)) in seen:
            continue
        seen.add(state)
        try:
            view = view_of(visitor, path[0])
        except UnsupportedError:
            view = None
        yield path, view, is_cached, order_shows
        kind = type(view).__name__
        order_shows |= is_cached and (kind not in _BLIND_TO_ORDER or _is_sliced(view))
        pending += [((each, *path), is_cached or kind == "Cache", order_shows) for each in visitor.get_inputs()]


def _is_sliced(view: Any) -> bool:
    match type(view).__name__:
        case "GroupBy":
            return bool(view.options.slice)
        case "Distinct":
            return bool(view.options[-1])
        case "Join":
            return bool(view.options[2])
        case "Union":
            return bool(view.slice)
    return False


def _count_unordered(visitor: Any, expressions: list[Any]) -> int:
    """How often they call a function whose values come in any order."""
    count, pending = 0, [each.node for each in expressions]
    for expression in pending:
        with suppress(UnsupportedError):
            view = functions.view_of(visitor, expression)
            count += reductions.function_name(view) in _IN_ANY_ORDER
            for name in _OPERANDS.get(type(view).__name__, ()):
                pending += operands if isinstance(operands := getattr(view, name), list) else [operands]
    return count
