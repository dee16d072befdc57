"""Tables larger than the device, and what happens when an allocation fails."""

from itertools import count

import numpy as np
import polars as pl
import pytest
from oracle import assert_same
from test_upload import ON_DEVICE, ON_HOST, assert_identical, frame_of

import gpukit as gk
from gpukit.backends.buffer import padded
from gpukit.backends.memory import Memory

pytestmark = pytest.mark.usefixtures("own_memory")
x, key, row = pl.col("x"), pl.col("key"), pl.int_range(60_000)
FRAME = pl.select(
    x=(row + 1).sqrt(),
    wide=row * 2**33,
    key=pl.when(row % 11 > 0).then((row % 7).cast(pl.String)),
    flag=row % 3 == 0,
)
STORED = 60_000 * 17.25
LIMIT = int(STORED / 4)
QUERIES = {
    "sum": lambda t: t.select(x.sum(), pl.col("wide").max()),
    "groups": lambda t: t.filter("flag").group_by("key", maintain_order=True).agg(x.mean(), pl.col("wide").last()),
    "hashed groups": lambda t: t.group_by(pl.col("wide") % 5 * 2**40).agg(x.max()).sort("wide"),
    "all rows": lambda t: t,
    "most rows": lambda t: t.filter(x > 20),
    "top": lambda t: t.filter(x > 240).sort("wide", descending=True).head(3),
    "slice": lambda t: t.slice(30_001, 5000),
    "concat": lambda t: pl.concat([t, t.filter(x < 9)]).select(pl.col("key").count()),
    "join": lambda t: t.join(t.group_by("key").agg(top=x.max()), on="key").select((x / pl.col("top")).max()),
    "window": lambda t: t.select((x - x.min().over("key")).max()),
}


def held(column="device_bytes"):
    return gk.memory()[column].sum()


def where(table):
    """The bytes of a table's columns on the device."""
    rows = gk.memory().filter(pl.col("table") == table._gpukit_table.id)
    return dict(rows.select("column", "device_bytes").iter_rows())


def agrees(table, query, frame=FRAME):
    assert_same(query(table).collect(), query(frame.lazy()).collect(engine="in-memory"))


class Allocations:
    """Stands between `Memory` and the driver."""

    def __init__(self):
        self.peak, self.refuses = 0, lambda used: False


@pytest.fixture
def allocations(monkeypatch):
    watch, enter = Allocations(), Memory._enter

    def watched(memory, allocator, nbytes):
        used = memory.used + padded(nbytes)
        if watch.refuses(used):
            raise gk.DeviceMemoryError("the driver has no room")
        watch.peak = max(watch.peak, used)
        return enter(memory, allocator, nbytes)

    monkeypatch.setattr(Memory, "_enter", watched)
    return watch


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
@pytest.mark.parametrize("limit_first", [True, False], ids=["limit first", "upload first"])
def test_a_table_four_times_the_limit(backend, allocations, query, limit_first):
    gk.Config(memory_limit=LIMIT if limit_first else None)
    table = gk.upload(FRAME)
    gk.Config(memory_limit=LIMIT)
    assert held() <= LIMIT
    assert held() + held("host_bytes") >= STORED
    if not limit_first:
        allocations.peak = 0
    agrees(table, query)
    assert allocations.peak <= LIMIT


@pytest.mark.quick
def test_a_streamed_query_uploads_only_what_it_reads_and_spills_nothing(backend):
    table = gk.upload(FRAME)
    gk.Config(memory_limit=LIMIT)
    for _ in range(3):
        agrees(table, lambda t: t.select(x.sum()))
    run = gk.last_run()
    assert "morsels" in run.reason
    assert run.bytes_uploaded == 8 * FRAME.height
    assert run.bytes_downloaded < 1000


def test_the_least_recently_used_moves_first(simulator):
    frame = FRAME.select(x)
    first, second, third = (gk.upload(frame) for _ in range(3))
    first.select(x.sum()).collect()
    gk.Config(memory_limit=2.5 * 8 * frame.height)
    assert [where(table)["x"] > 0 for table in (first, second, third)] == [True, False, True]


