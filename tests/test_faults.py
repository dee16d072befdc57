"""Interruptions, threads, forks and lost devices: none may hang, abort or give a wrong answer."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from threading import Event, Timer, main_thread

import numpy as np
import polars as pl
import pytest
from conftest import find_device
from oracle import assert_same

import gpukit as gk
from gpukit.backends import discovery, ledger, threads

pytestmark = pytest.mark.usefixtures("own_memory")
x, row = pl.col("x"), pl.int_range(20_000)
FRAME = pl.select(x=(row + 1).sqrt(), key=(row % 7).cast(pl.String))


def grouped(table, least=0):
    return table.filter(x > least).group_by("key", maintain_order=True).agg(x.sum(), pl.len())


def agrees(table, frame=FRAME, least=0):
    assert_same(grouped(table, least).collect(), grouped(frame.lazy(), least).collect(engine="in-memory"))


@pytest.mark.parametrize("limit", [None, 100_000])
def test_an_interruption_at_any_copy_leaves_all_in_order(device, monkeypatch, limit):
    frame = FRAME.head(12_000)
    table, enter, used = gk.upload(frame), ledger._enter, device.memory.used
    gk.Config(memory_limit=limit)
    for stop in count(0, 3):
        copies = count()

        def interrupting(*entry, copies=copies, stop=stop):
            if next(copies) == stop:
                raise KeyboardInterrupt
            enter(*entry)

        with monkeypatch.context() as patch:
            patch.setattr(ledger, "_enter", interrupting)
            try:
                agrees(gk.append(table, frame.head(9)), pl.concat([frame, frame.head(9)]))
            except KeyboardInterrupt:
                pass
            else:
                break
        agrees(table, frame)
        assert device.memory.used <= used
    assert stop > 3


@contextmanager
def ctrl_c_before(release):
    """The block waits until `release` is called, which is after it has been interrupted, or else as a last resort."""
    timers = Timer(0.2, signal.pthread_kill, (main_thread().ident, signal.SIGINT)), Timer(30, release)
    for timer in timers:
        timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
        assert not timers[1].finished.is_set()
    finally:
        timers[1].cancel()
        release()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="there are no signals to threads")
def test_ctrl_c_is_heard_while_a_device_or_a_thread_is_awaited():
    from gpukit.backends import wgpu

    promise, done = wgpu.wgpu.GPUPromise("never kept", None), Event()
    with ctrl_c_before(promise._thread_event.set):
        wgpu._wait(promise)
    with ctrl_c_before(done.set):
        threads.on_each(lambda is_slow: is_slow and done.wait(), [False, True])


@pytest.mark.parametrize("limit", [None, 150_000])
def test_eight_threads(backend, limit):
    gk.Config(memory_limit=limit)
    shared = gk.append(gk.upload(FRAME.head(19_000)), FRAME.tail(1000))

    def work(number):
        own = FRAME.head(100 * number + 1)
        for least in range(3):
            agrees(shared, FRAME, 10 * number + least)
        agrees(gk.append(gk.upload(own), own), pl.concat([own, own]))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def output_of(script, backend):
    options = {"cwd": Path(gk.__file__).parents[1], "env": {**os.environ, "GPUKIT_BACKEND": backend}}
    return subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120, **options).split()


FORK = """
import os, sys, polars as pl, gpukit as gk
frame = pl.DataFrame({"x": [1, 2, 3]})
table = gk.upload(frame)
query = table.select(pl.col("x").sum())
query.collect()
if os.fork() == 0:
    for work in (query.collect, table.head(2).collect, lambda: gk.upload(frame), lambda: gk.to_device([1])):
        try:
            work()
        except gk.NoDeviceError as error:
            print("forked" in str(error), flush=True)
    del work, query, table
    os._exit(0)
print(os.wait()[1], query.collect().item())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_gets_an_error(backend):
    assert output_of(FORK, backend) == ["True"] * 4 + ["0", "6"]


LATE = """
import atexit, threading, polars as pl, gpukit as gk
table = gk.upload(pl.select(x=pl.int_range(10**6)))
def work():
    threading.main_thread().join()
    print(gk.upload(table.collect()).collect()["x"].sum())
atexit.register(lambda: print(table.collect().height))
threading.Thread(target=work).start()
"""


def test_large_copies_after_the_main_thread_has_ended(backend):
    assert output_of(LATE, backend) == ["499999500000", "1000000"]


@pytest.fixture
def doomed(monkeypatch):
    """A wgpu device that no other test uses."""
    find_device("wgpu")
    monkeypatch.delitem(discovery._found, "wgpu")
    with gk.Config(backend="wgpu"):
        yield find_device("wgpu")


USES = {
    "a known query": lambda table, array: grouped(table).collect(),
    "a new query": lambda table, array: table.filter(x > 9).collect(),
    "an append": lambda table, array: gk.append(table, FRAME).collect(),
    "a download": lambda table, array: array.to_numpy(),
    "a vector operation": lambda table, array: gk.sparse.scale(array, 2),
    "a limit": lambda table, array: (gk.Config(memory_limit=10**5), table.collect()),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_lost_wgpu_device(doomed, use):
    table, array = gk.upload(FRAME), gk.to_device(np.arange(9))
    agrees(table)
    doomed.gpu.destroy()
    for _ in range(2):
        with pytest.raises(gk.NoDeviceError, match="was lost"):
            use(table, array)
    agrees(gk.upload(FRAME))


def test_an_upload_is_the_first_to_meet_a_lost_device(doomed):
    doomed.gpu.destroy()
    agrees(gk.upload(FRAME))


def test_a_device_that_is_lost_with_work_ready_to_submit(doomed):
    queue = doomed.queue(gk.run.Recorder())
    doomed.gpu.destroy()
    with pytest.raises(gk.NoDeviceError, match="was lost"):
        queue.submit()


def test_a_fatal_cuda_error_says_to_restart():
    cuda = pytest.importorskip("gpukit.backends.cuda")
    device = object.__new__(cuda.CudaDevice)
    device.name, device.fault = "a card", ""
    assert "restart" not in str(device.explain(cuda.runtime.CUDARuntimeError(1)))
    device.check()
    device.explain(cuda.runtime.CUDARuntimeError(700))
    with pytest.raises(gk.NoDeviceError, match=r"restart.*illegal memory access"):
        device.check()
