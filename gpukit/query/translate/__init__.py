"""Reads Polars' optimised plan. This is the only package that knows Polars' unstable IR.

Only known node kinds and options are accepted; anything else ends the translation with a reason.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.host.finishes import FINISHES
from gpukit.query.plan import Query
from gpukit.query.translate import sharing
from gpukit.query.translate.climbing import Climber
from gpukit.query.translate.climbing import Provider as Provider
from gpukit.query.translate.climbing import Stage as Stage
from gpukit.query.translate.leaves import CPU_MARKER as CPU_MARKER
from gpukit.query.translate.leaves import Inputs as Inputs
from gpukit.query.translate.leaves import frame_at as frame_at
from gpukit.query.translate.leaves import inputs as inputs
from gpukit.query.translate.leaves import scans as scans
from gpukit.query.translate.leaves import view_of
from gpukit.query.translate.sharing import branches as branches
from gpukit.query.translate.sharing import repeating_unordered as repeating_unordered
from gpukit.query.translate.steps import Steps

IR_VERSION = (16, 2)
# Nodes that hand rows on without working on them.
_PASSIVE = frozenset({"Cache", "Union", "HConcat", "Sink", "SimpleProjection"})
_SHARED_ORDER = "several expressions use the same `value_counts`, `unique` or `mode`, and must see one order"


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


def chain(visitor: Any, source: Any, path: list[int], query: pl.LazyFrame, provider: Provider) -> Chain:
    """Translate upward from a scan."""
    climber = Climber(visitor, path[-1], source, query, provider)
    found = _climbed(visitor, climber, Steps(visitor, source, query.explain), path)
    # A plan that translates whole can repeat an expression of arbitrary order only as the parts of a tally.
    last = found.stages[-1] if found.stages else None
    is_whole = last and last.node == path[-1] and not any(node.op in FINISHES for node in last.query.nodes)
    if is_whole or not (shared := sharing.needing_shared_expressions(visitor, path[-1], query.explain)):
        return found
    stages = [stage for stage in found.stages if all(stage.node in nodes for nodes in shared)]
    return Chain(stages, found.obstacle or (None if stages else _SHARED_ORDER))


def _climbed(visitor: Any, climber: Climber, steps: Steps, path: list[int]) -> Chain:
    stages: list[Stage] = []
    groups: Stage | None = None  # the last, if only row-wise steps follow it

    def are_few() -> bool:
        return groups is not None and not groups.sources[0].may_be_large(groups.query)

    for height, node in enumerate(path):
        was_grouped = steps.is_grouped
        try:
            view = view_of(visitor, node)
            if type(view).__name__ == "Union" and (was_grouped or _is_passive(visitor, path[height:])):
                break  # Polars puts frames end to end at no cost
            if type(view).__name__ in ("Join", "HConcat") and are_few():
                break
            steps = climber.step(steps, path[height - 1], node, view)
        except UnsupportedError as error:
            is_free = was_grouped or _is_passive(visitor, path[height:])
            return Chain(stages, None if is_free else str(error))
        if type(view).__name__ == "Cache" or steps.expressions.shared:  # neither can be replaced
            continue
        stage = Stage(node, part := steps.query(), steps.sources, was_grouped and steps.is_grouped)
        if groups is not None and not part.is_finishing:
            if are_few():
                break
            groups = None
        stages.append(stage)
        groups = groups if part.keys is None else stage
    return Chain(stages, None)


def whole(visitor: Any, resident: Any, query: pl.LazyFrame, provider: Provider) -> Stage:
    """All of a plan, as a query whose result can stay on the device of a table that it reads."""
    root = visitor.get_node()
    steps = Climber(visitor, root, resident, query, provider).whole(root)
    return Stage(root, steps.stored_query(), steps.sources)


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


def _is_passive(visitor: Any, nodes: list[int]) -> bool:
    try:
        return all(type(view_of(visitor, node)).__name__ in _PASSIVE for node in nodes)
    except UnsupportedError:
        return False
