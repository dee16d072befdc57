"""The further tables that a query needs: the ordinary frames that it joins, and the results of its concats."""

from collections.abc import Sequence
from time import perf_counter
from weakref import WeakKeyDictionary

import polars as pl
import polars.selectors as cs

from gpukit.backends.device import Device
from gpukit.backends.ledger import transfers
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query.plan import Query
from gpukit.query.plans.scan import FAILED_CAST, PolarsMayRaiseError
from gpukit.query.resident import unions
from gpukit.query.resident.source import Source
from gpukit.query.translate import Stage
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
        self._merged: dict[tuple[tuple[Source, Query], ...], Source] = {}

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
        try:
            return self.upload(frame, table.device)
        except DeviceMemoryError as error:
            raise UnsupportedError(f"the other side of a join or a concat does not fit: {error}") from None

    def upload(self, frame: pl.DataFrame, device: Device) -> Source:
        start, before = perf_counter(), transfers()
        source = Source.of(frame, device)
        self._recorder.bytes_uploaded += (transfers() - before).bytes_uploaded
        self._recorder.timings["upload"] += perf_counter() - start
        return source

    def reached(self, resident: Source, table: object) -> Source:
        if not isinstance(table, Source) or table.device is not resident.device:
            raise UnsupportedError("the sides of a join or a concat are on different devices")
        return table

    def united(self, sources: Sequence[Source], names: tuple[str, ...]) -> Source:
        return unions.of_columns(sources, names, self._recorder)

    def merged(self, parts: Sequence[Stage]) -> Source:
        """The parts run now, since the rest is planned for the values that they give."""
        key = tuple((part.sources[0], part.query) for part in parts)
        if key not in self._merged:
            try:
                tables = [source.store(query, self._recorder) for source, query in key]
            except PolarsMayRaiseError:
                raise UnsupportedError(FAILED_CAST) from None
            self._merged[key] = unions.of_tables(tables, self._recorder)
        return self._merged[key]


def _are_same(a: pl.DataFrame, b: pl.DataFrame) -> bool:
    """Reciprocals tell the two zeros apart."""
    signs = (each.lazy().select(1 / cs.float()).collect(engine="in-memory") for each in (a, b))
    return a.schema == b.schema and a.equals(b) and next(signs).equals(next(signs))
