"""Reads a table with no kernel and no device memory, for when there is no room for either."""

import numpy as np
import polars as pl

from gpukit.backends.device import Buffer, Bytes, Queue
from gpukit.table.arrow import PHYSICAL, booleans, gather, to_series
from gpukit.table.table import Column, Table


def decode(queue: Queue, table: Table, name: str, *, metadata: bool = False) -> pl.Series:
    column = table.columns[name]
    if not isinstance(column, Column):
        return column

    def read(plane: Buffer, rows: int, bits: int) -> Bytes:
        return queue.download(plane, (rows * bits + 7) // 8, metadata=metadata)

    parts = []
    for number, rows in enumerate(map(len, table.segments)):
        validity = None if column.validity is None else read(column.validity[number], rows, 1)
        parts.append(_series(column, read(column.codes[number], rows, column.bits), validity, rows))
    return pl.concat(parts, rechunk=False)


def _series(column: Column, data: Bytes, validity: Bytes | None, rows: int) -> pl.Series:
    encoding = column.encoding
    if column.bits == 1:
        return booleans(data, rows, validity)
    codes = data.view(f"u{column.bits // 8}")
    if encoding.dictionary is not None:
        return gather(encoding.dictionary, codes, validity)
    if encoding.offset is None:
        return to_series(encoding.dtype, data.view(PHYSICAL[type(encoding.dtype)]), validity)
    whole = (codes + np.uint64(encoding.offset % 2**64)).view(np.int64)
    return to_series(encoding.dtype, encoding.physical(whole), validity)
