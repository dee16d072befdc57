"""A table of the CPU backend: an ordinary frame, with a last column by which gpukit knows it."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Never

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from gpukit.backends.discovery import CPU_NAME
from gpukit.query.resident import catalog
from gpukit.query.resident.catalog import ColumnReport, Holding, Resident
from gpukit.query.translate import CPU_MARKER
from gpukit.table.arrow import booleans, snapshot_frame, to_frame
from gpukit.table.compaction import MAX_MERGED_ROWS, merges

# Rows that are always merged. The host copies far slower than a device does.
_SMALL_ROWS = 1 << 12


class _Marker(np.ndarray[Any, Any]):
    """Zeros that are never touched, and so take no memory. Polars drops them with the last query on the table."""

    table: "CpuTable"


class _Chunk(NamedTuple):
    rows: int
    held: dict[str, Holding]

    @staticmethod
    def of(frame: pl.DataFrame) -> "_Chunk":
        return _Chunk(frame.height, {each.name: Holding(object(), 0, int(each.estimated_size())) for each in frame})


class CpuTable(Resident):
    """It holds no data, only the sizes: the LazyFrames do."""

    backend, device_name = "cpu", CPU_NAME

    def __init__(self, frame: pl.DataFrame, chunks: list[_Chunk]) -> None:
        self.schema, self.rows = dict(zip(frame.columns, frame.dtypes, strict=True)), frame.height
        self._chunks = chunks
        self._frame: weakref.ref[pl.LazyFrame] | None = None
        self._marker: weakref.ref[_Marker] | None = None

    @staticmethod
    def upload(frame: pl.DataFrame) -> pl.LazyFrame:
        own = snapshot_frame(frame)
        return CpuTable(own, [_Chunk.of(own)])._listed(own)

    def appended(self, own: pl.DataFrame, new: pl.DataFrame) -> pl.LazyFrame:
        """A table of this one's rows and more. Its last chunks are merged, as segments are on a device."""
        if not new.height:
            return CpuTable(own, self._chunks)._listed(own)
        last = merges([*(chunk.rows for chunk in self._chunks), new.height], MAX_MERGED_ROWS, _SMALL_ROWS)[-1]
        kept = self._chunks[: last[0]]
        shared = sum(chunk.rows for chunk in kept)
        tail = own.slice(shared).vstack(snapshot_frame(new)).rechunk()
        frame = own.head(shared).vstack(tail)
        return CpuTable(frame, [*kept, _Chunk.of(tail)])._listed(frame)

    def _listed(self, own: pl.DataFrame) -> pl.LazyFrame:
        marker = np.zeros(self.rows // 8 + 1, np.uint8).view(_Marker)
        marker.table, name = self, CPU_MARKER + "_" * max(map(len, self.schema), default=0)
        columns = {series.name: series for series in own}
        frame = to_frame({**columns, name: booleans(marker, self.rows, None)}, self.rows).lazy().drop(name)
        self._frame, self._marker = weakref.ref(frame), weakref.ref(marker)
        return catalog.enter(self, frame)

    def columns(self) -> Iterator[ColumnReport]:
        if self._marker and self._marker() is not None:
            for name, dtype in self.schema.items():
                yield ColumnReport(name, dtype, "host", [chunk.held[name] for chunk in self._chunks])

    def free(self) -> None:
        """Polars cannot be made to let go of the frame in queries that were built on it."""

        def refuse(*_: object) -> Never:
            raise self.freed()

        if self._frame and (frame := self._frame()) is not None:
            frame._ldf = register_io_source(refuse, schema=self.schema)._ldf
