"""What it costs to spread a table: over two logical devices on one card, and over a local cluster."""

import logging
from collections.abc import Iterator
from statistics import median
from time import perf_counter

import polars as pl
from distributed import Client, LocalCluster

import gpukit as gk
from benchmarks import data, queries
from benchmarks.measure import check, ms, ours, print_table, verdict

_WORKERS, _GROUPS, _REPEATS = 4, 100, 30


def _two_devices(rows: int) -> Iterator[list[str]]:
    frame = data.groupby_task(rows).select("id4", "v1", "v2", "v3").hstack(data.keys(rows).select("uniform", "x"))
    yield from _one_and_two(frame, queries.FILTER_SUM, queries.Q4, queries.UNIFORM)
    yield from _one_and_two(pl.concat([frame.drop("uniform")] * 10, rechunk=False), queries.FILTER_SUM, queries.Q4)


def _one_and_two(frame: pl.DataFrame, *works: queries.Work) -> Iterator[list[str]]:
    whole = gk.upload(frame)
    backend = gk.to_device([0]).backend
    with gk.Config(devices=[next(each for each in gk.devices() if each.backend == backend)] * 2):
        halves = gk.upload(frame)
    for work in works:
        one, want = ours(lambda work=work: work.query(whole).collect(), budget=0.1)
        two, answer = ours(lambda work=work: work.query(halves).collect(), budget=0.1)
        check(answer, want)
        yield [work.name, f"{frame.height:,}", ms(one), ms(two), verdict(f"{two / one:.2f}x of 1.2x", two <= 1.2 * one)]


def _part(rows: int, number: int) -> pl.LazyFrame:
    """Its worker makes the rows."""
    row = pl.col("row")
    numbers = pl.LazyFrame().select(row=pl.int_range(number * rows, (number + 1) * rows))
    return numbers.select(id4=row % _GROUPS, v1=row % 7, v2=row % 17, v3=(row % 1009).cast(pl.Float64))


def _cluster(client: Client, rows: int) -> list[str]:
    parts = [_part(rows // _WORKERS, number) for number in range(_WORKERS)]
    query = queries.Q4.query(gk.distribute(parts, client))
    check(query.collect(), queries.Q4.query(pl.concat(parts)).collect(engine="streaming"))
    trials = []
    for _ in range(_REPEATS):
        start = perf_counter()
        query.collect()
        trials.append((perf_counter() - start, max(share.seconds for share in gk.history()[-1].shares)))
    wall, slowest = map(median, zip(*trials, strict=True))
    extra = median(whole - own for whole, own in trials)
    returned = sum(share.bytes_returned for share in gk.history()[-1].shares)
    sizes = f"{returned:,}", f"{returned / (_GROUPS * _WORKERS):.0f}"
    return [f"{rows:,}", ms(wall), ms(slowest), verdict(f"{ms(extra)} of 20", extra <= 0.02), *sizes]


def main(rows: int) -> None:
    header = ["Work", "Rows", "One device, ms", "Two, ms", "Ratio"]
    print_table("Two logical devices on one card; wall time", header, _two_devices(rows))
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with (
        LocalCluster(n_workers=_WORKERS, silence_logs=logging.CRITICAL, **options) as cluster,
        Client(cluster) as client,
    ):
        header = ["Rows", "Wall, ms", "Slowest worker, ms", "Difference, ms", "Bytes returned", "Per group and worker"]
        title = f"{queries.Q4.name}, {_GROUPS} groups, on a local cluster of {_WORKERS} workers that share the card"
        print_table(title, header, (_cluster(client, each) for each in (rows // 100, rows)))
