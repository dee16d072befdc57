"""The way in."""

from typing import Any

import polars as pl

from gpukit.backends.discovery import current_device
from gpukit.query import hook
from gpukit.query.on_cpu import CpuTable
from gpukit.query.source import Source
from gpukit.query.streaming import turn
from gpukit.query.tiers import Tiers
from gpukit.table.store import store


def upload(data: Any) -> pl.LazyFrame:
    """Put a table on the configured device, and give a LazyFrame whose queries run there.

    Args:
        data: A Polars DataFrame or LazyFrame, or anything with `__arrow_c_stream__`, such as a
            PyArrow table, a pandas frame or a DuckDB relation.

    The table is a snapshot: later changes to `data` never show, and `data` may be dropped. The
    device's memory goes with the last LazyFrame that uses it. With no GPU the copy stays on the
    host, and Polars runs the queries.

    Raises:
        NoDeviceError: The backend that was asked for is missing.
        DeviceMemoryError: The table does not fit.
    """
    device = current_device()
    hook.install()
    frame = as_frame(data, "upload")
    if device is None:
        return CpuTable.upload(frame)
    with turn(device):
        return Source(Tiers(store(frame, device)), frame.schema).listed()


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
