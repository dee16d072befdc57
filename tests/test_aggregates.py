"""Aggregates, over the table and by group, give Polars' answer."""

import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from oracle import check
from polars import col, lit, when

import gpukit as gk

NAN, INF = math.nan, math.inf
I32_MAX, I64_MIN, I64_MAX = 2**31 - 1, -(2**63), 2**63 - 1
BASIC = ("sum", "mean", "min", "max", "count")
k, v, a, b = col("k"), col("v"), col("a"), col("b")


def stats(*names, of=v):
    return [getattr(of, name)() for name in names]


def numbered(exprs):
    return [expr.alias(f"{number}: {expr}") for number, expr in enumerate(exprs)]


def check_by_k(frame, *exprs):
    check(frame, lambda t: t.group_by("k").agg(numbered(exprs)), ordered=False)


def check_both_ways(frame, *exprs):
    check(frame, lambda t: t.select(numbered(exprs)))
    check_by_k(frame, *exprs)


def ramp(rows):
    """Nulls recur at periods coprime with 8."""
    i = pl.int_range(rows)
    text = when(i % 13 != 6).then(pl.format("row {}", i % 17))
    return pl.select(k=i % 5, v=when(i % 7 != 5).then(i + 1), flag=when(i % 11 != 4).then(i % 9 < 6), s=text)


def test_no_rows_give_one_row_or_no_groups(backend):
    check_both_ways(pl.DataFrame(schema={"k": pl.String, "v": pl.Int64}), pl.len(), *stats(*BASIC))


def test_an_extreme_at_the_end_of_its_codes_is_no_null(backend):
    frame = pl.DataFrame({"k": [1, 1, 2, 2, 3], "v": [0, None, 255, None, None]})
    check_both_ways(frame, *stats("min", "max"), *stats("min", "max", of=v.filter(k != 2)))


def test_starting_values_do_not_leak_from_an_empty_selection(backend):
    frame = pl.DataFrame({"k": [1, 1, 2, 2, 3], "v": [None, None, 4, None, -4]})
    check(frame, lambda t: t.filter(v > 99).select(numbered(stats(*BASIC))))
    check_by_k(frame, *stats(*BASIC, "null_count", "len", "has_nulls"))


def test_a_column_of_only_nulls(backend):
    check_both_ways(pl.DataFrame({"k": [1, 1, 2], "v": pl.Series([None] * 3, dtype=pl.Float64)}), *stats(*BASIC))


def test_bytes_under_nulls_are_ignored(backend):
    keys = pa.array(np.array([1, 1, 1, 77, 88]), mask=np.array([0, 0, 0, 1, 1], bool))
    values = pa.array(np.array([2, NAN, INF, 4, -1e300]), mask=np.array([0, 1, 1, 0, 1], bool))
    check_by_k(pl.DataFrame({"k": keys, "v": values}), pl.len(), *stats(*BASIC))


def test_small_integers_wrap_in_a_row_and_widen_in_a_sum(backend):
    columns = {"k": [1, 1, 1, 2, 2], "a": [127] * 3 + [-128] * 2, "b": [32_767] * 3 + [-32_768] * 2, "v": [255] * 5}
    frame = pl.DataFrame(columns, schema_overrides={"a": pl.Int8, "b": pl.Int16, "v": pl.UInt8})
    check_both_ways(frame, a.sum(), b.sum(), v.sum(), a.min(), b.min(), (a + a).sum())


@pytest.mark.parametrize(
    "values",
    [
        pl.Series([I32_MAX, I32_MAX, 5, -I32_MAX, -9], dtype=pl.Int32),
        pytest.param(pl.Series([I64_MAX, I64_MAX, I64_MAX, -1, I64_MIN]), marks=pytest.mark.quick),
        pl.Series([2**64 - 1, 2**63, 1, 2**53 + 1, 0], dtype=pl.UInt64),
    ],
    ids=lambda values: str(values.dtype),
)
def test_sums_wrap_and_means_do_not(backend, values):
    check_both_ways(pl.DataFrame({"k": [1, 1, 1, 2, 2], "v": values}), *stats(*BASIC))


def test_booleans(backend):
    frame = pl.DataFrame({"k": [1, 1, 1, 2, 2, 3, 4, 4], "v": [True, None, False, None, None, True, False, None]})
    check_both_ways(frame, *stats(*BASIC, "any", "all"), v.any(ignore_nulls=False), v.all(ignore_nulls=False))


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
def test_nan_and_infinity(backend, dtype):
    values = pl.Series([NAN, 2.0, -3.0, NAN, NAN, INF, -INF, INF, 1.0, -0.0, None], dtype=dtype)
    frame = pl.DataFrame({"k": [1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5], "v": values})
    check_both_ways(frame, *stats(*BASIC, "nan_min", "nan_max"), v.drop_nans().sum())


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([date(1969, 12, 31), date(2020, 1, 1), date(2020, 1, 2)], ["mean"]),
        ([datetime(2020, 1, day, tzinfo=UTC) for day in (1, 2, 5)], ["mean"]),
        ([timedelta(microseconds=count) for count in (-1, -2, 10**12)], ["mean", "sum"]),
        ([time(1), time(2), time(23, 59)], ["mean"]),
        ([Decimal("9999999999999999.99")] * 2 + [Decimal("-0.19")], ["mean", "sum"]),
        (["pear", "apple", "Fig"], []),
        (pl.Series(["pear", "apple", "Fig"], dtype=pl.Categorical), []),
        (pl.Series(["pear", "apple", "fig"], dtype=pl.Enum(["pear", "fig", "apple"])), []),
    ],
    ids=["date", "datetime", "duration", "time", "decimal", "string", "categorical", "enum"],
)
def test_other_dtypes(backend, values, names):
    frame = pl.DataFrame({"k": [1, 1, 2, 3], "v": pl.Series(values).extend_constant(None, 1)})
    check_both_ways(frame, *stats("min", "max", "count", *names))


