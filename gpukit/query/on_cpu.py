"""A table of the CPU backend: an ordinary frame, with a last column by which gpukit knows it."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Never

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from gpukit.backends.discovery import CPU_NAME
from gpukit.query import catalog
from gpukit.query.catalog import ColumnReport, Holding, Resident
from gpukit.query.translate import CPU_MARKER
from gpukit.table.arrow import booleans


class _Marker(np.ndarray[Any, Any]):
    """Zeros that are never touched, and so take no memory. Polars drops them with the last query on the table."""

    table: "CpuTable"


class CpuTable(Resident):
    """It holds no data, only the sizes: the LazyFrames do."""

    backend, device_name = "cpu", CPU_NAME

    def __init__(self, columns: Mapping[str, pl.Series], rows: int) -> None:
        self.schema, self.rows = {name: series.dtype for name, series in columns.items()}, rows
        self._held = {name: Holding(object(), 0, int(series.estimated_size())) for name, series in columns.items()}
        self._frame: weakref.ref[pl.LazyFrame] | None = None
        self._marker: weakref.ref[_Marker] | None = None

    def lazy(self, columns: Mapping[str, pl.Series]) -> pl.LazyFrame:
        marker = np.zeros(self.rows // 8 + 1, np.uint8).view(_Marker)
        marker.table, name = self, CPU_MARKER + "_" * max(map(len, columns), default=0)
        frame = pl.LazyFrame({**columns, name: booleans(marker, self.rows, None)}).drop(name)
        self._frame, self._marker = weakref.ref(frame), weakref.ref(marker)
        return catalog.enter(self, frame)

    def columns(self) -> Iterator[ColumnReport]:
        if self._marker and self._marker() is not None:
            yield from (ColumnReport(name, dtype, "host", [self._held[name]]) for name, dtype in self.schema.items())

    def free(self) -> None:
        """Polars cannot be made to let go of the frame in queries that were built on it."""

        def refuse(*_: object) -> Never:
            raise self.freed()

        if self._frame and (frame := self._frame()) is not None:
            frame._ldf = register_io_source(refuse, schema=self.schema)._ldf
