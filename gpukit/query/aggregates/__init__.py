"""Each aggregate as the states that rows update, and the term that finishes them for a bin."""

from collections.abc import Callable

import polars as pl

from gpukit.kernels import floats
from gpukit.query.aggregates import moments, ranked
from gpukit.query.aggregates.accumulator import Accumulator
from gpukit.query.aggregates.reals import from_real, in_unit, unscaled
from gpukit.query.aggregates.sums import real_sum, whole_sum
from gpukit.query.lowering.arithmetic import integer
from gpukit.query.lowering.digits import rising
from gpukit.query.lowering.exact import Exact
from gpukit.query.lowering.terms import Term, is_wide, machine_type, truth
from gpukit.query.plan import Node, unsupported
from gpukit.shader.types import F64
from gpukit.shader.values import FALSE, TRUE, Value, constant
from gpukit.table.arrow import WIDE
from gpukit.table.encoding import Encoding


def _sum(states: Accumulator, node: Node, when: Value, term: Term) -> Term:
    dtype, when = node.dtype, when & term.valid
    if not (term.dtype.is_numeric() or isinstance(term.dtype, pl.Boolean | pl.Duration)):
        raise unsupported(node.op, term.dtype)
    valid = states.any(when) if node.option else TRUE  # in SQL, a sum of nothing is null
    if dtype.is_float():
        return from_real(dtype, real_sum(states, term, when), valid)
    lower, upper, low, high = whole_sum(states, term, when, wraps=not isinstance(dtype, WIDE))
    if upper is not None:
        return Term(lower, valid, Encoding(dtype), low, high, upper=upper)
    return integer(dtype, lower.cast(machine_type(dtype)), valid, low, high)


def _mean(states: Accumulator, node: Node, when: Value, term: Term) -> Term:
    if term.encoding.dictionary is not None:
        raise unsupported(node.op, term.dtype)
    when &= term.valid
    mean = in_unit(states.bindings, real_sum(states, term, when) / states.count(when).cast(F64), term.dtype)
    return from_real(node.dtype, unscaled(states.bindings, mean, term.dtype), states.any(when))


def _extreme(states: Accumulator, node: Node, when: Value, operand: Term) -> Term:
    """States only rise from zero, so a minimum is the maximum of the inverted codes."""
    when &= operand.valid
    flip = Value.__invert__ if node.op == "min" else lambda code: code
    if is_wide(operand):
        excess: Exact = Exact.of(states.bindings, operand) - operand.low
        found = states.highest_words(when, [flip(word) for word in excess.in_words(2 + len(excess.above))])
        highest = excess.from_words([flip(word) for word in found], excess.low, excess.high)
        return (highest + int(operand.low)).term(node.dtype, states.any(when))
    term = rising(states.bindings, operand)
    of = term.code.type
    if of.kind != "f":
        has_room = when is not FALSE and 0 < term.bits < 32  # for a key that is never zero, which spares a count
        step = int(has_room and node.op == "max")
        mark = states.highest(when, flip(term.code) + step)
        states.never_zero = mark if has_room and when is TRUE else states.never_zero
        valid = mark.ne(0) if has_room and when is not TRUE else states.any(when)
        code = mark.max(1) - 1 if step else flip(mark)
        return term._replace(code=valid.select(code, 0), valid=valid, bits=0)
    # Both zero and all ones come back as NaN: the first loses to any number, the second wins.
    key = flip(floats.rank(term.code))
    key = floats.is_nan(term.code).select(constant(-1 if node.option else 0, key.type), key)
    return term._replace(code=floats.from_rank(flip(states.highest(when, key)), of), valid=states.any(when), bits=0)


def _first_or_last(states: Accumulator, node: Node, when: Value, term: Term) -> Term:
    row, found = states.row(
        when & term.valid if node.op.endswith("non_null") else when, last=node.op.startswith("last")
    )
    value = states.at_row(row, term)
    return value._replace(valid=value.valid & found)


def _any_or_all(states: Accumulator, node: Node, when: Value, term: Term) -> Term:
    """One true decides `any`, and one false `all`. Failing that, a null that is not ignored leaves it open."""
    if term.dtype != pl.Boolean:
        raise unsupported(node.op, term.dtype)
    is_any, ignores_nulls, code = node.op == "any", node.option, states.bindings.plain(term).code
    decided = states.any(when & term.valid & (code if is_any else ~code))
    return truth(decided if is_any else ~decided, TRUE if ignores_nulls else decided | ~states.any(when & ~term.valid))


def _has_nulls(states: Accumulator, _: Node, when: Value, term: Term) -> Term:
    return truth(states.any(when & ~term.valid))


def _count(states: Accumulator, node: Node, when: Value, *terms: Term) -> Term:
    if node.op != "len":
        when &= terms[0].valid if node.op == "count" else ~terms[0].valid
    return states.counted(node.dtype, states.count(when))


# Each takes the accumulator, the node, the condition that picks its rows, and its operands.
_DEFINITIONS: dict[str, Callable[..., Term | ranked.Lists]] = {
    "len count null_count": _count,
    "has_nulls": _has_nulls,
    "sum": _sum,
    "mean": _mean,
    "min max": _extreme,
    "first last first_non_null last_non_null": _first_or_last,
    "any all": _any_or_all,
    "var std cov": moments.covariance,
    "corr": moments.correlation,
    "quantile": ranked.quantile,
    "n_unique": ranked.n_unique,
    "top_k": ranked.top_k,
}
AGGREGATES = {op: function for ops, function in _DEFINITIONS.items() for op in ops.split()}
