"""One table over several devices of one machine."""

import gc
import statistics
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from conftest import find_device
from generators import applied, filters, frames, pools
from groupings import AGGREGATES, KEYS
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, check
from spreading import FRAME, NAMES, QUERIES, comes_true, k, n, s, x
from test_properties import EFFORT, grouped, hold, joins, kept, named, steps

import gpukit as gk
from benchmarks import flight_queries
from gpukit.backends import discovery
from gpukit.backends.simulator import SimulatorDevice
from gpukit.query.resident import catalog
from gpukit.query.spread import merging, part, rounds
from gpukit.widgets import RunPanel, Workbench

BYTE = n.cast(pl.Int8)


def listed(backend):
    return next(each for each in gk.devices() if each.backend == backend)


@pytest.fixture
def three(backend):
    with gk.Config(devices=[listed(backend)] * 3):
        yield backend


@pytest.fixture(params=["simulator", "cpu"])
def three_anywhere(request):
    with gk.Config(devices=[listed(request.param)] * 3, strict=True):
        yield request.param


@pytest.fixture
def spread(simulator):
    with gk.Config(devices=[listed("simulator")] * 3):
        yield gk.upload(FRAME)


def agrees(query, table, frame=FRAME, **comparison):
    assert_same(query(table).collect(), query(frame.lazy()).collect(engine="in-memory"), **comparison)
    return gk.last_run()


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize("backend", ["simulator", "cuda"], indirect=True)
def test_a_device_beside_the_cpu_gives_polars_answers(backend, name):
    with gk.Config(devices=map(listed, (backend, "cpu", backend))):
        assert check(FRAME, QUERIES[name]).backend == f"{backend} + cpu"


@pytest.mark.parametrize("backend", ["wgpu", "cuda"], indirect=True)
def test_questions_about_flights(three):
    frames = flight_queries.load()
    frames["flights"] = frames["flights"][:: 1 if three == "cuda" else 40]
    host, resident = ({name: make(frame) for name, frame in frames.items()} for make in (pl.DataFrame.lazy, gk.upload))
    for question in flight_queries.QUESTIONS.values():
        assert_same(question(resident).collect(), question(host).collect(engine="in-memory"), ordered=False)
        assert (gk.last_run().backend, len(gk.last_run().shares)) == (three, 3)


@settings(max_examples=12 * EFFORT)
@given(data=st.data(), frame=frames(), ordered=st.booleans())
def test_random_aggregates_match(three_anywhere, data, frame, ordered):
    hold(frame, grouped(data, frame, least_keys=0, ordered=ordered), ordered=ordered)


@pytest.fixture
def many_states(monkeypatch):
    monkeypatch.setattr(merging, "LEAST_STATES", 0)


@pytest.mark.parametrize(
    ("name", "is_on_device"), [("counts", True), ("sums", True), ("means", True), ("sql", False), ("distinct", False)]
)
def test_many_states_are_merged_on_a_device(three, many_states, name, is_on_device):
    assert ("merged on" in check(FRAME, QUERIES[name]).reason) is is_on_device


def test_under_a_limit_no_merge_takes_the_devices_memory(spread, many_states):
    with gk.Config(memory_limit=1 << 30):
        assert "merged on" not in agrees(QUERIES["sums"], spread).reason


@settings(max_examples=6 * EFFORT)
@given(data=st.data(), frame=frames(), ordered=st.booleans())
@pytest.mark.parametrize("backend", ["wgpu", "cuda"], indirect=True)
def test_random_merges_on_a_device_match(three, many_states, data, frame, ordered):
    hold(frame, grouped(data, frame, least_keys=1, ordered=ordered), ordered=ordered)


@settings(max_examples=10 * EFFORT)
@given(data=st.data(), frame=frames(), chain=st.lists(steps(), max_size=2))
def test_random_steps_and_joins_match(three_anywhere, data, frame, chain):
    chain = data.draw(st.permutations([*chain, data.draw(joins(frame))]))
    with gk.Config(strict=False):
        hold(frame, lambda table: reduce(pl.LazyFrame.pipe, chain, table))


