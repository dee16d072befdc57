"""Any GPU with a Vulkan, Metal or DX12 driver, through wgpu.

Buffers are dropped and never destroyed: submitting work on a destroyed buffer aborts the process.
So does submitting to a lost device.
"""

import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from threading import RLock
from time import perf_counter
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import lib
from wgpu.backends.wgpu_native.extras import set_instance_extras

from gpukit.backends.device import Arguments, Buffer, Bytes, Capabilities, Device, Program, Queue, Range, padded
from gpukit.backends.threads import PATIENCE
from gpukit.config import settings
from gpukit.errors import DeviceMemoryError, GpukitError, KernelError, NoDeviceError, TransferError
from gpukit.run import Recorder
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel, Memory
from gpukit.shader.types import F32, F64, U32
from gpukit.shader.values import constant, parameter
from gpukit.shader.wgsl import WgslRenderer

_APIS = ("Vulkan", "Metal", "D3D12")
_PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
# What each feature takes. The WGSL renderer does Float32 through f64, and guards an f64 by way of its bits.
_FEATURES = {
    "int64": {"shader-int64"},
    "float32": {"shader-int64", "shader-f64"},
    "float64": {"shader-int64", "shader-f64"},
    "atomic64": {"shader-int64", "shader-int64-atomic-all-ops"},
}
_USAGE = wgpu.BufferUsage
_STORAGE = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
# wgpu keeps a staging copy of each write until the device has taken it.
_PENDING_BYTES = 128 << 20
# WebGPU does not tell a device's size. This many threads fill the largest, and cost the others little.
_HARDWARE_THREADS = 1 << 18
_SOFTWARE_THREADS = 1 << 12
_LOST = "the device {} was lost, and its tables and arrays with it; upload the data again, which starts a new device"


def best_adapter() -> Any:
    """The most capable adapter, a software one only if there is no other. OpenGL is never loaded."""
    # Mesa's device-selection layer complains on stderr when there is no desktop session.
    silence = "XDG_RUNTIME_DIR" not in os.environ and "NODEVICE_SELECT" not in os.environ
    if silence:
        os.environ["NODEVICE_SELECT"] = "1"
    try:
        with suppress(RuntimeError):  # raised if the application has already made the instance
            set_instance_extras(backends=["Primary"])
        adapters = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] in _APIS]
    finally:
        if silence:
            del os.environ["NODEVICE_SELECT"]
    if not adapters:
        raise NoDeviceError(
            "wgpu found no Vulkan, Metal or DX12 adapter; install your GPU's driver and the Vulkan loader, "
            "or Mesa's lavapipe (Debian: mesa-vulkan-drivers) to emulate one"
        )
    return min(adapters, key=lambda adapter: _PREFERENCE.index(adapter.info["adapter_type"]))


