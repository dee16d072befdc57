"""Has a step fail on the rows where the user's query would, which a `when` or a filter around it could hide."""

from collections.abc import Collection, Sequence
from functools import reduce
from operator import and_
from typing import Any

import polars as pl

from gpukit.query.host import Program, column_name
from gpukit.query.host.finishes import FINISHES
from gpukit.query.host.functions import FUNCTIONS, SQL, can_fail
from gpukit.query.plan import Query


class GuardedProgram(Program):
    """Each node that can fail is a column of its own, made of the rows that meet its conditions."""

    def __init__(
        self, query: Query, inputs: Collection[int], outputs: Sequence[tuple[str, int]], *, selects: bool = False
    ) -> None:
        roots = [*(at for _, at in outputs), *(query.roots() if selects else ())]
        varying, self._fallible = set(inputs), list[int]()
        for at in query.needed(roots, stop=inputs):
            op, dtype, args, option, _ = query.nodes[at]
            if at not in varying and op not in FINISHES and (op == "slot" or not varying.isdisjoint(args)):
                varying.add(at)
                if (op == "cast" or op in FUNCTIONS or op in SQL) and can_fail(op, dtype, option):
                    self._fallible.append(at)
        self._applied_filters: set[int] = set()
        super().__init__(query, inputs, outputs, selects=selects)

    def run(self, frame: pl.DataFrame, **options: Any) -> pl.DataFrame:
        if self._fallible and self._applied_filters:  # Polars would move a filter ahead of a cast
            options["optimizations"] = pl.QueryOptFlags(predicate_pushdown=False)
        return super().run(frame, **options)

    def _filter(self, index: int) -> None:
        for at in self._fallible:
            if index not in self._query.nodes[at].conditions:
                self._expression(at)
        super()._filter(index)
        self._applied_filters.add(index)

    def _arrange(self) -> None:
        for at in self._fallible:
            self._expression(at)
        super()._arrange()

    def _kept(self, index: int, value: pl.Expr) -> pl.Expr:
        if index not in self._fallible:
            return super()._kept(index, value)
        if guards := [at for at in self._query.nodes[index].conditions if at not in self._applied_filters]:
            value = pl.when(reduce(and_, map(self._expression, guards))).then(value)
        return pl.col(self._added(column_name(index), value))
