"""Parts in this process, each of which a thread works on."""

from collections.abc import Sequence

import polars as pl

from gpukit.backends.device import Device
from gpukit.backends.threads import on_each
from gpukit.query.resident.catalog import ColumnReport
from gpukit.query.resident.source import Source
from gpukit.query.spread import part
from gpukit.query.spread.part import Answer, Crew, Part, Parts, Task
from gpukit.query.spread.streamed import in_pieces
from gpukit.run import listing
from gpukit.table.arrow import snapshot_frame


class LocalParts(Parts):
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.lengths = list(parts), list(map(part.length, parts))
        backends, names = zip(*map(part.whereabouts, parts), strict=True)
        self.backend, self.name = listing(backends), listing(names)
        self._places = [f"{name} #{number}" for number, name in enumerate(names)]

    def answer(self, tasks: Sequence[Task]) -> list[Answer]:
        def answer(at: int) -> Answer:
            return part.answer(self.parts[at], tasks[at], self._places[at])

        return on_each(answer, range(len(tasks)))

    def crew(self, names: Sequence[str], *, rounds_off: bool) -> Crew:
        return in_pieces(self.parts, self._places, names, rounds_off=rounds_off) or self

    def merging_device(self) -> Device | None:
        return next((each.device for each in self.parts if isinstance(each, Source)), None)

    def columns(self) -> list[list[ColumnReport]]:
        return [list(part.columns(each)) for each in self.parts]

    def followed_by(self, other: Parts) -> Parts | None:
        return LocalParts([*self.parts, *other.parts]) if isinstance(other, LocalParts) else None

    def plus(self, frame: pl.DataFrame) -> "LocalParts":
        """The rows join the last part, since each part is a range of rows."""
        *others, last = self.parts
        if isinstance(last, Source):
            return LocalParts([*others, Source(last.tiers.plus(frame), last.schema)])
        return LocalParts([*others, last.vstack(snapshot_frame(frame))])