class WgpuDevice(Device):
    def __init__(self, features: Iterable[str] = _FEATURES, limits: Mapping[str, int] | None = None) -> None:
        """By default it takes all that the adapter has. Fewer features or lower limits make a weaker device."""
        adapter = best_adapter()
        limits, emulated = {**adapter.limits, **(limits or {})}, adapter.info["adapter_type"] == "CPU"
        native = frozenset(feature for feature in features if _FEATURES[feature] <= adapter.features)
        wanted = {name for feature in native for name in _FEATURES[feature]} | {"timestamp-query"} & adapter.features
        self.gpu = adapter.request_device_sync(required_features=sorted(wanted), required_limits=limits)
        self.has_clock = "timestamp-query" in wanted
        self.tick_seconds = lib.wgpuQueueGetTimestampPeriod(self.gpu.queue._internal) / 1e9  # not wrapped by wgpu-py
        self._lock, self._pending = RLock(), 0
        capabilities = Capabilities(
            features=native,
            max_group_size=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            max_bindings=min(128, limits["max-storage-buffers-per-shader-stage"]),
            # A download has two timestamps behind it.
            max_binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"] - 16) // 16 * 16,
            concurrent_threads=_SOFTWARE_THREADS if emulated else _HARDWARE_THREADS,
        )
        name = f"{adapter.info['device']} on {adapter.info['backend_type']}"
        super().__init__("wgpu", name, capabilities, emulated=emulated)
        if "float64" in native and not self._keeps_subnormals():
            self.capabilities = replace(capabilities, features=native - {"float32", "float64"})

    def _keeps_subnormals(self) -> bool:
        """Vulkan lets a driver flush them to zero, as newer versions of lavapipe do."""
        k, out = Builder("subnormals", 1), Memory("out", U32, atomic=False)
        for at, of in enumerate((F32, F64)):
            k.store(out, constant(at), (parameter(f"least{at}", of) * constant(3, of)).bits().cast(U32))
        queue = self.queue(Recorder())
        queue.launch(k.finish(), 1, {"least0": 1, "least1": 1, "out": (found := queue.scratch(8, zeroed=True))})
        return bool((queue.download(found, 8, metadata=True).view(np.uint32) == 3).all())

    def create(self, nbytes: int, usage: int) -> Any:
        try:
            return self.gpu.create_buffer(size=padded(nbytes), usage=usage)
        except wgpu.GPUError as error:
            raise self.explain(error, DeviceMemoryError, f"{self.name} has no room for {nbytes:,} bytes") from error

    def needs_replacing(self) -> bool:
        """wgpu tells of a loss only by refusing the next call."""
        if not self.fault:
            try:
                self.gpu.create_buffer(size=16, usage=_STORAGE)
            except wgpu.GPUError as error:
                if "lost" in str(error):
                    self.fault = _LOST.format(self.name)
        return self.fault == _LOST.format(self.name)

    def explain(self, error: Exception, kind: type[GpukitError], what: str) -> GpukitError:
        """The error to raise for one of wgpu's."""
        return NoDeviceError(self.fault) if self.needs_replacing() else kind(f"{what}: {error}")

    def reserve(self, nbytes: int) -> Any:
        return self.create(nbytes, _STORAGE)

    def view(self, handle: Any, offset: int, nbytes: int) -> Any:
        return {"buffer": handle, "offset": offset, "size": padded(nbytes)}

    def compile(self, kernel: Kernel) -> Program:
        source = WgslRenderer(kernel).source()
        kinds = ["uniform", *["read-only-storage"] * len(kernel.inputs), *["storage"] * len(kernel.outputs)]
        entries = [
            {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for binding, kind in enumerate(kinds)
        ]
        try:
            layout = self.gpu.create_bind_group_layout(entries=entries)
            pipeline = self.gpu.create_compute_pipeline(
                layout=self.gpu.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self.gpu.create_shader_module(code=source), "entry_point": kernel.name},
            )
        except wgpu.GPUError as error:
            raise self.explain(error, KernelError, f"wgpu refused kernel {kernel.name!r}") from error
        return Program(source, kernel.buffers, (pipeline, layout))

    def queue(self, recorder: Recorder) -> Queue:
        return _WgpuQueue(self, recorder)

    def put(self, handle: Any, offset: int, data: Any) -> None:
        """Write, with the next submit. Running out of memory here loses the device."""
        with self._lock:
            try:
                self.gpu.queue.write_buffer(handle, offset, data)
            except wgpu.GPUError as error:
                raise self.explain(error, TransferError, f"{self.name} failed to take {len(data):,} bytes") from error

    def submit(self, encoder: Any) -> None:
        """`finish` raises if the device is lost, and the lock keeps a write from losing it after that."""
        with self._lock:
            try:
                self.gpu.queue.submit([encoder.finish()])
            except wgpu.GPUError as error:
                raise self.explain(error, KernelError, f"{self.name} refused its commands") from error

    def _write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        with self._lock:
            self.put(buffer.handle, offset, data)
            # Until a submit, the write would keep its buffer alive after the last reference.
            self.gpu.queue.submit([])
            self._pending += data.nbytes
            if self._pending > _PENDING_BYTES:
                self._pending = 0
                self.gpu.queue.on_submitted_work_done_sync()


