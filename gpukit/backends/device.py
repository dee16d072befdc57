"""What a backend provides. Transfers are entered in the ledger here, so that none can miss it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.typing import NDArray

from gpukit.backends import ledger
from gpukit.backends.buffer import Buffer as Buffer
from gpukit.backends.buffer import Bytes as Bytes
from gpukit.backends.buffer import padded as padded
from gpukit.backends.memory import Memory
from gpukit.config import limit_watchers
from gpukit.errors import NoDeviceError, UnsupportedError
from gpukit.run import Recorder
from gpukit.shader.emulation import EMULATED, emulate
from gpukit.shader.ir import Kernel
from gpukit.shader.pairs import split_arguments

# A kernel's buffers and the bit patterns of its parameters, by name.
type Arguments = Mapping[str, Any]
type Range = tuple[Any, int, int, int]  # a buffer's handle, an offset, a length, and where those bytes go

# CUDA passes 4 KiB of arguments on every driver.
MAX_ARGUMENTS = 500
PACKED_BYTES = 16 << 20
FEATURES = {
    "int64": "64-bit integers",
    "float32": "exact Float32 arithmetic",
    "float64": "Float64 arithmetic",
    "atomic64": "64-bit atomics",
}


@dataclass(frozen=True)
class Capabilities:
    """What kernels and planners may ask about a device."""

    features: frozenset[str]  # native ones, as a kernel names them
    max_group_size: int
    workgroup_bytes: int
    max_bindings: int
    max_binding_bytes: int
    concurrent_threads: int  # enough to fill the device
    cache_bytes: int = 0  # of the cache in which atomics work, if that is known

    def check(self, kernel: Kernel) -> Kernel:
        """The kernel itself if the device can run it, natively or not. Otherwise raise `UnsupportedError`."""
        if missing := kernel.features - self.features - EMULATED:
            raise UnsupportedError(f"the device lacks {' and '.join(FEATURES[name] for name in sorted(missing))}")
        if (buffers := len(kernel.buffers)) > self.max_bindings:
            raise UnsupportedError(f"one kernel needs {buffers} buffers, and the device binds {self.max_bindings}")
        if buffers + len(kernel.parameters) > MAX_ARGUMENTS:
            raise UnsupportedError(f"one kernel needs more than {MAX_ARGUMENTS} literals and buffers")
        return kernel


@dataclass(frozen=True)
class Program:
    source: str
    buffers: tuple[str, ...]
    handle: Any


class Device(ABC):
    upload_rate = 2.5e9  # bytes a second, from ordinary host memory; this is wgpu's on an H200
    index, cards = 0, 1  # its number among the backend's devices, and how many those are

    def __init__(self, backend: str, name: str, capabilities: Capabilities, *, emulated: bool = False) -> None:
        self.backend, self.capabilities, self.emulated = backend, capabilities, emulated
        self.name = f"{name} (emulation)" if emulated else name
        self.programs: WeakKeyDictionary[Kernel, Program] = WeakKeyDictionary()
        self.memory = Memory(self)
        self.fault = ""  # why it can never be used again
        _devices.add(self)

    def check(self) -> None:
        if self.fault:
            raise NoDeviceError(self.fault)

    def needs_replacing(self) -> bool:
        """Whether it is lost, in a way that a new device of its backend would not be."""
        return False

    def allocate(self, nbytes: int) -> Buffer:
        """Long-lived memory, with undefined contents."""
        self.check()
        return self.memory.take(self.reserve, nbytes)

    @abstractmethod
    def reserve(self, nbytes: int) -> Any:
        """The handle of new memory, for `Memory` to account for. Raises `DeviceMemoryError`."""

    @abstractmethod
    def view(self, handle: Any, offset: int, nbytes: int) -> Any:
        """What a kernel binds for a part of some memory."""

    def free_bytes(self) -> float:
        """What the driver has left, or infinity if it does not tell."""
        return inf

    def trim(self) -> None:  # noqa: B027, since only some devices pool memory
        """Give idle memory back to the driver."""

    def spill_space(self, nbytes: int) -> Bytes:
        """Host memory for a buffer that will be streamed from there."""
        return np.empty(nbytes, np.uint8)

    @abstractmethod
    def compile(self, kernel: Kernel) -> Program: ...

    @abstractmethod
    def queue(self, recorder: Recorder) -> "Queue": ...

    def _staging(self, nbytes: int) -> Bytes:
        """Host memory from which the device copies fastest."""
        return np.empty(nbytes, np.uint8)

    @abstractmethod
    def _write(self, buffer: Buffer, offset: int, data: Bytes) -> None: ...

    def write(self, buffer: Buffer, offset: int, nbytes: int, fill: Callable[[Bytes], object]) -> None:
        """Upload the bytes that `fill` puts into staging memory. Threads may call this at once.

        `offset` is a multiple of 4, and the last word is completed with zeros.
        """
        if nbytes:
            staging = self._staging(padded(nbytes, 4))
            fill(staging[:nbytes])
            staging[nbytes:] = 0
            self._write(buffer, offset, staging)
            ledger.enter_upload(nbytes)


_devices: WeakSet[Device] = WeakSet()
_inherited: list[Buffer] = []


def _enforce(limit: int) -> None:
    for device in list(_devices):
        if not device.fault:
            device.memory.enforce(limit)


def trim_all() -> None:
    for device in list(_devices):
        if not device.fault:
            device.trim()


def _disown() -> None:
    """A forked child has none of the driver's threads, so it must not even free memory."""
    for device in _devices:
        _inherited.extend(device.memory.buffers())
        device.fault = (
            f"this process was forked after {device.name} was started, and cannot use it; "
            'start processes with multiprocessing.get_context("spawn")'
        )


