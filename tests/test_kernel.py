"""Kernels that users write: dispatch, arrays, workgroup memory, atomics and control flow."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import gpukit as gk

pytestmark = pytest.mark.quick


@gk.kernel
def saxpy(k, a, x, y):
    i = k.global_id
    with k.when(i < x.size):
        y[i] += a * x[i]


@gk.kernel(group_size=64)
def sums(k, x, out):
    tile, total = k.shared(k.group_size, x.dtype), k.variable(0, x.dtype)
    with k.loop(k.global_id, x.size, k.thread_count) as i:
        total.value += x[i]
    tile[k.local_id] = total.value
    for distance in (32, 16, 8, 4, 2, 1):
        k.barrier()
        with k.when(k.local_id < distance):
            tile[k.local_id] += tile[k.local_id + distance]
    with k.when(k.local_id == 0):
        out[k.group_id] = tile[0]


@gk.kernel
def copy(k, source, target):
    with k.loop(k.global_id, source.size, k.thread_count) as i:
        target[i] = source[i]


def zeros(shape, dtype=np.int32):
    return gk.to_device(np.zeros(shape, dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_kernel_gives_numpys_bits_and_records_its_run(backend, dtype):
    x, y = np.random.default_rng(0).normal(size=(2, 1000)).astype(dtype)
    result = gk.to_device(y)
    with gk.no_downloads():
        saxpy(0.1, gk.to_device(x), y=result, threads=1000)
    assert_array_equal(result.to_numpy(), y + 0.1 * x, strict=True)
    run = gk.last_run()
    assert (run.backend, run.strategy, run.reason) == (backend, "kernel", "saxpy, as 8 workgroups of 128 threads")
    assert run.bytes_uploaded == 0


def test_the_cpu_backend_emulates_and_transfers_nothing():
    @gk.kernel
    def trace(k, matrix, out):
        with k.when(k.global_id < 2):
            out.atomic_add(0, matrix[k.global_id, k.global_id + 1])

    before = gk.transfers()
    with gk.Config(backend="cpu"), gk.no_downloads():
        out = zeros(1)
        trace(gk.to_device(np.arange(6, dtype=np.int8).reshape(3, 2).T), out, groups=1)
        assert out.to_numpy().tolist() == [2 + 5]
    assert (gk.last_run().backend, gk.last_run().device) == ("cpu", "NumPy simulator (emulation)")
    assert (gk.transfers() - before).uploads == 0


def test_new_numbers_and_sizes_compile_nothing(backend):
    saxpy(1.0, zeros(5, float), zeros(5, float), threads=5)
    y = zeros(300, float)
    saxpy(-2.5, gk.to_device(np.ones(300)), y, threads=300)
    assert gk.last_run().timings["compile"] == 0
    assert set(y.to_numpy()) == {-2.5}


def test_threads_know_who_they_are(backend):
    @gk.kernel(group_size=3)
    def identify(k, out):
        for column, number in enumerate([k.group_id, k.local_id, k.group_size, k.group_count, k.thread_count]):
            out[k.global_id, column] = number

    identify(out := zeros((6, 5)), threads=4)
    assert out.to_numpy().tolist() == [[group, local, 3, 2, 6] for group in range(2) for local in range(3)]


def test_more_workgroups_than_one_launch_takes(backend):
    @gk.kernel(group_size=2)
    def number(k, out):
        out[k.global_id] = k.group_count - k.group_id

    number(out := zeros(140_000), groups=70_000)
    assert_array_equal(out.to_numpy(), np.arange(70_000, 0, -1).repeat(2))


def test_empty_arrays_and_empty_dispatches(backend):
    saxpy(1.0, zeros(0, float), empty := zeros(0, float), groups=1)
    saxpy(1.0, gk.to_device([1.0]), untouched := zeros(1, float), threads=0)
    assert (empty.to_numpy().tolist(), untouched.to_numpy().tolist()) == ([], [0])


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32, np.float64])
def test_a_tree_in_workgroup_memory(backend, dtype):
    x = np.arange(1024, dtype=dtype)
    sums(gk.to_device(x), out := zeros(4, dtype), groups=4)
    assert_array_equal(out.to_numpy(), x.reshape(4, 4, 64).sum((0, 2)))


def test_a_device_without_64_bit_types_gives_the_same_bits(narrow):
    x = np.random.default_rng(0).normal(size=200)
    saxpy(0.1, gk.to_device(x), y := gk.to_device(x), threads=200)
    assert_array_equal(y.to_numpy(), x + 0.1 * x)
    with pytest.raises(gk.KernelError, match="index 3 in y"):
        saxpy(0.1, zeros(4, float), zeros(3, float), threads=4)


def test_tiles_of_two_dimensions(backend):
    @gk.kernel(group_size=64)
    def transpose(k, matrix, out):
        tile, (row, column), left = k.shared((8, 8), matrix.dtype), (k.local_id // 8, k.local_id % 8), k.group_id * 8
        with k.when(left + column < matrix.shape[1]):
            tile[row, column] = matrix[row, left + column]
        k.barrier()
        with k.when(left + row < out.shape[0]):
            out[left + row, column] = tile[column, row]

    matrix = np.arange(8 * 21.0).reshape(8, 21)
    transpose(gk.to_device(matrix), out := zeros((21, 8), float), groups=3)
    assert_array_equal(out.to_numpy(), matrix.T)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_atomics(device, dtype):
    if np.dtype(dtype).itemsize == 8 and "atomic64" not in device.capabilities.features:
        pytest.skip("the device lacks 64-bit atomics")

    @gk.kernel
    def fold(k, x, out, tickets):
        item, local = x[k.global_id], k.shared(1, x.dtype)
        with k.when(k.local_id == 0):
            local[0] = 0
        k.barrier()
        local.atomic_add(0, item)
        k.barrier()
        with k.when(k.local_id == 0):
            out.atomic_add(0, local[0])
        out.atomic_min(1, item)
        out.atomic_max(2, item)
        out.atomic_or(3, item & 0x50)
        tickets[k.global_id] = out.atomic_add(4, 1)

    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 512, dtype)
    fold(
        gk.to_device(x), out := gk.to_device(np.array([0, limits.max, 0, 0, 0], dtype)), tickets := zeros(512), groups=4
    )
    assert out.to_numpy().tolist() == [x.sum(dtype=dtype), x.min(), x.max(), 0x50, 512]
    assert sorted(tickets.to_numpy()) == list(range(512))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_loop_is_pythons_range(backend, dtype):
    @gk.kernel(group_size=1)
    def walk(k, bounds, out):
        with k.loop(*(bounds[k.global_id, at] for at in range(3))) as i:
            out[k.global_id, 0] += 1
            out[k.global_id, 1] = i

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    bounds = [(0, 5, 1), (-7, 8, 3), (9, -2, -4), (3, 3, 1), (5, 0, 1), (0, 5, -1), (low, high, high), (high, low, low)]
    walk(gk.to_device(np.array([*bounds, (5, 0, 0)], dtype)), out := zeros((9, 2), dtype), groups=9)
    ranges = [list(range(*each)) for each in bounds]
    assert out.to_numpy().tolist() == [[len(each), each[-1] if each else 0] for each in [*ranges, []]]


def test_a_barrier_in_a_loop_that_the_whole_workgroup_takes(backend):
    @gk.kernel(group_size=32)
    def rotate(k, x, turns):
        ring = k.shared(32, x.dtype)
        with k.loop(turns + k.group_id):
            ring[k.local_id] = x[k.global_id]
            k.barrier()
            x[k.global_id] = ring[(k.local_id - 1) % 32]
            k.barrier()

    rotate(x := gk.to_device(np.arange(64)), 3, groups=2)
    assert x.to_numpy().tolist() == [*np.roll(range(32), 3), *np.roll(range(32, 64), 4)]


def test_each_thread_repeats_for_as_long_as_it_needs(backend):
    @gk.kernel
    def search(k, keys, out):
        low, high = k.variable(0), k.variable(keys.size)
        with k.repeat(lambda: low.value < high.value):
            middle = (low.value + high.value) // 2
            is_below = keys[middle] < k.global_id
            low.value, high.value = np.where(is_below, middle + 1, low.value), np.where(is_below, high.value, middle)
        out[k.global_id] = low.value

    keys = np.arange(11) ** 2
    search(gk.to_device(keys), out := zeros(128), groups=1)
    assert_array_equal(out.to_numpy(), np.searchsorted(keys, range(128)))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int16, np.uint16])
def test_narrow_arrays_are_read(backend, dtype):
    x = np.array([0, 1, -1, 127, -128, 32767, -32768]).astype(dtype)
    copy(gk.to_device(x), out := zeros(7), groups=1)
    assert out.to_numpy().tolist() == x.tolist()


def test_one_array_may_be_given_twice(backend):
    saxpy(2, x := gk.to_device(np.arange(200)), x, threads=200)
    assert_array_equal(x.to_numpy(), 3 * np.arange(200))


def test_writing_to_a_columns_array_leaves_the_table_alone(backend):
    table = gk.upload(pl.DataFrame({"x": np.random.default_rng(0).random(300)}))
    before = table.collect()
    saxpy(1.0, x := gk.to_device(table.select("x")), x, threads=300)
    assert_array_equal(x.to_numpy(), 2 * before["x"])
    assert table.collect().equals(before)


def test_an_array_of_several_bindings(device, monkeypatch):
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, max_binding_bytes=1024))
    source, target = gk.to_device(np.arange(600, dtype=np.int16)), zeros(600)
    assert (len(source.buffers), len(target.buffers)) == (2, 3)
    copy(source, target, groups=2)
    assert_array_equal(target.to_numpy(), np.arange(600))
    with pytest.raises(gk.KernelError, match="index 599 in target"):
        copy(source, zeros(599), groups=2)


def test_the_source_is_on_view_and_holds_none_of_the_users_text(backend):
    @gk.kernel
    def privatename(k, privateargument):
        tile = k.shared(128, np.int32, name="privatetile */")
        tile[k.local_id] = 1
        k.barrier()
        privateargument.atomic_add(0, tile[0])

    privatename(out := zeros(1), groups=1)
    cuda, wgsl = privatename.cuda(out), privatename.wgsl(out)
    assert out.to_numpy().tolist() == [128]
    assert "__syncthreads" in cuda
    assert "workgroupBarrier" in wgsl
    assert gk.last_run().sources == (cuda if backend == "cuda" else wgsl,)
    assert "private" not in cuda + wgsl


def test_the_manuals_examples_run(backend):
    page = (Path(__file__).parents[1] / "docs" / "kernels.md").read_text()
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert_array_equal(names["counts"].to_numpy(), np.bincount(names["digits"]))
