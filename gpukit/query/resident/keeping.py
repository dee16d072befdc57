"""Runs a query on resident tables, and leaves its result on the device."""

from time import perf_counter
from typing import Any

import polars as pl

from gpukit.config import settings
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query import translate
from gpukit.query.companions import Companions
from gpukit.query.execute import Execution
from gpukit.query.plans.scan import PolarsMayRaiseError
from gpukit.query.resident.source import Source
from gpukit.query.resident.tiers import Tiers
from gpukit.run import Recorder


def keep(query: pl.LazyFrame, visitor: Any, resident: Source) -> Source:
    """The result, on the device of one of the query's tables. What that cannot make goes by way of Polars."""
    recorder, start = Recorder(), perf_counter()
    try:
        part = translate.whole(visitor, resident, query, Companions(recorder))
        recorder.timings["plan"] = perf_counter() - start
        table = part.sources[0].store(part.query, recorder)
    except PolarsMayRaiseError:
        reasons = []  # running it again gives Polars' error, or the reason
    except (UnsupportedError, DeviceMemoryError) as error:
        if settings().strict:
            raise
        reasons = [f"the result cannot be made on the device: {error}"]
    else:
        recorder.publish()
        return Source(Tiers(table), table.schema)
    (frame,) = Execution(pl.QueryOptFlags(), pl.InMemoryEngine(), reasons).collect([query])
    return Source.of(frame, resident.device)
