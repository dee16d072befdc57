import argparse
import os
from importlib import import_module
from importlib.metadata import version

import polars as pl

import gpukit as gk

SUITES = (
    "latency",
    "upload",
    "bandwidth",
    "race",
    "variants",
    "sweep",
    "scale",
    "tpch",
    "flights",
    "sparse",
    "corners",
    "ways_in",
    "explorer",
    "long_day",
    "spread",
)
NEED_CUDA = ("upload", "bandwidth", "scale", "sparse", "long_day")

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument("suites", nargs="*", choices=SUITES, help="all, if none is named")
parser.add_argument("--rows", type=lambda text: int(float(text)), default=100_000_000)
options = parser.parse_args()

gk.Config(strict=True)
backend = gk.to_device([0]).backend
device = next(device.name for device in gk.devices() if device.backend == backend)
libraries = ", ".join(f"{name} {version(name)}" for name in ("polars", "duckdb", "numpy", "wgpu"))
print(f"{backend}: {device}; {os.cpu_count()} CPU cores, {pl.thread_pool_size()} for Polars; {libraries}")
for suite in options.suites or SUITES:
    if suite in NEED_CUDA and backend != "cuda":
        print(f"\nSkipped {suite}: it measures with CuPy, and the backend is not cuda.")
    else:
        import_module(f"benchmarks.{suite}").main(options.rows)
