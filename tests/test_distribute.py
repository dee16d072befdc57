"""One table over the workers of a real Dask cluster, whose processes talk on loopback."""

import gc
import os

import polars as pl
import pytest
from conftest import find_device
from dask.utils import key_split
from distributed import Client, LocalCluster
from oracle import assert_same
from spreading import FRAME, QUERIES, comes_true, n, x

import gpukit as gk
from benchmarks import flight_queries
from gpukit.query.spread import cluster

WORKERS = 2


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0, "silence_logs": 50}
    with (
        LocalCluster(n_workers=WORKERS, threads_per_worker=1, processes=True, **options) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


def scans(frame, folder, count=3):
    paths = [folder / f"{number}.parquet" for number in range(count)]
    for path, rows in zip(paths, frame.iter_slices(-(-frame.height // count)), strict=True):
        rows.write_parquet(path)
    return [pl.scan_parquet(path) for path in paths]


@pytest.fixture
def table(client, simulator, tmp_path):
    return gk.distribute(scans(FRAME, tmp_path), client)


def agrees(query, table):
    assert_same(query(table).collect(), query(FRAME.lazy()).collect(engine="in-memory"))
    return gk.last_run()


def addresses(run):
    return [share.device.rpartition(" at ")[2] for share in run.shares]


def die_in_the_next_query():
    from gpukit.query.spread import part

    part.answer = lambda *_: os._exit(1)


def kill_every_worker(client):
    with pytest.raises(OSError):  # noqa: PT011
        client.run(os._exit, 1)


def held_bytes():
    from gpukit.backends import discovery

    return discovery.find("simulator").memory.used


@pytest.mark.quick
def test_queries_give_polars_answers(client, anywhere, tmp_path):
    table = gk.distribute(scans(FRAME, tmp_path), client)
    for query in list(QUERIES.values())[:: 1 if anywhere == "cpu" else 3]:
        assert agrees(query, table).backend == anywhere
    run = agrees(QUERIES["sums"], table)
    assert addresses(run) == sorted(client.nthreads())
    assert (run.rows, [share.rows for share in run.shares]) == (300, [200, 100])
    assert {key_split(key) for key in client.who_has()} == {"gpukit"}


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_questions_about_flights(client, where, tmp_path):
    gk.Config(backend=where if where == "cpu" else find_device(where).backend, strict=True)
    frames = flight_queries.load()
    frames["flights"] = frames["flights"][:: 1 if where == "cuda" else 5]
    host = {name: frame.lazy() for name, frame in frames.items()}
    tables = host | {
        "flights": gk.distribute(scans(frames["flights"], tmp_path, WORKERS), client),
        "planes": gk.upload(frames["planes"]),
    }
    for question in flight_queries.QUESTIONS.values():
        assert_same(question(tables).collect(), question(host).collect(engine="in-memory"), ordered=False)
        assert (gk.last_run().backend, sum(share.rows > 0 for share in gk.last_run().shares)) == (where, WORKERS)


def test_what_a_device_cannot_do_stays_on_its_worker(table):
    def query(t):
        return t.select((n.cast(pl.Int128) * 10**20).abs().max())

    with pytest.raises(gk.UnsupportedError, match="128"):
        query(table).collect()
    with gk.Config(strict=False):
        run = agrees(query, table)
    assert run.fallbacks
    assert sum(share.bytes_returned for share in run.shares) < 100


def test_the_other_tools(table):
    query = QUERIES["join"](table)
    assert "300 rows on simulator" in gk.explain(query)
    assert gk.compare(query).agrees
    assert gk.memory().filter(pl.col("device").str.contains("Dask"))["device_bytes"].sum() > 0
    with pytest.raises(gk.UnsupportedError, match="distribute the new rows"):
        gk.append(table, FRAME)
    with gk.no_downloads(), pytest.raises(gk.TransferError):
        query.collect()
    with gk.no_downloads():
        agrees(lambda t: t.select(pl.len()), table)


@pytest.mark.parametrize("how", ["drop", "free"])
def test_the_workers_memory_goes_with_the_table(client, simulator, tmp_path, how):
    gc.collect()  # the tables in earlier tests' tracebacks
    table = gk.distribute(scans(FRAME, tmp_path), client)
    agrees(QUERIES["join"], table)
    assert all(client.run(held_bytes).values())
    if how == "free":
        gk.free(table)
    else:
        del table
    assert comes_true(lambda: not any(client.run(held_bytes).values()))


def test_bad_parts_are_named(client, simulator, tmp_path):
    parts = scans(FRAME, tmp_path)
    with pytest.raises(ValueError, match=r"part 1 .*1\.parquet.* has the schema"):
        gk.distribute([parts[0], parts[1].cast({"k": pl.Int8})], client)
    (tmp_path / "torn.parquet").write_bytes(b"PAR1")
    for name in ("torn", "absent"):
        with pytest.raises(gk.GpukitError, match=r"part 3.* cannot be read"):
            gk.distribute([*parts, pl.scan_parquet(tmp_path / f"{name}.parquet")], client)
    with pytest.raises(gk.GpukitError, match=r"part 1 .* cannot be read.*by zero"):
        gk.distribute([parts[0], parts[1].select(x.map_batches(lambda _: 1 / 0, pl.Float64))], client)
    with pytest.raises(ValueError, match="part 0 cannot be sent"):
        gk.distribute([pl.LazyFrame({"o": [object()]})], client)
    with pytest.raises(ValueError, match="part 0 reads an uploaded table"):
        gk.distribute([gk.upload(FRAME)], client)
    with pytest.raises(ValueError, match="at least one"):
        gk.distribute([], client)
    for arguments, words in (((parts[0], client), "list of"), ((["a"], client), "part 0"), ((parts, None), "client")):
        with pytest.raises(TypeError, match=words):
            gk.distribute(*arguments)


def test_the_workers_codes_for_categories_never_show(client):
    def fingerprint(others):
        own = pl.Categorical(pl.Categories.random())
        _met_first = pl.Series(others, dtype=own)
        return cluster._fingerprint(pl.Series([["u"], ["v"]], dtype=pl.List(own)).to_frame())

    assert fingerprint([]) == fingerprint(["w"])
    frame = pl.DataFrame({"c": [*"zyxw"]}).cast(pl.Categorical(pl.Categories("letters")))
    frame = frame.with_columns(nested=pl.concat_list("c"))
    with gk.Config(backend="cpu"):
        table = gk.distribute([each.lazy() for each in frame.iter_slices(2)], client)
    for value in (pl.col("c").to_physical(), pl.col("nested").to_physical(), pl.col("nested").hash()):
        assert_same(table.select(value).collect(), frame.select(value))


def test_a_closed_client_is_an_error(client, simulator):
    with Client(client.scheduler.address, set_as_default=False) as other:
        table = gk.distribute([FRAME.lazy()], other)
        agrees(QUERIES["sums"], table)
    with pytest.raises(gk.GpukitError, match="client is closed"):
        table.select(x.sum()).collect()
    with pytest.raises(gk.GpukitError, match="client is closed"):
        gk.distribute([FRAME.lazy()], other)


@pytest.mark.parametrize("backend", ["simulator", "cuda"], indirect=True)
def test_a_worker_that_is_killed_during_a_query_costs_only_time(client, backend, tmp_path):
    client.wait_for_workers(WORKERS)
    table = gk.distribute(scans(FRAME, tmp_path), client)
    doomed = addresses(agrees(QUERIES["ends"], table))[0]
    client.run(die_in_the_next_query, workers=[doomed])
    assert doomed not in addresses(agrees(QUERIES["ends"], table))


def test_a_lost_part_is_read_again_unless_it_has_changed(client, simulator, tmp_path):
    client.wait_for_workers(WORKERS)
    (tmp_path / "steady").mkdir()
    steady, changing = (gk.distribute(scans(FRAME, each), client) for each in (tmp_path / "steady", tmp_path))
    doomed = addresses(agrees(QUERIES["ends"], changing))[0]
    FRAME.head(100).reverse().write_parquet(tmp_path / "0.parquet")
    agrees(QUERIES["ends"], changing)
    kill_every_worker(client)
    assert doomed not in addresses(agrees(QUERIES["ends"], steady))
    with pytest.raises(gk.GpukitError, match=r"part 0 .*0\.parquet.*contents have changed"):
        changing.select(x.sum()).collect()
