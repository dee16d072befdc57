"""Mathematical functions, division by literals, and operations across a row."""

import itertools
import math
from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from oracle import check
from polars import col
from rowwise import check_each, check_raises_as_polars, check_sql, decimals, pairs

import gpukit as gk

NAN, INF = math.nan, math.inf
a, b, v = col("a"), col("b"), col("v")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 5e-324, 1.7e308, -1e300, INF, -INF, NAN, None]
HARD = [math.pi, math.pi / 2, 1e22, 709.78, 710.4, -745.1, 1 - 2**-53, 1 + 2**-52]


def spread(count=1500):
    """Numbers of every size and both signs, and more of those near one."""
    rng = np.random.default_rng(0)
    sizes = [2.0 ** rng.uniform(-limit, limit, count) for limit in (1020, 10, 1.5)]
    return (np.concatenate(sizes) * rng.choice([-1, 1], 3 * count)).tolist()


def check_within_4_ulp(frame, *exprs):
    """Zeros, infinities and NaNs must be Polars' own."""
    named = [expr.alias(str(expr)) for expr in exprs]
    got, want = gk.upload(frame).select(named).collect(), frame.lazy().select(named).collect(engine="in-memory")
    assert got.schema == want.schema
    for mine, theirs in zip(got, want, strict=True):
        assert mine.is_null().equals(theirs.is_null()), mine.name
        assert mine.is_nan().equals(theirs.is_nan()), mine.name
        x, y = (each.fill_nan(0).fill_null(0).to_numpy() for each in (mine, theirs))
        distance = np.abs(np.subtract(*(each.view(f"i{x.itemsize}").astype(object) for each in (x, y))))
        assert distance.max() <= 4, (mine.name, frame.row(distance.argmax()))


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
@pytest.mark.parametrize("names", ["exp log log1p log10 cbrt sinh cosh tanh", "sin cos tan cot arcsin arccos arctan"])
def test_functions_of_one_float(backend, dtype, names):
    frame = pl.DataFrame({"v": SPECIAL + HARD + spread()}).cast(dtype)
    check_within_4_ulp(frame, *(getattr(v, name)() for name in names.split()))


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
def test_functions_of_two_floats(backend, dtype):
    numbers = np.array(spread())
    # Powers near overflow magnify the error of the logarithm most.
    steep = pl.DataFrame({"a": abs(numbers), "b": np.linspace(-700, 700, len(numbers)) / np.log(abs(numbers))})
    frame = pl.concat([pairs(SPECIAL, pl.Float64), pl.DataFrame({"a": numbers, "b": np.roll(numbers, 9)}), steep])
    check_within_4_ulp(frame.cast(dtype), a**b, pl.arctan2(a, b), a.log(b), a**-3)


def test_results_that_a_float_holds_are_exact(backend):
    frame = pl.DataFrame({"v": [*range(1, 23), None]})
    check_each(frame, 10.0**v, (v * v * v).cbrt(), (2.0**v).log(2), (10.0**v).log10().floor(), (v * v).sqrt())


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
def test_functions_that_match_to_the_bit(backend, dtype):
    frame = pl.DataFrame({"v": SPECIAL + spread(20)}).cast(dtype)
    check_each(frame, v.sqrt(), v**0.5, v.degrees(), v.radians(), v.sign(), v.truncate(1))


def test_bounds_of_functions_hold(backend):
    frame = pl.DataFrame({"v": [-2.5, 0.0, 0.125, 7.0, None]})
    results = [v.exp(), v.cosh(), v.sin(), v.sqrt(), v.log1p(), v.arccos()]
    check_each(frame, *((each * 10).cast(pl.Int16, strict=False) for each in results))
    check(frame, lambda t: t.select(v.exp().sum(), log=v.abs().log().max()))


