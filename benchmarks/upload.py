"""The speed of an upload, and the memory that it takes on both sides."""

from collections.abc import Iterator

import cupy
import polars as pl

import gpukit as gk
from benchmarks import data
from benchmarks.measure import ms, peak, print_table, resident_bytes, timed, verdict


def _extra_host_bytes(frame: pl.DataFrame) -> int:
    """The peak of this process's resident memory during an upload, above what it was before."""
    before = resident_bytes()
    return peak(resident_bytes, lambda: gk.upload(frame)) - before


def _speeds(frames: dict[str, pl.DataFrame]) -> Iterator[list[str]]:
    for name, frame in frames.items():
        extra, arrays = _extra_host_bytes(frame), [series.to_numpy() for series in frame.iter_columns()]
        ours, table = timed(lambda frame=frame: gk.upload(frame), least=5)
        assert table.tail(1000).collect().equals(frame.tail(1000))
        theirs, _ = timed(
            lambda arrays=arrays: ([cupy.asarray(array) for array in arrays], cupy.cuda.Device().synchronize()), least=5
        )
        row = [name, ms(ours), ms(theirs), f"{theirs / ours:.1f}x", verdict("3x", theirs >= 3 * ours)]
        yield [*row, f"{extra / 1e6:,.0f}", verdict("1,000", extra <= 1e9)]


def main(rows: int) -> None:
    numbers, task = data.numbers(rows), data.groupby_task(rows)
    frames = {
        "Random Float64": numbers.select("x"),
        "Int64 below 65,536": numbers.select("n"),
        "Float64 with six decimals": task.select("v3"),
        "The group-by task's six numeric columns": task.drop("id1", "id2", "id3"),
    }
    header = ["Columns", "gpukit, ms", "`cupy.asarray`, ms", "Speed-up", "Target", "Extra host MB", "Target"]
    print_table(f"Upload, {rows:,} rows, encoding included", header, _speeds(frames))
    cupy.get_default_memory_pool().free_all_blocks()
    free = cupy.cuda.runtime.memGetInfo()[0]
    table = gk.upload(task)
    used, arrow = free - cupy.cuda.runtime.memGetInfo()[0], task.estimated_size()
    del table
    row = [f"{used / 1e6:,.0f}", f"{arrow / 1e6:,.0f}", f"{used / arrow:.0%}", verdict("50%", used <= arrow / 2)]
    print_table("Device memory of the group-by task", ["Device, MB", "Arrow, MB", "Share", "Target"], [row])
