"""Wall time against Polars and DuckDB on all cores, from building the query to holding the frame."""

from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
import polars as pl

import gpukit as gk
from benchmarks import data, queries
from benchmarks.measure import RACE_HEADER, check, ours, polars_time, print_table, race_row, timed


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
        polars, want = polars_time(work.query(frame.lazy()), duck)
        check(answer, want)
        assert theirs.num_rows == answer.height
        yield race_row(work.name, run.strategy, own, polars, duck, work.target)


def main(rows: int) -> None:
    def results() -> Iterator[list[str]]:
        yield from race(data.numbers(rows), queries.ON_NUMBERS)
        yield from race(data.groupby_task(rows), queries.ON_GROUPBY_TASK)
        yield from race(data.keys(rows), queries.ON_KEYS)

    print_table(f"Wall time, {rows:,} rows", RACE_HEADER, results())
