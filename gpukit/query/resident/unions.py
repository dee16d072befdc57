"""The table that a `pl.concat` of resident tables scans."""

from collections.abc import Sequence
from weakref import ref

from gpukit.query.resident.concat import concatenated
from gpukit.query.resident.source import Source
from gpukit.query.resident.streaming import turn
from gpukit.query.resident.tiers import Tiers
from gpukit.run import Recorder
from gpukit.table.table import Table

# A few are kept, with their plans, for as long as all of their parts live.
_KEPT = 8
_known: dict[tuple[tuple[ref[Table], ...], tuple[str, ...]], Source] = {}


def _forget(gone: ref[Table]) -> None:
    for key in list(_known):
        if any(part is gone for part in key[0]):
            _known.pop(key, None)


def of_columns(sources: Sequence[Source], names: tuple[str, ...], recorder: Recorder) -> Source:
    """Some columns of each table, end to end."""
    tables = [source.table for source in sources]
    if (united := _known.get((tuple(map(ref, tables)), names))) is None:
        united = of_tables([table.selected({name: name for name in names}) for table in tables], recorder)
        _known[tuple(ref(table, _forget) for table in tables), names] = united
        for key in list(_known)[:-_KEPT]:
            _known.pop(key, None)
    return united


def of_tables(tables: Sequence[Table], recorder: Recorder) -> Source:
    device = tables[0].device
    with turn(device):
        table = concatenated(tables, device.queue(recorder), compact=False)
    return Source(Tiers(table), table.schema)
