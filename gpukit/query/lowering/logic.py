"""Three-valued logic, and tests for null and NaN."""

import polars as pl

from gpukit.kernels import floats
from gpukit.query.lowering.arithmetic import integer
from gpukit.query.lowering.comparisons import bounds_of
from gpukit.query.lowering.terms import Bindings, Operand, Term, limits, truth, validity
from gpukit.query.plan import Node, unsupported
from gpukit.shader.values import FALSE, TRUE, apply
from gpukit.table.arrow import WIDE


def connective(bindings: Bindings, node: Node, left: Operand, right: Operand) -> Term:
    """`and`, `or` and `xor`: of Booleans as Kleene has them, of integers bit by bit."""
    a, b = bindings.plain(left), bindings.plain(right)
    if a.dtype == b.dtype == pl.Boolean:
        return _kleene(node.op, a, b)
    if not (a.dtype == b.dtype == node.dtype and a.dtype.is_integer()) or isinstance(a.dtype, WIDE):
        raise unsupported(node.op, a.dtype, b.dtype)
    masks = [term.high for term in (a, b) if term.low >= 0]
    if node.op == "and" and masks:
        bounds = 0, min(masks)
    else:
        bounds = (0, (1 << max(masks).bit_length()) - 1) if len(masks) == 2 else limits(a.dtype)
    return integer(a.dtype, apply(node.op, a.code, b.code), a.valid & b.valid, *bounds)


def _kleene(op: str, a: Term, b: Term) -> Term:
    valid = a.valid & b.valid
    if op != "xor":  # one known false decides an `and`, and one known true an `or`
        for term in (a, b):
            valid |= term.valid & (~term.code if op == "and" else term.code)
    return truth(apply(op, a.code, b.code), valid)


def is_between(bindings: Bindings, node: Node, *operands: Operand) -> Term:
    return _kleene("and", *bounds_of(bindings, node, *operands))


def invert(bindings: Bindings, node: Node, operand: Operand) -> Term:
    term = bindings.plain(operand)
    if term.dtype == pl.Boolean:
        return truth(~term.code, term.valid)
    if not term.dtype.is_integer() or isinstance(term.dtype, WIDE):
        raise unsupported(node.op, term.dtype)
    ones = sum(limits(term.dtype))
    return integer(term.dtype, ~term.code, term.valid, ones - term.high, ones - term.low)


def is_not_true(bindings: Bindings, _: Node, operand: Operand) -> Term:
    return truth(~bindings.holds(operand))


def null_test(_: Bindings, node: Node, operand: Operand) -> Term:
    return truth(~validity(operand) if node.op == "is_null" else validity(operand))


def float_test(bindings: Bindings, node: Node, operand: Operand) -> Term:
    if not operand.dtype.is_numeric() or operand.dtype.is_decimal():
        raise unsupported(node.op, operand.dtype)
    term = bindings.plain(operand)
    nan, finite = (floats.is_nan(term.code), floats.is_finite(term.code)) if term.dtype.is_float() else (FALSE, TRUE)
    tests = {"is_nan": nan, "is_not_nan": ~nan, "is_finite": finite, "is_infinite": ~nan & ~finite}
    return truth(tests[node.op], term.valid)
