"""Polars' arithmetic on terms. Each operation also bounds its result."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.kernels import arithmetic, floats
from gpukit.query.plan import Node, unsupported
from gpukit.query.terms import Bindings, Literal, Operand, Term, fits, limits, machine_type
from gpukit.shader.types import F64, I64
from gpukit.shader.values import Value
from gpukit.table.arrow import PHYSICAL, WIDE
from gpukit.table.encoding import Encoding

_RING: dict[str, Callable[[Any, Any], Any]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_TIME_PAIRS = {
    ("add", pl.Datetime, pl.Duration),
    ("add", pl.Duration, pl.Datetime),
    ("add", pl.Duration, pl.Duration),
    ("sub", pl.Datetime, pl.Datetime),
    ("sub", pl.Datetime, pl.Duration),
    ("sub", pl.Duration, pl.Duration),
}


def integer(dtype: pl.DataType, code: Value, valid: Value, low: int, high: int) -> Term:
    """A result whose true value lies between the bounds, wrapped to its dtype."""
    bits = 8 * PHYSICAL[type(dtype)].itemsize
    if not fits(low, high, dtype):
        if isinstance(dtype, WIDE):
            raise UnsupportedError(f"a {dtype.base_type()} result may need more than 64 bits, or overflow")
        low, high = limits(dtype)
    return Term(arithmetic.wrap(code, bits), valid, Encoding(dtype), low, high)


def binary(bindings: Bindings, node: Node, left: Operand, right: Operand) -> Term:
    op, dtype, types = node.op, node.dtype, (left.dtype, right.dtype)
    if dtype.is_float() and left.dtype == right.dtype and left.dtype.is_numeric() and not left.dtype.is_decimal():
        return _float(bindings, node, left, right)
    a, b = bindings.plain(left), bindings.plain(right)
    if dtype.is_decimal() and all(each.is_decimal() or each.is_integer() for each in types):
        return _decimal(bindings, node, a, b)
    if op == "add" and left.dtype == right.dtype == pl.Boolean:
        a, b = (term._replace(code=term.code.cast(machine_type(dtype))) for term in (a, b))
    elif (op, *map(type, types)) in _TIME_PAIRS:
        if len({each.time_unit for each in (dtype, *types)}) > 1:  # type: ignore[attr-defined]
            raise unsupported(op, *types)
    elif not (dtype.is_integer() and left.dtype == right.dtype == dtype):
        raise unsupported(op, *types)
    return _ring(op, dtype, a, b) if op in _RING else _quotient(op, a, b)


def negate(bindings: Bindings, node: Node, operand: Operand) -> Term:
    term = bindings.plain(operand)
    if term.dtype.is_float():
        return term._replace(code=-term.code, low=-term.high, high=-term.low)
    if not (term.dtype.is_signed_integer() or isinstance(term.dtype, pl.Duration | pl.Decimal)):
        raise unsupported(node.op, term.dtype)
    return integer(term.dtype, -term.code, term.valid, -term.high, -term.low)


def absolute(bindings: Bindings, node: Node, operand: Operand) -> Term:
    term = bindings.plain(operand)
    low, high = max(term.low, -term.high, 0), max(-term.low, term.high)
    if term.dtype.is_float():
        return term._replace(code=floats.magnitude(term.code).bitcast(term.code.type), low=low, high=high)
    if not (term.dtype.is_numeric() or isinstance(term.dtype, pl.Duration)):
        raise unsupported(node.op, term.dtype)
    return integer(term.dtype, (term.code < 0).select(-term.code, term.code), term.valid, low, high)


def _ring(op: str, dtype: pl.DataType, a: Term, b: Term) -> Term:
    corners = [_RING[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return integer(dtype, _RING[op](a.code, b.code), a.valid & b.valid, min(corners), max(corners))


def _quotient(op: str, a: Term, b: Term) -> Term:
    """Integer division and remainder, floored or (in SQL) truncated. By zero they are null."""
    floored = op in ("floordiv", "mod")
    quotient, remainder = (arithmetic.floored_divmod if floored else arithmetic.truncated_divmod)(a.code, b.code)
    valid = a.valid & b.valid & b.code.ne(0)
    if op in ("floordiv", "trunc_int_div"):
        divisors = [y for y in (b.low, b.high, -1, 1) if y and b.low <= y <= b.high] or [1]
        corners = [x // y + (not floored and x * y < 0 and x % y != 0) for x in (a.low, a.high) for y in divisors]
        return integer(a.dtype, quotient, valid, min(corners), max(corners))
    if floored:
        return integer(a.dtype, remainder, valid, min(b.low + 1, 0), max(b.high - 1, 0))
    most = max(-b.low, b.high, 1) - 1
    return integer(a.dtype, remainder, valid, max(-most, min(a.low, 0)), min(most, max(a.high, 0)))


def scale_of(dtype: pl.DataType) -> int:
    return dtype.scale if isinstance(dtype, pl.Decimal) else 0


def multiplied(bindings: Bindings, term: Term, factor: int, dtype: pl.DataType) -> Term:
    """Whole numbers times a positive factor, as a 64-bit dtype that must hold them."""
    if not (fits(term.low * factor, term.high * factor, dtype) and factor < 2**63):
        raise UnsupportedError(f"{term.dtype} values may not fit 64 bits as {dtype}")
    code = term.code.cast(I64) * (bindings.literal(factor, I64) if factor > 1 else 1)
    return Term(code, term.valid, Encoding(dtype), term.low * factor, term.high * factor)


def rescaled(bindings: Bindings, term: Term, scale: int) -> Term:
    return multiplied(bindings, term, 10 ** (scale - scale_of(term.dtype)), pl.Decimal(38, scale))


def _decimal(bindings: Bindings, node: Node, a: Term, b: Term) -> Term:
    """Sums, differences and products that need no rounding."""
    scale, scales = scale_of(node.dtype), (scale_of(a.dtype), scale_of(b.dtype))
    if node.op in ("add", "sub") and scale == max(scales):
        return _ring(node.op, node.dtype, rescaled(bindings, a, scale), rescaled(bindings, b, scale))
    if node.op in ("mul", "decimal_mul") and scale == sum(scales):
        return _ring("mul", node.dtype, rescaled(bindings, a, scales[0]), rescaled(bindings, b, scales[1]))
    raise unsupported(node.op, a.dtype, b.dtype)


def _float(bindings: Bindings, node: Node, left: Operand, right: Operand) -> Term:
    """As Polars computes it, operation for operation. Integer operands are those of a true division."""
    op, dtype = node.op, node.dtype
    # Polars skips adding or subtracting a literal zero, which keeps the sign of a zero.
    if op in ("add", "sub") and isinstance(right, Literal) and right.value == 0:
        right = Literal(dtype, -0.0 if op == "add" else 0.0)
    elif op in ("add", "sub") and isinstance(left, Literal) and left.value == 0:
        left = Literal(dtype, -0.0)
    a, b = (_as_float(bindings.plain(operand), dtype) for operand in (left, right))
    if op in _RING:
        return _rounded(op, a, b)
    if op not in ("truediv", "floordiv", "mod"):
        raise unsupported(op, left.dtype, right.dtype)
    if isinstance(right, Literal) and right.value is not None:
        with np.errstate(all="ignore"):
            inverse = 1 / a.code.type.numpy.type(right.value)
        quotient = _rounded("mul", a, bindings.plain(Literal(dtype, float(inverse))))
    else:
        quotient = _rounded("div", a, b)
    if op == "truediv":
        return quotient
    floor = quotient._replace(
        code=quotient.code.floor(), low=float(np.floor(quotient.low)), high=float(np.floor(quotient.high))
    )
    return floor if op == "floordiv" else _rounded("sub", a, _rounded("mul", b, floor))


def _as_float(term: Term, dtype: pl.DataType) -> Term:
    if term.dtype.is_float():
        return term
    return Term(term.code.cast(machine_type(dtype)), term.valid, Encoding(dtype), float(term.low), float(term.high))


def _rounded(op: str, a: Term, b: Term) -> Term:
    """Rounding never reorders, so the bounds are the operation's own results at the corners."""
    function = _RING.get(op, operator.truediv)
    code = arithmetic.divide(a.code, b.code) if op == "div" else function(a.code, b.code)
    unbounded = Term(code, a.valid & b.valid, a.encoding, -math.inf, math.inf, has_nan=True)
    if not all(map(math.isfinite, (a.low, a.high, b.low, b.high))) or (op == "div" and b.low <= 0 <= b.high):
        return unbounded
    corners = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    if code.type is not F64:
        with np.errstate(over="ignore"):
            corners = np.array(corners).astype(np.float32).tolist()
    return unbounded._replace(low=min(corners), high=max(corners), has_nan=a.has_nan or b.has_nan)