class _WgpuQueue(Queue):
    """Commands wait here, and are submitted together with the next read."""

    device: WgpuDevice

    def __init__(self, device: WgpuDevice, recorder: Recorder) -> None:
        super().__init__(device, recorder)
        self._dispatches: list[tuple[Any, Any, int]] = []

    def _reserve(self, nbytes: int) -> Any:
        if self._dispatches and settings().memory_limit is not None:
            self.submit()  # or they would keep memory alive that is counted as free
        return self.device.reserve(nbytes)

    def _zeros(self, nbytes: int) -> Any:
        return self._reserve(nbytes)  # WebGPU zeroes every buffer

    def _launch(self, kernel: Kernel, program: Program, groups: int, handles: list[Any], arguments: Arguments) -> None:
        device, (pipeline, layout) = self.device, program.handle
        values = [0, *(arguments[value.attribute] for value in kernel.parameters)]
        uniform = device.create(8 * len(values), _USAGE.UNIFORM | _USAGE.COPY_DST)
        device.put(uniform, 0, struct.pack(f"<{len(values)}Q", *values))
        entries = [{"binding": binding, "resource": buffer} for binding, buffer in enumerate([uniform, *handles])]
        try:
            self._dispatches.append((pipeline, device.gpu.create_bind_group(layout=layout, entries=entries), groups))
        except wgpu.GPUError as error:
            raise device.explain(error, KernelError, f"wgpu refused the buffers of kernel {kernel.name!r}") from error

    def submit(self) -> None:
        dispatches, self._dispatches = self._dispatches, []
        encoder = self.device.gpu.create_command_encoder()
        _encode(encoder.begin_compute_pass(), dispatches)
        self.device.submit(encoder)

    def _read(self, handle: Any, offset: int, nbytes: int) -> tuple[Bytes, float]:
        (data,), seconds = self._read_all([(handle, offset, nbytes)])
        return data, seconds

    def _read_all(self, ranges: Sequence[Range]) -> tuple[list[Bytes], float]:
        try:
            return self._submit_and_map(ranges)
        except (wgpu.GPUError, RuntimeError) as error:
            raise self.device.explain(error, TransferError, f"reading from {self.device.name} failed") from error

    def _submit_and_map(self, ranges: Sequence[Range]) -> tuple[list[Bytes], float]:
        gpu = self.device.gpu
        dispatches, self._dispatches = self._dispatches, []
        timed = self.device.has_clock and bool(dispatches)
        start = perf_counter()
        encoder = gpu.create_command_encoder()
        clock = gpu.create_query_set(type="timestamp", count=2) if timed else None
        if dispatches:
            stamps = {"query_set": clock, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
            _encode(encoder.begin_compute_pass(timestamp_writes=stamps if timed else None), dispatches)
        if timed:
            ticks = self.device.create(16, _USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC)
            encoder.resolve_query_set(clock, 0, 2, ticks, 0)
            ranges = [*ranges, (ticks, 0, 16)]
        *starts, size = accumulate((padded(nbytes) for _, _, nbytes in ranges), initial=0)
        target = self.device.create(size, _USAGE.MAP_READ | _USAGE.COPY_DST)
        for (handle, offset, nbytes), at in zip(ranges, starts, strict=True):
            encoder.copy_buffer_to_buffer(handle, offset, target, at, padded(nbytes, 4))
        self.device.submit(encoder)
        _wait(target.map_async("READ_NOSYNC"))
        seconds, data = perf_counter() - start if dispatches else 0.0, np.frombuffer(target.read_mapped(), np.uint8)
        parts = [data[at : at + nbytes] for (_, _, nbytes), at in zip(ranges, starts, strict=True)]
        if timed:
            first, last = parts.pop().view(np.uint64).tolist()
            seconds = min(seconds, max(0, last - first) * self.device.tick_seconds)
        return parts, seconds


def _wait(promise: Any) -> None:
    """`sync_wait` alone has no time limit, and so would not hear Ctrl-C."""
    while not promise._thread_event.wait(PATIENCE):
        pass
    promise.sync_wait()


def _encode(compute: Any, dispatches: list[tuple[Any, Any, int]]) -> None:
    for pipeline, bindings, groups in dispatches:
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, bindings)
        compute.dispatch_workgroups(groups)
    compute.end()
