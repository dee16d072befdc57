"""Every way to collect reaches the device or says that it did not, and other queries are untouched."""

import asyncio
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from oracle import assert_same, check
from polars.lazyframe import engine_config
from polars.testing import assert_frame_equal

import gpukit as gk
from gpukit.query import translate

x = pl.col("x")
FRAME = pl.select(x=pl.int_range(1000), key=pl.int_range(1000) % 4)
TOTAL = FRAME.select(x.sum())
# No more than a few states come down when the device has done the work.
FEW_BYTES = 200


@pytest.fixture
def table(simulator):
    return gk.upload(FRAME)


def runs_since(run):
    history = gk.history()
    return history[next((at + 1 for at, each in enumerate(history) if each is run), 0) :]


def assert_ran_on_the_device(since, count=1):
    runs = runs_since(since)
    assert [(run.backend, run.fallbacks) for run in runs] == [("simulator", ())] * count
    assert all(run.bytes_downloaded < FEW_BYTES for run in runs)


class Spy(pl.InMemoryEngine):
    def __init__(self):
        self.calls = []

    def collect(self, lf, **options):
        self.calls.append("collect")
        return super().collect(lf, **options)

    def collect_all(self, lfs, **options):
        self.calls.append(f"collect_all {len(lfs)}")
        return super().collect_all(lfs, **options)

    def sink_csv(self, *args, **options):
        self.calls.append("sink_csv")


def is_streamed(make=pl.DataFrame.lazy):
    """Only the streaming engine cuts a frame into morsels."""
    lengths = []
    query = make(FRAME)
    with pl.Config(streaming_chunk_size=100):
        query.select(x.map_batches(lambda s: lengths.append(len(s)) or s, pl.Int64, is_elementwise=True)).collect()
    return max(lengths) < 1000


@pytest.mark.quick
@pytest.mark.parametrize("name", [None, "in-memory", "streaming"])
def test_other_queries_keep_a_named_affinity(simulator, name):
    pl.Config.set_engine_affinity(name)
    before, run = (is_streamed(), pl.Config.state(if_set=True, env_only=True)), gk.last_run()
    table = gk.upload(FRAME)
    assert (is_streamed(), pl.Config.state(if_set=True, env_only=True)) == before
    assert name is None or before[0] == (name == "streaming")
    assert_frame_equal(table.select(x.sum()).collect(), TOTAL)
    assert_ran_on_the_device(run)


@pytest.mark.parametrize("name", ["in-memory", "streaming"])
def test_a_table_on_the_cpu_runs_on_the_usual_engine(name):
    pl.Config.set_engine_affinity(name)
    with gk.Config(backend="cpu"):
        gk.upload(FRAME)
        assert is_streamed(gk.upload) == (name == "streaming")


def test_other_queries_keep_a_custom_engine(simulator):
    pl.Config.set_engine_affinity(spy := Spy())
    gk.upload(FRAME)
    ours, theirs, run = gk.upload(FRAME).select(x.sum()), FRAME.lazy().select(x.max()), gk.last_run()
    assert ours.collect().item() == TOTAL.item()
    assert spy.calls == []
    assert theirs.collect().item() == 999
    theirs.sink_csv(io.BytesIO())
    assert [frame.item() for frame in pl.collect_all([theirs, ours, theirs])] == [999, TOTAL.item(), 999]
    assert spy.calls == ["collect", "sink_csv", "collect_all 2"]
    assert_ran_on_the_device(run, 2)


def test_a_custom_engine_is_handed_no_large_fallback(simulator, monkeypatch):
    monkeypatch.setattr("gpukit.query.execute.STREAMED_ROWS", 0)
    pl.Config.set_engine_affinity(spy := Spy())
    table, query = gk.upload(FRAME), pl.col("x").cum_sum()
    want = FRAME.select(query)
    spy.calls.clear()
    with gk.Config(strict=False):
        assert table.select(query).collect().equals(want)
    assert spy.calls == []


