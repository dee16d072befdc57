"""Gives each row the value of an aggregate: that of its partition, of its group, or of all rows."""

from typing import TYPE_CHECKING

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query.aggregates import AGGREGATES
from gpukit.query.finishes import FINISHES
from gpukit.query.plan import Lookup, Query, unsupported

if TYPE_CHECKING:
    from gpukit.query.translate.expressions import Expressions

# Each is a plan around the next.
MAX_LOOKUPS = 64
DIVISIONS = ("truediv", "floordiv", "mod")
_BOOLEAN = pl.Boolean()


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
        op, dtype, args, option, _ = nodes[at]
        if at in aggregates:
            place = slot(found, keys, Lookup(), [at, *keys, *found.filters])
            moved[at] = found.node("window", dtype, (place, at))
        elif op in FINISHES:
            raise unsupported(f"{op}, for each row,")
        elif any(arg in moved for arg in args):
            operands = [moved.get(arg, arg) for arg in args]
            if op in DIVISIONS and dtype.is_float() and not keys and args[1] not in moved:
                # On a scalar, Polars divides by a literal as it does by a column.
                always = found.node("literal", _BOOLEAN, (), True)
                operands[1] = found.node("valid_if", nodes[args[1]].dtype, (args[1], always))
            moved[at] = found.applied(op, dtype, tuple(operands), option, found.filters)
    return moved[root]


def divided_by_scalar(found: "Expressions", op: str, dtype: pl.DataType, dividend: int, divisor: int) -> int:
    """Polars multiplies by the reciprocal, as it does for a literal."""
    nodes = tuple(found.nodes)
    a, b = (at if nodes[at].dtype == dtype else found.node("cast", dtype, (at,), "null") for at in (dividend, divisor))
    reciprocal = found.node("truediv", dtype, (found.node("literal", dtype, (), (1.0).hex()), b))
    quotient = found.applied("mul", dtype, (a, reciprocal))
    if op == "truediv":
        return quotient
    floor = found.applied("floor", dtype, (quotient,), (), found.filters)
    return floor if op == "floordiv" else found.applied("sub", dtype, (a, found.node("mul", dtype, (b, floor))))
