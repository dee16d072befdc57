import gc
import re
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial
from itertools import takewhile
from operator import is_not

import numpy as np
import polars as pl
import pytest
from polars import col

import gpukit as gk
from gpukit.widgets import Explorer

ROWS = 300
MARKUP = "<img src=x onerror=alert(1)>"


def _spread(start, step):
    return [start + step * at for at in range(ROWS)]


def _with_gaps(values, dtype=None):
    return pl.Series([*values, None], dtype=dtype)


def _zoned(start, step, zone):
    return _with_gaps(_spread(start, step)).dt.replace_time_zone("UTC").dt.convert_time_zone(zone)


COLUMNS = {
    "Int8": _with_gaps(range(-128, 128), pl.Int8),
    "few integers": _with_gaps([1, 2, 2, 12]),
    "all of Int64": _with_gaps([-(2**63), -5, 0, 2**62, 2**63 - 1]),
    "large UInt64": _with_gaps(range(2**64 - 9, 2**64), pl.UInt64),
    "hundredths": _with_gaps([at / 100 for at in range(60)]),
    "Float32": _with_gaps([at / 10 for at in range(-30, 30)], pl.Float32),
    "not finite": _with_gaps([1.5, 2.0, 9.0, float("nan"), float("inf"), -float("inf")]),
    "huge floats": _with_gaps([-1.7e308, 0.0, 1e299, 1.7e308]),
    "close floats": _with_gaps([1e16, 1e16 + 2, 1e16 + 4]),
    "constant": _with_gaps([2.5, 2.5]),
    "only nulls": _with_gaps([None], pl.Float64),
    "Decimal": _with_gaps(_spread(Decimal("-1.00"), Decimal("0.05")), pl.Decimal(9, 2)),
    "days": _with_gaps(_spread(date(2024, 1, 1), timedelta(1))[:40]),
    "months": _with_gaps(_spread(date(2020, 1, 1), timedelta(5))),
    "always and never": _with_gaps([date.min, date(2024, 5, 1), date.max]),
    "minutes": _with_gaps(_spread(datetime(2024, 1, 1), timedelta(seconds=30)), pl.Datetime("ns")),
    "clocks go back": _zoned(datetime(2024, 11, 3, 3), timedelta(minutes=1), "America/New_York"),
    "a skipped midnight": _zoned(datetime(2018, 10, 10), timedelta(hours=4), "America/Sao_Paulo"),
    "String": _with_gaps(["a", "b", "b", "", MARKUP]),
    "many categories": _with_gaps([f"c{at % 40}" for at in range(ROWS)], pl.Categorical),
    "Enum": _with_gaps(["x", "z", "z"], pl.Enum(["z", "y", "x"])),
    "Boolean": _with_gaps([True, False, True]),
    "no text": _with_gaps([None], pl.String),
}


@pytest.fixture(params=["cpu", "wgpu", "cuda"])
def anywhere(request):
    from conftest import find_device

    if request.param != "cpu":
        find_device(request.param)
    with gk.Config(backend=request.param, strict=True):
        yield request.param


@pytest.fixture
def trips():
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "miles": rng.integers(0, 600, 2000),
            "fare": rng.gamma(2, 10, 2000).round(2),
            "day": pl.Series(rng.integers(19_723, 19_783, 2000)).cast(pl.Date),
            "zone": rng.choice(["north", "south", "east"], 2000),
        }
    ).with_columns(pl.when(pl.int_range(2000) % 9 > 0).then("fare"))


@pytest.mark.parametrize("kind", COLUMNS)
def test_each_bar_counts_the_rows_that_its_selection_keeps(anywhere, kind):
    frame = pl.DataFrame({"x": COLUMNS[kind]})
    explorer = Explorer(gk.upload(frame))
    bars = explorer.counts("x")
    assert bars.height <= 64
    assert bars["bin"].is_unique().all()
    assert bars["count"].sum() == (frame["x"].fill_nan(None) if frame["x"].dtype.is_float() else frame["x"]).count()
    for at, count in enumerate(bars["count"]):
        explorer.brushes = [[at]]
        assert explorer.count == count == frame.filter(explorer.selection).height


def test_a_value_on_an_edge_starts_its_bin(anywhere):
    counts = Explorer(pl.DataFrame({"x": COLUMNS["hundredths"]})).counts("x")
    assert counts["count"].to_list() == [1] * 60
    assert counts["bin"][29] == "0.29 to under 0.3"


