"""Calendars, clocks, durations and time zones."""

from datetime import date, datetime, time, timedelta

import numpy as np
import polars as pl
import pytest
from oracle import check
from polars import col
from rowwise import check_each, check_raises_as_polars, check_sql, physical

import gpukit as gk

v, a, b = col("v"), col("a"), col("b")
CALENDAR = "millennium century year iso_year is_leap_year quarter month days_in_month week weekday day ordinal_day"
CLOCK = "hour minute second millisecond microsecond nanosecond time"
# Each zone with a year in which its clocks did something odd.
ZONES = {
    "America/New_York": 1969,
    "America/Sao_Paulo": 2017,  # midnight is skipped
    "America/St_Johns": 2005,  # they go back from 00:01, into the day before
    "Australia/Lord_Howe": 2020,  # by half an hour
    "Pacific/Apia": 2011,  # a whole day is skipped
    "Europe/Moscow": 2014,  # an hour repeats, with no summer time on either side
    "Asia/Pyongyang": 2015,
}


def parts(names):
    return [getattr(v.dt, name)() for name in names.split()]


def year_in(zone, year, unit="us"):
    """Instants all through a year, and close around each change of the clocks."""
    hours = pl.datetime_range(datetime(year, 1, 1), datetime(year + 1, 1, 9), "1h", time_unit=unit, eager=True)
    hours = hours.dt.convert_time_zone(zone)
    changes = hours.filter((hours.dt.base_utc_offset() + hours.dt.dst_offset()).diff() != timedelta(0))
    near = [changes.dt.offset_by(f"{minutes}m") for minutes in (*range(-120, 121, 15), -29, -1440, 1440)]
    instants = pl.concat([hours.gather_every(173), *near])
    just_before = (instants.to_physical() - 1).cast(instants.dtype)
    return pl.concat([instants, just_before]).extend_constant(None, 1).to_frame("v")


@pytest.mark.quick
def test_dates(backend):
    days = [date(1969, 12, 31), date(1970, 1, 1), date(1900, 3, 1), date(2000, 2, 29), date(2021, 1, 31), None]
    moved = [v.dt.truncate("1w"), v.dt.truncate("3mo"), v.dt.offset_by("-1y1mo"), v.dt.month_end(), v.dt.replace(day=2)]
    others = [v.dt.epoch("s"), v.dt.combine(time(1, 2, 3)), v.dt.to_string("%b"), v.dt.year() * 100 + v.dt.month()]
    check_each(pl.DataFrame({"v": days}), *parts(CALENDAR), *moved, *others)


def test_the_first_and_the_last_date(simulator):
    check_each(pl.DataFrame({"v": [date.min, date(1600, 2, 29), date.max]}), v.dt.year())


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_datetimes(backend, unit):
    day = pl.Series([timedelta(days=1)], dtype=pl.Duration(unit)).to_physical().item()
    counts = [-1, 0, -day, -day - 1, *np.random.default_rng(0).integers(-9000 * day, 9000 * day, 50).tolist(), None]
    steps = [v.dt.truncate(every) for every in ("1us", "7ms", "15m", "1d12h", "2d", "1w", "1q")]
    moved = [v.dt.offset_by(by) for by in ("-90m", "1w", "1mo2h")]
    units = [v.dt.timestamp("ms"), v.dt.cast_time_unit("ns"), v.dt.epoch("d"), v.cast(pl.Time), v.dt.date()]
    others = [v.dt.round("1h"), v.dt.month_start(), v.dt.second(fractional=True), v.dt.to_string("%Y-%m")]
    frame = pl.DataFrame({"v": physical(pl.Datetime(unit), *counts)})
    check_each(frame, *parts(f"year week day {CLOCK}"), *steps, *moved, *units, *others)


@pytest.mark.parametrize(("zone", "year"), ZONES.items())
def test_time_zones(backend, zone, year):
    steps = [v.dt.truncate(every) for every in ("15m", "1h", "1d", "1mo")]
    others = [v.dt.replace_time_zone(None), v.dt.convert_time_zone("Europe/London").dt.hour(), v.cast(pl.Date)]
    check_each(year_in(zone, year), *parts("date weekday hour minute dst_offset"), *steps, *others)


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Europe/Moscow"])
def test_moving_across_a_change_of_the_clocks(backend, zone):
    frame = year_in(zone, ZONES[zone], "ns")
    local = v.dt.replace_time_zone(None).dt.offset_by("30m").dt
    placed = [local.replace_time_zone(zone, ambiguous=rule, non_existent="null") for rule in ("latest", "null")]
    moved = [v.dt.offset_by(by) for by in ("1d", "-1d", "1mo", "24h")]
    check_each(frame, *placed, *moved, v.dt.month_end(), v.dt.to_string("%F %H %Z"))


def test_rounding_in_a_zone(backend):
    check_each(year_in("America/New_York", 2021), v.dt.round("1m"), v.dt.round("1h"))


def test_local_mean_time_and_the_far_future(backend):
    instants = pl.Series([datetime(year, 7, 1, 4, 56) for year in (1700, 1883, 1884, 2099, 2100, 2400)])
    frame = instants.dt.convert_time_zone("America/New_York").to_frame("v")
    check_each(frame, *parts("day hour second"), v.dt.truncate("1d"))


