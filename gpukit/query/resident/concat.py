"""Puts tables end to end, on the device.

A column has one encoding for all of its segments. That of the longest table is kept if it can hold
the other rows, and then that table's planes are shared. Every other plane is written anew.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.backends.device import Buffer, Queue
from gpukit.kernels.project import Output
from gpukit.kernels.rows import plane_bytes
from gpukit.kernels.transcode import place
from gpukit.query.lowering.dictionaries import sorted_distinct
from gpukit.query.lowering.terms import Bindings, Term
from gpukit.shader.types import U32, U64
from gpukit.shader.values import Value
from gpukit.table import compaction, narrowing
from gpukit.table.arrow import PHYSICAL, TEXT
from gpukit.table.decode import decode
from gpukit.table.encoding import Encoding, narrowest
from gpukit.table.table import Column, Table

# A column on the host is copied into one chunk once it has so many.
_MAX_CHUNKS = 256


class Recoding(NamedTuple):
    """Kernel code that reads one table's column."""

    bindings: Bindings
    term: Term

    @staticmethod
    def of(column: Column) -> "Recoding":
        bindings = Bindings()
        return Recoding(bindings, bindings.column("", column))

    def arguments(self, queue: Queue, column: Column) -> list[dict[str, Any]]:
        """For each segment."""
        shared = self.bindings.literals | {name: queue.upload(words) for name, words in self.bindings.tables.items()}
        planes = {name: getattr(column, part) for name, (_, part) in self.bindings.planes.items()}
        return [shared | {name: each[at] for name, each in planes.items()} for at in range(len(column.codes))]


class _JointColumn:
    """`column` describes the result, and has no planes."""

    def __init__(self, columns: Sequence[Column], lengths: Sequence[int]) -> None:
        self._recodings = [Recoding.of(column) for column in columns]
        with_values = [at for at, column in enumerate(columns) if lengths[at] and not column.is_blank]
        self._order = sorted(with_values or [0], key=lambda at: -lengths[at])
        # The new code of each table's rows, and the tables whose codes are already so.
        self._codes: dict[int, Value] = {}
        self._unchanged: set[int] = set()
        dtype = columns[0].encoding.dtype
        joint = self._text(columns) if isinstance(dtype, TEXT) else self._whole(columns) or self._floats(columns)
        has_nulls = any(column.validity is not None for column, rows in zip(columns, lengths, strict=True) if rows)
        self.column = replace(joint, codes=(), validity=() if has_nulls else None, is_blank=not with_values)

    def _text(self, columns: Sequence[Column]) -> Column:
        known, *others = (each for at in self._order if (each := columns[at].encoding.dictionary) is not None)
        dictionary, positions = _extended(known, others)
        bits, lead = narrowest(0, max(len(dictionary) - 1, 0))[0], columns[self._order[0]]
        for at, places in zip(self._order, [None, *positions], strict=True):
            bindings, term = self._recodings[at]
            is_same = places is None or np.array_equal(places, np.arange(len(places)))
            self._codes[at] = term.code if places is None or is_same else bindings.table(places)(term.code)
            if is_same and columns[at].bits == bits:
                self._unchanged.add(at)
        encoding = replace(lead.encoding, dictionary=dictionary)
        return replace(lead, encoding=encoding, bits=bits, low=0, high=max(len(dictionary) - 1, 0))

    def _whole(self, columns: Sequence[Column]) -> Column | None:
        """As whole numbers, unless they are floats that cannot all be scaled."""
        lead = columns[self._order[0]]
        dtype, digits = lead.encoding.dtype, max(columns[at].encoding.digits for at in self._order)
        if dtype.is_float() and any(columns[at].encoding.offset is None for at in self._order):
            return None
        terms = {at: self._recodings[at].bindings.coded(self._recodings[at].term) for at in self._order}
        factors = {at: 10 ** (digits - term.encoding.digits) for at, term in terms.items()}
        low = min(int(term.low) * factors[at] for at, term in terms.items())
        high = max(int(term.high) * factors[at] for at, term in terms.items())
        if not (found := narrowing.for_range(PHYSICAL[type(dtype)], low, high)) or digits > narrowing.MAX_DIGITS:
            return None
        bits, offset = lead.bits, lead.encoding.offset or 0
        if lead.encoding.dictionary is not None or not offset <= low <= high < offset + (1 << bits):
            bits, offset = found
        of = U64 if bits == 64 else U32
        for at, term in terms.items():
            literal, own = self._recodings[at].bindings.literal, columns[at]
            shift = (term.encoding.offset or 0) * factors[at] - offset
            self._codes[at] = term.code.cast(of) * literal(factors[at], of) + literal(shift, of)
            if (own.bits, shift, factors[at]) == (bits, 0, 1) and own.encoding.dictionary is None:
                self._unchanged.add(at)
        return Column(Encoding(dtype, offset, digits), bits, low, high, False, (), None)

    def _floats(self, columns: Sequence[Column]) -> Column:
        terms = {at: self._recodings[at].bindings.plain(self._recodings[at].term) for at in self._order}
        self._codes = {at: term.code.bits() for at, term in terms.items()}
        self._unchanged = {at for at in terms if columns[at].encoding.offset is None}
        _, _, _, lows, highs, nans, *_ = zip(*terms.values(), strict=True)
        lead = terms[self._order[0]]
        return Column(Encoding(lead.dtype), lead.code.type.bits, min(lows), max(highs), any(nans), (), None)

    def write(self, queue: Queue, columns: Sequence[Column], runs: Sequence[Sequence["_Part"]]) -> Column:
        arguments = [each.arguments(queue, column) for each, column in zip(self._recodings, columns, strict=True)]

        def written(run: Sequence[_Part], values: dict[int, Value], bits: int) -> Buffer:
            target, first = queue.scratch(plane_bytes(sum(part.rows for part in run), bits), zeroed=True), 0
            for table, segment, rows in run:
                if table in values:  # else its rows are null, and stay zeros
                    place(queue, Output(values[table], bits), range(rows), target, first, arguments[table][segment])
                first += rows
            return target

        flags = {at: self._recodings[at].term.valid for at in self._codes}
        values = {at: flags[at].select(code, 0) for at, code in self._codes.items()}
        codes, validity = [], []
        for run in runs:
            (table, segment, _), is_alone = run[0], len(run) == 1
            own = columns[table]
            is_shared = is_alone and table in self._unchanged
            codes.append(own.codes[segment] if is_shared else written(run, values, self.column.bits))
            if self.column.validity is not None:
                validity.append(own.validity[segment] if is_alone and own.validity else written(run, flags, 1))
        return replace(self.column, codes=tuple(codes), validity=tuple(validity) or None)