def test_a_table_in_use_comes_back_but_two_in_turn_do_not_swap(simulator):
    frame = FRAME.select(x)
    first, second = gk.upload(frame), gk.upload(frame)
    gk.Config(memory_limit=1.5 * 8 * frame.height)

    def after(*tables):
        for table in tables:
            agrees(table, lambda t: t.select(x.sum()), frame)
        return where(first)["x"] > 0, where(second)["x"] > 0

    assert after(first, second, first) == (False, True)
    assert after(first) == (True, False)
    gk.Config(memory_limit=None)
    assert after(second) == (True, True)
    assert held("host_bytes") == 0
    assert "morsels" not in gk.last_run().reason


def test_a_full_device_spills_with_no_limit_set(backend, allocations):
    allocations.refuses = lambda used: used > 3.2 * STORED
    tables = [gk.upload(FRAME) for _ in range(4)]
    assert held("host_bytes") > STORED / 2
    for table in tables:
        agrees(table, QUERIES["groups"])


def test_appending_to_a_spilled_table(backend, allocations):
    table = gk.upload(FRAME)
    gk.Config(memory_limit=LIMIT)
    allocations.peak, more = 0, FRAME.head(9).with_columns(key=pl.lit("new"), flag=pl.lit(None, pl.Boolean))
    grown = gk.append(table, more)
    agrees(grown, lambda t: t.tail(3000), pl.concat([FRAME, more]))
    assert allocations.peak <= LIMIT
    gk.Config(memory_limit=None)
    agrees(grown, QUERIES["groups"], pl.concat([FRAME, more]))


def test_arrays_never_move_and_count_against_the_limit(backend):
    gk.Config(memory_limit=100_000)
    array = gk.to_device(np.arange(10_000))
    with pytest.raises(gk.DeviceMemoryError, match="memory_limit=100,000"):
        gk.to_device(np.arange(10_000))
    assert array.to_numpy().tolist() == list(range(10_000))


def test_with_no_room_at_all_the_host_decodes_the_table(backend):
    frame = frame_of(ON_DEVICE | ON_HOST)
    table = gk.append(gk.upload(frame), frame)
    gk.Config(memory_limit=1)
    assert held() == 0
    with pytest.raises(gk.DeviceMemoryError):
        table.collect()
    with gk.Config(strict=False):
        assert_identical(table.collect(), pl.concat([frame, frame]))
        assert "memory_limit" in gk.last_run().fallbacks[0]
        assert_identical(table.head(3).collect(), frame.head(3))
        with gk.no_downloads(), pytest.raises(gk.TransferError):
            table.collect()


def test_spilling_is_a_download(simulator):
    frame = FRAME.select(x)
    gk.Config(memory_limit=1.5 * 8 * frame.height)
    table = gk.upload(frame)
    with gk.no_downloads(), pytest.raises(gk.TransferError):
        gk.upload(frame)
    agrees(table, lambda t: t, frame)


SMALL = FRAME.head(300)


@pytest.mark.parametrize("name", ["groups", "hashed groups", "most rows", "sorted", "concat"])
@pytest.mark.parametrize("lasts", [False, True], ids=["once", "from then on"])
def test_failing_each_allocation_in_turn_loses_nothing(backend, allocations, name, lasts):
    query = (QUERIES | {"sorted": lambda t: t.sort("flag", maintain_order=True).select("wide")})[name]
    frame = pl.concat([SMALL, SMALL.with_columns(x * 20, key=pl.lit("new"))]).select("x", "wide", "key", "flag")
    want = query(frame.lazy()).collect(engine="in-memory")
    for failing in count():
        allocations.refuses = lambda used: False
        table, calls = gk.append(gk.upload(frame.head(300)), frame.tail(300)), count()
        allocations.refuses = lambda used, calls=calls, n=failing: next(calls) >= n if lasts else next(calls) == n
        with gk.Config(strict=False):
            assert_same(query(table).collect(), want)
        was_reached, fallbacks = next(calls) > failing, gk.last_run().fallbacks
        assert bool(fallbacks) == was_reached or not lasts
        allocations.refuses = lambda used: False
        assert_same(table.collect(), frame)
        if not was_reached:
            break
    assert failing > 5