def test_a_time_that_does_not_exist_fails_only_if_a_row_has_it(backend):
    frame = pl.DataFrame({"v": [datetime(2001, 1, 1), datetime(2021, 3, 14, 2, 30), datetime(2021, 12, 1)]})
    placed = v.dt.replace_time_zone("America/New_York")
    check(frame, lambda t: t.filter(v.dt.hour() == 0).select(placed))
    check_raises_as_polars(frame, lambda t: t.select(placed))
    check_raises_as_polars(frame, lambda t: t.select(pl.when(v.dt.hour() == 0).then(placed)))


def test_clock_times_and_durations(backend):
    check_each(pl.DataFrame({"v": physical(pl.Time, 0, 86_399_999_999_999, 3_661_002_003_004, None)}), *parts(CLOCK))
    frame = pl.DataFrame({"v": physical(pl.Duration("us"), -1, -86_400_000_001, 7_777_777_777, None), "a": range(4)})
    names = ["days", "hours", "minutes", "seconds", "milliseconds", "microseconds", "nanoseconds"]
    totals = [getattr(v.dt, f"total_{name}")(fractional=fractional) for name in names for fractional in (False, True)]
    made = [pl.duration(days=a, hours=-1), pl.duration(weeks=1, nanoseconds=a * -777, time_unit="us")]
    check_each(frame, *totals, *made, v.dt.cast_time_unit("ms"))


def test_times_from_their_parts(backend):
    frame = pl.DataFrame({"v": [2000, 1900, -5, 2013, None], "a": [2, 2, 12, 1, 3], "b": [29, 28, 31, 1, None]})
    clock = pl.datetime(v, a, b, a, b, 59, 999_999, time_unit="ms")
    check_each(frame, pl.date(v, a, b), pl.date(2020, a, 1).dt.weekday(), clock, pl.time(a, b))
    check(frame, lambda t: t.filter(a != 2).select(pl.date(2001, a, b)))
    for impossible in (pl.date(2001, a, b), pl.date(2001, b, 1), pl.time(b)):
        check_raises_as_polars(frame, lambda t, impossible=impossible: t.select(impossible))


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_truncated_times_are_dense_keys(backend, zone):
    frame = year_in("America/New_York", 2021).select(v.dt.convert_time_zone("UTC").dt.replace_time_zone(None))
    frame = frame.select(v.dt.convert_time_zone(zone)) if zone else frame
    with gk.Config(strategy="single_pass"):
        for keys in ([v.dt.truncate("1h")], [v.dt.truncate("1mo"), v.dt.hour().alias("hour")]):
            check(frame, lambda t, keys=keys: t.group_by(keys).agg(first=v.min()), ordered=False)


def test_a_key_that_is_aggregated_too(backend):
    month = v.dt.truncate("1mo")
    frame = pl.DataFrame({"v": [date(2020, 1, 5), date(2020, 3, 9), date(2020, 3, 1), None]})
    check(frame, lambda t: t.group_by(month).agg(mean=month.mean()), ordered=False)


def test_sql(backend):
    frame = year_in("Europe/Paris", 1976).with_columns(day=v.dt.date(), ts=v.dt.replace_time_zone(None))
    fields = "year quarter dow isodow doy week decade hour epoch milliseconds timezone"
    check_sql(frame, ";".join(f"EXTRACT({field} FROM v)" for field in fields.split()))
    check_sql(
        frame,
        "day + INTERVAL '1 month'; ts - INTERVAL '1 day'; v + INTERVAL '2 hours'; DATE_TRUNC('month', day);"
        "DATE_PART('day', ts); STRFTIME(day, '%Y'); EXTRACT(epoch FROM ts - INTERVAL '7 years')",
    )


@pytest.mark.parametrize("expr", [v.dt.year(), v.dt.hour(), v.dt.to_string("%S")], ids=str)
def test_times_beyond_the_calendar_fall_back(simulator, expr):
    frame = pl.DataFrame({"v": physical(pl.Datetime("ms"), 0, 2**62 if "to_string" not in str(expr) else 2**40)})
    with gk.Config(strict=False):
        assert check_each(frame, expr).fallbacks


@pytest.mark.parametrize("zone", [None, "Asia/Kathmandu"])
def test_datediff_counts_boundaries(simulator, zone):
    times = pl.Series([datetime(1969, 12, 28, 23, 50), datetime(1969, 12, 29, 0, 5), datetime(2020, 4, 1), None])
    frame = pl.DataFrame({"a": times, "b": times[[1, 2, 0, 0]]}).select(pl.all().dt.replace_time_zone(zone))
    parts = "year quarter month week day hour minute millisecond".split()
    check_sql(frame, ";".join(f"DATEDIFF('{part}', a, b)" for part in parts))


def test_a_datetime_from_its_parts_in_a_zone(simulator):
    frame = pl.DataFrame({"a": [2, 11, 11, None], "b": [28, 7, 30, 31]})
    check_each(frame, pl.datetime(2021, a, b, 1, 30, time_zone="America/New_York", ambiguous="latest"))


def test_a_duration_of_a_float(simulator):
    frame = pl.DataFrame({"v": [0.1, -2.7, 1 / 3, 1e30, float("nan"), None]})
    check_each(frame, pl.duration(minutes=v), pl.duration(days=v, time_unit="ns"))


def test_groups_of_more_steps_than_a_table_holds(simulator):
    frame = pl.DataFrame({"v": [datetime(2013, 1, 1, 0, 7), datetime(2013, 1, 1, 0, 14), datetime(2016, 1, 1)]})
    check(frame, lambda t: t.group_by(v.dt.truncate("15m")).len(), ordered=False)
