"""Picks the narrowest encoding for some values, and says how a kernel encodes and checks a row."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.kernels import floats
from gpukit.kernels.project import Output
from gpukit.kernels.rows import plane
from gpukit.shader.types import F32, F64, I64, U64, UNSIGNED
from gpukit.shader.values import FALSE, Value, bit_pattern, constant, parameter, read
from gpukit.table.encoding import Encoding, narrowest

MAX_DIGITS = 15
# Below this, adding a half to a Float64 is exact.
_MAX_SCALED = 2.0**51


@dataclass(frozen=True)
class Narrowing:
    """An encoding, and the kernel code that applies it to the plane "raw"."""

    encoding: Encoding
    raw: np.dtype[Any]
    bits: int
    code: Value
    is_odd: Value = FALSE  # the value is NaN, or does not come back from its code to the bit
    literals: dict[str, int] = field(default_factory=dict)

    def kernel_code(self, valid: Value) -> tuple[Output, tuple[Value, ...]]:
        """What to write, and measures whose maxima are the highest value, the lowest and an odd one."""
        raw = _raw(self.raw)
        if self.raw.kind == "f":
            order, ordered = floats.rank(raw), valid & ~floats.is_nan(raw)
        else:
            order, ordered = raw ^ _sign_bit(self.raw), valid
        measures = ordered.select(order, 0), ordered.select(~order, 0), (valid & self.is_odd).select(raw.bits(), 0)
        return Output(valid.select(self.code, 0), self.bits), measures

    def witnesses(self, highest: int, inverted_lowest: int, odd: int) -> NDArray[Any]:
        """The values behind the maxima of the measures."""
        unsigned, lowest = f"u{self.raw.itemsize}", ~inverted_lowest % 2 ** (8 * self.raw.itemsize)
        ends = np.array([lowest, highest] if highest or inverted_lowest else [], unsigned)
        if self.raw.kind != "f":
            return (ends ^ _sign_bit(self.raw)).view(self.raw)
        of = _raw(self.raw).type
        bits = [floats.from_rank(constant(end, UNSIGNED[of.bits]), of).attribute for end in ends]
        return np.array([*bits, odd] if odd else bits, unsigned).view(self.raw)

    def bounds(self, values: NDArray[Any]) -> tuple[Any, Any] | None:
        """The bounds that a `Column` keeps, or none if this encoding cannot hold the values."""
        offset = self.encoding.offset
        if offset is None:
            return _ends(values[~np.isnan(values)])
        whole = _scaled(values, self.encoding.digits) if self.raw.kind == "f" else values
        if whole is None:
            return None
        low, high = _ends(whole, offset)
        return (low, high) if offset <= low and high - offset < 1 << self.bits else None


def for_range(raw: np.dtype[Any], low: int, high: int) -> tuple[int, int] | None:
    """The bits and the offset for whole numbers. Floats have none unless scaling them is exact and narrower."""
    if raw.kind == "b":
        return 1, 0
    if raw.kind == "f" and max(-low, high) >= _MAX_SCALED:
        return None
    bits, offset = narrowest(low, high)
    if raw.kind == "f":
        return (bits, offset) if bits < 8 * raw.itemsize else None
    limits = np.iinfo(raw)
    return bits, offset and min(max(offset, limits.min), limits.max + 1 - (1 << bits))


def for_values(dtype: pl.DataType, values: NDArray[Any], *, may_scale: bool) -> Narrowing:
    """Floats become scaled integers if those are narrower and exact."""
    raw = _raw(values.dtype)
    if values.dtype.kind != "f" and (found := for_range(values.dtype, *_ends(values))):
        bits, offset = found
        code = (raw - parameter("offset", raw.type)).cast(UNSIGNED[max(bits, 32)])
        return Narrowing(
            Encoding(dtype, offset), values.dtype, bits, code, literals={"offset": bit_pattern(offset, raw.type)}
        )
    for digits in range(MAX_DIGITS + 1 if may_scale else 0):
        if (whole := _scaled(values, digits)) is not None:
            if not (found := for_range(values.dtype, *_ends(whole))):
                break
            (bits, offset), scale = found, parameter("scale", F64)
            rounded = (raw.cast(F64) * scale + constant(0.5, F64)).floor()
            is_odd = (rounded / scale).cast(raw.type).bits().ne(raw.bits()) | floats.is_nan(raw)
            code = (rounded.cast(I64) - parameter("offset", I64)).cast(UNSIGNED[32])
            literals = {"scale": bit_pattern(10**digits, F64), "offset": bit_pattern(offset, U64)}
            return Narrowing(Encoding(dtype, offset, digits), values.dtype, bits, code, is_odd, literals)
    return Narrowing(Encoding(dtype), values.dtype, raw.type.bits, raw.bits(), floats.is_nan(raw))


def for_dictionary(dictionary: pl.Series, raw: np.dtype[Any]) -> Narrowing:
    """Polars' own codes become positions in the dictionary, by way of the buffer "positions"."""
    code = read("positions", _raw(raw).min(parameter("last_code")))[0]
    bits, _ = narrowest(0, max(len(dictionary) - 1, 0))
    return Narrowing(Encoding(dictionary.dtype, 0, dictionary=dictionary), raw, bits, code)


def _raw(dtype: np.dtype[Any]) -> Value:
    entry = plane("raw", 8 * dtype.itemsize)
    return entry.bitcast(F64 if dtype.itemsize == 8 else F32) if dtype.kind == "f" else entry


def _sign_bit(dtype: np.dtype[Any]) -> int:
    return 1 << 8 * dtype.itemsize - 1 if dtype.kind == "i" else 0


def _ends(values: NDArray[Any], default: int = 0) -> tuple[Any, Any]:
    return (values.min().item(), values.max().item()) if len(values) else (default, default)


def _scaled(values: NDArray[Any], digits: int) -> NDArray[np.int64] | None:
    """`values * 10**digits` as whole numbers, provided that they divide back to the same bits."""
    scale, bits = float(10**digits), f"u{values.itemsize}"
    with np.errstate(all="ignore"):
        whole = np.floor(values.astype(np.float64) * scale + 0.5)
        comes_back = ((whole / scale).astype(values.dtype).view(bits) == values.view(bits)) & (abs(whole) < _MAX_SCALED)
    return whole.astype(np.int64) if comes_back.all() else None
