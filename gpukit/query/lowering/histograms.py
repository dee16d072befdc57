"""The bin of a row in `hist`, found as Polars finds it, in Float64. It is null if there is none."""

from collections.abc import Callable

import numpy as np

from gpukit.kernels import floats
from gpukit.query.lowering.terms import Bindings, Operand, Term
from gpukit.query.plan import Node
from gpukit.shader.types import F64, U32
from gpukit.shader.values import Value, constant
from gpukit.table.encoding import Encoding


def _below(a: Value, b: Value) -> Value:
    return floats.total_order(a) < floats.total_order(b)


def even_bin(bindings: Bindings, node: Node, *operands: Operand) -> Term:
    """Of as many bins as the option says, between the lowest value and the highest."""
    term, *ends = map(bindings.plain, operands)
    x, (lowest, highest) = term.code, (end.code for end in ends)
    count, last = bindings.literal(node.option, F64), bindings.literal(node.option - 1, U32)
    is_point, half = ~_below(lowest, highest), constant(0.5, F64)
    start, stop = is_point.select(lowest - half, lowest), is_point.select(highest + half, highest)
    width = is_point.select(constant(1, F64), highest - lowest) / count

    def edge(at: Value) -> Value:
        return (at > last).select(stop, at.cast(F64) * width + start)

    first = edge(constant(0))
    is_inside = _below(first, x) & ~_below(stop, x)
    scaled = count / (stop - first) * (x - first)
    guess = (is_inside & ~floats.is_nan(scaled)).select(_below(scaled, count).select(scaled, count), 0)
    guess = guess.cast(U32).min(last)
    found = _below(edge(guess), x).select(guess + _below(edge(guess + 1), x).cast(U32), guess - 1)
    valid = term.valid & ~floats.is_nan(x) & ~_below(x, first) & ~_below(stop, x)
    return Term(is_inside.select(found.min(last), 0), valid, Encoding(node.dtype), 0, node.option - 1)


def given_bin(bindings: Bindings, node: Node, operand: Operand) -> Term:
    """Between the edges in the option, by a binary search."""
    term, edges = bindings.plain(operand), np.array(node.option, np.float64)
    x, entry, last = term.code, bindings.table(edges), bindings.literal(len(edges) - 1, U32)
    found = constant(0)
    for bit in reversed(range((len(edges) - 2).bit_length())):
        found += _below(entry((found + (1 << bit)).min(last)).bitcast(F64), x).select(constant(1 << bit), 0)
    is_inside = ~_below(x, bindings.literal(edges[0], F64)) & ~_below(bindings.literal(edges[-1], F64), x)
    return Term(found.min(last - 1), term.valid & is_inside, Encoding(node.dtype), 0, len(edges) - 2)


OPERATIONS: dict[str, Callable[..., Term]] = {"even_bin": even_bin, "given_bin": given_bin}
