"""A resident matrix, and its product."""

import os
from functools import cached_property
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from gpukit.backends.array import Array, download, on_cpu, scratch, write
from gpukit.backends.device import Device
from gpukit.backends.threads import parallel_map
from gpukit.run import Recorder
from gpukit.sparse.compressed import MAX_COUNT, Compressed, checked_dtype, operand
from gpukit.sparse.formats import Format, Stored, convert
from gpukit.sparse.vectors import resident_dtype

# The fewest entries that repay handing them to another thread.
_ENTRIES_PER_THREAD = 1 << 17


class Matrix:
    """A sparse matrix on a device, made by `upload` or `from_edges`.

    `A @ x` gives SciPy's answer for one vector or for the columns of a 2-D array. NumPy gives NumPy, a
    Series gives a Series, and a `gpukit.Array` gives another, which stays on the device.

    Attributes:
        shape: The numbers of rows and columns.
        dtype: The values' dtype.
        nnz: The number of stored entries, zeros and duplicates included.
        backend: "cuda", "wgpu", "simulator" or "cpu".
        format: The layout and the encoding of the values, such as "ell+dictionary". On the CPU it is "scipy".
        nbytes: The device memory that it holds.
    """

    __array_ufunc__ = None  # or NumPy would take it for a scalar in `x @ A`

    def __init__(self, host: Compressed, device: Device | None, wanted: Format) -> None:
        self.host, self.owner, self._wanted = host, device, wanted
        self.shape, self.dtype, self.nnz = host.shape, host.data.dtype, len(host.data)
        self.backend, self._device_name = (device.backend, device.name) if device else ("cpu", "CPU (SciPy)")
        if device is None:
            stored = Stored(None, "scipy", "the CPU multiplies blocks of rows with SciPy")
        else:
            stored = convert(queue := device.queue(Recorder()), host, wanted)
            queue.submit()
        self._layout, self.format, self._reason = stored
        self.nbytes = self._layout.nbytes if self._layout else 0

    def __repr__(self) -> str:
        return (
            f"Matrix(shape={self.shape}, dtype={self.dtype}, nnz={self.nnz}, "
            f"format={self.format!r}, backend={self.backend!r})"
        )

    def __getstate__(self) -> object:
        if self.backend != "cpu":
            raise TypeError(f"a matrix on {self.backend} cannot be pickled; pickle its source, and upload that again")
        return super().__getstate__()

    @cached_property
    def T(self) -> "Matrix":
        """The transpose. It is built on first use, and its layout is chosen afresh."""
        return Matrix(self.host.transposed(), self.owner, self._wanted._replace(layout=None))

    def __matmul__(self, x: Array | pl.Series | ArrayLike) -> Any:
        if isinstance(x, Array):
            return self._multiply(x, resident_dtype(x, self.owner, "the matrix"))
        if isinstance(x, pl.Series):
            if self.dtype.kind == "c":
                raise TypeError("a Series cannot hold the complex product; pass x.to_numpy()")
            return pl.Series(x.name, self @ operand(x, "x"))
        if isinstance(x, pl.LazyFrame):
            raise TypeError("x is a LazyFrame; gpukit.to_device makes a vector of a query with one column")
        if not isinstance(x, np.ndarray) and (isinstance(x, Matrix) or _is_scipy_sparse(x)):
            raise TypeError("x must be dense: gpukit does not multiply two sparse matrices")
        host = operand(x, "x")
        return self._multiply(host, checked_dtype(host.dtype, "x"))

    matvec = __matmul__

    def rmatvec(self, x: ArrayLike) -> Any:
        """The product with the conjugate transpose, for `scipy.sparse.linalg.aslinearoperator`."""
        return (self.T @ operand(x, "x").conj()).conj() if self.dtype.kind == "c" else self.T @ x

    rmatmat = rmatvec

    def _multiply(self, x: Array | NDArray[Any], x_dtype: np.dtype[Any]) -> Array | NDArray[Any]:
        rows, columns = self.shape
        if not 1 <= len(x.shape) <= 2 or x.shape[0] != columns:
            raise ValueError(f"x has shape {x.shape}, and a matrix with {columns} columns needs that length")
        shape, dtype, recorder = (rows, *x.shape[1:]), np.promote_types(self.dtype, x_dtype), Recorder()
        y = self._product(recorder, x, x_dtype, shape, dtype)
        recorder.bytes_read = self.nbytes
        recorder.scanned(self.backend, self._device_name, self.format, self._reason, rows)
        recorder.publish()
        return y

    def _product(
        self,
        recorder: Recorder,
        x: Array | NDArray[Any],
        x_dtype: np.dtype[Any],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> Array | NDArray[Any]:
        """Of this shape and dtype, given an `x` that has been checked."""
        if self.owner is not None:
            return self._multiply_on_device(self.owner, recorder, x, x_dtype, shape, dtype)
        start, y = perf_counter(), np.empty(shape, dtype)
        self._multiply_on_cpu(np.ascontiguousarray(x.buffers[0].handle if isinstance(x, Array) else x, dtype), y)
        recorder.timings["kernel"] = perf_counter() - start
        return on_cpu(y) if isinstance(x, Array) else y

    def _multiply_on_device(
        self,
        device: Device,
        recorder: Recorder,
        x: Array | NDArray[Any],
        x_dtype: np.dtype[Any],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> Array | NDArray[Any]:
        if len(shape) == 2 and max(self.shape) * shape[1] > MAX_COUNT:
            raise ValueError(f"x and the product can have at most {MAX_COUNT:,} values; pass fewer vectors at once")
        queue, resident = device.queue(recorder), x
        if self._layout is None or not x.size:
            y = scratch(queue, shape, dtype, zeroed=True)
        else:
            if not isinstance(resident, Array):
                start, resident = perf_counter(), write(scratch(queue, x.shape, x_dtype), device, resident)
                recorder.timings["upload"], recorder.bytes_uploaded = perf_counter() - start, resident.nbytes
            y = self._layout.multiply(queue, resident, dtype)
        if not isinstance(x, Array):
            return download(queue, y)
        queue.submit()
        return y

    def _multiply_on_cpu(self, x: NDArray[Any], y: NDArray[Any]) -> None:
        def multiply_block(block: tuple[slice, Any]) -> None:
            y[block[0]] = block[1] @ x

        parallel_map(multiply_block, self._row_blocks)

    @cached_property
    def _row_blocks(self) -> list[tuple[slice, Any]]:
        """They have equal numbers of entries, and are more than the cores, so that all stay busy."""
        count = min(self.nnz // _ENTRIES_PER_THREAD, 4 * (os.cpu_count() or 1)) + 1
        inner = np.searchsorted(self.host.indptr, np.arange(1, count) * self.nnz // count).tolist()
        blocks = [slice(*ends) for ends in pairwise(sorted({0, *inner, self.shape[0]}))]
        return [(rows, self.host.rows(rows).to_scipy()) for rows in blocks]


def _is_scipy_sparse(x: object) -> bool:
    from scipy.sparse import issparse

    return bool(issparse(x))
