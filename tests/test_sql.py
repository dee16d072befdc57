"""Polars' SQL has rules of its own: truncating division, exact decimals, and null for a sum of nothing."""

from datetime import date, datetime, time
from decimal import Decimal

import polars as pl
import pytest
from oracle import check
from rowwise import check_sql, select_list

import gpukit as gk

FRAME = pl.DataFrame(
    {
        "i": [5, -7, None, 1000, 0, 3],
        "j": pl.Series([2, -2, 3, 0, None, 7], dtype=pl.Int32),
        "f": [1.5, -0.25, None, 0.1, 1e6, 2.5],
        "b": [True, False, None, True, False, True],
        "s": ["a", "b", None, "it's", "a", ""],
        "price": pl.Series(
            [*map(Decimal, ["1.55", "-0.15", "9999.99", "0.25", "0.05"]), None], dtype=pl.Decimal(15, 2)
        ),
        "d": [date(1969, 12, 31), date(2020, 1, 1), None, date(2020, 1, 2), date(2019, 10, 1), date(2020, 2, 1)],
        "ts": pl.Series([datetime(2020, 1, 1, hour) for hour in range(5)] + [None], dtype=pl.Datetime("ns")),
        "clock": [time(hour) for hour in range(6)],
    }
)


@pytest.mark.parametrize(
    "expressions",
    [
        pytest.param(
            "i + j; -i; i / j; i // j; i % j; MOD(i, 3); ABS(i); i & 3; f * 1.5; f / 10; POW(i, 2)", id="arithmetic"
        ),
        pytest.param(
            "ROUND(f, 1); FLOOR(f); CEIL(f); CAST(f AS INT); TRY_CAST(i AS TINYINT); i::float;"
            "CAST(f AS DECIMAL(12, 2)); CAST(ts AS DATE)",
            id="casts",
        ),
        pytest.param(
            "i * 1.5; i / 2.0; price * price; price * (1 - price); price / 3; 100.0 * i / NULLIF(j, 0); price > 0.05;"
            "price BETWEEN 0.05 AND 0.25; price IN (1.55, 0); CASE WHEN j <> 0 THEN 1.0 * i / j END",
            id="decimals",
        ),
        pytest.param(
            "b AND i > 0; b OR j = 3; NOT b; b IS TRUE; b IS NOT FALSE; i IS NULL; i IS DISTINCT FROM j; i <=> j;"
            "i = NULL; i IN (5, 3); i NOT IN (5, NULL); i IN (j, 5); f IN (1.5, 2); i NOT BETWEEN 1 AND 4; i > 1.5",
            id="logic",
            marks=pytest.mark.quick,
        ),
        pytest.param(
            "COALESCE(i, j, 0); IFNULL(s, 'none'); NULLIF(s, 'a'); IF(b, 1, 2); CASE WHEN b THEN 1.5 ELSE 0 END;"
            "CASE s WHEN 'a' THEN 1 WHEN 'b' THEN 2 END; CASE WHEN i > 0 THEN 'up' ELSE s END; s = 'it''s'; s <> '';"
            "s IN ('a', 'z'); s NOT IN ('a', NULL)",
            id="choices and text",
        ),
        pytest.param(
            "d > '2020-01-01'; d BETWEEN DATE '2020-01-01' AND '2020-01-31'; d IN ('2020-01-01'); d + 1;"
            "d - DATE '2020-01-01'; d <= DATE '2020-01-01' - INTERVAL '3 months'; clock >= '03:00:00';"
            "ts > TIMESTAMP '2020-01-01 02:00:00'; ts < '2020-01-01 03:00:00'",
            id="times",
        ),
    ],
)
def test_expressions(backend, expressions):
    check_sql(FRAME, expressions)


@pytest.mark.parametrize(
    "expressions",
    [
        pytest.param(
            "COUNT(*); COUNT(i); COUNT(1); SUM(i); SUM(1); SUM(f); AVG(j); MIN(s); MAX(d); SUM(i) FILTER (WHERE j > 2);"
            "COUNT(*) FILTER (WHERE b); SUM(CASE WHEN b THEN 1 ELSE 0 END); SUM(price * (1 - price)); AVG(price)",
            id="plain",
        ),
        pytest.param(
            "100.0 * SUM(i) / COUNT(*); ROUND(AVG(f), 2); SUM(i) / NULLIF(SUM(j), 0); COALESCE(SUM(i), 0); SUM(i) % 7;"
            "SUM(price) / COUNT(*); MAX(d) - MIN(d); GREATEST(MAX(i), MAX(j)); CAST(SUM(i) AS DOUBLE) / COUNT(*)",
            id="computed",
            marks=pytest.mark.quick,
        ),
    ],
)
@pytest.mark.parametrize("query", ["SELECT {} FROM self", "SELECT s, {} FROM self GROUP BY s ORDER BY s"])
def test_aggregates(backend, expressions, query):
    check(FRAME, lambda t: t.sql(query.format(select_list(expressions))))


@pytest.mark.parametrize(
    "query",
    [
        "SELECT s, SUM(i) AS total FROM self WHERE j <> 0 GROUP BY s HAVING SUM(j) > 0 ORDER BY 2 DESC, 1 LIMIT 2",
        "SELECT i % 2 AS odd, b, COUNT(*) AS n FROM self GROUP BY ALL ORDER BY 1, 2",
        "WITH kept AS (SELECT i + 1 AS n FROM self WHERE b) SELECT SUM(n) FROM kept",
        "SELECT SUM(i) FROM (SELECT * FROM self LIMIT 3 OFFSET 1)",
        "SELECT s, i FROM self WHERE f > 0 LIMIT 2 OFFSET 1",
    ],
)
def test_clauses(backend, query):
    check(FRAME, lambda t: t.sql(query))


def test_a_sum_of_nothing_is_null(backend):
    query = gk.upload(FRAME).sql("SELECT SUM(i), SUM(f), SUM(1) AS ones, COUNT(*) FROM self WHERE j > 99")
    assert query.collect().row(0) == (None, None, None, 0)


@pytest.mark.parametrize(
    ("expression", "error"),
    [("CAST(i AS TINYINT)", pl.exceptions.InvalidOperationError), ("1.0 * i / j", pl.exceptions.ComputeError)],
)
def test_errors_are_polars_own(backend, expression, error):
    with pytest.raises(error):
        gk.upload(FRAME).sql(f"SELECT {expression} FROM self").collect()


@pytest.mark.parametrize("expressions", ["f % 2", "CAST(ts AS TEXT)", "STDDEV(f); COUNT(DISTINCT s)"])
def test_what_the_device_cannot_do_is_still_right(simulator, expressions):
    with gk.Config(strict=False):
        check(FRAME, lambda t: t.sql(f"SELECT {select_list(expressions)} FROM self"))
