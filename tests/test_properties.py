"""Random frames and queries against Polars. HYPOTHESIS_PROFILE=fresh draws new ones on each run."""

import os

import polars as pl
import pytest
from generators import applied, filters, frames, pools
from groupings import AGGREGATES, KEYS
from hypothesis import given, note, settings
from hypothesis import strategies as st
from oracle import assert_same

import gpukit as gk

# Each example compiles kernels of its own, so there are few. Raise this to hunt for faults.
EFFORT = int(os.environ.get("PROPERTY_EFFORT", "1"))
# The only reasons for which these queries may leave the device.
LIMITS = ("64 bits", "nanoseconds of a literal", "only Polars can tell", "fails on some value")


def hold(frame, query, **comparison):
    note(f"{frame.schema}\n{frame.head(12).to_dict(as_series=False)}")
    table = gk.upload(frame)
    try:
        # Polars filters chunk by chunk, and would divide differently where one row is left.
        want = query(frame.rechunk().lazy()).collect(engine="in-memory")
    except pl.exceptions.PolarsError as error:
        with gk.Config(strict=False, strategy="auto"), pytest.raises(type(error)):
            query(table).collect()
        return
    note(query(table).explain())
    try:
        got = query(table).collect()
    except gk.UnsupportedError as error:
        if not any(limit in str(error) for limit in (*LIMITS, "'histogram' cannot apply")):
            raise
        with gk.Config(strict=False, strategy="auto"):
            got = query(table).collect()
    assert_same(got, want, **comparison)


def named(prefix, exprs):
    return [expr.alias(f"{prefix}{number}") for number, expr in enumerate(exprs)]


def kept(table, conditions):
    return table.filter(conditions) if conditions else table


@settings(max_examples=40 * EFFORT)
@given(data=st.data(), frame=frames())
def test_rows_match_to_the_bit(backend, data, frame):
    pool = data.draw(pools(frame, 8))
    conditions, outputs = data.draw(filters(frame, pool)), named("x", (each.expr for each in pool))
    hold(frame, lambda table: kept(table, conditions).select(outputs), exact=True)


@pytest.mark.parametrize("strategy", ["auto", "single_pass", "multi_pass", "histogram"])
@settings(max_examples=10 * EFFORT)
@given(data=st.data(), frame=frames(), ordered=st.booleans())
def test_aggregates_match(backend, strategy, data, frame, ordered):
    pool = data.draw(pools(frame, 3))
    conditions = data.draw(filters(frame, pool))
    keys = named("k", data.draw(st.lists(applied(KEYS, frame, pool), max_size=2)))
    aggregates = named("x", data.draw(st.lists(applied(AGGREGATES, frame, pool), min_size=2, max_size=4)))

    def query(table):
        rows = kept(table, conditions)
        return rows.group_by(keys, maintain_order=ordered).agg(aggregates) if keys else rows.select(aggregates)

    with gk.Config(strategy=strategy):
        hold(frame, query, ordered=ordered)
