"""The tables that exist now, what they hold, and how to give it back."""

from collections.abc import Hashable
from operator import index
from typing import Any

import polars as pl

from gpukit.query.resident import catalog
from gpukit.query.resident.catalog import Holding

_SCHEMA: dict[str, Any] = {
    "table": pl.Int64,
    "backend": pl.String,
    "device": pl.String,
    "rows": pl.Int64,
    **dict.fromkeys(("column", "dtype", "encoding"), pl.String),
    **dict.fromkeys(("device_bytes", "host_bytes"), pl.Int64),
}


def memory() -> pl.DataFrame:
    """The bytes that tables hold, with a row for each table and column, oldest table first.

    The columns are `table` (an id that `free` accepts), `backend`, `device`, `rows`, `column`,
    `dtype`, `encoding`, `device_bytes` and `host_bytes`. Memory that tables share counts once,
    under the oldest, so the sums are the totals.
    """
    counted: dict[Hashable, Holding] = {}
    rows = []
    for table in catalog.tables():
        for name, dtype, encoding, holdings in table.columns():
            own = [counted.setdefault(each.key, each) for each in holdings if each.key not in counted]
            sizes = sum(each.device_bytes for each in own), sum(each.host_bytes for each in own)
            rows.append((table.id, table.backend, table.device_name, table.rows, name, str(dtype), encoding, *sizes))
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def free(table: pl.LazyFrame | int) -> None:
    """Give back now the memory that no other table shares. Using the table afterwards is an error.

    Args:
        table: What `upload` or `append` returned, or its id in `memory()`. Freeing it twice is harmless.
    """
    if isinstance(table, pl.LazyFrame):
        catalog.behind(table, "free").free()
    elif isinstance(table, bool) or not hasattr(table, "__index__"):
        raise TypeError(f"free takes an uploaded table or its id in gpukit.memory(), not {type(table).__name__}")
    elif found := catalog.by_id(index(table)):
        found.free()
