"""Runs of equal keys in sorted buffers, which are bound as "sorted0", "sorted1", ..."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

from gpukit.backends.device import Buffer, Capabilities
from gpukit.kernels.compact import matching_rows
from gpukit.kernels.fields import Field, total_bits, word_widths
from gpukit.kernels.ordering import ROW_NUMBER, collect, sort_keys
from gpukit.kernels.rows import INDEX, ROW_COUNT, RowReader, Rows, Scan, group_size
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import U32
from gpukit.shader.values import TRUE, Value, constant, parameter, read

_ENTRIES = parameter("entries")
# A search takes up to 32 iterations, of the 65,535 that lavapipe allows a thread.
_SEARCHES_PER_THREAD = 1 << 10


def bound(buffers: Sequence[Buffer]) -> dict[str, Buffer]:
    return {f"sorted{number}": buffer for number, buffer in enumerate(buffers)}


def key_at(position: Value, bits: int) -> list[Field]:
    """The words that hold a sorted key's lowest bits."""
    return [Field(read(f"sorted{number}", position)[0], 32) for number in range(len(word_widths(bits)))]


def heads(positions: Rows, bits: int) -> tuple[Buffer, int]:
    """The first position of each run, and the number of runs."""
    pairs = zip(key_at(INDEX, bits), key_at(INDEX.max(1) - 1, bits), strict=True)
    return matching_rows(positions, reduce(Value.__or__, (a.value.ne(b.value) for a, b in pairs), INDEX.eq(0)))


def _count_leading(k: Builder, holds: Callable[[Value], Value]) -> Value:
    """By binary search, how many of the `entries` come before the first for which a condition fails."""
    low, high, going = k.variable(constant(0)), k.variable(_ENTRIES), k.variable(_ENTRIES > 0)
    with k.repeat(going):
        first, stop = low.get(), high.get()
        middle = first + (stop - first >> 1)
        is_before = holds(middle)
        low.set(is_before.select(middle + 1, first))
        high.set(is_before.select(stop, middle))
        going.set(low.get() < high.get())
    return low.get()


@lru_cache(maxsize=256)
def _find_starts(entry: Value, capabilities: Capabilities) -> Scan:
    k, reader = Builder("find_starts", group_size(capabilities)), RowReader([entry])
    with k.loop(k.global_id, ROW_COUNT, k.thread_count) as number:
        start = _count_leading(k, lambda at: reader.row(k, at)[entry] < number)
        k.store(Memory("starts", U32, atomic=False), number, start)
    return Scan(k.finish(), 1, 0, _SEARCHES_PER_THREAD)


def starts(rows: Rows, entry: Value, entries: int, numbers: int, purpose: str) -> Buffer:
    """For 0 to `numbers`, inclusive: how many entries are lower. `entry` ascends with `ROW`."""
    found = rows.words(numbers + 1, purpose)
    rows.numbered(numbers + 1).given({"starts": found, "entries": entries}).launch(
        _find_starts(entry, rows.capabilities)
    )
    return found


@lru_cache(maxsize=16)
def _label_runs(size: int) -> Scan:
    """Give each row the number of the first row of its run. Random writes bound it, and heads need none."""
    k = Builder("label_runs", size)
    with k.loop(k.global_id, ROW_COUNT, k.thread_count) as position:
        head = read("heads", _count_leading(k, lambda at: read("heads", at)[0] <= position) - 1)[0]
        with k.when(head.ne(position)):
            k.store(Memory("labels", U32, atomic=False), read("numbers", position)[0], read("numbers", head)[0])
    return Scan(k.finish(), 1, 0, _SEARCHES_PER_THREAD)


def first_rows(rows: Rows, key: Sequence[Field]) -> Buffer:
    """For each row of the table, the first row that has its key."""
    (*words, numbers), length = sort_keys(rows, TRUE, key, ROW_NUMBER)
    firsts, count = heads(rows.numbered(length).given(bound(words)), total_bits(key))
    del words
    (labels,), _ = collect(rows, TRUE, [ROW_NUMBER])
    if count < length:
        arguments = {"heads": firsts, "entries": count, "numbers": numbers, "labels": labels}
        rows.numbered(length).given(arguments).launch(_label_runs(group_size(rows.capabilities)))
    return labels