@settings(max_examples=8 * EFFORT)
@given(data=st.data(), frame=frames())
def test_random_rows_and_windows_match(three_anywhere, data, frame):
    pool = data.draw(pools(frame, 4))
    conditions, keys = data.draw(filters(frame, pool)), data.draw(st.lists(applied(KEYS, frame, pool), max_size=2))
    value = data.draw(applied(AGGREGATES, frame, pool).filter(lambda each: "implode" not in str(each)))
    outputs = named("x", [*(each.expr for each in pool), value.over(keys) if keys else value])
    hold(frame, lambda table: kept(table, conditions).with_columns(outputs))


@pytest.mark.parametrize("rows", [0, 2])
def test_parts_may_be_empty(three_anywhere, rows):
    for name in ("counts", "means", "moments", "quantiles", "whole", "tail", "join", "windows"):
        check(FRAME.slice(1, rows), QUERIES[name])


def test_a_part_of_one_row_divides_as_the_whole_table_does(three_anywhere):
    check(pl.DataFrame({"x": [3.0, 49.0, 3.0]}), lambda t: t.select(x / 10, y=x // 49, z=x % 49), exact=True)


def test_rows_of_no_columns_are_counted(three_anywhere):
    assert check(FRAME, lambda t: t.filter(x > 3).drop(FRAME.columns)).rows == FRAME.height


@pytest.mark.parametrize("base", [1e9 + 0.1, 10**15])
def test_a_variance_far_from_zero_loses_nothing_in_the_merge(spread, base):
    values = [base + step * step % 7 for step in range(10)]
    got = gk.upload(pl.DataFrame({"x": values})).select(x.var()).collect().item()
    assert got == pytest.approx(statistics.variance(values), rel=1e-14)


def test_a_count_that_passes_uint32_raises(spread, monkeypatch):
    """Each part claims two billion rows."""

    def inflated(*arguments):
        given = answer(*arguments)
        return replace(given, frames=[each.with_columns(pl.all() * 20_000_000) for each in given.frames])

    answer = part.answer
    monkeypatch.setattr(part, "answer", inflated)
    monkeypatch.setattr(catalog.behind(spread, "test"), "rows", 6 * 10**9)
    assert spread.select(pl.len().cast(pl.Int64)).collect().item() == 6 * 10**9
    assert spread.sql("SELECT count(*) FROM self").collect().item() == 6 * 10**9
    with pytest.raises(gk.GpukitError, match="passes the largest UInt32"):
        spread.select(pl.len()).collect()


@pytest.mark.quick
def test_the_run_and_its_panel_show_each_device(spread):
    run = agrees(lambda t: t.head(250).select(x.sum()), spread)
    assert (run.rows, [share.rows for share in run.shares]) == (250, [100, 100, 50])
    assert all(share.seconds > 0 and share.device in RunPanel(run).value for share in run.shares)
    assert run.bytes_read > 0
    assert run.sources
    assert "distinct pairs" not in run.reason
    assert "distinct pairs" in agrees(QUERIES["quantiles"], spread).reason
    with gk.Config(devices=None):
        assert check(FRAME, QUERIES["counts"]).shares == ()


def test_what_parts_return_does_not_grow_with_their_rows(spread):
    longer = gk.upload(pl.concat(each for third in FRAME.iter_slices(100) for each in [third] * 20))
    sizes = []
    for table in (spread, longer):
        table.group_by("k").agg(x.mean(), s.n_unique(), spread=x.std(), middle=x.median()).collect()
        sizes.append([share.bytes_returned for share in gk.last_run().shares])
    assert sizes[0] == sizes[1]


def test_rows_go_by_free_memory(simulator, monkeypatch, own_memory):
    monkeypatch.setitem(discovery._found, "wgpu", other := SimulatorDevice())
    monkeypatch.setattr(simulator, "free_bytes", lambda: 4e9)
    monkeypatch.setattr(other, "free_bytes", lambda: 1e9)
    with gk.Config(devices=map(listed, ("simulator", "wgpu", "simulator"))):
        assert [share.rows for share in check(FRAME, QUERIES["join"]).shares] == [120, 60, 120]
    assert other.programs


@pytest.mark.parametrize(("adapter", "count"), [("NVIDIA H200 on Vulkan", 2), ("AMD Radeon on Vulkan", 3)])
def test_all_counts_each_card_once(monkeypatch, adapter, count):
    found = {key: SimulatorDevice() for key in ("cuda", "cuda:1", "wgpu")}
    for index, (device, name) in enumerate(zip(found.values(), ["NVIDIA H200"] * 2 + [adapter], strict=True)):
        device.name, device.emulated, device.index, device.cards = name, False, index % 2, 2 - index // 2
    monkeypatch.setattr(discovery, "_found", found)
    assert [each.index for each in gk.devices() if each.backend == "cuda"] == [0, 1]
    with gk.Config(backend="auto", devices="all"):
        assert len(check(FRAME, QUERIES["counts"]).shares) == count
    assert found["cuda:1"].programs


def test_one_of_several_cards_leaves_the_current_one_alone(monkeypatch):
    card = find_device("cuda")
    from gpukit.backends.cards import SwitchingDevice, runtime

    monkeypatch.setitem(discovery._found, "cuda", SwitchingDevice(card.index, card.cards))
    switches, set_device = [], runtime.setDevice
    monkeypatch.setattr(runtime, "getDevice", lambda: 99)
    monkeypatch.setattr(runtime, "setDevice", lambda index: (switches.append(index), set_device(card.index)))
    with gk.Config(devices=[listed("cuda")] * 2, strict=True):
        check(FRAME, QUERIES["join"])
    gc.collect()
    assert switches.count(99) == switches.count(card.index) > 0


def test_the_devices_setting(simulator):
    for value, error in (("both", ValueError), ([], ValueError), (["simulator"], TypeError), (2, TypeError)):
        with pytest.raises(error, match="devices must"):
            gk.Config(devices=value)
    gk.Config(devices=[gk.DeviceInfo("simulator", "", True, index=7)])
    with pytest.raises(gk.NoDeviceError, match="no device 7"):
        gk.upload(FRAME)
    gk.Config(devices=[listed("simulator")] * 2)
    with gk.Config(backend="cpu"):
        assert check(FRAME, QUERIES["sums"]).backend == "cpu"
    assert len(check(FRAME, QUERIES["sums"]).shares) == 2


def test_a_scan_is_read_by_ranges(spread, tmp_path):
    FRAME.write_parquet(tmp_path / "rows.parquet", row_group_size=70)
    scan = pl.scan_parquet(tmp_path / "rows.parquet")
    assert_same(gk.upload(scan).collect(), FRAME)
    assert_same(gk.upload(scan.filter("flag")).collect(), FRAME.filter("flag"))


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        (lambda t: t.select(n.cum_sum()), "cum_sum"),
        (lambda t: t.join(NAMES, how="cross").select(pl.col("name").max(), x.sum()), "cross join"),
        (lambda t: t.sort("x", maintain_order=True).with_row_index().select(pl.col("index").mean().over("k")), "sort"),
        (lambda t: pl.concat([t.filter("flag"), t.head(5)]).select(x.sum()), "concat"),
        (lambda t: t.select((n.cast(pl.Int128) * 10**20).abs()), "128"),
        (lambda t: t.select(n.cum_sum()).join(t.select(pl.col("n").cum_max()), on="n").sort("n"), "cum_"),
    ],
)
def test_rows_reach_polars_only_by_a_fallback(spread, query, reason):
    with pytest.raises(gk.UnsupportedError, match=reason):
        query(spread).collect()
    assert reason in gk.explain(query(spread))
    with gk.Config(strict=False):
        assert reason in " ".join(agrees(query, spread).fallbacks)


