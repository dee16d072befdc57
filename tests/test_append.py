"""A table with rows appended answers as the same rows uploaded at once would."""

from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from oracle import assert_same
from test_upload import ON_DEVICE, ON_HOST, assert_identical, frame_of

import gpukit as gk
from gpukit.query.resident import catalog, tiers
from gpukit.table import compaction

pytestmark = pytest.mark.usefixtures("own_memory")
x = pl.col("x")
NAN = float("nan")


def held(column="device_bytes"):
    return gk.memory()[column].sum()


def segments(table):
    return [len(segment) for segment in catalog.behind(table, "a test").table.segments]


@pytest.mark.quick
def test_every_dtype(backend):
    frame = frame_of(ON_DEVICE | ON_HOST)
    table = gk.upload(frame.head(1))
    for start, length in [(1, 2), (3, 1), (4, 73)]:
        table = gk.append(table, frame.slice(start, length))
        assert_identical(table.collect(), frame.head(start + length))


GROWTH = {
    "within the encoding": (pl.Int64, [0, 200], [7, 255]),
    "wider": (pl.Int64, [0, 200], [70_000], [-(2**63), 2**63 - 1]),
    "lower": (pl.Int16, [100, 200], [-1], [-32768]),
    "unsigned top": (pl.UInt64, [2**64 - 1], [2**64 - 300], [0]),
    "first nulls": (pl.Int64, [1, 2], [None, 3], [4]),
    "only nulls": (pl.Int64, [10**18], [None], [10**18 + 1]),
    "first values": (pl.Float64, [None, None], [None], [1.5]),
    "empty at first": (pl.Int64, [], [], [-5, 10**12]),
    "more digits": (pl.Float64, [1.5, -2.0], [0.125], [1e-7]),
    "no longer scaled": (pl.Float64, [1.5, 2.25], [1 / 3], [2.5]),
    "too large to scale": (pl.Float64, [2.0**50], [0.001]),
    "special floats": (pl.Float32, [1.5, 2.0], [-0.0], [NAN], [float("inf"), None]),
    "flags": (pl.Boolean, [True], [None, False], [True] * 40),
    "new strings": (pl.String, ["b", "a"], ["a", "c", None], [str(n) for n in range(300)], ["c"]),
    "first strings": (pl.String, [None], ["z"], [None]),
    "categories": (pl.Categorical, ["b", "a"], ["zz", "a"]),
    "enum": (pl.Enum(["z", "m", "a"]), ["a"], ["z", "m"]),
    "dates": (pl.Date, [date(2020, 1, 1)], [date(1, 1, 1)]),
    "decimals": (pl.Decimal(20, 2), [Decimal("1.50")], [Decimal("-99999.99")]),
}


@pytest.mark.parametrize("case", GROWTH.values(), ids=GROWTH)
def test_new_rows_may_need_another_encoding(backend, case):
    dtype, *parts = case
    frames = [pl.DataFrame({"x": pl.Series(values * 3, dtype=dtype)}) for values in parts]
    tables = [gk.upload(frames[0])]
    for frame in frames[1:]:
        tables.append(gk.append(tables[-1], frame))
        tables[-1].select(pl.len()).collect()
    for count, table in enumerate(tables, 1):
        want = pl.concat(frames[:count]).lazy()
        for query in (lambda t: t, lambda t: t.select(low=x.min(), high=x.max(), n=x.count())):
            assert_same(query(table).collect(), query(want).collect(engine="in-memory"), exact=True)
    assert_same(table.group_by(x).len().collect(), want.group_by(x).len().collect(), ordered=False)


def test_a_value_beyond_64_bits_takes_its_column_to_the_host(simulator):
    frames = [pl.DataFrame({"x": pl.Series([n, None], dtype=pl.Int128)}) for n in (5, 2**100)]
    for first, second in (frames, frames[::-1]):
        assert_identical(gk.append(gk.upload(first), second).collect(), pl.concat([first, second]))


def test_two_tables_may_grow_from_one(anywhere):
    base = gk.upload(pl.DataFrame({"x": ["a"]}))
    left, right = (gk.append(base, pl.DataFrame({"x": [text]})) for text in "lr")
    assert [table.collect()["x"].to_list() for table in (left, right, base)] == [["a", "l"], ["a", "r"], ["a"]]


def test_old_segments_are_shared(backend):
    before, base = held(), gk.upload(pl.select(x=pl.int_range(20_000), s=(pl.int_range(20_000) % 3).cast(pl.String)))
    size, moved = held() - before, gk.transfers()
    grown = gk.append(base, pl.DataFrame({"x": [5], "s": ["new"]}))
    assert grown.select(x.sum()).collect().item() == sum(range(20_000)) + 5
    assert held() - before < size + 200
    assert (gk.transfers() - moved).bytes_uploaded < 1000
    gk.free(base)
    assert size <= held() - before < size + 200
    assert grown.tail(2).collect()["s"].to_list() == ["1", "new"]


