"""Adds rows to a table."""

from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query import hook
from gpukit.query.resident import catalog
from gpukit.query.resident.on_cpu import CpuTable
from gpukit.query.resident.source import Source
from gpukit.query.resident.upload import as_frame, resident_result, send
from gpukit.query.spread.local import LocalParts
from gpukit.query.spread.table import SpreadTable
from gpukit.table.compaction import check_length


def append(table: pl.LazyFrame, rows: Any) -> pl.LazyFrame:
    """A new table: `table`, which is unchanged, and then `rows`. The two share their memory.

    Args:
        table: What `upload` or `append` returned.
        rows: Anything that `upload` takes, with the same columns, in the same order and of the same dtypes.

    Raises:
        ValueError: The schemas differ. The message names the column.
    """
    resident = catalog.behind(table, "append")
    hook.install()
    if isinstance(resident, SpreadTable):
        if not isinstance(parts := resident.parts, LocalParts):
            raise UnsupportedError("append cannot add to a distributed table; distribute the new rows, and pl.concat")
        frame = _conformed(as_frame(rows, "append"), resident.schema)
        check_length(resident.rows + frame.height)
        return SpreadTable(parts.plus(frame), resident.schema).listed()
    if isinstance(resident, Source) and isinstance(rows, pl.LazyFrame) and _has_schema(rows, resident.schema):
        new = resident_result(rows, resident.device) or send(rows, resident.device, "append")
        return Source(resident.tiers.plus_table(new.table), resident.schema).listed()
    frame = _conformed(as_frame(rows, "append"), resident.schema)
    check_length(resident.rows + frame.height)
    if isinstance(resident, CpuTable):
        return resident.appended(table.collect(engine="in-memory"), frame)
    assert isinstance(resident, Source)
    return Source(resident.tiers.plus(frame), resident.schema).listed()


def _has_schema(query: pl.LazyFrame, schema: dict[str, pl.DataType]) -> bool:
    found = dict(query.collect_schema())
    _check_schema(found, schema)
    return found == schema


def _conformed(frame: pl.DataFrame, schema: dict[str, pl.DataType]) -> pl.DataFrame:
    """A column that holds nothing but nulls may come with no dtype."""
    found = dict(zip(frame.columns, frame.dtypes, strict=True))
    _check_schema(found, schema)
    if found == schema:
        return frame
    return pl.DataFrame({each.name: each.alias("values").cast(schema[each.name]) for each in frame.iter_columns()})


def _check_schema(found: dict[str, pl.DataType], schema: dict[str, pl.DataType]) -> None:
    if missing := [name for name in schema if name not in found]:
        raise ValueError(f"the new rows lack the table's column {missing[0]!r}")
    if extra := [name for name in found if name not in schema]:
        raise ValueError(f"the new rows have a column {extra[0]!r} that the table lacks")
    for (name, dtype), (wanted_name, wanted) in zip(found.items(), schema.items(), strict=True):
        if name != wanted_name:
            raise ValueError(f"the new rows have column {name!r} where the table has {wanted_name!r}")
        if dtype != wanted and dtype != pl.Null:
            raise ValueError(f"column {name!r} is {wanted} in the table and {dtype} in the new rows; cast it first")
