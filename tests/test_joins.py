"""Equality joins, held against Polars."""

from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from oracle import assert_same, check
from polars import col

import gpukit as gk

RANDOM = np.random.default_rng(5)
FACTS = pl.DataFrame(
    {"k": RANDOM.integers(-5, 40, 700), "j": RANDOM.integers(0, 3, 700), "v": RANDOM.integers(0, 1000, 700)}
).with_columns(pl.when(col("v") % 11 > 0).then("k"))
UNIQUE = pl.DataFrame({"k": [*range(0, 60, 2), None], "v": range(31), "name": ["ant", "bee", None, *"xy" * 14]})
REPEATED = pl.concat([UNIQUE, UNIQUE[::3].with_columns(col("v") + 100), UNIQUE[:2]])
KEYS = {
    "small": lambda k: k,
    "sparse": lambda k: k * 7_919_000_000_011,
    "float": lambda k: pl.when(k == 2).then(float("nan")).otherwise(k / -4),
    "string": lambda k: k.cast(pl.String),
    "categorical": lambda k: k.cast(pl.String).cast(pl.Categorical),
    "date": lambda k: pl.lit(date(1969, 12, 20)) + pl.duration(days=k),
    "decimal": lambda k: k * pl.lit(Decimal("0.25")),
    "boolean": lambda k: k > 30,
}


def check_both(left, right, query, *, resident=(True, False), ordered=False):
    want = query(left.lazy(), right.lazy()).collect(engine="in-memory")
    sides = (gk.upload(each) if up else each.lazy() for each, up in zip((left, right), resident, strict=True))
    assert_same(query(*sides).collect(), want, ordered=ordered, exact=ordered)
    return gk.last_run()


@pytest.mark.parametrize("how", ["inner", "left", "semi", "anti", "right"])
@pytest.mark.parametrize("other", [UNIQUE, REPEATED], ids=["unique", "repeated"])
@pytest.mark.parametrize("nulls_equal", [False, True])
def test_rows_come_in_polars_order(backend, how, other, nulls_equal):
    order = "right_left" if how == "right" else "left_right"
    options = {"on": "k", "how": how, "nulls_equal": nulls_equal, "maintain_order": order}
    check_both(FACTS, other, lambda a, b: a.join(b, **options), ordered=True)


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("other", [UNIQUE, REPEATED], ids=["unique", "repeated"])
def test_keys_of_any_type(backend, kind, other):
    left, right = (each.with_columns(k=KEYS[kind](col("k"))) for each in (FACTS, other))
    check_both(left, right, lambda a, b: a.join(b, on="k", how="left", maintain_order="left_right"), ordered=True)


