"""Polars' arithmetic on terms. Each operation also bounds its result."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.kernels import arithmetic, floats
from gpukit.query.host.functions import options_of
from gpukit.query.lowering import decimals
from gpukit.query.lowering.exact import Exact
from gpukit.query.lowering.terms import Bindings, Literal, Operand, Term, fits, is_wide, limits, machine_type, validity
from gpukit.query.lowering.terms import scale_of as scale_of
from gpukit.query.plan import Node, unsupported
from gpukit.shader.types import F64, I32
from gpukit.shader.values import Value, constant
from gpukit.table.arrow import PHYSICAL, WIDE
from gpukit.table.encoding import Encoding

_RING: dict[str, Callable[[Any, Any], Any]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
MAX_EXPONENT = 9  # up to here Polars multiplies, too
_MAX_DIGITS = 22  # up to here a Float64 holds a power of ten
_FLOAT_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "to_zero": Value.trunc,
    "half_to_even": arithmetic.nearest_whole,
    "half_away_from_zero": lambda x: arithmetic.nearest_whole(x, ties_to_even=False),
}


def integer(dtype: pl.DataType, code: Value, valid: Value, low: int, high: int) -> Term:
    """A result whose true value lies between the bounds, wrapped to its dtype."""
    bits = 8 * PHYSICAL[type(dtype)].itemsize
    if not fits(low, high, dtype):
        if isinstance(dtype, WIDE):
            raise UnsupportedError(f"a {dtype.base_type()} result may need more than 64 bits, or overflow")
        low, high = limits(dtype)
    return Term(arithmetic.wrap(code, bits), valid, Encoding(dtype), low, high)


def wrapped(number: Exact, dtype: pl.DataType, valid: Value) -> Term:
    return integer(dtype, number.code.cast(machine_type(dtype)), valid, number.low, number.high)


def binary(bindings: Bindings, node: Node, left: Operand, right: Operand) -> Term:
    op, dtype = node.op, node.dtype
    if dtype.is_float() and left.dtype == right.dtype and not (left.dtype.is_decimal() or left.dtype.is_temporal()):
        return _float(bindings, node, left, right)
    if dtype.is_decimal():
        return decimals.binary(bindings, node, left, right)
    is_count = op == "add" and left.dtype == right.dtype == pl.Boolean
    if not (is_count or (dtype.is_integer() and left.dtype == right.dtype == dtype)):
        raise unsupported(op, left.dtype, right.dtype)
    if op not in _RING:
        return _quotient(bindings, node, left, right)
    if dtype == pl.Int128:  # where an Int64 meets a UInt64
        result: Exact = _RING[op](Exact.of(bindings, left), Exact.of(bindings, right))
        return result.term(dtype, validity(left) & validity(right))
    a, b = bindings.plain(left), bindings.plain(right)
    corners = [_RING[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    code = _RING[op](*(term.code.cast(machine_type(dtype)) for term in (a, b)))
    return integer(dtype, code, a.valid & b.valid, min(corners), max(corners))


def _quotient(bindings: Bindings, node: Node, left: Operand, right: Operand) -> Term:
    """Integer division and remainder, floored or (in SQL) truncated. By zero they are null."""
    floored, is_quotient = node.op in ("floordiv", "mod"), node.op in ("floordiv", "trunc_int_div")
    a, b = Exact.of(bindings, left), Exact.of(bindings, right)
    result = (a.over if is_quotient else a.modulo)(b, "floor" if floored else "to_zero")
    if is_wide(left) or is_wide(right):
        return result.term(node.dtype, validity(left) & validity(right) & ~b.is_zero())
    x, y = bindings.plain(left), bindings.plain(right)
    if b.is_literal and b.low >= 0 and not (a.above or b.above):
        code = result.code.cast(x.code.type)
    else:  # the dtype's own width serves, since these wrap
        quotient, rest = (arithmetic.floored_divmod if floored else arithmetic.truncated_divmod)(x.code, y.code)
        code = quotient if is_quotient else rest
    return integer(node.dtype, code, x.valid & y.valid & y.code.ne(0), result.low, result.high)


def multiplied_out(bindings: Bindings, node: Node, base: Operand, times: int) -> Term:
    product = node._replace(op="mul")
    return reduce(lambda a, b: binary(bindings, product, a, b), [bindings.plain(base)] * times)


def rounded(bindings: Bindings, node: Node, operand: Operand) -> Term:
    """`floor`, `ceil`, `truncate` and `round`.

    As Polars does it to floats: scale in Float64, round, scale back, and keep the value if that overflows.
    """
    options = options_of(node)
    digits, mode = options.get("decimals", 0), options.get("mode", "to_zero" if node.op == "truncate" else node.op)
    if mode not in arithmetic.ROUNDS_UP or digits > _MAX_DIGITS or not operand.dtype.is_numeric():
        raise unsupported(node.op, operand.dtype)
    if operand.dtype.is_decimal():
        return decimals.rounded(bindings, node, operand, digits, mode)
    term = bindings.plain(operand)
    if term.dtype.is_integer():
        return term
    if mode not in _FLOAT_ROUNDINGS:
        return _floor(term) if mode == "floor" else _negated(_floor(_negated(term)))
    scale = bindings.literal(10**digits, F64)
    code = (_FLOAT_ROUNDINGS[mode](term.code.cast(F64) * scale) / scale).cast(term.code.type)
    # Scaling there and back may move a large value by its last place.
    slack = 1 + max(-term.low, term.high) / 2**20
    low, high = (term.low - slack, term.high + slack) if math.isfinite(slack) else (-math.inf, math.inf)
    return term._replace(code=floats.is_finite(code).select(code, term.code), low=low, high=high)


def negate(bindings: Bindings, node: Node, operand: Operand) -> Term:
    if operand.dtype.is_decimal():
        return (-Exact.of(bindings, operand)).term(node.dtype, validity(operand))
    term = bindings.plain(operand)
    if term.dtype.is_float():
        return _negated(term)
    if term.dtype == pl.Int128 or not (term.dtype.is_signed_integer() or isinstance(term.dtype, pl.Duration)):
        raise unsupported(node.op, term.dtype)
    return integer(term.dtype, -term.code, term.valid, -term.high, -term.low)


def absolute(bindings: Bindings, node: Node, operand: Operand) -> Term:
    if operand.dtype.is_decimal():
        return abs(Exact.of(bindings, operand)).term(node.dtype, validity(operand))
    term = bindings.plain(operand)
    low, high = max(term.low, -term.high, 0), max(-term.low, term.high)
    if term.dtype.is_float():
        return term._replace(code=floats.magnitude(term.code).bitcast(term.code.type), low=low, high=high)
    if not (term.dtype.is_numeric() or isinstance(term.dtype, pl.Duration)):
        raise unsupported(node.op, term.dtype)
    return integer(term.dtype, arithmetic.absolute(term.code), term.valid, low, high)


def sign(bindings: Bindings, node: Node, operand: Operand) -> Term:
    """A float's zeros and NaNs stay as they are."""
    if not operand.dtype.is_numeric():
        raise unsupported(node.op, operand.dtype)
    if operand.dtype.is_float():
        term = bindings.plain(operand)
        x = term.code
        unit = floats.is_negative(x).select(constant(-1, x.type), 1)
        return term._replace(code=(floats.is_nan(x) | floats.magnitude(x).eq(0)).select(x, unit), low=-1.0, high=1.0)
    number, valid = Exact.of(bindings, operand), validity(operand)
    code = number.is_negative().select(constant(-1, I32), (~number.is_zero()).cast(I32))
    low, high = (min(max(end, -1), 1) for end in (number.low, number.high))
    signs = Term(code, valid, Encoding(pl.Int32()), low, high)
    result = Exact.of(bindings, signs) * int(10 ** scale_of(node.dtype))
    return decimals.checked(result, node.dtype, valid)


