"""Decimals are exact, also where their values pass 64 bits."""

import random
from decimal import Decimal

import polars as pl
import pytest
from oracle import check
from polars import col, lit, when
from rowwise import check_each, check_raises_as_polars, check_sql, decimals, pairs

import gpukit as gk

a, b = col("a"), col("b")
_draw = random.Random(0)
NUMBERS = [1, -5, 150, 250, 2**32, 2**53 + 1, 10**18 - 1, 1 - 10**18, *(_draw.getrandbits(n) for n in (20, 41, 59))]
LARGE = pairs([*(Decimal(n).scaleb(-2) for n in NUMBERS), None], pl.Decimal(18, 2))


def digits(wide):
    """All the digits of a wide result, in columns of 64 bits."""
    step = lit(Decimal(10**15))
    return [wide % step, wide // step % step, wide // step // step]


@pytest.mark.parametrize(
    "wide",
    [
        pytest.param(a * b, marks=pytest.mark.quick),
        a * a - b * b + a,
        -abs(a * b).round(1),
        a * 10**15 / b,
        a / (b * b + 1) * Decimal("1e17"),
        a.cast(pl.Decimal(38, 20)).cast(pl.Decimal(38, 3)) * 10**9,
        when(a > b).then(a * b).otherwise(Decimal("-1e30")).fill_null(a),
        pl.max_horizontal(a * a, b).clip(upper_bound=Decimal("1e29")),
    ],
    ids=str,
)
def test_results_past_64_bits(backend, wide):
    check_each(LARGE, *(each.cast(pl.Decimal(18, 2)) for each in digits(wide)))


def test_wide_values_compare_and_cast(backend):
    wide = a * b
    tests = [wide > a * a, wide == Decimal("-0.12"), wide <= Decimal("1e25"), wide < b, wide.is_null()]
    targets = [pl.Float64, pl.Float32, pl.Int64, pl.UInt8, pl.Boolean, pl.Decimal(18, 0)]
    check_each(LARGE, *tests, *(wide.cast(dtype, strict=False) for dtype in targets), a.cast(pl.Float64))
    check_each(LARGE, wide.sign())


def test_an_operation_never_drops_the_upper_half(simulator):
    with pytest.raises(gk.UnsupportedError, match="64 bits"):
        check_each(LARGE, (a * b).is_in([Decimal(1)]))


def test_overflow_fails_only_if_a_row_overflows(backend):
    cube = a * b * a
    check(LARGE, lambda t: t.filter(abs(a) < 10**9).select(cube.cast(pl.Float64)))
    with pytest.raises(pl.exceptions.ComputeError, match="overflow"):
        gk.upload(LARGE).select(cube > 0).collect()


def test_rounding_and_remainders(backend):
    frame = pl.DataFrame(
        {"a": decimals("0.15", "0.25", "-0.25", "-1.55", "9999.99", None), "b": decimals("0.4", "-0.7", *"1231")}
    )
    rounded = [a.round(1), a.round(1, "half_away_from_zero"), a.round(5), a.truncate(1), a.floor(), a.ceil(), a.sign()]
    check_each(frame, *rounded, a // b, a % b, a % 2, pl.sum_horizontal(a, b), pl.mean_horizontal(a, b), a.sqrt())
    check_sql(frame, "a % b; DIV(a, b); ROUND(a, 1); a / b; a / -3")
    check_raises_as_polars(frame, lambda t: t.select(a % (b - 1)))


def test_sql_keeps_every_digit(backend):
    check_sql(LARGE, "CAST(a * b AS DOUBLE); CAST(a / b AS DOUBLE); a * b > b * b; TRY_CAST(a * b AS DECIMAL(18, 4))")


def test_tpch_prices_stay_in_64_bits_and_need_no_division(backend):
    frame = pl.DataFrame(
        {
            "price": decimals("901.00", "104949.50", digits=(15, 2)),
            "discount": decimals("0.00", "0.10", digits=(15, 2)),
            "tax": decimals("0.08", "0.00", digits=(15, 2)),
        }
    )
    query = "SELECT SUM(price * (1 - discount) * (1 + tax)) FROM self WHERE discount BETWEEN 0.06 - 0.01 AND 0.1"
    (source,) = check(frame, lambda t: t.sql(query)).sources
    body = source.partition("reduce_in_workgroup")[2]
    assert body
    assert not [line for line in body.splitlines() if "f64" in line or (" / " in line and "64" in line)]


def test_extremes_past_64_bits(backend):
    check(LARGE, lambda t: t.group_by("a").agg(low=(a * b).min(), high=(a * b).max()), ordered=False)
