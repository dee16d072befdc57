"""Row-wise expressions give Polars' values to the bit, and its dtypes, nulls and errors."""

import math
import operator
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from oracle import assert_same, check
from polars import col, lit, when
from rowwise import check_each, check_raises_as_polars, decimals, pairs, physical

import gpukit as gk

NAN, INF = math.nan, math.inf
I64_MIN, I64_MAX = -(2**63), 2**63 - 1
NEW_YORK = ZoneInfo("America/New_York")
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
a, b, v = col("a"), col("b"), col("v")


def values(frame, expr):
    return gk.upload(frame).select(expr).collect().to_series().to_list()


@pytest.mark.parametrize(
    "dtype", [pl.Int8, pl.UInt16, pl.Int32, pl.UInt32, pytest.param(pl.Int64, marks=pytest.mark.quick), pl.UInt64]
)
def test_integers_wrap_and_divide_by_zero_to_null(backend, dtype):
    least, most = pl.select(least=dtype.min(), most=dtype.max()).row(0)
    frame = pairs([least, most, 0, 1, 7, None, *([-1, -7] if least else [])], dtype)
    check_each(frame, *(op(a, b) for op in ARITHMETIC), a // 0, a % 3, 100 // a, a * b + a, abs(a), a**3, ~a, a ^ b)


@pytest.mark.parametrize("dtype", [pl.Float32, pytest.param(pl.Float64, marks=pytest.mark.quick)])
def test_float_arithmetic_rounds_as_polars_does(backend, dtype):
    frame = pairs([0.0, -0.0, 0.1, 1 / 3, -7.5, 49.0, 3e38, 1e-40, 5e-324, INF, -INF, NAN, None], dtype)
    fused = [a * b + a, a * b - a, a - a * b]
    check_each(frame, *(op(a, b) for op in ARITHMETIC), *fused, a + 0, a - 0, 0 - a, a * 0, a % 0.3, -a, abs(a), a**2)


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
def test_a_float_does_not_cancel_against_itself(backend, dtype):
    frame = pl.DataFrame({"v": [NAN, INF, 0.0, -0.0, 1 / 3]}).cast(dtype)
    check_each(frame, v - v, v / v, v // v, v % v, v + -v, v * 3 - v * 3, abs(v) - abs(v), v * 1 - v)


def test_division_by_a_literal_multiplies_by_its_reciprocal(backend):
    frame = pl.DataFrame({"v": [3.0, 49.0, 6.0, 7.0, None]})
    check_each(frame, v / 10 <= 0.3, v // 49, v / (v * 0 + 10) <= 0.3, v.cast(pl.Int64) / 10, 10 / v, v / 0)


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
def test_rounding(backend, dtype):
    numbers = [0.5, 1.5, 2.5, -0.5, -0.2, 0.49999999999999994, 2.675, 0.125, 2.0**52 + 1, 1.7e308, INF, NAN, None]
    frame = pl.DataFrame({"v": numbers}).cast(dtype)
    check_each(frame, v.floor(), v.ceil(), v.round(), v.round(2), v.round(0, "half_away_from_zero"))


def test_mixed_types_widen(backend):
    schema = {"a": pl.Int8, "b": pl.UInt32, "f": pl.Float32, "t": pl.Boolean, "u": pl.UInt64}
    frame = pl.DataFrame(
        [(-128, 2**32 - 1, 0.1, True, 2**62), (127, 0, -2.5, False, 0), (None,) * 5], schema, orient="row"
    )
    f, t, u = col("f"), col("t"), col("u")
    check_each(frame, a + b, a * f, b / f, a + 0.5, t + t, t / t, t * f, u + a, u > a, b > a, f > 0.1, a + None)


def test_a_literal_is_not_squeezed_into_the_columns_type(backend):
    frame = pl.DataFrame({"a": [-128, 44, 127, None], "b": [0, 1, 2**32 - 1, None]}, {"a": pl.Int8, "b": pl.UInt32})
    check_each(frame, a < 300, a == 300, b > -1, b == 2**32, a >= 44.5, a + 300, a.is_in([44, 300]))


@pytest.mark.quick
def test_nan_equals_nan_and_is_above_infinity(backend):
    frame = pairs([NAN, -NAN, INF, -INF, 0.0, -0.0, 5e-324, None], pl.Float64)
    tests = [a.is_nan(), a.is_not_nan(), a.is_finite(), a.is_infinite(), a.is_in([NAN, 0.0]), a.fill_nan(1)]
    check_each(frame, *(op(a, other) for op in COMPARISONS for other in (b, NAN, -0.0)), a > 1e308, *tests)


def test_comparisons_on_narrow_codes(backend):
    frame = pl.DataFrame(
        {"a": [2**60 + n for n in (0, 1, 255)] + [None], "v": [0.1, 0.3, 0.30000000000000004 - 0.1, 2.5]}
    )
    frame = frame.with_columns(v.round(1))
    bounds = [(a, 2**60 + 1), (a, 2**60 + 256), (a, I64_MIN), (v, 0.3), (v, 0.1 + 0.2)]
    check_each(frame, *(op(x, bound) for op in COMPARISONS for x, bound in bounds))


@pytest.mark.quick
def test_three_valued_logic(backend):
    choice = when(a).then(1).when(~b).then(2).otherwise(3)
    logic = [a & b, a | b, a ^ b, ~a, a & None, a | True, pl.all_horizontal(a, b), pl.any_horizontal(a, b)]
    check_each(pairs([True, False, None], pl.Boolean), *logic, a.eq_missing(b), a.ne_missing(b), a < b, choice)


def test_nulls_are_tested_and_filled(backend):
    fills = [a.fill_null(0), a.fill_null(0.5), a.fill_null(b), a.fill_null(strategy="one"), pl.coalesce(a, b, -1)]
    unknown = lit(None, pl.Int64)
    tests = [a.is_null(), (a + b).is_not_null(), a > unknown, a + b > unknown]
    check_each(pairs([1, 70_000, None], pl.Int64), *fills, *tests, when(a > 1).then(b))


def test_membership_and_ranges(backend):
    frame = pl.DataFrame({"a": [1, 2, 3, None, 200], "b": [I64_MIN, 2, I64_MAX, 5, None], "v": [0.1, 2, 0.3, None, 4]})
    lists = [[], [2], [3, None], [I64_MIN, I64_MAX], list(range(0, 600, 2)), pl.Series([5, 1]).implode()]
    ranges = [a.is_between(1, 3, closed) for closed in ("both", "left", "right", "none")]
    members = [x.is_in(listed) for x in (a, b) for listed in lists]
    others = [a.is_in([3, None], nulls_equal=True), v.is_in([0.1, 0.1 + 0.2]), a.is_between(v, b), a.is_between(3, 1)]
    check_each(frame, *members, *ranges, *others)


@pytest.mark.parametrize(
    "dtype", [pytest.param(pl.String, marks=pytest.mark.quick), pl.Categorical, pl.Enum(["z", "", "é", "a"])], ids=str
)
def test_text(backend, dtype):
    frame = pairs(["z", "", "é", "a", None], dtype).with_columns(v=b.cast(pl.String))
    tests = [a == "é", a != "", a == "absent", a > "z", a.is_in(["a", ""]), a.eq_missing("z"), a.is_null()]
    choices = [a.fill_null("a"), pl.coalesce(a, b), when(a == b).then(a).otherwise(lit("z")), a.cast(pl.String)]
    check_each(frame, *tests, *choices, a == b, a < b, a == v, when(a == "z").then(lit("yes")).otherwise(lit("no")))


def test_casts_between_numbers(backend):
    frame = pl.DataFrame(
        {
            "a": [512, 0, -3, None, I64_MAX, 2**24 + 1, 255, -128],
            "v": [2.9, -2.9, NAN, 1e20, None, -0.9, 2.0**63, -(2.0**31)],
        }
    )
    targets = [pl.Int8, pl.UInt8, pl.Int32, pl.Int64, pl.UInt64, pl.Float32, pl.Float64, pl.Boolean]
    lenient = [x.cast(dtype, strict=False) for x in (a, v) for dtype in targets]
    check_each(frame, *lenient, a.cast(pl.Boolean).cast(pl.Int8), a.cast(pl.Int8, wrap_numerical=True))


def test_a_widened_integer_keeps_its_sign(backend):
    wide = (v * 3).cast(pl.Int64)
    frame = pl.DataFrame({"v": [2, -2, 99], "a": decimals("1", "7", "-1")}, schema_overrides={"v": pl.Int32})
    check_each(frame, abs(wide), a / (v * 3), *(wide.cast(dtype, strict=False) for dtype in (pl.Int8, pl.UInt64)))


def test_casts_of_decimals(backend):
    frame = pl.DataFrame({"a": decimals("1.55", "-0.25", "0.35", "9999.99", None), "b": [1, -99, 100, 0, None]})
    targets = [pl.Int8, pl.Int64, pl.Float32, pl.Float64, pl.Boolean, pl.Decimal(4, 1), pl.Decimal(6, 4)]
    from_numbers = [b.cast(pl.Decimal(4, 2), strict=False), (b / 8).cast(pl.Decimal(9, 2))]
    check_each(frame, *(a.cast(dtype, strict=False) for dtype in targets), *from_numbers)


def test_casts_of_times(backend):
    counts = (-1, 0, 1_999_999, -86_400_000_000_001, None)
    frame = pl.DataFrame(
        {
            "a": physical(pl.Datetime("ns"), *counts),
            "b": physical(pl.Duration("ns"), *counts),
            "v": physical(pl.Date, -1, 0, 200_000, 18_262, None),
        }
    )
    coarser = [
        a.cast(pl.Date),
        a.cast(pl.Datetime("ms")),
        a.cast(pl.Datetime("us", "Asia/Tokyo")),
        b.cast(pl.Duration("ms")),
    ]
    finer = [v.cast(pl.Datetime("us")), v.cast(pl.Datetime("ns"), strict=False)]
    check_each(frame, *coarser, *finer, a.cast(pl.Int64), b.cast(pl.Float64), v.to_physical().cast(pl.Date))


FALLIBLE = pl.DataFrame(
    {
        "a": [1, 300, 0, None],
        "v": [1.5, NAN, 1e8, None],
        "s": ["1", "n/a", "3", None],
        "d": decimals("1", "2", "3", "4"),
    }
)
SMALL = a.cast(pl.Int8)


@pytest.mark.parametrize(
    "query",
    [
        pytest.param(lambda t: t.select(SMALL), marks=pytest.mark.quick),
        lambda t: t.select(v.cast(pl.Int64).sum()),
        lambda t: t.filter(col("s").cast(pl.Int32) > 0),
        lambda t: t.select(SMALL.filter(a > 0).len()),
        lambda t: t.group_by("s").agg(when(a < 100).then(SMALL).sum()),
        lambda t: t.select(a.item(allow_empty=True)),
        lambda t: t.select(v.cast(pl.Decimal(9, 2), strict=False)),
        lambda t: t.select(col("d") / a),
    ],
)
def test_errors_are_polars_own(backend, query):
    check_raises_as_polars(FALLIBLE, query)


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.filter(a < 100).select(SMALL, col("s").cast(pl.Int32)),
        lambda t: t.select(when(a < 100).then(SMALL)),
        lambda t: t.select(SMALL=a.filter(a < 100).cast(pl.Int8).sum()),
        lambda t: t.tail(2).select(SMALL),
        lambda t: t.select(when(a.max() < 100).then(a.max().cast(pl.Int8))).filter(a.is_null()),
        lambda t: t.filter(a != 0).select(col("d") / a),
    ],
)
def test_a_value_that_is_left_out_cannot_fail(backend, query):
    check(FALLIBLE, query)


def test_decimals(backend):
    frame = pl.DataFrame(
        {
            "a": decimals("0.15", "0.25", "-0.15", "9999.99", None),
            "b": decimals("0.1", "0.1", "-0.3", "7", "2"),
            "v": range(5),
        }
    )
    exact = [a + b, 1 - a, a * 2, a * v, a + Decimal("0.001"), -a, abs(a), a * 1.5, a.fill_null(0)]
    tests = [a > Decimal("0.155"), a == Decimal("0.150"), a > 0.15, a >= v, a < b, a.is_in([Decimal("0.25")])]
    check_each(frame, *exact, *tests, a * b, a * (1 - b), a / b, a / 2, a / -2)
    assert values(frame, a * b)[:2] == [Decimal("0.02")] * 2  # both ties go to the even digit


def test_times_compare_with_literals(backend):
    repeated = [datetime(2021, 11, 7, 1, 30, fold=fold, tzinfo=NEW_YORK) for fold in (0, 1)]
    frame = pl.DataFrame(
        {
            "a": pl.Series([each.astimezone(UTC) for each in repeated] + [None]).dt.convert_time_zone(NEW_YORK.key),
            "b": [date(1969, 12, 31), date(2020, 1, 1), None],
            "span": pl.Series([timedelta(milliseconds=-1), timedelta(days=1), None], dtype=pl.Duration("ms")),
            "clock": [time(0), time(23, 59, 59, 999_999), None],
        }
    )
    zoned = [
        *(a == each for each in repeated),
        a.is_in(repeated[1:]),
        a > pl.datetime(2021, 11, 7, time_zone=NEW_YORK.key),
    ]
    dates = [
        b < date(1970, 1, 1),
        b >= datetime(2020, 1, 1, 0, 1),
        b.is_in([date(2020, 1, 1)]),
        b > pl.date(2000, 1, 1),
    ]
    spans = [col("span") >= timedelta(days=1), col("span") > timedelta(microseconds=-1500), col("clock") > time(12)]
    check_each(frame, *zoned, *dates, *spans, b.fill_null(date(1, 1, 1)))


@pytest.mark.parametrize("op", [operator.gt, operator.le, operator.ge])
def test_literal_times_keep_their_nanoseconds(backend, op):
    frame = pl.DataFrame({"v": physical(pl.Datetime("ns"), -1001, -1000, -1, 0, 1, 5000, 5001, 5002, 5999, 6000, None)})
    check_each(frame, op(v, datetime(1970, 1, 1)), op(v, datetime(1969, 12, 31, 23, 59, 59, 999_999)))
    check_each(frame, op(v, lit(5001).cast(pl.Datetime("ns"))), op(v, date(1970, 1, 1)))


def test_arithmetic_on_times(backend):
    frame = pl.DataFrame(
        {
            "day": physical(pl.Date, -1, 0, 18_262, None),
            "at": physical(pl.Datetime("ns"), -1, 1_999_999, 1_577_836_800_123_456_789, 5),
            "span": physical(pl.Duration("ms"), -1, 86_400_001, -1501, 7),
            "clock": physical(pl.Time, 0, 1, 86_399_999_999_999, None),
            "v": [2, -2, 0, 3],
        }
    )
    day, at, span, clock = map(col, frame.columns[:4])
    dates = [day - date(2020, 1, 1), day + timedelta(days=1), day - timedelta(hours=1), span + day, day - at]
    instants = [at + span, at - timedelta(hours=1), at - datetime(2020, 1, 1), clock - time(1)]
    spans = [span + timedelta(microseconds=-1), span * v, 2 * span, span * 1.5, span / v, span / 2.5, -span, abs(span)]
    check_each(frame, *dates, *instants, *spans, span / timedelta(hours=1), span / (at - day))


def test_a_new_literal_needs_no_new_kernel(backend):
    table = gk.upload(
        pl.DataFrame({"a": [1, 2, 300], "v": [0.5, 0.25, 9], "s": list("xyz"), "d": decimals("1", "2", "3")})
    )

    def kernels(number, text):
        tests = [a > number, v / number < number, a.is_in([number, 5]), col("s") == text, col("d") * number > number]
        table.select(
            pl.any_horizontal(tests), x=a % number, y=a.fill_null(number), z=(v + number).round(number % 3)
        ).collect()
        return gk.last_run().sources

    assert kernels(2, "x") == kernels(1000, "absent") == kernels(0, "")


@pytest.mark.quick
def test_a_filter_keeps_order_and_nulls(backend):
    i = pl.int_range(5_003)
    frame = pl.select(a=i % 5, v=when(i % 7 != 5).then(i), flag=when(i % 11 != 4).then(i % 9 < 6), s=(i % 17).cast(str))
    check(frame.slice(37), lambda t: t.filter(col("flag") & (a != 3)))


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.head(3),
        lambda t: t.tail(33),
        lambda t: t.slice(35, 40),
        lambda t: t.slice(-130, 40),
        lambda t: t.slice(200),
        lambda t: t.tail(40).head(3),
        lambda t: t.filter(v % 3 == 0).tail(5),
        lambda t: t.head(50).filter(v % 3 == 0).slice(2, 7),
        lambda t: t.tail(50).filter(v % 3 == 0),
        lambda t: t.select(v.filter(v % 3 == 0)),
        lambda t: t.with_columns(w=v + 1, k=lit("x"), n=None).filter(col("w") > 90).rename({"w": "z"}).drop("v"),
    ],
)
def test_slices_and_projections(backend, query):
    check(pl.DataFrame({"v": range(100)}), query)


