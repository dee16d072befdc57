"""Functions of operands that have few values: Polars evaluates each value once, and rows look theirs up.

This is how text, calendars and whatever else has no kernel code run on the device.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.errors import UnsupportedError
from gpukit.kernels.arithmetic import wrap
from gpukit.query import host
from gpukit.query.host.functions import options_of
from gpukit.query.lowering import dictionaries
from gpukit.query.lowering.terms import Bindings, Literal, Term, every_value, is_wide, machine_type, truth
from gpukit.query.plan import Node
from gpukit.shader.types import U32
from gpukit.shader.values import TRUE, Value
from gpukit.table.arrow import TEXT, to_series
from gpukit.table.encoding import Encoding

# Every day from year 1 to 9999 fits, since tables use those for "always" and "never".
MAX_ENTRIES = 1 << 22
# A table of so many entries is always worth making; a larger one only for as many rows.
FEW_ENTRIES = 1 << 16
# To find the entries that fail, by halving. Each takes about 0.2 ms.
_MAX_TRIALS = 128
_LENIENT = {"strict": False, "non_existent": "null"}
_TAKE_AMBIGUOUS = ("str.strptime", "dt.replace_time_zone")

type Argument = pl.Series | Literal


@dataclass(frozen=True, eq=False)
class Domain:
    """The entries that rows can have. Every row has some index, even one past the end of the table."""

    index: Value
    valid: Value  # no operand is null
    index_if_valid: Value  # cheaper than `index`
    nulls: NDArray[np.bool_]  # the entries in which an operand is null


class Tabulated(NamedTuple):
    """A value for each entry of a domain."""

    domain: Domain
    values: pl.Series


def entries(bindings: Bindings, index: Value, valid: Value, values: pl.Series) -> Tabulated:
    """An operand that, where it is valid, is one of some values."""
    own = index
    if valid is not TRUE:
        index, values = valid.select(index, bindings.literal(len(values), U32)), values.extend_constant(None, 1)
    if len(values) < 2:  # Polars takes a column of one row for a scalar, and divides it differently
        values = values.extend_constant(None, 1 - len(values)).new_from_index(0, 2)
    return Tabulated(Domain(index, valid, own, values.is_null().to_numpy()), values)


def size_of(term: Term) -> float:
    """How many values it may have."""
    is_countable = term.encoding.offset is not None or not (term.dtype.is_float() or is_wide(term))
    return int(term.high - term.low + 1) if is_countable else np.inf


def enumerated(bindings: Bindings, operand: Term) -> Tabulated:
    """Every value within a term's bounds."""
    if operand.encoding.dictionary is not None:
        return entries(bindings, operand.code, operand.valid, operand.encoding.dictionary)
    term = bindings.coded(operand)
    first, count = term.low - (term.encoding.offset or 0), term.high - term.low + 1
    index = (term.code.cast(U32) - bindings.literal(first, U32)).min(bindings.literal(count - 1, U32))
    return entries(bindings, index, term.valid, to_series(term.dtype, every_value(term.encoding, term.low, count)))


def combined(bindings: Bindings, parts: Sequence[Tabulated]) -> list[Tabulated]:
    """The same operands on one domain, which has every combination of their entries."""
    sizes = {part.domain: len(part.values) for part in parts}
    if len(sizes) == 1:
        return list(parts)
    digits = dict(zip(sizes, np.unravel_index(np.arange(prod(sizes.values())), tuple(sizes.values())), strict=True))
    first, *others = sizes
    index, valid, own = first.index, first.valid, first.index_if_valid
    for other in others:
        radix = bindings.literal(sizes[other], U32)
        index, valid, own = index * radix + other.index, valid & other.valid, own * radix + other.index_if_valid
    domain = Domain(index, valid, own, np.logical_or.reduce([each.nulls[at] for each, at in digits.items()]))
    return [Tabulated(domain, part.values[digits[part.domain]]) for part in parts]


