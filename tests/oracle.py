"""Holds gpukit's answers against those of Polars' in-memory engine."""

import polars as pl
from polars.testing import assert_series_equal

import gpukit as gk


def assert_same(got, want, *, ordered=True, exact=False):
    """Floats may differ in their last places unless `exact`, under which even a zero's sign counts."""
    assert got.schema == want.schema
    assert got.height == want.height
    if not ordered:
        exact_first = sorted(want.columns, key=lambda name: want[name].dtype.is_float())
        got, want = got.sort(exact_first), want.sort(exact_first)
    for mine, theirs in zip(got.iter_columns(), want.iter_columns(), strict=True):
        if not theirs.dtype.is_float():
            assert_series_equal(mine, theirs, check_exact=True)
        elif exact:
            assert_series_equal(mine.cast(pl.String), theirs.cast(pl.String))
        else:
            assert_series_equal(mine, theirs, rel_tol=1e-5 if theirs.dtype == pl.Float32 else 1e-11, abs_tol=0)


def check(frame, query, *, ordered=True, exact=False):
    """Run `query`, a function of a LazyFrame, both ways. Gives gpukit's run."""
    want = query(frame.lazy()).collect(engine="in-memory")
    before = gk.last_run()
    assert_same(query(gk.upload(frame)).collect(), want, ordered=ordered, exact=exact)
    assert gk.last_run() is not before
    return gk.last_run()
