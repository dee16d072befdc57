"""Float sums are accurate to the last place, and the same on every run."""

import math

import numpy as np
import polars as pl
import pytest
from polars import col

import gpukit as gk

v = col("v")


def float_groups():
    rng = np.random.default_rng(0)
    spread = rng.normal(size=500) * 10.0 ** rng.integers(-8, 8, 500)
    return {
        "ordinary": [rng.random(1000), rng.normal(size=1000)],
        "scaled": [rng.integers(0, 10_000, 1000) / 100, np.full(1000, 0.1)],
        "cancelling": [np.array([1e8, 0.1, -1e8] * 100), spread],
        "huge beside tiny": [rng.random(300) * 1e300, rng.random(300) * 1e-300, np.full(300, 5e-324), rng.random(300)],
    }


def as_frame(groups):
    return pl.concat(pl.DataFrame({"k": number, "v": values}) for number, values in enumerate(groups))


def sums(table, expr=v):
    return table.group_by("k", maintain_order=True).agg(expr.sum()).collect()["v"].to_list()


@pytest.mark.parametrize("name", float_groups())
def test_sums_are_right_to_the_last_place(backend, name):
    groups = float_groups()[name]
    frame = as_frame(groups)
    table = gk.upload(frame)
    assert sums(table) == pytest.approx([math.fsum(values) for values in groups], rel=2**-51, abs=0)
    assert table.select(v.sum()).collect().item() == pytest.approx(math.fsum(frame["v"]), rel=2**-51, abs=0)


@pytest.mark.parametrize("strategy", ["single_pass", "multi_pass", "histogram", "hash", "sort"])
def test_computed_sums_of_any_size_have_the_same_bits_in_any_order(backend, many_groups, strategy):
    groups = [*float_groups()["huge beside tiny"], [math.inf, 1.0], [math.nan, 1e300], [math.inf, -math.inf]]
    frame = as_frame(groups)
    shuffled = frame.sample(fraction=1, shuffle=True, seed=1).sort("k", maintain_order=True)
    with gk.Config(strategy=strategy):
        table = gk.upload(frame)
        first, again, reordered = sums(table, v * 3), sums(table, v * 3), sums(gk.upload(shuffled), v * 3)
    assert str(first) == str(again) == str(reordered)
    exact = [*(math.fsum(values * 3) for values in groups[:4]), math.inf, math.nan, math.nan]
    assert first == pytest.approx(exact, rel=2**-51, abs=0, nan_ok=True)


def test_a_float32_sum_does_not_drift(backend):
    values = np.full(100_000, 0.1, np.float32)
    result = gk.upload(pl.DataFrame({"v": values})).select(sum=v.sum(), mean=v.mean()).collect()
    assert result.dtypes == [pl.Float32] * 2
    assert result.row(0) == (np.float32(math.fsum(values.tolist())), np.float32(0.1))


def test_a_small_float32_group_beside_a_large_one(backend):
    groups = [(np.random.default_rng(1).random(300) * scale).astype(np.float32) for scale in (1e35, 1e-35)]
    assert sums(gk.upload(as_frame(groups))) == [np.float32(math.fsum(values.tolist())) for values in groups]
