"""A table's columns, as they are stored."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from gpukit.backends.device import Buffer, Device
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
