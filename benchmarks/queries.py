"""Each piece of work, as Polars expressions and as DuckDB's SQL on the table `t`."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl
from polars import col


@dataclass(frozen=True)
class Work:
    name: str
    query: Callable[[pl.LazyFrame], pl.LazyFrame]
    sql: str
    target: float  # times the faster of Polars and DuckDB


SUM = Work("sum", lambda t: t.select(col("x").sum()), "SELECT sum(x) FROM t", 20)
FILTER_SUM = Work(
    "filter + sum", lambda t: t.filter(col("x") > 0.5).select(col("x").sum()), "SELECT sum(x) FROM t WHERE x > 0.5", 40
)
FILTER = Work("filter, 1% kept", lambda t: t.filter(col("x") < 0.01), "SELECT * FROM t WHERE x < 0.01", 15)
INTEGER_FILTER_SUM = Work(
    "filter + sum, Int64",
    lambda t: t.filter(col("n") > 30_000).select(col("n").sum()),
    "SELECT sum(n) FROM t WHERE n > 30000",
    40,
)
Q1 = Work("q1", lambda t: t.group_by("id1").agg(col("v1").sum()), "SELECT id1, sum(v1) FROM t GROUP BY id1", 200)
Q2 = Work(
    "q2",
    lambda t: t.group_by("id1", "id2").agg(col("v1").sum()),
    "SELECT id1, id2, sum(v1) FROM t GROUP BY id1, id2",
    200,
)
Q4 = Work(
    "q4",
    lambda t: t.group_by("id4").agg(col("v1", "v2", "v3").mean()),
    "SELECT id4, avg(v1), avg(v2), avg(v3) FROM t GROUP BY id4",
    200,
)

ON_NUMBERS = (SUM, FILTER_SUM, INTEGER_FILTER_SUM, FILTER)
ON_GROUPBY_TASK = (Q1, Q2, Q4)
