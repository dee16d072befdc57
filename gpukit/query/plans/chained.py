"""Prepares a query as a chain of plans: its source, then each lookup in turn, then the scan."""

from collections.abc import Callable

import polars as pl

from gpukit.backends.device import Queue
from gpukit.query.lowering.probing import RepeatedKeysError
from gpukit.query.plan import Lookup, Query
from gpukit.query.plans import strategy
from gpukit.query.plans.expansion import ExpandedPlan
from gpukit.query.plans.finished import FinishedPlan, finishing
from gpukit.query.plans.groups import GroupsPlan
from gpukit.query.plans.lookups import LookupPlan
from gpukit.query.plans.rows import RowsPlan
from gpukit.query.plans.scan import Plan
from gpukit.query.plans.staged import ChainedPlan
from gpukit.table.table import Table


def prepare(query: Query, table: Table, forced: str, *, stored: bool = False) -> Plan:
    """Raises `UnsupportedError` if the device cannot run the query."""
    planner = _Planner()
    plan = planner.prepare(query, table, forced, stored)
    if not planner.has_joins:
        return plan
    return _LearningPlan(plan, planner, lambda table: planner.prepare(query, table, forced, stored))


class _Planner:
    def __init__(self) -> None:
        self.has_joins = False
        self.repeats: dict[Lookup | None, int] = {}  # the most rows of a lookup that share their keys

    def prepare(self, query: Query, table: Table, forced: str, stored: bool) -> Plan:
        if query.source is not None:
            if query.is_finishing and not stored:
                source, finish = finishing(query)
                groups = self.prepare(source, table, forced, False)
                if groups.most_rows <= strategy.FEW_GROUPS or not (query.filters or query.order or query.slice):
                    return FinishedPlan(query, groups, finish)
            return ChainedPlan(self.prepare, query, query.source, table, forced, stored)
        if slots := [at for at in query.needed(query.roots(), conditions=True) if query.nodes[at].op == "slot"]:
            slot = min(slots, key=lambda at: query.nodes[at].option.level)
            self.has_joins |= (lookup := query.nodes[slot].option).how != "window"
            if lookup in self.repeats:
                return ExpandedPlan(self.prepare, query, slot, self.repeats[lookup], table, forced, stored)
            return LookupPlan(self.prepare, query, slot, table, forced, stored)
        if query.keys is None:
            return RowsPlan(query, table, stored=stored)
        return GroupsPlan(query, table, forced, stored=stored)


class _LearningPlan(Plan):
    """Takes each join's keys to be unique in its lookup, until a run shows otherwise."""

    def __init__(self, plan: Plan, planner: _Planner, again: Callable[[Table], Plan]) -> None:
        self._planner, self._again = planner, again
        self._adopt(plan)

    def _adopt(self, plan: Plan) -> None:
        self._plan, self.strategy, self.reason = plan, plan.strategy, plan.reason
        self.rows, self.most_rows = plan.rows, plan.most_rows

    def _attempt[T](self, table: Table, work: Callable[[Plan], T]) -> T:
        plan = self._plan
        while True:
            try:
                result = work(plan)
            except RepeatedKeysError as error:
                self._planner.repeats[error.lookup] = error.most
                plan = self._again(table)
            else:
                self._adopt(plan)
                return result

    def run(self, queue: Queue, table: Table) -> pl.DataFrame:
        return self._attempt(table, lambda plan: plan.run(queue, table))

    def store(self, queue: Queue, table: Table) -> Table:
        return self._attempt(table, lambda plan: plan.store(queue, table))

    def prototype(self) -> Table:
        return self._plan.prototype()
