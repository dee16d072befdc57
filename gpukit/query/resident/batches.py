"""Uploads a scan as it is read, so that the host never holds all of it."""

import polars as pl

from gpukit.backends.device import Device
from gpukit.query.resident.concat import concatenated
from gpukit.query.resident.streaming import turn
from gpukit.run import Recorder
from gpukit.table.compaction import MAX_ROWS, check_length
from gpukit.table.store import store
from gpukit.table.table import Table

# Values in a batch: 128 MB of Float64, beside which encoding a batch costs little.
_BATCH_VALUES, _LEAST_ROWS = 1 << 24, 1 << 16
# Seconds before the progress bar shows.
_PATIENCE = 1.0


def store_in_batches(scan: pl.LazyFrame, device: Device, *, is_countable: bool) -> Table:
    """If it `is_countable`, the files' metadata gives its length."""
    from tqdm.auto import tqdm

    schema, total = scan.collect_schema(), count_rows(scan) if is_countable else None
    rows = max(_LEAST_ROWS, _BATCH_VALUES // max(len(schema), 1))
    table: Table | None = None
    with tqdm(desc="upload", total=total, unit=" rows", unit_scale=True, delay=_PATIENCE, leave=False) as progress:
        for batch in scan.collect_batches(chunk_size=rows, engine="streaming"):
            with turn(device):
                new = store(batch, device)
                table = new if table is None else concatenated([table, new], device.queue(Recorder()), compact=True)
            progress.update(batch.height)
    return table or store(schema.to_frame(), device)


def count_rows(scan: pl.LazyFrame) -> int:
    try:
        rows: int = scan.select(pl.len()).collect(engine="streaming").item()
    except pl.exceptions.ComputeError as error:
        if "maximum length" not in str(error):
            raise
        rows = MAX_ROWS + 1
    check_length(rows)
    return rows
