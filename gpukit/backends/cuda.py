"""NVIDIA GPUs, through CuPy. Kernels go to the default stream, whatever stream the user set."""

import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from gpukit.backends.device import (
    FEATURES,
    Arguments,
    Buffer,
    Bytes,
    Capabilities,
    Device,
    Program,
    Queue,
    Range,
    padded,
)
from gpukit.backends.nvrtc import compile_source
from gpukit.backends.threads import parallel_copy
from gpukit.config import settings
from gpukit.errors import DeviceMemoryError, GpukitError, KernelError, NoDeviceError
from gpukit.run import Recorder
from gpukit.shader.cuda import CudaRenderer
from gpukit.shader.ir import Kernel

# Results stay in the pinned memory that they were copied to, which the system cannot page out.
# Blocks are powers of two, so the odd megabyte is left for the smallest.
_RESULT_BYTES, _STAGING_BYTES = 257 << 20, 257 << 20
# One thread's share of a download that does not stay pinned, at most and at least.
_BLOCK_BYTES, _LEAST_BLOCK_BYTES = 8 << 20, 1 << 20
# Once idle scratch memory passes this share of the card's, it goes back to the driver.
_SCRATCH_SHARE = 1 / 16
# Under a memory limit, only so small a request is served by the pool, whose idle blocks are not counted.
_SMALL_BYTES = 1 << 18
# Spilled planes are pinned up to this share of the host's memory. Pinning a larger one would delay Ctrl-C.
_SPILL_SHARE, _LARGEST_PINNED = 1 / 4, 2 << 30
_OUT_OF_MEMORY = 2
# After these, such as an illegal address or an uncorrectable ECC error, CUDA refuses every call of the process.
_FATAL = frozenset({214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 999})
_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)
_STREAM = cupy.cuda.Stream.null


class _PinnedPool:
    """Page-locked host memory, up to a bound."""

    def __init__(self, most_bytes: int) -> None:
        self._blocks: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pool, self._most_bytes = cupy.cuda.PinnedMemoryPool(self._grow), most_bytes

    def _grow(self, nbytes: int) -> Any:
        if nbytes + sum(block.size for block in list(self._blocks)) > self._most_bytes:
            raise MemoryError
        try:
            block = cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocPortable)
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError from error
        self._blocks.add(block)
        return cupy.cuda.PinnedMemoryPointer(block, 0)

    def take(self, nbytes: int) -> tuple[Bytes, int] | None:
        """An array and its address, if there is room.

        Idle blocks give way only to a small one: pinning a large one takes far longer than threads take to copy it.
        """
        if nbytes <= self._most_bytes // 4:
            try:
                pointer = self._pool.malloc(nbytes)
                return np.frombuffer(pointer, np.uint8, nbytes), pointer.ptr
            except MemoryError:
                if nbytes <= self._most_bytes // 16:
                    self._pool.free_all_blocks()
        return None

    def take_unpooled(self, nbytes: int) -> Bytes:
        """An array whose memory goes back to the system with it. It is pinned if there is room."""
        try:
            return np.frombuffer(self._grow(nbytes), np.uint8, nbytes)
        except MemoryError:
            return np.empty(nbytes, np.uint8)


