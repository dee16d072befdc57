"""Rows that stream from the host go to whichever device is free."""

import gc
from contextlib import contextmanager
from threading import Event

import polars as pl
import pytest
from conftest import find_device
from oracle import assert_same
from spreading import FRAME, QUERIES, comes_true, n, x
from test_spread import agrees, listed

import gpukit as gk
from gpukit.query.spread import part, streamed

ROWS = pl.concat([FRAME] * 30, rechunk=True).with_columns(pl.concat_list(n).alias("on host"))
pytestmark = pytest.mark.parametrize("backend", ["wgpu", "cuda"], indirect=True)


@pytest.fixture
def table(device, own_memory, monkeypatch):
    """Half is on the backend. The other half is the simulator's, which keeps none of it on the device."""
    crowded = find_device("simulator")
    if crowded.capabilities.features != device.capabilities.features:
        pytest.skip("the devices have different features")
    with gk.Config(devices=[listed(device.backend), listed("simulator")]):
        uploaded = gk.upload(ROWS)
    crowded.memory.enforce(0)
    monkeypatch.setattr(crowded.memory, "room", lambda: 0)
    monkeypatch.setattr(crowded.memory, "_bring_back", lambda *_: None)
    return uploaded


@contextmanager
def busy(name):
    """Holds a device up in its first piece, until the other has nothing left to take."""
    answer, on_each, idle = part.answer, streamed.on_each, Event()

    def held_up(piece, task, place):
        assert name not in place or idle.wait(120)
        return answer(piece, task, place)

    def telling(work, numbers):
        idle.clear()

        def told(number):
            try:
                work(number)
            finally:
                idle.set()

        return on_each(told, numbers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streamed, "part", type("Part", (), {"answer": held_up, "length": part.length}))
        patch.setattr(streamed, "on_each", telling)
        yield


def simulated_rows(run):
    return sum(share.rows for share in run.shares if "simulator" in share.device)


@pytest.mark.parametrize("name", ["sums", "ends", "distinct", "filter", "tail", "renumbered", "nulls", "windows"])
def test_a_free_device_takes_the_rows_of_a_busy_one(table, name):
    with busy("simulator"):
        run = agrees(QUERIES[name], table, ROWS)
    assert simulated_rows(run) <= 2048
    assert run.rows == ROWS.height
    assert "free devices" in run.reason


def test_columns_that_stay_on_the_host_keep_to_their_rows(table):
    with busy("simulator"):
        assert simulated_rows(agrees(lambda t: t.filter(x > 18).select("on host", "x"), table, ROWS)) <= 2048


def test_float_sums_have_the_same_bits_wherever_the_rows_are(table, monkeypatch):
    query = table.select((x / 3).sum(), (x * 1e-3 + 1e9).var().alias("var"))
    with busy("simulator"):
        helped = query.collect()
    monkeypatch.undo()
    for _ in range(2):
        assert_same(query.collect(), helped, exact=True)


def test_rows_that_are_on_their_device_stay_there(table, monkeypatch):
    monkeypatch.undo()
    run = agrees(lambda t: t.select(n.max()), table, ROWS)
    assert (simulated_rows(run), "pieces" in run.reason) == (ROWS.height // 2, False)


def test_a_piece_goes_back_if_the_free_device_has_no_room(table, monkeypatch):
    def refuse(*_):
        raise gk.DeviceMemoryError("no room")

    monkeypatch.setattr(streamed._Guest, "run", refuse)
    run = agrees(lambda t: t.select(n.max()), table, ROWS)
    assert (simulated_rows(run), run.fallbacks) == (ROWS.height // 2, ())


def test_the_free_device_keeps_none_of_the_rows(table, device):
    before = device.memory.used
    with busy("simulator"):
        agrees(lambda t: t.select(n.max()), table, ROWS)
    assert comes_true(lambda: device.memory.used == before)
    gc.disable()
    try:
        gk.free(table)
        assert comes_true(lambda: device.memory.used == 0 and not streamed._divisions)
    finally:
        gc.enable()