@pytest.mark.parametrize("resident", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("how", ["inner", "left", "semi"])
@pytest.mark.parametrize("large_first", [True, False])
def test_either_side_may_be_large_or_ordinary(backend, resident, how, large_first):
    sides = (FACTS, UNIQUE) if large_first else (UNIQUE, FACTS)
    run = check_both(
        *sides, lambda a, b: a.join(b, on="k", how=how).select(col("v").sum(), pl.len()), resident=resident
    )
    assert run.bytes_downloaded < 200
    assert run.rows == FACTS.height + UNIQUE.height


QUERIES = {
    "two keys": lambda a, b: a.join(b.with_columns(j=col("v") % 3), on=["k", "j"]),
    "keys of two widths": lambda a, b: a.join(b.cast({"k": pl.Int8}), on="k", how="left"),
    "computed keys": lambda a, b: a.join(b, left_on=col("k") + 1, right_on=col("v") * 2),
    "keys kept apart": lambda a, b: a.join(b, on="k", how="left", coalesce=False, suffix="_b"),
    "filter across the sides": lambda a, b: a.join(b, on="k").filter(col("v") > 30 * col("v_right")),
    "nothing looked up": lambda a, b: a.join(b, on="k", how="left").select(col("v").sum()),
    "filtered sides": lambda a, b: a.filter(col("j") > 0).join(b.filter(col("name") != "x"), on="k", how="left"),
    "empty lookup": lambda a, b: a.join(b.filter(col("v") < 0), on="k", how="left"),
    "no rows to look up": lambda a, b: a.filter(col("v") < 0).join(b, on="k"),
    "grouped by a looked-up string": lambda a, b: a.join(b, on="k", how="left").group_by("name").agg(col("v").mean()),
    "chained": lambda a, b: a.join(b, on="k").join(b.select(j="v", other="name"), on="j", how="left"),
    "on a looked-up key": lambda a, b: a.join(b, on="k", how="left").join(b.select("name").unique(), on="name"),
    "nested": lambda a, b: a.join(b.join(b.select(v="k", other="name"), on="v"), on="k"),
    "with its own groups": lambda a, _: a.join(a.group_by("k").agg(top=col("v").max()), on="k"),
    "sorted and cut lookup": lambda a, b: a.join(b.sort("v", "k").head(9), on="k", how="anti"),
    "after a slice": lambda a, b: a.slice(5, 90).join(b, on="k"),
    "before a slice": lambda a, b: a.join(b, on="k", how="left", maintain_order="left_right").slice(3, 40),
    "between windows": lambda a, b: (
        a.with_columns(n=pl.len().over("j")).join(b, on="k").with_columns(m=pl.len().over("j"))
    ),
    "row numbers": lambda a, b: a.with_row_index().join(b.filter(col("v") > 3).with_row_index("i", 7), on="k"),
    "SQL": lambda a, b: pl.SQLContext(a=a, b=b).execute(
        "SELECT name, SUM(a.v) AS s FROM a JOIN b ON a.k = b.k WHERE a.j IN (SELECT v FROM b) GROUP BY name"
    ),
}


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize("other", [UNIQUE, REPEATED], ids=["unique", "repeated"])
def test_joins_within_queries(backend, name, other):
    check_both(FACTS, other, QUERIES[name], resident=(True, True))


@pytest.mark.parametrize(
    "text",
    [
        "SELECT v FROM a WHERE v > (SELECT 20 * AVG(v) FROM b)",
        "SELECT v FROM a WHERE k = (SELECT k FROM b WHERE v = 3) OR k = (SELECT k FROM b WHERE v < 0)",
        "SELECT v / (SELECT MAX(v) / 49.0 FROM a) AS share, (SELECT MIN(name) FROM b) AS name FROM a LIMIT 90",
        "SELECT j FROM a GROUP BY j HAVING SUM(v) > (SELECT SUM(v) / 3 FROM a) ORDER BY j",
        "SELECT v FROM a WHERE k NOT IN (SELECT k FROM b WHERE v < 9) ORDER BY v",
        "SELECT v FROM a WHERE k NOT IN (SELECT k FROM b) ORDER BY v",
    ],
)
@pytest.mark.parametrize("resident", [(True, True), (True, False)])
def test_scalar_subqueries(backend, text, resident):
    check_both(FACTS, UNIQUE, lambda a, b: pl.SQLContext(a=a, b=b).execute(text), resident=resident, ordered=True)


def test_a_scalar_subquery_of_several_rows_raises(simulator):
    with pytest.raises(pl.exceptions.ComputeError, match="item"):
        gk.upload(FACTS).sql("SELECT v FROM self WHERE v > (SELECT v FROM self WHERE j = 1)").collect()


@pytest.mark.parametrize("least", [0, 99], ids=["one row", "none"])
def test_a_cross_join_with_a_single_row(backend, least):
    check_both(FACTS, UNIQUE, lambda a, b: b.filter(col("v") >= least).head(1).join(a, how="cross"))


def test_inequalities_with_a_single_row(backend):
    def bounds(table):
        return table.select(low=col("v").mean().cast(pl.Int64), high=col("k").max())

    between = col("k") > col("low"), col("v") <= 9 * col("high")
    check_both(FACTS, UNIQUE, lambda a, b: a.join(bounds(b), how="cross").filter(between))
    check_both(FACTS, UNIQUE, lambda a, b: bounds(b).join_where(a, *between), resident=(True, True))


def test_sides_with_no_rows(backend):
    for left, right in ((FACTS.clear(), UNIQUE), (FACTS, UNIQUE.clear())):
        check_both(left, right, lambda a, b: a.join(b, on="k", how="left"))


def test_a_device_with_only_32_bit_integers(narrow):
    left, right = (each.with_columns(k=KEYS["sparse"](col("k"))) for each in (FACTS, REPEATED))
    check_both(left, right, lambda a, b: a.join(b, on="k").group_by("name").agg(col("v").sum()))


def test_a_changed_ordinary_frame_shows(simulator):
    values = np.arange(3)
    table, lookup = gk.upload(FACTS), pl.DataFrame({"j": [0, 1, 2], "w": values})
    query = table.join(lookup.lazy(), on="j").select(col("w").sum())
    assert query.collect().item() == FACTS["j"].sum()
    assert gk.last_run().bytes_uploaded
    query.collect()
    assert not gk.last_run().bytes_uploaded
    values[:] = 1
    assert query.collect().item() == FACTS.join(lookup, on="j")["w"].sum()


def test_a_large_ordinary_frame_is_uploaded_once(simulator):
    large = pl.DataFrame({"k": np.arange(140_000) % 50})
    run = check(UNIQUE, lambda t: large.lazy().join(t, on="k").group_by("name").len().sort("name"))
    assert large.estimated_size() <= run.bytes_uploaded < 1.1 * large.estimated_size()


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        (lambda a, b: a.join(b, on="k", how="full"), "full"),
        (lambda a, b: a.join(b, how="cross"), "cross"),
        (lambda a, b: a.join(b, on="k", validate="m:1"), "validate"),
        (lambda a, b: a.join(b.with_columns(pl.concat_list("v")), on="k"), "does not run"),
    ],
)
def test_other_joins_fall_back_with_the_reason(simulator, query, reason):
    with gk.Config(strict=False):
        assert reason in " ".join(check_both(FACTS, UNIQUE, query).fallbacks)


def test_a_failed_validation_raises(simulator):
    with gk.Config(strict=False), pytest.raises(pl.exceptions.ComputeError, match="validation"):
        gk.upload(FACTS).join(REPEATED.lazy(), on="k", validate="m:1").collect()


def test_a_cast_fails_only_for_rows_that_the_join_keeps(simulator):
    def query(a, b):
        return a.join(b, on="k").select(col("v").cast(pl.UInt8))

    left = FACTS.with_columns(v=pl.when(col("k") % 2 == 0).then(1).otherwise(1000))
    check_both(left, UNIQUE, query)
    with pytest.raises(pl.exceptions.InvalidOperationError):
        query(gk.upload(FACTS), gk.upload(UNIQUE)).collect()


def test_groups_may_be_joined_by_polars(simulator):
    run = check_both(FACTS, UNIQUE, lambda a, b: a.group_by("k").len().join(b, on="k", how="full"))
    assert not run.fallbacks


def test_the_uses_of_a_shared_sub_plan_break_its_ties_alike(simulator):
    def query(t):
        top = t.group_by("k").len().sort("len").head(9)
        return top.join(t.join(top, on="k", how="semi"), on="k", how="anti")

    with gk.Config(strategy="hash"):
        check(pl.DataFrame({"k": range(40)}), query)