def test_a_custom_engine_gets_queries_that_only_it_can_resolve(simulator, tmp_path):
    class Elsewhere(pl.InMemoryEngine):
        def collect(self, lf, **options):
            return TOTAL

    pl.Config.set_engine_affinity(Elsewhere())
    gk.upload(FRAME)
    assert pl.scan_parquet(tmp_path / "on another machine.parquet").collect() is TOTAL


def test_other_queries_keep_their_answers_and_errors(table, tmp_path):
    import pyarrow.dataset

    run = gk.last_run()
    FRAME.write_parquet(tmp_path / "parts", partition_by="key")
    FRAME.write_csv(tmp_path / "frame.csv")
    for scan in (
        pl.scan_parquet(tmp_path / "parts"),
        pl.scan_csv(tmp_path / "frame.csv"),
        pl.scan_csv(FRAME.write_csv().encode()),
        pl.scan_pyarrow_dataset(pyarrow.dataset.dataset(FRAME.to_arrow())),
        pl.defer(lambda: FRAME, schema=FRAME.schema),
        FRAME.lazy().map_batches(lambda frame: frame),
    ):
        assert scan.filter(x >= 0).select(x.sum()).collect().item() == TOTAL.item()
    with pytest.raises(pl.exceptions.ColumnNotFoundError):
        FRAME.lazy().select("nope").collect()
    with pytest.raises(ZeroDivisionError):
        FRAME.lazy().map_batches(lambda _: 1 / 0).collect()
    assert "simulator" in table.explain()
    assert gk.last_run() is run


def test_uploads_do_not_stack_hooks(table):
    hook = engine_config.get_engine_affinity_override()
    gk.upload(FRAME)
    assert engine_config.get_engine_affinity_override() is hook


@pytest.mark.parametrize("lose", [pl.Config.restore_defaults, lambda: pl.Config.set_engine_affinity("streaming")])
def test_a_lost_affinity_is_reported_and_the_next_upload_mends_it(table, lose):
    query = table.select(x.sum())
    lose()
    with pytest.raises(gk.UnsupportedError, match="affinity"):
        query.collect()
    gk.upload(FRAME)
    run = gk.last_run()
    assert_frame_equal(query.collect(), TOTAL)
    assert_ran_on_the_device(run)


def test_the_hook_survives_a_config_block(table):
    run = gk.last_run()
    with pl.Config(tbl_rows=3):
        table.select(x.sum()).collect()
    table.select(x.sum()).collect()
    assert_ran_on_the_device(run, 2)


def test_an_upload_inside_a_config_block_leaves_no_engine_behind(simulator):
    pl.Config.set_engine_affinity("in-memory")
    with pl.Config(engine_affinity="streaming"):
        query = gk.upload(FRAME).select(x.sum())
        assert is_streamed()
        assert_frame_equal(query.collect(), TOTAL)
    assert not is_streamed()
    with gk.Config(strict=False):
        assert_frame_equal(query.collect(), TOTAL)
    assert "affinity" in gk.last_run().fallbacks[0]


async def awaited(start):
    return await start()


def on_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


PAST_THE_HOOK = {
    "in-memory": lambda query: query.collect(engine="in-memory"),
    "streaming": lambda query: query.collect(engine="streaming"),
    "thread": lambda query: on_a_thread(lambda: query.collect(engine="streaming")),
    "batches": lambda query: pl.concat(query.collect_batches()),
    "background": lambda query: query.collect(background=True).fetch_blocking(),
    "async": lambda query: asyncio.run(awaited(query.collect_async)),
    "all async": lambda query: asyncio.run(awaited(lambda: pl.collect_all_async([query])))[0],
}