def _float(bindings: Bindings, node: Node, left: Operand, right: Operand) -> Term:
    """As Polars computes it, operation for operation. Integer operands are those of a true division."""
    op, dtype = node.op, node.dtype
    # Polars skips adding or subtracting a literal zero, which keeps the sign of a zero.
    if op in ("add", "sub") and isinstance(right, Literal) and right.value == 0:
        right = Literal(dtype, -0.0 if op == "add" else 0.0)
    elif op in ("add", "sub") and isinstance(left, Literal) and left.value == 0:
        left = Literal(dtype, -0.0)
    a, b = (_as_float(bindings, operand, dtype) for operand in (left, right))
    if op in _RING:
        return _operation(op, a, b)
    if op not in ("truediv", "floordiv", "mod"):
        raise unsupported(op, left.dtype, right.dtype)
    if isinstance(right, Literal) and right.value is not None:
        with np.errstate(all="ignore"):
            inverse = 1 / a.code.type.numpy.type(right.value)
        quotient = _operation("mul", a, bindings.plain(Literal(dtype, float(inverse))))
    else:
        quotient = _operation("div", a, b)
    if op == "truediv":
        return quotient
    floor = _floor(quotient)
    return floor if op == "floordiv" else _operation("sub", a, _operation("mul", b, floor))


def _floor(term: Term) -> Term:
    return term._replace(code=term.code.floor(), low=float(np.floor(term.low)), high=float(np.floor(term.high)))


def _negated(term: Term) -> Term:
    return term._replace(code=-term.code, low=-term.high, high=-term.low)


def _as_float(bindings: Bindings, operand: Operand, dtype: pl.DataType) -> Term:
    if is_wide(operand):
        number = Exact.of(bindings, operand)
        return Term(number.nearest_float(1), validity(operand), Encoding(dtype), float(number.low), float(number.high))
    term = bindings.plain(operand)
    if term.dtype.is_float():
        return term
    return Term(term.code.cast(machine_type(dtype)), term.valid, Encoding(dtype), float(term.low), float(term.high))


def _operation(op: str, a: Term, b: Term) -> Term:
    """Rounding never reorders, so the bounds are the operation's own results at the corners."""
    function = _RING.get(op, operator.truediv)
    code = function(a.code, b.code)
    unbounded = Term(code, a.valid & b.valid, a.encoding, -math.inf, math.inf, has_nan=True)
    if not all(map(math.isfinite, (a.low, a.high, b.low, b.high))) or (op == "div" and b.low <= 0 <= b.high):
        return unbounded
    corners = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    if code.type is not F64:
        with np.errstate(over="ignore"):
            corners = np.array(corners).astype(np.float32).tolist()
    return unbounded._replace(low=min(corners), high=max(corners), has_nan=a.has_nan or b.has_nan)
