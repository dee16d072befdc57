"""Splits one scan into the queries that each part runs, and the merge of their results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.aggregates import AGGREGATES
from gpukit.query.host import column_name
from gpukit.query.plan import Node, Query
from gpukit.query.plans import finished
from gpukit.query.plans.strategy import FEW_GROUPS
from gpukit.query.spread.building import Draft, named, pruned
from gpukit.query.spread.merges import MERGES, States
from gpukit.query.spread.merging import Merger
from gpukit.query.spread.positions import slices_its_scan
from gpukit.query.spread.replay import grouped
from gpukit.query.spread.tallies import TALLIED
from gpukit.table.arrow import to_frame

_COUNT = pl.UInt32()
_ALL_ROWS = Node("len", _COUNT)


class Split(NamedTuple):
    """`merge` takes the result of each partial query, with those of all the parts end to end."""

    partials: tuple[Query, ...]
    merge: Callable[[Sequence[pl.DataFrame], Merger], pl.DataFrame]
    remark: str


def split(query: Query) -> Split:
    partials, merge, remark = _rows(query) if query.keys is None else _Groups(query).split()
    return Split(tuple(map(pruned, partials)), merge, remark)


def _rows(query: Query) -> Split:
    if slices_its_scan(query) or not (query.order or query.slice):
        return Split((query,), lambda frames, _: frames[0], "their rows are put end to end")
    cut = None
    if query.slice:
        offset, length = query.slice
        if (offset if offset >= 0 else -offset - length) > FEW_GROUPS:
            raise UnsupportedError("the rows that a slice skips would have to be gathered from all parts of the table")
        cut = (0, offset + length) if offset >= 0 else (offset, -offset)
    query, filters = query._replace(filters=()), query.filters
    finish = finished.checked(query, query.roots(), selects=True)
    partial = query._replace(filters=filters, outputs=named(query.roots()), slice=cut)
    remark = "the host merges their sorted rows" if query.order else "each is cut to the slice first"
    return Split((partial,), lambda frames, _: finish(frames[0]), remark)


class _Tally(NamedTuple):
    """The aggregates that need all the values of the same operands, in the same rows."""

    partial: Query
    sorted_by: str | None
    aggregates: list[pl.Expr]
    of_no_rows: list[pl.Expr]  # what they are in a group that has none of those rows


class _Groups:
    def __init__(self, query: Query) -> None:
        self._query, self._keys, self._draft = query, query.keys or (), Draft(query)
        ends = {*self._keys, *(at for at, node in enumerate(query.nodes) if node.op in AGGREGATES)}
        used = [at for at in query.needed((at for _, at in query.outputs), stop=ends) if at in ends]
        is_plain = all(at in ends for _, at in query.outputs)
        self._finish = None if is_plain else finished.checked(query, used, selects=False)

        states, tallied = States(self._draft), dict[tuple[tuple[int, ...], ...], list[int]]()
        merges = {}
        for at in used:
            if (node := query.nodes[at]).op in TALLIED:
                tallied.setdefault((node.args, node.conditions), []).append(at)
            elif at not in self._keys:
                merges[column_name(at)] = MERGES[node.op](states, node)
        if query.singles or not merges:
            merges["rows"] = states.of(_ALL_ROWS, "len", _COUNT).cast(pl.Int64).sum()
        self._merges = [merge.alias(name) for name, merge in merges.items()]
        self._partial = self._draft.grouped(query.filters, self._keys, states.wanted)._replace(ordered=query.ordered)
        self._tallies = [self._tally(members) for members in tallied.values()]

    def _tally(self, members: list[int]) -> _Tally:
        """The operands become further keys."""
        nodes = {column_name(at): self._query.nodes[at] for at in members}
        _, _, args, _, conditions = self._query.nodes[members[0]]
        count = self._draft.add("len", _COUNT)
        partial = self._draft.grouped((*self._query.filters, *conditions), (*self._keys, *args), [count])
        operands = [pl.col(column_name(at)) for at in args], pl.col(column_name(count)), partial.nodes[args[0]].dtype
        return _Tally(
            partial,
            column_name(args[0]) if any(node.op == "quantile" for node in nodes.values()) else None,
            [TALLIED[node.op](node, *operands).alias(name) for name, node in nodes.items()],
            [pl.col(name).fill_null(0) for name, node in nodes.items() if node.op == "n_unique"],
        )

    def split(self) -> Split:
        remark = "their partial states are merged"
        if self._tallies:
            remark += ", and for quantiles and n_unique they send the distinct pairs of key and value"
        return Split((self._partial, *(each.partial for each in self._tallies)), self._merge, remark)

    def _merge(self, frames: Sequence[pl.DataFrame], merger: Merger) -> pl.DataFrame:
        query, keys = self._query, list(map(column_name, self._keys))
        groups = grouped(frames[0].lazy(), keys, self._merges, query.ordered)
        for tally, frame in zip(self._tallies, frames[1:], strict=True):
            pairs = frame.lazy() if tally.sorted_by is None else frame.lazy().sort(tally.sorted_by)
            more = grouped(pairs, keys, tally.aggregates, None)
            if keys:
                groups = groups.join(more, keys, "left", nulls_equal=True, maintain_order="left")
            else:
                groups = groups.join(more, how="cross")
            groups = groups.with_columns(tally.of_no_rows)
        if query.singles:
            groups = groups.filter(pl.col("rows") == 1)
        merged = merger.collect(groups.slice(*query.slice) if query.slice else groups, frames)
        if self._finish is not None:
            return self._finish(merged)
        return to_frame({name: merged.get_column(column_name(at)) for name, at in query.outputs}, merged.height)
