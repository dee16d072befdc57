"""A query on a table in parts, as rounds: one for each of its lookups, one for its scan, and then the host's steps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from gpukit.config import settings
from gpukit.errors import UnsupportedError
from gpukit.query.plan import Lookup, Node, Query
from gpukit.query.plans import finished
from gpukit.query.plans.lookups import reads_of, replaced
from gpukit.query.plans.strategy import FEW_GROUPS
from gpukit.query.spread.building import Draft, live
from gpukit.query.spread.local import LocalParts
from gpukit.query.spread.merging import Merger
from gpukit.query.spread.part import Answer, Crew, Parts, Task
from gpukit.query.spread.positions import for_each_part
from gpukit.query.spread.split import split
from gpukit.run import Recorder, Share, listing
from gpukit.table.arrow import to_frame

# A join's other side with more rows than this is no small lookup table any more: 32 MB for each Int64 column.
MOST_LOOKUP_ROWS = 1 << 22
# The partial aggregates whose merge, if they are floats, depends on how the rows are divided.
_ROUNDED = frozenset({"sum", "var", "cov"})


@dataclass(frozen=True)
class Job:
    """How one run is made, and what it is charged to."""

    recorder: Recorder
    names_the_run: bool = True  # its scan is the one that the `Run` describes, and that takes a forced strategy
    is_dry: bool = False  # that scan is only prepared

    def aside(self) -> "Job":
        return replace(self, names_the_run=False, is_dry=False)

    def ask(self, crew: Crew, queries: Sequence[tuple[Query, ...]], lookups: Sequence[pl.DataFrame]) -> list[Answer]:
        forced = settings().strategy if self.names_the_run else "auto"
        how = forced, settings().strict, self.is_dry
        # Polars can deadlock if one thread serialises the very object that another reads.
        tasks = [Task(each, tuple(frame.clone() for frame in lookups), *how) for each in queries]
        answers, recorder = crew.answer(tasks), self.recorder
        by_place = defaultdict[str, Recorder](Recorder)
        for each in answers:
            by_place[each.place].absorb([each.recorder])
        recorder.absorb(list(by_place.values()))
        for each in answers if crew.is_table else ():
            returned = sum(int(frame.estimated_size()) for frame in each.frames)
            recorder.shares += (Share(each.place, each.recorder.rows * self.names_the_run, each.seconds, returned),)
        return answers

    def fall_back(self, reason: str) -> None:
        if settings().strict:
            raise UnsupportedError(reason)
        self.recorder.fallbacks.append(reason)


# Gives a result, from the parts and the lookups that have been made so far.
type Round = Callable[[Parts, Sequence[pl.DataFrame], Job], pl.DataFrame]


def on_host(frame: pl.DataFrame) -> Parts:
    parts = LocalParts([frame])
    parts.is_table = False
    return parts


class Rounds:
    """Raises `UnsupportedError` if the table's rows would have to come to the host for a later step."""

    def __init__(self, query: Query) -> None:
        self._lookups: list[Round] = []
        self._rest: Callable[[pl.DataFrame, Job], pl.DataFrame] | None = None
        source = query.source
        if source is None or _stays_in_parts(source):
            self._first = _scan(self._resolved(query))
            return
        if not _is_small(source):
            raise UnsupportedError("a step after a sort or a long slice needs the rows of all parts of the table")
        if query.is_finishing:
            source, finish = finished.finishing(_counting_in_int64(query, source))
            self._rest = lambda groups, _: finish(groups)
        else:
            rest = Rounds(query._replace(source=None))
            self._rest = lambda frame, job: rest.run(on_host(frame), job.aside())
        first = Rounds(source)
        self._first = lambda parts, _, job: first.run(parts, job)

    def run(self, parts: Parts, job: Job) -> pl.DataFrame:
        lookups: list[pl.DataFrame] = []
        for make in self._lookups:
            lookups.append(make(parts, lookups, job.aside()))
        frame = self._first(parts, lookups, job)
        return frame if self._rest is None or job.is_dry else self._rest(frame, job)

    def _resolved(self, query: Query) -> Query:
        """The query, looking up frames that earlier rounds make. A slot's level is then the number of its frame."""
        if query.source is not None:
            query = query._replace(source=self._resolved(query.source))
        nodes = live(query)
        numbers_rows = any(node.op == "row_number" and node.conditions for node in nodes.values())
        for slot in sorted((at for at in nodes if nodes[at].op == "slot"), key=lambda at: nodes[at].option.level):
            node, reads, level = query.nodes[slot], reads_of(query, slot), len(self._lookups)
            keys = {f"k{level}_{at}": query.nodes[key].dtype for at, key in enumerate(node.args)}
            values = {f"v{level}_{at}": read.dtype for at, read in reads.items()}
            if node.option.query is None:
                make = _window(query, node, list(reads.values()))
            else:
                make = _other_side(node.option, list(reads.values()), needs_unique_keys=numbers_rows)
            self._lookups.append(_renamed(make, [*keys, *values]))
            changed = {
                at: Node("looked_up", reads[at].dtype, (slot,), name) for at, name in zip(reads, values, strict=True)
            }
            changed[slot] = node._replace(option=Lookup(level, node.option.how, None, _by_keys(keys, values)))
            query = replaced(query, changed)
        return query


