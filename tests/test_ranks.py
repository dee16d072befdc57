"""Quantiles, tops and distinct counts of large groups, which are found without sorting all rows."""

import numpy as np
import polars as pl
import pytest
from oracle import check
from polars import col
from test_aggregates import numbered

import gpukit as gk
from gpukit.kernels import distinct

ROWS, v = 3000, col("v")
RNG = np.random.default_rng(7)
VALUES = {
    "wide floats": np.append(RNG.lognormal(0, 30, ROWS - 4) * RNG.choice([-1, 1], ROWS - 4), [np.nan, np.inf, 0, -0.0]),
    "Float32": RNG.normal(size=ROWS).astype("f4"),
    "ties": RNG.integers(-2, 3, ROWS),
    "ascending": np.arange(ROWS) * 1_000_003,
    "one bit": RNG.random(ROWS) < 0.5,
    "close beside an outlier": np.append(2**52 + RNG.integers(0, 99, ROWS - 1), -(2**52)),
}
each_kind = pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
pytestmark = pytest.mark.usefixtures("many_groups")


def table(values):
    """Group 0 has most rows, 2 has none, 3 only nulls and 4 one row."""
    row = pl.int_range(ROWS)
    k = pl.when(row == 50).then(4).when(row % 100 == 7).then(3).otherwise((row % 5 == 0).cast(pl.Int32))
    return pl.select(k=k, v=pl.when(row % 100 != 7, row % 11 != 3).then(pl.Series(values)), row=row)


def sorts(run):
    return any("move_rows" in source for source in run.sources)


@each_kind
def test_quantiles_need_no_sort(backend, values):
    quantiles = numbered([v.median(), v.quantile(0), v.quantile(1), v.quantile(0.31, "linear")])
    frame = table(values)
    assert not sorts(check(frame, lambda t: t.select(quantiles), exact=True))
    by_k = check(frame, lambda t: t.filter(col("k") < 2).group_by(col("k") == 0).agg(quantiles), ordered=False)
    assert not sorts(by_k)


@pytest.mark.parametrize("strategy", ["auto", "hash"])
def test_quantiles_of_empty_and_small_groups_beside_a_large_one(backend, strategy):
    with gk.Config(strategy=strategy):
        run = check(table(VALUES["ties"]), lambda t: t.group_by("k").agg(v.median()), ordered=False)
    assert not sorts(run)


def test_interpolated_deciles_need_no_sort(backend):
    deciles = numbered([v.quantile(at / 10, "linear") for at in range(1, 10)])
    assert not sorts(check(table(VALUES["Float32"]), lambda t: t.select(deciles)))


FEW_VALUES = {
    "small": RNG.integers(-2, 30, ROWS),
    "sparse": RNG.choice([-(2**63), -1, 0, 2**40, 2**63 - 1], ROWS),
    "floats": RNG.choice([np.nan, -np.nan, np.inf, 0.0, -0.0, np.pi, 1e-310], ROWS),
    "text": RNG.choice(["", "a", "b"], ROWS),
    "one": np.full(ROWS, 7),
}
DISTINCT = numbered([v.n_unique(), v.drop_nulls().n_unique(), pl.struct(v, col("row") % 2).n_unique()])


@pytest.mark.parametrize("values", FEW_VALUES.values(), ids=FEW_VALUES)
def test_few_distinct_values_need_no_sort(backend, values):
    frame = table(values)
    assert not sorts(check(frame, lambda t: t.select(DISTINCT)))
    assert not sorts(check(frame, lambda t: t.filter(col("row") > 9).group_by("k").agg(DISTINCT), ordered=False))


@pytest.mark.parametrize("strategy", ["hash", "sort"])
@pytest.mark.parametrize("kind", ["small", "sparse"])
def test_few_distinct_values_under_other_keys(simulator, strategy, kind):
    with gk.Config(strategy=strategy):
        check(table(FEW_VALUES[kind]), lambda t: t.group_by("k").agg(DISTINCT), ordered=False)


def test_distinct_values_of_no_rows_with_32_bit_integers_only(narrow):
    check(table(FEW_VALUES["sparse"]), lambda t: t.select(v.n_unique(), none=v.filter(v == 3).n_unique()))


@pytest.mark.parametrize("estimate", [1, ROWS])
def test_many_distinct_values_are_sorted_whatever_the_estimate(backend, monkeypatch, estimate):
    monkeypatch.setattr(distinct, "estimate_distinct", lambda *_: estimate)
    assert sorts(check(table(VALUES["wide floats"]), lambda t: t.group_by("k").agg(v.n_unique()), ordered=False))


def test_a_quantile_of_no_rows_is_null(backend):
    check(table(VALUES["ties"]), lambda t: t.filter(v > 9).select(v.median()))


def test_the_few_rows_that_a_filter_keeps_are_sorted_instead(simulator):
    assert sorts(check(table(VALUES["wide floats"]), lambda t: t.filter(col("row") < 99).select(v.median())))


@pytest.mark.parametrize("limit", [600_000, 1_500_000])
def test_a_quantile_needs_no_more_room_than_its_sort(simulator, own_memory, limit):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"k": rng.integers(0, 1000, 70_000), "v": rng.integers(0, 1000, 70_000)})
    with gk.Config(memory_limit=limit):
        check(frame, lambda t: t.filter(v < 100).group_by("k").agg(v.median()), ordered=False)


def test_quantiles_with_32_bit_integers_only(narrow):
    check(table(VALUES["close beside an outlier"]), lambda t: t.group_by("k").agg(v.quantile(0.4)), ordered=False)


def test_more_counters_than_workgroup_memory_holds(backend):
    rng = np.random.default_rng(1)
    frame = pl.DataFrame({"k": rng.integers(0, 1000, 70_000), "v": rng.integers(0, 1000, 70_000)})
    assert not sorts(check(frame, lambda t: t.group_by("k").agg(v.median()), ordered=False))


@each_kind
@pytest.mark.parametrize("length", [1, 3, 40])
def test_tops(backend, values, length):
    frame = table(values)
    got = gk.upload(frame).group_by("k").agg(high=v.top_k(length), low=v.bottom_k(length)).collect()
    high, low = v.sort(descending=True, nulls_last=True), v.sort(nulls_last=True)
    assert got.sort("k").equals(frame.group_by("k").agg(high=high.head(length), low=low.head(length)).sort("k"))
