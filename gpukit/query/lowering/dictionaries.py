"""Text on the device is a code into a dictionary."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.query.lowering.terms import Bindings, Literal, Operand, Term
from gpukit.shader.types import U32
from gpukit.shader.values import Value
from gpukit.table.encoding import Encoding


def unified(bindings: Bindings, operands: Sequence[Operand]) -> list[Term]:
    """The same text under one sorted dictionary, so that codes compare as their values do."""
    terms = [bindings.coded(operand) for operand in operands]
    parts = [term.encoding.dictionary for term in terms if term.encoding.dictionary is not None]
    if any(term.dtype != terms[0].dtype for term in terms):
        parts = [part.cast(pl.String) for part in parts]
    dictionary, positions = sorted_distinct(pl.concat(parts))
    pieces = np.split(positions, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    codes = (
        bindings.literal(piece.sum(), U32) if isinstance(operand, Literal) else bindings.table(piece)(term.code)
        for operand, term, piece in zip(operands, terms, pieces, strict=True)
    )
    return [coded(code, term.valid, dictionary) for code, term in zip(codes, terms, strict=True)]


def sorted_distinct(values: pl.Series) -> tuple[pl.Series, NDArray[Any]]:
    """The dictionary of some values, and each one's position in it. A null gets position 0."""
    ranks = values.rank("dense").fill_null(0).to_numpy()
    firsts = np.empty(int(ranks.max(initial=0)) + 1, np.uint32)
    firsts[ranks] = np.arange(len(ranks))
    return values[firsts[1:]], (np.maximum(ranks, 1) - 1).astype(np.min_scalar_type(len(values)))


def coded(code: Value, valid: Value, dictionary: pl.Series) -> Term:
    return Term(code, valid, Encoding(dictionary.dtype, 0, dictionary=dictionary), 0, max(len(dictionary) - 1, 0))
