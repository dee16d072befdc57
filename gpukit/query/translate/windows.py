"""Gives each row the value of an aggregate: that of its partition, of its group, or of all rows."""

from typing import TYPE_CHECKING

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.aggregates import AGGREGATES
from gpukit.query.host.finishes import FINISHES
from gpukit.query.plan import Lookup, Query, unsupported
from gpukit.query.translate import scalars

if TYPE_CHECKING:
    from gpukit.query.translate.expressions import Expressions

# Each is a plan around the next.
MAX_LOOKUPS = 64


class OutOfTurnError(Exception):
    """The rows have yet to be sorted or sliced, so the window needs a new query."""


def slot(found: "Expressions", keys: tuple[int, ...], lookup: Lookup, after: list[int]) -> int:
    """A row's place in a lookup, which is made once the nodes `after` can be evaluated."""
    nodes = tuple(found.nodes)
    if sum(node.op == "slot" for node in nodes) >= MAX_LOOKUPS:
        raise UnsupportedError(f"the query has more than {MAX_LOOKUPS} joins and partitions")
    earlier = (nodes[at] for at in Query(nodes, None, (), ()).needed(after, conditions=True))
    level = max((node.option.level + 1 for node in earlier if node.op == "slot"), default=0)
    return found.node("slot", pl.UInt32(), keys, lookup._replace(level=level), found.filters)


def broadcast(found: "Expressions", root: int, keys: tuple[int, ...]) -> int:
    """The aggregates are looked up, and the expression around them is computed for each row."""
    if not found.has_its_rows:
        raise OutOfTurnError
    nodes = tuple(found.nodes)
    aggregates = {at for at, node in enumerate(nodes) if node.op in AGGREGATES}
    moved: dict[int, int] = {}
    for at in Query(nodes, None, (), ()).needed([root], stop=aggregates):
        op, dtype, args, option, conditions = nodes[at]
        if op == "first" and not conditions and args[0] in found.scalars:  # as SQL reads a subquery
            moved[at] = args[0]
        elif at in aggregates:
            place = slot(found, keys, Lookup(), [at, *keys, *found.filters])
            moved[at] = found.node("window", dtype, (place, at))
            if not keys:
                found.scalars.add(moved[at])
        elif op in FINISHES:
            raise unsupported(f"{op}, for each row,")
        elif any(arg in moved for arg in args):
            operands = tuple(moved.get(arg, arg) for arg in args)
            operands = operands if keys else scalars.among_scalars(found, op, dtype, operands)
            moved[at] = found.applied(op, dtype, operands, option, found.filters)
    return moved[root]
