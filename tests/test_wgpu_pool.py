"""wgpu's buffers are reused, and nothing of their earlier use shows."""

import numpy as np
import polars as pl
import pytest
from conftest import find_device
from oracle import check

import gpukit as gk
from gpukit.backends import wgpu
from gpukit.backends.wgpu_pool import Pool
from gpukit.kernels.compact import running_totals
from gpukit.run import Recorder

ONES = np.full(1000, 255, np.uint8)


@pytest.fixture
def device():
    with gk.Config(backend="wgpu", strict=True):
        found = find_device("wgpu")
        found.trim()
        yield found


def soil(device):
    """Leave one idle buffer, full of ones."""
    queue = device.queue(Recorder())
    queue.send(used := queue.scratch(1000, zeroed=False), 0, ONES)
    return used.handle.buffer


def test_reused_memory_is_zero_for_any_queue(device):
    earlier = soil(device)
    zeros = device.queue(Recorder()).scratch(1000, zeroed=True)
    assert zeros.handle.buffer is earlier
    assert not device.queue(Recorder()).fetch(zeros.window(256, 512)).any()


def test_a_write_to_reused_memory_is_not_cleared(device):
    soil(device)
    queue = device.queue(Recorder())
    queue.send(zeros := queue.scratch(1000, zeroed=True), 0, ONES[:4])
    assert queue.download(zeros, 1000).tolist() == [255] * 4 + [0] * 996


def test_memory_is_not_reused_while_commands_wait_for_it(device):
    queue = device.queue(Recorder())
    waiting = running_totals(queue, queue.upload(np.arange(250, dtype="u4")), 250).handle.buffer
    assert soil(device) is not waiting


def test_a_pool_stays_within_its_bound(device):
    pool = Pool(device._create, 1 << 16)
    held = [pool.take(size) for size in [*range(100, 30_000, 700), 40_000]]
    assert 1 << 15 < pool.nbytes <= 1 << 16
    del held
    assert len({pool.take(5000).buffer for _ in range(3)}) == 1


def test_a_download_that_was_interrupted_harms_no_other(device, monkeypatch):
    array = gk.to_device(np.arange(99))

    def interrupt(*_):
        raise KeyboardInterrupt

    for step in ("_wait", "_copy_out"):
        with monkeypatch.context() as patch:
            patch.setattr(wgpu, step, interrupt)
            with pytest.raises(KeyboardInterrupt):
                array.to_numpy()
        assert array.to_numpy().tolist() == list(range(99))


def test_long_downloads_and_batches_are_cut(device, monkeypatch):
    for name, size in ("_BLOCK_BYTES", 4096), ("_THREAD_BYTES", 1000), ("_PARAMETER_BYTES", 512):
        monkeypatch.setattr(wgpu, name, size)
    check(pl.select(x=pl.int_range(5001) * 7919 % 5001), lambda t: t.sort("x"))


def test_free_and_a_limit_empty_the_pool(device):
    table = gk.upload(pl.DataFrame({"x": [2, 1]}))
    for release in lambda: gk.Config(memory_limit=10**12), lambda: gk.free(table):
        with gk.Config():
            table.sort("x").collect()
            assert device.scratch.nbytes
            release()
        assert not device.scratch.nbytes
