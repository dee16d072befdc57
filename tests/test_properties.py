"""Random frames and queries against Polars. HYPOTHESIS_PROFILE=fresh draws new ones on each run."""

import os
from functools import reduce

import polars as pl
import polars.selectors as cs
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
LIMITS = ("64 bits", "nanoseconds of a literal", "only Polars can tell", "fails on some value", "of the calendar")
CANNOT_APPLY = ("'histogram' cannot apply", "too many to give each a bin", "the groups' states would take")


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
        if not any(limit in str(error) for limit in (*LIMITS, *CANNOT_APPLY)):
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


def grouped(data, frame, *, least_keys, ordered):
    pool = data.draw(pools(frame, 3))
    conditions = data.draw(filters(frame, pool))
    keys = named("k", data.draw(st.lists(applied(KEYS, frame, pool), min_size=least_keys, max_size=3)))
    aggregates = named(
        "x", data.draw(st.lists(applied(AGGREGATES, frame, pool), min_size=2, max_size=4, unique_by=str))
    )

    def query(table):
        rows = kept(table, conditions)
        groups = rows.group_by(keys, maintain_order=ordered).agg(aggregates) if keys else rows.select(aggregates)
        # Polars promises no order within a `top_k`.
        return groups.with_columns(cs.list().list.sort())

    return query


@pytest.mark.parametrize("strategy", ["auto", "single_pass", "multi_pass", "histogram", "hash", "sort"])
@settings(max_examples=8 * EFFORT)
@given(data=st.data(), frame=frames(), ordered=st.booleans())
def test_aggregates_match(backend, strategy, data, frame, ordered):
    with gk.Config(strategy=strategy):
        hold(frame, grouped(data, frame, least_keys=strategy in ("hash", "sort"), ordered=ordered), ordered=ordered)


@settings(max_examples=8 * EFFORT)
@given(data=st.data(), frame=frames(), ordered=st.booleans())
def test_aggregates_finished_on_the_device_match(backend, many_groups, data, frame, ordered):
    hold(frame, grouped(data, frame, least_keys=0, ordered=ordered), ordered=ordered)


@st.composite
def steps(draw):
    """A step on the columns a to d whose result has one right order."""
    names = draw(st.lists(st.sampled_from("abcd"), min_size=1, max_size=2, unique=True))
    flags = {flag: [draw(st.booleans()) for _ in names] for flag in ("descending", "nulls_last")}
    others, offset = pl.exclude(names), draw(st.sampled_from([0, 0, 2, -5]))
    keep = draw(st.sampled_from(["first", "last", "none"]))
    # Among several keys of a group-by, the sign of Polars' zero depends on the frame's length.
    floats = cs.by_name(names if len(names) > 1 else []) & cs.float()
    unsigned_zeros = pl.when(floats == 0).then(floats.abs()).otherwise(floats)
    choices = {
        "sort": lambda t: t.sort(names, maintain_order=True, **flags),
        "top": lambda t: t.sort(names, maintain_order=True, **flags).slice(offset, 4),
        "unique": lambda t: t.unique(names, keep=keep, maintain_order=True),
        "group": lambda t: t.group_by(names, maintain_order=True).agg(others.max()).with_columns(unsigned_zeros),
        "filter": lambda t: t.filter(pl.col(names[0]).is_not_null()),
        "slice": lambda t: t.slice(offset, 20),
    }
    return choices[draw(st.sampled_from(list(choices)))]


@settings(max_examples=12 * EFFORT)
@given(frame=frames(), chain=st.lists(steps(), min_size=1, max_size=3))
def test_steps_in_any_order_match(backend, many_groups, frame, chain):
    hold(frame, lambda table: reduce(pl.LazyFrame.pipe, chain, table))


@st.composite
def joins(draw, frame):
    """A join of a frame with some of its own rows, whose result has one right order."""
    keys = draw(st.lists(st.sampled_from("abcd"), min_size=1, max_size=2, unique=True))
    other = frame.slice(draw(st.integers(0, 4)), draw(st.sampled_from([3, 12, 0])))
    other = other.unique(keys, maintain_order=True) if draw(st.booleans()) else other
    how = draw(st.sampled_from(["inner", "left", "semi", "anti", "right"]))
    order = "right_left" if how == "right" or (how == "inner" and draw(st.booleans())) else "left_right"
    options = {"nulls_equal": draw(st.booleans()), "coalesce": draw(st.sampled_from([None, False]))}
    return lambda table: table.join(other.lazy(), on=keys, how=how, maintain_order=order, **options)


@settings(max_examples=15 * EFFORT)
@given(data=st.data(), frame=frames(), before=st.lists(steps(), max_size=1))
def test_joins_match(backend, many_groups, data, frame, before):
    join = data.draw(joins(frame))
    hold(frame, lambda table: reduce(pl.LazyFrame.pipe, [*before, join], table), exact=True)


@settings(max_examples=10 * EFFORT)
@given(data=st.data(), frame=frames())
def test_windows_match(backend, data, frame):
    pool = data.draw(pools(frame, 2))
    conditions, keys = data.draw(filters(frame, pool)), data.draw(st.lists(applied(KEYS, frame, pool), max_size=2))
    values = data.draw(
        st.lists(applied(AGGREGATES, frame, pool).filter(lambda x: "implode" not in str(x)), min_size=1, max_size=3)
    )
    windows = named("x", (value.over(keys) if keys else value for value in values))
    hold(frame, lambda table: kept(table, conditions).with_columns(windows))
