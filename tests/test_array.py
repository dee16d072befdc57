"""Typed transfers, and the ledger that counts them."""

import dataclasses

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from conftest import find_device

import gpukit as gk

DTYPES = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c16", "?"]
GRID = np.arange(105, dtype=np.int16).reshape(3, 5, 7)
LAYOUTS = {
    "empty": GRID.ravel()[:0],
    "empty grid": GRID[:, :0],
    "scalar": np.array(-3, np.int8),
    "grid": GRID,
    "strided": GRID.ravel()[::3],
    "reversed": GRID[::-1, :, ::-2],
    "transposed": GRID.T,
    "broadcast": np.broadcast_to(np.uint8(7), (3, 3)),
    "big-endian": GRID.astype(">f8"),
    "unaligned": np.frombuffer(bytes(range(33)), np.int64, offset=1),
}


def assert_round_trip(array):
    resident = gk.to_device(array)
    back = resident.to_numpy()
    native = array.astype(array.dtype.newbyteorder("="))
    assert (resident.shape, resident.dtype, resident.nbytes) == (native.shape, native.dtype, native.nbytes)
    assert (type(back), back.shape, back.dtype) == (np.ndarray, native.shape, native.dtype)
    assert back.tobytes() == native.tobytes()


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_comes_back(backend, dtype):
    noise = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, 37 * np.dtype(dtype).itemsize, np.uint8)
    assert_round_trip(noise.view(dtype))


@pytest.mark.parametrize("array", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_comes_back(backend, array):
    assert_round_trip(array)


def test_the_cpu_takes_every_layout_and_transfers_nothing():
    before = gk.transfers()
    with gk.Config(backend="cpu"), gk.no_downloads():
        for array in LAYOUTS.values():
            assert_round_trip(array)
    assert gk.transfers() == before


def test_an_array_of_several_blocks(backend):
    assert_round_trip(np.arange((9 << 20) + 3, dtype=np.uint32).astype(np.uint8))


@pytest.mark.parametrize("dtype", ["u1", "i8"])
@pytest.mark.parametrize("size", [256, 257, 1001])
def test_an_array_larger_than_one_binding(device, monkeypatch, dtype, size):
    monkeypatch.setattr(device, "capabilities", dataclasses.replace(device.capabilities, max_binding_bytes=256))
    assert_round_trip((np.arange(size) % 251).astype(dtype))


@pytest.mark.parametrize("name", ["simulator", "wgpu", "cuda", "cpu"])
def test_an_array_shares_no_memory_with_the_host(name):
    if name != "cpu":
        find_device(name)
    source = np.arange(5)
    with gk.Config(backend=name):
        resident = gk.to_device(source)
    source[:] = 0
    first = resident.to_numpy()
    first[:] = 1
    assert resident.to_numpy().tolist() == [0, 1, 2, 3, 4]
    assert first.tolist() == [1] * 5


def test_the_ledger_counts_each_way(backend):
    before = gk.transfers()
    resident = gk.to_device(np.zeros(5, np.int16))
    assert gk.transfers() - before == gk.Transfers(uploads=1, bytes_uploaded=10)
    with gk.no_downloads(), pytest.raises(gk.TransferError):
        resident.to_numpy()
    resident.to_numpy()
    assert gk.transfers() - before == gk.Transfers(uploads=1, bytes_uploaded=10, downloads=1, bytes_downloaded=10)


def test_an_array_describes_itself_without_a_download(simulator):
    with gk.no_downloads():
        resident = gk.to_device([[1.0, 2.0, 3.0]])
        assert (len(resident), resident.size) == (1, 3)
        assert repr(resident) == "Array(shape=(1, 3), dtype=dtype('float64'), backend='simulator')"
    with pytest.raises(TypeError, match="no length"):
        len(gk.to_device(1))


def test_numpy_does_not_download_in_silence(simulator):
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(gk.to_device([1, 2]))


@pytest.mark.parametrize(
    "array",
    [None, ["a"], [1, None], np.zeros(1, "M8[s]"), np.zeros(1, "i4,i4"), np.ma.array([1], mask=[True])],
    ids=str,
)
def test_what_is_not_numbers_is_refused(simulator, array):
    with pytest.raises(TypeError, match="to_device"):
        gk.to_device(array)


def test_dlpack_shares_memory_with_cupy():
    find_device("cuda")
    import cupy

    with gk.Config(backend="cuda"):
        resident = gk.to_device(GRID)
    with gk.no_downloads():
        shared = cupy.from_dlpack(resident)
    assert shared.data.ptr == cupy.from_dlpack(resident).data.ptr
    del resident
    np.testing.assert_array_equal(shared.get(), GRID)


def test_dlpack_needs_cuda(simulator):
    with pytest.raises(BufferError, match="cuda"):
        np.from_dlpack(gk.to_device([1]))


@pytest.mark.parametrize("kind", [pl.Series, pa.array, lambda values: pl.DataFrame({"x": values})])
def test_a_null_never_becomes_a_nan(kind):
    assert gk.to_device(kind([2**60 + 1])).to_numpy().item() == 2**60 + 1
    with pytest.raises(ValueError, match="has nulls"):
        gk.to_device(kind([2**60 + 1, None]))