def test_the_cpu_backend_shares_too():
    with gk.Config(backend="cpu"):
        before, base = held("host_bytes"), gk.upload(pl.select(x=pl.int_range(20_000)))
        grown = base
        for n in range(300):
            grown = gk.append(grown, pl.DataFrame({"x": [n] * 100}))
        assert held("host_bytes") - before == 8 * 50_000
        assert grown.collect(engine="in-memory").n_chunks() <= 4
        assert grown.select(x.sum()).collect().item() == sum(range(20_000)) + 100 * sum(range(300))
        assert gk.last_run().backend == "cpu"


def test_appends_touch_no_device_until_rows_gather(simulator, monkeypatch):
    monkeypatch.setattr(tiers, "_FRESH_ROWS", 100)
    table, uploads = gk.upload(pl.DataFrame({"x": [0]})), []
    for n in range(25):
        before = gk.transfers()
        table = gk.append(table, pl.DataFrame({"x": [n] * 10}))
        uploads.append((gk.transfers() - before).uploads > 0)
    assert np.flatnonzero(uploads).tolist() == [9, 19]
    assert table.collect()["x"].to_list() == [0, *np.repeat(range(25), 10)]


def test_segments_stay_few(simulator):
    table = gk.upload(pl.select(x=pl.int_range(1000), flag=True))
    for n in range(40):
        table = gk.append(table, pl.DataFrame({"x": [n] * 7, "flag": [n % 3 == 0] * 7}))
        assert segments(table) == [1000, 7 * (n + 1)]
    assert table.filter("flag").select(x.sum()).collect().item() == sum(range(1000)) + 7 * sum(range(0, 40, 3))


def test_compaction_keeps_few_segments_and_copies_little():
    lengths, copied = [10**8], 0
    for _ in range(10_000):
        lengths.append(100_000)
        runs = compaction.merges(lengths, compaction.MAX_MERGED_ROWS)
        copied += sum(lengths[at] for run in runs if len(run) > 1 for at in run)
        lengths = [sum(lengths[at] for at in run) for run in runs]
        assert len(lengths) <= 6 + sum(lengths) // (compaction.MAX_MERGED_ROWS // 2)
    assert lengths[0] == 10**8
    assert copied < 30 * 10**9


def test_later_changes_to_the_rows_never_show(anywhere):
    numbers, text = np.arange(4), bytearray(b"abcdefghijklmnop" * 4)
    strings = pa.Array.from_buffers(pa.large_string(), 4, [None, pa.py_buffer(np.arange(5) * 16), pa.py_buffer(text)])
    rows = pa.table({"x": numbers, "s": strings})
    table = gk.append(gk.upload(rows), rows)
    want = pl.DataFrame(rows).rows() * 2
    numbers[:], text[:] = 9, b"z" * len(text)
    assert table.collect().rows() == want


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"a": [1]}, "lack the table's column 'b'"),
        ({"a": [1], "b": ["x"], "c": [1]}, "column 'c'"),
        ({"b": ["x"], "a": [1]}, "column 'b' where the table has 'a'"),
        ({"a": [1.0], "b": ["x"]}, "column 'a' is Int64 in the table and Float64"),
    ],
)
def test_another_schema_is_refused(anywhere, rows, message):
    table = gk.upload(pl.DataFrame({"a": [1], "b": ["x"]}))
    with pytest.raises(ValueError, match=message):
        gk.append(table, pl.DataFrame(rows))
    assert table.collect().rows() == [(1, "x")]


def test_a_column_of_nothing_but_none_needs_no_dtype(anywhere):
    table = gk.append(gk.upload(pl.DataFrame({"*": [1], "b": ["x"]})), pl.DataFrame({"*": [None], "b": ["y"]}))
    assert table.collect().rows() == [(1, "x"), (None, "y")]


def test_only_a_live_table_can_be_appended_to(anywhere):
    frame = pl.DataFrame({"x": [1]})
    table = gk.upload(frame)
    with pytest.raises(TypeError, match="append takes a table"):
        gk.append(frame, frame)
    with pytest.raises(ValueError, match="is a query"):
        gk.append(table.filter(x > 0), frame)
    with pytest.raises(TypeError, match="append takes a Polars"):
        gk.append(table, {"x": [1]})
    gk.free(table)
    with pytest.raises(gk.GpukitError, match="was freed"):
        gk.append(table, frame)


def test_a_table_past_the_row_limit_is_refused(anywhere, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_ROWS", 3)
    frame = pl.DataFrame({"x": [1, 2]})
    with pytest.raises(ValueError, match="at most 3 rows"):
        gk.append(gk.upload(frame), frame)


def test_a_device_without_64_bit_types(narrow):
    frame = frame_of({name: ON_DEVICE[name] for name in ("Int64 limits", "Float64 cents", "String", "Boolean")})
    table = gk.append(gk.append(gk.upload(frame.head(1)), frame.slice(1, 9).lazy()), frame.slice(10))
    assert_identical(table.collect(), frame)
