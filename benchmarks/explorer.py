"""Four linked histograms over ten times the rows, from a brush to new bins, against the same views in DuckDB."""

from collections.abc import Iterator
from itertools import cycle
from time import perf_counter

import numpy as np
import polars as pl

import gpukit as gk
from benchmarks import data
from benchmarks.measure import ms, ours, print_table, timed, verdict
from benchmarks.race import duckdb_table
from gpukit.widgets import Explorer

# Every column runs from 0 to 127, which makes 64 bins of two values.
_BINS, _WIDTH = 64, 2
_BRUSHES = {"a": (20, 90), "b": (10, 110), "c": (40, 128)}


def _frame(rows: int) -> pl.DataFrame:
    """Two uniform columns, one that peaks in the middle, and one with a long tail."""
    a, b, c, d = (data.integers(rows, seed, 0, _BINS * _WIDTH - 1, np.uint8) for seed in range(4))
    return pl.select(a=a, b=b, c=(pl.lit(a) + c) // 2, d=pl.lit(b) & d)


def _view(name: str) -> str:
    others = (f"{other} BETWEEN {low} AND {high - 1}" for other, (low, high) in _BRUSHES.items() if other != name)
    return f"SELECT {name} // {_WIDTH}, count(*) FROM t WHERE {' AND '.join(others)} GROUP BY ALL"


def _results(rows: int) -> Iterator[list[str]]:
    frame = _frame(rows)
    table, start = gk.upload(frame), perf_counter()
    explorer = Explorer(table, bins=_BINS)
    first = perf_counter() - start
    yield ["First view after the upload, with compiling", ms(first), "", "", "", verdict("1,000", first <= 1)]

    for name, ends in _BRUSHES.items():
        explorer.brush(name, ends)
    # So many places that none comes round again while its plan is still kept.
    drags = cycle((low, low + width) for width in range(30, 60, _WIDTH) for low in range(0, 68, _WIDTH))
    own, _ = ours(lambda: explorer.brush("a", next(drags)))
    kernel = gk.history()[-1].timings["kernel"]
    explorer.brush("a", _BRUSHES["a"])

    connection = duckdb_table(frame)
    duck, views = timed(lambda: [connection.sql(_view(name)).fetchall() for name in frame.columns], give_up=0.5)
    for name, view in zip(frame.columns, views, strict=True):
        assert {at: count for at, count in enumerate(explorer.counts(name)["count"]) if count} == dict(view)
    explorer.close()
    yield [
        "From a brush to new bins",
        ms(own),
        ms(kernel),
        ms(duck),
        f"{duck / own:,.1f}x",
        verdict("16", own <= 0.016),
    ]


def main(rows: int) -> None:
    header = ["Work", "gpukit, ms", "Of that in kernels", "DuckDB, ms", "Speed-up", "Target, ms"]
    print_table(f"Explorer, four views of {10 * rows:,} rows", header, _results(10 * rows))
