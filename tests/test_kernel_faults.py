"""A user's mistakes in a kernel are named, and damage nothing."""

import math
import re

import numpy as np
import polars as pl
import pytest

import gpukit as gk

pytestmark = pytest.mark.quick


def zeros(shape=64, dtype=np.int32):
    return gk.to_device(np.zeros(shape, dtype))


ACCESSES = {
    "read": lambda x, i: x[i],
    "write": lambda x, i: x.__setitem__(i, 7),
    "add": lambda x, i: x.atomic_add(i, 7),
    "max": lambda x, i: x.atomic_max(i, 7),
}


@pytest.mark.parametrize("access", ACCESSES)
@pytest.mark.parametrize("in_workgroup", [False, True])
def test_a_bad_index_raises_and_touches_nothing(backend, access, in_workgroup):
    @gk.kernel(group_size=64)
    def stray(k, cells, index):
        with k.when(k.global_id == 70):
            ACCESSES[access](k.shared(5, np.int32, name="cells") if in_workgroup else cells, index)

    table, cells = gk.upload(pl.DataFrame({"v": range(1000)})), zeros(5)
    for index in (5, -1, 2**31 - 1, 2**32, -(2**32), np.uint64(2**64 - 1)):
        message = f"in kernel 'stray', out of bounds: thread 70 used index {index} in cells, which has length 5\n"
        with pytest.raises(gk.KernelError, match=message + f'  test_kernel_faults.py, line [0-9]+: "{access}": lambda'):
            stray(cells, index, groups=2)
    assert not cells.to_numpy().any()
    assert table.select(pl.col("v").sum()).collect().item() == sum(range(1000))


def test_each_axis_is_checked_and_the_next_call_works(backend):
    @gk.kernel(group_size=1)
    def mark(k, grid, row, column):
        grid[row, column] = 1

    with pytest.raises(gk.KernelError, match="index 3 in axis 1 of grid, which has length 3"):
        mark(grid := zeros((2, 3)), 0, 3, groups=1)
    mark(grid, 1, 2, groups=1)
    assert grid.to_numpy().tolist() == [[0, 0, 0], [0, 0, 1]]


def test_of_many_faults_one_is_told_whole(backend):
    @gk.kernel
    def scatter(k, out):
        out[k.global_id * 3] = 1

    with pytest.raises(gk.KernelError) as caught:
        scatter(zeros(), groups=40)
    thread, index = map(int, re.search(r"thread (\d+) used index (\d+)", str(caught.value)).groups())
    assert index == 3 * thread >= 64


def test_a_search_that_runs_off_the_end_stops(backend):
    @gk.kernel(group_size=1)
    def find(k, x):
        at = k.variable(0)
        with k.repeat(lambda: x[at.value] == 0):
            at.value += 1

    with pytest.raises(gk.KernelError, match="index 64 in x"):
        find(zeros(), groups=1)


@pytest.mark.parametrize("kind", ["loop", "repeat"])
def test_a_long_loop_is_never_cut_short_in_silence(backend, kind):
    if backend == "simulator":
        pytest.skip("it has no driver, and would take long")

    @gk.kernel(group_size=1)
    def count(k, out, turns):
        with k.loop(turns) if kind == "loop" else k.repeat(lambda: out[0] < turns):
            out[0] += 1

    try:
        count(out := zeros(1), 100_000, groups=1)
        outcome = out.to_numpy()[0]
    except gk.KernelError as error:
        outcome = str(error).splitlines()[0]
    assert outcome in (
        100_000,
        "in kernel 'count', the driver cut a loop of thread 0 short; give each thread less to do",
    )


