"""The public names. `gpukit` loads them on first use, since NumPy and PyArrow are slow to import."""

import gpukit.sparse as sparse
from gpukit.backends.array import Array
from gpukit.backends.discovery import DeviceInfo, devices
from gpukit.backends.ledger import Transfers, no_downloads, transfers
from gpukit.config import Config
from gpukit.errors import DeviceMemoryError, GpukitError, KernelError, NoDeviceError, TransferError, UnsupportedError
from gpukit.kernels.custom import kernel
from gpukit.query.compare import Comparison, compare
from gpukit.query.engine import Engine
from gpukit.query.explain import explain
from gpukit.query.resident.append import append
from gpukit.query.resident.arrays import to_device
from gpukit.query.resident.distribute import distribute
from gpukit.query.resident.residents import free, memory
from gpukit.query.resident.upload import upload
from gpukit.run import Run, Share, history, last_run

__all__ = [
    "Array",
    "Comparison",
    "Config",
    "DeviceInfo",
    "DeviceMemoryError",
    "Engine",
    "GpukitError",
    "KernelError",
    "NoDeviceError",
    "Run",
    "Share",
    "TransferError",
    "Transfers",
    "UnsupportedError",
    "append",
    "compare",
    "devices",
    "distribute",
    "explain",
    "free",
    "history",
    "kernel",
    "last_run",
    "memory",
    "no_downloads",
    "sparse",
    "to_device",
    "transfers",
    "upload",
]
