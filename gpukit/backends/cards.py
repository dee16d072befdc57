"""Opens a CUDA card. CUDA works on a thread's current card, so with several, each call makes its own current."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from cupy.cuda import runtime

from gpukit.backends.cuda import CudaDevice, CudaQueue
from gpukit.backends.device import Queue
from gpukit.errors import NoDeviceError
from gpukit.run import Recorder


def _on_its_card(method: Callable[..., Any]) -> Any:
    """The thread's current card is the user's again afterwards."""

    @wraps(method)
    def switched(self: Any, *args: Any) -> Any:
        device = self.device if isinstance(self, Queue) else self
        if device.fault or (before := runtime.getDevice()) == device.index:
            return method(self, *args)
        runtime.setDevice(device.index)
        try:
            return method(self, *args)
        finally:
            runtime.setDevice(before)

    return switched


class _SwitchingQueue(CudaQueue):
    __del__ = _on_its_card(CudaQueue.__del__)
    _zeros = _on_its_card(CudaQueue._zeros)
    _launch = _on_its_card(CudaQueue._launch)
    _stream = _on_its_card(CudaQueue._stream)
    _read = _on_its_card(CudaQueue._read)
    _read_all = _on_its_card(CudaQueue._read_all)


class SwitchingDevice(CudaDevice):
    """One of several cards. A machine with one is spared the switching."""

    take = _on_its_card(CudaDevice.take)
    free_bytes = _on_its_card(CudaDevice.free_bytes)
    trim = _on_its_card(CudaDevice.trim)
    spill_space = _on_its_card(CudaDevice.spill_space)
    compile = _on_its_card(CudaDevice.compile)
    _staging = _on_its_card(CudaDevice._staging)
    _read_block = _on_its_card(CudaDevice._read_block)
    _write = _on_its_card(CudaDevice._write)

    def queue(self, recorder: Recorder) -> Queue:
        return _SwitchingQueue(self, recorder)


def open_card(index: int | None) -> CudaDevice:
    """With no index, the calling thread's current one."""
    try:
        cards = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise NoDeviceError(
            f"CUDA found no NVIDIA GPU with a driver for CUDA 13 (version 580 or later): {error}"
        ) from error
    return (CudaDevice if cards == 1 else SwitchingDevice)(runtime.getDevice() if index is None else index, cards)
