"""Arithmetic in a user's kernel is NumPy's: values and dtypes."""

import numpy as np
import pytest
from elementwise import FLOATS, INTEGERS, assert_same_bits, samples

import gpukit as gk
from gpukit.kernels.custom.ufuncs import UFUNCS
from gpukit.shader.types import F32, F64, I32, I64, U32

APPROXIMATE = [np.exp, np.log, np.power, np.tanh, np.sin, np.cos, np.arctan2]


def both(formulas, x, y):
    """For each formula, what one kernel gives and what NumPy does. Results travel in their widest type."""
    with np.errstate(all="ignore"):
        wanted = [np.asarray(formula(x, y)) for formula in formulas]

    @gk.kernel
    def evaluate(k, x, y, integers, reals):
        with k.when(k.global_id < x.size):
            for at, formula in enumerate(formulas):
                result = formula(x[k.global_id], y[k.global_id])
                assert result.dtype == wanted[at].dtype, at
                (reals if result.dtype.kind == "f" else integers)[at, k.global_id] = result

    outs = [gk.to_device(np.zeros((len(formulas), len(x)), dtype)) for dtype in (np.int64, np.float64)]
    evaluate(gk.to_device(x), gk.to_device(y), *outs, threads=len(x))
    integers, reals = (out.to_numpy() for out in outs)
    with np.errstate(all="ignore"):
        return [
            ((reals if want.dtype.kind == "f" else integers)[at].astype(want.dtype), want)
            for at, want in enumerate(wanted)
        ]


def called(ufunc):
    return lambda x, y: ufunc(*(x, y)[: ufunc.nin])


@pytest.mark.parametrize("of", INTEGERS + FLOATS, ids=str)
def test_exact_functions(backend, of):
    ufuncs = [
        each for each, (kinds, _) in UFUNCS.items() if each not in APPROXIMATE and (of.kind in kinds or kinds == "f")
    ]
    for ufunc, (got, want) in zip(ufuncs, both(list(map(called, ufuncs)), samples(of, 0), samples(of, 1)), strict=True):
        zero = want.dtype.type(0)  # NumPy's choice between 0.0 and -0.0 depends on the processor
        with np.errstate(all="ignore"):
            assert_same_bits(*((got + zero, want + zero) if ufunc in (np.minimum, np.maximum) else (got, want)))


@pytest.mark.parametrize("of", FLOATS, ids=str)
def test_elementary_functions_are_within_four_ulp(backend, of):
    for got, want in both(list(map(called, APPROXIMATE)), samples(of, 0), samples(of, 1)):
        is_finite = np.isfinite(want)
        assert_same_bits(got[~is_finite], want[~is_finite])
        np.testing.assert_array_max_ulp(got[is_finite], want[is_finite], 4)


@pytest.mark.quick
@pytest.mark.parametrize(("first", "second"), [(I32, U32), (F32, I32), (I64, F32), (F32, F64)], ids=str)
def test_types_mix_as_in_numpy(backend, first, second):
    formulas = [
        lambda x, y: x * y,
        lambda x, y: 3 - x + y / 2,
        lambda x, _: x * 0.1,
        lambda x, _: x**2,
        lambda x, _: np.float64(1.5) * x,
        lambda x, y: (np.int32(3) < x) & ~(y >= 2) | (x == y),
        lambda x, y: (x > 0) * y,
        lambda x, y: np.where(x > y, x, 7),
        lambda x, y: np.where(x, -np.inf, np.where(y > 1, np.nan, x)),
        lambda x, _: x.astype(bool).astype(np.float32),
        lambda x, _: 1 / (x * 0),
    ]
    for got, want in both(formulas, samples(first, 0)[:2000], samples(second, 1)[:2000]):
        assert_same_bits(got, want)


def test_uint64_never_goes_through_floats(backend):
    comparisons = [np.less, np.greater_equal, np.equal, np.not_equal]
    formulas = [*map(called, comparisons), lambda x, y: y > x, lambda x, _: x > -1]
    unsigned, signed = np.uint64([2**62 + 1, 2**64 - 1, 0, 5]), np.int64([2**62, -1, -(2**63), 5])
    for got, want in both(formulas, unsigned, signed):
        assert_same_bits(got, want)

    @gk.kernel(group_size=4)
    def scramble(k, x, step):
        x[k.global_id] = (x[k.global_id] + step) ^ x[k.global_id] % x.size

    scramble(array := gk.to_device(unsigned), 3, groups=1)
    assert_same_bits(array.to_numpy(), (unsigned + 3) ^ unsigned % 4)


def test_a_variable_is_narrowed_only_if_its_dtype_was_named(simulator):
    def kept(dtype):
        @gk.kernel(group_size=1)
        def keep(k, x):
            total = k.variable(0, dtype)
            total.value += x[0]
            x[0] = total.value

        keep(array := gk.to_device([2**40 + 1]), groups=1)
        return array.to_numpy().item()

    assert (kept(np.int64), kept(np.int32)) == (2**40 + 1, 1)
    with pytest.raises(TypeError, match=r"holds int32 and was given int64; give k\.variable a dtype"):
        kept(None)


@pytest.mark.quick
def test_numbers_given_as_arguments(backend):
    @gk.kernel(group_size=1)
    def keep(k, flag, small, large, single, real, integers, reals):
        assert (small * np.float32(1)).dtype == (real * np.float32(1)).dtype == single.dtype == np.float32
        for at, number in enumerate([flag, small, large]):
            integers[at] = number
        reals[0], reals[1] = single, real

    integers, reals = gk.to_device(np.zeros(3, np.int64)), gk.to_device(np.zeros(2))
    keep(True, -5, -(2**40), np.float32(0.1), -np.inf, integers, reals, groups=1)
    assert integers.to_numpy().tolist() == [1, -5, -(2**40)]
    assert reals.to_numpy().tolist() == [float(np.float32(0.1)), -np.inf]