def test_threads_never_share_a_lookup_frame(spread, monkeypatch):
    """One that serialised it while another read its dtypes would hang."""
    frames, answer = [], part.answer
    monkeypatch.setattr(part, "answer", lambda *given: frames.extend(given[1].lookups) or answer(*given))
    agrees(QUERIES["join"], spread)
    assert len({id(frame._df) for frame in frames}) == 3


def test_functions_that_fill_polars_threads_may_query_the_table(three_anywhere):
    query, names = gk.upload(FRAME).select(n.max()), map(str, range(2 * pl.thread_pool_size()))
    added = pl.all().map_batches(lambda ones: ones * query.collect().item(), pl.Int64)
    got = pl.LazyFrame({name: [1] for name in names}).select(added).collect(engine="in-memory")
    assert set(got.row(0)) == {FRAME["n"].max()}


def test_a_large_lookup_is_a_fallback(spread, monkeypatch):
    def query(t):
        return t.join(t, on="at").select(pl.col("x_right").sum())

    assert not agrees(query, spread).fallbacks
    monkeypatch.setattr(rounds, "MOST_LOOKUP_ROWS", 200)
    with pytest.raises(gk.UnsupportedError, match="300 rows"):
        query(spread).collect()


def test_errors_are_those_of_polars(three_anywhere):
    with gk.Config(strict=False), pytest.raises(pl.exceptions.InvalidOperationError, match="'n'"):
        gk.upload(FRAME).select(n.cast(pl.Int8).max()).collect()


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.with_columns(y=BYTE).filter(n < n.mean()),
        lambda t: t.with_columns(y=BYTE).select(pl.when(n < 100).then("y")),
        lambda t: t.with_columns(y=BYTE).join(pl.LazyFrame({"k": [0]}), on="k"),
        lambda t: t.select(BYTE.filter(n < 100).sum()),
        lambda t: t.select(BYTE.filter(n < 100).median()),
        lambda t: t.group_by("k").agg(pl.when(n < 100).then(BYTE).sum()),
        lambda t: t.group_by("k").agg(pl.when(n.max() < 100).then(n.max().cast(pl.Int8))),
        lambda t: t.select(n.item(allow_empty=True)),
        lambda t: t.sql("SELECT n FROM self WHERE n > (SELECT n FROM self WHERE k = 0)"),
    ],
)
def test_a_later_condition_hides_no_error(three_anywhere, query):
    frame = pl.DataFrame({"k": [0, 0, 1], "n": [1, 2, 300]})
    with pytest.raises(pl.exceptions.PolarsError) as theirs:
        query(frame.lazy()).collect(engine="in-memory")
    with gk.Config(strict=False), pytest.raises(theirs.type):
        query(gk.upload(frame)).collect()


