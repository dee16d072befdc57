"""What a backend provides. Transfers are entered in the ledger here, so that none can miss it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from gpukit.backends import ledger
from gpukit.errors import UnsupportedError
from gpukit.run import Recorder
from gpukit.shader.emulation import EMULATED, emulate
from gpukit.shader.ir import Kernel
from gpukit.shader.pairs import split_arguments

type Bytes = NDArray[np.uint8]
# A kernel's buffers and the bit patterns of its parameters, by name.
type Arguments = Mapping[str, Any]

# CUDA passes 4 KiB of arguments on every driver.
MAX_ARGUMENTS = 500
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

    def check(self, kernel: Kernel) -> Kernel:
        """The kernel itself if the device can run it, natively or not. Otherwise raise `UnsupportedError`."""
        if missing := kernel.features - self.features - EMULATED:
            raise UnsupportedError(f"the device lacks {' and '.join(FEATURES[name] for name in sorted(missing))}")
        if (buffers := len(kernel.buffers)) > self.max_bindings:
            raise UnsupportedError(f"one kernel needs {buffers} buffers, and the device binds {self.max_bindings}")
        if buffers + len(kernel.parameters) > MAX_ARGUMENTS:
            raise UnsupportedError(f"one kernel needs more than {MAX_ARGUMENTS} literals and buffers")
        return kernel


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Buffer:
    """Device memory, which goes with its last reference."""

    handle: Any
    nbytes: int


@dataclass(frozen=True)
class Program:
    source: str
    handle: Any


def padded(nbytes: int, multiple: int = 16) -> int:
    """Allocations hold whole 16-byte vectors, and at least one."""
    return max(multiple, nbytes + -nbytes % multiple)


class Device(ABC):
    def __init__(self, backend: str, name: str, capabilities: Capabilities, *, emulated: bool = False) -> None:
        self.backend, self.capabilities, self.emulated = backend, capabilities, emulated
        self.name = f"{name} (emulation)" if emulated else name
        self.programs: WeakKeyDictionary[Kernel, Program] = WeakKeyDictionary()

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Long-lived memory, with undefined contents."""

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


class Queue(ABC):
    """The commands of one query, run in order and charged to its recorder."""

    def __init__(self, device: Device, recorder: Recorder) -> None:
        self.device, self.recorder = device, recorder

    @abstractmethod
    def scratch(self, nbytes: int, *, zeroed: bool) -> Buffer:
        """Memory for the length of a query."""

    @abstractmethod
    def _launch(self, kernel: Kernel, program: Program, groups: int, arguments: Arguments) -> None: ...

    @abstractmethod
    def _read(self, buffer: Buffer, nbytes: int) -> tuple[Bytes, float]:
        """Wait for the queue. Gives the bytes, and the seconds that kernels ran since the last read."""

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
        self._launch(kernel, program, groups, arguments)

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
        (ledger.enter_metadata if metadata else ledger.enter_download)(nbytes)
        start = perf_counter()
        data, kernel_seconds = self._read(buffer, nbytes)
        timings = self.recorder.timings
        timings["kernel"] += kernel_seconds
        timings["download"] += max(0.0, perf_counter() - start - kernel_seconds)
        self.recorder.bytes_downloaded += nbytes
        return data
