"""A column as an array on the device."""

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from gpukit.backends import array
from gpukit.backends.array import Array
from gpukit.backends.device import Queue
from gpukit.kernels.aggregation import any_row
from gpukit.kernels.project import Output
from gpukit.kernels.rows import Rows, Segment
from gpukit.kernels.transcode import place
from gpukit.query.resident.concat import Recoding
from gpukit.query.resident.streaming import Reader, turn
from gpukit.query.resident.upload import as_frame, resident_result
from gpukit.run import Recorder
from gpukit.shader.types import U32
from gpukit.table.arrow import PHYSICAL
from gpukit.table.dense import check_dtype, dense, null_error
from gpukit.table.table import Column, Table


def to_device(data: ArrayLike | pl.LazyFrame) -> Array:
    """Copy numbers or Booleans to an `Array`.

    Args:
        data: An array of any shape and strides, which goes to the configured backend. Or a query with
            one column and no nulls, such as `table.select("x")`: on resident tables it is run and
            decoded on their device, and nothing passes through the host.
    """
    if not isinstance(data, pl.LazyFrame):
        return array.to_device(dense(data, "the data"))
    name = _only_column(schema := data.collect_schema())
    if type(schema[name]) not in PHYSICAL or (source := resident_result(data)) is None:
        return array.to_device(dense(as_frame(data, "to_device").to_series(), f"column {name!r}"))
    with turn(source.device):
        return Reader(source.table, [name]).run(_decoded, Recorder(), lasting=True)


def _only_column(schema: pl.Schema) -> str:
    if len(schema) != 1:
        raise ValueError(f"to_device takes a query with one column, and this has {len(schema)}; select one")
    ((name, dtype),) = schema.items()
    check_dtype(dtype, f"column {name!r}")
    return name


def _decoded(queue: Queue, table: Table) -> Array:
    ((name, column),) = table.columns.items()
    assert isinstance(column, Column)
    recoding, dtype = Recoding.of(column), np.dtype(PHYSICAL[type(column.encoding.dtype)])
    term = recoding.bindings.plain(recoding.term)
    output = Output(term.code.cast(U32) if dtype.kind == "b" else term.code, 8 * dtype.itemsize)
    arguments = recoding.arguments(queue, column)
    segments = [Segment(rows.start, len(rows), own) for rows, own in zip(table.segments, arguments, strict=True)]
    if column.validity is not None and any_row(Rows(queue, segments, {}), ~term.valid):
        raise null_error(f"column {name!r}")
    result, start = array.scratch(queue, (table.rows,), dtype, zeroed=True), 0
    for buffer in result.buffers:
        stop = start + buffer.nbytes // dtype.itemsize
        for rows, own in zip(table.segments, arguments, strict=True):
            if shared := range(max(start, rows.start), min(stop, rows.stop)):
                span = range(shared.start - rows.start, shared.stop - rows.start)
                place(queue, output, span, buffer, shared.start - start, own)
        start = stop
    queue.submit()
    return result
