"""Polars queries and sparse products on the GPU.

table = gpukit.upload(frame)
table.group_by("zone").agg(pl.col("tip").mean()).collect()
gpukit.last_run()
"""

from gpukit import sparse
from gpukit.backends.array import Array, to_device
from gpukit.backends.discovery import DeviceInfo, devices
from gpukit.backends.ledger import Transfers, no_downloads, transfers
from gpukit.config import Config
from gpukit.errors import DeviceMemoryError, GpukitError, KernelError, NoDeviceError, TransferError, UnsupportedError
from gpukit.query.explain import explain
from gpukit.query.upload import upload
from gpukit.run import Run, history, last_run

__all__ = [
    "Array",
    "Config",
    "DeviceInfo",
    "DeviceMemoryError",
    "GpukitError",
    "KernelError",
    "NoDeviceError",
    "Run",
    "TransferError",
    "Transfers",
    "UnsupportedError",
    "devices",
    "explain",
    "history",
    "last_run",
    "no_downloads",
    "sparse",
    "to_device",
    "transfers",
    "upload",
]
