"""What goes into `upload` comes back whole, from the narrowest storage that loses nothing."""

import pickle
from datetime import date, time
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from oracle import assert_same, check
from polars.testing import assert_frame_equal

import gpukit as gk
from gpukit.table import store

ROWS = 77
INTEGERS = [pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64]
SPECIAL_FLOATS = [0.0, -0.0, float("nan"), float("inf"), float("-inf"), 5e-324, 1e-45, 3e38, 0.1]
WORDS = ["", "a", "naïve 🚕", "nul\0byte", "longer than the twelve bytes of an inline view"]


def limits(dtype):
    return list(pl.select(low=dtype.min(), high=dtype.max()).row(0))


ON_DEVICE = {
    **{f"{dtype} limits": pl.Series(limits(dtype), dtype=dtype) for dtype in INTEGERS},
    **{f"{dtype} top": pl.Series([limits(dtype)[1] - k for k in (0, 9)], dtype=dtype) for dtype in INTEGERS},
    "Int64 bottom": pl.Series([-(2**63), 300 - 2**63]),
    "Int128": pl.Series([-(2**63), 2**63 - 1], dtype=pl.Int128),
    "UInt128": pl.Series([0, 2**63 - 1], dtype=pl.UInt128),
    "Boolean": pl.Series([True, False, False]),
    "Float64": pl.Series(SPECIAL_FLOATS),
    "Float32": pl.Series(SPECIAL_FLOATS, dtype=pl.Float32),
    "Float64 cents": pl.Series([-12.34, 0.07, 99.99]),
    "Float32 tenths": pl.Series([-1.1, 0.3, 9.9], dtype=pl.Float32),
    "Float64 large and whole": pl.Series([2.0**52, 2.0**52 + 9]),
    "Float64 only NaN": pl.Series([float("nan")]),
    "Decimal": pl.Series([Decimal("-1.25"), Decimal("999.99")], dtype=pl.Decimal(15, 2)),
    "Decimal fine": pl.Series([Decimal("1e-38"), Decimal("-9e-20")], dtype=pl.Decimal(38, 38)),
    "Date": pl.Series([date.min, date.max]),
    "Time": pl.Series([time.min, time.max]),
    "Datetime": pl.Series([-(2**63) + 1, 2**63 - 1]).cast(pl.Datetime("ns")),
    "Datetime zoned": pl.Series([0, 1_700_000_000_123]).cast(pl.Datetime("ms", "Asia/Kathmandu")),
    "Duration": pl.Series([-5, 2**40]).cast(pl.Duration("us")),
    "String": pl.Series(WORDS),
    "Categorical": pl.Series(WORDS, dtype=pl.Categorical),
    "Categorical of its own": pl.Series(WORDS, dtype=pl.Categorical(pl.Categories.random(physical=pl.UInt8))),
    "Enum": pl.Series(["z", "a"], dtype=pl.Enum(["unused", "z", "m", "a"])),
}
ON_HOST = {
    "List": pl.Series([[1, None], [], [3]]),
    "List of categories": pl.Series([["b"], ["a", "b"]], dtype=pl.List(pl.Categorical)),
    "Array": pl.Series([[1.5, 2], [3, None]], dtype=pl.Array(pl.Float64, 2)),
    "Struct": pl.Series([{"a": 1, "b": "x"}, {"a": None, "b": None}]),
    "Binary": pl.Series([b"", b"\xff\0" * 9]),
    "Null": pl.Series([None]),
    "Float16": pl.Series([0.5, -2.0], dtype=pl.Float16),
    "huge Int128": pl.Series([-(2**127), 2**127 - 1, 0], dtype=pl.Int128),
    "huge UInt128": pl.Series([2**128 - 1, 2**63], dtype=pl.UInt128),
    "huge Decimal": pl.Series([Decimal("9" * 36 + ".99"), Decimal("0.01")], dtype=pl.Decimal(38, 2)),
}


def frame_of(columns, *, nulls=True):
    """Each column's values in turn, for `ROWS` rows."""
    picks = [None if nulls and row % 7 == 3 else row for row in range(ROWS)]
    rows = pl.Series(picks, dtype=pl.UInt32)
    return pl.DataFrame({name: series[rows % len(series)] for name, series in columns.items()})


SHAPES = {
    "no nulls": lambda columns: frame_of(columns, nulls=False),
    "nulls": frame_of,
    "bit offset": lambda columns: frame_of(columns).slice(13, 41),
    "chunks": lambda columns: pl.concat(
        [frame_of(columns).slice(start, start % 6) for start in range(30)], rechunk=False
    ),
    "one row": lambda columns: frame_of(columns).head(1),
    "empty": lambda columns: frame_of(columns).clear(),
    "all null": lambda columns: frame_of(columns).clear(9),
}


def assert_identical(got, want):
    assert_frame_equal(got, want, check_exact=True)
    assert_same(got.select(pl.selectors.float()), want.select(pl.selectors.float()), exact=True)


