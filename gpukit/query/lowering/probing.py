"""How a row finds its bin in a lookup, as kernel code.

A lookup is the result of a `binned` query. Beside the outputs, it has a column with no memory for
each key, which tells how the keys were numbered, and either `USED` or, if they were hashed, `CELLS`.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import polars as pl

from gpukit.backends.device import Buffer
from gpukit.query.lowering.digits import Digit, as_term, digit, distinct, mixed_radix
from gpukit.query.lowering.terms import Bindings, Operand, Term, truth
from gpukit.query.plan import Lookup, Node
from gpukit.shader.types import BOOL, U32, U64
from gpukit.shader.values import TRUE, Value
from gpukit.table.encoding import Encoding
from gpukit.table.table import Column, Table

# No output has such a name: those of a lookup are numbers.
USED, CELLS = "used", "cells"


class RepeatedKeysError(Exception):
    """Up to `most` rows of a join's lookup share their keys, so the join must be planned anew."""

    def __init__(self, most: int, lookup: Lookup | None = None) -> None:
        self.most, self.lookup = most, lookup


def comparable(bindings: Bindings, key: Term) -> Term:
    """A lookup's key, in a form that another table's values can be put in."""
    return bindings.plain(key) if key.dtype.is_float() else distinct(bindings, key)


def key_columns(keys: Sequence[Term]) -> dict[str, Column]:
    return {
        f"key{at}": Column(key.encoding, 0, key.low, key.high, key.has_nan, (), None if key.valid is TRUE else ())
        for at, key in enumerate(keys)
    }


def words(buffers: tuple[Buffer, ...]) -> Column:
    return Column(Encoding(pl.UInt32()), 32, 0, 2**32 - 1, False, buffers, None)


def numbered(bindings: Bindings, keys: Sequence[Operand], likes: Sequence[Any]) -> tuple[list[Digit], Value]:
    """A row's keys as the lookup's digits, and whether the lookup could have those."""
    recoded = [_recoded(bindings, as_term(bindings, key), like) for key, like in zip(keys, likes, strict=True)]
    return [digit(bindings, term) for term, _ in recoded], reduce(Value.__and__, (each for _, each in recoded), TRUE)


def _recoded(bindings: Bindings, key: Term, like: Column) -> tuple[Term, Value]:
    term, is_known = (bindings.plain(key), TRUE) if key.dtype.is_float() else _counted_from(bindings, key, like)
    if like.validity is None:
        return term._replace(valid=TRUE), key.valid & is_known
    return term._replace(valid=bindings.literal(True, BOOL) if key.valid is TRUE else key.valid), ~key.valid | is_known


def _counted_from(bindings: Bindings, key: Term, like: Column) -> tuple[Term, Value]:
    """The key with the lookup's lowest as its offset, and whether it is within the lookup's bounds."""
    term = bindings.coded(key)
    code, offset, own, theirs = term.code, term.encoding.offset or 0, term.encoding.dictionary, like.encoding.dictionary
    if own is not None and theirs is not None and own is not theirs:
        places = pl.int_range(1, len(theirs) + 1, dtype=pl.UInt32, eager=True)
        found = own.cast(pl.String).replace_strict(theirs.cast(pl.String), places, default=0, return_dtype=pl.UInt32)
        code, offset = bindings.table(found.to_numpy().astype(np.min_scalar_type(len(theirs))))(code), -1
    low, high = int(like.low), int(like.high)
    first, last = max(low - offset, 0), min(high - offset, 2**code.type.bits - 1)
    distance, of = code - bindings.literal(first, code.type), U32 if high - low < 2**32 else U64
    is_known = (distance <= bindings.literal(last - first, code.type)) & bindings.literal(first <= last, BOOL)
    code = distance.cast(of) + bindings.literal(first + offset - low, of)
    return Term(code, key.valid, Encoding(pl.Int64(), low), low, high), is_known


def _column(table: Table, name: str) -> Column:
    column = table.columns[name]
    assert isinstance(column, Column)
    return column


def _dense_slot(bindings: Bindings, node: Node, table: Table, *operands: Operand) -> Term:
    """Rows that are filtered out all read the first bin, which costs next to nothing."""
    prefix, keys, guards = node.option, operands[: len(node.args)], operands[len(node.args) :]
    digits, is_known = numbered(bindings, keys, [table.columns[f"{prefix}key{at}"] for at in range(len(keys))])
    is_known = reduce(Value.__and__, map(bindings.holds, guards), is_known)
    bin_ = is_known.select(mixed_radix([bindings.literal(each.radix, U32) for each in digits], digits), 0)
    is_used = bindings.column(prefix + USED, _column(table, prefix + USED), bin_).code.ne(0)
    return Term(bin_, is_known & is_used, Encoding(node.dtype), 0, 2**32 - 1)


def _hashed_slot(bindings: Bindings, node: Node, table: Table) -> Term:
    term = bindings.column(node.option, _column(table, node.option))
    return term._replace(code=term.code.max(1) - 1, valid=term.code.ne(0))


def _looked_up(bindings: Bindings, node: Node, table: Table, slot: Term) -> Term:
    """A row with no slot gets some value."""
    return bindings.column(node.option, _column(table, node.option), slot.code)


def _valid_if(bindings: Bindings, _node: Node, _table: Table, operand: Operand, condition: Operand) -> Term:
    term = as_term(bindings, operand)
    return term._replace(valid=term.valid & bindings.holds(condition))


def _joined(*_: object) -> Term:
    """A left join's filter. It keeps every row, and the join in the plan even if nothing is looked up."""
    return truth(TRUE)


OPERATIONS: dict[str, Callable[..., Term]] = {
    "dense_slot": _dense_slot,
    "hashed_slot": _hashed_slot,
    "joined": _joined,
    "looked_up": _looked_up,
    "valid_if": _valid_if,
}
