"""Cuts the parts that stream from the host into pieces, which go to whichever device is free."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from math import ceil, inf
from weakref import WeakKeyDictionary

import polars as pl

from gpukit.backends.device import Buffer, Device
from gpukit.backends.threads import may_use_threads, on_each
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query.resident.source import Prepared, Source
from gpukit.query.resident.streaming import Reader
from gpukit.query.resident.tiers import Tiers
from gpukit.query.spread import part
from gpukit.query.spread.part import Answer, Crew, Part, Task
from gpukit.run import Recorder
from gpukit.table.compaction import WINDOW_ROWS
from gpukit.table.table import Column, Table

# Each piece has a result of its own to merge. With so many, a device idles for an eighth of a part at most.
_PIECES = 8


def _bytes_on_host(table: Table, names: Iterable[str]) -> tuple[int, int]:
    """Of some columns, and all of their bytes."""
    columns = [column for name in set(names) if isinstance(column := table.columns[name], Column)]
    planes = [plane for column in columns for plane in (*column.codes, *(column.validity or ()))]
    away = (plane for plane in planes if (plane.whole or plane).handle is None)
    return sum(plane.nbytes for plane in away), sum(plane.nbytes for plane in planes)


class _Guest(Source):
    """Another device's piece. It keeps plans, but has the planes only while a query runs."""

    def __init__(self, home: Source, device: Device) -> None:
        self._home = home.table
        super().__init__(Tiers(replace(self._home.with_planes(lambda *_: ()), device=device)), home.schema)

    def run(self, prepared: Prepared, recorder: Recorder) -> pl.DataFrame:
        names, queue = prepared.reader.names, self._home.device.queue(recorder)

        def lent(planes: Sequence[Buffer], _bits: int) -> tuple[Buffer, ...]:
            hosts = (queue.device.memory.on_host(plane, queue) for plane in planes)
            return tuple(Buffer(None, len(host), host=host, used_at=-inf) for host in hosts)  # they displace nothing

        table = replace(self._home.selected({name: name for name in names}).with_planes(lent), device=self.device)
        most_rows = self.device.capabilities.max_binding_bytes // 8 // WINDOW_ROWS * WINDOW_ROWS
        return super().run(Prepared(prepared.plan, Reader(table.in_windows(most_rows), names)), recorder)


class _Piece(Source):
    def __init__(self, table: Table, schema: Mapping[str, pl.DataType]) -> None:
        super().__init__(Tiers(table), schema)
        self._guests: dict[Device, _Guest] = {}

    def on(self, device: Device) -> Source:
        return self._guests.get(device) or self._guests.setdefault(device, _Guest(self, device))

    def streams(self, names: Iterable[str]) -> bool:
        """Mostly. The planes that are on its device would have to be downloaded for another."""
        away, nbytes = _bytes_on_host(self.table, names)
        return 2 * away > nbytes


class _Division:
    """The pieces of one part. They are always the same, so a result does not depend on who took which."""

    def __init__(self, source: Source) -> None:
        self._table, self._schema = replace(source.table), source.schema  # a copy, so that the original can die
        self._choices: dict[frozenset[str], bool] = {}

    @cached_property
    def pieces(self) -> list[_Piece]:
        rows = ceil(self._table.rows / _PIECES / WINDOW_ROWS) * WINDOW_ROWS
        return [_Piece(piece, self._schema) for piece in self._table.in_pieces(rows)]

    def is_wanted(self, names: Iterable[str], *, rounds_off: bool) -> bool:
        """Float sums keep their first answer, since they must give the same bits on every run."""
        away, _ = _bytes_on_host(self._table, names := frozenset(names))
        streams = self._table.rows > WINDOW_ROWS and away > 0 and away > self._table.device.memory.room()
        return self._choices.setdefault(names, streams) if rounds_off else streams


_divisions: WeakKeyDictionary[Table, _Division] = WeakKeyDictionary()


def _division(source: Source) -> _Division:
    return _divisions.get(source.table) or _divisions.setdefault(source.table, _Division(source))


def _may_lend(owner: Part, other: Part) -> bool:
    """Only equal features are sure to give equal bits."""
    if not (isinstance(owner, Source) and isinstance(other, Source)) or owner.device is other.device:
        return False
    return owner.device.capabilities.features == other.device.capabilities.features


def in_pieces(parts: Sequence[Part], places: Sequence[str], names: Sequence[str], *, rounds_off: bool) -> Crew | None:
    """For a scan of some columns, unless no part streams them that another device could help with."""
    pieces: list[tuple[int, Part]] = []
    for number, each in enumerate(parts):
        division = _division(each) if isinstance(each, Source) and any(map(partial(_may_lend, each), parts)) else None
        own = division.pieces if division and division.is_wanted(names, rounds_off=rounds_off) else [each]
        pieces += ((number, piece) for piece in own)
    return _Pieces(parts, places, pieces, names) if len(pieces) > len(parts) else None


class _Pieces(Crew):
    """Each part's thread does the pieces that are on its device, then its streamed ones, and then the others'."""

    def __init__(
        self, parts: Sequence[Part], places: Sequence[str], pieces: Sequence[tuple[int, Part]], names: Sequence[str]
    ) -> None:
        self._parts, self._places, self._pieces = parts, places, pieces
        self.lengths = [part.length(piece) for _, piece in pieces]
        self._streamed = [at for at, (_, each) in enumerate(pieces) if isinstance(each, _Piece) and each.streams(names)]

    def __str__(self) -> str:
        return f"{len(self._parts):,} parts run the query, in {len(self._pieces):,} pieces that free devices take"

    def answer(self, tasks: Sequence[Task]) -> list[Answer]:
        waiting, answers = dict(enumerate(tasks)), dict[int, Answer]()
        on_offer = self._streamed[::-1] if may_use_threads() else []

        def work(number: int) -> None:
            own = [at for at, (owner, _) in enumerate(self._pieces) if owner == number]
            others = [at for at in on_offer if _may_lend(self._pieces[at][1], self._parts[number])]
            try:
                for at in [*sorted(own, key=self._streamed.__contains__), *others]:
                    if (task := waiting.pop(at, None)) is not None:
                        answers[at] = self._answer(at, task, number)
            except BaseException:
                waiting.clear()
                raise

        on_each(work, range(len(self._parts)))
        return [answers[at] for at in range(len(tasks))]

    def _answer(self, at: int, task: Task, number: int) -> Answer:
        """What the free device turns out to be unable to do goes back to the piece's own."""
        (owner, piece), helper = self._pieces[at], self._parts[number]
        if owner != number and not task.is_dry and isinstance(piece, _Piece) and isinstance(helper, Source):
            with suppress(UnsupportedError, DeviceMemoryError):
                return part.answer(piece.on(helper.device), replace(task, strict=True), self._places[number])
        return part.answer(piece, task, self._places[owner])