@pytest.mark.quick
def test_every_dtype_comes_back(backend):
    frame = frame_of(ON_DEVICE | ON_HOST)
    assert_identical(gk.upload(frame).collect(), frame)
    assert gk.last_run().backend == backend


@pytest.mark.parametrize("shape", SHAPES)
def test_every_layout_comes_back(anywhere, shape):
    frame = SHAPES[shape](ON_DEVICE | ON_HOST)
    table = gk.upload(frame)
    assert table.collect_schema() == frame.schema
    assert_identical(table.collect(), frame)


def test_which_columns_stay_on_the_host(simulator):
    def bytes_read(series):
        gk.upload(series.to_frame()).collect()
        return gk.last_run().bytes_read

    sent = {name for name, series in (ON_DEVICE | ON_HOST).items() if bytes_read(series)}
    assert sent == set(ON_DEVICE)


@pytest.mark.parametrize("rows", [0, 5])
def test_a_frame_with_no_columns_keeps_its_height(anywhere, rows):
    table = gk.upload(pl.DataFrame(height=rows))
    assert table.collect().shape == (rows, 0)
    assert table.select(pl.len()).collect().item() == rows


def test_what_lies_under_a_null_costs_no_width(simulator):
    hidden = np.arange(64) % 2 == 1
    frame = pl.DataFrame(
        {name: pa.array(np.where(hidden, under, 7), mask=hidden) for name, under in {"i": 2**62, "f": np.nan}.items()}
    )
    assert_identical(gk.upload(frame).collect(), frame)
    assert gk.last_run().bytes_read == 2 * (64 + 8)


ODD_NAMES = ["", "*", "^a.*$", "a", "column_0", "len", "literal", "n0", "__gpukit_cpu", '"; }\n//', "列"]


@pytest.mark.parametrize("names", [ODD_NAMES, ODD_NAMES[::-1], [""], ["*"], ["^a.*$"]], ids=str)
@pytest.mark.parametrize("values", [[1, 2, 3], ["x", "y", "z"], [[1], [], None]], ids=["numbers", "text", "lists"])
def test_odd_column_names(anywhere, names, values):
    frame = pl.DataFrame(dict.fromkeys(names, values))
    table = gk.upload(frame)
    for got, want in [(table.collect(), frame), (table.tail(2).collect(), frame.tail(2))]:
        assert got.columns == names
        assert got.rows() == want.rows()


def test_an_empty_name_in_a_query(anywhere):
    frame, nameless = pl.DataFrame({"": [1, 2, 2], "b": [4, 5, 6]}), pl.col("")
    for query in (
        lambda t: t.filter(nameless > 1),
        lambda t: t.select(nameless.sum() + 1),
    ):
        check(frame, query)


def test_an_empty_name_among_groups(simulator):
    check(pl.DataFrame({"": [1, 2, 2]}), lambda t: t.group_by("", maintain_order=True).len())


