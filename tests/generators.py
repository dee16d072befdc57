"""Hypothesis strategies for frames, and for the queries that the device runs on them.

To cover a new operation, add a line to its table.
"""

import math
import operator
from decimal import Decimal
from typing import NamedTuple

import polars as pl
from hypothesis import strategies as st

INTEGERS = {
    **{dtype: (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for dtype, bits in
       [(pl.Int8(), 8), (pl.Int16(), 16), (pl.Int32(), 32), (pl.Int64(), 64)]},
    **{dtype: (0, 2**bits - 1) for dtype, bits in
       [(pl.UInt8(), 8), (pl.UInt16(), 16), (pl.UInt32(), 32), (pl.UInt64(), 64)]},
}  # fmt: skip
FLOATS = [pl.Float64(), pl.Float32()]
DECIMALS = [pl.Decimal(9, 2), pl.Decimal(4, 0), pl.Decimal(18, 5)]
WORDS = ["b", "", "a", "ab", "é", "Z", "more than twelve bytes"]
TEXTS = [pl.String(), pl.Categorical(), pl.Enum(WORDS)]
# Bounds of the physical values, within the years that Python's own types can show.
TIMES = {
    pl.Date(): (-700_000, 2_900_000),
    pl.Datetime("ms"): (-(10**13), 10**14),
    pl.Datetime("us", "America/New_York"): (-(10**15), 10**15),
    pl.Datetime("ns"): (-(2**62), 2**62),
    pl.Duration("ms"): (-(10**12), 10**12),
    pl.Duration("ns"): (-(2**62), 2**62),
    pl.Time(): (0, 86_400 * 10**9 - 1),
}
FAMILIES = [list(INTEGERS), list(INTEGERS), FLOATS, FLOATS, DECIMALS, TEXTS, list(TIMES), [pl.Boolean()]]
SPECIAL_FLOATS = [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, 5e-324, 1e-45, 0.1, 0.5, -2.5, 2.0**63, 2.0**31]


@st.composite
def _whole_numbers(draw, least, most):
    """A strategy for the numbers of one column: small, in a narrow range anywhere, or of any size."""
    start = draw(st.sampled_from([max(least, -3), least, most - 9]) | st.integers(least, most - 9))
    span = draw(st.sampled_from([9, 9, 255, 256, 70_000]))
    narrow = st.integers(start, min(start + span, most))
    return draw(st.sampled_from([narrow, narrow, st.integers(least, most) | st.sampled_from([least, most, 0, 1])]))


@st.composite
def _physical_values(draw, dtype):
    if dtype.is_float():
        scale = 10 ** draw(st.integers(0, 3))
        scaled = draw(_whole_numbers(-(10**6), 10**6)).map(lambda whole: whole / scale)
        wild = st.floats(width=32 if dtype == pl.Float32 else 64) | st.sampled_from(SPECIAL_FLOATS)
        return draw(st.sampled_from([scaled, wild, st.floats(-1000, 1000)]))
    if dtype.is_decimal():
        most = 10**dtype.precision - 1
        return draw(_whole_numbers(-most, most)).map(lambda whole: Decimal(whole).scaleb(-dtype.scale))
    if dtype in TEXTS:
        return st.sampled_from(WORDS)
    return st.booleans() if dtype == pl.Boolean else draw(_whole_numbers(*(INTEGERS | TIMES)[dtype]))


def _series(values, dtype):
    return pl.Series(values, dtype=pl.Int64).cast(dtype) if dtype.is_temporal() else pl.Series(values, dtype=dtype)


@st.composite
def frames(draw):
    """Never of one row, on which Polars divides differently. Rows repeat, so that long frames are cheap to draw."""
    rows, skipped = draw(st.sampled_from([7, 33, 2, 300, 1100, 0])), draw(st.sampled_from([0, 3]))
    columns = {}
    for name in "abcd":
        dtype = draw(st.sampled_from(FAMILIES).flatmap(st.sampled_from))
        values = draw(_physical_values(dtype))
        period = draw(st.lists(values | st.none() if draw(st.booleans()) else values, min_size=2, max_size=9))
        columns[name] = _series([period[row % len(period)] for row in range(skipped + rows)], dtype)
    frame, cut = pl.DataFrame(columns).slice(skipped), draw(st.integers(0, rows))
    return pl.concat([frame[:cut], frame[cut:]], rechunk=False) if cut else frame


class Typed(NamedTuple):
    expr: pl.Expr
    dtype: pl.DataType


def _any(_):
    return True


def _number(dtype):
    return dtype.is_integer() or dtype.is_float()


def _signed(dtype):
    return dtype.is_signed_integer() or dtype.is_float() or dtype in (pl.Decimal, pl.Duration)


def _of(*kinds):
    return lambda dtype: dtype in kinds


_integer, _float, _numeric = (operator.methodcaller(f"is_{kind}") for kind in ("integer", "float", "numeric"))
_boolean, _duration = _of(pl.Boolean), _of(pl.Duration)
_ordered = _of(pl.Decimal, pl.Date, pl.Datetime, pl.Duration, *INTEGERS, *FLOATS)
_string, _dated = _of(pl.String), _of(pl.Date, pl.Datetime)
_exact, _text = _of(pl.Decimal, *INTEGERS), _of(pl.String, pl.Categorical, pl.Enum)
_COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, pl.Expr.eq_missing]
_RING = [operator.add, operator.sub, operator.mul]
SAME, LISTED = "of the first operand's dtype", "a list of values of that dtype"