@pytest.mark.parametrize("collect", PAST_THE_HOOK.values(), ids=PAST_THE_HOOK)
def test_rows_pulled_past_the_hook_are_a_fallback(table, collect):
    query, before = table.filter(x < 10).select(x.sum()), gk.transfers()
    with pytest.raises(gk.UnsupportedError, match="without asking gpukit"):
        collect(query)
    with gk.Config(strict=False):
        with gk.no_downloads(), pytest.raises(gk.TransferError):
            collect(query)
        assert (gk.transfers() - before).downloads == 0
        run = gk.last_run()
        assert collect(query).item() == 45
    (run,) = runs_since(run)
    assert "without asking gpukit" in run.fallbacks[0]
    assert 10 * 8 <= run.bytes_downloaded < FEW_BYTES


def sunk(write, read):
    def collect(query):
        file = io.BytesIO()
        write(query, file)
        return read(file.getvalue())

    return collect


def batched(query):
    batches = []
    query.sink_batches(batches.append)
    return pl.concat(batches)


THROUGH_THE_HOOK = {
    "auto": lambda query: query.collect(engine="auto"),
    "unoptimised": lambda query: query.collect(optimizations=pl.QueryOptFlags.none()),
    "thread": lambda query: on_a_thread(query.collect),
    "execute": lambda query: query.execute().lazy().collect(),
    "collect_all": lambda query: pl.collect_all(each for each in [query])[0],
    "parquet": sunk(pl.LazyFrame.sink_parquet, pl.read_parquet),
    "ipc": sunk(pl.LazyFrame.sink_ipc, pl.read_ipc),
    "csv": sunk(pl.LazyFrame.sink_csv, pl.read_csv),
    "ndjson": sunk(pl.LazyFrame.sink_ndjson, pl.read_ndjson),
    "batches": batched,
    "sql": lambda query: pl.SQLContext(q=query).execute("SELECT * FROM q", eager=True),
}


@pytest.mark.parametrize("collect", THROUGH_THE_HOOK.values(), ids=THROUGH_THE_HOOK)
def test_other_ways_to_collect_reach_the_device(table, collect):
    run = gk.last_run()
    assert_frame_equal(collect(table.select(x.sum())), TOTAL)
    assert_ran_on_the_device(run)


def test_a_table_can_be_written_whole(table):
    assert_frame_equal(THROUGH_THE_HOOK["parquet"](table), FRAME)


@pytest.mark.parametrize("together", [False, True])
def test_a_lazy_sink_is_a_fallback(table, tmp_path, together):
    sink = table.select(x.sum()).sink_csv(tmp_path / "total.csv", lazy=True)
    if together:
        sink = pl.collect_all([sink, table.sink_csv(io.BytesIO(), lazy=True)], lazy=True)
    with pytest.raises(gk.UnsupportedError, match="lazy=True"):
        sink.collect()
    with gk.Config(strict=False):
        sink.collect()
    assert "lazy=True" in gk.last_run().fallbacks[0]
    assert_frame_equal(pl.read_csv(tmp_path / "total.csv"), TOTAL)


def test_sql_over_two_tables(table):
    text = "SELECT SUM(x) AS x FROM a WHERE key = 1 UNION ALL SELECT MAX(x) FROM b"
    got = pl.SQLContext(a=table, b=gk.upload(FRAME.head(10))).execute(text).collect()
    assert_same(got, pl.SQLContext(a=FRAME, b=FRAME.head(10)).execute(text).collect(), ordered=False)
    assert gk.last_run().rows == 1010


def sums(table):
    return table.group_by("key").agg(x.sum())


@pytest.mark.parametrize(
    "query",
    [
        lambda t: pl.concat([t.filter(x < 3), t.filter(x > 996)]),
        lambda t: pl.concat([t.head(2), t.head(2), FRAME.lazy().tail(1)]),
        lambda t: pl.concat([t.select(x.min()), t.select(top=x.max())], how="horizontal"),
        lambda t: sums(t).join(t.group_by("key").len(), on="key").sort("key"),
        lambda t: sums(t).join(sums(t), on="key").sort("key"),
        lambda t: FRAME.lazy().head(4).join(sums(t), on="key").sort("key"),
        lambda t: pl.concat([(kept := t.filter(x > 5)).select(x.sum()), kept.select(x.max())]),
        lambda t: pl.concat([(kept := t.filter(x > 995).cache()).select(x.sum()), kept.select(x)]),
        lambda t: pl.concat([(kept := t.filter(x > 995).cache()).select(x), kept.select(x.sum())]),
    ],
)
def test_a_table_used_twice(simulator, query):
    assert check(FRAME, query).bytes_downloaded < 2 * FEW_BYTES