def test_a_race_names_both_threads_and_both_lines(simulator):
    @gk.kernel(group_size=64)
    def reverse(k, x):
        tile = k.shared(64, x.dtype, name="tile")
        tile[k.local_id] = x[k.global_id]
        x[k.global_id] = tile[63 - k.local_id]

    with pytest.raises(gk.KernelError) as caught:
        reverse(zeros(), groups=1)
    line = reverse.__wrapped__.__code__.co_firstlineno
    assert str(caught.value).splitlines() == [
        "in kernel 'reverse', data race on tile[63]: "
        "the read by thread 0 and the write by thread 63 have no barrier between them",
        f"  the read by thread 0 is at test_kernel_faults.py, line {line + 4}: x[k.global_id] = tile[63 - k.local_id]",
        f"  the write by thread 63 is at test_kernel_faults.py, line {line + 3}: tile[k.local_id] = x[k.global_id]",
    ]


def lost_update(k, x):
    x[0] += 1


def write_after_all_have_read(k, x):
    first = x[0]
    with k.when(k.global_id == 63):
        x[0] = first


def barrier_between_global_accesses(k, x):
    x[k.local_id] = 1
    k.barrier()
    x[k.local_id] = x[63 - k.local_id]


def unwritten(k, x):
    x[k.local_id] = k.shared(64, x.dtype)[k.local_id]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lost_update, r"race on x\[0\]: the write by thread 0 and the write by thread 63 (.|\n)*x\[0\] \+= 1"),
        (write_after_all_have_read, r"write by thread 63 and the read by thread 62 (.|\n)*: first = x\[0\]"),
        (barrier_between_global_accesses, "barriers order workgroup memory"),
        (unwritten, r"unwritten memory: thread 0 read shared0\[0\]\n.*k.shared"),
    ],
)
def test_the_simulator_finds(simulator, function, message):
    with pytest.raises(gk.KernelError, match=message):
        gk.kernel(function, group_size=64)(zeros(), groups=1)


def test_a_race_between_two_names_of_one_array(simulator):
    @gk.kernel(group_size=63)
    def shift(k, source, target):
        target[k.local_id] = source[k.local_id + 1]

    shift(x := zeros(), zeros(), groups=1)
    with pytest.raises(gk.KernelError, match="data race on source"):
        shift(x, x, groups=1)


def divergent_barrier(k, x):
    with k.when(k.local_id < 3):
        k.barrier()


def early_return(k, x):
    with k.when(k.global_id >= x.size):
        return
    x[k.global_id] = 1


def early_break(k, x):
    for at in range(3):
        with k.when(x[at] == 0):
            x[at] = 1
            break


def counting_in_python(k, x):
    count = 0
    with k.when(x[0] > 0):
        count += 1
    x[0] = count


def escaping_number(k, x):
    i = k.global_id
    with k.when(i > 3):
        i = i - 1
        x[i] = 0
    x[i] = 1


def escaping_variable(k, x):
    with k.loop(3):
        total = k.variable(0)
    total.value = 1


def assign(array, index, number):
    array[index] = number


MISTAKES = [
    (divergent_barrier, gk.KernelError, r"'divergent_barrier' is invalid: a barrier (.|\n)*: k.barrier"),
    (early_return, gk.KernelError, r"cannot leave a `with` block(.|\n)*with k.when"),
    (early_break, gk.KernelError, "cannot leave a `with` block"),
    (counting_in_python, gk.KernelError, r"does nothing on the device(.|\n)*with k.when"),
    (escaping_number, gk.KernelError, r"make a k.variable(.|\n)*x\[i\] = 1"),
    (escaping_variable, gk.KernelError, "a variable is used after"),
    (lambda k, x: 1 if k.local_id < 3 else None, TypeError, "k.when"),
    (lambda k, x: range(x.size), TypeError, "k.loop"),
    (lambda k, x: len(x), TypeError, "x.size"),
    (lambda k, x: math.sqrt(x[0]), TypeError, "NumPy's functions"),
    (lambda k, x: x[0], TypeError, "returned something"),
    (lambda k, x: x[k.local_id / 2], TypeError, "must be an integer, not float64"),
    (lambda k, x: x[0, 0], TypeError, "takes 1 indices"),
    (lambda k, x: x[1:], TypeError, "expected a number, not slice"),
    (lambda k, x: x[0] + k.variable(0), TypeError, r"its \.value"),
    (lambda k, x: assign(x, 0, 0.5), TypeError, "x holds int32 and was given float64"),
    (lambda k, x: assign(x, 0, 2**31), ValueError, "does not fit in int32"),
    (lambda k, x: x[0] * 0.5 % 2, TypeError, "np.remainder does not take float64"),
    (lambda k, x: np.cbrt(x[0]), TypeError, "cannot call np.cbrt"),
    (lambda k, x: np.sum(x[0]), TypeError, "not np.sum"),
    (lambda k, x: x[0].astype(np.int8), TypeError, "32 or 64 bits"),
    (lambda k, x: k.shared(8, float).atomic_add(0, 1), TypeError, "atomics take integers"),
    (lambda k, x: k.shared(x.size, float), TypeError, "must be a Python integer"),
    (lambda k, x: k.shared(8, bool), TypeError, "not Booleans"),
    (lambda k, x: assign(k.shared(1 << 20, float), 0, 1), gk.UnsupportedError, "8,388,608 bytes of workgroup memory"),
    (lambda k, x: k.when(x[0]).__enter__(), TypeError, "must be a Boolean"),
    (lambda k, x: k.loop(0, 9, 0).__enter__(), ValueError, "must not be zero"),
    (lambda k, x: k.loop(2.5).__enter__(), TypeError, "must be integers"),
    (lambda k, x: k.repeat(x[0] < 1).__enter__(), TypeError, "give it a function"),
]


