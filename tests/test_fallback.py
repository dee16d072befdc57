"""What the device cannot do, Polars does, on just the rows and columns that it needs."""

import threading

import polars as pl
import pytest
from oracle import check

import gpukit as gk
from gpukit.query import execute

x, y, key = pl.col("x"), pl.col("y"), pl.col("key")
FRAME = pl.select(x=pl.int_range(1000), y=pl.int_range(1000) * 3, key=pl.int_range(1000) % 4)


def in_python(expression):
    """No device will ever run this."""
    return expression.map_batches(lambda series: series, pl.Int64, is_elementwise=True)


@pytest.fixture
def lenient(simulator):
    with gk.Config(strict=False):
        yield


# Each query, and the values that Polars needs for it.
FALLBACKS = {
    "one column": (lambda t: t.select(in_python(x).sum()), 1000),
    "filtered rows": (lambda t: t.filter(y < 30).select(in_python(x).sum()), 10),
    "first rows": (lambda t: t.head(10).select(in_python(x).sum()), 10),
    "last rows": (lambda t: t.tail(10).select(in_python(x).sum()), 10),
    "half of a filter": (lambda t: t.filter(x < 10, x.hash() > 4).select(x), 10),
    "half of a filter on other columns": (lambda t: t.filter(y < 30, x.hash() > 0).select(x), 20),
    "filter of the first rows": (lambda t: t.head(10).filter(in_python(x) > 4).select(x), 10),
    "first rows of a filter": (lambda t: t.filter(x < 50, x.hash() > 4).head(3).select(x), 50),
    "filter in Python": (lambda t: t.filter(y < 30).filter(in_python(x) > 4).select(x), 10),
    "grouped": (lambda t: t.filter(y < 30).group_by("key").agg(x).sort("key"), 20),
    "frame function": (lambda t: t.filter(y < 30).select(x).map_batches(lambda frame: frame), 10),
    "reversed": (lambda t: t.filter(y < 30).select(x.reverse()), 10),
}


@pytest.mark.quick
@pytest.mark.parametrize(("query", "values"), FALLBACKS.values(), ids=FALLBACKS)
def test_a_fallback_moves_only_what_polars_needs(lenient, query, values):
    run = check(FRAME, query)
    assert run.fallbacks
    assert run.bytes_downloaded <= 8 * values + 8


@pytest.fixture
def large(lenient, monkeypatch):
    monkeypatch.setattr(execute, "STREAMED_ROWS", 0)


@pytest.mark.parametrize(("query", "values"), FALLBACKS.values(), ids=FALLBACKS)
def test_a_large_fallback_moves_no_more(large, query, values):
    run = check(FRAME, query)
    assert run.fallbacks
    assert run.bytes_downloaded <= 8 * values + 8


def test_a_large_fallback_streams_as_polars_would(large):
    lengths, frame = [], pl.select(x=pl.int_range(1000))
    noted = x.map_batches(lambda series: lengths.append(len(series)) or series, pl.Int64, is_elementwise=True)
    with pl.Config(streaming_chunk_size=100):
        assert gk.upload(frame).select(noted.sum()).collect().item() == 499_500
    assert max(lengths) < sum(lengths) == 1000


