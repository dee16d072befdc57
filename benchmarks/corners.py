"""Tables and queries that nothing was tuned to, against Polars and against their floor.

The floor is the host's overhead, the stored bytes at the speed of a plain sum, and the result's download.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial

import numpy as np
import polars as pl
import polars.selectors as cs
from polars import col

import gpukit as gk
from benchmarks import data
from benchmarks.measure import check, ms, ours, polars_time, print_table, timed, verdict

type Queries = dict[str, Callable[[pl.LazyFrame], pl.LazyFrame]]

_DOWNLOAD_RATE = 25e9
x, key = col("x"), col("key")


def _floats(rows: int, seed: int = 1) -> pl.Series:
    return data.random_column(rows, seed, lambda rng, n: rng.lognormal(0, 3, n) * rng.choice([-1, 1], n))


def _wide(rows: int) -> tuple[pl.DataFrame, Queries]:
    frame = pl.DataFrame({f"c{at}": data.integers(rows // 10, at, 0, 10 + 7 * at, np.int16) for at in range(500)})
    return frame, {
        "sum of one": lambda t: t.select(col("c77").sum()),
        "mean of each": lambda t: t.select(cs.all().mean()),
        "a few whole rows": lambda t: t.filter(col("c499") == 3),
    }


def _chunked(rows: int) -> tuple[pl.DataFrame, Queries]:
    whole = pl.DataFrame({"key": data.integers(rows, 1, 0, 999), "x": _floats(rows)})
    frame = pl.concat(whole.iter_slices(max(rows // 10_000, 1)), rechunk=False)
    return frame, {
        "std by key": lambda t: t.group_by("key").agg(x.std()),
        "top 100": lambda t: t.top_k(100, by="x"),
        "median": lambda t: t.select(x.median()),
        "deciles": lambda t: t.select(x.quantile(at / 10).alias(f"q{at}") for at in range(1, 10)),
        "first matches": lambda t: t.filter(x > 1).head(10),
        "count by a rounded value": lambda t: t.group_by(x.clip(-5, 5).round(1)).len(),
        "standardised, and counted": lambda t: t.select((((x - x.mean()) / x.std()).over("key") > 2).sum()),
    }


def _strings(rows: int) -> tuple[pl.DataFrame, Queries]:
    text = pl.format(
        "a long line of text that ends in the number {}", data.scattered(pl.int_range(rows // 10, eager=True))
    )
    return pl.select(text=text, x=_floats(rows // 10)), {
        "contains": lambda t: t.filter(col("text").str.contains("777")).select(x.max()),
        "by length": lambda t: t.group_by(col("text").str.len_bytes()).len(),
        "n_unique": lambda t: t.select(col("text").n_unique()),
    }


def _mostly_null(rows: int) -> tuple[pl.DataFrame, Queries]:
    known = data.integers(rows, 5, 0, 9, np.uint8) == 0
    frame = pl.select(key=data.integers(rows, 1, 0, 49), x=pl.when(known).then(_floats(rows)))
    return frame, {
        "max by key": lambda t: t.group_by("key").agg(x.max(), x.null_count().alias("nulls")),
        "filled": lambda t: t.select(x.fill_null(1.0).abs().log().mean()),
    }


def _zipf(rows: int) -> tuple[pl.DataFrame, Queries]:
    keys = data.random_column(rows, 1, lambda rng, n: rng.zipf(1.3, n))
    return pl.DataFrame({"key": keys, "x": _floats(rows).abs()}), {
        "sum by key": lambda t: t.group_by("key").agg(x.sum()),
        "n_unique": lambda t: t.select(key.n_unique()),
        "the commonest": lambda t: t.group_by("key").len().sort("len", "key", descending=True).head(10),
    }


def _times(rows: int) -> tuple[pl.DataFrame, Queries]:
    step = 3 * 365 * 86_400_000_000 // rows
    at = (pl.int_range(rows, eager=True) * step + 1_600_000_000_000_000).cast(pl.Datetime("us"))
    return pl.DataFrame({"at": at, "x": _floats(rows).abs()}), {
        "mean by hour": lambda t: t.group_by(col("at").dt.truncate("1h")).agg(x.mean()),
        "by weekday": lambda t: t.group_by(col("at").dt.weekday()).len(),
        "one week": lambda t: t.filter(col("at").is_between(datetime(2022, 3, 1), datetime(2022, 3, 8))).select(
            x.sum()
        ),
    }


_TABLES = {
    "500 columns": _wide,
    "10,000 chunks of wide floats": _chunked,
    "Long unique strings": _strings,
    "90% nulls": _mostly_null,
    "Zipf keys": _zipf,
    "Sorted timestamps": _times,
}


def _gpus() -> list[str]:
    """The configured backend and, beside CUDA, wgpu on real hardware."""
    backend = gk.to_device([0]).backend
    has_wgpu = any(each.backend == "wgpu" and each.available and not each.emulated for each in gk.devices())
    return [backend, "wgpu"] if backend == "cuda" and has_wgpu else [backend]


def _upload(frame: pl.DataFrame, backend: str) -> pl.LazyFrame:
    with gk.Config(backend=backend):
        return gk.upload(frame)


class _Runner:
    def __init__(self, backend: str, rows: int) -> None:
        self.backend = backend
        small, large = (_upload(data.numbers(length).select("x"), backend).select(x.sum()) for length in (1000, rows))
        self._overhead, _ = ours(small.collect, budget=0.02)
        self._per_byte = max(ours(large.collect, budget=0.02)[0] - self._overhead, 0) / (8 * rows)

    def cells(self, work: Callable[[], pl.DataFrame], polars: float, want: pl.DataFrame) -> list[str]:
        first, _ = timed(work, give_up=0)
        own, answer = timed(work, budget=0.02)
        check(answer, want)
        floor = self._overhead + gk.last_run().bytes_read * self._per_byte + answer.estimated_size() / _DOWNLOAD_RATE
        return [
            ms(first),
            ms(own),
            ms(floor),
            verdict(f"{polars / own:,.1f}x", polars >= 5 * own or own <= 1.5 * floor),
        ]


def _results(rows: int, runners: list[_Runner]) -> Iterator[list[str]]:
    for name, make in _TABLES.items():
        frame, queries = make(rows)
        uploads = [timed(partial(_upload, frame, each.backend), give_up=0) for each in runners]
        yield [f"{name}, {frame.height:,}", "upload", "", *(cell for s, _ in uploads for cell in (ms(s), "", "", ""))]
        for title, query in queries.items():
            polars, want = polars_time(query(frame.lazy()))
            row = ["", title, ms(polars)]
            for runner, (_, table) in zip(runners, uploads, strict=True):
                row += runner.cells(lambda query=query, table=table: query(table).collect(), polars, want)
            yield row


def main(rows: int) -> None:
    runners = [_Runner(backend, rows) for backend in _gpus()]
    own = (cell for each in runners for cell in (f"First run on {each.backend}", "Warm", "Floor", "Speed-up"))
    title = "Untuned inputs, wall time in ms; from 1e7 rows the target is 5x Polars, or 1.5x the floor"
    print_table(title, ["Table, and its rows", "Query", "Polars", *own], _results(rows, runners))
