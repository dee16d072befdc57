"""Decimal arithmetic: the exact result, rounded half to even to the scale that Polars gives it."""

from collections.abc import Callable

import polars as pl

from gpukit.query.lowering.exact import Exact
from gpukit.query.lowering.terms import Bindings, Operand, Term, scale_of, validity
from gpukit.query.plan import Node, unsupported
from gpukit.shader.values import Value

# Operations on two numbers of one scale. Some give a whole number, and the others keep that scale.
_ALIGNED: dict[str, Callable[[Exact, Exact], Exact]] = {
    "add": Exact.__add__,
    "sub": Exact.__sub__,
    "mod": Exact.modulo,
    "trunc_rem": lambda a, b: a.modulo(b, "to_zero"),
}
_WHOLE = {"floordiv": "floor", "trunc_int_div": "to_zero"}
_PRODUCTS = ("mul", "decimal_mul")


def is_exact(dtype: pl.DataType) -> bool:
    return dtype.is_decimal() or dtype.is_integer()


def rescaled(number: Exact, old: int, new: int, mode: str = "half_to_even") -> Exact:
    return number * int(10 ** (new - old)) if new >= old else number.over(10 ** (old - new), mode)


def aligned(bindings: Bindings, left: Operand, right: Operand) -> tuple[Exact, Exact]:
    """Two numbers at the larger of their scales."""
    scale = max(scale_of(left.dtype), scale_of(right.dtype))
    a, b = (rescaled(Exact.of(bindings, each), scale_of(each.dtype), scale) for each in (left, right))
    return a, b


def binary(bindings: Bindings, node: Node, left: Operand, right: Operand) -> Term:
    """Dividing by zero is an error."""
    if not (is_exact(left.dtype) and is_exact(right.dtype)):
        raise unsupported(node.op, left.dtype, right.dtype)
    op, target, valid = node.op, scale_of(node.dtype), validity(left) & validity(right)
    (a, first), (b, second) = ((Exact.of(bindings, each), scale_of(each.dtype)) for each in (left, right))
    if op not in ("add", "sub", *_PRODUCTS) and b.low <= 0 <= b.high:
        bindings.fail(valid & b.is_zero())
    if op in _PRODUCTS:
        result = rescaled(a * b, first + second, target)
    elif op in _ALIGNED:
        result = rescaled(_ALIGNED[op](*aligned(bindings, left, right)), max(first, second), target)
    elif op in _WHOLE:
        result = rescaled(Exact.over(*aligned(bindings, left, right), _WHOLE[op]), 0, target)
    else:
        shift = target + second - first
        result = rescaled(a, 0, max(shift, 0)).over(rescaled(b, 0, max(-shift, 0)), "half_to_even")
    return checked(result, node.dtype, valid)


def rounded(bindings: Bindings, node: Node, operand: Operand, digits: int, mode: str) -> Term:
    """It keeps its scale."""
    step = int(10 ** max(scale_of(operand.dtype) - digits, 0))
    return checked(Exact.of(bindings, operand).over(step, mode) * step, node.dtype, validity(operand))


def largest(dtype: pl.DataType) -> int:
    return int(10 ** getattr(dtype, "precision", 38) - 1)


def checked(number: Exact, dtype: pl.DataType, valid: Value) -> Term:
    """A result past the dtype's precision is an error."""
    most = largest(dtype)
    number.bindings.fail(valid & ~number.within(-most, most))
    return number.bounded(-most, most).term(dtype, valid)
