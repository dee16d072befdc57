"""Frames that were never uploaded go to the device only when that should pay."""

import polars as pl
import pytest
from oracle import assert_same

import gpukit as gk
from gpukit.backends import discovery
from gpukit.query import engine, hook, prediction

pytestmark = pytest.mark.usefixtures("own_memory")
x, key, row = pl.col("x"), pl.col("key"), pl.int_range(2000)
FRAME = pl.select(x=row * 2**33, key=(row % 7).cast(pl.String), unused=row.sqrt())
NAMES = pl.DataFrame({"key": ["1", "2"], "name": ["one", "two"]})
QUERIES = {
    "groups": lambda t: t.filter(x > 0).group_by("key").agg(x.sum()).sort("key"),
    "sum": lambda t: t.select(x.sum() + 1),
    "rows": lambda t: t.filter(key == "3").select(x),
    "join": lambda t: NAMES.lazy().join(t, on="key").group_by("name").agg(x.max()).sort("name"),
    "concat": lambda t: pl.concat([t, t.head(5)]).select(x.sum()),
    "shared": lambda t: t.join(t.group_by("key").agg(top=x.max()), on="key").select((pl.col("top") - x).sum()),
    "sql": lambda t: t.sql("SELECT key, count(*) FROM self GROUP BY key ORDER BY key"),
}


def run(query, frame=FRAME, **options):
    before = gk.last_run()
    assert_same(
        query(frame.lazy()).collect(engine=gk.Engine(**options)), query(frame.lazy()).collect(engine="in-memory")
    )
    assert gk.last_run() is not before
    return gk.last_run()


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_always_uses_the_device_and_leaves_nothing_there(device, query):
    used = device.memory.used
    assert run(query, always=True).backend == device.backend
    assert device.memory.used == used
    assert not hook.is_installed()


@pytest.mark.quick
def test_only_the_columns_used_are_sent(backend):
    assert 8 * FRAME.height <= run(QUERIES["sum"], always=True).bytes_uploaded < 9 * FRAME.height


def test_a_forced_strategy_uses_the_device(simulator):
    with gk.Config(strategy="hash"):
        assert run(QUERIES["groups"]).strategy == "hash"


def test_a_small_frame_starts_no_device(monkeypatch):
    monkeypatch.setattr(discovery, "_found", {})
    found = run(QUERIES["groups"])
    assert (found.backend, found.strategy, found.fallbacks, found.rows) == ("cpu", "polars", (), FRAME.height)
    assert "predicted" in found.reason
    assert not discovery._found


@pytest.fixture
def predicting(simulator, monkeypatch):
    """The simulator passes for a GPU, and a test's rows for many."""
    monkeypatch.setattr(engine, "_LEAST_ROWS", 1)
    monkeypatch.setattr(prediction, "_experience", type(prediction._experience)())
    monkeypatch.setattr(simulator, "emulated", False)
    monkeypatch.setattr(simulator, "upload_rate", 25e9)
    monkeypatch.setattr(pl, "thread_pool_size", lambda: 16)
    return simulator


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_the_prediction_decides_and_is_shown(predicting, monkeypatch, query):
    found = run(query)
    assert found.backend == "cpu"
    assert "ms in Polars, and" in found.reason
    prediction._experience.clear()
    monkeypatch.setattr(prediction, "_COLUMN", 1e9)
    found = run(query)
    assert found.backend == "simulator"
    assert "ms in Polars, and" in found.reason


def test_an_emulated_device_is_never_predicted_to_win(predicting, monkeypatch):
    monkeypatch.setattr(predicting, "emulated", True)
    monkeypatch.setattr(prediction, "_COLUMN", 1e9)
    assert "emulated" in run(QUERIES["sum"]).reason


def estimate(query, frame, rows):
    """For the frame, repeated until it has about so many rows. The copies share their memory."""
    longer = pl.concat([frame] * (rows // frame.height), rechunk=False)
    lazy, outlines = query(longer.lazy()), engine._Outlines()
    visitor = engine.translate.visit(lazy)
    path = engine.translate.inputs(visitor, engine.Scannable).largest
    outline = outlines.beside(None, engine.translate.frame_at(visitor, path[0]))
    chain = engine.translate.chain(visitor, outline, path, lazy, outlines)
    return prediction.Estimate(chain.stages[-1].query, outlines.frames)


KEYS = pl.select(many=pl.int_range(1 << 15, dtype=pl.Int32), few=pl.int_range(1 << 15, dtype=pl.Int32) % 100)
KEYS = KEYS.with_columns(x=pl.col("many") / 3)


def by(name):
    return lambda t: t.group_by(name).agg(x.sum())


@pytest.mark.parametrize(
    ("query", "rows", "on_device"),
    [
        (by("many"), 10**8, True),
        (by("many"), 2 * 10**6, False),
        (by("few"), 10**8, False),
        (QUERIES["sum"], 10**8, False),
    ],
)
def test_a_first_query_goes_to_the_device_only_if_it_is_heavy(predicting, query, rows, on_device):
    assert estimate(query, KEYS, rows).on(predicting).favours_device == on_device


def test_measured_times_replace_the_predicted_ones(predicting):
    def again():
        return estimate(by("few"), KEYS, 10**8)

    again().took(0.2, on_device=False)
    assert [again().on(predicting).favours_device for _ in range(5)][::4] == [False, True]
    again().took(9.0, on_device=True)  # with its compilation
    assert again().on(predicting).favours_device
    again().took(0.3, on_device=True)
    assert again().on(predicting) == (0.2, 0.3)


@pytest.mark.parametrize("always", [False, True])
def test_what_the_device_cannot_run_is_a_fallback(predicting, always):
    def query(table):
        return table.select(x.cum_sum().max())

    with pytest.raises(gk.UnsupportedError):
        run(query, always=always)
    with gk.Config(strict=False):
        assert "cum_sum" in run(query, always=always).fallbacks[0]


def test_a_frame_that_does_not_fit(simulator):
    gk.Config(memory_limit=1)
    with pytest.raises(gk.DeviceMemoryError):
        run(QUERIES["sum"], always=True)
    with gk.Config(strict=False):
        assert "memory_limit" in run(QUERIES["sum"], always=True).fallbacks[0]


def test_errors_are_polars_own(simulator):
    with gk.Config(strict=False), pytest.raises(pl.exceptions.InvalidOperationError):
        FRAME.lazy().select(x.cast(pl.Int8)).collect(engine=gk.Engine(always=True))


def test_uploaded_tables_run_as_they_always_do(anywhere):
    QUERIES["groups"](gk.upload(FRAME)).collect(engine=gk.Engine())
    assert (gk.last_run().backend, gk.last_run().bytes_uploaded) == (anywhere, 0)


def test_with_no_gpu_polars_runs_it():
    with gk.Config(backend="cpu", strict=True):
        assert run(QUERIES["groups"], always=True).backend == "cpu"


def test_the_other_ways_to_run_a_query(simulator, tmp_path):
    query, always = QUERIES["groups"](FRAME.lazy()), gk.Engine(always=True)
    want = query.collect()
    assert_same(pl.collect_all([query], engine=always)[0], want)
    assert gk.last_run().backend == "simulator"
    query.sink_parquet(tmp_path / "out", engine=always)
    assert_same(pl.scan_parquet(tmp_path / "out").collect(engine=always), want)
    assert "no frame in memory" in gk.last_run().reason
    with pl.Config(engine_affinity=always):
        assert_same(query.collect(), want)
    assert gk.last_run().backend == "simulator"
