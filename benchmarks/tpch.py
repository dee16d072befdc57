"""TPC-H through Polars SQL, with its Decimal columns, against Polars and DuckDB on all cores."""

import re
from collections.abc import Iterator

import duckdb
import polars as pl

import gpukit as gk
from benchmarks.measure import RACE_HEADER, check, ours, polars_time, print_table, race_row, timed
from benchmarks.tpch_queries import QUERIES, generate

TARGETS = {1: 200, 6: 80, 12: 50, 14: 50}


def tables(scale: float) -> dict[str, pl.DataFrame]:
    """With the columns that the four queries name."""
    words = set(re.findall(r"\w+", " ".join(QUERIES[number] for number in TARGETS)))
    frames = generate(scale, ["lineitem", "orders", "part"])
    return {name: frame.select(each for each in frame.columns if each in words) for name, frame in frames.items()}


def main(rows: int) -> None:
    scale = rows / 1e7
    frames, connection = tables(scale), duckdb.connect()
    for name, frame in frames.items():
        connection.from_arrow(frame.to_arrow(compat_level=pl.CompatLevel.newest())).to_table(name)
    host, resident = pl.SQLContext(frames), pl.SQLContext({name: gk.upload(frame) for name, frame in frames.items()})

    def results() -> Iterator[list[str]]:
        for number, target in TARGETS.items():
            text = QUERIES[number]
            own, answer = ours(lambda text=text: resident.execute(text).collect())
            strategy = gk.history()[-1].strategy
            duck, theirs = timed(lambda text=text: connection.sql(text).to_arrow_table())
            polars, want = polars_time(host.execute(text), duck)
            check(answer, want)
            assert theirs.num_rows == answer.height
            yield race_row(f"Q{number}", strategy, own, polars, duck, target)

    print_table(f"TPC-H at scale {scale:g}, wall time", RACE_HEADER, results())
