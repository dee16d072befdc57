"""One fixture runs each test on each backend.

With CI set, a missing wgpu device is a failure, and every kernel is compiled by NVRTC as well.
"""

import os
from dataclasses import replace
from functools import cache
from weakref import WeakValueDictionary

import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, settings

import gpukit as gk
from gpukit.backends import discovery
from gpukit.backends.memory import Memory
from gpukit.kernels import ordering
from gpukit.query.plans import strategy
from gpukit.query.resident import catalog
from gpukit.shader.builder import Builder
from gpukit.shader.cuda import CudaRenderer

IN_CI = bool(os.environ.get("CI"))
# What WebGPU promises of every device.
WEBGPU_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 16 << 10,
}

# Each example compiles kernels, so shrinking one takes minutes. Only the profile "shrinking" does.
settings.register_profile(
    "shrinking", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("seeded", settings.get_profile("shrinking"), phases=[Phase.explicit, Phase.generate])
settings.register_profile("fresh", settings.get_profile("seeded"), derandomize=False, print_blob=True)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def find_device(name):
    """The backend's device. Skips the test, with the reason, if there is none."""
    device = discovery.find(name)
    if isinstance(device, str):
        (pytest.fail if IN_CI and name != "cuda" else pytest.skip)(device)
    return device


@pytest.fixture(params=["simulator", "wgpu", "cuda"])
def backend(request):
    """Selects a backend in strict mode, so that a fallback cannot pass for a kernel."""
    find_device(request.param)
    with gk.Config(backend=request.param, strict=True):
        yield request.param


@pytest.fixture(params=["simulator", "cpu"])
def anywhere(request):
    """A device and the CPU, in strict mode."""
    with gk.Config(backend=request.param, strict=True):
        yield request.param


@pytest.fixture
def device(backend):
    return find_device(backend)


@cache
def _weak_wgpu_device(features):
    from gpukit.backends.wgpu import WgpuDevice

    return WgpuDevice(features, WEBGPU_LIMITS)


@pytest.fixture
def keep_only(device, monkeypatch):
    """A function that leaves the backend with just the features named, and gives its device.

    On wgpu that is another device, which was created without the rest and with WebGPU's default limits.
    """

    def keep(*names):
        features = device.capabilities.features & set(names)
        if device.backend == "wgpu":
            monkeypatch.setitem(discovery._found, "wgpu", _weak_wgpu_device(features))
        else:
            monkeypatch.setattr(device, "capabilities", replace(device.capabilities, features=features))
        return find_device(device.backend)

    return keep


@pytest.fixture
def narrow(keep_only):
    """Each backend's device, in strict mode, with nothing but 32-bit integers."""
    return keep_only()


@pytest.fixture
def many_groups(monkeypatch):
    """Has small tables take the paths of large ones: estimates, finishing on the device, radix selection."""
    monkeypatch.setattr(strategy, "FEW_GROUPS", 0)
    monkeypatch.setattr(ordering, "FEW_ROWS", 4)


@pytest.fixture
def simulator():
    """For behaviour that does not depend on the device."""
    with gk.Config(backend="simulator", strict=True):
        yield find_device("simulator")


@pytest.fixture
def own_memory(monkeypatch):
    """Leaves the tables and arrays that other tests still hold out of every count and limit."""
    monkeypatch.setattr(catalog, "_tables", WeakValueDictionary())
    for each in discovery._found.values():
        if not isinstance(each, str):
            monkeypatch.setattr(each, "memory", Memory(each))


@pytest.fixture(autouse=True)
def _restore_settings():
    with gk.Config(), pl.Config():
        yield


@pytest.fixture(autouse=IN_CI, scope="session")
def _compile_every_kernel_with_nvrtc():
    from gpukit.backends.nvrtc import compile_source

    compile_once, finish = cache(compile_source), Builder.finish

    def finish_and_compile(builder):
        kernel = finish(builder)
        assert compile_once(CudaRenderer(kernel).source(), 90)
        return kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Builder, "finish", finish_and_compile)
        yield
