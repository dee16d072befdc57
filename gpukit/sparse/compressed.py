"""A checked copy of a matrix's CSR arrays on the host, from any of the forms that `upload` takes.

Duplicates and stored zeros are kept, since both show in SciPy's products.
"""

import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.backends.threads import parallel_map
from gpukit.table.dense import dense

# Kernels count rows, columns and entries in 32 bits, with a sign.
MAX_COUNT = 2**31 - 1
# Items that a thread takes at once: few enough to stay in its cache from one pass to the next.
_BLOCK = 1 << 19


@dataclass(frozen=True, eq=False)
class Compressed:
    shape: tuple[int, int]
    data: NDArray[Any]
    indices: NDArray[np.int32]
    indptr: NDArray[np.int32]

    def rows(self, rows: slice) -> "Compressed":
        """A view of some."""
        start, stop, _ = rows.indices(self.shape[0])
        first, last = self.indptr[start], self.indptr[stop]
        entries, shape = slice(first, last), (stop - start, self.shape[1])
        return Compressed(shape, self.data[entries], self.indices[entries], self.indptr[start : stop + 1] - first)

    def to_scipy(self) -> Any:
        """A view. SciPy's constructor would copy the arrays."""
        from scipy.sparse import csr_array

        view = csr_array(self.shape, dtype=self.data.dtype)
        view.data, view.indices, view.indptr = self.data, self.indices, self.indptr
        return view

    def transposed(self) -> "Compressed":
        by_columns = self.to_scipy().tocsc()
        return Compressed(self.shape[::-1], by_columns.data, by_columns.indices, by_columns.indptr)


def in_blocks[T](work: Callable[[slice], T], count: int) -> list[T]:
    """Run `work` on all cores, for slices that cover `count` items. All but the last hold a multiple of 32."""
    return parallel_map(work, [slice(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK)])


def operand(data: Any, name: str) -> NDArray[Any]:
    if isinstance(array := dense(data, name), np.ma.MaskedArray):
        raise TypeError(f"the mask of {name} would be lost; fill it first")
    return np.asarray(array)


def checked_dtype(dtype: np.dtype[Any], name: str) -> np.dtype[Any]:
    """The dtype in which SciPy computes with these values."""
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise TypeError(f"{name} must hold Booleans, or numbers of at most 64 bits a part, not dtype {dtype}")
    return np.dtype("f4" if dtype.char == "e" else f"{dtype.kind}{dtype.itemsize}")


def compress(matrix: Any, shape: Any) -> Compressed:
    from scipy import sparse

    from gpukit.sparse import market

    if isinstance(matrix, tuple):
        if len(matrix) != 3 or shape is None:
            raise ValueError("CSR arrays are given as upload((data, indices, indptr), shape=(rows, columns))")
        data, indices, indptr = map(operand, matrix, ("data", "indices", "indptr"))
        return _from_csr(_checked_shape(shape), data, indices, indptr)
    if isinstance(matrix, str | os.PathLike):
        matrix = market.read(matrix)
    if not sparse.issparse(matrix):
        raise TypeError(
            "upload takes a SciPy sparse array or matrix, the tuple (data, indices, indptr), "
            f"or the path of a Matrix Market file, not {type(matrix).__name__}"
        )
    if shape is not None and _checked_shape(shape) != matrix.shape:
        raise ValueError(f"shape is {shape}, but the matrix has shape {matrix.shape}")
    shape = _checked_shape(matrix.shape)
    match matrix.format:
        case "csc":
            return _from_csr(shape[::-1], matrix.data, matrix.indices, matrix.indptr, "column", "row").transposed()
        case "coo":
            return from_coordinates(shape, matrix.data, *matrix.coords)
        case "dia":  # SciPy's conversion drops zeros, so convert the values' positions instead
            positions = np.arange(1, matrix.data.size + 1).reshape(matrix.data.shape)
            rows = sparse.dia_array((positions, matrix.offsets), shape=shape).tocsr()
            return _from_csr(shape, matrix.data.ravel()[rows.data - 1], rows.indices, rows.indptr)
        case "bsr":  # its conversion trusts the arrays
            matrix = matrix.copy()
            matrix.check_format(full_check=True)
    rows = matrix.tocsr()
    return _from_csr(shape, rows.data, rows.indices, rows.indptr)


