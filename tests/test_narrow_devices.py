"""Devices without f64 or 64-bit integers give the same bits, through 32-bit integer arithmetic."""

import itertools
import operator
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from elementwise import FLOATS, INTEGERS, OUT, assert_same_bits, elementwise, samples, words_written
from oracle import check

import gpukit as gk
from gpukit.kernels.rows import MAX_ROWS_PER_THREAD
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory
from gpukit.shader.types import F32, F64, I64, U32, U64, UNSIGNED
from gpukit.shader.values import bit_pattern, constant, parameter

on_wgpu = pytest.mark.parametrize("backend", ["wgpu"], indirect=True)


@pytest.fixture(autouse=True)
def _let_numpy_overflow():
    with np.errstate(all="ignore"):
        yield


def hard_samples(of, seed, count=20_000):
    """Also long runs of equal bits, which make carries, ties and wrong first guesses at a digit."""
    rng, word = np.random.default_rng([seed, of.bits]), UNSIGNED[of.bits].numpy

    def below(stop):
        return rng.integers(0, stop, count, word)

    def one_of(*choices):
        return np.choose(rng.integers(0, len(choices), count), choices)

    noise, run = below(1 << of.bits), (1 << below(of.bits)) - (1 << below(of.bits))
    bits = one_of(noise >> below(of.bits), noise << below(of.bits), run, run ^ 1 << below(of.bits))
    if of.kind == "f":  # exponents near the subnormals, infinity, one another and the integers' ends
        fraction = np.finfo(of.numpy).nmant
        top = (1 << of.bits - 1 - fraction) - 1
        field = one_of(below(3), top - below(3), top // 2 - 3 + below(6), top // 2 - 66 + below(132))
        bits = bits & (1 << fraction) - 1 | field << fraction | below(2) << of.bits - 1
    return np.concatenate([samples(of, seed), bits.view(of.numpy)])


def flags(*conditions):
    return sum((condition.cast(U32) << at for at, condition in enumerate(conditions)), constant(0))


def assert_compares_as_numpy(device, of, a, b):
    a, b = np.concatenate([a, a]), np.concatenate([b, a])
    got = elementwise(device, of, lambda x, y: flags(x < y, x <= y), a, b)
    assert_same_bits(got, ((a < b) + 2 * (a <= b)).astype(np.uint32))


FLOAT_OPERATIONS = {
    "add": (operator.add, np.add),
    "sub": (operator.sub, np.subtract),
    "mul": (operator.mul, np.multiply),
    "div": (operator.truediv, np.divide),
    "sqrt": (lambda x, _: x.sqrt(), lambda x, _: np.sqrt(x)),
    "floor": (lambda x, _: x.floor(), lambda x, _: np.floor(x)),
    "trunc": (lambda x, _: x.trunc(), lambda x, _: np.trunc(x)),
    "constants": (lambda x, y: (x / 3 - 1) * y + x * 0, lambda x, y: (x / 3 - 1) * y + x * 0),
}


@pytest.mark.parametrize("name", FLOAT_OPERATIONS)
@pytest.mark.parametrize("of", FLOATS, ids=str)
def test_float_operations(narrow, of, name):
    (ours, numpys), a, b = FLOAT_OPERATIONS[name], hard_samples(of, 0), hard_samples(of, 1)
    assert_same_bits(elementwise(narrow, of, ours, a, b), numpys(a, b))


def test_float64_on_native_64_bit_integers(keep_only):
    device, a, b = keep_only("int64"), hard_samples(F64, 0), hard_samples(F64, 1)
    for ours, numpys in FLOAT_OPERATIONS.values():
        assert_same_bits(elementwise(device, F64, ours, a, b), numpys(a, b))


@pytest.mark.parametrize("of", FLOATS, ids=str)
def test_float_comparisons(narrow, of):
    a, b = hard_samples(of, 0), hard_samples(of, 1)
    ordered = ~(np.isnan(a) | np.isnan(b))
    assert_compares_as_numpy(narrow, of, a[ordered], b[ordered])


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(INTEGERS + FLOATS, 2)), ids=str)
def test_casts(narrow, source, target):
    values = hard_samples(source, 0)
    if source.kind == "f" and target.kind != "f":
        info = np.iinfo(target.numpy)
        values = values[(np.trunc(values) >= float(info.min)) & (values < float(info.max + 1))]
    assert_same_bits(elementwise(narrow, source, lambda x: x.cast(target), values), values.astype(target.numpy))