def test_a_brush_filters_the_other_charts_and_not_its_own(anywhere, trips):
    explorer = Explorer(gk.upload(trips))
    explorer.brush("miles", (103, 297))
    explorer.brush("zone", ["north", "east"])
    miles, zones = col("miles").is_between(100, 299), col("zone") != "south"
    assert explorer.count == trips.filter(miles, zones).height
    assert trips.filter(explorer.selection).equals(trips.filter(miles, zones))
    assert dict(explorer.counts("zone").rows()) == dict(trips.filter(miles).group_by("zone").len().rows())
    assert explorer.counts("miles")["count"].to_list() == np.bincount(trips.filter(zones)["miles"] // 10).tolist()
    assert explorer.counts("fare")["count"].sum() == trips.filter(miles, zones)["fare"].count()
    explorer.clear()
    assert explorer.count == trips.filter(explorer.selection).height == trips.height


def test_brushing_compiles_nothing(backend, trips):
    explorer = Explorer(gk.upload(trips))
    for name, values in [
        ("miles", (0, 10)),
        ("miles", (300, None)),
        ("zone", "east"),
        ("zone", ["east", "north"]),
        ("fare", (4, 30)),
        ("day", (date(2024, 1, 9), date(2024, 2, 1))),
        ("miles", None),
    ]:
        before = gk.last_run()
        explorer.brush(name, values)
        newer = list(takewhile(partial(is_not, before), reversed(gk.history())))
        assert newer
        assert not any(run.timings["compile"] for run in newer), name


def test_the_density_view_follows_the_brushes_outside_it(anywhere, trips):
    explorer = Explorer(trips, ["zone"], density=("miles", "fare"), bins=6, ranges={"fare": (0, 59)})
    explorer.brush("zone", "south")
    explorer.brush("miles", (0, 100))
    kept = trips.filter(zone="south").drop_nulls()
    want, *_ = np.histogram2d(kept["miles"], kept["fare"].clip(0, 59), [range(0, 601, 100), range(0, 61, 10)])
    assert explorer.result["density"] == want.tolist()


def test_the_end_bins_take_what_a_range_leaves_out():
    explorer = Explorer(pl.DataFrame({"x": [-50, 0, 1, 2, 3, 900]}), ranges={"x": (0, 3)})
    assert explorer.counts("x").rows() == [("under 1", 2), ("1", 1), ("2", 1), ("3 and above", 2)]


@pytest.mark.quick
def test_an_empty_table_and_a_query_can_be_explored(anywhere, trips):
    assert Explorer(trips.clear()).count == 0
    assert Explorer(gk.upload(trips).filter(zone="east")).count == trips.filter(zone="east").height


@pytest.mark.parametrize("name", ["*", "^x.*$", "len", "value", "bin0", MARKUP])
def test_any_name_is_just_a_name(name):
    for values, brush in ([1, 2, 2], (2, 3)), (["a", "b", "b"], "b"):
        frame = pl.DataFrame({name: values, "xy": [5, 6, 7]})
        explorer = Explorer(frame)
        explorer.brush(name, brush)
        assert explorer.count == frame.filter(explorer.selection).height == 2


def test_a_saved_notebook_shows_the_charts_with_names_as_text():
    shown = Explorer(pl.DataFrame({MARKUP: [MARKUP, "b"]}))._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in shown
    assert "2 of 2 rows selected" in shown["text/plain"]
    assert "&lt;img" in shown["text/html"]
    assert not re.search(r">[^<>]*<img", shown["text/html"])


def test_closing_drops_only_its_own_reference(simulator, trips):
    table = gk.upload(trips)
    number, explorer = gk.memory()["table"].max(), Explorer(table, ["miles"])
    explorer.close()
    assert table.select(pl.len()).collect().item() == trips.height
    del table
    gc.collect()
    assert number not in gk.memory()["table"]
    with pytest.raises(ValueError, match="closed"):
        explorer.brush("miles", (0, 10))


def test_a_failed_update_is_shown_and_gives_no_stale_count(simulator, trips):
    table = gk.upload(trips)
    explorer = Explorer(table, ["miles"])
    gk.free(table)
    with pytest.raises(gk.GpukitError, match="freed"):
        explorer.brush("miles", (0, 10))
    assert "freed" in explorer.result["error"]
    with pytest.raises(gk.GpukitError, match="freed"):
        _ = explorer.count


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda t: Explorer([1, 2]), TypeError, "not list"),
        (lambda t: Explorer(t, ["mile"]), ValueError, "did you mean 'miles'"),
        (lambda t: Explorer(t, []), ValueError, "needs a column"),
        (lambda t: Explorer(t, [col("miles")]), TypeError, "names of columns"),
        (lambda t: Explorer(t.select(x=pl.concat_list("miles")), ["x"]), TypeError, "'x' is List"),
        (lambda t: Explorer(t, bins=1), ValueError, "bins must be"),
        (lambda t: Explorer(t, density=("miles",)), ValueError, "two different"),
        (lambda t: Explorer(t, density=("miles", "zone")), TypeError, "'zone' is a category"),
        (lambda t: Explorer(t, ranges={"far": (0, 1)}), ValueError, "did you mean 'fare'"),
        (lambda t: Explorer(t, ranges={"zone": (0, 1)}), TypeError, "only numbers and dates"),
        (lambda t: Explorer(t).brush("miles", (9, 1)), ValueError, "ends before"),
        (lambda t: Explorer(t).brush("miles", 9), TypeError, "is a pair"),
        (lambda t: Explorer(t).brush("day", (1, 2)), TypeError, "cannot bound 'day'"),
        (lambda t: Explorer(t).brush("zone", "west"), ValueError, "no bar for 'west'"),
        (lambda t: setattr(Explorer(t, ["miles"]), "brushes", [[1, 3]]), ValueError, "adjacent"),
        (lambda t: setattr(Explorer(t, ["zone"]), "brushes", [[3]]), ValueError, "below 3"),
    ],
)
def test_a_mistake_is_named(trips, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(trips)
