"""Timing, checking and printing."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median
from time import perf_counter

import polars as pl
from polars.testing import assert_frame_equal

import gpukit as gk


def timed[T](work: Callable[[], T], *, budget: float = 0.3, least: int = 3) -> tuple[float, T]:
    """The median wall time of warm calls, and the last result. A call of over a second is made only twice."""
    start = perf_counter()
    result = work()
    least, times = 1 if perf_counter() - start > 1 else least, []
    while len(times) < least or sum(times) < budget:
        del result
        start = perf_counter()
        result = work()
        times.append(perf_counter() - start)
    return median(times), result


def kernel_time(query: pl.LazyFrame, repeats: int = 15) -> tuple[float, gk.Run, pl.DataFrame]:
    """The median time between the device's own timestamps, with the last run and its answer."""
    for _ in range(repeats + 1):
        answer = query.collect()
    runs = gk.history()[-repeats:]
    return median(run.timings["kernel"] for run in runs), runs[-1], answer


def check(got: pl.DataFrame, want: pl.DataFrame) -> None:
    """Equal up to row order and the rounding of Polars' float sums."""
    order = sorted(want.columns, key=lambda name: want[name].dtype.is_float())
    assert_frame_equal(got.sort(order), want.sort(order), rel_tol=1e-9, abs_tol=1e-12)


def ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def verdict(target: str, met: bool) -> str:
    return target if met else f"{target}, short"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, each row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
