"""Lists the rows that a filter keeps, in order.

The filter is first written as a bit mask, which is cut into spans, one per workgroup. One kernel
counts each span, and the next writes each span's rows after those of the spans before it. Both
read an eighth of a byte a row.
"""

from functools import cache

import numpy as np

from gpukit.backends.device import Buffer
from gpukit.kernels.project import project_one
from gpukit.kernels.rows import Rows, group_count, group_size
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel, Memory
from gpukit.shader.types import U32
from gpukit.shader.values import Value, constant, parameter, read

_WORDS, _SPAN = parameter("words"), parameter("span")


def _span_words(k: Builder) -> tuple[Value, Value]:
    return k.group_id * _SPAN, ((k.group_id + 1) * _SPAN).min(_WORDS)


def workgroup_scan(k: Builder, cells: Memory, value: Value) -> tuple[Value, Value]:
    """The sum of `value` over the threads before this one, and over the whole workgroup.

    `cells` has two per thread: each doubling step reads one half and writes the other.
    """
    running, half = value, 0
    k.store(cells, k.local_id, running)
    k.barrier()
    for distance in (1 << step for step in range(k.group_size.bit_length() - 1)):
        behind = k.load(cells, k.local_id.max(distance) - distance + half)
        running += (k.local_id >= distance).select(behind, 0)
        half = k.group_size - half
        k.store(cells, k.local_id + half, running)
        k.barrier()
    total = k.load(cells, constant(half + k.group_size - 1))
    k.barrier()
    return running - value, total


def scan_cells(k: Builder) -> Memory:
    return Memory("sums", U32, atomic=False, length=2 * k.group_size)


@cache
def count_spans(size: int) -> Kernel:
    k = Builder("count_spans", size)
    (start, stop), found = _span_words(k), k.variable(constant(0))
    with k.loop(start + k.local_id, stop, size) as word:
        found.set(found.get() + read("mask", word)[0].popcount())
    _, total = workgroup_scan(k, scan_cells(k), found.get())
    with k.when(k.local_id.eq(0)):
        k.store(Memory("counts", U32, atomic=False), k.group_id, total)
    return k.finish()


@cache
def list_rows(size: int) -> Kernel:
    k = Builder("list_rows", size)
    cells, indices = scan_cells(k), Memory("indices", U32, atomic=False)
    (start, stop), written = _span_words(k), k.variable(constant(0))
    with k.loop(k.local_id, k.group_id, size) as span:
        written.set(written.get() + read("counts", span)[0])
    written.set(workgroup_scan(k, cells, written.get())[1])
    with k.loop(start, stop, size) as first_word:
        word = first_word + k.local_id
        bits = k.variable((word < stop).select(read("mask", word.min(stop - 1))[0], 0))
        found = bits.get().popcount()
        before, total = workgroup_scan(k, cells, found)
        place = written.get() + before
        with k.loop(place, place + found) as at:
            left = bits.get()
            k.store(indices, at, word * 32 + (~left & left - 1).popcount())
            bits.set(left & left - 1)
        written.set(written.get() + total)
    return k.finish()


def matching_rows(rows: Rows, condition: Value) -> tuple[Buffer, int]:
    """The rows of one segment that meet a condition, as 32-bit numbers, and how many they are."""
    queue, capabilities, words = rows.queue, rows.capabilities, (rows.segments[0].rows + 31) // 32
    if not words:
        return queue.scratch(0, zeroed=False), 0
    mask = project_one(condition, 1, rows)
    size = group_size(capabilities)
    groups = group_count(words, size, capabilities, most_per_thread=1 << 10)
    counts = queue.scratch(4 * groups, zeroed=False)
    arguments = {"mask": mask, "counts": counts, "words": words, "span": -(-words // groups)}
    queue.launch(count_spans(size), groups, arguments)
    found = int(queue.download(counts, 4 * groups, metadata=True).view(np.uint32).sum())
    indices = queue.scratch(4 * found, zeroed=False)
    if found:
        queue.launch(list_rows(size), groups, arguments | {"indices": indices})
    return indices, found