def _casts(dtypes, **options):
    return [lambda x, dtype=dtype: x.cast(dtype, **options) for dtype in dtypes]


def _call(name, *args, **options):
    return lambda x: operator.attrgetter(name)(x)(*args, **options)


def _calls(names):
    return [_call(name) for name in names.split()]


# Functions, and what each operand must be.
OPERATIONS = [
    ([*_RING, operator.truediv, operator.floordiv, operator.mod], _number, _number),
    ([*_RING, operator.truediv, operator.floordiv, operator.mod], _number, SAME),
    ([*_RING, operator.truediv], _of(pl.Decimal), _exact),
    ([lambda a, b, c: a * b + c, lambda a, b, c: a - b * c], _number, SAME, SAME),
    ([operator.neg, abs], _signed),
    ([pl.Expr.floor, pl.Expr.ceil, pl.Expr.round, lambda x: x.round(2), lambda x: x**2], _number),
    ([operator.and_, operator.or_, operator.xor], _of(pl.Boolean, *INTEGERS), SAME),
    ([operator.invert], _of(pl.Boolean, *INTEGERS)),
    ([operator.add, operator.sub], _of(pl.Date, pl.Datetime, pl.Duration), _duration),
    ([operator.sub], _of(pl.Date, pl.Datetime, pl.Time), SAME),
    ([operator.mul, operator.truediv], _duration, _of(pl.Int8, pl.Int64, pl.Float64)),
    ([operator.truediv], _duration, _duration),
    (_COMPARISONS, _any, SAME),
    (_COMPARISONS, _numeric, _numeric),
    ([pl.Expr.is_between, lambda *args: pl.Expr.is_between(*args, closed="none")], _any, SAME, SAME),
    ([pl.Expr.is_in, lambda x, values: x.is_in(values, nulls_equal=True)], _any, LISTED),
    ([pl.Expr.is_null, pl.Expr.is_not_null], _any),
    ([pl.Expr.is_nan, pl.Expr.is_finite, pl.Expr.is_infinite], _float),
    ([pl.Expr.fill_null, pl.coalesce], _any, SAME),
    ([lambda a, b, c: pl.when(c).then(a).otherwise(b), lambda a, _, c: pl.when(c).then(a)], _any, SAME, _boolean),
    (_casts([*INTEGERS, *FLOATS], strict=False), lambda dtype: not _text(dtype)),
    (_casts([*DECIMALS, pl.Boolean], strict=False), _numeric),
    (_casts([pl.Int64, pl.Int32, pl.Float32]), _numeric),
    (_casts(INTEGERS, wrap_numerical=True), _integer),
    (
        _casts([pl.Date, pl.Datetime("ms"), pl.Datetime("ns")], strict=False),
        _of(pl.Date, pl.Datetime("ms"), pl.Datetime("ns")),
    ),
    (_casts([pl.Duration("us"), pl.Duration("ns")], strict=False), _of(pl.Duration, pl.Time)),
    (_casts([pl.Date, pl.Time, pl.Datetime("us", "Asia/Tokyo")], strict=False), _of(pl.Datetime)),
    (_casts([pl.Decimal(38, 12), pl.Float64], strict=False), _exact),
    ([operator.floordiv, operator.mod], _of(pl.Decimal), _exact),
    ([*_calls("floor ceil sign"), _call("round", 3, "half_away_from_zero"), _call("truncate", 1)], _numeric),
    ([*_calls("sqrt degrees"), _call("bin_intervals", [0, 3], labels=False)], _number),
    ([pl.Expr.clip, lambda x, a, _: x.clip(a), lambda x, _, b: x.clip(None, b)], _ordered, SAME, SAME),
    # Either zero may win a tie, and Categoricals fall back.
    ([pl.min_horizontal, pl.max_horizontal], lambda dtype: dtype not in (*FLOATS, pl.Categorical), SAME),
    ([pl.sum_horizontal, pl.mean_horizontal], lambda dtype: _numeric(dtype) and dtype != pl.Float32, SAME, _exact),
    (_casts([pl.String]), _text),
    ([*_calls("str.len_chars str.to_uppercase"), _call("str.slice", 1, 2), _call("str.replace", "a", "b")], _string),
    ([_call("str.contains", "a|é"), *(_call("str.to_integer", base=16, strict=x) for x in (False, True))], _string),
    ([operator.add, lambda a, b: a.str.ends_with(b)], _string, SAME),
    (_calls("dt.year dt.month dt.day dt.weekday dt.week dt.date dt.month_end dt.epoch"), _dated),
    ([_call(name, every) for name in ("dt.truncate", "dt.offset_by") for every in ("1d", "1w", "1mo", "15m")], _dated),
    (_calls("dt.hour dt.minute dt.second dt.microsecond dt.time"), _of(pl.Datetime, pl.Time)),
    ([_call("dt.replace_time_zone", None), _call("dt.convert_time_zone", "Europe/Dublin")], _of(pl.Datetime)),
    ([_call("dt.round", "1s"), _call("dt.cast_time_unit", "ms")], _of(pl.Datetime)),
    ([*_calls("dt.total_days dt.total_seconds"), _call("dt.total_hours", fractional=True)], _duration),
    ([lambda x: pl.date(2000, x % 13, x % 31 + 1), lambda x: pl.duration(hours=x % 100)], _integer),
]


