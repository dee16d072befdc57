"""Any keys form Polars' groups, under each strategy that can apply."""

import math
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from oracle import assert_same, check
from polars import col

import gpukit as gk
from gpukit.kernels import hashing
from gpukit.query.plans import groups
from gpukit.table import arrow

NAN, INF = math.nan, math.inf
I64_MIN, I64_MAX = -(2**63), 2**63 - 1
k, v = col("k"), col("v")


@pytest.fixture(params=["auto", "hash", "sort"])
def strategy(request, backend):
    with gk.Config(strategy=request.param):
        yield request.param


def summed(table, *keys):
    return table.group_by(keys or "k", maintain_order=True).agg(v.sum(), pl.len())


def with_values(**keys):
    return pl.DataFrame(keys).with_columns(v=pl.int_range(pl.len()) ** 2)


def sparse(rows, groups, seed=0):
    rng = np.random.default_rng(seed)
    return with_values(k=rng.integers(I64_MIN, I64_MAX, groups)[rng.integers(0, groups, rows)])


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_many_text_keys_beside_a_null_one(strategy, many_groups, monkeypatch, dtype):
    monkeypatch.setattr(arrow, "_GATHER_ROWS", 8)
    frame = with_values(k=pl.Series([*map(str, range(20)), None, "7"], dtype=dtype))
    for rows in (v >= 0, k.is_not_null(), v != 9):
        check(frame, lambda t, rows=rows: t.filter(rows).group_by("k").agg(v.sum()), ordered=False)


@pytest.mark.quick
def test_no_64_bit_key_marks_a_free_slot(strategy):
    run = check(with_values(k=[I64_MIN, I64_MAX, 0, -1, 2**32, 2**33, 2**32, None, 0, None]), summed)
    assert run.strategy == strategy.replace("auto", "hash")


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
@pytest.mark.parametrize("zeros", [[0.0, -0.0], [-0.0, 0.0]], ids=str)
def test_zeros_are_one_key_and_so_are_nans(strategy, dtype, zeros):
    keys = pl.Series([*zeros, NAN, -NAN, INF, -INF, None, 1e-45, -1.5], dtype=dtype)
    check(with_values(k=keys), summed, exact=True)


def test_six_keys_with_nulls_and_a_group_for_nearly_each_row(strategy):
    rng = np.random.default_rng(1)
    numbers = {name: rng.integers(0, high, 700) for name, high in zip("abcde", (3, 10**6, 2**62, 9, 70), strict=True)}
    frame = pl.DataFrame(numbers).with_columns(col("b").cast(pl.String), col("d").replace(3, None), f=col("e") / 7)
    frame = pl.concat([frame, frame.head(40)]).with_row_index("v")
    check(frame, lambda t: summed(t.filter(v != 5), *"abcdef"))


@pytest.mark.parametrize("rows", [0, 1])
def test_tiny_tables_and_filters_that_keep_nothing(strategy, rows):
    check(sparse(rows, 3), summed)
    check(sparse(9, 3), lambda t: summed(t.filter(v < 0)))


def test_keys_alone(strategy):
    check(sparse(50, 9), lambda t: t.group_by("k").agg(), ordered=False)


