"""Takes a translation up the plan. At a join or a concat, it translates the whole of each other input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.plan import Query
from gpukit.query.resident.catalog import Resident
from gpukit.query.translate import joins, scalars, sharing
from gpukit.query.translate.leaves import frame_of, source_of, view_of
from gpukit.query.translate.steps import Steps
from gpukit.query.translate.windows import MAX_LOOKUPS


@dataclass(frozen=True)
class Stage:
    """A plan node that can be replaced by the result of a query."""

    node: int
    query: Query
    sources: tuple[Any, ...]  # the table that it scans, and then those that it looks up or is made from
    is_finishing: bool = False  # it works on an earlier stage's groups, which Polars may do as well


class Provider(Protocol):
    """Makes the further tables that a query needs."""

    def beside(self, resident: Any, frame: pl.DataFrame, /) -> Any:
        """An ordinary frame, on the device of a table."""

    def reached(self, resident: Any, table: Any, /) -> Any:
        """Another uploaded table, as a query on the first can read it. Raises `UnsupportedError` if it cannot."""

    def united(self, sources: Sequence[Any], names: tuple[str, ...], /) -> Any:
        """Some columns of each table, end to end."""

    def merged(self, parts: Sequence[Stage], /) -> Any:
        """The results of some queries, end to end."""


class Climber:
    def __init__(self, visitor: Any, root: int, resident: Any, query: pl.LazyFrame, provider: Provider) -> None:
        self._in_fixed_order = sharing.in_fixed_order(visitor, root)
        self._visitor, self._resident, self._query, self._provider = visitor, resident, query, provider
        self._joins, self._lacks_validation = 0, False

    def step(self, steps: Steps, below: int, node: int, view: Any) -> Steps:
        kind = type(view).__name__
        self._joins += kind in ("Join", "HConcat")
        if self._joins > MAX_LOOKUPS:
            raise UnsupportedError(f"the query has more than {MAX_LOOKUPS} joins")
        if kind == "Join":
            return self._join(steps, below, node, view)
        if kind == "HConcat":
            joins.check_broadcast(view)
            return joins.with_scalars(*(steps if each == below else self.whole(each) for each in view.inputs))
        if kind == "Union":
            return self._union(steps, below, node, view)
        steps.add(node, view)
        if node in self._in_fixed_order:
            steps.order_groups()
        return steps

    def _join(self, steps: Steps, below: int, node: int, view: Any) -> Steps:
        join = joins.parse(node, view)
        if join.has_keys and not self._lacks_validation:
            joins.refuse_validation(self._query)
            self._lacks_validation = True
        is_left = below == view.input_left
        sides = [steps, self.whole(view.input_right)] if is_left else [self.whole(view.input_left), steps]
        return joins.joined(self._visitor, join, sides)

    def _union(self, steps: Steps, below: int, node: int, view: Any) -> Steps:
        """Polars pushes filters and projections into every input. If that is all, they are lifted out again."""
        own = view.inputs.index(below)
        parts = [steps if at == own else self.whole(each) for at, each in enumerate(view.inputs)]
        sources, query = tuple(source for part in parts for source in part.sources), steps.query()
        if query.is_row_wise and all(part.query() == query for part in parts):
            steps.source = self._provider.united([part.source for part in parts], query.columns)
        else:
            stages = [Stage(node, part.stored_query(), part.sources) for part in parts]
            if any(stage.query.schema != stages[0].query.schema for stage in stages):
                raise UnsupportedError("a concat of different dtypes does not run on the device")
            steps = Steps(self._visitor, self._provider.merged(stages), self._query.explain)
            steps.read(steps.source.schema)
            scalars.mark_constants(steps.expressions, [part.query() for part in parts])
        steps.sources = (steps.source, *sources)
        steps.is_resident = any(part.is_resident for part in parts)
        steps.is_grouped = all(part.is_grouped for part in parts)
        if view.slice:
            steps.slice(*view.slice)
        return steps

    def whole(self, top: int) -> Steps:
        """All that is under a node."""
        visitor, path = self._visitor, [top]
        visitor.set_node(top)
        while inputs := visitor.get_inputs():
            path.insert(0, inputs[0])
            visitor.set_node(inputs[0])
        views = [view_of(visitor, node) for node in path]
        steps = self._start(views[0])
        for below, node, view in zip([path[0], *path], path, views, strict=False):
            steps = self.step(steps, below, node, view)
        return steps

    def _start(self, leaf: Any) -> Steps:
        resident, describe = self._resident, self._query.explain
        if type(leaf).__name__ == "DataFrameScan" and leaf.selection is None:
            return Steps(self._visitor, self._provider.beside(resident, frame_of(leaf)), describe, is_resident=False)
        if (source := source_of(leaf, Resident)) is None:
            raise UnsupportedError("the other side of a join or a concat is a scan; collect or upload it first")
        steps = Steps(self._visitor, self._provider.reached(resident, source), describe)
        if steps.source is not source:
            steps.sources += (source,)
        return steps
