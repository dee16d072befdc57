"""A frame whose thirds have other values, bounds and dictionaries, and queries whose answers must not show that."""

import time
from datetime import date, datetime
from decimal import Decimal

import polars as pl
from polars import col

_i = pl.int_range(300)
_third = _i // 100
FRAME = pl.select(
    k=pl.when(_i % 17 != 0).then((_i * 7 + _third) % (3 + 2 * _third)),
    s=pl.when(_i % 13 != 0).then(pl.format("word {}", _i % 4 + 3 * _third)),
    n=pl.when(_third != 1).then((_i * 37 % 101 - 50) * (1 + 10**9 * _third)),
    x=pl.when(_i % 11 != 3).then((_i * 53 % 97) / 8 + (_third == 2) * _i.sqrt()),
    flag=pl.when(_i % 19 != 0).then(_i % 3 == 0),
    day=pl.lit(date(2020, 1, 1)) + pl.duration(days=_i * 11 % 400),
    at=pl.lit(datetime(2020, 1, 1)) + pl.duration(seconds=_i * _i),
    price=(_i % 23).cast(pl.Decimal(9, 2)) + Decimal("0.05"),
).with_columns(c=col("s").cast(pl.Categorical), small=col("x").cast(pl.Float32), same=pl.lit(0.1))
NAMES = pl.LazyFrame({"k": [0, 1, 1, 6, None], "name": ["zero", "one", "uno", "six", "none"]})
k, s, n, x, flag = map(col, ("k", "s", "n", "x", "flag"))


def comes_true(condition):
    """Another thread or process lets go of a table in its own time."""
    for _ in range(300):
        if condition():
            return True
        time.sleep(0.05)
    return False


def _each(*aggregates):
    named = [each.alias(str(at)) for at, each in enumerate(aggregates)]
    return lambda t: t.group_by("k", maintain_order=True).agg(named)


# Every result has one right order.
QUERIES = {
    "counts": _each(pl.len(), n.count(), s.null_count(), n.has_nulls(), x.filter(flag).len(), flag.sum()),
    "sums": _each(n.sum(), x.sum(), col("small").sum(), col("price").sum()),
    "means": _each(*(col(name).mean() for name in ("n", "x", "small", "flag", "day", "at", "price"))),
    "extremes": _each(n.min(), s.max(), col("c").min(), x.nan_max(), flag.any(), flag.all(ignore_nulls=False)),
    "ends": _each(n.first(), s.last(), n.last(ignore_nulls=True), x.filter(n > 100).first()),
    "moments": _each(x.var(), n.std(ddof=0), pl.cov(n, x), pl.corr(n, x), col("same").var()),
    "quantiles": _each(x.median(), x.quantile(0.9, "nearest"), col("day").median(), n.filter(flag).quantile(0.3)),
    "distinct": _each(s.n_unique(), k.n_unique(), pl.struct(s, flag).n_unique(), s.filter(n > 100).n_unique()),
    "top": _each(n.sort(descending=True).head(3)),
    "whole": lambda t: t.select(pl.len(), x.max() - x.min(), n.median(), s.n_unique(), col("day").last()),
    "nothing": lambda t: t.filter(x < 0).select(pl.len(), n.sum(), x.mean(), s.n_unique(), col("day").median()),
    "sql": lambda t: t.sql("SELECT s, SUM(n) AS n, COUNT(*) AS c FROM self GROUP BY s HAVING COUNT(*) > 3 ORDER BY s"),
    "hist": lambda t: t.select(x.hist(bin_count=7, include_breakpoint=True)),
    "edges": lambda t: t.select(x.hist([0.0, 1.0, 2.5, 12.0])),
    "filter": lambda t: t.filter(flag & s.str.ends_with("3")).select("c", y=x / 3),
    "head": lambda t: t.head(150).group_by("c", maintain_order=True).agg(n.sum()),
    "slice": lambda t: t.slice(95, 110),
    "tail": lambda t: t.filter(flag).tail(40),
    "middle": lambda t: t.slice(-210, 20).select(x.sum()),
    "numbered": lambda t: t.with_row_index(offset=5).filter(flag).select("index", "s"),
    "renumbered": lambda t: t.filter(flag).with_row_index().group_by("k", maintain_order=True).agg(col("index").max()),
    "sorted": lambda t: t.sort("s", "k", descending=[True, False], maintain_order=True).select("n", "x"),
    "best": lambda t: t.sort("k", nulls_last=True, maintain_order=True).slice(3, 70).with_columns(x.mean().over("s")),
    "last rows": lambda t: t.unique(["k", "flag"], keep="last", maintain_order=True),
    "singles": lambda t: t.unique("x", keep="none", maintain_order=True).select("x", "s"),
    "join": lambda t: t.join(NAMES, on="k", how="left", maintain_order="left_right").select("name", "x"),
    "nulls": lambda t: t.join(NAMES, on="k", nulls_equal=True).group_by("name").agg(x.sum()).sort("name"),
    "anti": lambda t: t.join(t.filter(n > 100), on="s", how="anti", maintain_order="left").select("s"),
    "own groups": lambda t: t.join(t.group_by("s").agg(m=x.max()), on="s").select((col("m") - x).sum()),
    "subquery": lambda t: t.sql("SELECT x / (SELECT max(x) FROM self) AS y FROM self WHERE flag"),
    "windows": lambda t: t.filter(x > x.mean().over("s")).select(n - n.min(), x.median().over("k", "flag")),
    "concat": lambda t: pl.concat([t, t]).group_by("s", maintain_order=True).agg(n.sum()),
}
