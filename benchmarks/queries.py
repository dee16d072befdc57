"""Each piece of work, as Polars expressions and as DuckDB's SQL on the table `t`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl
from polars import col


@dataclass(frozen=True)
class Work:
    name: str
    query: Callable[[pl.LazyFrame], pl.LazyFrame]
    sql: str
    target: float  # times the faster of Polars and DuckDB
    key: str | None = None  # the first of those that it groups by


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


def _grouped(name: str, keys: str, aggregates: Sequence[pl.Expr], sql: str, target: float) -> Work:
    names = keys.split(", ")
    text = f"SELECT {keys}, {sql} FROM t GROUP BY {keys}"
    return Work(name, lambda t: t.group_by(names).agg(aggregates), text, target, names[0])


v1, v2, v3 = col("v1"), col("v2"), col("v3")
Q1 = _grouped("q1", "id1", [v1.sum()], "sum(v1)", 200)
Q2 = _grouped("q2", "id1, id2", [v1.sum()], "sum(v1)", 200)
Q3 = _grouped("q3", "id3", [v1.sum(), v3.mean()], "sum(v1), avg(v3)", 75)
Q4 = _grouped("q4", "id4", [v1.mean(), v2.mean(), v3.mean()], "avg(v1), avg(v2), avg(v3)", 200)
Q5 = _grouped("q5", "id6", [v1.sum(), v2.sum(), v3.sum()], "sum(v1), sum(v2), sum(v3)", 75)
Q6 = _grouped("q6", "id4, id5", [v3.median(), v3.std().alias("std")], "median(v3), stddev(v3)", 75)
Q7 = _grouped("q7", "id3", [v1.max() - v2.min()], "max(v1) - min(v2)", 75)
Q8 = Work(
    "q8",
    lambda t: t.drop_nulls("v3").group_by("id6").agg(v3.top_k(2)).explode("v3"),
    "SELECT id6, unnest(max(v3, 2)) FROM t WHERE v3 IS NOT NULL GROUP BY id6",
    75,
    "id6",
)
Q9 = _grouped("q9", "id2, id4", [pl.corr(v1, v2) ** 2], "pow(corr(v1, v2), 2)", 75)
Q10 = _grouped("q10", "id1, id2, id3, id4, id5, id6", [v3.sum(), pl.len()], "sum(v3), count(*)", 10)
UNIFORM = _grouped("1e6 uniform keys", "uniform", [col("x").sum()], "sum(x)", 75)
SKEWED = _grouped("1e6 keys, 42% of rows on one", "skewed", [col("x").sum()], "sum(x)", 75)
SPARSE = _grouped("1e6 sparse 64-bit keys", "sparse", [col("x").sum()], "sum(x)", 50)

ON_NUMBERS = (SUM, FILTER_SUM, INTEGER_FILTER_SUM, FILTER)
ON_GROUPBY_TASK = (Q1, Q2, Q3, Q4, Q5, Q6, Q7, Q8, Q9, Q10)
ON_KEYS = (UNIFORM, SKEWED, SPARSE)