def from_coordinates(shape: tuple[int, int], data: NDArray[Any], row: NDArray[Any], column: NDArray[Any]) -> Compressed:
    """SciPy's conversion would add up duplicates, so it gets a matrix in which each entry has a column to itself."""
    if not len(data) == len(row) == len(column):
        raise ValueError(f"there are {len(data)} values, {len(row)} row indices and {len(column)} column indices")
    apart = _from_csr((len(data), shape[0]), data, row, np.arange(len(data) + 1), "entry", "row").transposed()
    return Compressed(shape, apart.data, _checked_indices(column, shape[1], "column")[apart.indices], apart.indptr)


def _checked_shape(shape: Any) -> tuple[int, int]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be a pair of integers, not {shape!r}") from None
    if len(sizes) != 2 or not all(0 <= size <= MAX_COUNT for size in sizes):
        raise ValueError(f"a matrix has two dimensions, each from 0 to {MAX_COUNT:,}, and this has shape {sizes}")
    return sizes


def _from_csr(
    shape: tuple[int, int],
    data: NDArray[Any],
    indices: NDArray[Any],
    indptr: NDArray[Any],
    major: str = "row",
    minor: str = "column",
) -> Compressed:
    for name, array in (("data", data), ("indices", indices), ("indptr", indptr)):
        if array.ndim != 1:
            raise ValueError(f"{name} must have one dimension, not shape {array.shape}")
        if array is not data and array.size and array.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold integers, not dtype {array.dtype}")
    if len(indptr) != shape[0] + 1:
        raise ValueError(f"indptr has length {len(indptr)}, and {shape[0]} {major}s need {shape[0] + 1}")
    if len(indices) != len(data):
        raise ValueError(f"indices has length {len(indices)}, and data has {len(data)} values")
    if indptr[0] != 0 or indptr[-1] != len(data):
        raise ValueError(
            f"indptr runs from {indptr[0]} to {indptr[-1]}, and must run from 0 to {len(data)}, the length of indices"
        )
    if len(data) > MAX_COUNT:
        raise ValueError(f"a matrix can have at most {MAX_COUNT:,} entries, and this has {len(data):,}")

    def check_rise(block: slice) -> None:
        span = indptr[block.start : block.stop + 1]
        if (falls := span[1:] < span[:-1]).any():
            at = block.start + falls.argmax()
            raise ValueError(f"indptr decreases at {major} {at}, from {indptr[at]} to {indptr[at + 1]}")

    starts = _copy(indptr, np.dtype(np.int32), check_rise)
    values = _copy(data, checked_dtype(data.dtype, "a matrix"), lambda _: None)
    return Compressed(shape, values, _checked_indices(indices, shape[1], minor), starts)


def _checked_indices(indices: NDArray[Any], count: int, axis: str) -> NDArray[np.int32]:
    def check_range(block: slice) -> None:
        span = indices[block]
        if span.min() < 0 or span.max() >= count:
            at = block.start + ((span < 0) | (span >= count)).argmax()
            raise ValueError(f"{axis} index {indices[at]} of entry {at} is out of range for {count} {axis}s")

    return _copy(indices, np.dtype(np.int32), check_range)


def _copy(array: NDArray[Any], dtype: np.dtype[Any], check: Callable[[slice], None]) -> NDArray[Any]:
    copy = np.empty(len(array), dtype)

    def copy_block(block: slice) -> None:
        check(block)
        copy[block] = array[block]

    in_blocks(copy_block, len(array))
    return copy
