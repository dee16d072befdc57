"""Any GPU with a Vulkan, Metal or DX12 driver, through wgpu.

Buffers are dropped and never destroyed: submitting work on a destroyed buffer aborts the process.
So does submitting to a lost device.
"""

import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from threading import RLock
from time import perf_counter
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import GPUBindGroup, libf
from wgpu.backends.wgpu_native._ffi import ffi
from wgpu.backends.wgpu_native.extras import set_instance_extras

from gpukit.backends.device import Arguments, Buffer, Bytes, Capabilities, Device, Program, Queue, Range, padded
from gpukit.backends.threads import PATIENCE, parallel_copy
from gpukit.backends.wgpu_pool import Handle, Pool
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
# The most that stays pooled: scratch memory, and host memory that downloads pass through.
_SCRATCH_BYTES, _DOWNLOAD_BYTES = 1 << 30, 80 << 20
# What a download takes in one trip, behind two timestamps, and one thread's share of copying that.
_BLOCK_BYTES, _STAMPS, _THREAD_BYTES = 32 << 20, 16, 2 << 20
# Room for the parameters of the kernels that are submitted together, each at an offset that any device binds.
_PARAMETER_BYTES, _ALIGNMENT = 1 << 20, 256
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


@dataclass(slots=True)
class _Batch:
    """Kernels that are submitted together."""

    dispatches: list[tuple[Any, Any, int]] = field(default_factory=list)
    handles: list[Handle] = field(default_factory=list)
    parameters: bytearray = field(default_factory=bytearray)