@st.composite
def _values_like(draw, frame, dtype, count):
    """Mostly values of the frame, since comparisons go wrong at them."""
    present = pl.concat([_series([None], dtype), *(column.head(9) for column in frame if column.dtype == dtype)])
    if dtype in [each for family in FAMILIES for each in family]:
        present.extend(_series(draw(st.lists(draw(_physical_values(dtype)), min_size=2, max_size=2)), dtype))
    if _number(dtype):
        present.extend(pl.Series([0, 1, 3, 10]).cast(dtype))
    return present.gather(draw(st.lists(st.integers(0, len(present) - 1), min_size=count, max_size=count)))


@st.composite
def _operand(draw, frame, pool, wanted, first):
    if wanted is LISTED:
        return pl.lit(draw(_values_like(frame, first, draw(st.integers(0, 4))))).implode()
    matches = [each.expr for each in pool if (each.dtype == first if wanted is SAME else wanted(each.dtype))]
    if matches and draw(st.booleans()):
        return draw(st.sampled_from(matches))
    if wanted is _boolean:
        return draw(st.sampled_from(pool)).expr.is_not_null()
    dtypes = [first] if wanted is SAME else [each for family in FAMILIES for each in family if wanted(each)]
    value = draw(_values_like(frame, dtype := draw(st.sampled_from(dtypes)), 1))
    if dtype.is_temporal():
        return pl.lit(value.to_physical().item(), pl.Int64).cast(dtype)
    return pl.lit(value.item()) if _number(dtype) and draw(st.booleans()) else pl.lit(value.item(), dtype)


@st.composite
def applied(draw, table, frame, pool):
    """A function from a table, applied to expressions from the pool and to literals."""
    choices = [(row, first) for row in table for first in pool if row[1](first.dtype)]
    (functions, _, *others), first = draw(st.sampled_from(choices))
    operands = [draw(_operand(frame, pool, wanted, first.dtype)) for wanted in others]
    return draw(st.sampled_from(functions))(first.expr, *operands)


@st.composite
def pools(draw, frame, size):
    """The columns, and then expressions that are each built on earlier ones."""
    pool = [Typed(pl.col(name), dtype) for name, dtype in frame.schema.items()]
    for _ in range(size):
        expr = draw(applied(OPERATIONS, frame, pool))
        try:
            dtype = frame.clear().select(expr).dtypes[0]
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
            continue
        if dtype not in (pl.Null, pl.Int128):
            pool.append(Typed(expr, dtype))
    return pool


@st.composite
def filters(draw, frame, pool):
    """Conditions that do not leave exactly one row."""
    conditions = [each.expr for each in pool if each.dtype == pl.Boolean]
    chosen = draw(st.lists(st.sampled_from(conditions), max_size=1)) if conditions else []
    try:
        return chosen if chosen and frame.filter(chosen).height != 1 else []
    except pl.exceptions.PolarsError:
        return chosen
