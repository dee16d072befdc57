"""Casts between numbers, Booleans and times."""

import math
from functools import reduce

import numpy as np
import polars as pl

from gpukit.kernels import floats
from gpukit.query.arithmetic import integer, multiplied, scale_of
from gpukit.query.plan import Node, unsupported
from gpukit.query.terms import Bindings, Operand, Term, fits, limits, machine_type, truth
from gpukit.shader.types import F32, F64
from gpukit.shader.values import TRUE, Value, bit_pattern
from gpukit.table.arrow import WIDE
from gpukit.table.encoding import Encoding

_PER_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def cast(bindings: Bindings, node: Node, operand: Operand, *guards: Operand) -> Term:
    """A value that does not fit becomes null or, in a strict cast, fails if its row meets the guards."""
    term = operand if isinstance(operand, Term) else bindings.plain(operand)
    source, target = term.dtype, node.dtype
    machine_type(target)
    if source == target:
        return term
    if isinstance(target, pl.Boolean) and source.is_numeric():
        code = bindings.plain(term).code
        return truth((floats.magnitude(code) if source.is_float() else code).ne(0), term.valid)
    if target.is_float() and not source.is_temporal():
        return _to_float(bindings, term, target)
    if (factor := _factor(source, target)) is not None:
        return multiplied(bindings, bindings.plain(term), factor, target)
    if source.is_float() and target.is_integer() and node.option != "wrap":
        result, fit = _truncated(bindings, bindings.plain(term), target)
    elif _same_whole_numbers(source, target):
        result, fit = _narrowed(bindings, term, target, wraps=node.option == "wrap")
    else:
        raise unsupported("cast", source, target)
    if fit is not TRUE and node.option == "strict":
        bindings.failures.append(reduce(Value.__and__, map(bindings.holds, guards), term.valid & ~fit))
    return result._replace(valid=result.valid & fit)


def to_physical(bindings: Bindings, node: Node, operand: Operand) -> Term:
    term = bindings.plain(operand)
    return term._replace(encoding=Encoding(node.dtype))


def _same_whole_numbers(source: pl.DataType, target: pl.DataType) -> bool:
    if target.is_integer():
        return source.is_integer() or source.is_temporal() or isinstance(source, pl.Boolean)
    return source.is_integer() and isinstance(target, pl.Date | pl.Datetime | pl.Duration)


def _factor(source: pl.DataType, target: pl.DataType) -> int | None:
    """For a cast to a finer unit, how many of those make one of the source's."""
    if isinstance(target, pl.Decimal) and (source.is_integer() or source.is_decimal()):
        return 10 ** (target.scale - scale_of(source)) if target.scale >= scale_of(source) else None
    if isinstance(source, pl.Date) and isinstance(target, pl.Datetime) and target.time_zone is None:
        return _PER_DAY[target.time_unit]
    if isinstance(source, pl.Datetime | pl.Duration) and type(target) is type(source):
        return _PER_DAY[target.time_unit] // _PER_DAY[source.time_unit] or None
    return None


def _to_float(bindings: Bindings, term: Term, target: pl.DataType) -> Term:
    of, digits = machine_type(target), scale_of(term.dtype)
    if digits > 22 or (of is F32 and isinstance(term.dtype, WIDE)):
        raise unsupported("cast", term.dtype, target)
    is_whole = term.encoding.offset is not None and not term.encoding.digits
    if is_whole and max(-term.low, term.high) <= (2**53 if of is F64 else 2**24):
        # The stored codes already are those of a scaled float.
        return term._replace(encoding=Encoding(target, term.encoding.offset, digits))
    term = bindings.plain(term)
    code = term.code.cast(of) / bindings.literal(10**digits, of) if digits else term.code.cast(of)
    with np.errstate(over="ignore"):
        bounds = np.array([term.low, term.high], term.code.type.numpy).astype(of.numpy)
    low, high = (bounds / float(10**digits)).tolist()
    return Term(code, term.valid, Encoding(target), low, high, term.has_nan)


def _narrowed(bindings: Bindings, term: Term, target: pl.DataType, *, wraps: bool) -> tuple[Term, Value]:
    """The result, and the condition under which the value fits."""
    if fits(term.low, term.high, target) and term.encoding.offset is not None:
        return term._replace(encoding=Encoding(target, term.encoding.offset)), TRUE
    term = bindings.plain(term)
    result = integer(target, term.code.cast(machine_type(target)), term.valid, term.low, term.high)
    if wraps or fits(term.low, term.high, target):
        return result, TRUE
    (least, most), (lowest, highest) = limits(target), limits(term.dtype)
    fit = (term.code >= max(least, lowest)) & (term.code <= min(most, highest))
    return _clamped(result, term.low, term.high), fit


def _truncated(bindings: Bindings, term: Term, target: pl.DataType) -> tuple[Term, Value]:
    (least, most), whole = limits(target), term.code.trunc()
    size, of = floats.magnitude(whole), whole.type
    # Both limits are powers of two, which any float holds exactly.
    fit = floats.is_negative(whole).select(size <= bit_pattern(-least, of), size < bit_pattern(most + 1, of))
    low, high = (math.trunc(min(max(bound, -(2.0**65)), 2.0**65)) for bound in (term.low, term.high))
    if isinstance(target, WIDE) and not fits(low, high, target):
        raise unsupported("cast", term.dtype, target)
    result = Term(fit.select(whole, 0).cast(machine_type(target)), term.valid, Encoding(target), low, high)
    return _clamped(result, low, high), TRUE if fits(low, high, target) and not term.has_nan else fit


def _clamped(term: Term, low: int, high: int) -> Term:
    least, most = limits(term.dtype)
    return term._replace(low=min(max(low, least), most), high=max(min(high, most), least))