@pytest.mark.parametrize(
    ("limit", "error"),
    [(0, ValueError), (-1, ValueError), (float("nan"), ValueError), ("1GB", TypeError), (True, TypeError)],
)
def test_a_bad_limit_is_refused(limit, error):
    with pytest.raises(error, match="memory_limit"):
        gk.Config(memory_limit=limit)


def test_memory_lists_each_column_until_its_table_is_dropped(anywhere):
    before = gk.memory().height
    table = gk.upload(FRAME)
    rows = gk.memory().slice(before)
    assert rows["column"].to_list() == FRAME.columns
    assert rows.select("backend", "rows").unique().rows() == [(anywhere, FRAME.height)]
    assert rows["host_bytes" if anywhere == "cpu" else "device_bytes"][0] == 8 * FRAME.height
    query = table.select(x.sum())
    del table
    assert gk.memory().height == before + FRAME.width
    del query
    assert gk.memory().height == before


@pytest.mark.parametrize("by_id", [False, True])
def test_a_freed_table_says_so(anywhere, by_id):
    before, table = gk.memory().height, gk.upload(FRAME)
    handle = gk.memory()["table"].max() if by_id else table
    gk.free(handle)
    gk.free(handle)
    assert gk.memory().height == before
    with pytest.raises(gk.GpukitError, match="was freed"):
        table.select(x.sum()).collect()


def test_free_gives_memory_back_though_queries_remain(device):
    before, table = device.memory.used, gk.upload(FRAME)
    query = table.filter(pl.col("key") == "1").select(x.sum())
    query.collect()
    gk.free(table)
    assert device.memory.used == before
    with pytest.raises(gk.GpukitError, match="was freed"):
        query.collect()


def test_free_refuses_what_is_no_table(simulator):
    for wrong, error in [(FRAME, TypeError), (True, TypeError), (10**9, ValueError), (FRAME.lazy(), ValueError)]:
        with pytest.raises(error):
            gk.free(wrong)


def test_the_pinned_pool_settles_and_makes_room_for_small_blocks(monkeypatch):
    cupy, pinned = pytest.importorskip("cupy"), []
    from gpukit.backends import cuda

    class Block:
        def __init__(self, size, _flags):
            self.memory = np.empty(size, np.uint8)
            self.size, self.ptr = size, self.memory.ctypes.data
            pinned.append(size)

    def query(*megabytes):
        """Which of its results are pinned. It reads a count first."""
        pool.take(4)
        return [each is not None for each in [pool.take(size << 20) for size in megabytes]]

    monkeypatch.setattr(cupy.cuda, "PinnedMemory", Block)
    pool = cuda._PinnedPool(cuda._RESULT_BYTES)
    assert query(*[64] * 6) == [True] * 4 + [False] * 2
    pinned.clear()
    assert query(*[64] * 6) == [True] * 4 + [False] * 2
    assert pinned == []
    query(4, 8)
    assert query(4, 8) == [True, True]


def test_memory_agrees_with_the_driver(backend):
    if backend != "cuda":
        pytest.skip("only CUDA tells how much memory is free")
    import cupy

    frame = pl.select(x=pl.int_range(1 << 25) * 2**33)
    gk.upload(frame).select(x.max()).collect()
    before, free = held(), cupy.cuda.runtime.memGetInfo()[0]
    table = gk.upload(frame)
    assert free - cupy.cuda.runtime.memGetInfo()[0] == pytest.approx(held() - before, rel=0.05)
    gk.free(table)
    assert free - cupy.cuda.runtime.memGetInfo()[0] < 0.05 * 8 * frame.height
