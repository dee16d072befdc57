"""Concats, results and columns that never leave the device, and scans that never gather on the host."""

import numpy as np
import polars as pl
import pytest
from oracle import assert_same
from polars.io.plugins import register_io_source
from test_upload import INTEGERS, ON_DEVICE, ON_HOST, assert_identical, frame_of

import gpukit as gk
from gpukit.query.resident import batches
from gpukit.table import compaction, distinct_text, short_text, store

pytestmark = pytest.mark.usefixtures("own_memory")
x, key, row = pl.col("x"), pl.col("key"), pl.int_range(500)
A = pl.select(x=row, key=(row % 4).cast(pl.String), price=row / 4, day=(row % 40).cast(pl.Date))
B = pl.select(
    x=pl.when(row % 9 > 0).then(row * 10**10), key=(row % 7 + 2).cast(pl.String), price=row / 3, day=row.cast(pl.Date)
)


def totals(table):
    return table.group_by("key", maintain_order=True).agg(x.sum(), pl.col("price").max(), pl.len())


CONCATS = {
    "groups": lambda a, b: totals(pl.concat([a, b])),
    "filter": lambda a, b: totals(pl.concat([a, b, a]).filter(x % 3 == 1, key != "2")),
    "nested": lambda a, b: totals(pl.concat([pl.concat([a, b]).with_columns(x + 1), b])),
    "unlike parts": lambda a, b: totals(pl.concat([a.filter(x > 400), b.tail(7), a.filter(x < 0)])),
    "slice": lambda a, b: totals(pl.concat([a, b]).slice(490, 30)),
    "sort": lambda a, b: pl.concat([a, b]).sort("price", "x").head(9),
    "row index": lambda a, b: pl.concat([a.with_row_index(), b.with_row_index()]).select(pl.col("index").sum()),
    "window": lambda a, b: pl.concat([t.with_columns(x.max().over("key")) for t in (a, b)]).select(x.sum()),
    "joined": lambda a, b: a.join(totals(pl.concat([a, b])), on="key").select(pl.col("len").sum()),
    "with a frame": lambda a, b: totals(pl.concat([B.lazy(), a])),
    "groups and rows": lambda a, b: pl.concat([totals(a).select("key", x), b.select("key", x)]).select(x.sum()),
    "relaxed": lambda a, b: totals(pl.concat([a.cast({"x": pl.Int16}), b], how="vertical_relaxed")),
    "sql": lambda a, b: pl.SQLContext(a=a, b=b).execute("SELECT sum(x) FROM (FROM a UNION ALL FROM b) t"),
}


@pytest.mark.parametrize("query", CONCATS.values(), ids=CONCATS)
def test_a_concat_stays_on_the_device(backend, query):
    tables = gk.upload(A), gk.upload(B)
    assert_same(query(*tables).collect(), query(A.lazy(), B.lazy()).collect(engine="in-memory"))
    assert gk.last_run().bytes_downloaded < 2000


def test_a_concat_is_put_together_once_and_goes_with_a_part(simulator):
    used = simulator.memory.used
    a = gk.upload(A)
    alone, b = simulator.memory.used, gk.upload(B)
    for _ in range(2):
        totals(pl.concat([a, b])).collect()
    assert len(gk.last_run().sources) == 1
    query = totals(pl.concat([a, b]))
    gk.free(b)
    assert simulator.memory.used == alone
    with pytest.raises(gk.GpukitError, match="was freed"):
        query.collect()
    del a, query
    assert simulator.memory.used == used


def test_a_concat_across_devices_falls_back(simulator):
    with gk.Config(backend="cpu"):
        on_cpu = gk.upload(B)
    with gk.Config(backend="wgpu", strict=False):
        other = gk.upload(B)
    a, want = gk.upload(A), totals(pl.concat([A, B]).lazy()).collect()
    assert_same(totals(pl.concat([a, on_cpu])).collect(), want)
    with gk.Config(strict=False):
        assert_same(totals(pl.concat([a, other])).collect(), want)
    assert "different devices" in gk.last_run().fallbacks[0]


KEPT = {
    "the table": lambda a, b: a,
    "columns": lambda a, b: b.select("key", y=x, z=x),
    "filter": lambda a, b: b.filter(key != "3").with_columns(x * 2, text=key + "!", one=1, flag=x > 9),
    "nothing": lambda a, b: a.filter(x < 0),
    "groups": lambda a, b: totals(b),
    "around groups": lambda a, b: b.group_by("key").agg(x.max() - x.min()).filter(x > 0).sort("key"),
    "arithmetic on groups": lambda a, b: b.group_by("key", maintain_order=True).agg(x.mean() / 2),
    "dates as keys": lambda a, b: b.group_by(pl.col("day").dt.truncate("1mo"), maintain_order=True).len(),
    "one row": lambda a, b: b.select(x.sum(), pl.col("price").min()),
    "sort": lambda a, b: b.sort("price", descending=True).head(40),
    "join": lambda a, b: a.join(totals(b), on="key", how="left", maintain_order="left"),
    "concat": lambda a, b: pl.concat([a, b]),
    "concat of groups": lambda a, b: pl.concat([totals(a), totals(b)]),
}