class WgpuDevice(Device):
    def __init__(self, features: Iterable[str] = _FEATURES, limits: Mapping[str, int] | None = None) -> None:
        """By default it takes all that the adapter has. Fewer features or lower limits make a weaker device."""
        adapter = best_adapter()
        limits, emulated = {**adapter.limits, **(limits or {})}, adapter.info["adapter_type"] == "CPU"
        native = frozenset(feature for feature in features if _FEATURES[feature] <= adapter.features)
        wanted = {name for feature in native for name in _FEATURES[feature]} | {"timestamp-query"} & adapter.features
        self.gpu = adapter.request_device_sync(required_features=sorted(wanted), required_limits=limits)
        self.clock = self.gpu.create_query_set(type="timestamp", count=2) if "timestamp-query" in wanted else None
        self.tick_seconds = libf.wgpuQueueGetTimestampPeriod(self.gpu.queue._internal) / 1e9  # not wrapped by wgpu-py
        self._lock, self._pending = RLock(), 0
        capabilities = Capabilities(
            features=native,
            max_group_size=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            max_bindings=min(128, limits["max-storage-buffers-per-shader-stage"]),
            max_binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]) // 16 * 16,
            concurrent_threads=_SOFTWARE_THREADS if emulated else _HARDWARE_THREADS,
        )
        name = f"{adapter.info['device']} on {adapter.info['backend_type']}"
        super().__init__("wgpu", name, capabilities, emulated=emulated)
        self.scratch = Pool(self._create, min(_SCRATCH_BYTES, 2 * capabilities.max_binding_bytes))
        self.downloads = Pool(partial(self._create, usage=_USAGE.MAP_READ | _USAGE.COPY_DST), _DOWNLOAD_BYTES)
        # Submits run in order, so all can share these.
        self.parameters = self.gpu.create_buffer(size=_PARAMETER_BYTES, usage=_USAGE.UNIFORM | _USAGE.COPY_DST)
        self._ticks = self.gpu.create_buffer(size=_STAMPS, usage=_USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC)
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

    def _create(self, nbytes: int, usage: int = _STORAGE) -> Any:
        """Idle scratch memory is given back if there is no other room."""
        try:
            return self.gpu.create_buffer(size=nbytes, usage=usage)
        except wgpu.GPUError as error:
            if self.scratch.nbytes:
                self.trim()
                return self._create(nbytes, usage)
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

    def reserve(self, nbytes: int) -> Handle:
        return Handle(self._create(padded(nbytes)), padded(nbytes))

    def view(self, handle: Any, offset: int, nbytes: int) -> Handle:
        return Handle(handle.buffer, padded(nbytes), offset, handle)

    def trim(self) -> None:
        self.scratch.trim()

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

    def submit(self, batch: _Batch, ranges: Sequence[Range] = (), target: Handle | None = None) -> None:
        """Run the kernels, then copy the ranges and the kernels' timestamps to the `target`."""
        with self._lock:
            try:
                if batch.parameters:
                    self.gpu.queue.write_buffer(self.parameters, 0, batch.parameters)
                encoder = self.gpu.create_command_encoder()
                used = [each.whole or each for each in (*batch.handles, *(handle for handle, *_ in ranges))]
                for each in (stale := {each for each in used if each.is_stale}):
                    encoder.clear_buffer(each.buffer, 0, each.nbytes)
                if batch.dispatches:
                    self._encode(encoder, batch, target)
                for handle, offset, nbytes, at in ranges:
                    assert target is not None
                    encoder.copy_buffer_to_buffer(handle.buffer, offset, target.buffer, _STAMPS + at, padded(nbytes, 4))
                # `finish` raises if the device is lost, and the lock keeps a write from losing it after that.
                self.gpu.queue.submit([encoder.finish()])
            except wgpu.GPUError as error:
                raise self.explain(error, KernelError, f"{self.name} refused its commands") from error
            for each in stale:
                each.is_stale = False

    def _encode(self, encoder: Any, batch: _Batch, target: Handle | None) -> None:
        stamps = {"query_set": self.clock, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
        compute = encoder.begin_compute_pass(timestamp_writes=stamps if self.clock and target else None)
        for pipeline, bindings, groups in batch.dispatches:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bindings)
            compute.dispatch_workgroups(groups)
        compute.end()
        if self.clock and target:
            encoder.resolve_query_set(self.clock, 0, 2, self._ticks, 0)
            encoder.copy_buffer_to_buffer(self._ticks, 0, target.buffer, 0, _STAMPS)

    def _write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        """Running out of memory here loses the device."""
        with self._lock:
            if buffer.handle.is_stale:
                self.submit(_Batch(handles=[buffer.handle]))
            try:
                self.gpu.queue.write_buffer(buffer.handle.buffer, offset, data)
            except wgpu.GPUError as error:
                raise self.explain(error, TransferError, f"{self.name} failed to take {len(data):,} bytes") from error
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
        self._batch = _Batch()

    def _reserve(self, nbytes: int, *, zeroed: bool = False) -> Handle:
        is_limited = settings().memory_limit is not None
        if is_limited and self._batch.dispatches:
            self.submit()  # or they would keep memory alive that is counted as free
        if is_limited or self.is_lasting:
            return self.device.reserve(nbytes)  # WebGPU zeroes every new buffer
        return self.device.scratch.take(nbytes, zeroed=zeroed)

    def _zeros(self, nbytes: int) -> Handle:
        return self._reserve(nbytes, zeroed=True)

    def _launch(self, kernel: Kernel, program: Program, groups: int, handles: list[Any], arguments: Arguments) -> None:
        device, (pipeline, layout) = self.device, program.handle
        values = [0, *(arguments[value.attribute] for value in kernel.parameters)]
        packed = struct.pack(f"<{len(values)}Q", *values).ljust(padded(8 * len(values), _ALIGNMENT), b"\0")
        if len(self._batch.parameters) + len(packed) > _PARAMETER_BYTES:
            self.submit()
        batch = self._batch
        parameters = Handle(device.parameters, len(packed), len(batch.parameters))
        try:
            bindings = _bind_group(device.gpu, layout, [parameters, *handles])
        except wgpu.GPUError as error:
            raise device.explain(error, KernelError, f"wgpu refused the buffers of kernel {kernel.name!r}") from error
        batch.parameters += packed
        batch.handles += handles
        batch.dispatches.append((pipeline, bindings, groups))

    def submit(self) -> None:
        batch, self._batch = self._batch, _Batch()
        self.device.submit(batch)

    def _read(self, handle: Any, offset: int, nbytes: int) -> tuple[Bytes, float]:
        data, seconds = np.empty(nbytes, np.uint8), 0.0
        for at in range(0, nbytes, _BLOCK_BYTES):
            block = data[at : at + _BLOCK_BYTES]
            seconds += self._read_into(block, [(handle, offset + at, len(block), 0)])
        return data, seconds

    def _read_all(self, ranges: Sequence[Range], size: int) -> tuple[Bytes, float]:
        data = np.empty(size, np.uint8)
        return data, self._read_into(data, ranges)

    def _read_into(self, data: Bytes, ranges: Sequence[Range]) -> float:
        device, batch, self._batch = self.device, self._batch, _Batch()
        target, start = device.downloads.take(_STAMPS + len(data)), perf_counter()
        device.submit(batch, ranges, target)
        try:
            _wait(target.buffer.map_async("READ_NOSYNC", 0, target.nbytes))
            seconds = perf_counter() - start if batch.dispatches else 0.0
            mapped = target.buffer.read_mapped(copy=False)
            first, last = struct.unpack_from("<2Q", mapped)
            _copy_out(target, np.frombuffer(mapped, np.uint8, len(data), _STAMPS), data)
            target.buffer.unmap()
        except (wgpu.GPUError, RuntimeError) as error:
            raise device.explain(error, TransferError, f"reading from {device.name} failed") from error
        return min(seconds, max(0, last - first) * device.tick_seconds) if device.clock else seconds


def _bind_group(gpu: Any, layout: Any, handles: Sequence[Handle]) -> Any:
    """`create_bind_group`, without the checks in Python that take most of a launch's time. wgpu has its own."""
    fields = [
        {"binding": at, "buffer": each.buffer._internal, "offset": each.offset, "size": each.nbytes}
        for at, each in enumerate(handles)
    ]
    entries = ffi.new("WGPUBindGroupEntry[]", fields)
    descriptor = {"layout": layout._internal, "entryCount": len(fields), "entries": entries}
    made = libf.wgpuDeviceCreateBindGroup(gpu._internal, ffi.new("WGPUBindGroupDescriptor *", descriptor))
    return GPUBindGroup("", made, gpu)


def _copy_out(target: Handle, mapped: Bytes, data: Bytes) -> None:
    """Each thread holds the `target`, whose memory it may still be reading after Ctrl-C."""

    def copy(at: int, _alive: Handle = target) -> None:
        data[at : at + _THREAD_BYTES] = mapped[at : at + _THREAD_BYTES]

    parallel_copy(copy, range(0, len(data), _THREAD_BYTES))


def _wait(promise: Any) -> None:
    """`sync_wait` alone has no time limit, and so would not hear Ctrl-C."""
    while not promise._thread_event.wait(PATIENCE):
        pass
    promise.sync_wait()