def _stays_in_parts(query: Query) -> bool:
    """Whether each part's result is a range of the whole result."""
    is_plain = query.keys is None and not (query.order or query.slice)
    return is_plain and (query.source is None or _stays_in_parts(query.source))


def _is_small(query: Query) -> bool:
    """Whether its result is made of groups, or of few rows."""
    is_short = query.slice is not None and query.slice[1] <= FEW_GROUPS
    return query.keys is not None or is_short or (query.source is not None and _is_small(query.source))


def _counting_in_int64(query: Query, source: Query) -> Query:
    """Polars writes a lone `COUNT(*)` as a UInt32 count and a later cast, and all parts together may have more rows."""
    steps = live(query)
    if [node.op for node in steps.values()] != ["column", "cast"] or len(source.outputs) > 1:
        return query
    (column, cast), ((name, at),), draft = steps, source.outputs, Draft(source)
    if source.nodes[at].op != "len" or steps[cast].dtype != pl.Int64 or column in query.roots():
        return query
    outputs = ((name, draft.add(*source.nodes[at]._replace(dtype=pl.Int64()))),)
    query = replaced(query, {column: steps[column]._replace(dtype=pl.Int64())})
    return query._replace(source=source._replace(nodes=tuple(draft.nodes), outputs=outputs))


def _scan(query: Query) -> Round:
    partials, merge, remark = split(query)
    names = [name for each in partials for name in each.columns]
    rounds_off = any(node.op in _ROUNDED and node.dtype.is_float() for each in partials for node in each.nodes)

    def run(parts: Parts, lookups: Sequence[pl.DataFrame], job: Job) -> pl.DataFrame:
        crew = parts.crew(names, rounds_off=rounds_off)

        def count(queries: list[Query]) -> list[int]:
            return [each.frames[0].item() for each in job.aside().ask(crew, [(each,) for each in queries], lookups)]

        if lookups and not parts.is_table and parts.lengths[0] > MOST_LOOKUP_ROWS and job.names_the_run:
            job.fall_back("a join that keeps the rows or the order of a large ordinary frame runs in Polars")
        queries = zip(*(for_each_part(each, crew.lengths, count) for each in partials), strict=True)
        answers, merger = job.ask(crew, list(queries), lookups), Merger(parts.merging_device(), job.recorder)
        results = zip(*(each.frames for each in answers), strict=True)
        merged = pl.DataFrame() if job.is_dry else merge([pl.concat(each, rechunk=False) for each in results], merger)
        if job.names_the_run:
            backend, device, strategy, reason = zip(*(each.recorder.scans[0] for each in answers), strict=True)
            # Parts' reasons differ in their figures, and there may be thousands of parts.
            reasons = "; ".join(dict(zip(strategy, reason, strict=True)).values())
            why = f"{crew}, and {remark}{merger.remark}; {reasons}"
            rows = sum(each.recorder.rows for each in answers)
            job.recorder.scanned(listing(backend), listing(device), listing(strategy), why, rows)
        return merged

    return run


def _in_order(indices: Sequence[int]) -> tuple[tuple[str, int], ...]:
    return tuple((f"c{place}", at) for place, at in enumerate(indices))


def _window(query: Query, slot: Node, reads: Sequence[Node]) -> Round:
    """The keys of a window's groups, and then their aggregates."""
    groups = Draft(query).grouped(slot.conditions, slot.args, [])
    return _scan(groups._replace(outputs=_in_order([*slot.args, *(read.args[1] for read in reads)])))


def _other_side(lookup: Lookup, reads: Sequence[Node], *, needs_unique_keys: bool) -> Round:
    """The keys of a join's other side, and then the values that are read. The running query holds that table alive."""
    other, table = lookup.query, lookup.source
    assert other is not None
    assert table is not None
    keys, firsts = other.keys or (), dict(other.outputs)
    outputs = _in_order([*keys, *(other.nodes[firsts[read.option]].args[0] for read in reads)])
    rounds = Rounds(other._replace(outputs=outputs, keys=keys if lookup.how == "member" else None))

    def gather(_parts: Parts, _lookups: Sequence[pl.DataFrame], job: Job) -> pl.DataFrame:
        frame = rounds.run(parts := table().parts, job)
        if parts.is_table and frame.height > MOST_LOOKUP_ROWS:
            job.fall_back(f"the other side of a join has {frame.height:,} rows, which all go to every part")
        if needs_unique_keys and frame[:, : len(keys)].is_duplicated().any():
            raise UnsupportedError("the parts of a table cannot number the rows of a join whose keys repeat")
        return frame

    return gather


def _renamed(make: Round, names: list[str]) -> Round:
    def run(parts: Parts, lookups: Sequence[pl.DataFrame], job: Job) -> pl.DataFrame:
        frame = make(parts, lookups, job)
        return to_frame(dict(zip(names, frame.iter_columns(), strict=True)), frame.height)

    return run


def _by_keys(keys: dict[str, pl.DataType], values: dict[str, pl.DataType]) -> Query:
    """The query of a lookup in a frame with these columns."""
    draft = Draft(Query((), None, (), ()))
    columns = {name: draft.add("column", dtype, (), name) for name, dtype in (keys | values).items()}
    outputs = tuple((name, draft.add("first", dtype, (columns[name],))) for name, dtype in values.items())
    return Query(tuple(draft.nodes), None, (), outputs, tuple(columns[name] for name in keys))
