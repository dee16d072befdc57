"""The aggregates and keys that the property tests draw, in the form of `generators.OPERATIONS`."""

import polars as pl
from generators import INTEGERS, TIMES, _any, _boolean, _float, _integer, _numeric, _of

# Polars' float sums lose digits when values cancel or overflow, so those get values that do neither.
AGGREGATES = [
    ([pl.Expr.count, pl.Expr.len, pl.Expr.null_count, pl.Expr.min, pl.Expr.max], _any),
    ([pl.Expr.min, pl.Expr.max, lambda x: x.drop_nulls().len() > 0, lambda x: x.min() == x.max()], _any),
    ([lambda x, kept: x.filter(kept).max(), lambda x, kept: x.filter(kept).len() == 0], _any, _boolean),
    ([pl.Expr.sum], _of(pl.Boolean, pl.Decimal, pl.Duration, *INTEGERS)),
    ([pl.Expr.nan_min, pl.Expr.nan_max], _float),
    ([lambda x: x.filter(x.is_between(1e-30, 1e30) | ~x.is_finite()).sum()], _float),
    ([lambda x: x.filter(x.cast(pl.Float64).is_between(1e-30, 1e30)).mean()], _numeric),
    ([pl.Expr.mean, pl.Expr.any, pl.Expr.all, lambda x: x.all(ignore_nulls=False)], _boolean),
]

# Each gives a key of bounded range.
KEYS = [
    ([lambda x: x], _of(pl.Boolean, pl.Int8, pl.UInt8, pl.String, pl.Categorical, pl.Enum)),
    ([lambda x: x % 5, lambda x: x & 3, lambda x: x % 100 // 30], _integer),
    ([lambda x: x.to_physical() % 7], _of(*TIMES)),
    ([lambda x: x > 0], _numeric),
    ([pl.Expr.is_null, lambda x: pl.when(x.is_null()).then(pl.lit("none")).otherwise(pl.lit("some"))], _any),
]
