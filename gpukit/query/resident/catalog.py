"""Knows every table that the user holds, without keeping any alive."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from threading import Lock
from typing import NamedTuple
from weakref import WeakValueDictionary

import polars as pl

from gpukit.errors import GpukitError


class Holding(NamedTuple):
    """Some memory, which every table that has the same `key` shares."""

    key: Hashable
    device_bytes: int
    host_bytes: int


class ColumnReport(NamedTuple):
    name: str
    dtype: pl.DataType
    encoding: str
    holdings: list[Holding]


class Resident(ABC):
    """What stands behind the LazyFrame of an uploaded table."""

    id = 0  # until it is listed
    schema: dict[str, pl.DataType]
    backend: str
    device_name: str
    rows: int

    @abstractmethod
    def columns(self) -> Iterator[ColumnReport]: ...

    @abstractmethod
    def free(self) -> None: ...

    def freed(self) -> GpukitError:
        return GpukitError(f"table {self.id} was freed by gpukit.free(); upload its data again to use it")


_ATTRIBUTE = "_gpukit_table"
_tables: WeakValueDictionary[int, Resident] = WeakValueDictionary()
_lock, _last_id = Lock(), 0


def enter(table: Resident, frame: pl.LazyFrame) -> pl.LazyFrame:
    """List a table, and mark the LazyFrame as that very table. Queries on it are other objects."""
    global _last_id
    with _lock:
        table.id = _last_id = _last_id + 1
        _tables[table.id] = table
    setattr(frame, _ATTRIBUTE, table)
    return frame


def tables() -> list[Resident]:
    with _lock:
        return list(_tables.values())


def by_id(number: int) -> Resident | None:
    """None if the table is gone."""
    if not 1 <= number <= _last_id:
        raise ValueError(f"no table has had the id {number}; gpukit.memory() lists the tables")
    return _tables.get(number)


def behind(frame: object, caller: str) -> Resident:
    if not isinstance(frame, pl.LazyFrame):
        raise TypeError(f"{caller} takes a table that gpukit.upload() returned, not a {type(frame).__name__}")
    table: Resident | None = getattr(frame, _ATTRIBUTE, None)
    if table is None:
        raise ValueError(
            f"{caller} takes a table as gpukit.upload() or gpukit.append() returned it, and this LazyFrame is a query"
        )
    return table
