"""A table's columns, as they are stored."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import polars as pl

from gpukit.backends.device import Buffer, Device, Queue
from gpukit.kernels.rows import plane_bytes
from gpukit.table.encoding import Encoding


@dataclass(frozen=True)
class Column:
    """A column on the device, with a buffer for each segment. Codes under nulls are within bounds."""

    encoding: Encoding
    bits: int
    # Bounds of `code + offset` or, for floats stored as they are, of those that are not NaN.
    low: float
    high: float
    has_nan: bool
    codes: tuple[Buffer, ...]
    validity: tuple[Buffer, ...] | None
    is_blank: bool = False  # every row is null, so its bounds need not be kept when rows are added

    def planes(self) -> list[Buffer]:
        """The buffers that hold it, each once."""
        return list(dict.fromkeys(plane.whole or plane for plane in (*self.codes, *(self.validity or ()))))

    def describe(self) -> str:
        encoding = self.encoding
        if self.bits == 1:
            return "bitmap"
        if encoding.dictionary is not None:
            return f"{self.bits}-bit dictionary"
        if encoding.dtype.is_float():
            return f"{self.bits}-bit {'float' if encoding.offset is None else 'scaled'}"
        return f"{self.bits}-bit integer"


@dataclass(frozen=True, eq=False)
class Table:
    device: Device
    segments: tuple[range, ...]  # of row numbers; there is at least one
    columns: Mapping[str, Column | pl.Series]  # a series is a column that stays on the host

    @property
    def rows(self) -> int:
        return self.segments[-1].stop

    @property
    def schema(self) -> dict[str, pl.DataType]:
        return {
            name: (each.encoding if isinstance(each, Column) else each).dtype for name, each in self.columns.items()
        }

    def selected(self, names: Mapping[str, str]) -> "Table":
        """The same memory. Each key names the column that its value names here."""
        return Table(self.device, self.segments, {new: self.columns[old] for new, old in names.items()})

    def planes(self) -> list[Buffer]:
        return [plane for column in self.columns.values() if isinstance(column, Column) for plane in column.planes()]

    def published(self, queue: Queue) -> "Table":
        """The same table, once the queue that wrote it has let go: any thread may now read or spill it."""
        queue.submit()
        self.device.memory.share(self.planes())
        return self

    def in_windows(self, most_rows: int) -> "Table":
        """The same memory, in segments of at most so many rows. A kernel streams those that are on the host."""
        cuts = [
            (number, first, segment[first : first + most_rows])
            for number, segment in enumerate(self.segments)
            for first in range(0, max(len(segment), 1), most_rows)
        ]

        def windows(planes: tuple[Buffer, ...], bits: int) -> tuple[Buffer, ...]:
            return tuple(planes[at].window(first * bits // 8, plane_bytes(len(rows), bits)) for at, first, rows in cuts)

        return replace(self.with_planes(windows), segments=tuple(rows for _, _, rows in cuts))

    def in_pieces(self, rows: int) -> list["Table"]:
        """The same memory, as tables of about so many rows."""
        whole = self.in_windows(rows)

        def piece(first: int, stop: int) -> Table:
            start, end = whole.segments[first].start, whole.segments[stop - 1].stop
            columns = whole.with_planes(lambda planes, _: planes[first:stop]).columns
            return Table(
                self.device,
                tuple(range(each.start - start, each.stop - start) for each in whole.segments[first:stop]),
                {name: each if isinstance(each, Column) else each[start:end] for name, each in columns.items()},
            )

        counts = Counter(segment.start // rows for segment in whole.segments)
        return [piece(*ends) for ends in pairwise(accumulate(counts.values(), initial=0))]

    def with_planes(self, change: Callable[[tuple[Buffer, ...], int], tuple[Buffer, ...]]) -> "Table":
        """`change` is given the buffers of each plane, and its bits."""
        columns = {
            name: replace(
                each, codes=change(each.codes, each.bits), validity=each.validity and change(each.validity, 1)
            )
            if isinstance(each, Column)
            else each
            for name, each in self.columns.items()
        }
        return Table(self.device, self.segments, columns)