def test_a_decimal_sum_outgrows_64_bits(backend):
    frame = pl.DataFrame({"v": [Decimal("9999999999999999.99")] * 1000})
    assert gk.upload(frame).select(v.sum()).collect().item() == Decimal("9999999999999999990.00")


@pytest.mark.quick
def test_filters_inside_aggregates(backend):
    kept = v.filter("flag")
    narrowed = [(kept * 2).sum(), v.filter(v > 40, col("s") != "row 3").mean(), v.drop_nulls().len()]
    check_both_ways(ramp(100), *stats(*BASIC, "len", of=kept), *narrowed, v.filter(v > 999).max())


def test_expressions_around_aggregates(backend):
    ratios = [v.mean().round(2), v.sum() / pl.len() * 100, v.max() - v.min(), (v + 2).sum(), v.sum() // 7, lit(3)]
    choices = [when(v.sum() > 800).then(v.max()).otherwise(0), v.sum().clip(0, 850), v.max().clip(upper_bound=98)]
    others = [v.mean().sqrt(), v.sum().cast(pl.String), pl.max_horizontal(v.min(), v.count()), v.count() > 17]
    check_both_ways(ramp(100), *ratios, *choices, *others, pl.sum_horizontal(v.min(), v.max()))


def test_counts_that_polars_rewrites(backend):
    many = [v.is_not_null().any(), v.is_null().all(), v.filter(v > 98).len() > 0, v.null_count() > 0, v.is_null().sum()]
    check_both_ways(ramp(100), *many, v.filter(v > 999).is_empty(), v.is_not_null().sum(), v.is_not_null().all())


def test_a_strict_cast_of_an_aggregate_fails(backend):
    with pytest.raises(pl.exceptions.InvalidOperationError, match="conversion from `i64` to `i8` failed"):
        gk.upload(ramp(100)).select(v.sum().cast(pl.Int8)).collect()


def test_an_aggregate_that_polars_shares_between_outputs(backend):
    total, kept = (v * 3).sum(), v.filter("flag")
    check(ramp(100), lambda t: t.select(x=total / pl.len(), y=total * 2, low=kept.min(), high=kept.max()))


def test_null_is_a_key_of_its_own_in_each_position(backend):
    frame = pl.DataFrame({"a": [0, None, 0, None, None, -1], "b": ["", "", None, None, None, ""], "v": range(6)})
    check(frame, lambda t: t.group_by("a", "b").agg(v.sum()), ordered=False)


def test_string_keys_are_whole_byte_strings(backend):
    long = "x" * 300
    keys = [
        "",
        None,
        " ",
        "a",
        "a\0",
        "\u00e9",
        "e\u0301",
        "東京",
        "twelve bytes",
        "twelve bytes!",
        f"{long}a",
        f"{long}b",
        "",
    ]
    check_by_k(pl.DataFrame({"k": keys, "v": [2**n for n in range(len(keys))]}), v.sum())


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param([v % 3, col("flag")], marks=pytest.mark.quick),
        [(v - 50) // 10, col("s") == "row 3"],
        [when(v > 50).then(lit("high")).otherwise(col("s")), lit(1)],
        [(v / 7).floor().cast(pl.Int32), v.cast(pl.Date) + timedelta(days=1)],
    ],
)
def test_computed_keys_in_order_of_first_row(backend, keys):
    check(ramp(100), lambda t: t.group_by(numbered(keys), maintain_order=True).agg(pl.len(), k.sum()))


@pytest.mark.parametrize("frame", [ramp(255), ramp(256), ramp(257), ramp(400).slice(37, 301)], ids=len)
def test_each_row_counts_once_at_the_edge_of_a_workgroup_or_a_byte(backend, frame):
    aggregates = numbered([pl.len(), *stats(*BASIC), col("s").count(), (col("s") == "row 3").sum()])
    check(frame, lambda t: t.filter("flag").group_by("k").agg(aggregates), ordered=False)


def test_a_dominant_key_carries_out_of_32_bits(backend):
    i = np.arange(20_000)
    check_by_k(pl.DataFrame({"k": np.where(i % 100 == 0, i, 42), "v": i * 30_011_000}), *stats(*BASIC))


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.head(37).select(v.sum(), pl.len()),
        lambda t: t.tail(37).select(v.sum(), pl.len()),
        lambda t: t.slice(-120, 50).select(v.sum(), pl.len()),
        lambda t: t.filter("flag").head(9).select(v.sum()),
        lambda t: t.head(60).tail(20).filter("flag").select(v.sum(), pl.len()),
        lambda t: t.slice(3, 50).group_by("k", maintain_order=True).agg(v.sum()).head(3),
        lambda t: t.group_by("k").agg(v.sum()).filter(v > 850).sort("v").tail(2),
    ],
)
def test_slices_before_and_after(backend, query):
    check(ramp(100), query)


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.select(v.skew(), v.product().alias("product"), col("s").n_unique()),
        lambda t: t.group_by("k", maintain_order=True).agg(v, first=v.first()),
        lambda t: t.select(v.sum().over("k")),
    ],
)
def test_what_the_device_cannot_do_is_still_right(simulator, query):
    with gk.Config(strict=False):
        check(ramp(100), query)
