"""The way in, for a cluster."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from gpukit.query import hook
from gpukit.query.spread.table import SpreadTable

# Of the line of a plan that says what a part reads.
_MOST_LETTERS = 200


def distribute(parts: Iterable[pl.LazyFrame], client: Any) -> pl.LazyFrame:
    """Spread a table over the workers of a Dask cluster, and give a LazyFrame whose queries run there.

    Args:
        parts: The table's rows, in order, such as one `pl.scan_parquet` for each file. All have one schema.
        client: A `distributed.Client`.

    Each worker reads its own parts and keeps them on its device, or in memory if it has no GPU. A
    query sends its plan out and brings partial states back. Dask reads a lost part again. The
    workers' memory goes with the last LazyFrame that uses it.

    Raises:
        ValueError: The schemas differ, or a part cannot be serialised. The message names the part.
        GpukitError: A part cannot be read, or the client is closed.
    """
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError(f"distribute needs Dask ({error}); install gpukit's `dask` extra") from error
    from gpukit.query.spread.cluster import ClusterParts

    if not isinstance(client, Client) or client.asynchronous:
        raise TypeError(f"client must be a distributed.Client that is not asynchronous, not {type(client).__name__}")
    if isinstance(parts, pl.LazyFrame | pl.DataFrame | str) or not isinstance(parts, Iterable):
        raise TypeError(f"parts must be a list of Polars LazyFrames, not a {type(parts).__name__}")
    plans = dict(_plan(number, part) for number, part in enumerate(parts))
    if not plans:
        raise ValueError("distribute needs at least one part")
    hook.install()
    held = ClusterParts.read(plans, client)
    return SpreadTable(held, held.schema).listed()


def _plan(number: int, part: object) -> tuple[str, bytes]:
    """The name of a part, and its plan."""
    if not isinstance(part, pl.LazyFrame):
        raise TypeError(f"part {number} must be a Polars LazyFrame, not {type(part).__name__}")
    if hook.is_ours(part):
        raise ValueError(f"part {number} reads an uploaded table, which no worker can reach")
    name = f"part {number}{_files(part)}"
    try:
        return name, part.serialize()
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"{name} cannot be sent to a worker: {error}") from None


def _files(part: pl.LazyFrame) -> str:
    try:
        lines = part.explain(optimized=False).splitlines()
    except (pl.exceptions.PolarsError, OSError):  # they may exist on the workers alone
        return ""
    return next((f" ({line.strip()[:_MOST_LETTERS]})" for line in lines if " SCAN [" in line), "")
