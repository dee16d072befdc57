"""The way in."""

from typing import Any

import polars as pl

from gpukit.backends.device import Device
from gpukit.backends.discovery import current_device
from gpukit.config import requested_backend
from gpukit.query import hook, translate
from gpukit.query.batches import store_in_batches
from gpukit.query.keeping import keep
from gpukit.query.on_cpu import CpuTable
from gpukit.query.source import Source
from gpukit.query.tiers import Tiers


def upload(data: Any) -> pl.LazyFrame:
    """Put a table on the configured device, and give a LazyFrame whose queries run there.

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
    if (device := current_device()) is None:
        return CpuTable.upload(as_frame(data, "upload"))
    return send(data, device, "upload").listed()


def resident_result(query: pl.LazyFrame, device: Device | None = None) -> Source | None:
    """The result of a query on resident tables. None for any other, or if it is wanted on another device."""
    visitor = translate.visit(query)
    if translate.version_problem(visitor) or not (tables := translate.inputs(visitor, Source).resident):
        return None
    is_here = requested_backend() in ("auto", tables[0].backend) if device is None else tables[0].device is device
    return keep(query, visitor, tables[0]) if is_here else None


def send(data: Any, device: Device, caller: str) -> Source:
    """Rows that come by way of the host."""
    if isinstance(data, pl.LazyFrame) and not translate.version_problem(visitor := translate.visit(data)):
        inputs = translate.inputs(visitor, Source)
        if inputs.is_streamed and not inputs.resident:
            return Source(
                Tiers(store_in_batches(data, device, is_countable=inputs.is_countable)), data.collect_schema()
            )
    return Source.of(as_frame(data, caller), device)


def as_frame(data: Any, caller: str) -> pl.DataFrame:
    if isinstance(data, pl.DataFrame):
        return data
    if isinstance(data, pl.LazyFrame):
        return data.collect()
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
