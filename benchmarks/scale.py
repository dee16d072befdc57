"""The group-by task at ten times the rows, and so ten times the groups in q3, q5, q7 and q8."""

from collections.abc import Iterator

import cupy
import polars as pl

import gpukit as gk
from benchmarks import data, queries
from benchmarks.measure import checker, ms, ours, print_table, verdict


class _Peak(cupy.cuda.MemoryHook):
    """The most bytes that memory pools have lent at once."""

    def __init__(self) -> None:
        self._lent, self.nbytes = 0, 0

    def malloc_postprocess(self, mem_size: int, **_: object) -> None:
        self._lent += mem_size
        self.nbytes = max(self.nbytes, self._lent)

    def free_postprocess(self, mem_size: int, **_: object) -> None:
        self._lent -= mem_size


def _measure(rows: int) -> Iterator[tuple[float, int, int]]:
    """Each query's wall time, its scratch memory, and the stored bytes of its columns."""
    task = data.groupby_task(rows)
    table, stored = gk.upload(task), {}
    for name in task.columns:
        table.select(pl.col(name).max()).collect()
        stored[name] = gk.history()[-1].bytes_read
    for work in queries.ON_GROUPBY_TASK[:9]:
        seconds, answer = ours(lambda work=work: work.query(table).collect(), budget=0.05)
        checker(task, work)(answer)
        with _Peak() as peak:
            work.query(table).collect()
        yield seconds, peak.nbytes, sum(nbytes for name, nbytes in stored.items() if name in work.sql)


def main(rows: int) -> None:
    def results() -> Iterator[list[str]]:
        small = list(_measure(rows))
        for work, (before, _, _), (after, scratch, read) in zip(
            queries.ON_GROUPBY_TASK, small, _measure(10 * rows), strict=False
        ):
            growth, share = verdict(f"{after / before:.1f}x of 12x", after <= 12 * before), scratch / read
            yield [
                work.name,
                ms(before),
                ms(after),
                growth,
                f"{scratch / 1e6:,.0f}",
                verdict(f"{share:.2f}x of 3x", share <= 3),
            ]

    header = ["Work", f"{rows:,} rows, ms", f"{10 * rows:,} rows, ms", "Growth", "Scratch, MB", "Of the stored columns"]
    print_table("Wall time and scratch memory at ten times the rows", header, results())
