"""Aggregates that are used per row."""

import numpy as np
import polars as pl
import pytest
from oracle import check
from polars import col

import gpukit as gk

RANDOM = np.random.default_rng(6)
FRAME = pl.DataFrame(
    {
        "k": RANDOM.integers(0, 6, 500),
        "wide": RANDOM.integers(0, 9, 500) * 10**15,
        "s": RANDOM.choice(["a", "b", "c"], 500),
        "n": RANDOM.integers(1, 50, 500),
        "x": RANDOM.random(500) * 49,
    }
).with_columns(pl.when(col("n") % 7 > 0).then(col("k", "x")).name.keep())
k, n, x = col("k"), col("n"), col("x")

QUERIES = {
    "centred": lambda t: t.select(x - x.mean(), n),
    "standardised in groups": lambda t: t.with_columns(((x - x.mean()) / x.std()).over("k")),
    "several partitions": lambda t: t.select(a=n.sum().over("k"), b=pl.len().over("s", "wide"), c=n.max().over(n // 9)),
    "ranked values": lambda t: t.select(a=x.median().over("s"), b=n.n_unique().over("k"), c=col("s").last().over("k")),
    "beside unused bins": lambda t: t.filter(k > 0).select(
        a=(n > 90).min().over(k * 3), b=(n > 90).min().over("wide"), c=col("s").min().over(k * 3).str.contains("a")
    ),
    "beside rows": lambda t: t.select("k", total=n.sum()),
    "in a filter": lambda t: t.filter(k > 1).filter(x > x.mean().over("s")).filter(n < n.max()),
    "in an aggregate": lambda t: t.select((x - x.mean()).abs().mean(), n.filter(n > n.mean()).len()),
    "in a group": lambda t: t.group_by("k", maintain_order=True).agg((n - n.min()).sum(), x.filter(n == n.max()).min()),
    "nested": lambda t: t.select((n - n.min().over("s")).sum().over("k")),
    "of a window": lambda t: t.with_columns(d=n - n.min().over("k")).with_columns(col("d").max().over("k")),
    "as a key": lambda t: t.group_by(n > n.mean(), maintain_order=True).len(),
    "after a sort": lambda t: t.sort("n", "x", maintain_order=True).with_columns(x.first().over("k")),
    "after a sort, in a filter": lambda t: t.sort("n", maintain_order=True).filter(x == x.last().over("s")),
    "after a slice": lambda t: t.slice(10, 50).with_columns(n.sum().over("k")),
    "after a filter and a slice": lambda t: t.filter(k > 0).head(60).filter(n > n.mean()),
    "before a slice": lambda t: t.with_columns(n.sum().over("k")).head(7),
    "of no rows": lambda t: t.filter(n < 0).with_columns(x - x.mean(), n.max().over("wide")),
    "filling nulls": lambda t: t.select(x.fill_null(strategy="mean"), k.fill_null(strategy="max").over("s")),
    "slices of columns": lambda t: t.select(n.head(9).sum(), (x * 2).last(), k.slice(-30, 7).max()),
    "open slices": lambda t: t.select(n.slice(9).sum(), k.slice(-30).sum()),
    "the ends of filtered rows": lambda t: t.filter(n > 30).select(x.fill_null(0).first(), (n + k).last(), k.sum()),
    "the ends of no rows": lambda t: t.filter(n < 0).select(x.fill_null(0).first(), k.sum()),
    "the ends of groups": lambda t: t.group_by("s", maintain_order=True).agg(n.head(1).sum(), x.tail(1).max()),
    "SQL": lambda t: t.sql("SELECT n, SUM(n) OVER (PARTITION BY k) AS a, AVG(x) OVER () AS b FROM self"),
}


@pytest.mark.parametrize("name", QUERIES)
def test_windows(backend, name):
    check(FRAME, QUERIES[name])


def test_division_rounds_as_in_polars(backend):
    shares = [x / x.max(), n / n.sum(), x // x.min(), x % n.max(), (x / x.max()).over("k"), x / x.max().over("s")]
    shares += [x + n.sum() / 49, (n.sum() / 49).over("k")]
    check(FRAME, lambda t: t.select(each.alias(str(at)) for at, each in enumerate(shares)), exact=True)


def test_a_column_of_one_value_divides_as_a_scalar(backend):
    top = col("top")
    shares = {"a": x / top, "b": x % (top - 7), "c": top / 49, "d": top / x, "e": top / (top + 3)}
    check(FRAME, lambda t: t.with_columns(top=x.max()).select(**shares), exact=True)
    check(FRAME, lambda t: t.with_columns(top=x.max()).head(300).filter(k > 0).select(**shares), exact=True)


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.with_columns(w=49.0).group_by("x").agg(share=x.max() / col("w").first()),
        lambda t: t.with_columns(w=49.0).unique("x").select(x / col("w")),
        lambda t: pl.concat([t.with_columns(w=49.0), t.filter(k > 0).with_columns(w=49.0)]).select(x / col("w")),
        lambda t: t.join(t.select("k").unique().with_columns(w=49.0), on="k").select(x / col("w")),
        lambda t: t.sql("SELECT x, MAX(x) / (SELECT SUM(n) FROM self) AS share FROM self GROUP BY x"),
    ],
)
def test_one_value_stays_a_scalar_through_groups_concats_and_joins(simulator, query):
    check(FRAME, query, ordered=False, exact=True)


@pytest.mark.parametrize(
    "expression", [n.first().over("k", order_by="x"), n.cum_sum().over("k"), n.sum().over("k", mapping_strategy="join")]
)
def test_other_windows_fall_back(simulator, expression):
    with gk.Config(strict=False):
        assert check(FRAME, lambda t: t.with_columns(expression)).fallbacks


def test_a_partition_by_an_aggregate_raises_within_groups(simulator):
    with gk.Config(strict=False), pytest.raises(pl.exceptions.InvalidOperationError):
        gk.upload(FRAME).select(x.sum().over(x > x.mean()).over("k")).collect()


def test_too_many_partitions_fall_back(simulator):
    with gk.Config(strict=False):
        run = check(FRAME, lambda t: t.select(pl.len().over(n % at).alias(str(at)) for at in range(2, 200)))
    assert "more than 64" in run.fallbacks[0]