@pytest.mark.parametrize("dtype", [pl.Int32, pytest.param(pl.Int64, marks=pytest.mark.quick), pl.UInt32, pl.UInt64])
def test_division_by_a_literal(backend, dtype):
    least, most = pl.select(least=dtype.min(), most=dtype.max()).row(0)
    divisors = [1, 2, 3, 7, 1000, 2**30, most // 2, most // 2 + 2, most]
    near = {q * d + step for d in divisors for q in (0, 1, -1, most // d, least // d) for step in (-1, 0, 1)}
    frame = pl.DataFrame({"v": sorted(n for n in near if least <= n <= most)}, {"v": dtype})
    check_each(frame, *(v // pl.lit(d, dtype) for d in divisors), *(v % pl.lit(d, dtype) for d in divisors))


def test_a_literal_divisor_is_multiplied_by(backend):
    frame = pl.DataFrame({"v": [2**40, -5, 3], "a": decimals("1.25", "9999999.99", "-3")})
    sources = check_each(frame, v // 7, v % 1000, (a * a).round(1), v.cast(pl.Datetime("us")).dt.hour()).sources
    assert not [line for source in sources for line in source.splitlines() if " / " in line and "64" in line]


def test_clip(backend):
    numbers = [0.0, -0.0, 1.5, -INF, NAN, None]
    frame = pl.DataFrame(list(itertools.product(numbers, repeat=3)), ["v", "a", "b"], orient="row")
    check_each(frame, v.clip(a, b), v.clip(a), v.clip(upper_bound=b), v.clip(0, 1), v.clip(1, -1))
    frame = pl.DataFrame({"v": [-(2**62), 5, 2**62, None], "a": decimals("1.25", "-3", "0.1", None), "b": date.max})
    check_each(frame, v.clip(0, 9.5), a.clip(Decimal("0.125"), 1), b.clip(upper_bound=date(2000, 1, 1)), v.sign())
    with gk.Config(strategy="histogram"):
        check(frame, lambda t: t.group_by(v.clip(0, 9)).len(), ordered=False)
    check_raises_as_polars(frame, lambda t: t.select(a.cast(pl.Int8).clip(v)))


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [(pl.Float64, [0.1, -0.0, 1e17, -INF, NAN]), (pl.Int8, [127, -3]), (pl.Boolean, [True, False])],
    ids=str,
)
def test_horizontal(backend, dtype, numbers):
    frame = pairs([*numbers, None], dtype)
    totals = [
        f(a, b, a, 1, ignore_nulls=skip) for f in (pl.sum_horizontal, pl.mean_horizontal) for skip in (False, True)
    ]
    check_each(frame, pl.min_horizontal(a, b), pl.max_horizontal(a, b, a), pl.sum_horizontal(a, b), *totals)


@pytest.mark.filterwarnings("ignore:`cut` is deprecated")
def test_bins(backend):
    frame = pl.DataFrame({"v": [0.0, -0.0, 1.5, 2.0, -INF, NAN, None], "a": [0, 1, 2, 3, 2**53 + 1, -1, None]})
    cuts = [v.cut([0, 2]), v.cut([2, 0], labels=list("zyx"), left_closed=True), a.cut([1.5, 2**53])]
    bins = [v.bin_intervals([0, 2], labels=False), a.bin_intervals([1, 3], labels=list("abc"), right_closed=True)]
    check_each(frame, *cuts, *bins, cuts[1] > "y")
    check(frame, lambda t: t.group_by(cuts[0]).agg(top=a.sum().cut([1])), ordered=False)


def test_sql(backend):
    frame = pl.DataFrame({"v": [2.5, 100.0, 0.01, None], "a": [3, -8, 0, 1]})
    check_sql(frame, "SQRT(v); SIGN(a); TRUNC(v, 1); GREATEST(a, v, 1); LEAST(a, 2); DEGREES(v); a // -3; a % -3")
    check(frame, lambda t: t.sql("SELECT LN(v) AS x, LOG(2, v) AS y, SIND(v) AS z, POW(a, v) AS w FROM self"))


def test_signed_beside_unsigned_at_64_bits(backend):
    frame = pl.DataFrame(
        {"a": [-(2**63), -1, 0, 2**63 - 1, None], "b": [2**63, 2**64 - 1, 7, 2**63, 1]}, {"a": pl.Int64, "b": pl.UInt64}
    )
    check_each(frame, a < b, a == b, b - a, b / a, b % a, pl.max_horizontal(a, b), (a + b).cast(pl.Int64, strict=False))


def test_replace_among_many_numbers(simulator):
    frame = pl.DataFrame({"v": SPECIAL, "a": range(0, 14 * 10**9, 10**9)})
    check_each(frame, v.replace([INF, -INF], None), v.replace({0.0: -0.0, NAN: 1, None: 2}), a.replace(10**9, -1))


@pytest.mark.parametrize("expr", [pl.when(a).then(1), a.filter(a).sum(), (a > 0) // 2.5, -a.cast(pl.Int128)], ids=str)
def test_an_operand_of_the_wrong_type_raises_as_in_polars(simulator, expr):
    with gk.Config(strict=False):
        check_raises_as_polars(pl.DataFrame({"a": [0, 1]}), lambda t: t.select(expr))


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
def test_literals_across_a_row_that_add_up_to_zero_keep_a_zeros_sign(simulator, dtype):
    rests = [(None, 0.0), (0.0, 1.0, -1.0), (0.1, 0.2), (3e38, 3e38)]
    sums = [pl.sum_horizontal(v, *(pl.lit(each, dtype) for each in rest)) for rest in rests]
    check_each(pl.DataFrame({"v": pl.Series([-0.0, 0.0, None, 0.3], dtype=dtype)}), *sums)
