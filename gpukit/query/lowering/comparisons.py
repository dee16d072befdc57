"""Comparisons and membership. Against a literal they work on the stored codes, decoding nothing."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import polars as pl

from gpukit.kernels import floats, lookup
from gpukit.query.lowering import decimals, dictionaries
from gpukit.query.lowering.exact import Exact
from gpukit.query.lowering.terms import (
    Bindings,
    Literal,
    Operand,
    Term,
    every_value,
    is_wide,
    limits,
    machine_type,
    scale_of,
    truth,
    validity,
    whole_number,
)
from gpukit.query.plan import Node, unsupported
from gpukit.shader.types import BOOL, U32
from gpukit.shader.values import FALSE, Value
from gpukit.table.arrow import PHYSICAL, TEXT

# Each comparison from "left >= right" and "left > right".
_OUTCOMES: dict[str, Callable[[Value, Value], Value]] = {
    "eq": lambda at_least, above: at_least & ~above,
    "ne": lambda at_least, above: ~at_least | above,
    "lt": lambda at_least, _: ~at_least,
    "le": lambda _, above: ~above,
    "gt": lambda _, above: above,
    "ge": lambda at_least, _: at_least,
}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_CLOSED = {"both": ("ge", "le"), "left": ("ge", "lt"), "right": ("gt", "le"), "none": ("gt", "lt")}


def compare(bindings: Bindings, node: Node, left: Operand, right: Operand) -> Term:
    if not node.op.endswith("_missing"):
        return compared(bindings, node.op, left, right)
    same, a, b = compared(bindings, "eq", left, right), validity(left), validity(right)
    equal = same.code & a & b | ~a & ~b
    return truth(equal if node.op == "eq_missing" else ~equal)


def bounds_of(bindings: Bindings, node: Node, x: Operand, low: Operand, high: Operand) -> tuple[Term, Term]:
    """The two comparisons of `is_between`."""
    lower, upper = _CLOSED[node.option[0]]
    return compared(bindings, lower, x, low), compared(bindings, upper, x, high)


def compared(bindings: Bindings, op: str, left: Operand, right: Operand) -> Term:
    valid, types = validity(left) & validity(right), (left.dtype, right.dtype)
    if valid is FALSE:
        return truth(FALSE, FALSE)
    if all(isinstance(dtype, TEXT) for dtype in types):
        # An Enum has an order of its own, and of other dtypes it can only equal a String.
        if left.dtype != right.dtype and pl.Enum in types and not (op in ("eq", "ne") and pl.String in types):
            raise unsupported(op, *types)
        a, b = (term.code for term in dictionaries.unified(bindings, [left, right]))
        return truth(_OUTCOMES[op](a >= b, a > b), valid)
    if left.dtype != right.dtype and not all(map(decimals.is_exact, types)):
        raise unsupported(op, *types)
    if isinstance(left, Literal):
        op, left, right = _MIRRORED[op], right, left
    if isinstance(left, Term) and isinstance(right, Literal) and not is_wide(left):
        return truth(_OUTCOMES[op](*_against_literal(bindings, left, right)), valid)
    if left.dtype != right.dtype or is_wide(left) or is_wide(right):
        return truth(_OUTCOMES[op](*Exact.compare(*decimals.aligned(bindings, left, right))), valid)
    a, b = (_ordered(bindings.plain(operand).code) for operand in (left, right))
    return truth(_OUTCOMES[op](a >= b, a > b), valid)


def precedes(bindings: Bindings, a: Term, b: Term) -> Value:
    """`a < b` as Rust has it, false beside a NaN. The terms share one encoding, whose codes are in order."""
    if is_wide(a) or is_wide(b):
        return Exact.of(bindings, b).compare(Exact.of(bindings, a))[1]
    return (_ordered(a.code) < _ordered(b.code)) & ~is_nan(b)


def is_nan(term: Term) -> Value:
    return floats.is_nan(term.code) if term.code.type.kind == "f" else FALSE


def _ordered(code: Value) -> Value:
    return floats.total_order(code) if code.type.kind == "f" else code.cast(U32) if code.type is BOOL else code


def _against_literal(bindings: Bindings, term: Term, literal: Literal) -> tuple[Value, Value]:
    """Codes rise with their values, so the host finds the first code at or above the literal."""
    code, offset, value = term.code, term.encoding.offset, literal.value
    if not term.dtype.is_float():
        exact = Fraction(value) * 10 ** scale_of(term.dtype) if term.dtype.is_decimal() else value
        code, firsts = _ordered(code), (math.ceil(exact) - (offset or 0), math.floor(exact) + 1 - (offset or 0))
    elif offset is not None:
        wholes = range(term.low, term.high + 1)
        at_least, above = (
            len(wholes) if math.isnan(value) else search(wholes, value, key=lambda n: float(term.encoding.physical(n)))
            for search in (bisect_left, bisect_right)
        )
        firsts = (term.low + at_least - offset, term.low + above - offset)
    else:
        # Counting from minus infinity wraps the negative NaNs round to the top, beside the others.
        of, origin = code.type, floats.rank_of(-math.inf, code.type) if term.has_nan or not term.bits else 0
        code = floats.rank(code) - origin
        if math.isnan(value):
            firsts = (floats.rank_of(math.inf, of) + 1 - origin, 1 << of.bits)
        else:
            firsts = (floats.rank_of(value or -0.0, of) - origin, floats.rank_of(value or 0.0, of) + 1 - origin)
    least = -(1 << code.type.bits - 1) if code.type.kind == "i" else 0
    most = least + (1 << code.type.bits) - 1

    def reaches(first: int) -> Value:
        return (code >= bindings.literal(min(max(first, least), most), code.type)) & bindings.literal(
            first <= most, BOOL
        )

    return reaches(firsts[0]), reaches(firsts[1])


def is_in(bindings: Bindings, node: Node, operand: Operand, listed: Operand) -> Term:
    if not (isinstance(operand, Term) and isinstance(listed, Literal) and listed.dtype == pl.List(operand.dtype)):
        raise unsupported("is_in", operand.dtype, listed.dtype)
    machine_type(operand.dtype)
    if listed.value is None:
        return truth(FALSE, FALSE)
    dtype, values = operand.dtype, [value for value in listed.value if value is not None]
    if dtype.is_decimal():
        values = [whole_number(Literal(dtype, value)) for value in values]
    if not dtype.is_float():
        least, most = limits(dtype)
        values = [value for value in values if least <= value <= most]
    members = np.array(values, PHYSICAL[type(dtype)])
    offset = operand.encoding.offset
    if offset is not None and 0 < operand.bits <= 16:
        every = every_value(operand.encoding, offset, operand.high - offset + 1)
        found = bindings.table(np.isin(every, members))(operand.code)
    else:
        found = _search(bindings, bindings.plain(operand), members.astype(machine_type(dtype).numpy))
    if node.option[0]:  # nulls are equal
        return truth(operand.valid.select(found, bindings.literal(None in listed.value, BOOL)))
    return truth(found, operand.valid)


def _search(bindings: Bindings, term: Term, members: np.ndarray) -> Value:
    key = _ordered(term.code)
    keys = np.sort(floats.total_order_of(members) if term.dtype.is_float() else members.astype(key.type.numpy))
    entry = bindings.table(keys if len(keys) else np.zeros(1, keys.dtype))
    last = bindings.literal(max(len(keys) - 1, 0), U32)
    position = lookup.last_where(lambda at: entry(at).bitcast(key.type) <= key, last, lookup.search_steps(len(keys)))
    return entry(position).bitcast(key.type).eq(key) & bindings.literal(len(keys) > 0, BOOL)
