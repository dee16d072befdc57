"""The group-by task's other tables, against the usual one."""

from collections.abc import Iterator

import polars as pl

import gpukit as gk
from benchmarks import data, queries
from benchmarks.measure import checker, ms, ours, print_table, verdict


def measure(task: pl.DataFrame) -> list[tuple[float, int]]:
    """Each query's wall time and number of rows."""
    table, found = gk.upload(task), []
    for work in queries.ON_GROUPBY_TASK:
        seconds, answer = ours(lambda work=work: work.query(table).collect(), budget=0.05)
        checker(task, work)(answer)
        found.append((seconds, answer.height))
    return found


def main(rows: int) -> None:
    task = data.groupby_task(rows)
    variants = {
        "K = 10": lambda: data.groupby_task(rows, 10),
        "K = 2": lambda: data.groupby_task(rows, 2),
        "Sorted by the keys": lambda: gk.upload(task).sort(f"id{n}" for n in range(1, 7)).collect(),
        "5% nulls": lambda: data.with_nulls(task),
    }

    def results() -> Iterator[list[str]]:
        usual = measure(task)
        yield ["K = 100", *(ms(seconds) for seconds, _ in usual), ""]
        for name, make in variants.items():
            # The null key adds a few groups, which is no excuse.
            pairs = [
                (each[0], each[1] > 1.1 * base[1], base[0]) for each, base in zip(measure(make()), usual, strict=True)
            ]
            worst = max(seconds / base for seconds, is_larger, base in pairs if not is_larger)
            times = (f"({ms(seconds)})" if is_larger else ms(seconds) for seconds, is_larger, _ in pairs)
            yield [name, *times, verdict(f"{worst:.1f}x of 2x", worst <= 2)]

    header = ["Table", *(work.name for work in queries.ON_GROUPBY_TASK), "Worst"]
    print_table(f"Wall time in ms, {rows:,} rows; in brackets where the result is larger", header, results())
