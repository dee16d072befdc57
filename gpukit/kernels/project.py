"""Kernels that compute planes from planes."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from gpukit.backends.device import Arguments, Buffer, Queue, padded
from gpukit.kernels.rows import ROW_PADDING, RowReader, Scan
from gpukit.kernels.words import split_words
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import U32
from gpukit.shader.values import Value, constant, parameter, read

OUTPUT_COUNT = parameter("output_count")
SKIP = parameter("skip")
# Four rows fill a word even at 8 bits each, so no two threads share one.
SMALLEST_TILE = 4


class Output(NamedTuple):
    value: Value
    bits: int  # a plane of single bits must start out as zeros


@lru_cache(maxsize=256)
def project_rows(outputs: tuple[Output, ...], source: str, group_size: int) -> Scan:
    """Write `output_count` rows to the buffers "output0", "output1", ..., bound by memory.

    `source` says which: a "range" from row `skip`, "tiles" if that is a multiple of 32, or the
    rows "listed" in the buffer "indices" from entry `skip`.
    """
    k = Builder("project_rows", group_size)
    reader = RowReader([output.value for output in outputs], 2 * len(outputs))
    size = max(reader.tile_size, SMALLEST_TILE) if source == "tiles" else SMALLEST_TILE
    with k.loop(k.global_id, (OUTPUT_COUNT + (size - 1)) / size, k.thread_count) as tile:
        if source == "tiles":
            rows = list(reader.tile(k, SKIP / size + tile, size))
        else:
            places = [SKIP + (tile * size + row).min(OUTPUT_COUNT - 1) for row in range(size)]
            rows = [reader.row(k, read("indices", place)[0] if source == "listed" else place) for place in places]
        for number, output in enumerate(outputs):
            write_tile(k, Memory(f"output{number}", U32, atomic=output.bits == 1), output, tile, rows)
    return Scan(k.finish(), size, reader.bits_per_row)


def project(queue: Queue, scan: Scan, bits: Sequence[int], skip: int, rows: int, arguments: Arguments) -> list[Buffer]:
    """Launch `project_rows`. Gives a plane for each output, whose widths are `bits`."""
    planes = [queue.scratch(padded(rows, ROW_PADDING) * each // 8, zeroed=each == 1) for each in bits]
    if rows:
        named = {f"output{number}": plane for number, plane in enumerate(planes)}
        groups = scan.groups(rows, queue.device.capabilities)
        queue.launch(scan.kernel, groups, {**arguments, **named, "skip": skip, "output_count": rows})
        queue.recorder.bytes_read += (rows * scan.bits_per_row + 7) // 8
    return planes


def write_tile(k: Builder, memory: Memory, output: Output, tile: Value, rows: Sequence[Mapping[Value, Value]]) -> None:
    entries, first_row = [row[output.value] for row in rows], tile * len(rows)
    if output.bits == 1:
        in_range = (constant(1) << (OUTPUT_COUNT - first_row).min(len(rows))) - 1
        word = _pack([entry.cast(U32) for entry in entries], 1) & in_range
        with k.when(word.ne(0)):
            k.atomic("or", memory, first_row >> 5, word << (first_row & 31))
        return
    words = [word for entry in entries for word in split_words(entry)]
    if output.bits < 32:
        per_word, words = 32 // output.bits, [word & (1 << output.bits) - 1 for word in words]
        words = [_pack(words[at : at + per_word], output.bits) for at in range(0, len(words), per_word)]
    for at, word in enumerate(words):
        k.store(memory, tile * len(words) + at, word)


def _pack(fields: Sequence[Value], bits: int) -> Value:
    return reduce(Value.__or__, (field << at * bits for at, field in enumerate(fields)))