@pytest.mark.parametrize(("function", "error", "message"), MISTAKES)
def test_a_mistake_in_the_function(simulator, function, error, message):
    with pytest.raises(error, match=message):
        gk.kernel(function)(zeros(), groups=1)


def test_pythons_jumps_are_fine_if_they_stay_inside_the_block(simulator):
    @gk.kernel(group_size=1)
    def fill(k, x):
        with k.when(x[0] == 0):

            def double(number):
                return 2 * number

            for at in range(9):
                if at == 3:
                    break
                x[at] = double(at)

    fill(x := zeros(4), groups=1)
    assert x.to_numpy().tolist() == [0, 2, 4, 0]


@gk.kernel
def clear(k, x, y=0):
    x[k.global_id] = 0


def on_cpu():
    with gk.Config(backend="cpu"):
        return zeros()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: clear(zeros()), TypeError, "threads= or groups="),
        (lambda: clear(zeros(), groups=1, threads=1), TypeError, "threads= or groups="),
        (lambda: clear(zeros(), threads=1e3), TypeError, "threads must be a Python integer"),
        (lambda: clear(zeros(), groups=-1), ValueError, "at least 0"),
        (lambda: clear(zeros(), threads=2**31), ValueError, "at most 2,147,483,647 threads"),
        (lambda: clear(groups=1), TypeError, "missing a required argument: 'x'"),
        (lambda: clear(np.zeros(3), groups=1), TypeError, "x must be a number or a gpukit.Array"),
        (lambda: clear(3, groups=1), TypeError, "needs a gpukit.Array"),
        (lambda: clear(zeros(), on_cpu(), groups=1), ValueError, "on simulator and cpu"),
        (lambda: clear(zeros(), 2**64, groups=1), ValueError, "does not fit in 64 bits"),
        (lambda: clear(zeros(dtype=complex), groups=1), TypeError, "not on complex128"),
        (lambda: clear(zeros(dtype=np.uint8), groups=1), TypeError, "writes items of 32 or 64 bits"),
        (lambda: gk.kernel(lost_update, group_size=4096)(zeros(), groups=1), gk.UnsupportedError, "4,096 threads"),
        (lambda: gk.kernel(group_size=0), ValueError, "group_size must be at least 1"),
        (lambda: gk.kernel(64), TypeError, "takes a Python function"),
        (lambda: gk.kernel(lambda k, *arrays: None), TypeError, "each by position"),
        (lambda: gk.kernel(lambda k, groups: None), TypeError, "cannot name a parameter 'groups'"),
    ],
)
def test_a_mistake_in_the_call(simulator, call, error, message):
    with pytest.raises(error, match=message):
        call()
