"""Kernels that change how a column is stored: as it is uploaded, and as segments are joined."""

from functools import lru_cache

import numpy as np

from gpukit.backends.device import Arguments, Buffer, Queue
from gpukit.kernels.project import OUTPUT_COUNT, SKIP, SMALLEST_TILE, Output, write_tile
from gpukit.kernels.rows import ROW_COUNT, ROW_PADDING, RowReader, Scan, group_size
from gpukit.kernels.words import split_words
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import U32, U64
from gpukit.shader.values import Value, constant, parameter


@lru_cache(maxsize=256)
def transcode_rows(output: Output, measures: tuple[Value, ...], size: int) -> Scan:
    """Write `output` to "codes" from row `skip` on, and each workgroup's largest measures to "maxima".

    The bus that brought the rows is a hundred times slower than this kernel.
    """
    k, reader = Builder("transcode_rows", size), RowReader([output.value, *measures])
    largest = [k.variable(constant(0, U64)) for _ in measures]
    padded_rows = OUTPUT_COUNT + (ROW_PADDING - 1) & -ROW_PADDING
    with k.loop(k.global_id, padded_rows / SMALLEST_TILE, k.thread_count) as tile:
        rows = list(reader.tile(k, tile, SMALLEST_TILE))
        write_tile(k, Memory("codes", U32, atomic=False), output, SKIP / SMALLEST_TILE + tile, rows)
        for row in rows:
            for variable, measure in zip(largest, measures, strict=True):
                variable.set(variable.get().max(row[measure].cast(U64)))

    cells = Memory("largest", U64, atomic=False, length=size * len(measures))
    for number, variable in enumerate(largest):
        k.store(cells, k.local_id * len(measures) + number, variable.get())
    k.barrier()
    with k.when(k.local_id < len(measures)):
        best = k.variable(constant(0, U64))
        with k.loop(k.local_id, size * len(measures), len(measures)) as cell:
            best.set(best.get().max(k.load(cells, cell)))
        for at, word in enumerate(split_words(best.get())):
            k.store(Memory("maxima", U32, atomic=False), (k.group_id * len(measures) + k.local_id) * 2 + at, word)
    return Scan(k.finish(), SMALLEST_TILE, reader.bits_per_row)


def transcode(
    queue: Queue, output: Output, measures: tuple[Value, ...], skip: int, rows: int, arguments: Arguments
) -> list[int]:
    """Launch `transcode_rows`. Gives the largest value of each measure."""
    scan = transcode_rows(output, measures, group_size(queue.device.capabilities))
    groups = scan.groups(rows, queue.device.capabilities)
    maxima = queue.scratch(8 * groups * len(measures), zeroed=False)
    queue.launch(scan.kernel, groups, {**arguments, "maxima": maxima, "skip": skip, "output_count": rows})
    found = queue.download(maxima, maxima.nbytes, metadata=True).view(np.uint64)
    return list(map(int, found.reshape(groups, -1).max(axis=0)))


@lru_cache(maxsize=256)
def place_rows(output: Output, size: int) -> Scan:
    """Write `row_count` rows, from row `start`, to the plane "joined", which has zeros from row `skip` on.

    Memory bounds it.
    """
    k, reader = Builder("place_rows", size), RowReader([output.value])

    def entry(place: Value) -> dict[Value, Value]:
        is_here = place - SKIP < ROW_COUNT
        row = reader.row(k, parameter("start") + is_here.select(place - SKIP, 0))
        return {output.value: is_here.select(row[output.value], 0)}

    # A thread writes whole words, and no more, since an array has no rows of padding.
    length = min(SMALLEST_TILE, max(1, 32 // output.bits))
    with k.loop(SKIP / length + k.global_id, (OUTPUT_COUNT + (length - 1)) / length, k.thread_count) as tile:
        rows = [entry(tile * length + row) for row in range(length)]
        write_tile(k, Memory("joined", U32, atomic=output.bits == 1), output, tile, rows, adds=True)
    return Scan(k.finish(), length, reader.bits_per_row)


def place(queue: Queue, output: Output, rows: range, target: Buffer, first: int, arguments: Arguments) -> None:
    """Launch `place_rows`, for some rows of a segment."""
    own = {"start": rows.start, "row_count": len(rows), "skip": first, "output_count": first + len(rows)}
    scan = place_rows(output, group_size(queue.device.capabilities))
    scan.launch(queue, len(rows), {**arguments, **own, "joined": target})
