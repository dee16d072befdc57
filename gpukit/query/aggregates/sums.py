"""Sums, whose bits never vary: whole numbers exactly, and floats in fixed point.

One fixed-point window for all groups, placed by the bounds of the expression, nearly always holds
every value well enough, and its flags tell when it did not. Then the query goes again with
`own_windows`: a pass finds each group's largest exponent, and another sums it in its own window.
"""

import math
from typing import NamedTuple

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.kernels import floats, words
from gpukit.kernels.aggregation import Aggregation, Placement, tally
from gpukit.kernels.records import Records
from gpukit.kernels.rows import ROW, Rows
from gpukit.kernels.states import State, count
from gpukit.kernels.words import join_words, split_words
from gpukit.query.aggregates.accumulator import Accumulator
from gpukit.query.lowering.terms import Term
from gpukit.shader.types import F64, I32, I64, U32, U64
from gpukit.shader.values import TRUE, Value, read

# The top of the shared window when nothing bounds the values. Those from 1e-3 up then fit whole.
_UNBOUNDED = 2.0**32


class Total(NamedTuple):
    """A whole number between two bounds: its lowest 64 bits and, if it may need them, the next."""

    lower: Value
    upper: Value | None
    low: int
    high: int


def whole_sum(states: Accumulator, term: Term, when: Value, *, wraps: bool = False) -> Total:
    """The sum of `code + offset`: modulo 2**64 if it `wraps`, and else exact."""
    low, high = min(term.low, 0) * states.rows, max(term.high, 0) * states.rows
    is_large = not wraps and max(-low, high) >= 2**63
    if is_large and max(-low, high) >= 10**38:
        raise UnsupportedError("a sum may need more than 38 digits")
    if term.upper is not None:
        *addend, top = (*split_words(term.code), *split_words(term.upper))
        return _from_words(states.records.add(State("add", when, (*addend, top.bitcast(I32)))), low, high)
    term = states.bindings.coded(term)
    cells, offset = _tallied(states, term, when) or _added(states, term, when)
    total = words.extended(cells, 4)
    lower = join_words(*total[:2])
    # An offset that comes from a literal may be zero by chance, which must not change the kernel.
    if offset or not term.bits:
        rows = states.count(when)
        lower += rows.cast(U64) * states.bindings.literal(offset, U64)
        if is_large:
            each = [states.bindings.literal(offset >> 32 * at, U32) for at in range(4)]
            total = words.add(total, words.multiply([rows], each, 4))
    return _from_words(total, low, high) if is_large else Total(lower.bitcast(I64), None, low, high)


def _from_words(total: words.Words, low: int, high: int) -> Total:
    return Total(join_words(*total[:2]).bitcast(I64), join_words(*total[2:4]).bitcast(I64), low, high)


def _added(states: Accumulator, term: Term, when: Value) -> tuple[list[Value], int]:
    """The words of the sum of the codes, and what each row adds to its code."""
    cells = states.records.add(State("add", when, split_words(term.code), term.bits or term.code.type.bits))
    offset = term.encoding.offset or 0
    if when is TRUE and 0 < term.bits <= 32 and term.low > offset:
        states.never_zero = join_words(*words.extended(cells, 2))
    return cells, offset


def _tallied(states: Accumulator, term: Term, when: Value) -> tuple[list[Value], int] | None:
    """The histogram of an ungrouped sum: a count for each value, multiplied out afterwards."""
    values = term.high - term.low + 1
    if states.tallies is None or term.dtype.is_float() or 4 * values > states.device.workgroup_bytes:
        return None
    states.tallies += 1
    number = term.code.cast(U32) - states.bindings.literal(term.low - (term.encoding.offset or 0), U32)
    records = Records(f"{states.name()}_")
    cells = records.add(State("add", TRUE, split_words(read("counts", ROW)[0].cast(U64) * ROW.cast(U64)), 64))
    products = Aggregation(records, TRUE, None, 1, Placement(in_workgroup=True), states.device)

    states.bindings.literals |= products.widths

    def step(rows: Rows, _bins: int) -> dict[str, object]:
        counts = tally(rows, states.keep & when, number, count(TRUE), values)
        return dict(products.run(rows.numbered(values).given({"counts": counts})).arguments)

    states.steps.append(step)
    return cells, term.low


def real_sum(states: Accumulator, term: Term, when: Value) -> Value:
    """The sum of the physical values, as a Float64."""
    encoding = term.encoding
    # A scaled Float32 is too far from the decimal fraction that it stands for.
    if term.dtype.is_float() and (encoding.offset is None or (encoding.digits and term.dtype == pl.Float32)):
        return _float_sum(states, states.bindings.plain(term), when)
    lower, upper, _, _ = whole_sum(states, term, when)
    total = lower.cast(F64) if upper is None else words.to_float([*split_words(lower), *split_words(upper)])
    return total / states.bindings.literal(10**encoding.digits, F64) if encoding.digits else total


def _float_sum(states: Accumulator, term: Term, when: Value) -> Value:
    x = term.code
    if states.own_windows:
        exponents = when & floats.is_finite(x), floats.exponent(x)
        row_top, top = states.highest_so_far(*exponents), states.highest(*exponents)
    else:
        largest = max(-term.low, term.high)
        shared = floats.exponent_of(largest if math.isfinite(largest) else _UNBOUNDED, x.type)
        row_top = top = states.bindings.literal(shared, U32, owner=x)
    fixed = floats.FixedPoint.of(x, when, row_top)
    total, (flags,) = states.records.add(fixed.total), states.records.add(fixed.flags)
    if not states.own_windows:
        states.window_missed |= fixed.is_inaccurate(total, flags, states.bindings.literal(states.rows, U32))
    return fixed.finish(total, flags, top)
