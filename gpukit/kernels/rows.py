"""Expressions of one row, and how a kernel reads the rows that they apply to.

A plane is one column's codes, or its validity, packed at 1, 8, 16, 32 or 64 bits a row.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

from gpukit.backends.device import Arguments, Buffer, Capabilities, Queue, padded
from gpukit.config import settings
from gpukit.errors import UnsupportedError
from gpukit.kernels.words import GOLDEN, join_words, scaled
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel
from gpukit.shader.types import U32, U64
from gpukit.shader.values import Value, node, parameter, read, substitute, walk

# Planes hold a whole number of these, so that a thread can always read a full tile.
ROW_PADDING = 32
# The row's number in its segment, and the number of the segment's first row in the table.
ROW = node("row", U32)
FIRST_ROW = parameter("first_row")
# The rows of the segment, and of all segments that are scanned.
ROW_COUNT, SCAN_ROWS = parameter("row_count"), parameter("scan_rows")
# The row's number as an index that stays in bounds where a tile passes the last row.
INDEX = ROW.min(ROW_COUNT - 1)

# So narrow values can be summed in one word: 16 bits by a thread, 8 bits by a workgroup.
MAX_ROWS_PER_THREAD = 1 << 13

# Operations in one unrolled loop. It keeps NVRTC's time for a kernel under 0.3 s.
_UNROLL_BUDGET = 480
_TILE_BITS = 256


@dataclass(frozen=True)
class Segment:
    """Consecutive rows, few enough that each plane fits one binding."""

    first_row: int
    rows: int
    planes: Mapping[str, Buffer]

    def arguments(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        return {**shared, **self.planes, "first_row": self.first_row, "row_count": self.rows}


class Scan(NamedTuple):
    """A kernel that strides over tiles of rows."""

    kernel: Kernel
    tile_size: int
    bits_per_row: int
    rows_per_thread: int = MAX_ROWS_PER_THREAD

    def groups(self, rows: int, capabilities: Capabilities) -> int:
        tiles = -(-rows // self.tile_size)
        return group_count(tiles, self.kernel.group_size, capabilities, self.rows_per_thread // self.tile_size)

    def launch(self, queue: Queue, rows: int, arguments: Arguments) -> None:
        if rows:
            queue.launch(self.kernel, self.groups(rows, queue.device.capabilities), arguments)
            queue.recorder.bytes_read += (rows * self.bits_per_row + 7) // 8


class Rows(NamedTuple):
    """Rows that a query is working on, and the arguments that its expressions need."""

    queue: Queue
    segments: Sequence[Segment]
    arguments: Arguments

    @property
    def length(self) -> int:
        return self.segments[-1].first_row + self.segments[-1].rows

    @property
    def capabilities(self) -> Capabilities:
        return self.queue.device.capabilities

    @property
    def are_streamed(self) -> bool:
        """Whether each scan may have to copy them from the host."""
        return any(plane.handle is None for each in self.segments for plane in each.planes.values())

    def spare_bytes(self) -> float:
        """The scratch memory that a faster way may take. Only a limit bounds it, since asking the driver is slow."""
        return inf if settings().memory_limit is None else self.queue.device.memory.piece_bytes()

    def given(self, more: Arguments) -> "Rows":
        return Rows(self.queue, self.segments, {**self.arguments, **more})

    def numbered(self, length: int) -> "Rows":
        """So many rows with no planes, whose expressions read buffers at `INDEX`."""
        return Rows(self.queue, [Segment(0, length, {})], self.arguments)

    def launch(self, scan: Scan) -> None:
        for segment in self.segments:
            scan.launch(self.queue, segment.rows, segment.arguments(self.arguments))

    def words(self, count: int, purpose: str, *, zeroed: bool = False) -> Buffer:
        """Scratch memory that has to fit one binding."""
        if count > most_words(self.capabilities):
            raise UnsupportedError(f"{purpose} would take {4 * count:,} bytes, more than the device binds at once")
        return self.queue.scratch(4 * count, zeroed=zeroed)


def most_words(capabilities: Capabilities) -> int:
    """In one buffer. Indices have 32 bits, and a loop's may pass the end by one stride."""
    return min(capabilities.max_binding_bytes // 4, 2**32 - 2**28)


def plane_bytes(rows: int, bits: int) -> int:
    return padded(rows, ROW_PADDING) * bits // 8


def plane(name: str, bits: int) -> Value:
    """The row's entry in a plane."""
    return node("plane", U64 if bits == 64 else U32, (), (name, bits))


def unpack(buffer: str, bits: int, tile: Value, size: int = 1) -> list[Value]:
    """The `tile`th run of `size` entries in a packed buffer, by the widest loads that fit."""
    if size * bits < 32:
        tiles_per_word = 32 // (size * bits)
        words = [
            read(buffer, tile >> tiles_per_word.bit_length() - 1)[0] >> (tile & tiles_per_word - 1) * (size * bits)
        ]
    else:
        count = size * bits // 32
        loads = (count + 3) // 4
        words = [word for load in range(loads) for word in read(buffer, tile * loads + load, min(count, 4))]
    if bits == 64:
        return [join_words(*words[2 * row : 2 * row + 2]) for row in range(size)]
    return [words[row * bits // 32] >> row * bits % 32 & (1 << bits) - 1 for row in range(size)]


class RowReader:
    """Evaluates some expressions for chosen rows."""

    def __init__(self, expressions: Iterable[Value], extra_work: int = 0) -> None:
        self._order = walk(expressions)
        self._planes = [value for value in self._order if value.op == "plane"]
        self.bits_per_row: int = sum(value.attribute[1] for value in self._planes)
        widest = max((value.attribute[1] for value in self._planes), default=8)
        affordable = _UNROLL_BUDGET // (len(self._order) + extra_work + 1)
        # Rows that a thread reads at once: two 16-byte loads of the widest plane, code size allowing.
        self.tile_size: int = min(16, _TILE_BITS // widest, 1 << max(affordable, 1).bit_length() - 1)

    def tile(self, k: Builder, tile: Value, size: int) -> Iterator[dict[Value, Value]]:
        """Each expression's value for each row of a tile. All loads are issued before any use."""
        entries = {leaf: unpack(leaf.attribute[0], leaf.attribute[1], tile, size) for leaf in self._planes}
        everything = (entry for rows in entries.values() for entry in rows)
        k.compute(*(value for value in walk(everything) if value.op == "read"))
        for row in range(size):
            yield substitute(
                self._order, {ROW: tile * size + row} | {leaf: rows[row] for leaf, rows in entries.items()}
            )

    def row(self, k: Builder, row: Value) -> dict[Value, Value]:
        return next(self.tile(k, row, 1))


def drawn_row(k: Builder, tile_size: int) -> Value:
    """One of the rows that a thread meets as it strides over tiles. Neighbouring threads draw from far apart."""
    turn = scaled(k.global_id * GOLDEN, (ROW_COUNT / tile_size / k.thread_count).max(1))
    return ((turn * k.thread_count + k.global_id) * tile_size).min(ROW_COUNT - 1)


def buffers_read(expressions: Sequence[Value]) -> frozenset[Any]:
    """The planes and lookup tables behind some expressions."""
    return _survey(tuple(expressions))[0]


def size_of(expressions: Sequence[Value]) -> int:
    """The number of operations in them."""
    return _survey(tuple(expressions))[1]


@lru_cache(maxsize=1024)
def _survey(expressions: tuple[Value, ...]) -> tuple[frozenset[Any], int]:
    values = walk(expressions)
    return frozenset(value.attribute for value in values if value.op in ("plane", "read")), len(values)


def group_size(capabilities: Capabilities, preferred: int = 256) -> int:
    return min(preferred, capabilities.max_group_size)


def group_count(items: int, size: int, capabilities: Capabilities, most_per_thread: int) -> int:
    """Workgroups for a loop that strides over items: enough to fill the device, and no idle ones.

    Lavapipe silently ends a thread after 65,535 loop iterations, hence the bound per thread.
    """
    needed = -(-items // size)
    return max(1, min(needed, capabilities.concurrent_threads // size), -(-needed // most_per_thread))