@pytest.mark.parametrize(
    ("values", "dtype", "width"),
    [
        ([0, 255], pl.Int64, 1),
        ([0, 256], pl.Int64, 2),
        ([-128, 127], pl.Int64, 1),
        ([10**18, 10**18 + 65_535], pl.Int64, 2),
        ([0, 65_536], pl.UInt64, 4),
        ([-1, 2**32 - 1], pl.Int64, 8),
        ([date(1990, 1, 1), date(2030, 1, 1)], pl.Date, 2),
        ([Decimal("0.01"), Decimal("2.00")], pl.Decimal(38, 2), 1),
        ([True, False], pl.Boolean, 1 / 8),
        (["a long string " * 9, "b"], pl.String, 1),
        ([str(n) for n in range(256)], pl.String, 1),
        ([str(n) for n in range(512)], pl.Categorical, 2),
        (["0", "999"], pl.Enum([str(n) for n in range(1000)]), 1),
        ([1.0, 200.0], pl.Float64, 1),
        ([0.01, 599.99], pl.Float64, 2),
        ([0.000001, 99.999999], pl.Float64, 4),
        ([0.1, 20.3], pl.Float32, 1),
        ([1 / 3, 2.0], pl.Float64, 8),
        ([1 / 3, 2.0], pl.Float32, 4),
        ([-0.0, 1.0], pl.Float64, 8),
    ],
    ids=lambda value: str(value)[:24],
)
def test_storage_is_the_narrowest_that_loses_nothing(simulator, values, dtype, width):
    frame = pl.DataFrame({"x": pl.Series(values * (512 // len(values)), dtype=dtype)})
    assert_identical(gk.upload(frame).collect(), frame)
    assert gk.last_run().bytes_read == 512 * width


def test_a_query_reads_only_its_columns(backend):
    frame = pl.select(narrow=pl.int_range(1024) % 200, wide=pl.int_range(1024) * 2**40)
    assert check(frame, lambda t: t.select(pl.col("narrow").sum())).bytes_read == 1024


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
@pytest.mark.parametrize("surprise", [2.5, 2.0625, 1 / 3, -0.0, float("nan"), float("inf"), 1e30, 1e-40])
def test_a_float_that_the_sample_misses(simulator, surprise, dtype):
    values = np.arange(20_000.0) % 10
    values[1000] = surprise
    frame = pl.DataFrame({"x": pl.Series(values, dtype=dtype)})
    assert_identical(gk.upload(frame).collect(), frame)


@pytest.mark.parametrize(("surprise", "width"), [(-1, 1), (256, 2), (-(2**31), 4), (2**63 - 1, 8)])
def test_an_integer_that_the_sample_misses(backend, surprise, width):
    values = np.arange(20_000) % 10
    values[1000] = surprise
    frame = pl.DataFrame({"x": values})
    assert check(frame, lambda t: t).bytes_read == width * len(values)


def test_a_column_of_many_blocks_and_pieces(backend, monkeypatch):
    for name, value in {"_BLOCK_BYTES": 4096, "_PIECE_ROWS": 8192, "_TEXT_BLOCK_ROWS": 5000}.items():
        monkeypatch.setattr(store, name, value)
    row = pl.int_range(20_100)
    is_last = row == row.max()
    frame = pl.select(
        number=pl.when(is_last).then(0.25).otherwise(row % 3),
        text=pl.when(is_last).then(pl.lit("last")).when(row % 3 > 0).then(pl.lit("other")),
    ).slice(3)
    assert_identical(gk.upload(frame).tail(200).collect(), frame.tail(200))


HOST_QUERIES = {
    "filter": lambda t: t.filter(pl.col("row") % 3 == 1),
    "filter keeps nothing": lambda t: t.filter(pl.col("row") % 3 == 7),
    "filter and slice": lambda t: t.filter(pl.col("row") % 3 == 1).slice(5, 9),
    "filter and tail": lambda t: t.filter(pl.col("row") % 3 == 1).tail(4).drop("row"),
    "head": lambda t: t.head(5),
    "slice": lambda t: t.slice(33, 9),
    "slice past the end": lambda t: t.slice(ROWS + 1, 9),
    "slice before the start": lambda t: t.slice(-ROWS - 3, 9),
}


@pytest.mark.parametrize("query", HOST_QUERIES.values(), ids=HOST_QUERIES)
def test_host_columns_follow_their_rows(simulator, query):
    check(frame_of(ON_HOST).with_row_index("row"), query)


def test_objects_follow_their_rows(anywhere):
    things = [object(), None, {"a": 1}, [2]]
    table = gk.upload(pl.DataFrame({"row": range(4), "thing": pl.Series(things, dtype=pl.Object)}))
    assert table.collect()["thing"].to_list() == things
    assert table.filter(pl.col("row") != 2).collect()["thing"].to_list() == [things[0], None, [2]]
    assert table.select(pl.col("row").sum()).collect().item() == 6


@pytest.mark.parametrize("name", ON_HOST)
def test_computing_on_a_host_column_falls_back(simulator, name):
    with gk.Config(strict=False):
        run = check(frame_of(ON_HOST), lambda t: t.filter(pl.col(name).is_null() | (pl.col("Binary") == b"")))
    assert "stays on the host" in run.fallbacks[0]


DATA = {"n": [1, None, 3], "s": ["a", "b", None]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: pl.LazyFrame(DATA),
        lambda: gk.upload(pl.DataFrame(DATA)),
        lambda: pa.table(DATA),
        lambda: pa.record_batch(DATA),
        lambda: pa.table(DATA).to_reader(max_chunksize=1),
        lambda: pytest.importorskip("pandas").DataFrame(DATA).astype({"n": "Int64"}),
        lambda: pytest.importorskip("duckdb").sql("FROM (VALUES (1::BIGINT, 'a'), (NULL, 'b'), (3, NULL)) t(n, s)"),
    ],
    ids=["lazy", "resident", "table", "batch", "reader", "pandas", "duckdb"],
)
def test_other_inputs(anywhere, make):
    assert_frame_equal(gk.upload(make()).collect(), pl.DataFrame(DATA))


@pytest.mark.parametrize("data", [None, DATA, [1], "trips.csv", np.arange(3), pa.chunked_array([[1]])], ids=type)
def test_what_is_not_a_table_is_refused(anywhere, data):
    with pytest.raises(TypeError, match="upload takes"):
        gk.upload(data)


def test_repeated_names_are_refused(anywhere):
    with pytest.raises(ValueError, match="twice"):
        gk.upload(pa.table([[1], [2]], names=["twice", "twice"]))


@pytest.mark.parametrize("kind", [pa.month_day_nano_interval(), pa.decimal256(40, 2)], ids=str)
def test_a_column_that_polars_cannot_hold_is_named(anywhere, kind):
    with pytest.raises(TypeError, match="column 'odd' is"):
        gk.upload(pa.table({"plain": [1], "odd": pa.nulls(1, kind)}))


def test_what_is_on_a_device_says_why_it_cannot_be_pickled(simulator):
    for resident in (gk.upload(pl.DataFrame(DATA)).head(), gk.sparse.upload(([1], [0], [0, 1]), shape=(1, 1))):
        with pytest.raises((TypeError, pl.exceptions.ComputeError), match="on simulator cannot be pickled"):
            pickle.dumps(resident)
