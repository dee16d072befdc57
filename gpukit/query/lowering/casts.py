"""Casts between numbers, Booleans and times."""

import math

import numpy as np
import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.kernels import arithmetic, floats
from gpukit.query.lowering import decimals
from gpukit.query.lowering.arithmetic import integer
from gpukit.query.lowering.exact import Exact
from gpukit.query.lowering.terms import Bindings, Operand, Term, fits, is_wide, limits, machine_type, scale_of, truth
from gpukit.query.plan import Node, unsupported
from gpukit.shader.types import F32, F64
from gpukit.shader.values import TRUE, Value, bit_pattern
from gpukit.table.arrow import WIDE
from gpukit.table.encoding import Encoding

PER_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
# The casts between times that only change the unit, and how each rounds to a coarser one. All ignore zones.
_TIME_ROUNDINGS = {
    (pl.Date, pl.Datetime): "floor",
    (pl.Datetime, pl.Date): "floor",
    (pl.Datetime, pl.Datetime): "floor",
    (pl.Duration, pl.Duration): "to_zero",
    (pl.Time, pl.Duration): "to_zero",
}
_COUNTS = (pl.Date, pl.Datetime, pl.Duration)  # times that any whole number can stand for


def cast(bindings: Bindings, node: Node, operand: Operand) -> Term:
    """A value that does not fit becomes null or, in a strict cast, fails."""
    term = operand if isinstance(operand, Term) else bindings.plain(operand)
    source, target, wraps = term.dtype, node.dtype, node.option == "wrap"
    machine_type(source)
    machine_type(target)
    if source == target:
        return term
    if isinstance(target, pl.Boolean) and source.is_decimal():
        return truth(~Exact.of(bindings, term).is_zero(), term.valid)
    if isinstance(target, pl.Time) and isinstance(source, pl.Datetime):
        per_day = PER_DAY[source.time_unit]
        return (Exact.of(bindings, term).modulo(per_day) * (PER_DAY["ns"] // per_day)).term(target, term.valid)
    if isinstance(target, pl.Boolean) and source.is_numeric():
        code = bindings.plain(term).code
        return truth((floats.magnitude(code) if source.is_float() else code).ne(0), term.valid)
    if target.is_float():
        return _to_float(bindings, term, target)
    if source.is_float():
        result, fit = _from_float(bindings, bindings.plain(term), target, wraps=wraps)
    elif source.is_integer() and target.is_integer() and _passes_64_bits(term, target, wraps=wraps):
        result, fit = _converted(bindings, term, target, 1, 1, "floor")
    elif (units := _units(source, target)) is not None:
        result, fit = _converted(bindings, term, target, *units)
    elif target.is_integer() or (isinstance(target, _COUNTS) and not source.is_temporal() and not source.is_decimal()):
        result, fit = _narrowed(bindings, term, target, wraps=wraps and target.is_integer())
    else:
        raise unsupported("cast", source, target)
    if node.option == "strict":
        bindings.fail(term.valid & ~fit)
    elif source.is_float() and target.is_decimal():  # even a lenient cast raises on some numbers that are too large
        bindings.fail(term.valid & ~fit & floats.is_finite(bindings.plain(term).code))
    return result._replace(valid=result.valid & fit)


def lenient(bindings: Bindings, operand: Operand, dtype: pl.DataType) -> Term:
    return cast(bindings, Node("cast", dtype, option="null"), operand)


def to_physical(bindings: Bindings, node: Node, operand: Operand) -> Term:
    term = bindings.plain(operand)
    return term._replace(encoding=Encoding(node.dtype))


def _passes_64_bits(term: Term, target: pl.DataType, *, wraps: bool) -> bool:
    return not fits(term.low, term.high, target) if target == pl.Int128 else is_wide(term) and not wraps


def _units(source: pl.DataType, target: pl.DataType) -> tuple[int, int, str] | None:
    """For a cast that changes the unit: how many of each make the same amount, and how it rounds."""
    if (source.is_decimal() or target.is_decimal()) and source.is_numeric() and target.is_numeric():
        return 10 ** scale_of(source), 10 ** scale_of(target), "half_to_even" if target.is_decimal() else "to_zero"
    rounding = _TIME_ROUNDINGS.get((type(source), type(target)))
    if rounding is None:
        return None
    old, new = (1 if dtype == pl.Date else PER_DAY[getattr(dtype, "time_unit", "ns")] for dtype in (source, target))
    return old, new, rounding


def _converted(
    bindings: Bindings, term: Term, target: pl.DataType, old: int, new: int, rounding: str
) -> tuple[Term, Value]:
    number = Exact.of(bindings, term)
    number = number * (new // old) if new >= old else number.over(old // new, rounding)
    least, most = (-decimals.largest(target), decimals.largest(target)) if isinstance(target, WIDE) else limits(target)
    least = max(least, 0) if target.is_unsigned_integer() else least
    return number.bounded(least, most).term(target, term.valid), number.within(least, most)


def _to_float(bindings: Bindings, term: Term, target: pl.DataType) -> Term:
    of, digits = machine_type(target), scale_of(term.dtype)
    if of is F32 and term.dtype.is_decimal():
        return _to_float(bindings, bindings.plain(_to_float(bindings, term, pl.Float64())), target)
    is_long = term.dtype.is_decimal() and (digits > 22 or max(-term.low, term.high) > 2**53)
    if is_long or (of is F64 and is_wide(term)):  # it must round only once
        code = Exact.of(bindings, term).nearest_float(10**digits)
        return Term(code, term.valid, Encoding(target), term.low / 10**digits, term.high / 10**digits)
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
    code = term.code.cast(machine_type(target))
    if wraps:
        return integer(target, code, term.valid, term.low, term.high), TRUE
    return _within(bindings, Term(code, term.valid, Encoding(target), term.low, term.high), term, *limits(target))


def _within(bindings: Bindings, result: Term, source: Term, least: int, most: int) -> tuple[Term, Value]:
    """A result that is right where its source lies between two limits, and that condition."""
    if least <= source.low and source.high <= most:
        return result, TRUE
    lowest, highest = limits(source.dtype)
    first, last = (bindings.literal(limit, source.code.type) for limit in (max(least, lowest), min(most, highest)))
    return _clamped(result), (source.code >= first) & (source.code <= last)


def _from_float(bindings: Bindings, term: Term, target: pl.DataType, *, wraps: bool) -> tuple[Term, Value]:
    if isinstance(target, pl.Decimal) and target.scale <= 22:
        scale = float(10**target.scale)
        nearest = arithmetic.nearest_whole(term.code.cast(F64) * bindings.literal(scale, F64))
        return _truncated(term._replace(code=nearest, low=term.low * scale - 1, high=term.high * scale + 1), target)
    if wraps or not (target.is_integer() or isinstance(target, _COUNTS)):
        raise unsupported("cast", term.dtype, target)
    return _truncated(term, target)


def _truncated(term: Term, target: pl.DataType) -> tuple[Term, Value]:
    (least, most), whole = limits(target), term.code.trunc()
    size, of = floats.magnitude(whole), whole.type
    # The limits are powers of two or of ten, which the float holds exactly.
    negative_fits = size < bit_pattern(most + 1, of) if target.is_decimal() else size <= bit_pattern(-least, of)
    fit = floats.is_negative(whole).select(negative_fits, size < bit_pattern(most + 1, of))
    low, high = (math.trunc(min(max(bound, -(2.0**65)), 2.0**65)) for bound in (term.low, term.high))
    result = Term(fit.select(whole, 0).cast(machine_type(target)), term.valid, Encoding(target), low, high)
    if fits(low, high, target):
        return result, fit if term.has_nan else TRUE
    return _clamped(result), fit


def _clamped(term: Term) -> Term:
    """The bounds of those values that fit the dtype."""
    least, most = limits(term.dtype)
    if isinstance(term.dtype, WIDE) and most == 2**63 - 1:
        raise UnsupportedError(f"values cast to {term.dtype} may need more than 64 bits")
    return term._replace(low=min(max(term.low, least), most), high=max(min(term.high, most), least))