@pytest.mark.parametrize(
    ("rows", "count", "chosen"), [(40_000, 300, "hash"), (40_000, 10**6, "sort")], ids=["few", "nearly all"]
)
def test_an_estimate_chooses_the_strategy(backend, rows, count, chosen):
    frame = sparse(rows, count).with_columns(k // 2**24)
    run = check(frame, lambda t: t.group_by("k").agg(v.sum()), ordered=False)
    estimate = int(run.reason.split("about ")[1].split()[0].replace(",", ""))
    assert (run.strategy, estimate) == (chosen, pytest.approx(frame["k"].n_unique(), rel=0.1))


@pytest.mark.parametrize("estimate", [0, 10, 10**5])
def test_a_wrong_estimate_costs_only_time(backend, many_groups, monkeypatch, estimate):
    monkeypatch.setattr(groups, "estimate_distinct", lambda *_: estimate)
    with gk.Config(strategy="hash"):
        check(sparse(3000, 2000), summed)


@pytest.mark.parametrize("placed", ["single_pass", "multi_pass"])
def test_common_keys_among_many(backend, placed):
    rng = np.random.default_rng(2)
    keys = np.where(rng.random(30_000) < 0.42, 77, rng.integers(0, 100_000, 30_000))
    frame = with_values(k=keys).with_columns(f=rng.normal(size=30_000))
    with gk.Config(strategy=placed):
        check(frame, lambda t: t.group_by("k").agg(v.sum(), col("f").max(), low=(-v).min()), ordered=False)


def test_states_that_overfill_workgroup_memory_take_several_passes(device):
    count = device.capabilities.workgroup_bytes // 12
    frame = with_values(k=np.arange(2 * count) % count).with_columns(v=v % 70_000)
    run = check(frame, lambda t: t.group_by("k").agg(v.sum(), low=v.min(), high=v.max()), ordered=False)
    assert (run.strategy, "2 passes" in run.reason) == ("histogram", True)


@pytest.mark.parametrize("forced", ["hash", "sort"])
def test_a_strategy_for_keys_refuses_a_query_without_any(simulator, forced):
    with gk.Config(strategy=forced), pytest.raises(gk.UnsupportedError, match="the query has no keys"):
        gk.upload(sparse(9, 3)).select(v.sum()).collect()


def test_a_bin_for_each_key_is_refused_for_sparse_keys(simulator):
    with gk.Config(strategy="single_pass"), pytest.raises(gk.UnsupportedError, match="too many to give each a bin"):
        summed(gk.upload(sparse(9, 3))).collect()


@pytest.mark.parametrize("keep", ["first", "last", "none"])
def test_unique_keeps_whole_rows(strategy, keep):
    frame = sparse(60, 30).with_columns(s=pl.when(v % 3 > 0).then(v.cast(pl.String)), flag=v % 2 == 0)
    check(frame, lambda t: t.unique("k", keep=keep, maintain_order=True))
    check(frame, lambda t: t.unique("k", keep=keep), ordered=False)


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.select("k", odd=v % 2).unique(maintain_order=True).head(7),
        lambda t: t.select(k.unique(maintain_order=True)),
        lambda t: t.select(k.filter(v > 99).unique().sort()),
        lambda t: t.sql("SELECT DISTINCT k FROM self"),
    ],
)
def test_ways_to_say_unique(backend, query):
    assert check(sparse(60, 30), query).strategy == "hash"


def test_a_long_text_result_is_gathered_in_chunks(simulator, monkeypatch):
    monkeypatch.setattr("gpukit.table.arrow._GATHER_ROWS", 24)
    frame = pl.select(k=pl.when(pl.int_range(200) % 9 > 0).then(pl.int_range(200).cast(pl.String)))
    assert_same(gk.upload(frame).collect(), frame)


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [1, 2], [0, 2, 1, 3], [0, 1, 1, 3], [3, 2, 1, 0]])
def test_text_whose_codes_are_consecutive_or_only_end_so(simulator, rows):
    frame = pl.DataFrame({"s": ["a", "b", "c", "d", *("abcd"[row] for row in rows)]})
    check(frame, lambda t: t.tail(len(rows)))


@pytest.mark.parametrize("strategy", ["single_pass", "hash"])
def test_bins_that_outgrow_the_cache_are_filled_a_range_at_a_time(device, monkeypatch, strategy):
    small = replace(device.capabilities, cache_bytes=80_000, workgroup_bytes=16 << 10)
    monkeypatch.setattr(device, "capabilities", small)
    monkeypatch.setattr("gpukit.query.plans.strategy._PARTIALS_BYTES", 0)
    row = pl.int_range(100_000)
    frame = pl.select(k=pl.when(row % 3 > 0).then(row * 7919 % 10_007).otherwise(5), v=row % 1000 - 500)
    with gk.Config(strategy=strategy):
        run = check(frame, lambda t: t.filter(col("v") != 0).group_by("k").agg(col("v").mean()), ordered=False)
    assert any("bin_span" in source for source in run.sources)


@pytest.mark.parametrize("features", [("int64", "atomic64"), ()], ids=["wide cells", "narrow cells"])
@pytest.mark.parametrize("segment_bytes", [1 << 15, 1 << 20])
def test_keys_that_a_sample_missed(keep_only, many_groups, monkeypatch, features, segment_bytes):
    device = keep_only(*features)
    monkeypatch.setattr(hashing, "_MANY_ROWS", 0)
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, max_binding_bytes=segment_bytes))
    row = pl.int_range(20_001)
    frame = pl.select(k=pl.when(row % 100 == 1).then(row).otherwise(row % 50).hash())
    with patch.object(hashing, "project_one", wraps=hashing.project_one) as copying:
        check(frame, lambda t: t.filter(col("k") % 5 > 0).group_by("k").len(), ordered=False)
    copying.assert_called_once()


@pytest.mark.parametrize("rows", [20_003, 70_001])
def test_sorted_keys_in_bins_that_outgrow_workgroup_memory(device, monkeypatch, rows):
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, concurrent_threads=2048))
    frame = pl.select(k=pl.int_range(rows) // 300 * 999, v=pl.int_range(rows) % 1000 - 500)
    with gk.Config(strategy="single_pass"):
        check(frame, lambda t: t.group_by("k").agg(col("v").sum(), top=col("v").max()), ordered=False)
