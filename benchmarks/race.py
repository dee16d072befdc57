"""Wall time against Polars and DuckDB on all cores, from building the query to holding the frame."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from typing import Any

import duckdb
import polars as pl

import gpukit as gk
from benchmarks import data, queries
from benchmarks.measure import check, ms, ours, print_table, timed, verdict


def duckdb_table(frame: pl.DataFrame) -> Any:
    """A connection with the frame in its own storage as `t`. Categories become enums, which it groups fastest."""
    connection, columns = duckdb.connect(), []
    for series in frame.iter_columns():
        if series.dtype == pl.Categorical:
            connection.register("names", series.unique().drop_nulls().cast(pl.String).to_frame().to_arrow())
            connection.execute(f"CREATE TYPE {series.name}_type AS ENUM (SELECT * FROM names)")
        columns.append(
            f"{series.name}::{series.name}_type AS {series.name}" if series.dtype == pl.Categorical else series.name
        )
    connection.register(
        "source",
        frame.with_columns(pl.col(pl.Categorical).cast(pl.String)).to_arrow(compat_level=pl.CompatLevel.newest()),
    )
    connection.execute(f"CREATE TABLE t AS SELECT {', '.join(columns)} FROM source")
    connection.unregister("source")
    return connection


def race(frame: pl.DataFrame, works: Sequence[queries.Work]) -> Iterator[list[str]]:
    table, connection = gk.upload(frame), duckdb_table(frame)
    for work in works:
        own, answer = ours(lambda work=work: work.query(table).collect())
        run = gk.history()[-1]
        duck, theirs = timed(lambda work=work: connection.sql(work.sql).to_arrow_table())
        polars = inf
        for engine in ("streaming", "in-memory"):
            query = work.query(frame.lazy())
            seconds, want = timed(partial(query.collect, engine=engine), give_up=0.5 + 2 * min(polars, duck))
            polars = min(polars, seconds)
        check(answer, want)
        assert theirs.num_rows == answer.height
        ratio = min(polars, duck) / own
        yield [
            work.name,
            run.strategy,
            ms(own),
            ms(polars),
            ms(duck),
            f"{ratio:,.0f}x",
            verdict(f"{work.target}x", ratio >= work.target),
        ]


def main(rows: int) -> None:
    def results() -> Iterator[list[str]]:
        yield from race(data.numbers(rows), queries.ON_NUMBERS)
        yield from race(data.groupby_task(rows), queries.ON_GROUPBY_TASK)
        yield from race(data.keys(rows), queries.ON_KEYS)

    header = ["Work", "Strategy", "gpukit, ms", "Polars, ms", "DuckDB, ms", "Speed-up", "Target"]
    print_table(f"Wall time, {rows:,} rows", header, results())