def test_categories_are_compared_across_a_row_as_in_polars(three_anywhere):
    frame = pl.DataFrame({"s": [*"zyx"], "k": [*"xzy"]}).cast(pl.Categorical(pl.Categories.random()))
    with gk.Config(strict=False):
        check(frame, lambda t: t.select(pl.max_horizontal(s, k)))


def test_a_mean_of_128_bits_does_not_wrap(three_anywhere):
    with gk.Config(strict=False):
        check(pl.DataFrame({"n": [2**127 - 1] * 4}, {"n": pl.Int128}), lambda t: t.select(n.mean()))


@pytest.mark.parametrize("values", [[1.0, float("inf")], [-1e308, 1e308]])
def test_bins_of_infinite_width_are_empty(three_anywhere, values):
    check(pl.DataFrame({"x": values}), lambda t: t.select(x.hist(bin_count=3)))


def test_a_forced_strategy_reaches_the_parts(spread):
    with gk.Config(strategy="sort"):
        assert agrees(QUERIES["quantiles"], spread).strategy == "sort"
    with gk.Config(strategy="single_pass"), pytest.raises(gk.UnsupportedError, match="cannot apply"):
        spread.group_by("x").len().collect()


def test_joins_and_concats_with_a_table_on_one_device(spread):
    with gk.Config(devices=None):
        names, whole = gk.upload(NAMES), gk.upload(FRAME)
    for sides in ((spread, names), (names, spread)):
        got = sides[0].join(sides[1], on="k").group_by("name").agg(x.sum()).collect()
        assert_same(got, FRAME.join(NAMES.collect(), on="k").group_by("name").agg(x.sum()), ordered=False)
    total = pl.concat([whole, spread, FRAME.lazy()]).group_by("k").agg(n.sum()).collect()
    assert_same(total, FRAME.group_by("k").agg(n.sum() * 3), ordered=False)


