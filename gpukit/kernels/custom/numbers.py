"""The numbers that a user's kernel computes with. They follow NumPy's rules for types."""

from __future__ import annotations

from typing import Any, Never

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from gpukit.kernels.custom.trace import Trace
from gpukit.kernels.custom.ufuncs import UFUNCS, is_nonzero
from gpukit.shader.types import BOOL, F32, F64, I32, I64, U32, U64, Type
from gpukit.shader.values import Value, constant, parameter, scalar

type Scalar = bool | int | float | np.bool_ | np.number[Any]
type Operand = Number | Scalar

_TYPES = {each.numpy: each for each in (BOOL, I32, U32, I64, U64, F32, F64)}
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
# A parameter that is always zero. No shader language has a literal for infinity or NaN, so this hides their bits.
ZERO = "nought"


def register_type(dtype: DTypeLike) -> Type:
    """The type in which a dtype is computed: its own, or Int32 for a narrower integer."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu" and dtype.itemsize < 4:
        return I32
    if dtype not in _TYPES:
        raise TypeError(f"a kernel computes on Booleans, integers, float32 and float64, not on {dtype}")
    return _TYPES[dtype]


def exact_type(dtype: DTypeLike) -> Type:
    if (of := register_type(dtype)).numpy != np.dtype(dtype):
        raise TypeError(f"a kernel's integers have 32 or 64 bits, so it cannot make {np.dtype(dtype)}")
    return of


def natural_type(operand: Operand) -> Type:
    """A Python integer is an Int32 if it fits."""
    if isinstance(operand, Number | np.generic):
        return register_type(operand.dtype)
    if isinstance(operand, bool | float):
        return BOOL if isinstance(operand, bool) else F64
    if not isinstance(operand, int):
        raise TypeError(f"expected a number, not {operand!r:.80}")
    for of in (I32, I64, U64):
        if _holds(of, operand):
            return of
    raise ValueError(f"{operand} does not fit in 64 bits")


def _holds(of: Type, integer: int) -> bool:
    return bool(np.iinfo(of.numpy).min <= integer <= np.iinfo(of.numpy).max)


def _is_weak(operand: Operand) -> bool:
    return operand.is_weak if isinstance(operand, Number) else not isinstance(operand, np.generic)


def common_type(*operands: Operand) -> Type:
    """As NumPy promotes: Python's numbers give way to a float, and a literal to an integer that holds it."""
    types = [natural_type(each) for each in operands]
    strong = [of.numpy for of, each in zip(types, operands, strict=True) if not _is_weak(each)]
    if strong and (of := register_type(np.result_type(*strong))).kind != "b":
        weak = filter(_is_weak, operands)
        if of.kind == "f" or all(_gives_way(each, of) for each in weak):
            return of
    return register_type(np.result_type(*(each.numpy for each in types)))


def _gives_way(weak: Operand, of: Type) -> bool:
    """The value of an argument is not known, so it may widen an integer. Nothing is wider than UInt64."""
    if isinstance(weak, Number):
        return of is U64 and weak.dtype.kind != "f"
    return isinstance(weak, int) and _holds(of, weak)


def _compared(ufunc: np.ufunc, operands: tuple[Operand, ...]) -> Value | None:
    """The comparison of a UInt64 with a signed integer, which no one type holds both of. None for anything else."""
    types = [natural_type(each) for each in operands]
    if ufunc not in _COMPARISONS or U64 not in types or not any(of.kind == "i" for of in types):
        return None
    values = [as_value(each, of if of is U64 else I64) for each, of in zip(operands, types, strict=True)]
    at = 1 - types.index(U64)
    if_negative = bool(ufunc(-1, 0) if at == 0 else ufunc(0, -1))
    by_bits, is_negative = UFUNCS[ufunc].formula(*(each.cast(U64) for each in values)), values[at] < 0
    return is_negative | by_bits if if_negative else ~is_negative & by_bits


