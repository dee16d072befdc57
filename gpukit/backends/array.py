"""Typed arrays on a device."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, Never

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpukit.backends.device import Buffer, Device
from gpukit.backends.discovery import current_device
from gpukit.backends.threads import parallel_map
from gpukit.run import Recorder

_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Array:
    """An array in device memory, made by `to_device`. On CUDA it speaks DLPack."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    backend: str
    _device: Device | None = field(repr=False)
    _buffers: tuple[Buffer, ...] = field(repr=False)  # several if one binding cannot hold it

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no dimensions has no length")
        return self.shape[0]

    def to_numpy(self) -> NDArray[Any]:
        """Download the array."""
        if self._device is None:
            return np.array(self._buffers[0].handle)
        queue = self._device.queue(Recorder())
        parts = [queue.download(buffer, buffer.nbytes) for buffer in self._buffers]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).view(self.dtype).reshape(self.shape)

    def __array__(self, *_: Any, **__: Any) -> Never:
        raise TypeError("an array on a device is never downloaded implicitly; call to_numpy()")

    def __dlpack__(self, **options: Any) -> Any:
        return self._as_cupy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._as_cupy().__dlpack_device__()

    def _as_cupy(self) -> Any:
        if self.backend != "cuda":
            raise BufferError(f"DLPack needs the cuda backend, and this array is on {self.backend}; use to_numpy()")
        from gpukit.backends.cuda import as_cupy

        return as_cupy(self._buffers[0], self.shape, self.dtype)


def to_device(array: ArrayLike) -> Array:
    """Copy an array of numbers or Booleans, of any shape and strides, to the configured backend."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("to_device would lose a masked array's mask; fill it first, or use upload, which keeps nulls")
    host = np.asarray(array)
    if host.dtype.kind not in "biufc":
        raise TypeError(f"to_device takes numbers or Booleans, not dtype {host.dtype}")
    dtype, device = host.dtype.newbyteorder("="), current_device()
    if device is None:
        return Array(host.shape, dtype, "cpu", None, (Buffer(host.astype(dtype), host.nbytes),))
    flat, per_buffer = host.reshape(-1), device.capabilities.max_binding_bytes // dtype.itemsize
    starts = range(0, max(flat.size, 1), per_buffer)
    buffers = tuple(_upload(device, flat[start : start + per_buffer], dtype) for start in starts)
    return Array(host.shape, dtype, device.backend, device, buffers)


def _upload(device: Device, values: NDArray[Any], dtype: np.dtype[Any]) -> Buffer:
    buffer, step = device.allocate(values.nbytes), _BLOCK_BYTES // dtype.itemsize

    def write(start: int) -> None:
        block = values[start : start + step]
        device.write(
            buffer, start * dtype.itemsize, block.nbytes, lambda staging: np.copyto(staging.view(dtype), block)
        )

    parallel_map(write, range(0, values.size, step))
    return buffer