def test_a_shared_sub_plan_runs_once(simulator):
    assert check(FRAME, lambda t: pl.concat([sums(t), sums(t)]), ordered=False).rows == 1000


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.join(t, on="x", how="full"),
        lambda t: t.join(sums(t), on="key", how="full"),
        lambda t: t.filter(x.hash() > 0).join(t.filter(x.hash(1) > 0), on="x"),
        lambda t: pl.concat([t.select(x.cum_sum()), t.select(x.cum_max())]),
        lambda t: pl.concat([(kept := t.filter(x.hash() > 0).cache()).select(x.sum()), kept.select(x.max())]),
    ],
)
def test_a_table_used_twice_by_polars(simulator, query):
    run = gk.last_run()
    with gk.Config(strict=False):
        assert check(FRAME, query, ordered=False).fallbacks
    assert len(runs_since(run)) == 1


def test_tables_on_different_backends_meet(table):
    with gk.Config(backend="cpu"):
        other = gk.upload(FRAME)
    assert pl.concat([table.select(x.sum()), other.select(x.sum())]).collect()["x"].to_list() == [TOTAL.item()] * 2
    assert (gk.last_run().backend, gk.last_run().rows) == ("cpu + simulator", 2000)


def test_an_unknown_plan_version_falls_back(table, monkeypatch):
    monkeypatch.setattr(translate, "IR_VERSION", (0, 0))
    query = table.filter(x < 10).select(x.sum())
    assert "IR version" in gk.explain(query)
    with pytest.raises(gk.UnsupportedError, match="IR version"):
        query.collect()
    assert FRAME.lazy().select(x.max()).collect().item() == 999
    with gk.Config(strict=False):
        assert query.collect().item() == 45
    assert "IR version" in gk.last_run().fallbacks[0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, gk.DeviceMemoryError])
@pytest.mark.parametrize(
    "query",
    [lambda t: t.select(x.sum()), lambda t: sums(t).join(sums(t), on="key"), lambda t: t.filter(x.hash() > 0)],
    ids=["aggregate", "join", "fallback"],
)
def test_an_error_on_the_device_keeps_its_type(table, simulator, monkeypatch, query, error):
    def fail(_):
        raise error

    with gk.Config(strict=False):
        with monkeypatch.context() as patch:
            patch.setattr(simulator, "queue", fail)
            with pytest.raises(error):
                query(table).collect()
        assert_same(query(table).collect(), query(FRAME.lazy()).collect(), ordered=False)


def test_threads_query_at_once(backend):
    table, run = gk.upload(FRAME), gk.last_run()

    def total(limit):
        return table.filter(x < limit).select(x.sum()).collect().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(1, 41))) == [sum(range(limit)) for limit in range(1, 41)]
    assert [run.rows for run in runs_since(run)] == [1000] * 40


def test_threads_that_fall_back_keep_their_own_runs(table):
    run, together = gk.last_run(), threading.Barrier(2, timeout=30)

    def meet():
        together.wait()
        return FRAME.head(0)

    def rows(limit):
        kept = table.filter(x < limit, x.hash() != 1)
        return pl.concat([pl.defer(meet, schema=FRAME.schema), kept], parallel=False).collect().height

    with gk.Config(strict=False), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rows, [10, 20])) == [10, 20]
    assert sorted(run.bytes_downloaded // 16 for run in runs_since(run)) == [10, 20]
