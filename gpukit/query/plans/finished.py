"""Filters, sorts and computes on a few groups with Polars, which spares the device a kernel for each step."""

from collections.abc import Callable

import polars as pl

from gpukit.backends.device import Queue
from gpukit.errors import UnsupportedError
from gpukit.query import host
from gpukit.query.host.guarded import GuardedProgram
from gpukit.query.plan import Query
from gpukit.query.plans.scan import Plan, PolarsMayRaiseError
from gpukit.table.table import Table

type Finishing = Callable[[pl.DataFrame], pl.DataFrame]


def checked(query: Query, inputs: list[int], *, selects: bool) -> Finishing:
    """A `host.Program` that is known to give the query's types."""
    # Around the aggregates of all rows, a `when` shields its branches in the user's query too.
    groups = query.source if query.keys is None and query.source else query
    kind = host.Program if groups.keys == () else GuardedProgram
    program = kind(query, inputs, query.outputs, selects=selects)
    try:
        found = program.run(pl.DataFrame(schema={host.column_name(at): query.nodes[at].dtype for at in inputs})).dtypes
    except pl.exceptions.PolarsError:
        found = None
    if found != [query.nodes[index].dtype for _, index in query.outputs]:
        raise UnsupportedError("the expressions around the aggregates cannot be handed back to Polars")

    def finish(groups: pl.DataFrame) -> pl.DataFrame:
        try:
            return program.run(groups)
        except pl.exceptions.PolarsError:  # its message would name our columns, not the user's
            raise PolarsMayRaiseError from None

    return finish


def finishing(query: Query) -> tuple[Query, Finishing]:
    """The source of a row-wise query, and what makes the query's result of the source's."""
    assert query.source is not None
    inputs, named = (
        [at for at in query.needed(query.roots()) if query.nodes[at].op == "column"],
        dict(query.source.outputs),
    )
    outputs = tuple((host.column_name(at), named[query.nodes[at].option]) for at in inputs)
    return query.source._replace(outputs=outputs), checked(query, inputs, selects=True)


class FinishedPlan(Plan):
    def __init__(self, query: Query, groups: Plan, finish: Finishing) -> None:
        self._groups, self._finish = groups, finish
        self.strategy, self.reason = groups.strategy, groups.reason
        self.rows, self.most_rows = groups.rows, query.sliced(groups.most_rows)

    def run(self, queue: Queue, table: Table) -> pl.DataFrame:
        groups = self._groups.run(queue, table)
        self.strategy, self.reason = self._groups.strategy, self._groups.reason
        return self._finish(groups)

    def store(self, queue: Queue, table: Table) -> Table:
        raise AssertionError("a plan that is to be stored is never finished on the host")

    def prototype(self) -> Table:
        raise AssertionError("a plan that is to be stored is never finished on the host")