limit_watchers.append(_enforce)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


class Queue(ABC):
    """The commands of one query, run in order and charged to its recorder."""

    is_lasting = False  # its results outlive it, so they must not come from a pool
    _morsels: tuple[dict[int, Buffer], ...] = ()  # two sets: one is filled while a kernel reads the other

    def __init__(self, device: Device, recorder: Recorder) -> None:
        self.device, self.recorder, self.identity = device, recorder, object()
        device.check()

    def scratch(self, nbytes: int, *, zeroed: bool) -> Buffer:
        """Memory for the length of a query."""
        buffer = self.device.memory.take(self._zeros if zeroed else self._reserve, nbytes, self)
        buffer.owner = self.identity
        return buffer

    def _reserve(self, nbytes: int) -> Any:
        return self.device.reserve(nbytes)

    @abstractmethod
    def _zeros(self, nbytes: int) -> Any: ...

    @abstractmethod
    def _launch(self, kernel: Kernel, program: Program, groups: int, handles: list[Any], arguments: Arguments) -> None:
        """`handles` are those of the program's buffers."""

    @abstractmethod
    def _read(self, handle: Any, offset: int, nbytes: int) -> tuple[Bytes, float]:
        """Wait for the queue. Gives the bytes, and the seconds that kernels ran since the last read."""

    def _read_all(self, ranges: Sequence[Range], size: int) -> tuple[Bytes, float]:
        """`_read`, of several ranges into so many bytes."""
        data, total = np.empty(size, np.uint8), 0.0
        for handle, offset, nbytes, at in ranges:
            data[at : at + nbytes], seconds = self._read(handle, offset, nbytes)
            total += seconds
        return data, total

    def _peek(self, handle: Any, offset: int, nbytes: int) -> tuple[Bytes, float]:
        """`_read`, of memory that may not all have been written."""
        return self._read(handle, offset, nbytes)

    def _stream(self, copies: Sequence[tuple[Buffer, Bytes]]) -> None:
        """Fill morsels for the next kernel. The last kernel that was streamed to reads none of them."""
        self.submit()
        for morsel, data in copies:
            self.device._write(morsel, 0, data)

    def submit(self) -> None:  # noqa: B027, since most devices start a kernel as it is launched
        """Start what was launched, without waiting. Any queue's later commands see its results."""

    def launch(self, kernel: Kernel, groups: int, arguments: Arguments) -> None:
        start, capabilities = perf_counter(), self.device.capabilities
        if not kernel.features <= capabilities.features:
            arguments = split_arguments(kernel, arguments)
            kernel = emulate(capabilities.check(kernel), capabilities.features)
        program = self.device.programs.get(kernel)
        if program is None:
            program = self.device.programs[kernel] = self.device.compile(kernel)
            self.recorder.timings["compile"] += perf_counter() - start
        self.recorder.sources.append(program.source)
        handles = [arguments[name].handle for name in program.buffers]
        if None in handles:
            self._morsels = self._morsels[::-1] or ({}, {})
            handles = self.device.memory.handles([arguments[name] for name in program.buffers], self, self._morsels[0])
        self._launch(kernel, program, groups, handles, arguments)

    def stream(self, copies: Sequence[tuple[Buffer, Bytes]]) -> None:
        start = perf_counter()
        self._stream(copies)
        for _, data in copies:
            self._charge_upload(data.nbytes)
        self.recorder.timings["upload"] += perf_counter() - start

    def send(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        """Upload whole words as they are, with no staging."""
        start = perf_counter()
        self.device._write(buffer, offset, data)
        self._charge_upload(data.nbytes)
        self.recorder.timings["upload"] += perf_counter() - start

    def _charge_upload(self, nbytes: int) -> None:
        ledger.enter_upload(nbytes)
        self.recorder.bytes_uploaded += nbytes

    def upload(self, words: NDArray[np.uint32]) -> Buffer:
        start = perf_counter()
        buffer = self.device.allocate(words.nbytes)
        self.device.write(buffer, 0, words.nbytes, lambda staging: np.copyto(staging.view(np.uint32), words))
        self.recorder.bytes_uploaded += words.nbytes
        self.recorder.timings["upload"] += perf_counter() - start
        return buffer

    def download(self, buffer: Buffer, nbytes: int, *, metadata: bool = False) -> Bytes:
        """The first bytes of a buffer, in writable host memory that the caller owns."""
        if not nbytes:
            return np.empty(0, np.uint8)
        if (handle := buffer.handle) is None:
            if not metadata:
                ledger.check_download(nbytes)
            return self.device.memory.on_host(buffer, self)[:nbytes].copy()
        (ledger.enter_metadata if metadata else ledger.enter_download)(nbytes)
        return self._charge_download(nbytes, self._read, handle, 0, nbytes)

    def download_all(self, parts: Sequence[tuple[Buffer, int]]) -> list[Bytes]:
        """Waiting for the device costs more than a small copy does, so small ones share a wait."""
        *starts, size = accumulate((padded(nbytes) for _, nbytes in parts), initial=0)
        ranges = [(buffer.handle, 0, nbytes, at) for (buffer, nbytes), at in zip(parts, starts, strict=True)]
        if len(parts) < 2 or size > PACKED_BYTES or not all(n and handle is not None for handle, _, n, _ in ranges):
            return [self.download(*part) for part in parts]
        ledger.enter_download(total := sum(nbytes for _, nbytes in parts))
        data = self._charge_download(total, self._read_all, ranges, size)
        return [data[at : at + nbytes] for _, _, nbytes, at in ranges]

    def fetch(self, buffer: Buffer) -> Bytes:
        """All of a buffer or a window that is on the device, padding included."""
        ledger.enter_download(buffer.nbytes)
        handle = (buffer.whole or buffer).handle
        return self._charge_download(buffer.nbytes, self._peek, handle, buffer.offset, buffer.nbytes)

    def _charge_download(self, nbytes: int, read: Callable[..., tuple[Bytes, float]], *where: Any) -> Bytes:
        start = perf_counter()
        data, kernel_seconds = read(*where)
        timings = self.recorder.timings
        timings["kernel"] += kernel_seconds
        timings["download"] += max(0.0, perf_counter() - start - kernel_seconds)
        self.recorder.bytes_downloaded += nbytes
        return data
