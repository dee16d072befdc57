"""Lists the rows that a filter keeps, in order.

The filter is first written as a bit mask, which is cut into spans, one per workgroup. One kernel
counts each span, and the next writes each span's rows after those of the spans before it. Both
read an eighth of a byte a row. Running totals are found the same way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from gpukit.backends.device import Arguments, Buffer, Queue
from gpukit.kernels.project import project_one
from gpukit.kernels.rows import Rows, group_count, group_size
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel, Memory
from gpukit.shader.types import U32
from gpukit.shader.values import Value, constant, parameter, read

_WORDS, _SPAN = parameter("words"), parameter("span")
# One workgroup goes through so many words in less time than the host takes to launch another kernel.
_ONE_SPAN = 1 << 12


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
def count_spans(size: int, weight: Callable[[Value], Value]) -> Kernel:
    k = Builder("count_spans", size)
    (start, stop), found = _span_words(k), k.variable(constant(0))
    with k.loop(start + k.local_id, stop, size) as word:
        found.set(found.get() + weight(read("entries", word)[0]))
    _, total = workgroup_scan(k, scan_cells(k), found.get())
    with k.when(k.local_id.eq(0)):
        k.store(Memory("counts", U32, atomic=False), k.group_id, total)
    return k.finish()


@contextmanager
def _each_word(k: Builder, weight: Callable[[Value], Value]) -> Iterator[tuple[Value, Value, Value]]:
    """Each word's number, the word, which is zero past the end, and the weight of all words before it."""
    cells, (start, stop), passed = scan_cells(k), _span_words(k), k.variable(constant(0))
    with k.loop(k.local_id, k.group_id, k.group_size) as span:
        passed.set(passed.get() + read("counts", span)[0])
    passed.set(workgroup_scan(k, cells, passed.get())[1])
    with k.loop(start, stop, k.group_size) as first:
        number = first + k.local_id
        word = (number < stop).select(read("entries", number.min(stop - 1))[0], 0)
        before, total = workgroup_scan(k, cells, weight(word))
        yield number, word, passed.get() + before
        passed.set(passed.get() + total)


@cache
def list_rows(size: int) -> Kernel:
    k = Builder("list_rows", size)
    with _each_word(k, Value.popcount) as (number, word, place):
        bits = k.variable(word)
        with k.loop(place, place + word.popcount()) as at:
            left = bits.get()
            k.store(Memory("indices", U32, atomic=False), at, number * 32 + (~left & left - 1).popcount())
            bits.set(left & left - 1)
    return k.finish()


@cache
def write_totals(size: int) -> Kernel:
    k = Builder("write_totals", size)
    with _each_word(k, Value.bits) as (number, word, before), k.when(number < _span_words(k)[1]):
        k.store(Memory("totals", U32, atomic=False), number, before + word)
    return k.finish()


def _counted(queue: Queue, entries: Buffer, words: int, weight: Callable[[Value], Value]) -> tuple[int, Arguments]:
    """The number of spans, and the arguments of a kernel that goes through them again."""
    size = group_size(capabilities := queue.device.capabilities)
    groups = group_count(words, size, capabilities, most_per_thread=1 << 10)
    counts = queue.scratch(4 * groups, zeroed=False)
    arguments = {"entries": entries, "counts": counts, "words": words, "span": -(-words // groups)}
    queue.launch(count_spans(size, weight), groups, arguments)
    return groups, arguments


def running_totals(queue: Queue, entries: Buffer, words: int) -> Buffer:
    """The sum of each word and those before it."""
    alone = 1, {"entries": entries, "counts": entries, "words": words, "span": words}  # the first span reads no count
    groups, arguments = alone if words <= _ONE_SPAN else _counted(queue, entries, words, Value.bits)
    totals = queue.scratch(4 * words, zeroed=False)
    queue.launch(write_totals(group_size(queue.device.capabilities)), groups, {**arguments, "totals": totals})
    return totals


def matching_rows(rows: Rows, condition: Value, wanted: int | None = None) -> tuple[Buffer, int]:
    """The rows of one segment that meet a condition, as 32-bit numbers, and how many they are.

    Some may be left out after the first `wanted`.
    """
    queue, words = rows.queue, (rows.segments[0].rows + 31) // 32
    if not words:
        return queue.scratch(0, zeroed=False), 0
    groups, arguments = _counted(queue, project_one(condition, 1, rows), words, Value.popcount)
    totals = queue.download(arguments["counts"], 4 * groups, metadata=True).view(np.uint32).cumsum(dtype=np.int64)
    groups = groups if wanted is None else min(groups, int(totals.searchsorted(wanted)) + 1)
    found = int(totals[groups - 1])
    indices = queue.scratch(4 * found, zeroed=False)
    if found:
        queue.launch(list_rows(group_size(rows.capabilities)), groups, {**arguments, "indices": indices})
    return indices, found