@pytest.mark.parametrize("target", [I64, F32, F64], ids=str)
def test_a_boolean_becomes_a_number(narrow, target):
    values = samples(U32, 0)
    assert_same_bits(
        elementwise(narrow, U32, lambda x: (x > 7).cast(target), values), (values > 7).astype(target.numpy)
    )


def either(function):
    return function, function


INTEGER_OPERATIONS = {
    "add": either(operator.add),
    "sub": either(operator.sub),
    "mul": either(operator.mul),
    "div": (operator.truediv, lambda x, y: (x - np.fmod(x, y)) // y),
    "rem": (operator.mod, np.fmod),
    "min": (lambda x, y: x.min(y), np.minimum),
    "max": (lambda x, y: x.max(y), np.maximum),
    "eq": (lambda x, y: (x | y).eq(x).select(x, y), lambda x, y: np.where(x | y == x, x, y)),
    "bitwise": either(lambda x, y: (x & ~y) + (x | y) * 3 - (x ^ y) * 5),
    "shl": (lambda x, y: x << (y.cast(U32) & 63), lambda x, y: x << (y & 63)),
    "shr": (lambda x, y: x >> (y.cast(U32) & 63), lambda x, y: x >> (y & 63)),
    "fixed shifts": either(lambda x, y: sum(((x << by) ^ (y >> by) for by in (1, 31, 32, 33, 63)), x)),
}


@pytest.mark.parametrize("name", INTEGER_OPERATIONS)
@pytest.mark.parametrize("of", [I64, U64], ids=str)
def test_integer_operations(narrow, of, name):
    (ours, numpys), a, b = INTEGER_OPERATIONS[name], hard_samples(of, 0), hard_samples(of, 1)
    if name in ("div", "rem"):
        b[(b == 0) | (b == -1) & (a == -(2**63))] = 1
    assert_same_bits(elementwise(narrow, of, ours, a, b), numpys(a, b))


@pytest.mark.parametrize("of", [I64, U64], ids=str)
def test_integer_comparisons(narrow, of):
    assert_compares_as_numpy(narrow, of, hard_samples(of, 0), hard_samples(of, 1))


@pytest.mark.quick
@pytest.mark.parametrize(("of", "step"), [(U64, 2**33 - 1), (I64, -(2**31) - 1), (F64, 0.1)], ids=str)
def test_parameters_variables_and_memory(narrow, of, step):
    k, cells = Builder("wide_state", 64), Memory("cells", of, atomic=False, length=64)
    total, turns, going = k.variable(constant(0, of)), k.variable(constant(0)), k.variable(k.local_id > 0)
    with k.repeat(going):
        total.set(total.get() + parameter("step", of))
        turns.set(turns.get() + 1)
        going.set(turns.get() < k.local_id)
    k.store(cells, k.local_id, total.get())
    k.barrier()
    k.store(replace(OUT, type=of), k.local_id, k.load(cells, constant(63) - k.local_id))
    got = words_written(narrow, k, 1, per_thread=2, step=bit_pattern(step, of)).view(of.numpy)
    assert_same_bits(got, np.array([0] + [step] * 63, of.numpy).cumsum()[::-1].copy())


def test_64_bit_atomics_are_refused(narrow):
    k = Builder("wide_atomic", 64)
    k.atomic("max", Memory("out", U64, atomic=True), k.local_id, constant(1, U64))
    with pytest.raises(gk.UnsupportedError, match=r"the device lacks 64-bit atomics$"):
        words_written(narrow, k, 1, per_thread=2)


@on_wgpu
@pytest.mark.parametrize("of", [U64, F64], ids=str)
def test_the_wgpu_device_really_lacks_the_types(narrow, of):
    limits = narrow.gpu.limits
    assert limits["max-storage-buffers-per-shader-stage"] == narrow.capabilities.max_bindings == 8
    assert limits["max-compute-invocations-per-workgroup"] == narrow.capabilities.max_group_size == 256
    assert limits["max-compute-workgroup-storage-size"] == narrow.capabilities.workgroup_bytes == 16 << 10
    k = Builder("native", 64)
    k.store(OUT, k.local_id, k.local_id.cast(of).cast(U32))
    with pytest.raises(gk.KernelError, match="wgpu refused"):
        narrow.compile(k.finish())


def random_frame(rows):
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "key": rng.integers(0, 5, rows),
            "small": rng.integers(-99, 99, rows),
            "large": rng.integers(-(2**62), 2**62, rows),
            "single": rng.normal(0, 100, rows).astype(np.float32),
            "double": rng.normal(0, 100, rows),
            "price": rng.integers(0, 9999, rows) / 100,
        }
    )


