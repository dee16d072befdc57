"""NVIDIA GPUs, through CuPy. All work goes to the default stream, whatever stream the user set."""

import weakref
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from gpukit.backends.device import FEATURES, Arguments, Buffer, Bytes, Capabilities, Device, Program, Queue, padded
from gpukit.backends.nvrtc import compile_source
from gpukit.errors import DeviceMemoryError, KernelError, NoDeviceError
from gpukit.run import Recorder
from gpukit.shader.cuda import CudaRenderer
from gpukit.shader.ir import Kernel

# Results stay in the pinned memory that they were copied to, which the system cannot page out.
PINNED_BYTES = 512 << 20
# Free scratch memory past this goes back to the driver.
SCRATCH_BYTES = 1 << 30
_STREAM = cupy.cuda.Stream.null


class _PinnedPool:
    """Page-locked host memory up to a bound, and ordinary memory past it."""

    def __init__(self) -> None:
        self._blocks: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pool = cupy.cuda.PinnedMemoryPool(self._grow)

    def _grow(self, nbytes: int) -> Any:
        if nbytes + sum(block.size for block in list(self._blocks)) > PINNED_BYTES:
            raise MemoryError
        block = cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocPortable)
        self._blocks.add(block)
        return cupy.cuda.PinnedMemoryPointer(block, 0)

    def take(self, nbytes: int) -> tuple[Bytes, int]:
        """An array and its address."""
        if nbytes <= PINNED_BYTES // 2:
            try:
                pointer = self._pool.malloc(nbytes)
                return np.frombuffer(pointer, np.uint8, nbytes), pointer.ptr
            except MemoryError:
                self._pool.free_all_blocks()
        array = np.empty(nbytes, np.uint8)
        return array, array.ctypes.data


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
        self.pinned = _PinnedPool()
        self.pool = cupy.cuda.MemoryPool()
        self.idle_events: list[tuple[int, int]] = []

    def allocate(self, nbytes: int) -> Buffer:
        return self.take(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0), nbytes)

    def take(self, allocator: Callable[[int], Any], nbytes: int) -> Buffer:
        """Allocate, giving idle scratch memory back if there is too much of it or no other room."""
        if self.pool.free_bytes() > SCRATCH_BYTES:
            self.pool.free_all_blocks()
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
        return self.pinned.take(nbytes)[0]

    def _write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        runtime.memcpy(buffer.handle.ptr + offset, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice)


class _CudaQueue(Queue):
    device: CudaDevice

    def __init__(self, device: CudaDevice, recorder: Recorder) -> None:
        super().__init__(device, recorder)
        self._events: list[tuple[int, int]] = []

    def __del__(self) -> None:
        self.device.idle_events += self._events

    def scratch(self, nbytes: int, *, zeroed: bool) -> Buffer:
        buffer = self.device.take(self.device.pool.malloc, nbytes)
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
        data, address = self.device.pinned.take(nbytes)
        runtime.memcpy(address, buffer.handle.ptr, nbytes, runtime.memcpyDeviceToHost)
        events, self._events = self._events, []
        milliseconds = sum(runtime.eventElapsedTime(start, stop) for start, stop in events)
        self.device.idle_events += events
        return data, milliseconds / 1e3


def as_cupy(buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """A CuPy array over the same memory."""
    return cupy.ndarray(shape, dtype, buffer.handle)
