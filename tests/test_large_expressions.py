"""Deep and wide expressions run, or fall back with a reason."""

import operator
from functools import reduce

import polars as pl
import pytest
from oracle import check

import gpukit as gk

FRAME = pl.select(x=pl.int_range(500) * 1_000_003, f=pl.int_range(500) / 7).with_columns(s=pl.col("x").cast(str))
x, f, s = map(pl.col, FRAME.columns)


def doubled(table):
    """As a tree, its expression has 2 ** 60 leaves."""
    for _ in range(60):
        table = table.with_columns(x + x * x)
    return table


def renumbered(table):
    """Each round needs the rows of the one before."""
    for n in range(400):
        table = table.filter(x + f != n).drop("f").with_row_index("f")
    return table


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        (lambda t: t.filter(reduce(operator.or_, (x == n for n in range(1000)))), "deep"),
        (lambda t: t.select(reduce(lambda rest, n: pl.when(x == n).then(n).otherwise(rest), range(200), x)), "deep"),
        (lambda t: t.select(pl.sum_horizontal(x * n for n in range(1000))), "literals"),
        (lambda t: t.select(reduce(lambda e, _: e.sin(), range(100), f)), "too many to compile"),
        (renumbered, "passes"),
    ],
)
def test_too_large_for_a_kernel(simulator, query, reason):
    with gk.Config(strict=False):
        assert reason in " ".join(check(FRAME, query).fallbacks)


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.filter(reduce(operator.or_, (x == n * 1_000_003 for n in range(100)))),
        lambda t: t.filter(x.is_in(pl.int_range(0, 7_000_000, 7, eager=True).implode())),
        lambda t: t.filter(s.is_in([str(n) for n in range(100_000)])),
        doubled,
        lambda t: doubled(t.with_columns(x=pl.lit(3, pl.Int64))),
    ],
)
def test_large_and_on_the_device(backend, query):
    check(FRAME, query)


@pytest.mark.parametrize("query", [doubled, lambda t: doubled(t.group_by(x % 3).agg(f.max())).sort("f")])
def test_large_and_handed_back_to_polars(query):
    with gk.Config(devices=[each for each in gk.devices() if each.backend == "cpu"] * 2, strict=True):
        check(FRAME, query)