def applied(bindings: Bindings, node: Node, operands: Sequence[Tabulated | Literal]) -> tuple[Tabulated, Value | None]:
    """A function of operands on one domain, and the condition under which Polars may raise, if any."""
    domain = next(each.domain for each in operands if isinstance(each, Tabulated))
    arguments = [each.values if isinstance(each, Tabulated) else each for each in operands]
    try:
        return Tabulated(domain, host.evaluate(node, arguments)), None
    except host.FailedError:
        host.evaluate(node, _sliced(arguments, range(0)))  # it must not fail whatever the values
    values, failed = _leniently(node, arguments) or _by_halving(node, arguments, len(domain.nulls))
    return Tabulated(domain, values), bindings.table(failed)(domain.index)


def _leniently(node: Node, arguments: list[Argument]) -> tuple[pl.Series, NDArray[np.bool_]] | None:
    """With the options under which a failure is null, if it has such."""
    first = arguments[0]
    if node.op == "cast":
        lenient = node._replace(option="null")
    elif node.op in _TAKE_AMBIGUOUS or node.op == "str.to_integer":
        lenient = node._replace(option=tuple(_LENIENT.get(*option) for option in options_of(node).items()))
    else:
        return None
    if node.op in _TAKE_AMBIGUOUS and isinstance(rule := arguments[-1], Literal) and rule.value == "raise":
        arguments = [first, rule._replace(value="null")]
    try:
        values = host.evaluate(lenient, arguments)
    except host.FailedError:
        return None
    return (values, (values.is_null() & first.is_not_null()).to_numpy()) if isinstance(first, pl.Series) else None


def _by_halving(node: Node, arguments: list[Argument], size: int) -> tuple[pl.Series, NDArray[np.bool_]]:
    """Entries that are still in doubt when the trials run out count as failed."""
    found: dict[int, pl.Series] = {}
    pending, failed = deque([range(size)]), np.ones(size, bool)
    for _ in range(_MAX_TRIALS):
        if not pending:
            break
        part = pending.popleft()
        try:
            found[part.start] = host.evaluate(node, _sliced(arguments, part))
            failed[part.start : part.stop] = False
        except host.FailedError:
            pending += [part[: len(part) // 2], part[len(part) // 2 :]] if len(part) > 1 else []
    values = pl.concat([pl.Series("out", [None], node.dtype), *(found[start] for start in sorted(found))])
    return values[np.where(failed, 0, np.cumsum(~failed))], failed


def _sliced(arguments: list[Argument], part: range) -> list[Argument]:
    return [each.slice(part.start, len(part)) if isinstance(each, pl.Series) else each for each in arguments]


def looked_up(bindings: Bindings, tabulated: Tabulated, *, as_codes: bool = False) -> Term:
    """Each row's value. Text is a code into the sorted distinct values, and so is anything `as_codes`."""
    domain, values = tabulated
    nulls, index = values.is_null().to_numpy(), domain.index
    if np.array_equal(nulls, domain.nulls):
        valid, index = domain.valid, domain.index_if_valid
    else:
        valid = bindings.table(~nulls)(index) if nulls.any() else TRUE
    if as_codes or isinstance(values.dtype, TEXT):
        dictionary, positions = dictionaries.sorted_distinct(values)
        return dictionaries.coded(bindings.table(positions)(index), valid, dictionary)
    of = machine_type(values.dtype)
    if values.dtype == pl.Boolean:
        return truth(bindings.table(values.fill_null(False).to_numpy())(index), valid)
    physical = values.to_physical()
    if isinstance(physical.dtype, pl.Int128 | pl.UInt128):
        physical = physical.cast(pl.Int64, strict=False)
        if physical.null_count() > values.null_count():
            raise UnsupportedError(f"a looked-up {values.dtype.base_type()} may need more than 64 bits")
    numbers = physical.fill_null(strategy="min").fill_null(0).to_numpy()
    ordered = numbers[numbers == numbers]
    low, high = (ordered.min().item(), ordered.max().item()) if len(ordered) else (0, 0)
    code, bits = bindings.table(numbers)(index).bitcast(of), 8 * numbers.itemsize
    return Term(wrap(code, bits), valid, Encoding(values.dtype), low, high, has_nan=len(ordered) < len(numbers))
