"""Sorts a table's rows, or values computed from them, across its segments."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gpukit.backends.device import Buffer, Capabilities
from gpukit.kernels import radix
from gpukit.kernels.aggregation import tally
from gpukit.kernels.compact import matching_rows
from gpukit.kernels.fields import Field, extract, recut, total_bits, word_widths
from gpukit.kernels.rows import FIRST_ROW, ROW, RowReader, Rows, Scan, group_size
from gpukit.kernels.states import count
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import U32, U64
from gpukit.shader.values import TRUE, Value, parameter, read

ROW_NUMBER = FIRST_ROW + ROW
# Counters for this many leading bits fit any device's workgroup memory.
_SELECT_BITS = 12
# Sorting so few rows costs no more than one further look at a large table.
FEW_ROWS = 1 << 16


@lru_cache(maxsize=256)
def _collect_words(words: tuple[Value, ...], listed: bool, capabilities: Capabilities) -> Scan:
    """Write words of `length` rows, the first or those listed, to "words0", ... from entry `offset`."""
    k, reader = Builder("collect_words", group_size(capabilities)), RowReader(words)
    with k.loop(k.global_id, parameter("length"), k.thread_count) as at:
        row = reader.row(k, read("indices", at)[0] if listed else at)
        for number, word in enumerate(words):
            k.store(Memory(f"words{number}", U32, atomic=False), parameter("offset") + at, row[word])
    scan = Scan(k.finish(), 1, reader.bits_per_row)
    capabilities.check(scan.kernel)
    return scan


def collect(rows: Rows, keep: Value, words: Sequence[Value]) -> tuple[list[Buffer], int]:
    """A buffer for each word, with an entry for each row that is kept, and the number of those."""
    kept = [
        (None, segment.rows) if keep is TRUE else matching_rows(rows._replace(segments=[segment]), keep)
        for segment in rows.segments
    ]
    total, step = sum(length for _, length in kept), max(1, rows.capabilities.max_bindings // 8)
    buffers = [rows.words(max(total, 1), "the rows to sort", zeroed=not total) for _ in words]
    for first in range(0, len(words), step):
        scan, offset = _collect_words(tuple(words[first : first + step]), keep is not TRUE, rows.capabilities), 0
        outputs = {f"words{number}": buffer for number, buffer in enumerate(buffers[first : first + step])}
        for segment, (listed, length) in zip(rows.segments, kept, strict=True):
            own = {**outputs, "indices": listed, "length": length, "offset": offset}
            scan.launch(rows.queue, length, segment.arguments(rows.arguments) | own)
            offset += length
    return buffers, total


def key_words(key: Sequence[Field]) -> list[Field]:
    return recut(key, word_widths(total_bits(key)))


def sort_keys(rows: Rows, keep: Value, key: Sequence[Field], *extra: Value) -> tuple[list[Buffer], int]:
    """The words of the kept rows' keys in ascending order, then the `extra` words of those rows."""
    words, widths = zip(*key_words(key), strict=True)
    buffers, length = collect(rows, keep, [*words, *extra])
    return radix.sort(rows.queue, buffers, widths, length, keeps_key=True), length


def sort_rows(rows: Rows, keep: Value, key: Sequence[Field], wanted: int | None) -> tuple[Buffer, int]:
    """The numbers of the kept rows by ascending key, and how many: all, or at least the first `wanted`."""
    if wanted is not None and rows.length > 4 * max(wanted, FEW_ROWS):
        rows, keep = _leading(rows, keep, key, wanted)
    words, widths = zip(*key_words(key), strict=True)
    buffers, length = collect(rows, keep, [*words, ROW_NUMBER])
    return radix.sort(rows.queue, buffers, widths, length, keeps_key=False)[0], length


def _leading(rows: Rows, keep: Value, key: Sequence[Field], wanted: int) -> tuple[Rows, Value]:
    """A filter that keeps the first `wanted` rows by key and few others, by radix selection.

    Each pass counts the rows in each part of the range that is known to hold the last one wanted.
    """
    bits = min(64, total_bits(key))
    lead = extract(key, total_bits(key) - bits, bits).cast(U64)
    low, high = parameter("lead_low", U64), parameter("lead_high", U64)
    in_range, part = keep & (lead >= low) & (lead <= high), (lead - low >> parameter("lead_shift")).cast(U32)
    first, below = 0, 0
    while bits:
        shift = max(bits - _SELECT_BITS, 0)
        bounds = {"lead_low": first, "lead_high": first + (1 << bits) - 1, "lead_shift": shift}
        counters = tally(rows.given(bounds), in_range, part, count(TRUE), 1 << _SELECT_BITS)
        counts = rows.queue.download(counters, 4 << bits - shift, metadata=True).view(np.uint32)
        reached = below + counts.cumsum(dtype=np.int64)
        last = min(int(reached.searchsorted(wanted)), len(counts) - 1)
        first, bits, below = first + (last << shift), shift, int(reached[last] - counts[last])
        if reached[last] <= 2 * max(wanted, FEW_ROWS):
            break
    return rows.given({"lead_high": first + (1 << bits) - 1}), keep & (lead <= high)
