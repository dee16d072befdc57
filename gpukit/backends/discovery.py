"""Finds devices. Nothing is imported or started until a backend is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock

from gpukit.backends.device import Device
from gpukit.backends.simulator import SimulatorDevice
from gpukit.config import requested_backend
from gpukit.errors import NoDeviceError

CPU_NAME = "CPU (Polars)"


@dataclass(frozen=True)
class DeviceInfo:
    """A backend's device or, if it is not `available`, the `reason` and how to get it."""

    backend: str
    name: str
    available: bool
    emulated: bool = False
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.backend:<10} {self.name if self.available else f'missing: {self.reason}'}"


def _open_cuda() -> Device:
    try:
        from gpukit.backends.cuda import CudaDevice
    except ImportError as error:
        raise NoDeviceError(
            f"CuPy cannot be imported ({error}); on a machine with an NVIDIA GPU, install gpukit's `cuda` extra"
        ) from error
    return CudaDevice()


def _open_wgpu() -> Device:
    try:
        from gpukit.backends.wgpu import WgpuDevice
    except (ImportError, OSError) as error:
        raise NoDeviceError(f"wgpu cannot be imported ({error}); install it with `pip install wgpu`") from error
    return WgpuDevice()


_OPENERS: dict[str, Callable[[], Device]] = {"cuda": _open_cuda, "wgpu": _open_wgpu, "simulator": SimulatorDevice}
_found: dict[str, Device | str] = {}
_lock = Lock()


def find(backend: str) -> Device | str:
    """The backend's device, or why there is none."""
    with _lock:
        known = _found.get(backend)
        if known is None or (isinstance(known, Device) and known.needs_replacing()):
            try:
                _found[backend] = _OPENERS[backend]()
            except NoDeviceError as error:
                _found[backend] = str(error)
            except Exception as error:  # a broken installation fails in any way, and must not stop `auto`
                _found[backend] = f"it failed to start: {type(error).__name__}: {error}"
        return _found[backend]


def has_started() -> bool:
    """Whether `current_device` answers at once."""
    backend = requested_backend()
    return ("cuda" if backend == "auto" else backend) in _found


def current_device() -> Device | None:
    """Where uploads go now. `None` is the CPU."""
    backend = requested_backend()
    if backend == "cpu":
        return None
    if backend == "auto":
        found = map(find, ("cuda", "wgpu"))
        device = next((each for each in found if isinstance(each, Device) and not each.emulated), None)
    elif isinstance(named := find(backend), str):
        raise NoDeviceError(f"the {backend} backend is missing: {named}")
    else:
        device = named
    if device is not None:
        device.check()
    return device


def devices() -> list[DeviceInfo]:
    """An entry for each backend: the device found, or why there is none. This starts the drivers."""
    listed = [
        DeviceInfo(backend, "", available=False, reason=device)
        if isinstance(device := find(backend), str)
        else DeviceInfo(backend, device.name, not device.fault, device.emulated, device.fault)
        for backend in _OPENERS
    ]
    return [*listed, DeviceInfo("cpu", CPU_NAME, available=True)]
