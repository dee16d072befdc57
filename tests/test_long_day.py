"""Any sequence of uploads, appends, queries, frees and limits gives Polars' answers, and leaks nothing."""

import gc

import polars as pl
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule, run_state_machine_as_test
from oracle import assert_same

import gpukit as gk
from gpukit.query.resident import tiers

pytestmark = pytest.mark.usefixtures("own_memory")
n, f, s, flag = pl.col("n"), pl.col("f"), pl.col("s"), pl.col("flag")
VALUES = {
    ("n", pl.Int64): st.integers(0, 9) | st.integers(-(2**40), 2**40),
    ("f", pl.Float64): st.sampled_from([0.5, 2.0, 1.25, 1e-3, 1 / 3, 1e9, float("nan")]),
    ("s", pl.String): st.sampled_from(["a", "b"]) | st.text(max_size=14),
    ("flag", pl.Boolean): st.booleans(),
}
QUERIES = [
    lambda t: t,
    lambda t: t.select(n.sum(), f.max(), s.min(), flag.sum(), pl.len()),
    lambda t: t.filter(flag, s != "a").tail(50),
    lambda t: t.group_by(s, maintain_order=True).agg(n.sum(), f.min(), flag.last()),
    lambda t: t.filter(f > 1).group_by(n).len().sort(n),
]
LIMITS = [None, 200_000, 400_000, 10**7]


@st.composite
def frames(draw):
    """A few rows, repeated."""
    height = draw(st.integers(0, 4))
    columns = (
        pl.Series(name, draw(st.lists(values | st.none(), min_size=height, max_size=height)), dtype)
        for (name, dtype), values in VALUES.items()
    )
    return pl.concat([pl.DataFrame(list(columns))] * draw(st.sampled_from([1, 11, 3000])))


class LongDay(RuleBasedStateMachine):
    """Each table comes with the frame that it should equal."""

    tables = Bundle("tables")

    def __init__(self):
        super().__init__()
        self.limit, self.made = None, []

    def teardown(self):
        gk.Config(memory_limit=None)
        for table in self.made:
            gk.free(table)

    def pair(self, table, frame):
        self.made.append(table)
        return table, frame

    @rule(target=tables, frame=frames())
    def upload(self, frame):
        return self.pair(gk.upload(frame), frame)

    @rule(target=tables, old=tables, more=st.lists(frames(), min_size=1, max_size=3))
    def append(self, old, more):
        table, frame = old
        for rows in more:
            table, frame = self.pair(gk.append(table, rows), pl.concat([frame, rows]))
        return table, frame

    @rule(target=tables, first=tables, second=tables)
    def keep(self, first, second):
        table, frame = (pl.concat([a, b]).filter(n.is_null() | (n != 3)) for a, b in zip(first, second, strict=True))
        return self.pair(gk.upload(table), frame)

    @rule(pair=tables, query=st.sampled_from(QUERIES))
    def query(self, pair, query):
        table, frame = pair
        assert_same(query(table).collect(), query(frame.lazy()).collect(engine="in-memory"))

    @rule(pair=consumes(tables))
    def free(self, pair):
        table, frame = pair
        assert_same(table.collect(), frame)
        gk.free(table)
        with pytest.raises(gk.GpukitError, match="was freed"):
            table.collect()

    @rule(limit=st.sampled_from(LIMITS))
    def change_the_limit(self, limit):
        gk.Config(memory_limit=limit)
        self.limit = limit

    @invariant()
    def within_the_limit(self):
        assert self.limit is None or gk.memory()["device_bytes"].sum() <= self.limit


def test_a_long_day(device, monkeypatch):
    monkeypatch.setattr(tiers, "_FRESH_FRAMES", 2)
    run_state_machine_as_test(LongDay, settings=settings(max_examples=12, stateful_step_count=25))
    assert device.memory.used == 0


def test_rounds_of_upload_query_and_drop_keep_nothing(simulator):
    def live_objects():
        for number in range(40):
            frame = pl.DataFrame({"n": [number, 1], "s": [str(number), "a"]})
            table = gk.append(gk.upload(frame), frame)
            pl.concat([base, table]).filter(n > -number).group_by(s).len().collect()
        gk.run._history.clear()
        gc.collect()
        return len(gc.get_objects())

    base = gk.upload(pl.DataFrame({"n": [0], "s": ["a"]}))
    first, used = live_objects(), simulator.memory.used
    assert live_objects() - first < 40
    assert simulator.memory.used == used
