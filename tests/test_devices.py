"""Finding devices, and what happens in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from conftest import find_device

import gpukit as gk
from gpukit.backends import discovery
from gpukit.backends.simulator import SimulatorDevice

FRAME = pl.DataFrame({"x": [1, 2, 3]})


def python(*arguments, **environment):
    root = Path(gk.__file__).parent.parent
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=root,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def script(text, **environment):
    done = python("-c", text, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.quick
def test_importing_starts_nothing():
    text = """
import os, sys, threading, polars as pl
from polars.lazyframe.engine_config import _select_engine
state = lambda: (pl.Config.state(), dict(os.environ), threading.active_count(), _select_engine("auto"))
before = state()
import gpukit as gk
assert state() == before and "pyarrow" not in sys.modules
assert "upload" in dir(gk) and not hasattr(gk, "download")
assert (gk.last_run(), gk.history(), gk.transfers()) == (None, [], gk.Transfers())
print(sorted({"cupy", "cupy_backends", "wgpu", "IPython", "ipywidgets"} & set(sys.modules)))
"""
    assert script(text) == "[]"


def test_the_affinity_in_the_environment_is_kept():
    text = """
import os, sys, polars as pl, gpukit as gk
assert gk.upload(pl.DataFrame({"x": [1, 2]})).sum().collect().item() == 3 and not gk.last_run().fallbacks
assert not {"cupy", "wgpu"} & set(sys.modules)
print(pl.lazyframe.engine_config._select_engine("auto").name, os.environ["POLARS_ENGINE_AFFINITY"])
"""
    assert script(text, POLARS_ENGINE_AFFINITY="in-memory", GPUKIT_BACKEND="simulator") == "in-memory in-memory"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_opengl_is_never_loaded():
    find_device("wgpu")
    text = """
import gpukit as gk
assert gk.to_device([1, 2]).to_numpy().tolist() == [1, 2]
print(open("/proc/self/maps").read())
"""
    libraries = script(text, GPUKIT_BACKEND="wgpu")
    assert "libwgpu_native" in libraries
    if find_device("wgpu").emulated:  # NVIDIA's Vulkan driver lives in its OpenGL libraries, and loads them itself
        assert "libEGL.so" not in libraries
        assert "libGL.so" not in libraries


def test_the_command_lists_devices_and_checks_a_query():
    done = python("-m", "gpukit", GPUKIT_BACKEND="auto")
    assert done.returncode == 0, done.stderr
    assert all(f"\n  {device.backend} " in done.stdout for device in gk.devices())
    assert "the answer matches Polars'" in done.stdout


@pytest.fixture
def machine(monkeypatch):
    """Pretends that each backend has a "hardware" device, a "software" one, or a reason for none."""

    def set_up(**backends):
        for backend, kind in backends.items():
            found = kind
            if kind in ("hardware", "software"):
                found = SimulatorDevice()
                found.backend, found.emulated = backend, kind == "software"
            monkeypatch.setitem(discovery._found, backend, found)

    return set_up


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cuda", "wgpu", "chosen"),
    [
        ("hardware", "hardware", "cuda"),
        ("missing", "hardware", "wgpu"),
        ("missing", "software", "cpu"),
        ("missing", "missing", "cpu"),
    ],
)
def test_auto_never_picks_an_emulation(machine, cuda, wgpu, chosen):
    machine(cuda=cuda, wgpu=wgpu)
    with gk.Config(backend="auto"):
        assert gk.upload(FRAME).sum().collect().item() == 6
        assert gk.last_run().backend == gk.to_device([1]).backend == chosen


def test_devices_lists_every_backend():
    listed = gk.devices()
    assert [device.backend for device in listed] == ["cuda", "wgpu", "simulator", "cpu"]
    for device in listed:
        assert bool(device.name) == device.available != bool(device.reason)
        assert ("emulation" in str(device)) == device.emulated
    assert listed[2].emulated


@pytest.mark.parametrize(("backend", "advice"), [("cuda", "`cuda` extra"), ("wgpu", "pip install wgpu")])
def test_a_missing_library_says_how_to_get_it(monkeypatch, backend, advice):
    monkeypatch.setattr(discovery, "_found", {})
    monkeypatch.setitem(sys.modules, f"gpukit.backends.{backend}", None)
    monkeypatch.delitem(sys.modules, "gpukit.backends.cards", raising=False)
    with gk.Config(backend=backend):
        for use in (lambda: gk.upload(FRAME), lambda: gk.to_device([1])):
            with pytest.raises(gk.NoDeviceError, match=f"the {backend} backend is missing.*{advice}"):
                use()


@pytest.mark.parametrize("error", [RuntimeError, OSError, AttributeError])
def test_auto_steps_over_a_broken_installation(machine, monkeypatch, error):
    def fail():
        raise error("out of order")

    monkeypatch.setattr(discovery, "_found", {})
    monkeypatch.setitem(discovery._OPENERS, "cuda", fail)
    machine(wgpu="hardware")
    with gk.Config(backend="auto"):
        assert gk.to_device([1]).backend == "wgpu"
    assert "out of order" in gk.devices()[0].reason


def test_the_command_says_why_a_backend_is_missing(machine, monkeypatch, capsys):
    from gpukit.__main__ import main

    machine(cuda="no card", wgpu="no adapter")
    monkeypatch.setattr(sys, "argv", ["gpukit"])
    with gk.Config(backend="cuda"):
        assert main() == 1
    printed = capsys.readouterr()
    assert "missing: no adapter" in printed.out
    assert "the cuda backend is missing: no card" in printed.err
