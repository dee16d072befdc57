"""The IR means the same on every backend, and its verifier refuses what is not valid."""

import itertools

import numpy as np
import pytest

import gpukit as gk
from gpukit.kernels.rows import unpack
from gpukit.kernels.words import split_words
from gpukit.run import Recorder
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import F32, F64, I32, I64, U32, U64
from gpukit.shader.values import constant, parameter

pytestmark = pytest.mark.quick
INTEGERS, FLOATS = [I32, U32, I64, U64], [F32, F64]
OUT = Memory("out", U32, atomic=False)


def samples(of, seed):
    """Edge values in every pairing, then random bits, then numbers of like size."""
    rng = np.random.default_rng(seed)
    if of.kind == "f":
        info = np.finfo(of.numpy)
        edges = [0.0, -0.0, 1, -1, 0.1, 3, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    else:
        info = np.iinfo(of.numpy)
        edges = [0, 1, 2, 7, info.max, info.max - 1, info.min, info.max // 2, info.max // 2 + 1, 2**24 + 1]
    paired = np.array([pair[seed] for pair in itertools.product(edges, repeat=2)], of.numpy)
    noise = rng.integers(0, 256, 1000 * of.bits // 8, np.uint8).view(of.numpy)
    return np.concatenate([paired, noise, np.abs(rng.normal(0, 1000, 1000)).astype(of.numpy)])


def elementwise(device, of, function, *operands):
    """Run `function` of the operands' elements on the device."""
    k, queue, length = Builder("elementwise", 64), device.queue(Recorder()), len(operands[0])
    with k.loop(k.global_id, length, k.thread_count) as row:
        result = function(*(unpack(f"in{at}", of.bits, row)[0].bitcast(of) for at in range(len(operands))))
        words = split_words(result)
        for at, word in enumerate(words):
            k.store(OUT, row * len(words) + at, word)
    buffers = {f"in{at}": queue.upload(operand.view(np.uint32)) for at, operand in enumerate(operands)}
    out = queue.scratch(4 * len(words) * length, zeroed=False)
    queue.launch(k.finish(), 4, buffers | {"out": out})
    return queue.download(out, out.nbytes).view(result.type.numpy)


def assert_same_bits(got, want):
    assert got.dtype == want.dtype
    same = (got.view(f"u{got.itemsize}") == want.view(f"u{got.itemsize}")) | ((got != got) & (want != want))
    assert same.all(), f"{(~same).sum()} differ, such as {got[~same][:4]} for {want[~same][:4]}"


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
