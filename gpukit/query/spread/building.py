"""Makes new queries out of one that was translated."""

from typing import Any

import polars as pl

from gpukit.query.host import column_name
from gpukit.query.plan import Node, Query


class Draft:
    """The nodes of a query, to which more are added."""

    def __init__(self, query: Query) -> None:
        self._query, self.nodes = query, list(query.nodes)
        self._places = {node: at for at, node in enumerate(query.nodes)}

    def add(
        self,
        op: str,
        dtype: pl.DataType,
        args: tuple[int, ...] = (),
        option: Any = None,
        conditions: tuple[int, ...] = (),
    ) -> int:
        node = Node(op, dtype, args, option, conditions)
        if node not in self._places:
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
        return self._places[node]

    def grouped(self, filters: tuple[int, ...], keys: tuple[int, ...], aggregates: list[int]) -> Query:
        """Groups of the query's scan. Each key and each aggregate is a column, under its `column_name`."""
        outputs, keys = named([*keys, *aggregates]), tuple(dict.fromkeys(keys))
        return Query(tuple(self.nodes), self._query.limit, filters, outputs, keys, source=self._query.source)


def named(indices: list[int]) -> tuple[tuple[str, int], ...]:
    return tuple((column_name(at), at) for at in dict.fromkeys(indices))


def live(query: Query) -> dict[int, Node]:
    """The nodes that its result depends on."""
    return {at: query.nodes[at] for at in query.needed(query.roots(), conditions=True)}


def pruned(query: Query) -> Query:
    """The same query with no other nodes, since those may refer to tables, which cannot be sent."""
    kept, places = live(query), [0] * len(query.nodes)
    for place, at in enumerate(kept):
        places[at] = place
    nodes = tuple(node.moved(places) for node in kept.values())
    return query.moved(places)._replace(nodes=nodes, source=query.source and pruned(query.source))
