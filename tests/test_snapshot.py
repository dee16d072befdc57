"""A table is a snapshot, and its memory goes with its last reference."""

import gc
import weakref
from contextlib import suppress

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import gpukit as gk
from gpukit.backends.device import Buffer
from gpukit.table import arrow

x = pl.col("x")
FRAME = pl.DataFrame({"x": range(300), "s": ["a", "b", None] * 100, "f": [1e-300, 1.0, 1e300] * 100})


@pytest.mark.quick
@pytest.mark.parametrize("name", ["simulator", "cpu"])
@pytest.mark.parametrize(("wrap", "block"), [(pa.table, 8), (pl.DataFrame, 8), (pl.LazyFrame, 8), (pl.DataFrame, 7)])
def test_later_changes_to_the_source_never_show(monkeypatch, name, wrap, block):
    monkeypatch.setattr(arrow, "_GATHER_ROWS", block)
    numbers, text = np.arange(8), bytearray(b"abcdefghijklmnop" * 8)
    shared, offsets = pa.array(numbers), pa.py_buffer(np.arange(9) * 16)
    columns = {
        "number": shared,
        "float": pa.array(numbers.view(np.float64)),
        "list": pa.LargeListArray.from_arrays(np.arange(9), shared),
        "array": pa.FixedSizeListArray.from_arrays(shared, 1),
        "struct": pa.StructArray.from_arrays([shared], ["field"]),
        "string": pa.Array.from_buffers(pa.large_string(), 8, [None, offsets, pa.py_buffer(text)]),
        "binary": pa.Array.from_buffers(pa.large_binary(), 8, [None, offsets, pa.py_buffer(text)]),
    }
    source = wrap(columns)
    want = pl.DataFrame(columns).rows()
    with gk.Config(backend=name):
        table = gk.upload(source)
    numbers[:], text[:] = 99, b"z" * len(text)
    assert pl.DataFrame(columns).rows() != want
    assert table.collect().rows() == want


@pytest.mark.parametrize("name", ["simulator", "cpu"])
def test_changing_a_frame_or_a_result_in_place_never_shows(name):
    frame = pl.DataFrame({"x": [1, 2], "half": pl.Series([1, 2], dtype=pl.Float16), "list": [[1], [2]]})
    want = frame.rows()
    with gk.Config(backend=name):
        table = gk.upload(frame)
    for each in (frame, table.collect()):
        each[0, "x"] = 9
        each.extend(each.clone())
        each.columns = ["a", "b", "c"]
    assert table.collect().rows() == want


@pytest.mark.parametrize("rows", [1, 8])
def test_later_changes_to_appended_numbers_never_show(anywhere, rows):
    numbers = np.arange(rows)
    frame = pl.DataFrame({"x": numbers}).set_sorted("x")
    table = gk.append(gk.upload(frame), frame)
    numbers[:] = 99
    assert frame["x"][0] == 99
    assert table.collect()["x"].to_list() == [*range(rows)] * 2


def test_the_same_address_is_read_again(simulator):
    numbers = np.ones(64, np.int64)
    frame = pl.DataFrame({"x": numbers})
    first = gk.upload(frame)
    numbers[:] = 2
    assert [table.select(x.sum()).collect().item() for table in (first, gk.upload(frame))] == [64, 128]


def test_results_are_never_cached(simulator):
    query = gk.upload(FRAME).select(x.sum())
    for _ in range(2):
        before = gk.transfers()
        query.collect()
        assert (gk.transfers() - before).downloads == 1


@pytest.mark.parametrize("name", ["simulator", "cpu"])
def test_the_source_is_left_as_it_was(name):
    part = FRAME.with_columns(
        list=pl.concat_list(x), decimal=x.cast(pl.Decimal(9, 2)), kind=pl.col("s").cast(pl.Categorical)
    )
    frame = pl.concat([part] * 3, rechunk=False)
    chunks = frame.n_chunks("all")
    with gk.Config(backend=name):
        gk.upload(frame).collect()
    assert frame.n_chunks("all") == chunks
    assert_frame_equal(frame, pl.concat([part] * 3))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", ["simulator", "cpu"])
def test_the_source_is_not_kept(no_collector, name):
    numbers = np.arange(64.0)
    alive = weakref.ref(numbers)
    with gk.Config(backend=name):
        table = gk.upload(pl.DataFrame({"x": numbers}).with_columns(pl.struct(x).alias("struct")))
    del numbers
    assert alive() is None
    assert table.select(x.max()).collect().item() == 63


@pytest.fixture
def buffers(no_collector, monkeypatch):
    """The buffers that were made during the test and are still alive."""
    alive, initialise = weakref.WeakSet(), Buffer.__init__

    def track(buffer, *fields):
        initialise(buffer, *fields)
        alive.add(buffer)

    monkeypatch.setattr(Buffer, "__init__", track)
    return alive


def lenient(query, **options):
    with gk.Config(strict=False):
        return query.collect(**options)


def forbidden(query, **options):
    with gk.no_downloads():
        lenient(query, **options)


def forced(query):
    with gk.Config(strategy="histogram"):
        query.collect()


USES = {
    "nothing": lambda t: None,
    "aggregate": lambda t: t.filter(pl.col("s") != "b").group_by("s").agg(x.sum(), pl.col("f").sum()).collect(),
    "rows": lambda t: t.filter(x > 7).collect(),
    "explain": lambda t: gk.explain(t.sort("x").select(x.median())),
    "collect_all": lambda t: pl.collect_all([t.select(x.sum()), t.select(x.max())]),
    "fallback": lambda t: lenient(t.filter(x > 7).select(x.median())),
    "partial filter": lambda t: lenient(t.filter(x > 7, x.hash() > 0)),
    "named engine": lambda t: lenient(t.filter(x > 7), engine="in-memory"),
}
FAILURES = {
    "strict": lambda t: t.select(x.skew()).collect(),
    "strict on a named engine": lambda t: t.collect(engine="in-memory"),
    "no downloads": lambda t: forbidden(t.select(x.sum())),
    "no downloads in a fallback": lambda t: forbidden(t.filter(x.hash() > 0)),
    "forced strategy": lambda t: forced(t.select(pl.col("f").sum())),
    "failed cast": lambda t: lenient(t.select(x.cast(pl.Int8))),
    "missing column": lambda t: t.select("nope").collect(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_memory_goes_with_the_last_reference(simulator, buffers, use):
    table = gk.upload(FRAME)
    kept = use(table), gk.history()
    assert buffers
    del table
    assert not buffers, f"held by {kept}"


@pytest.mark.parametrize("use", FAILURES.values(), ids=FAILURES)
def test_memory_goes_after_an_error(simulator, buffers, use):
    table = gk.upload(FRAME)
    with suppress(gk.GpukitError, pl.exceptions.PolarsError):
        use(table)
        pytest.fail("nothing was raised")
    del table
    assert not buffers


def test_a_query_keeps_its_table_and_no_scratch_memory(backend, buffers):
    query = gk.upload(FRAME.select(x)).filter(x > 7)
    held = len(buffers)
    assert query.collect().height == 292
    assert len(buffers) == held == 1
    del query
    assert not buffers


def test_a_failed_upload_keeps_nothing(simulator, buffers, monkeypatch):
    def allocate(nbytes, allocate=simulator.allocate):
        if len(buffers) == 2:
            raise gk.DeviceMemoryError("full")
        return allocate(nbytes)

    monkeypatch.setattr(simulator, "allocate", allocate)
    with suppress(gk.DeviceMemoryError):
        gk.upload(FRAME)
        pytest.fail("nothing was raised")
    assert not buffers
