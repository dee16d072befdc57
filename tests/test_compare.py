from dataclasses import replace

import polars as pl
import pytest
from oracle import assert_same
from polars import col

import gpukit as gk
from gpukit.query.resident.source import Source

FRAME = pl.select(key=pl.int_range(500) % 7, x=pl.int_range(500) / 3, unused=pl.int_range(500) ** 4)


def by_key(table):
    return table.filter(col("x") > 9).group_by("key").agg(col("x").sum())


@pytest.mark.quick
def test_both_sides_are_timed_warm_and_checked(backend):
    both = gk.compare(by_key(gk.upload(FRAME)))
    assert_same(both.result, by_key(FRAME), ordered=False)
    assert both.agrees
    assert (both.run.backend, both.run.fallbacks) == (backend, ())
    assert gk.last_run().strategy == both.run.strategy
    assert not both.counts_compile
    assert not both.counts_upload
    assert both.ratio == both.cpu_seconds / both.seconds
    assert both.emulated == next(device.emulated for device in gk.devices() if device.backend == backend)


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.select(pl.len()),
        lambda t: t.head(40).filter(col("key") == 3),
        lambda t: t.sort("x", descending=True).head(3),
        lambda t: t.join(t.group_by("key").agg(most=col("x").max()), on="key").filter(col("x") < col("most") - 9),
        lambda t: t.filter(col("key").map_batches(lambda key: key > 2, pl.Boolean, is_elementwise=True)),
        lambda t: t.group_by("key").agg("x"),
        lambda t: t.select(col("x").cast(pl.Float32).sum(), nan=(col("x") * float("nan")).max()),
    ],
)
def test_any_query_can_be_compared(simulator, query):
    with gk.Config(strict=False):
        assert gk.compare(query(gk.upload(FRAME))).difference is None


def test_only_the_columns_read_are_downloaded_and_only_once(simulator):
    query, before = by_key(gk.upload(FRAME)), gk.transfers()
    gk.compare(query)
    assert (gk.transfers() - before).bytes_downloaded < FRAME.estimated_size()


def test_the_table_is_as_before_afterwards(simulator):
    query = by_key(gk.upload(FRAME))
    gk.compare(query)
    with pytest.raises(gk.UnsupportedError):
        query.collect(engine="streaming")


@pytest.mark.parametrize(
    ("spoil", "difference"),
    [
        (lambda frame: frame.with_columns(col("x") * 1.000001), "values of 'x'"),
        (lambda frame: frame.head(2), "gpukit has 2 rows, and Polars has 7"),
        (lambda frame: frame.cast({"key": pl.Int8}), "columns are"),
    ],
)
def test_a_wrong_answer_is_caught(simulator, monkeypatch, spoil, difference):
    def faulty(source, plan, recorder, run=Source.run):
        frame = run(source, plan, recorder)
        return spoil(frame) if frame.height == 7 else frame

    monkeypatch.setattr(Source, "run", faulty)
    both = gk.compare(by_key(gk.upload(FRAME)))
    assert not both.agrees
    assert difference in repr(both)


def test_the_upload_counts_for_a_frame_that_was_never_uploaded(simulator):
    both = gk.compare(by_key(FRAME.lazy()))
    assert both.agrees
    assert "Upload is counted" in both.verdict


def test_only_hardware_claims_a_speed_up(simulator):
    both = gk.compare(by_key(gk.upload(FRAME)))
    assert "says nothing about a GPU" in both.verdict
    assert "4.0x faster" in replace(both, run=replace(both.run, device="a GPU"), seconds=1, cpu_seconds=4).verdict
    with gk.Config(backend="cpu"):
        assert "no speed-up" in gk.compare(by_key(gk.upload(FRAME))).verdict


def test_it_takes_a_query():
    with pytest.raises(TypeError, match="not DataFrame"):
        gk.compare(FRAME)
