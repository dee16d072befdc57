"""Uploads the ordinary frames that a query joins with resident tables."""

from time import perf_counter
from weakref import WeakKeyDictionary

import polars as pl
import polars.selectors as cs

from gpukit.backends.ledger import transfers
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query.source import Source
from gpukit.run import Recorder
from gpukit.table.table import Table

# A table keeps a few small frames, known by their contents, so that a repeated query finds its plan.
_KEPT, _KEPT_BYTES = 8, 1 << 20
_small: WeakKeyDictionary[Table, dict[bytes, Source]] = WeakKeyDictionary()


class Companions:
    """Those of one query, which is planned more than once."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._large: list[tuple[pl.DataFrame, Source]] = []

    def beside(self, resident: Source, frame: pl.DataFrame) -> Source:
        table = resident.table
        if frame.estimated_size() <= _KEPT_BYTES and pl.Object not in frame.dtypes:
            kept, contents = _small.get(table, {}), frame.serialize()
            if (source := kept.get(contents)) is None:
                source = self._upload(frame, table)
                _small[table] = dict([*kept.items(), (contents, source)][-_KEPT:])
            return source
        for known, source in self._large:
            if source.device is table.device and _are_same(known, frame):
                return source
        self._large.append((frame, self._upload(frame, table)))
        return self._large[-1][1]

    def _upload(self, frame: pl.DataFrame, table: Table) -> Source:
        start, before = perf_counter(), transfers()
        try:
            source = Source.of(frame, table.device)
        except DeviceMemoryError as error:
            raise UnsupportedError(f"the other side of a join does not fit: {error}") from None
        self._recorder.bytes_uploaded += (transfers() - before).bytes_uploaded
        self._recorder.timings["upload"] += perf_counter() - start
        return source


def _are_same(a: pl.DataFrame, b: pl.DataFrame) -> bool:
    """Reciprocals tell the two zeros apart."""
    signs = (each.lazy().select(1 / cs.float()).collect(engine="in-memory") for each in (a, b))
    return a.schema == b.schema and a.equals(b) and next(signs).equals(next(signs))
