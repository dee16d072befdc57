"""Roots, powers, logarithms and trigonometry. A Float32 is computed as a Float64, and then rounded."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukit.errors import UnsupportedError
from gpukit.kernels import elementary, trigonometry
from gpukit.query.lowering import arithmetic
from gpukit.query.lowering.terms import Bindings, Literal, Operand, Term
from gpukit.query.plan import Node, unsupported
from gpukit.shader.types import F64
from gpukit.shader.values import Value

_INF, _LARGEST = math.inf, sys.float_info.max
# More than the error of any function, so that bounds computed on the host hold.
_SLACK = 2.0**-20


class _Function(NamedTuple):
    kernel: Callable[[Value], Value]
    on_host: Callable[[Any], Any]  # it is monotone, or else takes its extremes at the ends and at zero
    domain: tuple[float, float] = -_INF, _INF  # beyond it the result is NaN


UNARY = {
    "sqrt": _Function(elementary.sqrt, np.sqrt, (0, _INF)),
    "cbrt": _Function(elementary.cbrt, np.cbrt),
    "exp": _Function(elementary.exp, np.exp),
    "log1p": _Function(elementary.log1p, np.log1p, (-1, _INF)),
    "sinh": _Function(elementary.sinh, np.sinh),
    "cosh": _Function(elementary.cosh, np.cosh),
    "tanh": _Function(elementary.tanh, np.tanh),
    "arcsin": _Function(trigonometry.arcsin, np.arcsin, (-1, 1)),
    "arccos": _Function(trigonometry.arccos, np.arccos, (-1, 1)),
    "arctan": _Function(trigonometry.arctan, np.arctan),
}
_LOG = _Function(elementary.log, np.log, (0, _INF))
# Each from the sine and the cosine, with its largest magnitude.
CIRCULAR: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sin": (lambda sine, _: sine, 1.0),
    "cos": (lambda _, cosine: cosine, 1.0),
    "tan": (lambda sine, cosine: sine / cosine, _INF),
    "cot": (lambda sine, cosine: cosine / sine, _INF),
}
FACTORS = {"degrees": 180 / math.pi, "radians": math.pi / 180}


def _floats(bindings: Bindings, node: Node, *operands: Operand) -> list[Term]:
    if not node.dtype.is_float() or any(operand.dtype != node.dtype for operand in operands):
        raise unsupported(node.op, *(operand.dtype for operand in operands))
    return [bindings.plain(operand) for operand in operands]


def _applied(function: _Function, term: Term) -> Term:
    (least, most), of = function.domain, term.code.type
    with np.errstate(all="ignore"):
        ends = function.on_host(np.clip([term.low, min(max(0, term.low), term.high), term.high], least, most))
        ends = np.concatenate([ends * (1 - _SLACK), ends * (1 + _SLACK)]).astype(of.numpy)
    low, high = np.nextafter(ends.min(), -_INF), np.nextafter(ends.max(), _INF)
    has_nan = term.has_nan or term.low < least or term.high > most
    code = function.kernel(term.code.cast(F64)).cast(of)
    return Term(code, term.valid, term.encoding, float(low), float(high), has_nan)


def unary(bindings: Bindings, node: Node, operand: Operand) -> Term:
    return _applied(UNARY[node.op], *_floats(bindings, node, operand))


def scaled(bindings: Bindings, node: Node, operand: Operand) -> Term:
    (term,) = _floats(bindings, node, operand)
    factor = float(term.code.type.numpy.type(FACTORS[node.op]))
    return arithmetic.binary(bindings, node._replace(op="mul"), term, Literal(node.dtype, factor))


def log(bindings: Bindings, node: Node, operand: Operand, base: Operand) -> Term:
    """Polars divides by the logarithm of the base."""
    a, b = _floats(bindings, node, operand, base)
    if isinstance(base, Literal) and base.value is not None and base.value > 0:
        divisor = bindings.plain(Literal(node.dtype, float(b.code.type.numpy.type(math.log(base.value)))))
    else:
        divisor = _applied(_LOG, b)
    return arithmetic.binary(bindings, node._replace(op="truediv"), _applied(_LOG, a), divisor)


def circular(bindings: Bindings, node: Node, operand: Operand) -> Term:
    (term,), (function, most) = _floats(bindings, node, operand), CIRCULAR[node.op]
    table = bindings.once("turns", lambda: bindings.table(trigonometry.turns_table()))
    both = trigonometry.sine_and_cosine(term.code.cast(F64), table)
    has_nan = term.has_nan or max(-term.low, term.high) > _LARGEST
    return Term(function(*both).cast(term.code.type), term.valid, term.encoding, -most, most, has_nan)


def _of_two(kernel: Callable[[Value, Value], Value], a: Term, b: Term, most: float) -> Term:
    code = kernel(a.code.cast(F64), b.code.cast(F64)).cast(a.code.type)
    return Term(code, a.valid & b.valid, a.encoding, -most, most, has_nan=True)


def arctan2(bindings: Bindings, node: Node, y: Operand, x: Operand) -> Term:
    a, b = _floats(bindings, node, y, x)
    return _of_two(trigonometry.arctan2, a, b, math.pi + _SLACK)


def power(bindings: Bindings, node: Node, base: Operand, exponent: Operand) -> Term:
    """Polars takes a root for a literal half, and multiplies for a small whole literal."""
    times = exponent.value if isinstance(exponent, Literal) and exponent.dtype.is_numeric() else None
    if times in range(1, arithmetic.MAX_EXPONENT + 1) and base.dtype == node.dtype and not base.dtype.is_decimal():
        return arithmetic.multiplied_out(bindings, node, base, int(times or 0))
    if node.dtype.is_integer():
        raise UnsupportedError(
            f"`pow` of integers runs on the device with a literal from 1 to {arithmetic.MAX_EXPONENT}"
        )
    a, b = _floats(bindings, node, base, exponent)
    return _applied(UNARY["sqrt"], a) if times == 0.5 else _of_two(elementary.power, a, b, _INF)