key, small, large, single, double, price = map(pl.col, random_frame(0).columns)
FRAME = random_frame(700).with_columns(pl.when(small % 9 > 0).then(each) for each in (large, single, double))
ROW_QUERIES = {
    "unchanged": lambda t: t.filter(key > 1),
    "integers": lambda t: t.filter(large > 2**40).select(a=large * small + 1, b=large // small, c=large % 10**10),
    "Float32": lambda t: t.filter(single < 50).select(a=single * single + 0.1, b=single / (single - 1)),
    "Float64 comparisons": lambda t: t.filter(double > price, price.is_between(0.07, 60.5)),
    "Float64": lambda t: t.select(a=price * (1 - double), b=large / price, c=double.cast(pl.Int64)),
}
SUMS = [pl.len(), pl.col("large", "single", "double", "price").sum(), pl.col("small", "double").mean().name.suffix("_")]


@pytest.mark.parametrize("name", ROW_QUERIES)
def test_rows_match_polars_to_the_bit(narrow, name):
    run = check(FRAME, ROW_QUERIES[name], exact=True)
    assert run.sources
    assert not any(f": {of} " in source or f"const {of} " in source for of in (I64, U64, F64) for source in run.sources)


@pytest.mark.quick
def test_totals_match_polars(narrow):
    check(FRAME, lambda t: t.filter(double > -50).select(*SUMS, top=single.max(), least=small.min()))


@pytest.mark.parametrize("strategy", ["single_pass", "multi_pass", "histogram"])
def test_groups_match_polars(narrow, strategy):
    with gk.Config(strategy=strategy):
        check(FRAME, lambda t: t.group_by(key).agg(large.sum(), double.mean(), single.min()), ordered=False)


def test_64_bit_extremes_match_polars(narrow):
    check(FRAME, lambda t: t.select(large.min(), double.max()), exact=True)
    check(FRAME, lambda t: t.group_by(key).agg(large.max(), double.min()), ordered=False, exact=True)


@pytest.mark.parametrize("strategy", ["hash", "sort"])
def test_any_keys_and_statistics(narrow, strategy):
    aggregates = single.std(), double.median(), large.n_unique().alias("distinct"), large.last()
    with gk.Config(strategy=strategy):
        check(FRAME, lambda t: t.group_by(k=large // 8 * 2**40, maintain_order=True).agg(aggregates))


@pytest.mark.parametrize("kept", [["int64"], ["int64", "float32", "float64"]], ids="+".join)
def test_a_device_with_some_of_the_features(keep_only, kept):
    keep_only(*kept)
    check(FRAME, ROW_QUERIES["Float64"], exact=True)
    check(FRAME, ROW_QUERIES["Float32"], exact=True)


def test_a_new_literal_compiles_nothing(narrow):
    table = gk.upload(FRAME)
    for least in (0.5, 7.25):
        assert table.filter(double > least).select(pl.len()).collect().item() == (FRAME["double"] > least).sum()
    assert not gk.last_run().timings.get("compile")


@on_wgpu
def test_a_thread_divides_as_many_rows_as_it_may_be_given(narrow, monkeypatch):
    """Lavapipe would end it early if a division took a loop."""
    threads = narrow.capabilities.max_group_size
    monkeypatch.setattr(narrow, "capabilities", replace(narrow.capabilities, concurrent_threads=threads))
    frame = random_frame(threads * MAX_ROWS_PER_THREAD).select(small, large, single, double)
    quotients = [large // small, single / (single + 1), double / (double + 1)]
    assert gk.upload(frame).select(quotients).collect().equals(frame.select(quotients))
    roots = frame["double"].abs().to_numpy()
    assert_same_bits(elementwise(narrow, F64, lambda x: x.sqrt(), roots), np.sqrt(roots))