@pytest.mark.parametrize("query", KEPT.values(), ids=KEPT)
def test_a_result_stays_on_the_device(backend, query):
    a, b = gk.upload(A), gk.upload(B)
    with gk.no_downloads():
        kept = gk.upload(query(a, b))
        twice = gk.append(kept, query(a, b))
    assert gk.last_run().backend == backend
    gk.free(a)
    gk.free(b)
    want = query(A.lazy(), B.lazy()).collect(engine="in-memory")
    assert_same(kept.collect(), want)
    assert_same(gk.append(twice, want).collect(), pl.concat([want] * 3))
    assert_same(kept.max().collect(), want.max())


def test_a_result_larger_than_the_limit(backend):
    frame = pl.select(x=pl.int_range(50_000).sqrt())
    table = gk.upload(frame)
    gk.Config(memory_limit=150_000)
    kept = gk.upload(table.filter(x > 3).with_columns(y=x * 3))
    assert gk.memory()["device_bytes"].sum() <= 150_000
    assert_same(kept.collect(), frame.filter(x > 3).with_columns(y=x * 3))


def test_a_result_that_the_device_cannot_make_is_a_fallback(simulator):
    query = gk.upload(A).with_columns(x.cum_sum())
    with pytest.raises(gk.UnsupportedError):
        gk.upload(query)
    gk.Config(strict=False)
    with gk.no_downloads(), pytest.raises(gk.TransferError):
        gk.upload(query)
    kept = gk.upload(query)
    assert "cannot be made on the device" in gk.last_run().fallbacks[0]
    assert_same(kept.collect(), A.with_columns(x.cum_sum()))
    with pytest.raises(pl.exceptions.InvalidOperationError):
        gk.upload(kept.select(x.cast(pl.Int8)))


def test_a_result_goes_to_another_backend_only_if_that_is_named(simulator):
    query = gk.upload(A).filter(x > 7)
    for backend, place in [("auto", "simulator"), ("cpu", "cpu")]:
        with gk.Config(backend=backend):
            assert_same(gk.upload(query).collect(), A.filter(x > 7))
        assert gk.last_run().backend == place


NUMBERS = [
    name for name, series in ON_DEVICE.items() if series.dtype in (*INTEGERS, pl.Float32, pl.Float64, pl.Boolean)
]


def test_a_column_as_an_array(backend):
    frame = frame_of({name: ON_DEVICE[name] for name in NUMBERS}, nulls=False)
    table = gk.append(gk.upload(frame.head(5)), frame.slice(5))
    with gk.no_downloads():
        arrays = [gk.to_device(table.select(name)) for name in NUMBERS]
    gk.free(table)
    for array, series in zip(arrays, frame, strict=True):
        assert array.backend == backend
        np.testing.assert_array_equal(array.to_numpy(), series.to_numpy(), strict=True)


def test_an_array_that_takes_several_buffers(simulator, monkeypatch):
    from test_small_devices import shrink

    shrink(monkeypatch, simulator, max_binding_bytes=2048)
    array = gk.to_device(gk.upload(A).filter(x > 6).select("price"))
    assert len(array.buffers) == 2
    assert array.to_numpy().tolist() == A["price"][7:].to_list()


def test_what_cannot_be_an_array_is_refused(anywhere):
    table = gk.upload(B)
    for query, error, message in [
        (table, ValueError, "one column"),
        (table.select(key), TypeError, "'key' is String"),
        (table.select("day"), TypeError, "'day' is Date"),
        (table.select(x), ValueError, "'x' has nulls"),
    ]:
        with pytest.raises(error, match=message):
            gk.to_device(query)
    assert gk.to_device(table.select(x).drop_nulls()).to_numpy().tolist() == B["x"].drop_nulls().to_list()
    assert gk.to_device(table.filter(x < 0).select(x)).shape == (0,)


def test_the_guard_lets_only_metadata_and_empty_results_pass(backend):
    table = gk.upload(A)
    before = gk.transfers()
    with gk.no_downloads():
        assert table.filter(x < 0).collect().is_empty()
        assert_same(table.select(pl.len()).collect(), A.select(pl.len()))
        counting = "SELECT count(*) FROM self WHERE x > 7"
        assert_same(table.sql(counting).collect(), A.sql(counting))
        with pytest.raises(gk.TransferError):
            table.select(x.sum()).collect()
    moved = gk.transfers() - before
    assert (moved.downloads, moved.bytes_downloaded) == (0, 0)
    assert moved.metadata_reads > 0


