"""The way in."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa

from gpukit.backends.device import Device
from gpukit.backends.discovery import upload_devices
from gpukit.backends.shares import shares
from gpukit.backends.threads import on_each
from gpukit.config import requested_backend, settings
from gpukit.errors import UnsupportedError
from gpukit.query import hook, translate
from gpukit.query.execute import Execution
from gpukit.query.resident.batches import count_rows, store_in_batches
from gpukit.query.resident.keeping import keep
from gpukit.query.resident.on_cpu import CpuTable
from gpukit.query.resident.scannable import Scannable
from gpukit.query.resident.source import Source
from gpukit.query.resident.tiers import Tiers
from gpukit.query.spread.local import LocalParts
from gpukit.query.spread.part import Part
from gpukit.query.spread.table import SpreadTable
from gpukit.table.arrow import snapshot_frame

_THROUGH_HOST = "the result of a query on a table in several parts cannot stay on its devices; collect it first"
_REFUSALS = (pl.exceptions.ComputeError, pl.exceptions.PanicException)


def upload(data: Any) -> pl.LazyFrame:
    """Put a table on the configured device or devices, and give a LazyFrame whose queries run there.

    Args:
        data: A Polars DataFrame or LazyFrame, or anything with `__arrow_c_stream__`, such as a
            PyArrow table, a pandas frame or a DuckDB relation. A scan of files is read in batches.
            The result of a query on resident tables stays on their device.

    The table is a snapshot: later changes to `data` never show, and `data` may be dropped. The
    device's memory goes with the last LazyFrame that uses it. With no GPU the copy stays on the
    host, and Polars runs the queries.

    Raises:
        NoDeviceError: The backend that was asked for is missing.
        DeviceMemoryError: There is no room for even a small part of the table.
    """
    hook.install()
    if isinstance(data, pl.LazyFrame) and (source := resident_result(data)) is not None:
        return source.listed()
    if len(devices := upload_devices()) > 1:
        return _spread(data, devices).listed()
    if (device := devices[0]) is None:
        return CpuTable.upload(as_frame(data, "upload"))
    return send(data, device, "upload").listed()


def _spread(data: Any, devices: Sequence[Device | None]) -> SpreadTable:
    """Each device takes a range of the rows. Only a scan that knows its length can be read so, in batches."""
    whole: pl.LazyFrame | pl.DataFrame
    if isinstance(data, pl.LazyFrame) and (inputs := _inputs(data)) and inputs.is_countable:
        whole, rows = data, count_rows(data)
    else:
        whole = as_frame(data, "upload")
        rows = whole.height

    def part(share: tuple[Device | None, range]) -> Part:
        device, span = share
        own = whole.slice(span.start, len(span))
        return snapshot_frame(as_frame(own, "upload")) if device is None else send(own, device, "upload")

    parts = on_each(part, list(zip(devices, shares(rows, devices), strict=True)))
    return SpreadTable(LocalParts(parts), whole.collect_schema())


def _inputs(query: pl.LazyFrame) -> translate.Inputs | None:
    return (
        None if translate.version_problem(visitor := translate.visit(query)) else translate.inputs(visitor, Scannable)
    )


def resident_result(query: pl.LazyFrame, device: Device | None = None) -> Source | None:
    """The result of a query on resident tables. None for any other, or if it is wanted on another device."""
    visitor = translate.visit(query)
    if translate.version_problem(visitor) or not (tables := translate.inputs(visitor, Source).resident):
        return None
    if device is None and settings().devices is not None:
        is_here = list(upload_devices()) == [tables[0].device]
    else:
        is_here = requested_backend() in ("auto", tables[0].backend) if device is None else tables[0].device is device
    return keep(query, visitor, tables[0]) if is_here else None


def send(data: Any, device: Device, caller: str) -> Source:
    """Rows that come by way of the host."""
    if isinstance(data, pl.LazyFrame) and (inputs := _inputs(data)) and inputs.is_streamed and not inputs.resident:
        return Source(Tiers(store_in_batches(data, device, is_countable=inputs.is_countable)), data.collect_schema())
    return Source.of(as_frame(data, caller), device)


def as_frame(data: Any, caller: str) -> pl.DataFrame:
    if isinstance(data, pl.DataFrame):
        return data
    if isinstance(data, pl.LazyFrame):
        if (inputs := _inputs(data)) is None or not any(isinstance(each, SpreadTable) for each in inputs.resident):
            return data.collect()
        if settings().strict:
            raise UnsupportedError(_THROUGH_HOST)
        return Execution(pl.QueryOptFlags(), pl.InMemoryEngine(), [_THROUGH_HOST]).collect([data])[0]
    if not hasattr(data, "__arrow_c_stream__"):
        raise TypeError(
            f"{caller} takes a Polars DataFrame or LazyFrame, "
            f"or an object with __arrow_c_stream__, not {type(data).__name__}"
        )
    try:
        return pl.DataFrame(data)
    except pl.exceptions.SchemaError as error:
        raise TypeError(f"{caller} takes a stream of tables, and this {type(data).__name__} is none: {error}") from None
    except pl.exceptions.DuplicateError as error:
        raise ValueError(str(error)) from None
    except _REFUSALS as error:
        if (field := _foreign_field(data)) is None:
            raise
        raise TypeError(f"column {field.name!r} is {field.type}, which Polars cannot take: {error}") from None


def _foreign_field(data: Any) -> Any:
    """The first whose type Polars refuses, since Polars' message does not name it."""
    with suppress(pa.ArrowException):
        for field in pa.RecordBatchReader.from_stream(data).schema:
            try:
                pl.Series(pa.nulls(0, field.type))
            except _REFUSALS:
                return field
    return None
