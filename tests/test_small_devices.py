"""Tables on devices with small bindings or few bindings."""

import dataclasses

import polars as pl
import pytest
from oracle import assert_same, check

import gpukit as gk
from gpukit.query.plans import selection

x, key = pl.col("x"), pl.col("key")
row = pl.int_range(1100)
FRAME = pl.select(
    x=row * 2**33,
    row=row,
    key=pl.when(row % 11 > 0).then((row // 300).cast(pl.String)),
    flag=pl.when(row % 5 > 0).then(row % 3 == 0),
    price=row / 4,
    ratio=(row + 1).sqrt(),
    host=pl.concat_list(row),
)


def shrink(monkeypatch, device, **limits):
    monkeypatch.setattr(device, "capabilities", dataclasses.replace(device.capabilities, **limits))


@pytest.fixture
def segments(simulator, monkeypatch):
    """Segments of 256 rows."""
    shrink(monkeypatch, simulator, max_binding_bytes=2048)


def grouped(table):
    aggregates = x.sum(), pl.col("flag").sum(), pl.col("ratio").mean(), pl.col("price").max(), pl.len()
    return table.filter(pl.col("row") > 7).group_by("key", maintain_order=True).agg(aggregates)


@pytest.mark.quick
@pytest.mark.parametrize("query", [grouped, lambda t: t.filter("flag").select("row", "host")], ids=["groups", "rows"])
def test_a_table_larger_than_one_binding(device, monkeypatch, query):
    shrink(monkeypatch, device, max_binding_bytes=2048)
    assert check(FRAME, query).rows == 1100


@pytest.mark.parametrize("strategy", ["single_pass", "multi_pass", "histogram", "hash", "sort"])
def test_every_strategy_merges_segments(segments, monkeypatch, strategy):
    table = gk.upload(FRAME)
    monkeypatch.undo()  # so that the partials fit a binding
    with gk.Config(strategy=strategy):
        assert_same(grouped(table).collect(), grouped(FRAME.lazy()).collect())
    assert gk.last_run().strategy == strategy


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.filter(pl.col("row") > 7).sort("flag", x % 7, maintain_order=True),
        lambda t: (
            t.filter("flag").head(400).group_by("key", maintain_order=True).agg(x.last(), pl.col("price").first())
        ),
        lambda t: t.group_by("key", maintain_order=True).agg(
            x.median(), pl.col("flag").n_unique(), pl.col("price").last()
        ),
    ],
    ids=["rows", "after a slice", "groups"],
)
def test_sorts_and_gathers_cross_segments(device, monkeypatch, query):
    with monkeypatch.context() as patch:
        shrink(patch, device, max_binding_bytes=2048)
        table = gk.upload(FRAME)
    assert_same(query(table).collect(), query(FRAME.lazy()).collect())


def test_a_sort_larger_than_one_binding_falls_back(segments):
    with gk.Config(strict=False):
        assert "more than the device binds at once" in check(FRAME, lambda t: t.sort("x")).fallbacks[0]


@pytest.mark.parametrize("kept", [None, pl.col("flag"), pl.col("row") > 800, pl.col("row") > 5000], ids=str)
@pytest.mark.parametrize(("offset", "length"), [(0, None), (0, 256), (0, 257), (250, 300), (512, 3), (-290, 280)])
def test_slices_cross_segments(segments, kept, offset, length):
    check(FRAME, lambda t: (t if kept is None else t.filter(kept)).slice(offset, length).select("row", "flag", "host"))


@pytest.mark.parametrize("rows", [1, 256, 300])
def test_an_aggregate_of_the_first_segments(segments, rows):
    check(FRAME, lambda t: t.head(rows).select(x.sum(), pl.col("row").max(), pl.len()))


def test_a_fallback_gathers_segments(segments):
    with gk.Config(strict=False):
        assert check(FRAME, lambda t: t.filter("flag", x.hash() > 0)).fallbacks


def test_a_lookup_table_larger_than_one_binding(segments):
    frame = pl.select(text=pl.int_range(3000).cast(pl.String))
    with gk.Config(strict=False):
        check(frame, lambda t: t.select(pl.col("text").cast(pl.Int64).sum()))


WIDE = pl.select(**{f"c{n}": pl.when(row % 13 != n).then(row + n) for n in range(10)})


@pytest.mark.parametrize(
    "query", [lambda t: t, lambda t: t.filter(pl.col("c0") > 900), lambda t: t.sum()], ids=["all", "filter", "sums"]
)
def test_many_columns_take_several_kernels(simulator, monkeypatch, query):
    shrink(monkeypatch, simulator, max_bindings=8)
    assert check(WIDE, query).fallbacks == ()


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.select(sum(pl.col(name) for name in WIDE.columns)),
        lambda t: t.filter(pl.col(name) > 900 for name in WIDE.columns),
    ],
    ids=["expression", "filter"],
)
def test_an_expression_with_too_many_inputs_falls_back(simulator, monkeypatch, query):
    shrink(monkeypatch, simulator, max_bindings=8)
    with gk.Config(strict=False):
        assert "the device binds 8" in check(WIDE, query).fallbacks[0]


@pytest.mark.parametrize("binding_bytes", [1 << 16, 1 << 20])
@pytest.mark.parametrize("least", [0, 97, 99, 15_000, 29_995, 30_000])
def test_the_first_matches_wherever_they_are(device, monkeypatch, binding_bytes, least):
    shrink(monkeypatch, device, max_binding_bytes=binding_bytes)
    monkeypatch.setattr(selection, "_FIRST_ROWS", 100)
    frame = pl.select(x=pl.int_range(30_000) * 2**33)
    for offset, length in (0, 3), (2, 1), (50, 9000), (-4, 2):
        check(frame, lambda t, at=(offset, length): t.filter(x >= least * 2**33).slice(*at))


def test_a_head_reads_only_the_first_rows_if_they_suffice(simulator, monkeypatch):
    monkeypatch.setattr(selection, "_FIRST_ROWS", 100)
    assert check(FRAME, lambda t: t.filter(x > 0).select("x").head(5)).bytes_read < 1000
