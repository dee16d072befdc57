"""Joins and windows: one side is grouped by its keys, and the scan of the other reads each row's bin."""

from collections.abc import Mapping
from dataclasses import replace

from gpukit.backends.device import Buffer, Queue
from gpukit.kernels.hashing import HashSearch
from gpukit.query.lowering import probing
from gpukit.query.lowering.digits import joined
from gpukit.query.lowering.lower import Lowering
from gpukit.query.plan import Lookup, Node, Query
from gpukit.query.plans.scan import TableScan
from gpukit.query.plans.staged import Prepare, StagedPlan
from gpukit.table.table import Column, Table


def reads_of(query: Query, slot: int) -> dict[int, Node]:
    """The nodes of a query that read from a slot."""
    nodes = ((at, query.nodes[at]) for at in query.needed(query.roots(), conditions=True))
    return {at: node for at, node in nodes if node.op in ("looked_up", "window") and node.args[0] == slot}


def replaced(query: Query, nodes: Mapping[int, Node]) -> Query:
    return query._replace(nodes=tuple(nodes.get(at, node) for at, node in enumerate(query.nodes)))


def other_table(lookup: Lookup, queue: Queue | None = None) -> Table:
    """Given a queue, it is ready to be read there. The query that is running holds its sources alive."""
    assert lookup.source is not None
    source = lookup.source()
    table: Table = source.table if queue is None else source.reader(lookup.query).ready(queue)
    return table


def hollow(table: Table) -> Table:
    """The same table without its memory, for a plan to keep."""
    columns = {
        name: _with_buffers(each, (), ()) if isinstance(each, Column) else each.clear()
        for name, each in table.columns.items()
    }
    return Table(table.device, table.segments, columns)


def _with_buffers(column: Column, codes: tuple[Buffer, ...], validity: tuple[Buffer, ...]) -> Column:
    return replace(column, codes=codes, validity=None if column.validity is None else validity)


class Probe:
    """Adds a lookup's columns to a table. `query` reads them there, by the names in `reads`."""

    def __init__(self, query: Query, slot: int, reads: Mapping[int, str], table: Table, lookup: Table) -> None:
        node, self._prefix = query.nodes[slot], f"\0{slot}."  # no user's column starts so
        nodes = {at: Node("looked_up", query.nodes[at].dtype, (slot,), self._prefix + reads[at]) for at in reads}
        self._search: tuple[HashSearch, TableScan] | None = None
        if probing.CELLS in lookup.columns:
            lowering = Lowering(query._replace(filters=node.conditions, keys=None), table, node.args)
            likes = [lookup.columns[f"key{at}"] for at in range(len(node.args))]
            digits, is_known = probing.numbered(lowering.bindings, [lowering.operands[at] for at in node.args], likes)
            search = HashSearch(lowering.keep & is_known, joined(digits), table.device.capabilities)
            self._search = search, TableScan(lowering)
            nodes[slot] = Node("hashed_slot", node.dtype, (), self._prefix)
        else:
            nodes[slot] = node._replace(op="dense_slot", option=self._prefix)
        self.query, self.prototype = replaced(query, nodes), self._extended(table, lookup, ())
        self.way = "a hash table" if self._search else "a bin for every possible key"

    def attach(self, queue: Queue, table: Table, lookup: Table) -> Table:
        if self._search is None:
            return self._extended(table, lookup, ())
        (search, scan), cells = self._search, lookup.columns[probing.CELLS]
        assert isinstance(cells, Column)
        return self._extended(table, lookup, search.run(scan.begin(queue, table), cells.codes[0], lookup.rows))

    def _extended(self, table: Table, lookup: Table, slots: tuple[Buffer, ...]) -> Table:
        times = len(table.segments)
        added = {
            self._prefix + name: _with_buffers(column, column.codes * times, (column.validity or ()) * times)
            for name, column in lookup.columns.items()
            if isinstance(column, Column)
        }
        return replace(table, columns={**table.columns, **added, self._prefix: probing.words(slots)})


class LookupPlan(StagedPlan):
    """A row has at most one match, so the join is part of the scan."""

    def __init__(self, prepare: Prepare, query: Query, slot: int, table: Table, forced: str, stored: bool) -> None:
        node, reads = query.nodes[slot], reads_of(query, slot)
        self._lookup: Lookup = node.option
        if (groups := self._lookup.query) is None:
            groups = Query(query.nodes, query.limit, node.conditions, (), node.args)
            outputs, source = {str(at): read.args[1] for at, read in reads.items()}, table
        else:
            named = dict(groups.outputs)
            outputs = {str(at): named[read.option] for at, read in reads.items()}
            source = hollow(other_table(self._lookup))
        binned = "any" if self._lookup.how in ("window", "member") else "single"
        self._groups = prepare(groups._replace(outputs=tuple(outputs.items()), binned=binned), source, "auto", True)
        self._probe = Probe(query, slot, {at: str(at) for at in reads}, table, self._groups.prototype())
        rows = query.scanned(table.rows) + (0 if self._lookup.source is None else self._groups.rows)
        super().__init__(prepare(self._probe.query, self._probe.prototype, forced, stored), rows)

    def _describe(self) -> None:
        what = "a window's aggregates are" if self._lookup.how == "window" else "a join's other side is"
        self.strategy, self.reason = self._rest.strategy, f"{what} looked up in {self._probe.way}; {self._rest.reason}"

    def _input(self, queue: Queue, table: Table) -> Table:
        try:
            lookup = self._groups.store(
                queue, table if self._lookup.source is None else other_table(self._lookup, queue)
            )
        except probing.RepeatedKeysError as error:
            raise probing.RepeatedKeysError(error.most, error.lookup or self._lookup) from None
        return self._probe.attach(queue, table, lookup)
