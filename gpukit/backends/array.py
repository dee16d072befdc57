"""Typed arrays on a device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Never

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpukit.backends.device import Buffer, Device, Queue
from gpukit.backends.discovery import current_device
from gpukit.backends.threads import parallel_map
from gpukit.run import Recorder

_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Array:
    """An array in device memory, made by `to_device` or by `gpukit.sparse`. On CUDA it speaks DLPack."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    backend: str
    owner: Device | None = field(repr=False)  # none on the CPU, where the one buffer holds a NumPy array
    buffers: tuple[Buffer, ...] = field(repr=False)  # several if one binding cannot hold it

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
        if self.owner is None:
            return np.array(self.buffers[0].handle)
        return download(self.owner.queue(Recorder()), self)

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

        return as_cupy(self.buffers[0], self.shape, self.dtype)


def to_device(array: ArrayLike) -> Array:
    """Copy an array of numbers or Booleans, of any shape and strides, to the configured backend."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("to_device would lose a masked array's mask; fill it first, or use upload, which keeps nulls")
    host = np.asarray(array)
    if host.dtype.kind not in "biufc":
        raise TypeError(f"to_device takes numbers or Booleans, not dtype {host.dtype}")
    return store(current_device(), host)


def on_cpu(host: NDArray[Any]) -> Array:
    """An array of the CPU backend, which takes over `host`."""
    return Array(host.shape, host.dtype, "cpu", None, (Buffer(host, host.nbytes),))


def store(device: Device | None, host: NDArray[Any]) -> Array:
    """A copy in long-lived memory."""
    dtype = host.dtype.newbyteorder("=")
    if device is None:
        return on_cpu(host.astype(dtype))
    return write(_allocate(device, device.allocate, host.shape, dtype), device, host)


def scratch(queue: Queue, shape: tuple[int, ...], dtype: np.dtype[Any], *, zeroed: bool = False) -> Array:
    """An array in pooled memory. Kernels combine items narrower than a word by "or", so those start as zeros."""
    zeroed |= dtype.itemsize < 4

    def take(nbytes: int) -> Buffer:
        buffer = queue.scratch(nbytes, zeroed=zeroed)
        buffer.owner = None  # other libraries may come to hold its address, so it is never spilled
        return buffer

    return _allocate(queue.device, take, shape, dtype)


def _allocate(device: Device, take: Callable[[int], Buffer], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    nbytes, most = prod(shape) * dtype.itemsize, device.capabilities.max_binding_bytes // 16 * 16
    if nbytes <= most:
        return Array(shape, dtype, device.backend, device, (take(nbytes),))
    buffers = tuple(take(min(most, nbytes - start)) for start in range(0, nbytes, most))
    return Array(shape, dtype, device.backend, device, buffers)


def write(array: Array, device: Device, host: NDArray[Any]) -> Array:
    """Upload into an array of the same shape, and give that back."""
    dtype, items, blocks = array.dtype, host.reshape(-1), []
    step = _BLOCK_BYTES // dtype.itemsize
    for buffer in array.buffers:
        part, items = items[: buffer.nbytes // dtype.itemsize], items[buffer.nbytes // dtype.itemsize :]
        blocks += [(buffer, start, part[start : start + step]) for start in range(0, part.size, step)]

    def write_block(block: tuple[Buffer, int, NDArray[Any]]) -> None:
        buffer, start, part = block
        offset, nbytes = start * dtype.itemsize, part.size * dtype.itemsize
        device.write(buffer, offset, nbytes, lambda staging: np.copyto(staging.view(dtype), part))

    parallel_map(write_block, blocks)
    return array


def download(queue: Queue, array: Array) -> NDArray[Any]:
    parts = [queue.download(buffer, buffer.nbytes) for buffer in array.buffers]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts)).view(array.dtype).reshape(array.shape)