def as_value(operand: Operand, of: Type) -> Value:
    """Converted as `astype` does."""
    if isinstance(operand, Number):
        value = operand.value
    elif isinstance(operand, int) and of.kind in "iu" and not _holds(of, operand):
        raise ValueError(f"{operand} does not fit in {of.numpy}")
    else:
        value = constant(operand, natural_type(operand))  # type: ignore[arg-type]
    return _printable(is_nonzero(value) if of is BOOL and value.type is not BOOL else value.cast(of))


def stored_value(operand: Operand, of: Type, place: str) -> Value:
    """Converted for an assignment, which never drops a fraction in silence."""
    ranks = {"b": 0, "i": 1, "u": 1, "f": 2}
    if ranks[(given := natural_type(operand)).kind] > ranks[of.kind]:
        raise TypeError(f"{place} holds {of.numpy} and was given {given.numpy}; convert it with astype")
    return as_value(operand, of)


def _printable(value: Value) -> Value:
    if value.op == "constant" and not np.isfinite(scalar(value)):
        return (value.bits() ^ parameter(ZERO, value.bits().type)).bitcast(value.type)
    return value


class Number(NDArrayOperatorsMixin):
    """A number that each thread has its own of. It takes Python's operators and NumPy's common functions."""

    def __init__(self, trace: Trace, value: Value, *, is_weak: bool = False) -> None:
        self._trace, self._block, self._value = trace, trace.block, _printable(value)
        self.dtype = value.type.numpy
        self.is_weak = is_weak  # made of Python numbers alone

    @property
    def value(self) -> Value:
        self._block.require_open("a number")
        return self._value

    def astype(self, dtype: DTypeLike) -> Number:
        """Integers wrap, and floats are cut toward zero. A float that the integer cannot hold gives any number."""
        return Number(self._trace, as_value(self, exact_type(dtype)))

    def __repr__(self) -> str:
        return f"<{self.dtype} in a kernel>"

    def __bool__(self) -> Never:
        raise TypeError(
            "a kernel's number is not known while its function is traced: use `with k.when(...)` for `if`, "
            "k.repeat for `while`, &, | and ~ for `and`, `or` and `not`, and np.minimum and np.maximum"
        )

    def __index__(self) -> Never:
        raise TypeError(
            "a kernel's number is not known while its function is traced: use `with k.loop(...)` for `range`, "
            "astype for `int` and `float`, and NumPy's functions for those of `math`"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Number:
        # `x += y` asks for `out=x`. Numbers never change, so Python binds the name to the new one.
        if ufunc not in UFUNCS or method != "__call__" or options.keys() - {"out"}:
            known = ", ".join(sorted(each.__name__ for each in UFUNCS))
            raise TypeError(f"a kernel cannot call np.{ufunc.__name__} like this; it has plain calls of {known}")
        # NumPy hands over a scalar on the left of a comparison as an array.
        operands = tuple(each[()] if isinstance(each, np.ndarray) else each for each in operands)
        if ufunc is np.power and type(operands[1]) is int and operands[1] == 2:
            ufunc, operands = np.square, operands[:1]
        if (outcome := _compared(ufunc, operands)) is not None:
            return Number(self._trace, outcome)
        (kinds, formula), of = UFUNCS[ufunc], common_type(*operands)
        if kinds == "f" and of.kind in "iu" and ufunc is not np.power:
            of = F64
        if of.kind not in kinds:
            raise TypeError(f"np.{ufunc.__name__} does not take {of.numpy} in a kernel; convert it with astype")
        result = formula(*(as_value(each, of) for each in operands))
        return Number(self._trace, result, is_weak=all(map(_is_weak, operands)))

    def __array_function__(self, function: Any, _types: Any, args: tuple[Any, ...], _options: Any) -> Number:
        if function is not np.where or len(args) != 3:
            raise TypeError(f"a kernel has np.where(condition, x, y) and NumPy's ufuncs, not np.{function.__name__}")
        condition, *sides = args
        of = common_type(*sides)
        result = as_value(condition, BOOL).select(*(as_value(side, of) for side in sides))
        return Number(self._trace, result, is_weak=all(map(_is_weak, sides)))
