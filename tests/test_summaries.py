"""`value_counts`, `hist`, `describe`, and several aggregates in one `collect_all`."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from oracle import assert_same, check
from polars import col

import gpukit as gk

RANDOM = np.random.default_rng(7)
FRAME = pl.DataFrame(
    {
        "k": RANDOM.geometric(0.4, 900),
        "s": RANDOM.choice(["a", "b", "c"], 900, p=[0.6, 0.3, 0.1]),
        "n": RANDOM.integers(-50, 5000, 900),
        "x": RANDOM.integers(0, 71, 900) / 10,
    }
).with_columns(
    pl.when(col("n") % 7 > 0).then(col("s", "x")).name.keep(),
    day=pl.lit(date(2020, 1, 1)) + pl.duration(days="k"),
    flag=col("n") > 99,
    nothing=pl.lit(None, pl.Float32),
)
NAN, INFINITY = float("nan"), float("inf")


@pytest.mark.parametrize("options", [{}, {"name": "rows"}, {"normalize": True}, {"sort": True}])
def test_value_counts(backend, options):
    run = check(FRAME, lambda t: t.select(col("s").value_counts(**options)).unnest("s"), ordered="sort" in options)
    assert run.bytes_downloaded < 100


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bin_count": 7, "include_category": True, "include_breakpoint": True},
        {"bin_count": 700, "include_breakpoint": True},
        {"bins": [0, 1]},
        {"bins": [0.1, 0.3, 2, 2.5, 6.9], "include_category": True},
        {"bins": list(range(-20, 4000, 3))},
    ],
)
@pytest.mark.parametrize("name", ["n", "x"])
def test_hist(backend, options, name):
    check(FRAME, lambda t: t.filter(col("k") > 1).select(col(name).hist(**options)))


@pytest.mark.parametrize(
    "values", [[], [None], [3.0], [3.0, 3.0], [NAN, 1.0, 2.0], [NAN], [1.0, INFINITY], [-1e308, 1e308]]
)
@pytest.mark.parametrize("options", [{"bin_count": 3}, {"bins": [1, 2, 3]}])
def test_hist_of_odd_values(simulator, values, options):
    frame = pl.DataFrame({"x": values}, {"x": pl.Float64})
    check(frame, lambda t: t.select(col("x").hist(include_breakpoint=True, **options)))


@pytest.mark.parametrize("rows", [900, 0])
def test_describe(backend, rows):
    assert_same(gk.upload(FRAME[:rows]).describe(), FRAME[:rows].describe())
    assert gk.last_run().bytes_downloaded < 4000


def test_describe_with_one_percentile(simulator):
    assert_same(gk.upload(FRAME).describe(percentiles=0.1), FRAME.describe(percentiles=0.1))


def views(table, low):
    kept = table.filter(col("n").is_between(low, 4000))
    return [
        kept.group_by("k", maintain_order=True).len(),
        kept.group_by("s").agg(col("x").mean(), col("n").max()).sort("s"),
        table.group_by(col("n") // 100, maintain_order=True).len(),
        kept.select(pl.len(), col("x").std(), col("n").median()),
        table.group_by(col("n") * 3 + col("k"), maintain_order=True).len(),
        table.filter(col("k") > 6),
    ]


def test_collect_all_gives_each_answer_in_one_run(backend):
    table, before = gk.upload(FRAME), gk.last_run()
    for got, want in zip(pl.collect_all(views(table, 10)), views(FRAME.lazy(), 10), strict=True):
        assert_same(got, want.collect(engine="in-memory"))
    assert before is None or gk.history()[-2] is before
    assert "5 queries share a scan" in gk.last_run().reason


def test_aggregates_in_collect_all_read_each_column_once(backend):
    table = gk.upload(FRAME.select("k", "n"))

    def queries(low):
        kept = table.filter(col("n") > low)
        return [kept.group_by("k").len(), kept.select(col("k").sum()), table.group_by(col("n") // 500).len()]

    pl.collect_all(queries(10))
    assert gk.last_run().bytes_read == 3 * FRAME.height
    assert len(gk.last_run().sources) == 1
    assert pl.collect_all(queries(20))[1].item() == FRAME.filter(col("n") > 20)["k"].sum()
    assert not gk.last_run().timings["compile"]


def test_many_aggregates_in_collect_all(backend):
    table = gk.upload(FRAME)
    frames = pl.collect_all(table.select((col("n") > at).sum()) for at in range(120))
    assert [each.item() for each in frames] == [(FRAME["n"] > at).sum() for at in range(120)]


def test_one_failing_query_fails_collect_all(simulator):
    table = gk.upload(FRAME)
    with pytest.raises(pl.exceptions.InvalidOperationError):
        pl.collect_all([table.select(pl.len(), col("k").sum()), table.select(col("n").cast(pl.Int8).max())])


@pytest.mark.parametrize(
    "part",
    [
        col("s").value_counts(normalize=True).struct.unnest(),
        col("k").value_counts(sort=True).head(3),
        col("x").hist(bin_count=4, include_breakpoint=True).struct.unnest(),
    ],
)
def test_fields_and_slices_of_a_tally(simulator, part):
    check(FRAME, lambda t: t.select(part), ordered=False)
    check(FRAME, lambda t: t.select(part).sort(pl.all()))


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.select(col("k").value_counts().struct.unnest(), rows=pl.len()),
        lambda t: t.filter("flag").select(col("k").unique(), twice=col("k").unique() * 2),
        lambda t: t.group_by("n").len().select(col("len").value_counts().struct.unnest()),
    ],
)
def test_values_in_any_order_stay_beside_each_other_in_a_fallback(simulator, query):
    with gk.Config(strict=False):
        check(FRAME, query, ordered=False)


def test_on_the_cpu_each_value_keeps_its_own_count():
    """Polars' streaming engine pairs them wrongly, about half of the time."""
    with gk.Config(backend="cpu"):
        table = gk.upload(pl.DataFrame({"k": [value for value in range(1, 8) for _ in range(value)]}))
    for _ in range(20):
        tally = table.select(col("k").value_counts().struct.unnest()).collect()
        assert tally["k"].to_list() == tally["count"].to_list()
