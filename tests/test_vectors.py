"""Arithmetic on resident arrays equals NumPy's."""

import dataclasses

import numpy as np
import pytest
from test_sparse import whole_numbers

import gpukit as gk
from gpukit.sparse import add, dot, multiply, norm, scale, vdot


def check_operations(first, second, size):
    rng = np.random.default_rng(0)
    x, y = whole_numbers(rng, size, first), whole_numbers(rng, size, second)
    a, b = gk.to_device(x), gk.to_device(y)
    with gk.no_downloads():
        arrays = add(a, b), add(a, b, scale=0.5), multiply(a, b), scale(a, 3)
        scalars = dot(a, b), vdot(a, b), gk.sparse.sum(a)
        norms = norm(a), norm(a, 1)
    for got, want in zip(arrays, (x + y, x + 0.5 * y, x * y, x * 3), strict=True):
        np.testing.assert_array_equal(got.to_numpy(), want, strict=True)
    for got, want in zip(scalars, (x.dot(y), np.vdot(x, y), x.sum()), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_allclose(norms, (np.linalg.norm(x), abs(x * 1.0).sum()), rtol=1e-6, strict=True)


@pytest.mark.quick
@pytest.mark.parametrize("size", [0, 1, 9001])
def test_float64(backend, size):
    check_operations("f8", "f8", size)


@pytest.mark.parametrize(("first", "second"), [("c8", "f4"), ("i1", "?")])
def test_mixed_dtypes(backend, first, second):
    check_operations(first, second, 300)


@pytest.mark.parametrize(("first", "second"), [("f8", "f8"), ("c8", "f4"), ("i1", "?"), ("?", "?")])
def test_the_cpu(first, second):
    with gk.Config(backend="cpu"):
        check_operations(first, second, 300)


def test_arrays_larger_than_one_binding(device, monkeypatch):
    monkeypatch.setattr(device, "capabilities", dataclasses.replace(device.capabilities, max_binding_bytes=1008))
    x, y = np.arange(300.0), np.arange(300, dtype="i4")
    total = add(gk.to_device(x), gk.to_device(y))
    np.testing.assert_array_equal(total.to_numpy(), x + y)
    assert gk.sparse.sum(total) == (x + y).sum()


def test_a_sum_reads_back_one_scalar_and_a_new_factor_compiles_nothing(simulator):
    x = gk.to_device(np.ones(5000))
    assert gk.sparse.sum(scale(x, 2.0)) == 10_000
    before, programs = gk.transfers(), len(simulator.programs)
    assert gk.sparse.sum(scale(x, 3.0)) == 15_000
    assert gk.transfers() - before == gk.Transfers(metadata_reads=1, metadata_bytes=8)
    assert len(simulator.programs) <= programs


def test_bad_operands_are_refused(simulator):
    x = gk.to_device([1.0, 2.0])
    with gk.Config(backend="cpu"):
        elsewhere = gk.to_device([1.0, 2.0])
    for error, cause, call in [
        (ValueError, r"shapes \(2,\) and \(1,\)", lambda: add(x, gk.to_device([1.0]))),
        (ValueError, "on the cpu backend", lambda: dot(x, elsewhere)),
        (ValueError, "ord", lambda: norm(x, 3)),
        (TypeError, "to_device", lambda: scale(np.ones(2), 2)),
        (TypeError, "not ndarray", lambda: multiply(x, np.ones(2))),
        (TypeError, "gpukit.Array", lambda: dot(x, 2)),
        (TypeError, "float16", lambda: norm(gk.to_device(np.ones(2, "f2")))),
    ]:
        with pytest.raises(error, match=cause):
            call()
