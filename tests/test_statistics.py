"""Statistics match Polars, and exact arithmetic where Polars' own would cancel."""

import math
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from oracle import check
from polars import col
from test_aggregates import check_both_ways, numbered, ramp, stats

import gpukit as gk

NAN, INF = math.nan, math.inf
METHODS = ("nearest", "lower", "higher", "midpoint", "linear", "equiprobable")
k, v, a, b = col("k"), col("v"), col("a"), col("b")


def exact_covariance(xs, ys):
    xs, ys = ([Fraction(value) for value in each] for each in (xs, ys))
    return (sum(x * y for x, y in zip(xs, ys, strict=True)) - sum(xs) * sum(ys) / len(xs)) / (len(xs) - 1)


RNG = np.random.default_rng(0)
CLOSE_TOGETHER = {
    "floats far from zero": 1e15 + RNG.random(200) * 10,
    "decimal fractions far from zero": (10**10 + RNG.integers(0, 4, 200)) / 10,
    "neighbouring floats": 1 + RNG.integers(0, 2, 200) * 2.0**-52,
    "one outlier": np.array([1e12, *RNG.random(199)]),
    "tiny": RNG.random(200) * 1e-150,
    "large integers": 2**52 + RNG.integers(-3, 3, 200),
    "integers of wide range": RNG.integers(-(2**53), 2**53, 200),
}


@pytest.mark.parametrize("values", CLOSE_TOGETHER.values(), ids=CLOSE_TOGETHER)
def test_moments_do_not_cancel_even_beside_a_larger_group(backend, values):
    xs, ys = values.tolist(), np.sort(values).tolist()
    frame = pl.DataFrame({"k": [0] * 200 + [1] * 2, "a": [*xs, 0, 2**40], "b": [*ys, 0, 2**40]}, strict=False)
    moments = numbered([a.var(), a.std(), pl.cov(a, b), pl.corr(a, b)])
    _, *got = gk.upload(frame).group_by("k", maintain_order=True).agg(moments).collect().row(0)
    variance, covariance = exact_covariance(xs, xs), exact_covariance(xs, ys)
    wanted = [variance, math.sqrt(variance), covariance, covariance / variance]
    assert got == pytest.approx([float(each) for each in wanted], rel=1e-13, abs=0)


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
def test_moments_of_few_constant_null_or_infinite_values(backend, dtype):
    groups = [[1.0], [0.25] * 3, [None, None], [1, NAN, 3], [INF, 1], [INF], [2, None, 5, 11]]
    frame = pl.DataFrame({"k": range(len(groups)), "a": pl.Series(groups, dtype=pl.List(dtype))}).explode("a")
    frame = frame.with_columns(b=pl.int_range(pl.len()).replace(14, None).cast(dtype))
    spreads = [a.var(), a.std(), a.var(ddof=0), a.std(ddof=2), pl.cov(a, b, ddof=0), pl.cov(a, b), pl.corr(a, b)]
    check_both_ways(frame, *spreads)
    check(frame.clear(), lambda t: t.select(numbered(spreads)))


@pytest.mark.quick
def test_moments_of_integers_booleans_and_decimals(backend):
    money = (v / 4).cast(pl.Decimal(9, 2))
    check_both_ways(ramp(100), v.std(), col("flag").var(), money.std(), pl.corr(v, v % 7), v.filter("flag").var())


@pytest.mark.parametrize("method", METHODS)
def test_quantiles(backend, method):
    shares = (0, 0.1, 0.25, 0.5, 0.9, 1)
    check_both_ways(ramp(103), *(v.quantile(share, method) for share in shares))