class _Part(NamedTuple):
    table: int
    segment: int
    rows: int


def _extended(dictionary: pl.Series, others: Sequence[pl.Series]) -> tuple[pl.Series, list[NDArray[Any] | None]]:
    """A dictionary with the others' new values at its end, and where each one's values are. None: where they were."""
    distinct = [each for each in others if each is not dictionary]
    if not distinct:
        return dictionary, [None] * len(others)
    hits = dictionary.is_in(pl.concat(distinct).implode()).arg_true()
    values, ranks = sorted_distinct(pl.concat([dictionary[hits], *distinct]).to_physical())  # codes sort faster
    values = values if dictionary.dtype == pl.String else values.cat.to(dictionary.dtype)
    places, is_new = np.empty(len(values), np.uint32), np.ones(len(values), bool)
    places[ranks[: len(hits)]], is_new[ranks[: len(hits)]] = hits.to_numpy(), False
    places[is_new] = len(dictionary) + np.arange(np.count_nonzero(is_new))
    ends = pairwise(accumulate(map(len, distinct), initial=len(hits)))
    positions = [None if each is dictionary else places[ranks[slice(*next(ends))]] for each in others]
    return pl.concat([dictionary, values.filter(is_new)], rechunk=True) if is_new.any() else dictionary, positions


def concatenated(tables: Sequence[Table], queue: Queue, *, compact: bool) -> Table:
    """Tables with one schema. With `compact`, small segments are merged, so that a table that grows has few."""
    lengths, most = [table.rows for table in tables], compaction.segment_rows(queue.device)
    compaction.check_length(sum(lengths))
    tables = [each.in_windows(most) if max(map(len, each.segments)) > most else each for each in tables]
    parts = [
        _Part(number, segment, len(rows))
        for number, table in enumerate(tables)
        for segment, rows in enumerate(table.segments)
    ]
    merges = compaction.merges([part.rows for part in parts], min(most, compaction.MAX_MERGED_ROWS) if compact else 0)
    runs, queue.is_lasting = [[parts[at] for at in members] for members in merges], True

    def joined(name: str) -> Column | pl.Series:
        columns = [column for table in tables if isinstance(column := table.columns[name], Column)]
        if len(columns) < len(tables):
            return _on_host(queue, tables, name)
        return _JointColumn(columns, lengths).write(queue, columns, runs)

    ends = accumulate((sum(part.rows for part in run) for run in runs), initial=0)
    segments = tuple(range(*span) for span in pairwise(ends))
    return Table(queue.device, segments, {name: joined(name) for name in tables[0].columns}).published(queue)


def _on_host(queue: Queue, tables: Sequence[Table], name: str) -> pl.Series:
    """One value that needs more than 64 bits brings the whole column to the host."""
    series = pl.concat([decode(queue, table, name) for table in tables], rechunk=False)
    return series.rechunk() if series.n_chunks() > _MAX_CHUNKS else series
