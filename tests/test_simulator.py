"""The simulator fails on the faults that a GPU lets pass."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import gpukit as gk
from gpukit.backends.simulator import _SimulatorQueue
from gpukit.run import Recorder
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Memory, statements
from gpukit.shader.types import U32
from gpukit.shader.values import constant, read

pytestmark = pytest.mark.quick
OUT, COUNTER = Memory("out", U32, atomic=False), Memory("counter", U32, atomic=True)
LOCAL = Memory("local", U32, atomic=False, length=32)


def launch(device, write, groups=2):
    k, queue = Builder("probe", 32), device.queue(Recorder())
    write(k)
    buffers = {"out": queue.scratch(256, zeroed=False), "counter": queue.scratch(4, zeroed=True)}
    queue.launch(k.finish(), groups, buffers | {"source": queue.upload(np.arange(64, dtype=np.uint32))})
    return queue.download(buffers["out"], 256).view(np.uint32)


def test_each_workgroup_has_its_own_memory(device):
    def reverse(k):
        k.store(LOCAL, k.local_id, read("source", k.global_id)[0])
        k.barrier()
        k.store(OUT, k.global_id, k.load(LOCAL, constant(31) - k.local_id))

    assert launch(device, reverse).tolist() == [*range(31, -1, -1), *range(63, 31, -1)]


def test_an_atomic_add_gives_each_thread_its_own_turn(device):
    tickets = launch(device, lambda k: k.store(OUT, k.global_id, k.fetch_add(COUNTER, constant(0), constant(3))))
    assert sorted(tickets) == list(range(0, 192, 3))


FAULTS = {
    "out of bounds: thread 63 accessed out.64.": lambda k: k.store(OUT, k.global_id + 1, k.local_id),
    "out of bounds: .* source": lambda k: k.store(OUT, k.global_id, read("source", k.global_id * 2)[0]),
    "out of bounds: .* local.32.": lambda k: k.store(LOCAL, k.local_id + 1, k.local_id),
    "unwritten memory: .* local": lambda k: k.store(OUT, k.global_id, k.load(LOCAL, k.local_id)),
    "unwritten memory: .* out": lambda k: k.store(OUT, k.global_id, k.load(OUT, k.global_id)),
    "unwritten memory: .* downloaded": lambda k: k.store(LOCAL, k.local_id, k.local_id),
    "data race on out": lambda k: k.store(OUT, k.local_id, k.group_id),
    "data race on local": lambda k: k.store(LOCAL, k.local_id >> 1, k.local_id),
    "data race on counter": lambda k: (
        k.atomic("add", COUNTER, constant(0), constant(1)),
        k.load(COUNTER, constant(0)),
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(simulator, message):
    with pytest.raises(gk.KernelError, match=message):
        launch(simulator, FAULTS[message])


def without(body, barrier):
    return tuple(replace(step, body=without(step.body, barrier)) for step in body if step is not barrier)


@pytest.mark.parametrize(
    ("name", "query"),
    [
        ("reduce_in_workgroup", lambda table: table.group_by("k").agg(pl.col("v").sum())),
        ("reduce_in_workgroup", lambda table: table.select(pl.col("v").sum())),
        ("reduce_in_place", lambda table: table.group_by(pl.col("v") * 3).agg(pl.col("k").sum())),
        ("move_rows", lambda table: table.sort("k")),
        ("list_rows", lambda table: table.filter(pl.col("k") == 3)),
    ],
)
@pytest.mark.parametrize("number", [0, 1])
def test_deleting_a_barrier_from_a_real_kernel_is_caught(simulator, monkeypatch, name, query, number):
    table = gk.upload(pl.select(k=pl.int_range(5000) % 7, v=pl.int_range(5000)))
    assert query(table).collect().height
    run = _SimulatorQueue._launch

    def sabotage(queue, kernel, *rest):
        if kernel.name == name:
            barriers = [step for step in statements(kernel.body) if step.op == "barrier"]
            kernel = replace(kernel, body=without(kernel.body, barriers[number]))
        run(queue, kernel, *rest)

    monkeypatch.setattr(_SimulatorQueue, "_launch", sabotage)
    with pytest.raises(gk.KernelError, match="data race"):
        query(table).collect()