@pytest.mark.parametrize(
    "expr",
    [
        a.cum_sum(),
        a - a.mean(),
        (a * 2**40).cast(pl.String),
        (a.cast(pl.Int128) * I64_MAX * 4).abs(),
        v.arcsinh(),
        col("s").str.split("/"),
    ],
    ids=str,
)
def test_what_the_device_cannot_do_is_still_right(simulator, expr):
    with gk.Config(strict=False):
        check_each(FALLIBLE, expr)


def test_a_query_is_right_whatever_came_before_it(backend):
    """Each shares most of its lowering with the last, and now and then two of its literals are equal."""
    frame = pl.DataFrame({"n": range(-40, 260), "s": ["ant", "bee", None] * 100, "f": [0.25, 7.5, -3.0] * 100})
    frame = frame.with_columns(day=pl.col("n").cast(pl.Date) + pl.duration(days=18_000))
    table, (n, s, f, day) = gk.upload(frame), map(pl.col, frame.columns)

    def query(rows, a, b, text):
        kept = rows.filter(n > a, s.str.contains(text) | (day.dt.month() > b))
        return kept.select(x=(n + a) * b, y=(f * b).cast(pl.Int8), z=s.str.len_chars() + a, m=day.dt.month() * a + n)

    for literals in [(1, 2, "a"), (2, 2, "a"), (2, 3, "a"), (2, 3, "b"), (0, 3, "b"), (3, 0, "a"), (1, 2, "b")]:
        want = query(frame.lazy(), *literals).collect(engine="in-memory")
        assert_same(query(table, *literals).collect(), want, exact=True)
