"""The IR means the same on every backend, and its verifier refuses what is not valid."""

import itertools

import numpy as np
import pytest
from elementwise import FLOATS, INTEGERS, OUT, assert_same_bits, elementwise, samples, words_written

import gpukit as gk
from gpukit.run import Recorder
from gpukit.shader.builder import Builder
from gpukit.shader.functions import Function
from gpukit.shader.ir import Memory
from gpukit.shader.types import I32, I64, U32, U64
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
    "sqrt": (lambda x, _: x.sqrt(), lambda x, _: np.sqrt(x)),
    "sqrt of a square": (lambda x, _: (x * x).sqrt(), lambda x, _: np.sqrt(x * x)),
    "over a sqrt": (lambda x, y: x / y.sqrt(), lambda x, y: x / np.sqrt(y)),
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


def test_leading_zeros(device):
    values = np.concatenate([samples(U32, 0), np.uint32(1) << np.arange(32, dtype=np.uint32)])
    got = elementwise(device, U32, lambda x: x.leading_zeros(), values)
    assert got.tolist() == [32 - value.bit_length() for value in values.tolist()]


@pytest.mark.parametrize("of", [U32, U64], ids=str)
def test_one_thread_claims_a_cell_and_the_others_see_its_value(device, of):
    if of is U64 and "atomic64" not in device.capabilities.features:
        pytest.skip("the device lacks 64-bit atomics")
    cells, scale = Memory("cells", of, atomic=True), 1 << of.bits - 16
    k, queue = Builder("claims", 64), device.queue(Recorder())
    old = k.claim(cells, k.global_id & 7, (k.global_id + 1).cast(of) * scale)
    k.store(OUT, k.global_id, (old / scale).cast(U32))
    buffers = {"cells": queue.upload(np.array([0] * 7 + [999 * scale], of.numpy).view(np.uint32))}
    buffers["out"] = queue.scratch(4 * 256, zeroed=False)
    queue.launch(k.finish(), 4, buffers)
    seen = queue.download(buffers["out"], 4 * 256).view(np.uint32)
    held = queue.download(buffers["cells"], of.bits).view(of.numpy) // scale
    want = np.tile(held, 32)
    want[held[:7] - 1] = 0
    assert held[7] == 999
    assert ((held[:7] - 1) % 8).tolist() == list(range(7))
    assert seen.tolist() == want.tolist()


def test_one_thread_of_each_workgroup_claims_its_memory(device):
    cell, first = Memory("cell", U32, atomic=True, length=1), constant(0)
    k = Builder("claims", 64)
    with k.when(k.local_id.eq(0)):
        k.store(cell, first, constant(0))
    k.barrier()
    k.store(OUT, k.global_id, k.claim(cell, first, k.local_id + 1))
    for seen in words_written(device, k, 3).reshape(3, 64):
        assert seen.tolist() == [0 if thread == seen.argmin() else seen.argmin() + 1 for thread in range(64)]


def test_each_thread_repeats_for_as_long_as_it_needs(device):
    k = Builder("collatz", 64)
    number, steps, going = (k.variable(each) for each in (k.global_id + 1, constant(0), k.global_id > 0))
    with k.repeat(going):
        now = number.get()
        number.set((now & 1).eq(0).select(now >> 1, now * 3 + 1))
        going.set(number.get() > 1)
        steps.set(steps.get() + 1)  # the turn in which the variable falls still runs to its end
    k.store(OUT, k.global_id, steps.get())

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    assert words_written(device, k, 2).tolist() == [collatz(n) for n in range(1, 129)]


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


def barrier_in_repeat(k):
    with k.repeat(k.variable(k.local_id < 3)):
        k.barrier()


def repeat_on_a_number(k):
    with k.repeat(k.variable(k.local_id)):
        pass


def call_with_another_type(k):
    k.store(OUT, k.local_id, *Function.traced("twice", lambda x: x + x, U32)(k.local_id.cast(I32)))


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
        (barrier_in_repeat, "barrier"),
        (repeat_on_a_number, "while cannot take"),
        (call_with_another_type, "call cannot take"),
        (out_of_scope, "outside the block"),
        (atomic_on_plain_memory, "atomic_add cannot take"),
    ],
)
def test_the_verifier_refuses(write, message):
    k = Builder("bad", 64)
    write(k)
    with pytest.raises(gk.KernelError, match=message):
        k.finish()
