"""Statistics are computed in Float64, whatever the type of their values and of their result."""

import math

import polars as pl

from gpukit.kernels import floats
from gpukit.query.lowering.arithmetic import scale_of
from gpukit.query.lowering.terms import Bindings, Term, limits, machine_type
from gpukit.shader.types import F64, I64
from gpukit.shader.values import Value, bit_pattern, constant
from gpukit.table.encoding import Encoding

_MICROSECONDS_PER_DAY = 86_400e6


def real(bindings: Bindings, term: Term) -> Value:
    """The value; for a time, the physical value."""
    return unscaled(bindings, bindings.plain(term).code.cast(F64), term.dtype)


def unscaled(bindings: Bindings, physical: Value, dtype: pl.DataType) -> Value:
    return physical / bindings.literal(10**scale, F64) if (scale := scale_of(dtype)) else physical


def in_unit(bindings: Bindings, physical: Value, dtype: pl.DataType) -> Value:
    """A statistic of dates is a datetime."""
    return physical * bindings.literal(_MICROSECONDS_PER_DAY, F64) if dtype == pl.Date else physical


def from_real(dtype: pl.DataType, value: Value, valid: Value) -> Term:
    """A float rounds. A time is cut to a whole number, and saturates."""
    if dtype.is_float():
        return Term(value.cast(machine_type(dtype)), valid, Encoding(dtype), -math.inf, math.inf, has_nan=True)
    low, high = limits(dtype)
    fits = floats.magnitude(value) < bit_pattern(2.0**63, F64)
    code = fits.select(fits.select(value, 0).cast(I64), floats.is_negative(value).select(constant(low, I64), high))
    return Term(code, valid, Encoding(dtype), low, high)
