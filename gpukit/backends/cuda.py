"""NVIDIA GPUs, through CuPy. All work goes to the default stream, whatever stream the user set."""

import weakref
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from gpukit.backends.device import FEATURES, Arguments, Buffer, Bytes, Capabilities, Device, Program, Queue, padded
from gpukit.backends.nvrtc import compile_source
from gpukit.backends.threads import parallel_map
from gpukit.errors import DeviceMemoryError, KernelError, NoDeviceError
from gpukit.run import Recorder
from gpukit.shader.cuda import CudaRenderer
from gpukit.shader.ir import Kernel

# Results stay in the pinned memory that they were copied to, which the system cannot page out.
_RESULT_BYTES, _STAGING_BYTES = 256 << 20, 256 << 20
# One thread's share of a download that is too large to stay pinned.
_BLOCK_BYTES = 8 << 20
# Once idle scratch memory passes this share of the card's, it goes back to the driver.
_SCRATCH_SHARE = 1 / 16
_STREAM = cupy.cuda.Stream.null


class _PinnedPool:
    """Page-locked host memory, up to a bound."""

    def __init__(self, most_bytes: int) -> None:
        self._blocks: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pool, self._most_bytes = cupy.cuda.PinnedMemoryPool(self._grow), most_bytes

    def _grow(self, nbytes: int) -> Any:
        if nbytes + sum(block.size for block in list(self._blocks)) > self._most_bytes:
            raise MemoryError
        block = cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocPortable)
        self._blocks.add(block)
        return cupy.cuda.PinnedMemoryPointer(block, 0)

    def take(self, nbytes: int) -> tuple[Bytes, int] | None:
        """An array and its address, if there is room."""
        if nbytes <= self._most_bytes // 4:
            try:
                pointer = self._pool.malloc(nbytes)
                return np.frombuffer(pointer, np.uint8, nbytes), pointer.ptr
            except MemoryError:
                self._pool.free_all_blocks()
        return None


class CudaDevice(Device):
    def __init__(self) -> None:
        try:
            runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise NoDeviceError(
                f"CUDA found no NVIDIA GPU with a driver for CUDA 13 (version 580 or later): {error}"
            ) from error
        card = runtime.getDeviceProperties(runtime.getDevice())
        self._architecture = 10 * card["major"] + card["minor"]
        try:  # this also loads NVRTC, so that the first query does not wait for it
            compile_source("__global__ void empty() {}", self._architecture)
        except (RuntimeError, KernelError) as error:
            raise NoDeviceError(
                f"NVRTC is missing or does not support this card; install gpukit's `cuda` extra: {error}"
            ) from error
        capabilities = Capabilities(
            features=frozenset(FEATURES),
            max_group_size=card["maxThreadsPerBlock"],
            workgroup_bytes=card["sharedMemPerBlockOptin"],
            max_bindings=128,
            max_binding_bytes=card["totalGlobalMem"],
            concurrent_threads=card["multiProcessorCount"] * card["maxThreadsPerMultiProcessor"],
        )
        super().__init__("cuda", card["name"].decode(), capabilities)
        self.results, self._stagings = _PinnedPool(_RESULT_BYTES), _PinnedPool(_STAGING_BYTES)
        self.scratch_bytes = int(card["totalGlobalMem"] * _SCRATCH_SHARE)
        self.pool = cupy.cuda.MemoryPool()
        self.idle_events: list[tuple[int, int]] = []

    def allocate(self, nbytes: int) -> Buffer:
        return self.take(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0), nbytes)

    def take(self, allocator: Callable[[int], Any], nbytes: int) -> Buffer:
        """Allocate, giving idle scratch memory back if there is no other room."""
        for _ in range(2):
            try:
                return Buffer(allocator(padded(nbytes)), nbytes)
            except (cupy.cuda.memory.OutOfMemoryError, runtime.CUDARuntimeError) as error:
                if isinstance(error, runtime.CUDARuntimeError) and error.status != runtime.errorMemoryAllocation:
                    raise
                self.pool.free_all_blocks()
        raise DeviceMemoryError(f"{self.name} has no room for {nbytes:,} bytes; {runtime.memGetInfo()[0]:,} are free")

    def compile(self, kernel: Kernel) -> Program:
        source = CudaRenderer(kernel).source()
        module = cupy.cuda.Module()
        module.load(compile_source(source, self._architecture))
        function = module.get_function(kernel.name)
        driver.funcSetAttribute(
            function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes
        )
        parameters = [(value.attribute, value.type.numpy.type) for value in kernel.parameters]
        return Program(source, (function, kernel.buffers, parameters, kernel.shared_bytes))

    def queue(self, recorder: Recorder) -> Queue:
        return _CudaQueue(self, recorder)

    def _staging(self, nbytes: int) -> Bytes:
        pinned = self._stagings.take(nbytes)
        return np.empty(nbytes, np.uint8) if pinned is None else pinned[0]

    def read_in_blocks(self, buffer: Buffer, nbytes: int) -> Bytes:
        """Into ordinary memory, to which the driver itself copies ten times slower than threads do."""
        data = np.empty(nbytes, np.uint8)

        def read(start: int) -> None:
            block = data[start : start + _BLOCK_BYTES]
            staging = self._staging(_BLOCK_BYTES)[: len(block)]
            runtime.memcpy(staging.ctypes.data, buffer.handle.ptr + start, len(block), runtime.memcpyDeviceToHost)
            np.copyto(block, staging)

        parallel_map(read, range(0, nbytes, _BLOCK_BYTES))
        return data

    def _write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        runtime.memcpy(buffer.handle.ptr + offset, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice)


