"""Sorting rows, and keeping a large aggregated result on the device for the steps that follow."""

import math

import numpy as np
import polars as pl
import pytest
from oracle import check
from polars import col
from test_aggregates import ramp

import gpukit as gk

k, v = col("k"), col("v")


@pytest.mark.parametrize("rows", [1, 257, 20_011], ids=["one row", "a tile and one", "many tiles"])
def test_a_sort_is_stable(backend, rows):
    frame = pl.DataFrame({"k": np.random.default_rng(0).integers(-500, 500, rows)}).with_row_index()
    assert check(frame, lambda t: t.sort("k", maintain_order=True)).strategy == "sort"


def test_a_sort_that_fills_the_device(device):
    rng, rows = np.random.default_rng(1), 5 * device.capabilities.concurrent_threads + 3
    frame = pl.DataFrame({"k": rng.integers(0, 2**35, rows), "v": rng.integers(0, 9, rows)})
    check(frame, lambda t: t.sort("v", "k"))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("nulls_last", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        pl.Series([0.0, math.nan, -0.0, -math.inf, None, -math.nan, 1e-45, -1.5, 0.0], dtype=pl.Float32),
        pl.Series([2**63 - 1, None, -(2**63), 0, None, -1]),
        pl.Series(["b", None, "é", "", "Z", "b"], dtype=pl.Categorical),
        pl.Series(["b", None, "a", "c"], dtype=pl.Enum(["c", "a", "b"])),
        pl.Series([True, None, False, True]),
    ],
    ids=lambda values: str(values.dtype.base_type()),
)
def test_the_order_of_values(backend, values, descending, nulls_last):
    options = {"descending": descending, "nulls_last": nulls_last, "maintain_order": True}
    check(pl.DataFrame({"k": values}).with_row_index(), lambda t: t.sort("k", **options), exact=True)


@pytest.mark.quick
@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.filter("flag").sort("s", -v, "k", descending=[True, False, False], maintain_order=True),
        lambda t: t.sort("k", maintain_order=True).tail(7),
        lambda t: t.sort("k", maintain_order=True).slice(17, 9).filter("flag").with_columns(v * 2),
        lambda t: t.sort("v", maintain_order=True, descending=True).group_by("k", maintain_order=True).first(),
        lambda t: t.filter(v > 999).sort("v"),
        lambda t: t.select(v.sort(descending=True)),
        lambda t: t.sql("SELECT k, v FROM self ORDER BY v DESC NULLS LAST LIMIT 3"),
    ],
)
def test_steps_around_a_sort(backend, query):
    check(ramp(100), query)


def test_columns_on_the_host_are_sorted_too(simulator):
    frame = ramp(100).with_columns(host=pl.concat_list(k, v))
    check(frame, lambda t: t.sort("k", maintain_order=True).head(30).filter("flag"))


@pytest.mark.parametrize("length", [1, 10])
@pytest.mark.parametrize("key", ["x", "ties"])
def test_the_top_rows_are_selected_before_they_are_sorted(backend, many_groups, key, length):
    rng = np.random.default_rng(2)
    frame = pl.DataFrame({"x": rng.normal(size=3000), "ties": rng.integers(0, 3, 3000)}).with_row_index()
    run = check(frame, lambda t: t.filter(col("x") < 2).sort(key, descending=True, maintain_order=True).head(length))
    assert run.bytes_downloaded < 100_000


@pytest.mark.parametrize(
    "finish",
    [
        lambda groups: groups.sort("total", "k", descending=True).head(5),
        lambda groups: groups.filter(col("range") > 39_990, col("len") > 1).sort("k"),
        lambda groups: groups.top_k(3, by=["total", "k"]).sort("k"),
        lambda groups: groups.select(col("total").max(), pl.len()),
        lambda groups: groups.group_by("len").agg(col("range").sum()).sort("len"),
    ],
    ids=["sort and head", "having", "top_k", "totals", "groups of groups"],
)
def test_only_the_answer_is_downloaded_from_many_groups(backend, finish):
    frame = pl.DataFrame({"k": np.random.default_rng(3).integers(0, 50_000, 40_000), "v": range(40_000)})
    run = check(frame, lambda t: finish(t.group_by("k").agg(pl.len(), total=v.sum(), range=v.max() - v.min())))
    assert run.bytes_downloaded < 5000


def test_polars_finishes_many_groups_where_the_device_cannot(simulator, many_groups):
    run = check(ramp(100), lambda t: t.group_by("k").agg(v.sum()).filter(v.hash() > 0).sort("k"))
    assert run.fallbacks == ()


def test_the_reason_tells_of_each_step(simulator, many_groups):
    run = check(ramp(100), lambda t: t.group_by("k").agg(v.median()).sort("v").head(2))
    assert run.strategy == "histogram"
    assert "if the groups have few rows; then the rows' keys go through a radix sort" in run.reason
    assert run.rows == 100


def test_a_strict_cast_of_many_groups_fails_as_in_polars(simulator, many_groups):
    query = gk.upload(ramp(100)).group_by("k").agg(v.sum().cast(pl.Int8)).sort("v")
    with pytest.raises(pl.exceptions.InvalidOperationError, match="conversion from `i64` to `i8` failed"):
        query.collect()
