"""Polars' arithmetic on terms. Each operation also bounds its result."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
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
_MAX_EXPONENT = 9  # up to here Polars multiplies, too
# Each way to round a quotient: in a kernel, and of an exact fraction.
_ROUNDINGS: dict[str, tuple[Callable[[Value, Value], Value], Callable[[Fraction], int]]] = {
    "down": (lambda a, b: arithmetic.floored_divmod(a, b)[0], math.floor),
    "toward_zero": (lambda a, b: arithmetic.truncated_divmod(a, b)[0], math.trunc),
    "nearest": (arithmetic.nearest_quotient, round),
}


def integer(dtype: pl.DataType, code: Value, valid: Value, low: int, high: int) -> Term:
    """A result whose true value lies between the bounds, wrapped to its dtype."""
    bits = 8 * PHYSICAL[type(dtype)].itemsize
    if not fits(low, high, dtype):
        if isinstance(dtype, WIDE):
            raise UnsupportedError(f"a {dtype.base_type()} result may need more than 64 bits, or overflow")
        low, high = limits(dtype)
    return Term(arithmetic.wrap(code, bits), valid, Encoding(dtype), low, high)


def binary(bindings: Bindings, node: Node, left: Operand, right: Operand, *guards: Operand) -> Term:
    op, dtype, types = node.op, node.dtype, (left.dtype, right.dtype)
    if dtype.is_float() and left.dtype == right.dtype and not (left.dtype.is_decimal() or left.dtype.is_temporal()):
        return _float(bindings, node, left, right)
    a, b = bindings.plain(left), bindings.plain(right)
    if dtype.is_decimal() and all(each.is_decimal() or each.is_integer() for each in types):
        return _decimal(bindings, node, a, b, guards)
    if op == "add" and left.dtype == right.dtype == pl.Boolean:
        a, b = (term._replace(code=term.code.cast(machine_type(dtype))) for term in (a, b))
    elif not (dtype.is_integer() and left.dtype == right.dtype == dtype):
        raise unsupported(op, *types)
    return _ring(op, dtype, a, b) if op in _RING else _quotient(op, a, b)


def power(bindings: Bindings, node: Node, base: Operand, exponent: Operand) -> Term:
    """Small whole powers, by multiplying."""
    times = exponent.value if isinstance(exponent, Literal) else None
    if times not in range(1, _MAX_EXPONENT + 1) or base.dtype != node.dtype or base.dtype.is_decimal():
        raise UnsupportedError(f"`pow` runs on the device only with a literal exponent from 1 to {_MAX_EXPONENT}")
    product = node._replace(op="mul")
    return reduce(lambda a, b: binary(bindings, product, a, b), [bindings.plain(base)] * int(times or 0))


def whole(bindings: Bindings, node: Node, operand: Operand) -> Term:
    """`floor` and `ceil`."""
    if not (operand.dtype.is_float() or operand.dtype.is_integer()) or operand.dtype != node.dtype:
        raise unsupported(node.op, operand.dtype)
    term = bindings.plain(operand)
    if term.dtype.is_integer():
        return term
    return _floor(term) if node.op == "floor" else _negated(_floor(_negated(term)))


def round_to(bindings: Bindings, node: Node, operand: Operand) -> Term:
    """As Polars does it: scale in Float64, round, scale back, and keep the value if that overflows."""
    (digits, mode), term = node.option, bindings.plain(operand)
    if term.dtype.is_integer():
        return term
    if not term.dtype.is_float() or digits > 22 or mode not in ("half_to_even", "half_away_from_zero"):
        raise unsupported(node.op, term.dtype)
    scale = bindings.literal(10**digits, F64)
    nearest = arithmetic.nearest_whole(term.code.cast(F64) * scale, ties_to_even=mode == "half_to_even")
    code = (nearest / scale).cast(term.code.type)
    # Scaling there and back may move a large value by its last place.
    slack = 1 + max(-term.low, term.high) / 2**20
    low, high = (term.low - slack, term.high + slack) if math.isfinite(slack) else (-math.inf, math.inf)
    return term._replace(code=floats.is_finite(code).select(code, term.code), low=low, high=high)


def negate(bindings: Bindings, node: Node, operand: Operand) -> Term:
    term = bindings.plain(operand)
    if term.dtype.is_float():
        return _negated(term)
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
    return integer(term.dtype, arithmetic.absolute(term.code), term.valid, low, high)


def _ring(op: str, dtype: pl.DataType, a: Term, b: Term) -> Term:
    corners = [_RING[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return integer(dtype, _RING[op](a.code, b.code), a.valid & b.valid, min(corners), max(corners))


def _divided(dtype: pl.DataType, a: Term, b: Term, rounding: str) -> Term:
    """The rounded quotient, where the divisor is not zero."""
    in_kernel, exactly = _ROUNDINGS[rounding]
    divisors = [y for y in (b.low, b.high, -1, 1) if y and b.low <= y <= b.high] or [1]
    corners = [exactly(Fraction(x, y)) for x in (a.low, a.high) for y in divisors]
    return integer(dtype, in_kernel(a.code, b.code), a.valid & b.valid, min(corners), max(corners))


def _quotient(op: str, a: Term, b: Term) -> Term:
    """Integer division and remainder, floored or (in SQL) truncated. By zero they are null."""
    floored, valid = op in ("floordiv", "mod"), a.valid & b.valid & b.code.ne(0)
    if op in ("floordiv", "trunc_int_div"):
        return _divided(a.dtype, a, b, "down" if floored else "toward_zero")._replace(valid=valid)
    _, remainder = (arithmetic.floored_divmod if floored else arithmetic.truncated_divmod)(a.code, b.code)
    if floored:
        return integer(a.dtype, remainder, valid, min(b.low + 1, 0), max(b.high - 1, 0))
    most = max(-b.low, b.high, 1) - 1
    return integer(a.dtype, remainder, valid, max(-most, min(a.low, 0)), min(most, max(a.high, 0)))


def scale_of(dtype: pl.DataType) -> int:
    return dtype.scale if isinstance(dtype, pl.Decimal) else 0


def divided(bindings: Bindings, term: Term, divisor: int, rounding: str) -> Term:
    """Signed 64-bit whole numbers over a positive divisor, as Int64."""
    return _divided(pl.Int64(), term, bindings.plain(Literal(pl.Int64(), divisor)), rounding)


def rescaled(bindings: Bindings, term: Term, scale: int) -> Term:
    """Integers or decimals as decimals of another scale."""
    dtype, shift = pl.Decimal(38, min(scale, 38)), scale - scale_of(term.dtype)
    if shift < 0:
        return divided(bindings, term, 10**-shift, "nearest")._replace(encoding=Encoding(dtype))
    low, high = term.low * 10**shift, term.high * 10**shift
    if not (fits(low, high, dtype) and shift <= 18 and scale <= 38):
        raise UnsupportedError(f"{term.dtype} values may not fit 64 bits as {dtype}")
    code = term.code.cast(I64) * (bindings.literal(10**shift, I64) if shift else 1)
    return Term(code, term.valid, Encoding(dtype), low, high)


def _decimal(bindings: Bindings, node: Node, a: Term, b: Term, guards: tuple[Operand, ...]) -> Term:
    """The exact result, rounded half to even. Dividing by zero is an error."""
    op, dtype, scale, scales = node.op, node.dtype, scale_of(node.dtype), (scale_of(a.dtype), scale_of(b.dtype))
    if op in ("add", "sub") and scale == max(scales):
        return _ring(op, dtype, rescaled(bindings, a, scale), rescaled(bindings, b, scale))
    if op in ("mul", "decimal_mul") and sum(scales) <= 38:
        a, b = rescaled(bindings, a, scales[0]), rescaled(bindings, b, scales[1])
        return rescaled(bindings, _ring("mul", pl.Decimal(38, sum(scales)), a, b), scale)
    if op in ("truediv", "decimal_div") and scale >= scales[0]:
        a, b = rescaled(bindings, a, scale + scales[1]), rescaled(bindings, b, scales[1])
        if b.low <= 0 <= b.high:
            bindings.fail(a.valid & b.valid & b.code.eq(0), guards)
        return _divided(dtype, a, b, "nearest")
    raise unsupported(op, a.dtype, b.dtype)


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
    floor = _floor(quotient)
    return floor if op == "floordiv" else _rounded("sub", a, _rounded("mul", b, floor))


def _floor(term: Term) -> Term:
    return term._replace(code=term.code.floor(), low=float(np.floor(term.low)), high=float(np.floor(term.high)))


def _negated(term: Term) -> Term:
    return term._replace(code=-term.code, low=-term.high, high=-term.low)


def _as_float(term: Term, dtype: pl.DataType) -> Term:
    if term.dtype.is_float():
        return term
    return Term(term.code.cast(machine_type(dtype)), term.valid, Encoding(dtype), float(term.low), float(term.high))


def _rounded(op: str, a: Term, b: Term) -> Term:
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
