"""A table in parts, as Polars and the rest of gpukit see it."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from gpukit.backends.device import trim_all
from gpukit.errors import GpukitError, UnsupportedError
from gpukit.query.plan import Query
from gpukit.query.plans.scan import PolarsMayRaiseError
from gpukit.query.resident.catalog import ColumnReport
from gpukit.query.resident.scannable import Outlook, Scannable
from gpukit.query.resident.source import Source
from gpukit.query.spread.local import LocalParts
from gpukit.query.spread.part import Parts
from gpukit.query.spread.rounds import Job, Rounds, on_host
from gpukit.query.translate import Stage
from gpukit.run import Recorder, listing

_MOST_POLARS_ROWS = 2**32 - 1
_DOES_NOT_FIT = (
    "a value does not fit its dtype: a strict cast fails, or a count passes the largest UInt32, "
    "in which case write it as in pl.len().cast(pl.Int64)"
)


class _Neighbours:
    """The further tables of a query on a table in parts. They are in parts too, if only in one."""

    def beside(self, _resident: object, frame: pl.DataFrame) -> "SpreadTable":
        table = SpreadTable(on_host(frame), frame.schema)
        table.rows = min(table.rows, 2)  # it is known to be no single row, yet a join scans the other side if it can
        return table

    def reached(self, _resident: object, table: "Source | SpreadTable") -> "SpreadTable":
        return SpreadTable(LocalParts([table]), table.schema) if isinstance(table, Source) else table

    def united(self, sources: Sequence["SpreadTable"], names: tuple[str, ...]) -> "SpreadTable":
        parts: Parts | None = sources[0].parts
        for source in sources[1:]:
            if parts is None or (parts := parts.followed_by(source.parts)) is None:
                raise UnsupportedError("a concat of a distributed table takes only tables of the same Dask client")
        assert parts is not None
        return SpreadTable(parts, {name: sources[0].schema[name] for name in names})

    def merged(self, _parts: Sequence[Stage]) -> "SpreadTable":
        raise UnsupportedError("a concat of different queries on a table in several parts runs in Polars")


class SpreadTable(Scannable[Rounds]):
    provider = _Neighbours()

    def __init__(self, parts: Parts, schema: Mapping[str, pl.DataType]) -> None:
        super().__init__(schema, sum(parts.lengths), parts.backend, parts.name)
        self._parts: Parts | None = parts

    @property
    def parts(self) -> Parts:
        if (parts := self._parts) is None:
            raise self.freed()
        return parts

    def columns(self) -> Iterator[ColumnReport]:
        for reports in zip(*filter(None, self._parts.columns() if self._parts else ()), strict=True):
            holdings = [holding for each in reports for holding in each.holdings]
            yield reports[0]._replace(encoding=listing(each.encoding for each in reports), holdings=holdings)

    def free(self) -> None:
        self._parts = None
        trim_all()

    def prepare(self, query: Query) -> Rounds:
        return self._kept(query, lambda _: Rounds(query))

    def run(self, prepared: Rounds, recorder: Recorder) -> pl.DataFrame:
        try:
            return prepared.run(self.parts, Job(recorder))
        except PolarsMayRaiseError:
            if self.rows > _MOST_POLARS_ROWS:  # so Polars cannot be given the rows, to raise its own error
                raise GpukitError(_DOES_NOT_FIT) from None
            raise

    def outlook(self, prepared: Rounds) -> Outlook:
        prepared.run(self.parts, Job(recorder := Recorder(), is_dry=True))
        _, _, strategy, reason = recorder.scans[0]
        return Outlook(strategy, reason, recorder.fallbacks)
