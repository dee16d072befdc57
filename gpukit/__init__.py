"""Polars queries and sparse products on the GPU.

table = gpukit.upload(frame)
table.group_by("zone").agg(pl.col("tip").mean()).collect()
gpukit.last_run()
"""

from typing import Any

from gpukit import sparse
from gpukit.backends.array import Array
from gpukit.backends.discovery import DeviceInfo, devices
from gpukit.backends.ledger import Transfers, no_downloads, transfers
from gpukit.config import Config
from gpukit.errors import DeviceMemoryError, GpukitError, KernelError, NoDeviceError, TransferError, UnsupportedError
from gpukit.kernels.custom import kernel
from gpukit.query.append import append
from gpukit.query.arrays import to_device
from gpukit.query.compare import Comparison, compare
from gpukit.query.distribute import distribute
from gpukit.query.engine import Engine
from gpukit.query.explain import explain
from gpukit.query.residents import free, memory
from gpukit.query.upload import upload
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


def load_ipython_extension(ipython: Any) -> None:
    """What `%load_ext gpukit` calls, to register `%gpuagg`."""
    from gpukit.widgets.magic import register

    register(ipython)