def _host_bytes() -> int:
    """Windows has no `sysconf`, and is taken to have little."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 << 30


class CudaDevice(Device):
    upload_rate = 25e9  # staged through pinned memory by 8 threads or more, over PCIe 5

    def __init__(self, index: int, cards: int) -> None:
        self.index, self.cards = index, cards
        card = runtime.getDeviceProperties(index)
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
            cache_bytes=card["l2CacheSize"],
        )
        super().__init__("cuda", card["name"].decode(), capabilities)
        self.results, self._stagings = _PinnedPool(_RESULT_BYTES), _PinnedPool(_STAGING_BYTES)
        self.scratch_bytes = int(card["totalGlobalMem"] * _SCRATCH_SHARE)
        self.pool = cupy.cuda.MemoryPool()
        self.idle_events: list[tuple[int, int]] = []
        self._spilled = _PinnedPool(int(_host_bytes() * _SPILL_SHARE))

    @cached_property
    def copy_stream(self) -> int:
        return int(runtime.streamCreateWithFlags(runtime.streamNonBlocking))

    def explain(self, error: Any) -> Exception:
        """The error to raise for one of CUDA's."""
        if error.status not in _FATAL:
            kind = DeviceMemoryError if error.status == _OUT_OF_MEMORY else GpukitError
            return kind(f"{self.name} failed: {error}")
        self.fault = f"no process recovers from this CUDA error, so restart Python or the Jupyter kernel: {error}"
        return NoDeviceError(self.fault)

    def reserve(self, nbytes: int) -> Any:
        return self.take(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0), nbytes)

    def take(self, allocator: Callable[[int], Any], nbytes: int) -> Any:
        """Allocate, giving idle scratch memory back if there is no other room."""
        for _ in range(2):
            try:
                return allocator(padded(nbytes))
            except (cupy.cuda.memory.OutOfMemoryError, runtime.CUDARuntimeError) as error:
                if isinstance(error, runtime.CUDARuntimeError) and error.status != _OUT_OF_MEMORY:
                    raise self.explain(error) from error
                self.trim()
        raise DeviceMemoryError(f"{self.name} has no room for {nbytes:,} bytes; {self.free_bytes():,} are free")

    def view(self, handle: Any, offset: int, nbytes: int) -> Any:
        return handle + offset

    def free_bytes(self) -> int:
        try:
            return int(runtime.memGetInfo()[0] + self.pool.free_bytes())
        except _ERRORS as error:
            raise self.explain(error) from error

    def trim(self) -> None:
        self.pool.free_all_blocks()

    def spill_space(self, nbytes: int) -> Bytes:
        return self._spilled.take_unpooled(nbytes) if nbytes <= _LARGEST_PINNED else np.empty(nbytes, np.uint8)

    def compile(self, kernel: Kernel) -> Program:
        source = CudaRenderer(kernel).source()
        module = cupy.cuda.Module()
        try:
            module.load(compile_source(source, self._architecture))
        except _ERRORS as error:
            raise self.explain(error) from error
        function = module.get_function(kernel.name)
        driver.funcSetAttribute(
            function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes
        )
        parameters = [(value.attribute, value.type.numpy.type) for value in kernel.parameters]
        return Program(source, kernel.buffers, (function, parameters, kernel.shared_bytes))

    def queue(self, recorder: Recorder) -> Queue:
        return CudaQueue(self, recorder)

    def _staging(self, nbytes: int) -> Bytes:
        pinned = self._stagings.take(nbytes)
        return np.empty(nbytes, np.uint8) if pinned is None else pinned[0]

    def read_in_blocks(self, address: int, nbytes: int) -> Bytes:
        """Into ordinary memory, to which the driver itself copies ten times slower than threads do."""
        data, step = np.empty(nbytes, np.uint8), min(max(padded(nbytes // 8), _LEAST_BLOCK_BYTES), _BLOCK_BYTES)
        parallel_copy(lambda at: self._read_block(address + at, data[at : at + step]), range(0, nbytes, step))
        return data

    def _read_block(self, address: int, block: Bytes) -> None:
        staging = self._staging(_BLOCK_BYTES)[: len(block)]
        runtime.memcpy(staging.ctypes.data, address, len(block), runtime.memcpyDeviceToHost)
        np.copyto(block, staging)

    def _write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        try:
            runtime.memcpy(buffer.handle.ptr + offset, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice)
        except _ERRORS as error:
            raise self.explain(error) from error


class CudaQueue(Queue):
    device: CudaDevice
    _marks: tuple[int, int] | None = None  # events that order the two streams
    _in_flight: Sequence[tuple[Buffer, Bytes]] = ()  # kept alive until they are copied

    def __init__(self, device: CudaDevice, recorder: Recorder) -> None:
        super().__init__(device, recorder)
        self._events: list[tuple[int, int]] = []
        self._scratch_bytes = 0

    def __del__(self) -> None:
        device = self.device
        if device.fault:
            return
        device.idle_events += self._events
        if self._marks:
            runtime.streamSynchronize(device.copy_stream)
            device.idle_events.append(self._marks)
        if self._scratch_bytes > _BLOCK_BYTES and device.pool.free_bytes() > device.scratch_bytes:
            device.pool.free_all_blocks()

    def _reserve(self, nbytes: int) -> Any:
        device = self.device
        if self.is_lasting or (nbytes > _SMALL_BYTES and settings().memory_limit is not None):
            return device.reserve(nbytes)
        self._scratch_bytes += nbytes
        return device.take(device.pool.malloc, nbytes)

    def _zeros(self, nbytes: int) -> Any:
        handle = self._reserve(nbytes)
        try:
            runtime.memsetAsync(handle.ptr, 0, padded(nbytes), 0)
        except _ERRORS as error:
            raise self.device.explain(error) from error
        return handle

    def _event_pair(self) -> tuple[int, int]:
        try:
            return self.device.idle_events.pop()
        except IndexError:
            return runtime.eventCreate(), runtime.eventCreate()

    def _launch(self, kernel: Kernel, program: Program, groups: int, handles: list[Any], arguments: Arguments) -> None:
        function, parameters, shared_bytes = program.handle
        values = (*handles, *[scalar(arguments[name]) for name, scalar in parameters])
        try:
            start, stop = self._event_pair()
            runtime.eventRecord(start, 0)
            function((groups,), (kernel.group_size,), values, shared_bytes, _STREAM)
            runtime.eventRecord(stop, 0)
        except _ERRORS as error:
            raise self.device.explain(error) from error
        self._events.append((start, stop))

    def _stream(self, copies: Sequence[tuple[Buffer, Bytes]]) -> None:
        """The copies run on a stream of their own, beside the last kernel, and the host does not wait for them."""
        try:
            stream, self._marks = self.device.copy_stream, self._marks or self._event_pair()
            earlier_kernels, copied = self._marks
            runtime.streamSynchronize(stream)  # so the host is at most one morsel ahead, and hears Ctrl-C
            self._in_flight = copies
            runtime.streamWaitEvent(stream, earlier_kernels)
            runtime.eventRecord(earlier_kernels, 0)
            for morsel, data in copies:
                runtime.memcpyAsync(
                    morsel.handle.ptr, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice, stream
                )
            runtime.eventRecord(copied, stream)
            runtime.streamWaitEvent(0, copied)
        except _ERRORS as error:
            raise self.device.explain(error) from error

    def _read(self, handle: Any, offset: int, nbytes: int) -> tuple[Bytes, float]:
        try:
            if pinned := self.device.results.take(nbytes):
                data, address = pinned
                runtime.memcpy(address, handle.ptr + offset, nbytes, runtime.memcpyDeviceToHost)
            else:
                data = self.device.read_in_blocks(handle.ptr + offset, nbytes)
            return data, self._kernel_seconds()
        except _ERRORS as error:
            raise self.device.explain(error) from error

    def _read_all(self, ranges: Sequence[Range], size: int) -> tuple[Bytes, float]:
        try:
            if not (pinned := self.device.results.take(size)):
                return super()._read_all(ranges, size)
            data, address = pinned
            for handle, offset, nbytes, at in ranges:
                runtime.memcpyAsync(address + at, handle.ptr + offset, nbytes, runtime.memcpyDeviceToHost, 0)
            runtime.streamSynchronize(0)
            return data, self._kernel_seconds()
        except _ERRORS as error:
            raise self.device.explain(error) from error

    def _kernel_seconds(self) -> float:
        """Of those that have ended since it was last asked."""
        events, self._events = self._events, []
        milliseconds = sum(runtime.eventElapsedTime(start, stop) for start, stop in events)
        self.device.idle_events += events
        return float(milliseconds / 1e3)


def as_cupy(buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """A CuPy array over the same memory."""
    return cupy.ndarray(shape, dtype, buffer.handle)