def test_no_batch_has_a_single_row(large):
    with pl.Config(streaming_chunk_size=100):
        check(pl.DataFrame({"x": [49.0] * 201}), lambda t: t.select(x // 49, hashed=x.hash()), exact=True)


def test_the_only_row_that_the_device_keeps_passes_polars_filter_too(lenient):
    frame = pl.DataFrame({"x": [1.0, 2.0, 3.0]})
    assert gk.upload(frame).filter(x / 10 > 0.3, x.hash() > 0).collect().rows() == [(3.0,)]


def test_a_large_fallback_keeps_the_type_of_an_error(large):
    query = (table := gk.upload(FRAME)).select(x.cum_sum())
    with gk.no_downloads(), pytest.raises(gk.TransferError):
        query.collect()
    gk.free(table)
    with pytest.raises(gk.GpukitError, match="freed"):
        query.collect()


@pytest.mark.parametrize("query", [query for query, _ in FALLBACKS.values()], ids=FALLBACKS)
def test_strict_raises_before_anything_moves(simulator, query):
    query, before, run = query(gk.upload(FRAME)), gk.transfers(), gk.last_run()
    with pytest.raises(gk.UnsupportedError):
        query.collect()
    assert (gk.transfers(), gk.last_run()) == (before, run)


@pytest.mark.parametrize(
    "query",
    [
        lambda t: pl.concat([t.select(x.cum_sum()), t.select(x.shift(1))]),
        lambda t: pl.concat([t.filter(x.cum_sum() > 3), t.filter(x.shift(1) > 3)]),
    ],
)
def test_every_reason_is_listed(lenient, query):
    table = gk.upload(FRAME)
    with gk.Config(strict=True), pytest.raises(gk.UnsupportedError) as raised:
        query(table).collect()
    for text in (" ".join(check(FRAME, query).fallbacks), str(raised.value), gk.explain(query(table))):
        assert "cum_sum" in text
        assert "shift" in text


@pytest.mark.parametrize(
    "finish",
    [
        lambda groups: groups.sort("x", descending=True).head(2),
        lambda groups: groups.top_k(2, by="x").sort("x"),
        lambda groups: groups.filter(x > 125_000).sort("key"),
        lambda groups: groups.sort("key").with_columns(share=x / x.sum(), rank=x.rank()),
        lambda groups: groups.select(in_python(x).median()),
        lambda groups: groups.join(pl.LazyFrame({"key": [1], "name": ["one"]}), on="key"),
    ],
)
def test_finishing_groups_is_no_fallback(simulator, finish):
    run = check(FRAME, lambda t: finish(t.group_by("key").agg(x.sum())))
    assert run.fallbacks == ()
    assert run.bytes_downloaded < 200


@pytest.mark.parametrize(
    "condition",
    [
        lambda keep: x.map_elements(keep, pl.Boolean),
        lambda keep: pl.when(y > 9).then(pl.map_batches([x], lambda s: keep(s[0]), pl.Boolean, is_elementwise=True)),
        lambda keep: pl.fold(False, lambda _, series: keep(series), [x]),
        lambda keep: pl.reduce(lambda _, series: keep(series), [y, x], return_dtype=pl.Boolean),
    ],
    ids=["map_elements", "map_batches", "fold", "reduce"],
)
def test_a_filter_in_python_is_never_pickled(lenient, condition):
    lock = threading.Lock()

    def keep(value):
        with lock:
            return value > 990

    assert check(FRAME, lambda t: t.filter(condition(keep))).fallbacks


def test_a_failed_cast_raises_polars_own_error(simulator):
    query = gk.upload(FRAME).select(x.cast(pl.Int8).sum())
    for strict in (False, True):
        with gk.Config(strict=strict), pytest.raises(pl.exceptions.InvalidOperationError, match="conversion"):
            query.collect()


def test_no_downloads_nests_and_ends(simulator):
    query = gk.upload(FRAME).select(x.max())
    with gk.no_downloads():
        with gk.no_downloads():
            gk.upload(FRAME)
        with pytest.raises(gk.TransferError, match="no_downloads"):
            query.collect()
    assert query.collect().item() == 999


@pytest.mark.quick
@pytest.mark.parametrize(
    "query",
    [
        lambda t: t,
        lambda t: t.select(pl.len()),
        lambda t: t.head(3),
        lambda t: t.filter(x > 5).select(pl.all().sum()),
        lambda t: t.select(pl.nth(-1)),
        lambda t: t.select(in_python(x).median()),
        lambda t: t.sql("SELECT * FROM self WHERE x < 5"),
        lambda t: t.unique().sort("x"),
    ],
)
def test_the_cpu_records_a_run_and_ignores_strict_and_strategy(query):
    before = gk.transfers()
    with gk.Config(backend="cpu", strict=True, strategy="hash"), gk.no_downloads():
        run = check(FRAME, query)
    assert (run.backend, run.strategy, run.fallbacks, run.sources) == ("cpu", "polars", (), ())
    assert gk.transfers() == before


def test_the_cpu_scans_a_plain_frame():
    with gk.Config(backend="cpu", strict=True):
        query = gk.upload(FRAME).select(x.max())
        assert "PYTHON" not in query.explain()
        assert query.collect(engine="streaming").item() == 999
