"""What a query costs besides its rows."""

from collections.abc import Iterator
from itertools import count
from time import perf_counter

import polars as pl
from polars import col

import gpukit as gk
from benchmarks import data, queries
from benchmarks.measure import check, ms, print_table, timed, verdict

_NEW_SHAPES = [
    lambda t: t.filter(col("v2") != 3).select(col("v1").max()),
    lambda t: t.filter(col("id1") == "id007").group_by("id5").agg(col("v3").mean(), col("v2").min(), pl.len()),
    lambda t: t.group_by("id2", col("id4") // 10).agg(
        (col("v3") * col("v1")).sum(), col("v2").filter(col("v1") > 2).mean()
    ),
    lambda t: t.filter(col("v3").is_between(10, 11), col("id4").is_in([1, 2, 3])),
]


def _results() -> Iterator[list[str]]:
    frame = data.groupby_task(1000, 10).hstack(data.numbers(1000))
    table = gk.upload(frame)
    for work in (queries.FILTER_SUM, queries.Q1, queries.Q4):
        seconds, answer = timed(lambda work=work: work.query(table).collect())
        check(answer, work.query(frame.lazy()).collect())
        yield [f"Warm {work.name}", ms(seconds), verdict("0.25", seconds <= 0.25e-3)]
    literals = (step / 1e5 for step in count())
    seconds, _ = timed(lambda: table.filter(col("x") > next(literals)).select(col("x").sum()).collect())
    compiled = any(run.timings["compile"] for run in gk.history()[-10:])
    yield ["Filter + sum with a new literal each time", ms(seconds), verdict("no compile", not compiled)]
    times = []
    for query in _NEW_SHAPES:
        start = perf_counter()
        answer = query(table).collect()
        times.append(perf_counter() - start)
        check(answer, query(frame.lazy()).collect())
    yield [f"Each of {len(times)} shapes not seen before", ", ".join(map(ms, times)), verdict("300", max(times) <= 0.3)]


def main(_rows: int) -> None:
    print_table("Wall time, 1,000 rows", ["Query", "ms", "Target"], _results())
