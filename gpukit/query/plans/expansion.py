"""A join whose lookup repeats its keys, so that a row can have several matches."""

from dataclasses import replace

import polars as pl

from gpukit.backends.device import Queue
from gpukit.kernels.pairs import matched_pairs
from gpukit.kernels.rows import most_words
from gpukit.query.aggregates import AGGREGATES
from gpukit.query.lowering.lower import Lowering
from gpukit.query.plan import Lookup, Node, Query
from gpukit.query.plans.lookups import Probe, hollow, other_table, reads_of, replaced
from gpukit.query.plans.rows import RowsPlan
from gpukit.query.plans.scan import TableScan
from gpukit.query.plans.staged import Prepare, StagedPlan
from gpukit.shader.values import TRUE
from gpukit.table.table import Table

_COUNT, _ALWAYS = pl.UInt32(), Node("literal", pl.Boolean(), (), True)


class ExpandedPlan(StagedPlan):
    """The lookup is sorted by its keys, each row finds its run there, and every pair becomes a row.

    The rest of the query scans those rows, in which each node from before the join is a column.
    """

    def __init__(
        self, prepare: Prepare, query: Query, slot: int, most: int, table: Table, forced: str, stored: bool
    ) -> None:
        node, reads = query.nodes[slot], reads_of(query, slot)
        self._lookup: Lookup = node.option
        self._most, other = most, self._lookup.query
        assert other is not None
        assert other.keys is not None
        named = dict(other.outputs)
        values = {str(at): other.nodes[named[read.option]].args[0] for at, read in reads.items()}
        keys = {f"key{at}": key for at, key in enumerate(other.keys)}
        order = tuple((key, False, True) for key in other.keys)
        in_order = other._replace(keys=None, order=order, outputs=tuple((keys | values).items()))
        self._sorted = prepare(in_order, hollow(other_table(self._lookup)), "auto", True)
        self._runs = prepare(_runs(_columns(other, keys)), self._sorted.prototype(), "auto", True)
        self._right = RowsPlan(_columns(other, values), self._sorted.prototype(), stored=True)

        start, length = len(query.nodes), len(query.nodes) + 1
        nodes = (*query.nodes, Node("looked_up", _COUNT, (slot,)), Node("looked_up", _COUNT, (slot,)))
        own = Query(nodes, query.limit, node.conditions, ())
        self._probe = Probe(own, slot, {start: "0", length: "1"}, table, self._runs.prototype())
        lowering = Lowering(self._probe.query, self._probe.prototype, [slot, start, length])
        found, first, count = (lowering.bindings.plain(lowering.operands[at]) for at in (slot, start, length))
        self._keep = lowering.keep & (found.valid if self._lookup.how == "inner" else TRUE)
        self._run, self._scan = (
            (found.valid.select(first.code, 0), found.valid.select(count.code, 1)),
            TableScan(lowering),
        )

        rest = replaced(query, dict.fromkeys(node.conditions, _ALWAYS))._replace(limit=None)
        earlier = _earlier_nodes(rest, slot)
        outputs = tuple((str(at), at) for at in earlier)
        self._left = RowsPlan(self._probe.query._replace(outputs=outputs), self._probe.prototype, stored=True)
        rest = replaced(rest, {at: Node("column", query.nodes[at].dtype, (), str(at)) for at in (*earlier, *reads)})
        rows = query.scanned(table.rows)
        pairs = _beside(self._left.prototype(), self._right.prototype())
        pairs = replace(pairs, segments=(range(min(rows * most, most_words(table.device.capabilities))),))
        super().__init__(prepare(rest, pairs, forced, stored), rows + self._sorted.rows)

    def _describe(self) -> None:
        joined = f"a join's keys repeat up to {self._most:,} times, so its pairs of rows are written out"
        self.strategy, self.reason = self._rest.strategy, f"{joined}; then {self._rest.reason}"

    def _input(self, queue: Queue, table: Table) -> Table:
        other = self._sorted.store(queue, other_table(self._lookup, queue))
        table = self._probe.attach(queue, table, self._runs.store(queue, other))
        left, right, pairs = matched_pairs(self._scan.begin(queue, table), self._keep, *self._run)
        own = self._left.store_listed(queue, table, left, pairs)
        return _beside(own, self._right.store_listed(queue, other, right, pairs))


def _beside(left: Table, right: Table) -> Table:
    return replace(left, columns={**left.columns, **right.columns})


def _columns(query: Query, outputs: dict[str, int]) -> Query:
    """The query that reads these outputs of another, as they are."""
    nodes = tuple(Node("column", query.nodes[at].dtype, (), name) for name, at in outputs.items())
    return Query(nodes, None, (), tuple((name, at) for at, name in enumerate(outputs)))


def _runs(keys: Query) -> Query:
    """The first row and the length of each run of equal keys."""
    count = len(keys.nodes)
    nodes = (*keys.nodes, Node("row_number", _COUNT), Node("min", _COUNT, (count,)), Node("len", _COUNT))
    return Query(nodes, None, (), (("0", count + 1), ("1", count + 2)), tuple(range(count)), binned="any")


def _earlier_nodes(query: Query, slot: int) -> list[int]:
    """The values of a row, up to its slot, that the rest of the query uses. Constants stay what they are."""
    varying = {slot}
    for at, node in enumerate(query.nodes[:slot]):
        is_constant = varying.isdisjoint(node.args) if node.args else node.op == "literal"
        if not is_constant and node.op not in AGGREGATES:
            varying.add(at)
    return [at for at in query.needed(query.roots(), stop=varying, conditions=True) if at in varying]
