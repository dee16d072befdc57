"""Restates what a query says about the positions of rows, for a part that holds only some of them."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.plan import Node, Query
from gpukit.query.spread.building import Draft, pruned

_COUNT = pl.UInt32()


def slices_its_scan(query: Query) -> bool:
    """Whether the lengths of the parts tell which rows its slice keeps."""
    return query.slice is not None and query.keys is None and not (query.filters or query.order)


def for_each_part(query: Query, lengths: Sequence[int], count: Callable[[list[Query]], list[int]]) -> list[Query]:
    """`count` runs a query of one number on each part. It is needed if the positions are those in a source."""
    queries = [query] * len(lengths)
    is_positional = any(node.op in ("row_number", "in_slice") for node in query.nodes)
    is_positional |= query.limit is not None or slices_its_scan(query)
    if query.source is not None:
        sources = for_each_part(query.source, lengths, count)
        queries = [query._replace(source=source) for source in sources]
        lengths = count(list(map(_counting, sources))) if is_positional else lengths
    if not is_positional:
        return queries
    total = query.scanned(sum(lengths))
    ends = [min(end, total) for end in accumulate(lengths, initial=0)]
    return [_within(each, range(*span), total) for each, span in zip(queries, pairwise(ends), strict=True)]


def _counting(query: Query) -> Query:
    draft = Draft(query)
    return pruned(draft.grouped(query.filters, (), [draft.add("len", _COUNT)]))


def _within(query: Query, span: range, total: int) -> Query:
    """For the part that has this span of all the rows that are scanned."""

    def clipped(offset: int, length: int) -> tuple[int, int]:
        first = offset + total if offset < 0 else offset
        start, stop = (min(max(end - span.start, 0), len(span)) for end in (first, first + length))
        return start, stop - start

    nodes, places = list[Node](), list[int]()
    for node in query.nodes:
        if node.op == "row_number":
            if total >= 2**32:
                raise UnsupportedError("the row numbers of the table pass the largest UInt32")
            nodes += Node("row_number", _COUNT), Node("literal", _COUNT, (), span.start)
            nodes.append(Node("add", _COUNT, (len(nodes) - 2, len(nodes) - 1)))
        else:
            nodes.append(node._replace(option=clipped(*node.option)) if node.op == "in_slice" else node.moved(places))
        places.append(len(nodes) - 1)
    cut = clipped(*query.slice) if query.slice and slices_its_scan(query) else query.slice
    return query.moved(places)._replace(nodes=tuple(nodes), limit=None if query.limit is None else len(span), slice=cut)
