"""How large a table's segments may be, and which of them to merge as it grows."""

from collections.abc import Sequence

from gpukit.backends.device import Device
from gpukit.kernels.rows import ROW_PADDING

# Polars counts rows in 32 bits, and so do the kernels.
MAX_ROWS = 2**32 - 2
# Even at one bit a row, a window that starts at a multiple of this can be bound on every device.
WINDOW_ROWS = 2048
_MAX_SEGMENT_ROWS = 1 << 30
# Copying so few rows takes no longer than launching the kernel that does it.
_SMALL_ROWS = 1 << 18
# Each segment costs every query a launch, and the device copies fast. So segments differ in size by this factor.
_RATIO = 8
# A merge needs room for its rows twice.
MAX_MERGED_ROWS = 1 << 27


def check_length(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"a table holds at most {MAX_ROWS:,} rows, which is Polars' limit, and this one has more")


def rows_within(nbytes: float, bits_per_row: int) -> int:
    """A number of rows at which planes can be cut."""
    return max(1, int(min(nbytes * 8 / bits_per_row, _MAX_SEGMENT_ROWS)) // WINDOW_ROWS) * WINDOW_ROWS


def segment_rows(device: Device) -> int:
    """So many that a plane of 64 bits fits one binding, and is a small part of the memory that there is."""
    bound = device.capabilities.max_binding_bytes // 8 // ROW_PADDING * ROW_PADDING
    return min(bound, rows_within(device.memory.piece_bytes(), 64))


def merges(lengths: Sequence[int], most: int, small: int = _SMALL_ROWS) -> list[list[int]]:
    """The segments, in runs that should each become one. The first, which the upload made, stays as it is."""
    runs: list[tuple[int, list[int]]] = []
    for number, rows in enumerate(lengths):
        members = [number]
        while rows and len(runs) > 1:
            before, earlier = runs[-1]
            if before + rows > most or (before + rows > small and before > _RATIO * rows):
                break
            rows, members = runs.pop()[0] + rows, earlier + members
        if rows:
            runs.append((rows, members))
    return [members for _, members in runs] or [[0]]
