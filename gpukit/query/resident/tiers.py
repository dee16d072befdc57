"""A table that grows: encoded segments on the device, and beside them the rows that came last."""

from typing import NamedTuple

import polars as pl

from gpukit.query.resident.concat import concatenated
from gpukit.query.resident.streaming import turn
from gpukit.run import Recorder
from gpukit.table.arrow import snapshot_frame
from gpukit.table.store import store
from gpukit.table.table import Table

# Encoding takes a few launches a column however few the rows are, so they wait until there are so many.
_FRESH_ROWS, _FRESH_FRAMES = 1 << 18, 256


class Tiers(NamedTuple):
    encoded: Table
    fresh: tuple[pl.DataFrame, ...] = ()  # private copies on the host
    fresh_rows: int = 0

    def plus(self, frame: pl.DataFrame) -> "Tiers":
        rows = self.fresh_rows + frame.height
        if not frame.height:
            return self
        if rows < _FRESH_ROWS and len(self.fresh) < _FRESH_FRAMES:
            return Tiers(self.encoded, (*self.fresh, snapshot_frame(frame)), rows)
        return Tiers(self.encoded, (*self.fresh, frame), rows).settled()

    def settled(self) -> "Tiers":
        """The same rows, all of them encoded."""
        if not self.fresh:
            return self
        frame = pl.concat(self.fresh, rechunk=self.fresh_rows < 2 * _FRESH_ROWS)
        with turn(self.encoded.device):
            return Tiers(self.encoded).plus_table(store(frame, self.encoded.device))

    def plus_table(self, table: Table) -> "Tiers":
        with turn(table.device):
            return Tiers(concatenated([self.settled().encoded, table], table.device.queue(Recorder()), compact=True))
