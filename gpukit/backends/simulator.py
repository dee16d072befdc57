"""A device made of NumPy. It is slow, and it fails on faults that a GPU would let pass."""

from time import perf_counter
from typing import Any

import numpy as np

from gpukit.backends.device import FEATURES, Arguments, Buffer, Bytes, Capabilities, Device, Program, Queue, padded
from gpukit.backends.interpreter import interpret
from gpukit.errors import DeviceMemoryError, KernelError
from gpukit.run import Recorder
from gpukit.shader.ir import Kernel
from gpukit.shader.wgsl import WgslRenderer

CAPABILITIES = Capabilities(
    features=frozenset(FEATURES),
    max_group_size=256,
    workgroup_bytes=48 << 10,
    max_bindings=32,
    max_binding_bytes=128 << 20,
    concurrent_threads=4096,
)


class SimulatorDevice(Device):
    def __init__(self) -> None:
        super().__init__("simulator", "NumPy simulator", CAPABILITIES, emulated=True)

    def reserve(self, nbytes: int) -> Any:
        words = padded(nbytes, 8) // 4
        try:
            return np.zeros(words, np.uint32), np.zeros(words, bool)
        except MemoryError as error:
            raise DeviceMemoryError(f"{self.name} has no room for {nbytes:,} bytes") from error

    def view(self, handle: Any, offset: int, nbytes: int) -> Any:
        return tuple(part[offset // 4 : (offset + padded(nbytes, 8)) // 4] for part in handle)

    def compile(self, kernel: Kernel) -> Program:
        return Program(WgslRenderer(kernel).source(), kernel.buffers, None)

    def queue(self, recorder: Recorder) -> Queue:
        return _SimulatorQueue(self, recorder)

    def _write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        words, written = buffer.handle
        span = slice(offset // 4, (offset + data.nbytes) // 4)
        words[span], written[span] = data.view(np.uint32), True


class _SimulatorQueue(Queue):
    def _zeros(self, nbytes: int) -> Any:
        words, written = self.device.reserve(nbytes)
        return words, ~written

    def _launch(self, kernel: Kernel, program: Program, groups: int, handles: list[Any], arguments: Arguments) -> None:
        start = perf_counter()
        bound = {
            name: Buffer(each, arguments[name].nbytes) for name, each in zip(program.buffers, handles, strict=True)
        }
        interpret(kernel, groups, {**arguments, **bound})
        self.recorder.timings["kernel"] += perf_counter() - start

    def _read(self, handle: Any, offset: int, nbytes: int) -> tuple[Bytes, float]:
        if not (written := handle[1][offset // 4 : (offset + nbytes + 3) // 4]).all():
            raise KernelError(f"unwritten memory: word {written.argmin()} of a buffer was downloaded")
        return self._peek(handle, offset, nbytes)

    def _peek(self, handle: Any, offset: int, nbytes: int) -> tuple[Bytes, float]:
        return handle[0].view(np.uint8)[offset : offset + nbytes].copy(), 0.0