@pytest.mark.parametrize(
    "values",
    [
        [1.5, NAN, -INF, INF, -0.0, 7.25],
        pl.Series([0.1, 0.2, 0.7, 3e38, -1, 2], dtype=pl.Float32),
        [2**63 - 1, -(2**63), 2**53 + 1, 0, 5, 6],
        [True, False, True, True, False, False],
        [date(1969, 12, day) for day in (1, 2, 9, 30, 31, 4)],
        [datetime(2020, 1, day) for day in (1, 2, 9, 30, 31, 4)],
        [timedelta(microseconds=count) for count in (-1, -2, 9, 4, 31, 10**12)],
        [time(hour) for hour in (1, 2, 9, 23, 0, 4)],
        [Decimal(text) for text in ("0.01", "-7.50", "3.33", "9.99", "0.00", "1.10")],
    ],
    ids=lambda values: str(pl.Series(values).dtype.base_type()),
)
def test_order_statistics_of_each_dtype(backend, values):
    frame = pl.DataFrame({"k": [1, 1, 1, 1, 2, 2, 1, 3], "v": pl.Series(values).extend_constant(None, 2)})
    check_both_ways(
        frame, v.median(), v.quantile(0.3, "midpoint"), v.quantile(0.8), *stats("n_unique", "first", "last")
    )


def test_null_is_a_distinct_value_and_the_zeros_are_one(backend):
    frame = pl.DataFrame({"k": [1, 1, 1, 1, 2, 2, 3, 3], "v": [0.0, None, -0.0, None, None, None, NAN, -NAN]})
    check_both_ways(frame, v.n_unique(), v.drop_nulls().n_unique(), pl.struct(k, v).n_unique())


def test_aggregates_of_no_rows(backend):
    everything = numbered([*stats("median", "n_unique", "first", "last", "std"), v.top_k(2).implode()])
    check(ramp(0), lambda t: t.select(everything))
    check(ramp(9), lambda t: t.filter(v > 99).select(everything))
    check(ramp(9), lambda t: t.filter(v > 99).group_by("k").agg(everything))


def test_first_and_last(backend):
    skipping = [v.first(ignore_nulls=True), col("s").last(ignore_nulls=True), v.filter(v > 50).first()]
    ends = [*stats("first", "last"), col("s").first(), col("flag").last(), v.filter(v > 999).last()]
    check_both_ways(ramp(104), *ends, *skipping)


@pytest.mark.parametrize("length", [0, 2, 19, 1000])
def test_the_top_of_each_group_comes_sorted_with_nulls_last(backend, length):
    frame, tops = ramp(100).reverse(), {"high": v.top_k(length), "low": col("s").bottom_k(length)}
    got = gk.upload(frame).group_by("k", maintain_order=True).agg(**tops).head(4).collect()
    high, low = v.sort(descending=True, nulls_last=True), col("s").sort(nulls_last=True)
    assert got.equals(
        frame.group_by("k", maintain_order=True).agg(high=high.head(length), low=low.head(length)).head(4)
    )


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["3", "1", "2"]), pl.Int128, pl.Decimal(9, 2), pl.Float32])
def test_lists_keep_their_dtype(simulator, dtype):
    frame = pl.DataFrame({"k": [1, 1, 1, 2], "v": pl.Series(["1", "3", "2", None]).cast(dtype)})
    check(frame, lambda t: t.group_by("k", maintain_order=True).agg(v.sort(descending=True).head(2)))


def test_statistics_from_sql(backend):
    columns = "count(DISTINCT v) a, median(v) b, stddev(v) c, quantile_disc(v, 0.3) d, corr(v, v % 7) e, first(s) f"
    check(ramp(100), lambda t: t.sql(f"SELECT k, {columns} FROM self GROUP BY k ORDER BY k"))


def test_aggregates_of_the_top_of_each_group(simulator):
    top = v.top_k(3)
    tops = numbered([top.sum(), top.mean(), top.min(), top.sort(), v.filter(pl.lit(True)).sum()])
    check(ramp(30), lambda t: t.group_by("k").agg(tops), ordered=False)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32, pl.Duration("ns")])
def test_nulls_do_not_move_a_quantile_that_falls_next_to_a_value(simulator, dtype, parts):
    """50 * 0.58 is just under 29, 50 * 0.14 just over 7, and 50 * 0.29 just under 14.5."""
    frame = pl.select(k=1, v=pl.when(pl.int_range(351) < 51).then(pl.int_range(351) ** 3).cast(dtype))
    quantiles = numbered(v.quantile(share, method) for share in (0.58, 0.14, 0.29, 0.3) for method in METHODS)
    with gk.Config(devices=[each for each in gk.devices() if each.backend == "simulator"] * parts):
        check(frame, lambda t: t.group_by("k").agg(quantiles), exact=True)
