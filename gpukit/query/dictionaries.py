"""Text on the device is a code into a dictionary. Polars does the work on the dictionary, once."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from gpukit.query.plan import unsupported
from gpukit.query.terms import Bindings, Operand, Term, machine_type, truth
from gpukit.shader.types import U32
from gpukit.shader.values import TRUE, Value
from gpukit.table.arrow import TEXT
from gpukit.table.encoding import Encoding


def mapped(bindings: Bindings, term: Term, dictionary: pl.Series, function: Callable[[pl.Series], pl.Series]) -> Term:
    """Apply a row-wise function to each entry, and to null, and have each row look its outcome up."""
    nullable = term.valid is not TRUE
    outcomes = function(dictionary.extend_constant(None, 1) if nullable or dictionary.is_empty() else dictionary)
    index = term.valid.select(term.code, bindings.literal(len(dictionary), U32)) if nullable else term.code
    if not outcomes.has_nulls():
        valid = TRUE
    elif nullable and not outcomes[:-1].has_nulls():
        valid, index = term.valid, term.code
    else:
        valid = bindings.table(outcomes.is_not_null().to_numpy())(index)
    if isinstance(outcomes.dtype, TEXT):
        entries, positions = _sorted_distinct(outcomes)
        return _text(bindings.table(positions)(index), valid, entries)
    of = machine_type(outcomes.dtype)
    if outcomes.dtype == pl.Boolean:
        return truth(bindings.table(outcomes.fill_null(False).to_numpy())(index), valid)
    physical = outcomes.to_physical()
    if isinstance(physical.dtype, pl.Int128 | pl.UInt128):
        raise unsupported("a function of text", outcomes.dtype)
    values = physical.fill_null(strategy="min").fill_null(0).to_numpy().astype(of.numpy)
    numbers = values[values == values]
    low, high = (numbers.min().item(), numbers.max().item()) if len(numbers) else (0, 0)
    code = bindings.table(values)(index).bitcast(of)
    return Term(code, valid, Encoding(outcomes.dtype), low, high, has_nan=len(numbers) < len(values))


def unified(bindings: Bindings, operands: Sequence[Operand]) -> list[Term]:
    """The same text under one sorted dictionary, so that codes compare as their values do."""
    terms = [bindings.coded(operand) for operand in operands]
    parts = [term.encoding.dictionary for term in terms if term.encoding.dictionary is not None]
    if any(term.dtype != terms[0].dtype for term in terms):
        parts = [part.cast(pl.String) for part in parts]
    entries, positions = _sorted_distinct(pl.concat(parts))
    pieces = np.split(positions, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    return [
        _text(bindings.table(piece)(term.code), term.valid, entries) for term, piece in zip(terms, pieces, strict=True)
    ]


def _sorted_distinct(values: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """The dictionary of some values, and each one's position in it. A null gets position 0."""
    ranks = values.rank("dense").fill_null(0).to_numpy()
    distinct, firsts = np.unique(ranks, return_index=True)
    return values[firsts[distinct > 0]], np.maximum(ranks, 1).astype(np.uint32) - 1


def _text(code: Value, valid: Value, entries: pl.Series) -> Term:
    return Term(code, valid, Encoding(entries.dtype, 0, dictionary=entries), 0, max(len(entries) - 1, 0))
