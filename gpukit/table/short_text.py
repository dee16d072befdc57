"""Finds the distinct strings of a column on the device, if all have at most 12 bytes.

An Arrow view of such a string is its length and then its bytes, padded with zeros: a key as it stands.
"""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from gpukit.backends import ledger
from gpukit.backends.device import Buffer, Device
from gpukit.config import settings
from gpukit.kernels.aggregation import any_row
from gpukit.kernels.compact import matching_rows
from gpukit.kernels.fields import Field, recut
from gpukit.kernels.hashing import HashTable, estimate_distinct
from gpukit.kernels.project import Output, Piece, project
from gpukit.kernels.rows import INDEX, Rows
from gpukit.shader.values import Value, read

VIEW_BITS = 128
_INLINE_BYTES = 12
# With fewer rows, or a slower bus, the host's cores are done first.
_LEAST_ROWS, _LEAST_RATE = 1 << 23, 10e9
# The host takes in the distinct strings on one core, so each must stand for this many rows.
_ROWS_PER_STRING = 8
_SAMPLE_ROWS = 1024
_LENGTH, *_BYTES = read("raw", INDEX, 4)
_KEY = [Field(_LENGTH.min(15), 4), *(Field(word, 32) for word in _BYTES)]


class Numbered(NamedTuple):
    """Some rows, each with a slot in a hash table."""

    slots: Buffer  # a plane of 32 bits
    slot_count: int
    used: NDArray[Any]  # the slots that hold strings
    strings: pl.Series  # in the same order


def is_promising(series: pl.Series, device: Device) -> bool:
    """The slots of all rows are held at once, and the distinct strings are downloaded."""
    if len(series) < _LEAST_ROWS or device.upload_rate < _LEAST_RATE:
        return False
    if settings().memory_limit is not None or ledger.is_guarded():
        return False
    return not (series.gather_every(max(1, len(series) // _SAMPLE_ROWS)).str.len_bytes() > _INLINE_BYTES).any()


def number(rows: Rows, valid: Value) -> Numbered | None:
    """For the views in the buffer "raw". None if a string is too long, or too many differ."""
    if any_row(rows, valid & (_LENGTH > _INLINE_BYTES)):
        return None
    table, estimate = HashTable(valid, _KEY, rows.capabilities), estimate_distinct(rows, valid, _KEY)
    slot_count = max(3 * estimate, 16)
    if estimate > max(rows.length // _ROWS_PER_STRING, _SAMPLE_ROWS) or not (filled := table.fill(rows, slot_count)):
        return None
    slots, queue = filled.numbered(slot_count), rows.queue
    listed, count = matching_rows(slots, table.is_used)
    outputs = tuple(Output(field.value, 32) for field in recut(table.key, [field.bits for field in _KEY]))
    views = np.empty((count, len(outputs)), np.uint32)
    for at, (_, plane) in enumerate(project(outputs, Piece(slots, listed, 0, count))):
        views[:, at] = queue.download(plane, 4 * count).view(np.uint32)
    strings = pl.Series(pa.Array.from_buffers(pa.string_view(), count, [None, pa.py_buffer(views)]))
    used = queue.download(listed, 4 * count).view(np.uint32)
    return Numbered(filled.segments[0].planes["slots"], slot_count, used, strings)
