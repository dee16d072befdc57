"""Reads Polars' optimised plan. This is the only package that knows Polars' unstable IR.

Only known node kinds and options are accepted; anything else ends the translation with a reason.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.plan import Query
from gpukit.query.translate.steps import Steps

IR_VERSION = (16, 2)
# A frame on the CPU backend carries a last column, projected away, whose name starts so.
CPU_MARKER = "__gpukit_cpu"
# Nodes that hand rows on without working on them.
_PASSIVE = frozenset({"Cache", "Union", "HConcat", "Sink", "SimpleProjection"})


@dataclass(frozen=True)
class Stage:
    """A plan node that can be replaced by the result of a query."""

    node: int
    query: Query
    is_finishing: bool  # it works on an earlier stage's groups, which Polars may do as well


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


def visit(query: pl.LazyFrame, flags: pl.QueryOptFlags | None = None) -> Any:
    return (query._ldf if flags is None else query._ldf.with_optimizations(flags._pyoptflags)).visit()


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
    translator, is_finishing = Steps(visitor, source.schema, describe), False
    stages: list[Stage] = []
    for height, node in enumerate(path):
        try:
            if not translator.add(node):
                continue
        except UnsupportedError as error:
            is_free = is_finishing or all(_kind(visitor, above) in _PASSIVE for above in path[height:])
            return Chain(source, stages, None if is_free else str(error))
        query = translator.query()
        if not is_finishing or query.filters or query.order or query.slice or query.keys is not None:
            stages.append(Stage(node, query, is_finishing))
        if query.keys is not None and (node == path[-1] or not source.may_be_large(query)):
            break
        is_finishing = query.aggregates
    return Chain(source, stages, None)


def translatable_part(visitor: Any, source: Any, describe: Callable[[], str]) -> Iterator[Query]:
    """For a plan that filters a scan: a query for each condition, among those and-ed, that translates."""
    for _, path in scans(visitor, type(source)):
        visitor.set_node(path[0])
        predicate = visitor.view_current_node().options[3]
        pending = [predicate[1]] if predicate else []
        while pending:
            translator, condition = Steps(visitor, source.schema, describe), pending.pop()
            try:
                if halves := translator.expressions.conjuncts(condition):
                    pending += halves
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
