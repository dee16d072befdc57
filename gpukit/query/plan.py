"""Our plan: one scan of a table, and what is computed from it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import polars as pl

from gpukit.errors import UnsupportedError


class Node(NamedTuple):
    """An operation on earlier nodes, named by their positions in `Query.nodes`.

    A "column" has its name as `option`, and a "literal" its physical value.
    `conditions` are the Boolean nodes that pick the rows an aggregate takes, or a cast can fail on.

    A "slot" has keys as its arguments and a `Lookup` as its option. It is null if the lookup has no
    such keys. "looked_up" gives the named output there, and "window" an aggregate of this query.
    """

    op: str
    dtype: pl.DataType
    args: tuple[int, ...] = ()
    option: Any = None
    conditions: tuple[int, ...] = ()

    def moved(self, places: Sequence[int]) -> "Node":
        """The same node, once each earlier one has a new place."""
        return Node(self.op, self.dtype, _moved(self.args, places), self.option, _moved(self.conditions, places))


def _moved(indices: tuple[int, ...], places: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(places.__getitem__, indices))


class Query(NamedTuple):
    """Plain tuples throughout, since every `collect` hashes one to find its prepared plan."""

    nodes: tuple[Node, ...]
    limit: int | None  # only so many rows are scanned
    filters: tuple[int, ...]
    outputs: tuple[tuple[str, int], ...]
    keys: tuple[int, ...] | None = None  # none: the query returns rows; empty: one group
    ordered: str | None = None  # groups come in the order of their "first" or "last" rows
    singles: bool = False  # only the groups of one row are kept
    order: tuple[tuple[int, bool, bool], ...] = ()  # rows are sorted by each node, if descending, if nulls last
    slice: tuple[int, int] | None = None  # offset and length, within the result
    source: "Query | None" = None  # it scans this query's result instead of the table
    binned: str | None = None  # the result has a row for every bin; groups are "any", or must be "single" rows

    @property
    def aggregates(self) -> bool:
        return self.keys is not None or (self.source is not None and self.source.aggregates)

    @property
    def has_lookups(self) -> bool:
        return any(node.op == "slot" for node in self.nodes)

    @property
    def is_finishing(self) -> bool:
        """Whether it only filters, sorts, slices and computes on the groups of its source."""
        follows_groups = self.keys is None and self.source is not None and self.source.keys is not None
        return follows_groups and not any(node.op in ("slot", "row_number") for node in self.nodes)

    @property
    def is_row_count(self) -> bool:
        """Whether all that it gives is a number of rows."""
        if self.keys is None:
            return self.source is not None and self.is_finishing and self.source.is_row_count
        return not self.keys and all(self.nodes[at].op == "len" for _, at in self.outputs)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that it reads of the table."""
        return self.source.columns if self.source else tuple(node.option for node in self.nodes if node.op == "column")

    @property
    def schema(self) -> dict[str, pl.DataType]:
        return {name: self.nodes[index].dtype for name, index in self.outputs}

    @property
    def is_row_wise(self) -> bool:
        """Whether each row's result, and whether it is kept, depends on that row alone."""
        is_plain = self == Query(self.nodes, None, self.filters, self.outputs)
        return is_plain and not any(node.op in ("row_number", "in_slice", "slot") for node in self.nodes)

    @property
    def picked(self) -> dict[str, str] | None:
        """The column behind each output, if all that it gives is whole columns."""
        found = {name: self.nodes[at].option for name, at in self.outputs if self.nodes[at].op == "column"}
        return found if self.is_row_wise and not self.filters and len(found) == len(self.outputs) else None

    def scanned(self, rows: int) -> int:
        return rows if self.limit is None else min(self.limit, rows)

    def sliced(self, rows: int) -> int:
        """At most how many of so many rows the slice keeps."""
        return rows if self.slice is None else min(self.slice[1], rows)

    def is_single(self, rows: int) -> bool:
        """Whether it is sure to give one row at most, on a table of so many."""
        if self.keys == () or self.sliced(2) < 2:
            return True
        may_grow = self.has_lookups or any(node.op == "hist" for node in self.nodes)
        return not may_grow and (self.source.is_single(rows) if self.source else self.scanned(rows) < 2)

    def roots(self) -> list[int]:
        sorted_by = (index for index, _, _ in self.order)
        return [*self.filters, *(index for _, index in self.outputs), *(self.keys or ()), *sorted_by]

    def needed(self, roots: Iterable[int], stop: Iterable[int] = (), *, conditions: bool = False) -> list[int]:
        """The roots and the nodes under them, ascending. It does not descend below `stop`."""
        found, leaves = set(roots), set(stop)
        for index in range(max(found, default=-1), -1, -1):
            if index in found and index not in leaves:
                node = self.nodes[index]
                found.update(node.args, node.conditions if conditions else ())
        return sorted(found)

    def also_filtered(self, other: "Query") -> "Query":
        """This query, of the rows that another query on the same table keeps as well."""
        places = range(len(self.nodes), len(self.nodes) + len(other.nodes))
        nodes = (*self.nodes, *(node.moved(places) for node in other.nodes))
        return self._replace(nodes=nodes, filters=self.filters + _moved(other.filters, places))

    def moved(self, places: Sequence[int]) -> "Query":
        """The same query, but for its nodes, once each of those has a new place."""
        return self._replace(
            filters=_moved(self.filters, places),
            outputs=tuple((name, places[at]) for name, at in self.outputs),
            keys=self.keys and _moved(self.keys, places),
            order=tuple((places[at], descending, nulls_last) for at, descending, nulls_last in self.order),
        )


class Lookup(NamedTuple):
    """Groups that rows find by their keys: those of another table's query, or else of their own."""

    level: int = 0  # it depends on no lookup of this level or above
    how: str = "window"  # or "inner", "left", or "member" if only its presence counts
    source: Callable[[], Any] | None = None  # a weak reference, since prepared plans outlive tables
    query: Query | None = None  # grouped by the keys; each output is the "first" of a column


def literal_value(node: Node) -> Any:
    """Floats are kept as hexadecimal text, under which -0.0 differs from 0.0 and NaN equals itself."""
    if node.option is None:
        return None
    if isinstance(node.dtype, pl.List) and node.dtype.inner.is_float():  # there, only the zeros are
        return tuple(float.fromhex(each) if isinstance(each, str) else each for each in node.option)
    return float.fromhex(node.option) if node.dtype.is_float() else node.option


def unsupported(op: str, *dtypes: pl.DataType) -> UnsupportedError:
    types = " and ".join(str(dtype.base_type() if isinstance(dtype, pl.Enum) else dtype) for dtype in dtypes)
    return UnsupportedError(
        f"`{op}` of {types} does not run on the device" if dtypes else f"`{op}` does not run on the device"
    )
