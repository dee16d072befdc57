"""Variance, covariance and correlation, from sums of whole numbers that are exact and so cannot cancel.

A float becomes a whole number of 63 bits under its group's largest exponent. That is exact for
values that lie close together, which are the ones that would cancel.
"""

from typing import NamedTuple

from gpukit.kernels import floats, words
from gpukit.kernels.states import State
from gpukit.kernels.words import split_words
from gpukit.query.aggregates.accumulator import Accumulator
from gpukit.query.aggregates.reals import from_real, real
from gpukit.query.lowering.terms import Term
from gpukit.query.plan import Node, unsupported
from gpukit.shader.types import F64, I32, U32
from gpukit.shader.values import TRUE, Value, constant


class _Variable(NamedTuple):
    """Unsigned whole numbers that differ as the values do, in units of a power of two for each group."""

    words: tuple[Value, ...]
    highest: int
    unit: Value | None = None
    is_finite: Value = TRUE


def _variable(states: Accumulator, node: Node, term: Term, when: Value) -> _Variable:
    dtype, encoding = term.dtype, term.encoding
    if dtype.is_temporal() or encoding.dictionary is not None:
        raise unsupported(node.op, dtype)
    is_whole = encoding.offset is not None and not encoding.digits if dtype.is_float() else not dtype.is_decimal()
    if is_whole and max(-term.low, term.high) <= 2**53:
        term = states.bindings.coded(term)
        highest = term.high - (term.encoding.offset or 0)
        code = term.code.cast(U32) if highest < 2**32 else term.code
        # Bounds that come from a literal must not change the kernel.
        return _Variable(split_words(code), highest if term.bits else 2**code.type.bits - 1)
    x = states.bindings.plain(term).code if dtype.is_float() else real(states.bindings, term)
    exponents = when, floats.exponent(x)
    whole, top = floats.quantised(x, states.highest_so_far(*exponents)), states.highest(*exponents)
    is_finite = floats.is_finite_exponent(top, x.type)
    return _Variable(split_words(whole.bits() ^ 1 << 63), 2**64 - 1, floats.unit_of(top, x.type), is_finite)


def _sum(states: Accumulator, when: Value, addend: words.Words, highest: int) -> list[Value]:
    bits = next((bits for bits in (8, 16) if highest < 1 << bits), 32 * len(addend))
    return states.records.add(State("add", when, tuple(addend), bits))


def _length(highest: int) -> int:
    return max(1, -(-highest.bit_length() // 32))


def _comoment(states: Accumulator, when: Value, a: _Variable, b: _Variable) -> Value:
    """n Σab - Σa Σb, which is n² times the covariance of the population, as a Float64."""
    highest = a.highest * b.highest
    products = _sum(states, when, words.multiply(a.words, b.words, _length(highest)), highest)
    sums = [_sum(states, when, each.words, each.highest) for each in (a, b)]
    length = _length(2 * highest * states.rows**2)
    scaled = words.multiply([states.count(when)], products, length)
    return words.to_float(words.subtract(scaled, words.multiply(sums[0], sums[1], length)))


def covariance(states: Accumulator, node: Node, when: Value, *terms: Term) -> Term:
    """`cov`, and `var` and `std`, for which a term is paired with itself."""
    when &= terms[0].valid & terms[-1].valid
    a, b = (_variable(states, node, term, when) for term in (terms[0], terms[-1]))
    rows, ddof = states.count(when), states.bindings.literal(node.option, U32)
    value = _comoment(states, when, a, b) / (rows.cast(F64) * (rows - ddof).cast(F64))
    if units := [each.unit for each in (a, b) if each.unit is not None]:
        value = floats.times_power_of_two(value, sum(units, constant(0, I32)))
    is_number = a.is_finite & b.is_finite
    is_number = is_number | rows.eq(1) if node.op == "cov" else is_number
    value = floats.or_nan(is_number, value.sqrt() if node.op == "std" else value)
    return from_real(node.dtype, value, rows > ddof)


def correlation(states: Accumulator, node: Node, when: Value, left: Term, right: Term) -> Term:
    when &= left.valid & right.valid
    a, b = (_variable(states, node, term, when) for term in (left, right))
    spread = (_comoment(states, when, a, a) * _comoment(states, when, b, b)).sqrt()
    value = floats.or_nan(a.is_finite & b.is_finite & spread.bits().ne(0), _comoment(states, when, a, b) / spread)
    return from_real(node.dtype, value, states.any(when))
