"""Numbers each combination of group keys, when their ranges are small enough to enumerate."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.errors import UnsupportedError
from gpukit.query.terms import Bindings, Literal, Operand
from gpukit.shader.types import U32
from gpukit.shader.values import TRUE, Value, constant
from gpukit.table.arrow import bitmap
from gpukit.table.encoding import Encoding


@dataclass(frozen=True)
class _Digit:
    """One key's place in the number. Null, if it can occur, is the value after the highest."""

    encoding: Encoding
    first_code: int
    values: int
    radix: int

    def decode(self, digits: NDArray[Any]) -> pl.Series:
        validity = bitmap(digits != self.values) if self.radix > self.values else None
        return self.encoding.decode(digits + np.uint64(self.first_code) if self.first_code else digits, validity)


class DenseKeys:
    """`bin` is a row's keys read as a mixed-radix number below `count`."""

    def __init__(self, bindings: Bindings, keys: Sequence[Operand]) -> None:
        self._digits: list[_Digit] = []
        self.bin: Value = constant(0)
        for key in keys:
            if key.dtype.is_float() and (isinstance(key, Literal) or key.encoding.offset is None):
                raise UnsupportedError("a float key has no bounded range of values")
            term = bindings.coded(key)
            first_code, values = term.low - (term.encoding.offset or 0), term.high - term.low + 1
            digit = term.code.cast(U32) - (bindings.literal(first_code, U32) if first_code else 0)
            radix = values + (term.valid is not TRUE)
            if term.valid is not TRUE:
                digit = term.valid.select(digit, bindings.literal(values, U32))
            self.bin = self.bin * bindings.literal(radix, U32) + digit if self._digits else digit
            self._digits.append(_Digit(term.encoding, first_code, values, radix))
        self.count = prod(digit.radix for digit in self._digits)

    def decode(self, bins: NDArray[Any]) -> list[pl.Series]:
        columns = []
        for digit in self._digits[:0:-1]:
            higher = bins // digit.radix
            columns.append(digit.decode(bins - higher * digit.radix))
            bins = higher
        return [digit.decode(bins) for digit in self._digits[:1]] + columns[::-1]
