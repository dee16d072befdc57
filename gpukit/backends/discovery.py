"""Finds devices. Nothing is imported or started until a backend is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from threading import Lock

from gpukit.backends.device import Device
from gpukit.backends.simulator import SimulatorDevice
from gpukit.config import requested_backend, settings
from gpukit.errors import NoDeviceError

CPU_NAME = "CPU (Polars)"


@dataclass(frozen=True)
class DeviceInfo:
    """A backend's device or, if it is not `available`, the `reason` and how to get it.

    `index` is the number of a CUDA card.
    """

    backend: str
    name: str
    available: bool
    emulated: bool = False
    reason: str = ""
    index: int = 0

    def __str__(self) -> str:
        return f"{self.backend:<10} {self.name if self.available else f'missing: {self.reason}'}"


def _open_cuda(index: int | None = None) -> Device:
    try:
        from gpukit.backends.cards import open_card
    except ImportError as error:
        raise NoDeviceError(
            f"CuPy cannot be imported ({error}); on a machine with an NVIDIA GPU, install gpukit's `cuda` extra"
        ) from error
    return open_card(index)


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
    """The backend's device, or why there is none. Of several CUDA cards, it is the one that was current."""
    return _opened(backend, _OPENERS[backend])


def _opened(key: str, opener: Callable[[], Device]) -> Device | str:
    with _lock:
        known = _found.get(key)
        if known is None or (isinstance(known, Device) and known.needs_replacing()):
            try:
                _found[key] = opener()
            except NoDeviceError as error:
                _found[key] = str(error)
            except Exception as error:  # a broken installation fails in any way, and must not stop `auto`
                _found[key] = f"it failed to start: {type(error).__name__}: {error}"
        return _found[key]


def _find_card(backend: str, index: int) -> Device | str:
    if isinstance(first := find(backend), str) or first.index == index:
        return first
    if not 0 <= index < first.cards:
        return f"it has no device {index}"
    return _opened(f"{backend}:{index}", partial(_open_cuda, index))


def _find_all(backend: str) -> list[Device | str]:
    first = find(backend)
    return [first] if isinstance(first, str) else [_find_card(backend, index) for index in range(first.cards)]


def has_started() -> bool:
    """Whether `current_device` answers at once."""
    backend = requested_backend()
    return ("cuda" if backend == "auto" else backend) in _found


def _checked(backend: str, found: Device | str) -> Device:
    if isinstance(found, str):
        raise NoDeviceError(f"the {backend} backend is missing: {found}")
    found.check()
    return found


def device_for(backend: str) -> Device | None:
    """`None` is the CPU."""
    if backend != "auto":
        return None if backend == "cpu" else _checked(backend, find(backend))
    found = map(find, ("cuda", "wgpu"))
    device = next((each for each in found if isinstance(each, Device) and not each.emulated), None)
    return device and _checked(backend, device)


def upload_devices() -> Sequence[Device | None]:
    """Where uploads go now. `None` is the CPU."""
    wanted, backend = settings().devices, requested_backend()
    if isinstance(wanted, tuple):
        return [
            None if each.backend == "cpu" else _checked(each.backend, _find_card(each.backend, each.index))
            for each in wanted
        ]
    return (wanted and _every_gpu(backend)) or [device_for(backend)]


def _every_gpu(backend: str) -> list[Device]:
    """wgpu's adapter counts unless it is an NVIDIA card, which CUDA has listed or has been told to hide."""
    if backend not in ("auto", "cuda"):
        return []
    gpus = [_checked("cuda", each) for each in _find_all("cuda") if isinstance(each, Device)]
    if backend == "auto" and isinstance(adapter := find("wgpu"), Device) and not adapter.emulated:
        is_counted = any("NVIDIA" in adapter.name or card.name in adapter.name for card in gpus)
        gpus += [] if is_counted else [_checked("wgpu", adapter)]
    return gpus


def current_device() -> Device | None:
    """Where what cannot be spread goes now."""
    return upload_devices()[0]


def devices() -> list[DeviceInfo]:
    """Each backend's devices, or why it has none. This starts the drivers."""
    listed = [
        DeviceInfo(backend, "", available=False, reason=device, index=index)
        if isinstance(device, str)
        else DeviceInfo(backend, device.name, not device.fault, device.emulated, device.fault, index)
        for backend in _OPENERS
        for index, device in enumerate(_find_all(backend))
    ]
    return [*listed, DeviceInfo("cpu", CPU_NAME, available=True)]
