"""Runs expressions of the IR on arrays, to hold them against NumPy."""

import itertools

import numpy as np

from gpukit.kernels.rows import unpack
from gpukit.kernels.words import split_words
from gpukit.run import Recorder
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import F32, F64, I32, I64, U32, U64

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


def words_written(device, k, groups, per_thread=1, **arguments):
    """Launch a kernel whose threads each write some words to `OUT`."""
    queue = device.queue(Recorder())
    out = queue.scratch(4 * per_thread * groups * k.group_size, zeroed=False)
    queue.launch(k.finish(), groups, arguments | {"out": out})
    return queue.download(out, out.nbytes).view(np.uint32)


def assert_same_bits(got, want):
    assert got.dtype == want.dtype
    same = (got.view(f"u{got.itemsize}") == want.view(f"u{got.itemsize}")) | ((got != got) & (want != want))
    assert same.all(), f"{(~same).sum()} differ, such as {got[~same][:4]} for {want[~same][:4]}"
