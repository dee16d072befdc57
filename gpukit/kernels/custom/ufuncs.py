"""What NumPy's functions are in a kernel. Each is defined for every operand, and agrees on every device."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukit.kernels import arithmetic, elementary, floats, trigonometry
from gpukit.shader.types import F64, U32
from gpukit.shader.values import Value, constant, read

# The buffer that holds `trigonometry.turns_table`.
TURNS = "turns"

type Formula = Callable[..., Value]


class Ufunc(NamedTuple):
    kinds: str  # of the operands' common type. One that takes only floats computes on integers as Float64
    formula: Formula


def _ordered(compare: Formula) -> Formula:
    """False beside a NaN, which a driver may assume does not occur."""
    return lambda a, b: compare(a, b) & ~floats.is_nan(a) & ~floats.is_nan(b) if a.type.kind == "f" else compare(a, b)


def equal(a: Value, b: Value) -> Value:
    if a.type.kind == "f":
        return floats.total_order(a).eq(floats.total_order(b)) & ~floats.is_nan(a)
    return a.eq(b)


def _extreme(beats: Formula) -> Formula:
    """A NaN wins."""
    return lambda a, b: (_ordered(beats)(a, b) | floats.is_nan(a) if a.type.kind == "f" else beats(a, b)).select(a, b)


def _absolute(x: Value) -> Value:
    return floats.magnitude(x).bitcast(x.type) if x.type.kind == "f" else arithmetic.absolute(x)


def _divmod(part: int) -> Formula:
    return lambda a, b: b.ne(0).select(arithmetic.floored_divmod(a, b)[part], 0)


def _shift(shift: Formula) -> Formula:
    """By the width or more, every bit is shifted out."""

    def formula(x: Value, by: Value) -> Value:
        most = x.type.bits - 1
        return (by.bits() <= most).select(shift(x, by.cast(U32) & most), shift(shift(x, most), 1))

    return formula


def _in_float64(formula: Formula) -> Ufunc:
    return Ufunc("f", lambda *args: formula(*(x.cast(F64) for x in args)).cast(args[0].type))


def _sine_or_cosine(which: int) -> Ufunc:
    return _in_float64(lambda x: trigonometry.sine_and_cosine(x, lambda at: read(TURNS, at)[0])[which])


UFUNCS: dict[np.ufunc, Ufunc] = {
    np.add: Ufunc("iuf", operator.add),
    np.subtract: Ufunc("iuf", operator.sub),
    np.multiply: Ufunc("iuf", operator.mul),
    np.divide: Ufunc("f", operator.truediv),
    np.floor_divide: Ufunc("iu", _divmod(0)),
    np.remainder: Ufunc("iu", _divmod(1)),
    np.negative: Ufunc("iuf", operator.neg),
    np.absolute: Ufunc("iuf", _absolute),
    np.square: Ufunc("iuf", lambda x: x * x),
    np.minimum: Ufunc("iuf", _extreme(operator.lt)),
    np.maximum: Ufunc("iuf", _extreme(operator.gt)),
    np.less: Ufunc("iuf", _ordered(operator.lt)),
    np.less_equal: Ufunc("iuf", _ordered(operator.le)),
    np.greater: Ufunc("iuf", _ordered(operator.gt)),
    np.greater_equal: Ufunc("iuf", _ordered(operator.ge)),
    np.equal: Ufunc("biuf", equal),
    np.not_equal: Ufunc("biuf", lambda a, b: ~equal(a, b)),
    np.bitwise_and: Ufunc("biu", operator.and_),
    np.bitwise_or: Ufunc("biu", operator.or_),
    np.bitwise_xor: Ufunc("biu", operator.xor),
    np.invert: Ufunc("biu", operator.invert),
    np.left_shift: Ufunc("iu", _shift(operator.lshift)),
    np.right_shift: Ufunc("iu", _shift(operator.rshift)),
    np.floor: Ufunc("iuf", lambda x: x.floor() if x.type.kind == "f" else x),
    np.ceil: Ufunc("iuf", lambda x: -(-x).floor() if x.type.kind == "f" else x),
    np.isnan: Ufunc("f", floats.is_nan),
    np.isfinite: Ufunc("f", floats.is_finite),
    np.sqrt: _in_float64(elementary.sqrt),
    np.exp: _in_float64(elementary.exp),
    np.log: _in_float64(elementary.log),
    np.power: _in_float64(elementary.power),
    np.tanh: _in_float64(elementary.tanh),
    np.sin: _sine_or_cosine(0),
    np.cos: _sine_or_cosine(1),
    np.arctan2: _in_float64(trigonometry.arctan2),
}


def is_nonzero(x: Value) -> Value:
    return ~equal(x, constant(0, x.type))
