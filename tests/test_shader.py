"""The IR means the same on every backend, and its verifier refuses what is not valid."""

import itertools

import numpy as np
import pytest
from elementwise import FLOATS, INTEGERS, OUT, assert_same_bits, elementwise, samples

import gpukit as gk
from gpukit.shader.builder import Builder
from gpukit.shader.types import I32, I64, U32
from gpukit.shader.values import constant, parameter

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("of", INTEGERS, ids=str)
def test_integer_operations_wrap_and_keep_their_sign(device, of):
    a, b = samples(of, 0), samples(of, 1)
    got = elementwise(device, of, lambda x, y: (x * y + (x >> 7) - (y << 3)).min(x ^ y).max(~x & y), a, b)
    assert_same_bits(got, np.maximum(np.minimum(a * b + (a >> 7) - (b << 3), a ^ b), ~a & b))
    b = np.maximum(b, 1)
    assert_same_bits(elementwise(device, of, lambda x, y: x / y, a, b), (a - np.fmod(a, b)) // b)


def test_a_widened_integer_compares_with_a_constant(device):
    values = samples(I32, 0)
    got = elementwise(device, I32, lambda x: ((x * 3).cast(I64) < -100).cast(U32), values)
    assert_same_bits(got, (values * 3 < -100).astype(np.uint32))


FLOAT_OPERATIONS = {
    "add": (lambda x, y: x + y, np.add),
    "sub": (lambda x, y: x - y, np.subtract),
    "mul": (lambda x, y: x * y, np.multiply),
    "div": (lambda x, y: x / y, np.divide),
    "unfolded": (lambda x, _: x - x + x / x, lambda x, _: x - x + x / x),
    "unfused": (lambda x, y: x * y + x, lambda x, y: x * y + x),
    "unordered": (lambda x, y: x + y - x, lambda x, y: x + y - x),
    "floor": (lambda x, _: x.floor(), lambda x, _: np.floor(x)),
    "trunc": (lambda x, _: x.trunc(), lambda x, _: np.trunc(x)),
}


@pytest.mark.parametrize("name", FLOAT_OPERATIONS)
@pytest.mark.parametrize("of", FLOATS, ids=str)
def test_float_operations_round_as_the_cpu_does(device, of, name):
    ours, numpys = FLOAT_OPERATIONS[name]
    a, b = samples(of, 0), samples(of, 1)
    with np.errstate(all="ignore"):
        assert_same_bits(elementwise(device, of, ours, a, b), numpys(a, b))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(INTEGERS + FLOATS, 2)), ids=str)
def test_casts(device, source, target):
    values = samples(source, 0)
    with np.errstate(all="ignore"):
        if source.kind == "f" and target.kind != "f":
            info = np.iinfo(target.numpy)
            values = values[(values >= float(info.min)) & (values < float(info.max + 1))]
        assert_same_bits(elementwise(device, source, lambda x: x.cast(target), values), values.astype(target.numpy))


def test_equal_expressions_are_one_value():
    x = parameter("x")
    assert x * 3 + 1 is x * 3 + 1
    assert (x + 0) * 1 is x
    assert constant(2**31) * 2 is constant(0)


def test_a_value_has_no_truth_while_tracing():
    with pytest.raises(TypeError, match="use `when` or `select`"):
        bool(parameter("x") < 3)


def mixed_types(k):
    k.store(OUT, k.local_id, (k.local_id + constant(1, I64)).cast(U32))


def divergent_barrier(k):
    with k.when(k.local_id < 3):
        k.barrier()


def barrier_in_uneven_loop(k):
    with k.loop(k.local_id, 100, 64):
        k.barrier()


def out_of_scope(k):
    with k.when(k.local_id < 3):
        loaded = k.load(OUT, k.local_id)
    k.store(OUT, k.local_id, loaded)


def atomic_on_plain_memory(k):
    k.atomic("add", OUT, k.local_id, constant(1))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (mixed_types, "add cannot take"),
        (divergent_barrier, "barrier"),
        (barrier_in_uneven_loop, "barrier"),
        (out_of_scope, "outside the block"),
        (atomic_on_plain_memory, "atomic_add cannot take"),
    ],
)
def test_the_verifier_refuses(write, message):
    k = Builder("bad", 64)
    write(k)
    with pytest.raises(gk.KernelError, match=message):
        k.finish()
