"""A device made of NumPy. It is slow, and it fails on faults that a GPU would let pass."""

from time import perf_counter

import numpy as np

from gpukit.backends.device import FEATURES, Arguments, Buffer, Bytes, Capabilities, Device, Program, Queue, padded
from gpukit.backends.interpreter import interpret
from gpukit.errors import KernelError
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

    def allocate(self, nbytes: int) -> Buffer:
        words = padded(nbytes, 8) // 4
        return Buffer((np.zeros(words, np.uint32), np.zeros(words, bool)), nbytes)

    def compile(self, kernel: Kernel) -> Program:
        return Program(WgslRenderer(kernel).source(), None)

    def queue(self, recorder: Recorder) -> Queue:
        return _SimulatorQueue(self, recorder)

    def _write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        words, written = buffer.handle
        span = slice(offset // 4, (offset + data.nbytes) // 4)
        words[span], written[span] = data.view(np.uint32), True


class _SimulatorQueue(Queue):
    def scratch(self, nbytes: int, *, zeroed: bool) -> Buffer:
        buffer = self.device.allocate(nbytes)
        buffer.handle[1][:] = zeroed
        return buffer

    def _launch(self, kernel: Kernel, program: Program, groups: int, arguments: Arguments) -> None:
        start = perf_counter()
        interpret(kernel, groups, arguments)
        self.recorder.timings["kernel"] += perf_counter() - start

    def _read(self, buffer: Buffer, nbytes: int) -> tuple[Bytes, float]:
        words, written = buffer.handle
        if not written[: (nbytes + 3) // 4].all():
            raise KernelError(f"unwritten memory: word {written.argmin()} of a buffer was downloaded")
        return words.view(np.uint8)[:nbytes].copy(), 0.0