@pytest.fixture
def small_batches(monkeypatch):
    """Gives the heights of the frames that are encoded."""
    heights = []
    monkeypatch.setattr(batches, "_BATCH_VALUES", 1)
    monkeypatch.setattr(batches, "_LEAST_ROWS", 300)
    monkeypatch.setattr(batches, "store", lambda frame, to: heights.append(frame.height) or store.store(frame, to))
    return heights


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_scan_is_uploaded_in_batches(backend, small_batches, tmp_path, kind):
    getattr(pl.concat([A, B]), f"write_{kind}")(tmp_path / "data")
    scan = getattr(pl, f"scan_{kind}")(tmp_path / "data")
    assert_identical(gk.upload(scan).collect(), scan.collect())
    assert small_batches == [300, 300, 300, 100]
    assert_identical(gk.upload(scan.filter(x < 0)).collect(), scan.head(0).collect())


def test_every_dtype_in_batches(simulator, small_batches):
    frame = pl.concat([frame_of(ON_DEVICE | ON_HOST)] * 5)
    scan = register_io_source(lambda *_: frame.iter_slices(50), schema=frame.schema)
    assert_identical(gk.upload(scan).collect(), frame)
    assert small_batches == [300, 85]


def test_a_slow_upload_shows_its_progress(simulator, small_batches, monkeypatch, tmp_path, capsys):
    A.write_parquet(tmp_path / "data")
    gk.upload(pl.scan_parquet(tmp_path / "data").head(1))
    monkeypatch.setattr(batches, "_PATIENCE", 0)
    gk.upload(pl.scan_parquet(tmp_path / "data"))
    assert "/500" in capsys.readouterr().err


def test_files_past_the_row_limit_are_refused_unread(simulator, small_batches, tmp_path):
    pl.select(x=pl.repeat(True, 1 << 22)).write_parquet(tmp_path / "data", row_group_size=1 << 22)
    with pytest.raises(ValueError, match=f"at most {compaction.MAX_ROWS:,} rows"):
        gk.upload(pl.scan_parquet([tmp_path / "data"] * 1025))
    assert not small_batches


@pytest.fixture
def text_on_the_device(monkeypatch):
    monkeypatch.setattr(short_text, "_LEAST_ROWS", 100)
    monkeypatch.setattr(short_text, "_LEAST_RATE", 0)
    monkeypatch.setattr(short_text, "_SAMPLE_ROWS", 400)
    monkeypatch.setattr(store, "_PIECE_ROWS", 4096)


SHORT = ["", "\0", "\0\0", "a", "a\0", "twelve bytes", "twelve byteS", "naïve 🚕", None, *map(str, range(300))]


def uploaded_bytes(frame):
    before = gk.transfers()
    table = gk.upload(frame)
    moved = (gk.transfers() - before).bytes_uploaded
    assert_identical(table.collect(), frame)
    assert_same(table.group_by("s").len().collect(), frame.group_by("s").len(), ordered=False)
    return moved


def test_short_strings_are_encoded_from_their_views(backend, text_on_the_device):
    frame = pl.concat([pl.DataFrame({"s": SHORT})] * 16 + [pl.DataFrame({"s": ["late"]})], rechunk=False).slice(3)
    assert uploaded_bytes(frame) >= 16 * frame.height
    with gk.no_downloads():
        gk.upload(frame)


@pytest.mark.parametrize(
    "values", [list(map(str, range(500))), [*SHORT, "more than twelve bytes", *SHORT]], ids=["all differ", "repeats"]
)
def test_very_many_strings_are_numbered_by_a_join(backend, monkeypatch, values):
    monkeypatch.setattr(distinct_text, "is_promising", lambda _: True)
    assert uploaded_bytes(pl.DataFrame({"s": values})) > 0


@pytest.mark.parametrize(("strings", "is_promising"), [(10**5, False), (10**9, True)])
def test_a_sample_tells_very_many_strings(strings, is_promising):
    series = pl.Series(np.random.default_rng(0).integers(0, strings, 1 << 20)).cast(pl.String)
    assert distinct_text.is_promising(series) is is_promising


def test_short_strings_without_64_bit_types(narrow, text_on_the_device):
    assert uploaded_bytes(pl.DataFrame({"s": SHORT * 2})) >= 16 * 2 * len(SHORT)


@pytest.mark.parametrize(
    "values",
    [["a"] * 1001 + ["thirteen bytes"] + ["b"] * 1000, list(map(str, range(2000))), [None] * 200],
    ids=["one is long", "all differ", "all null"],
)
def test_other_strings_are_encoded_on_the_host(simulator, text_on_the_device, values):
    assert uploaded_bytes(pl.DataFrame({"s": pl.Series(values, dtype=pl.String)})) > 0
