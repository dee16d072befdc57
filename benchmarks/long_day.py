"""Tables that grow, outgrow the device or were never uploaded, and whether memory stays flat."""

import gc
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter

import cupy
import cupyx
import numpy as np
import polars as pl
import pyarrow as pa

import gpukit as gk
from benchmarks import data, queries
from benchmarks.measure import check, in_turn, ms, ours, peak, print_table, resident_bytes, timed, verdict

_NEW_ROWS, _TIMES = 1000, 10_000
# The driver hands out memory in blocks of 2 MB, and the allocators of the host keep a little.
_SLACK_BYTES = 16e6


def _device_bytes() -> int:
    free, total = cupy.cuda.runtime.memGetInfo()
    return total - free


def _pinned_bandwidth(nbytes: int = 256 << 20) -> float:
    host, device = cupyx.empty_pinned(nbytes, np.uint8), cupy.empty(nbytes, np.uint8)
    host[:] = 1
    return nbytes / timed(lambda: (device.set(host), cupy.cuda.Device().synchronize()), budget=0.05)[0]


def _appends(task: pl.DataFrame) -> Iterator[list[str]]:
    pieces = list(task.head(_TIMES * _NEW_ROWS).iter_slices(_NEW_ROWS))
    for base, new in ((task.head(task.height // 1000), pieces[: len(pieces) // 10]), (task, pieces)):
        gk.append(table := gk.upload(base), new[0]).head(1).collect()
        start = perf_counter()
        for piece in new:
            table = gk.append(table, piece)
        seconds = (perf_counter() - start) / len(new)
        work = f"Append {_NEW_ROWS:,} rows to {base.height:,}, mean of {len(new):,}"
        yield [work, f"{ms(seconds)} ms", verdict("1 ms", seconds <= 1e-3)]
    at_once = gk.upload(pl.concat([task, *pieces], rechunk=True))
    for work in (queries.Q1, queries.Q4):
        (grown, got), (whole, want) = (ours(work.query(each).collect, budget=0.1) for each in (table, at_once))
        check(got, want)
        figure = f"{ms(grown)} ms, {grown / whole:.2f}x of {ms(whole)}"
        yield [f"{work.name} after those appends", figure, verdict("1.2x", grown <= 1.2 * whole)]
    seconds, _ = ours(lambda: queries.Q1.query(gk.append(table, pieces[0])).collect(), budget=0.1)
    yield ["One more append, and q1 at once", f"{ms(seconds)} ms", ""]


def _streaming(numbers: pl.DataFrame) -> Iterator[list[str]]:
    bandwidth, query = _pinned_bandwidth(), queries.FILTER_SUM.query
    want = query(gk.upload(numbers)).collect()
    limit = (stored := gk.history()[-1].bytes_read) // 4
    with gk.Config(memory_limit=limit):
        before, table = _device_bytes(), gk.upload(numbers)
        seconds, got = ours(query(table).collect)
        used = peak(_device_bytes, lambda: [query(table).collect() for _ in range(5)]) - before
    check(got, want)
    share = stored / seconds / bandwidth
    figure = f"{stored / seconds / 1e9:.1f} GB/s, {share:.0%} of {bandwidth / 1e9:.1f} pinned"
    yield ["Filter + sum of a table four times the limit", figure, verdict("80%", share >= 0.8)]
    yield ["Its peak, as the driver reports", f"{used / 1e6:,.0f} MB", verdict(f"{limit / 1e6:,.0f} MB", used <= limit)]


def _race(frame: pl.DataFrame, work: queries.Work) -> tuple[float, float, str]:
    """The times of `Engine` and of Polars, and where the former ran."""
    query = work.query(frame.lazy())
    calls = [partial(query.collect, engine=engine) for engine in (gk.Engine(), "streaming")]
    own, polars = in_turn(*calls, budget=0.2 if frame.height < 10**6 else 1)
    check(*(call() for call in calls))
    return own, polars, gk.history()[-1].backend


def _never_uploaded(task: pl.DataFrame) -> Iterator[list[str]]:
    some = (queries.Q1, queries.Q4, queries.Q5)
    sizes: dict[int, Sequence[queries.Work]] = dict.fromkeys((10**3, 10**5), queries.ON_GROUPBY_TASK)
    for rows, works in (sizes | {task.height // 10: (*some, queries.Q6, queries.Q9), task.height: some}).items():
        times = {work.name: _race(task.head(rows), work) for work in works}
        name, (own, polars, where) = max(times.items(), key=lambda item: (item[1][0] - 1e-4) / item[1][1])
        work = f"Never uploaded, {rows:,} rows: {name} on {where}, the worst of {len(works)}"
        yield [work, f"{ms(own)} ms, Polars {ms(polars)}", verdict("1.1x + 0.1 ms", own <= 1.1 * polars + 1e-4)]
    own, polars, where = times["q5"]
    work = f"Never uploaded, {rows:,} rows into {rows // 100:,} groups (q5), on {where}"
    yield [work, f"{ms(own)} ms, {polars / own:.1f}x Polars", verdict("4x", polars >= 4 * own)]


def _strings(task: pl.DataFrame) -> Iterator[list[str]]:
    frame = task.lazy().select(pl.col("id1").cast(pl.String)).collect(engine="streaming")
    own, table = ours(lambda: gk.upload(frame), budget=0.1)
    assert table.tail(1000).collect().equals(frame.tail(1000))
    theirs, _ = timed(pa.chunked_array(frame.to_series()).dictionary_encode, give_up=0.5)
    figure = f"{ms(own)} ms, {theirs / own:.1f}x PyArrow's `dictionary_encode`"
    yield [f"Upload of {frame.height:,} short strings", figure, verdict("5x", theirs >= 5 * own)]


def _rounds(frame: pl.DataFrame, count: int) -> Iterator[list[str]]:
    def after(rounds: int) -> np.ndarray:
        for _ in range(rounds):
            gk.upload(frame).select(pl.col("n").max()).collect()
        gc.collect()
        return np.array([_device_bytes(), resident_bytes()])

    before = after(300)  # which fills the history
    device, host = after(count) - before
    figure = f"device {device / 1e6:+.1f} MB, host {host / 1e6:+.1f} MB"
    yield [f"{count:,} rounds of upload, query and drop", figure, verdict("flat", max(device, host) < _SLACK_BYTES)]


def main(rows: int) -> None:
    def results() -> Iterator[list[str]]:
        numbers = data.numbers(rows)
        yield from _streaming(numbers.select("x"))
        yield from _rounds(numbers.select("n").head(1000), min(_TIMES, rows // 1000))
        task = data.groupby_task(rows)
        yield from _appends(task)
        yield from _strings(task)
        yield from _never_uploaded(task)

    print_table("A long day", ["Work", "Measured", "Target"], results())
