"""Several aggregates of one table, prepared as one: what they have in common is computed once, in one scan."""

from collections.abc import Sequence

import polars as pl

from gpukit.backends.device import Queue
from gpukit.kernels.sharing import run_together
from gpukit.query.lowering.lower import Lowering
from gpukit.query.plan import Node, Query
from gpukit.query.plans.finished import Finishing, finishing
from gpukit.query.plans.grouping import row_values
from gpukit.query.plans.groups import GroupsPlan
from gpukit.query.plans.scan import TableScan
from gpukit.table.table import Table


def can_share(query: Query) -> bool:
    """Whether it groups all of a table's own rows, and leaves the rest to the host."""
    groups = query.source if query.source and query.is_finishing else query
    return groups.keys is not None and groups.source is None and groups.limit is None and not groups.has_lookups


def merged(queries: Sequence[Query]) -> list[Query]:
    """The same queries on one list of nodes, in which equal ones stand once."""
    nodes: dict[Node, int] = {}
    renumbered = []
    for query in queries:
        moved: list[int] = []
        for node in query.nodes:
            moved.append(nodes.setdefault(node.moved(moved), len(nodes)))
        renumbered.append(query.moved(moved))
    return [query._replace(nodes=tuple(nodes)) for query in renumbered]


class SharedPlan:
    """`query` has all their nodes."""

    def __init__(self, queries: Sequence[Query], table: Table, forced: str) -> None:
        parts: list[tuple[Query, Finishing | None]] = [
            (query, None) if query.source is None else finishing(query) for query in queries
        ]
        groups, self._finishings = merged([first for first, _ in parts]), [rest for _, rest in parts]
        self.query = groups[0]._replace(filters=(), keys=tuple(key for each in groups for key in each.keys or ()))
        roots = (index for each in groups for index in (*each.filters, *row_values(each)))
        lowering = Lowering(self.query, table, roots)
        self._plans = [GroupsPlan(each, table, forced, lowering=lowering) for each in groups]
        self._scan, self.rows = TableScan(lowering), table.rows

    @property
    def strategy(self) -> str:
        return " + ".join(dict.fromkeys(plan.strategy for plan in self._plans))

    @property
    def reason(self) -> str:
        sharing = sum(plan.aggregation is not None for plan in self._plans)
        return "; ".join([f"{sharing} queries share a scan", *dict.fromkeys(plan.reason for plan in self._plans)])

    def run(self, queue: Queue, table: Table) -> list[pl.DataFrame]:
        sharing = {plan: aggregation for plan in self._plans if (aggregation := plan.aggregation) is not None}
        filled = dict(zip(sharing, run_together(list(sharing.values()), self._scan.begin(queue, table)), strict=True))
        frames = (plan.run(queue, table, filled.get(plan)) for plan in self._plans)
        return [frame if rest is None else rest(frame) for frame, rest in zip(frames, self._finishings, strict=True)]