class _CudaQueue(Queue):
    device: CudaDevice

    def __init__(self, device: CudaDevice, recorder: Recorder) -> None:
        super().__init__(device, recorder)
        self._events: list[tuple[int, int]] = []
        self._scratch_bytes = 0

    def __del__(self) -> None:
        device = self.device
        device.idle_events += self._events
        if self._scratch_bytes > _BLOCK_BYTES and device.pool.free_bytes() > device.scratch_bytes:
            device.pool.free_all_blocks()

    def scratch(self, nbytes: int, *, zeroed: bool) -> Buffer:
        buffer = self.device.take(self.device.pool.malloc, nbytes)
        self._scratch_bytes += nbytes
        if zeroed:
            runtime.memsetAsync(buffer.handle.ptr, 0, padded(nbytes), 0)
        return buffer

    def _launch(self, kernel: Kernel, program: Program, groups: int, arguments: Arguments) -> None:
        function, buffers, parameters, shared_bytes = program.handle
        values = [arguments[name].handle for name in buffers]
        values += [scalar(arguments[name]) for name, scalar in parameters]
        try:
            start, stop = self.device.idle_events.pop()
        except IndexError:
            start, stop = runtime.eventCreate(), runtime.eventCreate()
        runtime.eventRecord(start, 0)
        function((groups,), (kernel.group_size,), tuple(values), shared_bytes, _STREAM)
        runtime.eventRecord(stop, 0)
        self._events.append((start, stop))

    def _read(self, buffer: Buffer, nbytes: int) -> tuple[Bytes, float]:
        if pinned := self.device.results.take(nbytes):
            data, address = pinned
            runtime.memcpy(address, buffer.handle.ptr, nbytes, runtime.memcpyDeviceToHost)
        else:
            data = self.device.read_in_blocks(buffer, nbytes)
        events, self._events = self._events, []
        milliseconds = sum(runtime.eventElapsedTime(start, stop) for start, stop in events)
        self.device.idle_events += events
        return data, milliseconds / 1e3


def as_cupy(buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """A CuPy array over the same memory."""
    return cupy.ndarray(shape, dtype, buffer.handle)