def test_explain_compare_and_collect_all(spread):
    before, query = gk.last_run(), QUERIES["join"](spread)
    assert "3 parts run the query" in gk.explain(query)
    assert gk.last_run() is before
    assert gk.compare(query).agrees
    queries = [QUERIES[name] for name in ("counts", "sql", "filter")]
    for got, query in zip(pl.collect_all([each(spread) for each in queries], engine=gk.Engine()), queries, strict=True):
        assert_same(got, query(FRAME.lazy()).collect())


def test_the_workbench_takes_a_table_on_two_backends(simulator):
    with gk.Config(devices=map(listed, ("simulator", "cpu"))):
        assert len(Workbench(QUERIES["sums"](gk.upload(FRAME))).run().shares) == 2


def test_a_result_is_uploaded_by_way_of_the_host(spread):
    with pytest.raises(gk.UnsupportedError, match="cannot stay"):
        gk.upload(spread.filter(k > 1))
    with gk.Config(strict=False):
        table = gk.upload(spread.filter(k > 1))
    assert "cannot stay" in gk.last_run().fallbacks[0]
    assert len(agrees(QUERIES["sums"], table, FRAME.filter(k > 1)).shares) == 3


def test_append_memory_and_free(three_anywhere, own_memory):
    first = gk.upload(FRAME)
    second = gk.append(first, FRAME.head(50))
    agrees(QUERIES["ends"], second, pl.concat([FRAME, FRAME.head(50)]))
    agrees(QUERIES["ends"], first)
    held = gk.memory()
    assert held["rows"].to_list() == [300] * FRAME.width + [350] * FRAME.width
    assert held["device_bytes" if three_anywhere == "simulator" else "host_bytes"].sum() > 0
    gk.free(first)
    with pytest.raises(gk.GpukitError, match="was freed"):
        first.select(x.sum()).collect()
    agrees(QUERIES["join"], second, pl.concat([FRAME, FRAME.head(50)]))
    del second
    assert gk.memory().is_empty()
    assert comes_true(lambda: find_device("simulator").memory.used == 0)


@pytest.mark.parametrize("value", [n.cast(pl.Int8), (n.cast(pl.Int128) * 10**20).abs()], ids=["fails", "falls back"])
def test_an_error_in_a_part_keeps_no_memory(simulator, own_memory, value):
    gc.disable()
    try:
        with gk.Config(devices=[listed("simulator")] * 2, strict=False), suppress(pl.exceptions.InvalidOperationError):
            gk.upload(FRAME).select(value.max()).collect()
        assert comes_true(lambda: simulator.memory.used == 0)
    finally:
        gc.enable()


def test_parts_stream_under_a_memory_limit(three, own_memory):
    frame = pl.select(k=pl.int_range(90_000) % 7, x=pl.int_range(90_000).sqrt())
    with gk.Config(memory_limit=500_000):
        assert check(frame, lambda t: t.group_by("k").agg(x.sum()).sort("k")).bytes_uploaded > 0


@pytest.mark.parametrize("shape", [(200, 90), (2, 5), (0, 3)])
def test_a_matrix_splits_by_rows(three, shape):
    matrix = sp.random_array(shape, density=0.2, format="csr", rng=0)
    resident, vectors = gk.sparse.upload(matrix), np.random.default_rng(0).random((shape[1], 2))
    np.testing.assert_allclose(resident @ vectors, matrix @ vectors, rtol=1e-12, strict=True)
    assert len(gk.last_run().shares) == 3
    assert sum(share.rows for share in gk.last_run().shares) == shape[0]
    there_and_back = resident.T @ (resident @ gk.to_device(vectors[:, 0]))
    np.testing.assert_allclose(there_and_back.to_numpy(), matrix.T @ (matrix @ vectors[:, 0]), rtol=1e-12)
