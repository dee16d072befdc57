"""Kernels that compute planes from planes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from gpukit.backends.device import Buffer, Capabilities, padded
from gpukit.kernels.rows import FIRST_ROW, ROW_COUNT, ROW_PADDING, RowReader, Rows, Scan, buffers_read, group_size
from gpukit.kernels.words import split_words
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import U32
from gpukit.shader.values import Value, constant, parameter, read

OUTPUT_COUNT = parameter("output_count")
SKIP = parameter("skip")
# Four rows fill a word even at 8 bits each, so no two threads share one.
SMALLEST_TILE = 4
_MAX_OUTPUTS = 32


class Output(NamedTuple):
    value: Value
    bits: int  # a plane of single bits must start out as zeros


class Piece(NamedTuple):
    """`length` rows from number `skip`: among those `listed`, or else among all of one segment.

    A list counts from the first of the segments.
    """

    rows: Rows
    listed: Buffer | None
    skip: int
    length: int

    @staticmethod
    def whole(rows: Rows) -> "Piece":
        return Piece(rows, None, 0, rows.segments[0].rows)

    @property
    def source(self) -> str:
        if self.listed is None:
            return "range" if self.skip % ROW_PADDING else "tiles"
        return "listed" if len(self.rows.segments) == 1 else "scattered"


def project(outputs: tuple[Output, ...], piece: Piece, *, zeroed: bool = False) -> Iterator[tuple[Output, Buffer]]:
    """A plane for each output. Unless it is `zeroed`, its padding is undefined."""
    for batch in project_in_batches(outputs, piece, zeroed=zeroed):
        yield from batch.items()


def project_in_batches(
    outputs: tuple[Output, ...], piece: Piece, *, zeroed: bool = False
) -> Iterator[dict[Output, Buffer]]:
    (queue, segments, shared), source = piece.rows, piece.source
    zeroed |= source == "scattered"
    for batch, scan in projections(outputs, source, queue.device.capabilities):
        nbytes = [padded(piece.length, ROW_PADDING) * output.bits // 8 for output in batch]
        planes = [queue.scratch(n, zeroed=zeroed or output.bits == 1) for output, n in zip(batch, nbytes, strict=True)]
        arguments = {**shared, "indices": piece.listed, "skip": piece.skip, "output_count": piece.length}
        arguments |= {f"output{number}": plane for number, plane in enumerate(planes)}
        for segment in segments:
            if segment.rows:
                scan.launch(queue, piece.length, segment.arguments(arguments))
        yield dict(zip(batch, planes, strict=True))


def project_one(value: Value, bits: int, rows: Rows) -> Buffer:
    """The plane of one value, for rows of one segment."""
    return next(project((Output(value, bits),), Piece.whole(rows), zeroed=bits > 1))[1]


@lru_cache(maxsize=256)
def projections(
    outputs: tuple[Output, ...], source: str, capabilities: Capabilities
) -> list[tuple[tuple[Output, ...], Scan]]:
    """As many outputs to a kernel as it can bind, with their inputs and the list of rows."""
    batches: list[list[Output]] = []
    inputs: set[Any] = set()
    for output in outputs:
        own = buffers_read([output.value])
        room = min(_MAX_OUTPUTS, capabilities.max_bindings - 1 - len(inputs | own))
        if not batches or len(batches[-1]) >= room:
            batches.append([])
            inputs = set()
        batches[-1].append(output)
        inputs |= own
    scans = [(tuple(batch), _project_rows(tuple(batch), source, group_size(capabilities))) for batch in batches]
    for _, scan in scans:
        capabilities.check(scan.kernel)
    return scans


@lru_cache(maxsize=256)
def _project_rows(outputs: tuple[Output, ...], source: str, group_size: int) -> Scan:
    """Write `output_count` rows to the buffers "output0", "output1", ..., bound by memory.

    `source` says which: a "range" from row `skip`, "tiles" if that is a multiple of 32, or the
    rows "listed" in the buffer "indices" from entry `skip`. If those are "scattered" over several
    segments, each segment's launch adds the ones that it has.
    """
    k = Builder("project_rows", group_size)
    reader = RowReader([output.value for output in outputs], 2 * len(outputs))
    least = 1 if all(output.bits >= 32 for output in outputs) else SMALLEST_TILE
    size = max(least, reader.tile_size if source == "tiles" else min(reader.tile_size, SMALLEST_TILE))

    def row_at(place: Value) -> Mapping[Value, Value]:
        row = place if source == "range" else read("indices", place)[0]
        if source != "scattered":
            return reader.row(k, row)
        is_here = row - FIRST_ROW < ROW_COUNT
        values = reader.row(k, is_here.select(row - FIRST_ROW, 0))
        return {output.value: is_here.select(values[output.value], 0) for output in outputs}

    with k.loop(k.global_id, (OUTPUT_COUNT + (size - 1)) / size, k.thread_count) as tile:
        rows: Sequence[Mapping[Value, Value]]
        if source == "tiles":
            rows = list(reader.tile(k, SKIP / size + tile, size))
        else:
            rows = [row_at(SKIP + (tile * size + row).min(OUTPUT_COUNT - 1)) for row in range(size)]
        for number, output in enumerate(outputs):
            memory = Memory(f"output{number}", U32, atomic=output.bits == 1)
            write_tile(k, memory, output, tile, rows, adds=source == "scattered")
    return Scan(k.finish(), size, reader.bits_per_row)


def write_tile(
    k: Builder,
    memory: Memory,
    output: Output,
    tile: Value,
    rows: Sequence[Mapping[Value, Value]],
    *,
    adds: bool = False,
) -> None:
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
        index = tile * len(words) + at
        k.store(memory, index, word | k.load(memory, index) if adds else word)


def _pack(fields: Sequence[Value], bits: int) -> Value:
    return reduce(Value.__or__, (field << at * bits for at, field in enumerate(fields)))
