"""Runs, `explain` and `Config`."""

import dataclasses
import pickle

import polars as pl
import pytest
from oracle import check

import gpukit as gk
from gpukit.config import requested_backend, settings

x = pl.col("x")
FRAME = pl.select(x=pl.int_range(1024), key=pl.int_range(1024) % 4)


@pytest.mark.quick
def test_a_run_says_how_the_query_ran(device):
    query, before = gk.upload(FRAME).group_by("key").agg(x.sum()), gk.transfers()
    query.collect()
    run, moved = gk.last_run(), gk.transfers() - before
    assert (run.backend, run.device, run.rows, run.fallbacks) == (device.backend, device.name, 1024, ())
    assert ("emulation" in run.device) == device.emulated
    assert (run.bytes_read, run.bytes_uploaded) == (3 * 1024, moved.bytes_uploaded)
    assert run.bytes_downloaded == moved.bytes_downloaded + moved.metadata_bytes
    assert list(run.timings) == ["plan", "compile", "upload", "kernel", "download", "polars"]
    assert min(run.timings.values()) >= 0
    assert run.sources
    assert f"strategy: {run.strategy}\n  reason: {run.reason}" in gk.explain(query)


def test_a_run_is_plain_data(simulator):
    run = check(FRAME, lambda t: t.filter(x > 3))
    assert pickle.loads(pickle.dumps(run)) == run
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.rows = 0


def test_the_history_is_bounded_and_in_order():
    with gk.Config(backend="cpu"):
        for rows in range(1, 301):
            gk.upload(FRAME.head(rows)).collect()
    gk.history().clear()
    assert [run.rows for run in gk.history()] == list(range(45, 301))
    assert gk.history()[-1] is gk.last_run()


def test_user_text_never_enters_a_kernel(backend):
    name, value = "secret_name*/", 'secret_value"; }'
    frame = pl.DataFrame({name: [value, "b", value], "secret_number": [1, 2, 987_654_321]})
    number = pl.col("secret_number")
    run = check(
        frame,
        lambda t: t.filter(pl.col(name) == value, number < 123_456_789).group_by(name).agg(secret_sum=number.sum()),
    )
    assert run.sources
    assert not any(text in source for source in run.sources for text in ("secret", "123456789", "987654321"))


@pytest.mark.parametrize(
    "query",
    [
        lambda t, n: t.filter(x > n).select(x.sum()),
        lambda t, n: t.filter(x.is_between(n, n + 50)).group_by("key").agg((x * 0.5 * n).max()).sort("key"),
        lambda t, n: t.filter(pl.col("text") == str(n)).select(pl.len()),
        lambda t, n: t.filter(x > n).select(x + n),
    ],
)
def test_a_new_literal_compiles_nothing(simulator, query):
    table = gk.upload(FRAME.with_columns(text=x.cast(pl.String)))
    query(table, 100).collect()
    sources = gk.last_run().sources
    for literal in (3, 101, 700):
        query(table, literal).collect()
        assert (gk.last_run().timings["compile"], gk.last_run().sources) == (0, sources)


def test_explain_runs_nothing(simulator, monkeypatch):
    table, before, run = gk.upload(FRAME), gk.transfers(), gk.last_run()
    monkeypatch.delattr(type(simulator), "queue")
    text = gk.explain(pl.concat([table.filter(x > 5).select(x.cum_sum()), table.select(x.sum())]))
    assert text.count("1,024 rows on simulator") == 2
    assert "fallback to Polars: `cum_sum`" in text
    assert repr(text) == text
    assert (gk.transfers(), gk.last_run()) == (before, run)


def test_explain_away_from_a_device():
    with gk.Config(backend="cpu"):
        assert gk.explain(gk.upload(FRAME)).startswith("1,024 rows on cpu")
    assert "no uploaded table" in gk.explain(FRAME.lazy())
    with pytest.raises(TypeError, match="LazyFrame"):
        gk.explain(FRAME)


def test_explain_knows_that_the_affinity_was_lost(simulator):
    query = gk.upload(FRAME).select(x.sum())
    pl.Config.set_engine_affinity("streaming")
    assert "affinity" in gk.explain(query)
    assert "single_pass" not in gk.explain(query)


def test_a_forced_strategy_that_cannot_apply_raises_even_if_not_strict(simulator):
    query = gk.upload(FRAME).select((x * 0.1).sum())
    with gk.Config(strategy="histogram", strict=False):
        for use in (pl.LazyFrame.collect, gk.explain):
            with pytest.raises(gk.UnsupportedError, match="'histogram' cannot apply"):
                use(query)


def test_a_call_sets_and_a_block_restores():
    gk.Config(strategy="multi_pass")
    before = settings()
    with pytest.raises(ZeroDivisionError), gk.Config(strict=True), gk.Config(backend="cpu"):  # noqa: PT012
        assert (settings().strategy, settings().strict, requested_backend()) == ("multi_pass", True, "cpu")
        gk.Config(strategy="histogram")
        raise ZeroDivisionError
    assert settings() == before


def test_a_config_can_be_entered_again():
    strict = gk.Config(strict=True)
    with strict:
        pass
    gk.Config(strategy="multi_pass")
    before = settings()
    with strict:
        with strict:
            pass
        assert settings().strict
    assert settings() == before


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"backend": "gpu"}, ValueError),
        ({"backend": 0}, TypeError),
        ({"backend": "cpu", "strategy": "fast"}, ValueError),
        ({"backend": "cpu", "strict": "no"}, TypeError),
        ({"stict": True}, TypeError),
    ],
)
def test_bad_settings_change_nothing(options, error):
    before = settings()
    with pytest.raises(error, match=list(options)[-1]):
        gk.Config(**options)
    assert settings() == before


def test_the_environment_gives_the_default_backend(monkeypatch):
    monkeypatch.setenv("GPUKIT_BACKEND", "simulator")
    assert gk.to_device([1]).backend == "simulator"
    monkeypatch.setenv("GPUKIT_BACKEND", "metal")
    with pytest.raises(ValueError, match="GPUKIT_BACKEND must be one of"):
        gk.upload(FRAME)
    with gk.Config(backend="cpu"):
        assert gk.to_device([1]).backend == "cpu"


def test_a_table_stays_where_it_was_uploaded(simulator):
    table = gk.upload(FRAME)
    with gk.Config(backend="cpu"):
        table.select(x.sum()).collect()
    assert gk.last_run().backend == "simulator"
