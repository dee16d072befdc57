"""Values that all rows share. Polars holds such a column as one value, and divides by it in another way."""

from typing import TYPE_CHECKING

import polars as pl

from gpukit.query.aggregates import AGGREGATES
from gpukit.query.plan import Query

if TYPE_CHECKING:
    from gpukit.query.translate.expressions import Expressions

DIVISIONS = ("truediv", "floordiv", "mod")
_BY_GROUP = {"slot", *AGGREGATES} - {"first", "last", "min", "max"}


def are_scalars(found: "Expressions", root: int) -> bool:
    """Whether it is computed from literals and from `found.scalars` alone."""
    nodes, pending, seen = tuple(found.nodes), {root} - found.scalars, set(found.scalars)
    while pending:
        seen.add(at := pending.pop())
        if (node := nodes[at]).op in _BY_GROUP or not (node.args or node.op == "literal"):
            return False
        pending.update(arg for arg in node.args if arg not in seen)
    return True


def mark_constants(found: "Expressions", parts: list[Query]) -> None:
    """After a concat, a column that is the same literal in every part is still one value."""
    for name, at in found.columns.items():
        first, *others = {part.nodes[dict(part.outputs)[name]] for part in parts}
        if first.op == "literal" and not others:
            found.scalars.add(at)


def is_by_scalar(found: "Expressions", dividend: int, divisor: int, *, is_constant: bool) -> bool:
    """Whether a division needs `quotient`. Lowering takes care of rows over a constant."""
    return bool(found.scalars) and are_scalars(found, dividend) if is_constant else are_scalars(found, divisor)


def quotient(found: "Expressions", op: str, dtype: pl.DataType, dividend: int, divisor: int) -> int:
    """A division of floats by a scalar. Polars multiplies rows by the reciprocal, as it does for a literal."""
    if are_scalars(found, dividend):
        return found.applied(op, dtype, among_scalars(found, op, dtype, (dividend, divisor)))
    nodes = tuple(found.nodes)
    a, b = (at if nodes[at].dtype == dtype else found.node("cast", dtype, (at,), "null") for at in (dividend, divisor))
    reciprocal = found.node("truediv", dtype, (found.node("literal", dtype, (), (1.0).hex()), b))
    product = found.applied("mul", dtype, (a, reciprocal))
    if op == "truediv":
        return product
    floor = found.applied("floor", dtype, (product,), (), found.filters)
    return floor if op == "floordiv" else found.applied("sub", dtype, (a, found.node("mul", dtype, (b, floor))))


def among_scalars(found: "Expressions", op: str, dtype: pl.DataType, operands: tuple[int, ...]) -> tuple[int, ...]:
    """Polars divides a scalar by a literal as it does by a column. So the divisor is made to look like one."""
    if op not in DIVISIONS or not dtype.is_float():
        return operands
    (dividend, divisor), always = operands, found.node("literal", pl.Boolean(), (), True)
    return dividend, found.node("valid_if", found.dtype(divisor), (divisor, always))
