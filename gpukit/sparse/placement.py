"""Puts a matrix on one device, or splits it by rows over several."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.backends.array import Array, download, store
from gpukit.backends.device import Device
from gpukit.backends.discovery import upload_devices
from gpukit.backends.shares import shares
from gpukit.backends.threads import on_each
from gpukit.run import Recorder, Share, listing
from gpukit.sparse.compressed import Compressed, compress
from gpukit.sparse.formats import Format
from gpukit.sparse.matrix import Matrix


class _SplitMatrix(Matrix):
    """Each device has a block of rows, in a format of its own. Arrays are on the first, and go by way of the host."""

    def __init__(self, host: Compressed, devices: Sequence[Device | None], wanted: Format) -> None:
        self.host, self.owner, self._devices, self._wanted = host, devices[0], devices, wanted
        self.shape, self.dtype, self.nnz = host.shape, host.data.dtype, len(host.data)
        starts = np.searchsorted(host.indptr, [each.start for each in shares(self.nnz, devices)]).tolist()
        spans = [slice(*ends) for ends in pairwise([*starts, host.shape[0]])]
        self._blocks = on_each(lambda at: Matrix(host.rows(spans[at]), devices[at], wanted), range(len(devices)))
        self.backend = listing(each.backend for each in self._blocks)
        self.format = listing(each.format for each in self._blocks)
        self.nbytes = sum(each.nbytes for each in self._blocks)
        self._device_name = listing(each._device_name for each in self._blocks)
        self._reason = f"{len(devices)} blocks of rows; {listing(each._reason for each in self._blocks)}"

    @cached_property
    def T(self) -> Matrix:
        return _SplitMatrix(self.host.transposed(), self._devices, self._wanted._replace(layout=None))

    def _product(
        self,
        recorder: Recorder,
        x: Array | NDArray[Any],
        x_dtype: np.dtype[Any],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> Array | NDArray[Any]:
        if isinstance(x, Array):
            vector = x.to_numpy() if self.owner is None else download(self.owner.queue(recorder), x)
            result = store(self.owner, np.asarray(self._product(recorder, vector, x_dtype, shape, dtype)))
            recorder.bytes_uploaded += result.nbytes if self.owner else 0
            return result

        def multiply(at: int) -> tuple[NDArray[Any], Recorder, Share]:
            block, own, start = self._blocks[at], Recorder(), perf_counter()
            y = np.asarray(block._product(own, x, x_dtype, (block.shape[0], *shape[1:]), dtype))
            return y, own, Share(f"{block._device_name} #{at}", len(y), perf_counter() - start, y.nbytes)

        products, recorders, recorder.shares = zip(*on_each(multiply, range(len(self._blocks))), strict=True)
        recorder.absorb(recorders)
        return np.concatenate(products)


def placed(host: Compressed, devices: Sequence[Device | None], wanted: Format) -> Matrix:
    return Matrix(host, devices[0], wanted) if len(devices) == 1 else _SplitMatrix(host, devices, wanted)


def upload(matrix: Any, *, shape: tuple[int, int] | None = None, format: str = "auto") -> Matrix:
    """Put a sparse matrix on the configured devices, in the format that reads the fewest bytes.

    Args:
        matrix: A SciPy sparse array or matrix, the CSR arrays `(data, indices, indptr)`, or the
            path of a Matrix Market file.
        shape: The numbers of rows and columns, which CSR arrays need.
        format: "auto", a layout ("ell" or "csr"), an encoding of the values ("plain", "dictionary"
            or "constant"), or one of each, as in "csr+plain". All are lossless. The CPU ignores it.

    The matrix is a snapshot: later changes to the source never show. A copy of its CSR arrays stays
    on the host, from which `.T` is built.

    Raises:
        ValueError: The arrays are malformed. The message says where.
        UnsupportedError: The format that was asked for cannot hold this matrix.
    """
    wanted, devices = Format.parse(format), upload_devices()
    return placed(compress(matrix, shape), devices, wanted)
