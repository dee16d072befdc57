"""Timing, checking and printing."""

import resource
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf
from pathlib import Path
from statistics import median
from threading import Event, Thread
from time import perf_counter
from typing import Any

import polars as pl
import polars.selectors as cs
from polars.testing import assert_frame_equal

import gpukit as gk
from benchmarks.queries import Work

RACE_HEADER = ["Work", "Strategy", "gpukit, ms", "Polars, ms", "DuckDB, ms", "Speed-up", "Target"]


def timed[T](work: Callable[[], T], *, budget: float = 0.3, least: int = 3, give_up: float = inf) -> tuple[float, T]:
    """The median wall time of warm calls, and the last result.

    A call of over half a second is made only twice, and one of over `give_up` seconds once.
    """
    start = perf_counter()
    result = work()
    first, times = perf_counter() - start, []
    while first < give_up and (len(times) < (1 if first > 0.5 else least) or sum(times) < budget):
        del result
        start = perf_counter()
        result = work()
        times.append(perf_counter() - start)
    return median(times or [first]), result


def ours[T](work: Callable[[], T], **options: Any) -> tuple[float, T]:
    """`timed`, once the kernels are compiled."""
    work()
    return timed(work, **options)


def in_turn(*calls: Callable[[], object], budget: float = 1.0) -> list[float]:
    """The median wall time of each. They alternate, since their difference is less than a machine's drift."""
    times: list[list[float]] = [[] for _ in calls]
    while len(times[0]) < 5 or sum(map(sum, times)) < budget:
        for call, own in zip(calls, times, strict=True):
            start = perf_counter()
            call()
            own.append(perf_counter() - start)
    return list(map(median, times))


def polars_time(query: pl.LazyFrame, rival: float = inf) -> tuple[float, pl.DataFrame]:
    """The wall time of the faster engine, and the in-memory one's answer."""
    best = inf
    for engine in ("streaming", "in-memory"):
        seconds, answer = timed(partial(query.collect, engine=engine), budget=0.2, give_up=0.2 + 2 * min(best, rival))
        best = min(best, seconds)
    return best, answer


def kernel_time(query: pl.LazyFrame, repeats: int = 15) -> tuple[float, gk.Run, pl.DataFrame]:
    """The median time between the device's own timestamps, with the last run and its answer."""
    for _ in range(repeats + 1):
        answer = query.collect()
    runs = gk.history()[-repeats:]
    return median(run.timings["kernel"] for run in runs), runs[-1], answer


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def peak(gauge: Callable[[], int], work: Callable[[], object]) -> int:
    """The highest reading of a gauge, taken every millisecond during some work."""
    samples, done = [gauge()], Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(gauge())

    watcher = Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(samples)


def check(got: pl.DataFrame, want: pl.DataFrame) -> None:
    """Equal up to row order and the rounding of Polars' float sums."""
    assert got.schema == want.schema

    def in_order(frame: pl.DataFrame) -> pl.DataFrame:
        exact = frame.drop(cs.float())
        short = frame.select(cs.float(), _hash=exact.hash_rows() if exact.width else 0)
        short = short.sort("_hash")
        return short.sort("_hash", cs.float()) if (short["_hash"] == short["_hash"].shift()).any() else short

    assert_frame_equal(in_order(got), in_order(want), rel_tol=1e-9, abs_tol=1e-12)


def checker(frame: pl.DataFrame, work: Work) -> Callable[[pl.DataFrame], None]:
    """`check` of about a hundredth of the groups, which spares Polars the rest."""
    residue = pl.col(work.key).to_physical() % 101
    chosen = residue == frame.head(99).select(residue.max()).item()
    want = work.query(frame.lazy().filter(chosen)).collect(engine="streaming")
    return lambda got: check(got.filter(chosen), want)


def ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def verdict(target: str, met: bool) -> str:
    return target if met else f"{target}, short"


def race_row(name: str, strategy: str, own: float, polars: float, duck: float, target: float) -> list[str]:
    ratio = min(polars, duck) / own
    return [name, strategy, ms(own), ms(polars), ms(duck), f"{ratio:,.0f}x", verdict(f"{target}x", ratio >= target)]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, each row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
