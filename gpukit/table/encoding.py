"""How the integers that kernels handle stand for values."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from gpukit.table.arrow import PHYSICAL


@dataclass(frozen=True, eq=False, slots=True)
class Encoding:
    """With no `offset`, a code is the physical value itself.

    Otherwise it is unsigned, and `code + offset` is a whole number: the physical value, a
    float times `10**digits`, or a position in the `dictionary`.
    """

    dtype: pl.DataType
    offset: int | None = None
    digits: int = 0
    dictionary: pl.Series | None = None  # distinct values, none of them null

    def physical(self, whole: Any) -> Any:
        """The physical values that whole numbers stand for."""
        if not self.dtype.is_float():
            return whole
        return PHYSICAL[type(self.dtype)].type(whole / float(10**self.digits))


def narrowest(low: int, high: int) -> tuple[int, int]:
    """The fewest bits that hold whole numbers from `low` to `high`, and the offset to use.

    The offset is zero where that costs no width, since kernels then have nothing to add.
    Otherwise it leaves as much room below the numbers as above.
    """
    bits = next(bits for bits in (8, 16, 32, 64) if high - low < 1 << bits)
    return bits, 0 if low >= 0 and high < 1 << bits else low - ((1 << bits) - 1 - (high - low)) // 2
