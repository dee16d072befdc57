"""Reads Polars' optimised plan. This is the only package that knows Polars' unstable IR.

Only known node kinds and options are accepted; anything else ends the translation with a reason.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.plan import Query
from gpukit.query.translate import joins
from gpukit.query.translate.steps import Steps
from gpukit.query.translate.windows import MAX_LOOKUPS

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
    sources: tuple[Any, ...]  # the table that it scans, and then those that it looks up
    is_finishing: bool  # it works on an earlier stage's groups, which Polars may do as well


@dataclass(frozen=True)
class Chain:
    """A scan of an IO source, and the ever larger parts of the plan above it that translate."""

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
        if (source := _source(leaf, ours)) is not None:
            yield source, path
        elif type(leaf).__name__ == "DataFrameScan" and _is_marked(leaf.df):
            yield leaf.df.height(), path
    visitor.set_node(root)


def _is_marked(frame: Any) -> bool:
    return bool(frame.width() and frame.to_series(-1).name().startswith(CPU_MARKER))


def chain(
    visitor: Any, source: Any, path: list[int], query: pl.LazyFrame, upload: Callable[[Any, pl.DataFrame], Any]
) -> Chain:
    """Translate upward from a scan. `upload` puts an ordinary frame beside a source."""
    climber, steps = _Climber(visitor, source, query, upload), Steps(visitor, source, query.explain)
    stages: list[Stage] = []
    groups: Stage | None = None  # the last, if only row-wise steps follow it

    def are_few() -> bool:
        return groups is not None and not groups.sources[0].may_be_large(groups.query)

    for height, node in enumerate(path):
        was_grouped = steps.is_grouped
        try:
            view = _view(visitor, node)
            if type(view).__name__ == "Join" and are_few():
                break
            steps = climber.step(steps, path[height - 1], node, view)
        except UnsupportedError as error:
            is_free = was_grouped or all(_kind(visitor, above) in _PASSIVE for above in path[height:])
            return Chain(stages, None if is_free else str(error))
        if type(view).__name__ == "Cache" or steps.expressions.shared:  # neither can be replaced
            continue
        stage = Stage(node, part := steps.query(), steps.sources, was_grouped and steps.is_grouped)
        if groups is not None and not (part.is_row_wise and part.source and part.source.keys is not None):
            if are_few():
                break
            groups = None
        stages.append(stage)
        groups = groups if part.keys is None else stage
    return Chain(stages, None)


class _Climber:
    """Takes a translation up a step. At a join, it translates the whole of the other side."""

    def __init__(
        self, visitor: Any, resident: Any, query: pl.LazyFrame, upload: Callable[[Any, pl.DataFrame], Any]
    ) -> None:
        self._visitor, self._resident, self._query, self._upload = visitor, resident, query, upload
        self._joins = 0

    def step(self, steps: Steps, below: int, node: int, view: Any) -> Steps:
        if type(view).__name__ != "Join":
            steps.add(node, view)
            return steps
        self._joins += 1
        if self._joins > MAX_LOOKUPS:
            raise UnsupportedError(f"the query has more than {MAX_LOOKUPS} joins")
        join = joins.parse(node, view)
        if self._joins == 1:
            joins.refuse_validation(self._query)
        is_left = below == view.input_left
        sides = [steps, self._whole(view.input_right)] if is_left else [self._whole(view.input_left), steps]
        return joins.joined(self._visitor, join, sides)

    def _whole(self, top: int) -> Steps:
        visitor, path = self._visitor, [top]
        visitor.set_node(top)
        while inputs := visitor.get_inputs():
            path.insert(0, inputs[0])
            visitor.set_node(inputs[0])
        views = [_view(visitor, node) for node in path]
        steps = self._start(views[0])
        for below, node, view in zip([path[0], *path], path, views, strict=False):
            steps = self.step(steps, below, node, view)
        return steps

    def _start(self, leaf: Any) -> Steps:
        resident, describe = self._resident, self._query.explain
        if type(leaf).__name__ == "DataFrameScan" and leaf.selection is None:
            frame = pl.DataFrame._from_pydf(leaf.df if leaf.projection is None else leaf.df.select(leaf.projection))
            return Steps(self._visitor, self._upload(resident, frame), describe, is_resident=False)
        if (source := _source(leaf, type(resident))) is None:
            raise UnsupportedError("the other side of a join is a scan; collect or upload it first")
        if source.device is not resident.device:
            raise UnsupportedError("the sides of a join are on different devices")
        return Steps(self._visitor, source, describe)


def _source(leaf: Any, ours: type) -> Any:
    source = getattr(leaf.options[0], "io_source", None) if type(leaf).__name__ == "PythonScan" else None
    return source if isinstance(source, ours) else None


def translatable_part(visitor: Any, source: Any, describe: Callable[[], str]) -> Iterator[Query]:
    """For a plan that filters a scan: a query for each condition, among those and-ed, that translates."""
    for _, path in scans(visitor, type(source)):
        visitor.set_node(path[0])
        predicate = visitor.view_current_node().options[3]
        pending = [predicate[1]] if predicate else []
        while pending:
            translator, condition = Steps(visitor, source, describe), pending.pop()
            try:
                if halves := translator.expressions.conjuncts(condition):
                    pending += halves
                    continue
                translator.filter(condition)
            except UnsupportedError:
                continue
            yield translator.query()


def _view(visitor: Any, node: int) -> Any:
    visitor.set_node(node)
    try:
        return visitor.view_current_node()
    except NotImplementedError as error:
        raise UnsupportedError(f"a step of the plan does not run on the device: {error}") from None


def _kind(visitor: Any, node: int) -> str | None:
    try:
        return type(_view(visitor, node)).__name__
    except UnsupportedError:
        return None
