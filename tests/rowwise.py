"""Frames and checks that the tests of row-wise expressions share."""

import itertools
from decimal import Decimal

import polars as pl
import pytest
from oracle import check

import gpukit as gk


def check_each(frame, *exprs):
    """In one select, so that few kernels are compiled."""
    return check(frame, lambda t: t.select(expr.alias(f"x{number}") for number, expr in enumerate(exprs)), exact=True)


def pairs(numbers, dtype):
    return pl.DataFrame(list(itertools.product(numbers, repeat=2)), {"a": dtype, "b": dtype}, orient="row")


def physical(dtype, *numbers):
    return pl.Series(numbers, dtype=pl.Int64).cast(dtype)


def decimals(*texts, digits=(12, 2)):
    return pl.Series([text and Decimal(text) for text in texts], dtype=pl.Decimal(*digits))


def check_raises_as_polars(frame, query):
    with pytest.raises(pl.exceptions.PolarsError) as theirs:
        query(frame.lazy()).collect(engine="in-memory")
    with pytest.raises(theirs.type) as ours:
        query(gk.upload(frame)).collect()
    assert str(ours.value).splitlines()[0] == str(theirs.value).splitlines()[0]


def select_list(expressions):
    """From SQL expressions that semicolons part."""
    return ", ".join(f"{each} AS x{number}" for number, each in enumerate(expressions.split(";")))


def check_sql(frame, expressions):
    return check(frame, lambda t: t.sql(f"SELECT {select_list(expressions)} FROM self"), exact=True)
