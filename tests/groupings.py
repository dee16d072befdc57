"""The aggregates and keys that the property tests draw, in the form of `generators.OPERATIONS`."""

import polars as pl
from generators import INTEGERS, TIMES, _any, _boolean, _float, _integer, _numeric, _of

_METHODS = ["nearest", "lower", "higher", "midpoint", "linear", "equiprobable"]


def _tame(x):
    """Polars' variance loses digits when values lie close together, far from zero."""
    return pl.when(x.cast(pl.Float64).abs() < 1000).then(x)


def _measurable(dtype):
    return dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean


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
    ([pl.Expr.first, pl.Expr.last, lambda x: x.drop_nulls().first(), lambda x: x.last(ignore_nulls=True)], _any),
    ([pl.Expr.n_unique, lambda x: x.drop_nulls().n_unique(), lambda x: pl.struct(a=x, b=x.is_null()).n_unique()], _any),
    (
        [pl.Expr.median, *(lambda x, how=how, q=q: x.quantile(q, how) for how in _METHODS for q in (0.3, 1))],
        _measurable,
    ),
    ([lambda x: x.top_k(2).implode(), lambda x: x.bottom_k(5).implode(), lambda x: x.sort().head(3).implode()], _any),
    ([lambda x: _tame(x).var() + 1, lambda x: _tame(x).std(ddof=0) + 1], _numeric),
    ([lambda x: pl.cov(_tame(x), _tame(x).cast(pl.Float64).abs()) + 1e7], _numeric),
    ([lambda x: pl.corr(x % 100, x % 7) + 2], _integer),
]

KEYS = [
    ([lambda x: x], _any),
    ([lambda x: x], _of(pl.Boolean, pl.Int8, pl.UInt8, pl.String, pl.Categorical, pl.Enum)),
    ([lambda x: x % 5, lambda x: x & 3, lambda x: x % 100 // 30], _integer),
    ([lambda x: x.to_physical() % 7], _of(*TIMES)),
    ([lambda x: x > 0], _numeric),
    ([pl.Expr.is_null, lambda x: pl.when(x.is_null()).then(pl.lit("none")).otherwise(pl.lit("some"))], _any),
]
