"""Tables and queries that nothing was tuned to, against Polars and against their floor.

The floor is the host's overhead, the stored bytes at the speed of a plain sum, and the result's download.
"""

from collections.abc import Callable, Iterator
from datetime import datetime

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
    frame = pl.DataFrame({f"c{at}": data.integers(rows // 100, at, 0, 10 + 7 * at) for at in range(500)})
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


def _results(rows: int) -> Iterator[list[str]]:
    small, large = (gk.upload(data.numbers(length).select("x")).select(x.sum()) for length in (1000, rows))
    overhead, _ = ours(small.collect, budget=0.02)
    per_byte = max(ours(large.collect, budget=0.02)[0] - overhead, 0) / (8 * rows)
    for name, make in _TABLES.items():
        frame, queries = make(rows)
        upload, table = timed(lambda frame=frame: gk.upload(frame), give_up=0)
        yield [name, f"{frame.height:,}", "upload", "", ms(upload), "", "", ""]
        for title, query in queries.items():
            first, _ = timed(query(table).collect, give_up=0)
            own, answer = timed(lambda query=query, table=table: query(table).collect(), budget=0.02)
            run, (polars, want) = gk.history()[-1], polars_time(query(frame.lazy()))
            check(answer, want)
            floor = overhead + run.bytes_read * per_byte + answer.estimated_size() / _DOWNLOAD_RATE
            is_met = polars >= 5 * own or own <= 1.5 * floor
            yield ["", "", title, ms(first), ms(own), ms(floor), ms(polars), verdict(f"{polars / own:,.1f}x", is_met)]


def main(rows: int) -> None:
    header = ["Table", "Rows", "Query", "First run, ms", "Warm, ms", "Floor, ms", "Polars, ms", "Speed-up"]
    print_table("Untuned inputs, wall time; the target is 5x Polars, or 1.5x the floor", header, _results(rows))
