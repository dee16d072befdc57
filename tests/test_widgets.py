import gc
import tomllib
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import ipywidgets
import polars as pl
import pytest

import gpukit as gk
from gpukit.config import STRATEGIES
from gpukit.widgets import Explorer, Monitor, RunPanel, Workbench

MARKUP = "<img src=x onerror=alert(1)>"
FRAME = pl.DataFrame({"key": [1, 2, 1], MARKUP: [4, 5, 6]})


def by_key(table):
    return table.group_by("key").agg(pl.col(MARKUP).sum())


class Page(HTMLParser):
    """What a browser would make of a widget's static HTML."""

    def __init__(self, widget):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(widget._repr_mimebundle_()["text/html"])

    def handle_starttag(self, tag, _attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def tables():
    gc.collect()
    return set(gk.memory()["table"])


@pytest.mark.quick
def test_the_panel_tells_how_the_last_query_ran(backend):
    by_key(gk.upload(FRAME)).collect()
    run, panel = gk.last_run(), RunPanel()
    for fact in (run.device, run.strategy, run.reason, "3 rows", "B/s", "kernel"):
        assert fact in Page(panel).text
        assert fact in panel._repr_mimebundle_()["text/plain"]
    assert run.sources[0] in Page(panel).text


def test_names_are_text_in_every_widget(simulator):
    table = gk.upload(FRAME)
    by_key(table).collect()
    panel = RunPanel(replace(gk.last_run(), fallbacks=(MARKUP,)))
    for widget in (panel, Monitor(), Explorer(table)):
        assert "img" not in Page(widget).tags
        assert MARKUP in Page(widget).text


def test_the_panel_of_a_comparison_has_its_verdict(simulator):
    both = gk.compare(by_key(gk.upload(FRAME)))
    assert both.verdict in Page(RunPanel(both)).text
    with pytest.raises(TypeError, match="not DataFrame"):
        RunPanel(FRAME)


@pytest.mark.parametrize("arguments", [lambda: (by_key, gk.upload(FRAME)), lambda: (by_key(FRAME.lazy()),)])
def test_the_workbench_sets_trials_side_by_side(simulator, arguments):
    bench = Workbench(*arguments())
    assert bench.strategy.options == STRATEGIES
    bench.button.click()
    bench.strategy.value = "sort"
    bench.button.click()
    bench.run(backend="cpu", strategy="auto")
    trials = bench.results.select("backend", "strategy", "compile").rows()
    assert trials == [("simulator", "histogram", 0), ("simulator", "sort", 0), ("cpu", "polars", 0)]
    assert "simulator (emulation)sort" in Page(bench).text


def test_a_query_on_an_uploaded_table_stays_on_its_backend(simulator):
    bench = Workbench(by_key(gk.upload(FRAME)))
    with pytest.raises(ValueError, match="backend must be one of"):
        bench.run(backend="cpu")


def test_the_workbench_shows_why_a_strategy_cannot_apply(simulator):
    bench = Workbench(lambda table: table.select(pl.len(), pl.col("key").sum()), FRAME)
    bench.strategy.value = "hash"
    bench.button.click()
    assert "strategy 'hash' cannot apply" in Page(bench).text
    assert bench.results.is_empty()
    assert not bench.button.disabled


@pytest.mark.parametrize("arguments", [(FRAME,), (by_key,), (by_key, [1]), (lambda table: table.collect(), FRAME)])
def test_the_workbench_refuses_what_is_no_query(arguments):
    with pytest.raises(TypeError, match=r"[Ff]rame"):
        Workbench(*arguments)


def test_closing_the_workbench_drops_its_copies_and_its_parts(simulator):
    table = gk.upload(FRAME)
    before, bench = tables(), Workbench(by_key, table)
    bench.run(backend="cpu")
    assert tables() > before
    bench.close()
    assert tables() == before
    assert bench.button.comm is None
    assert by_key(table).collect().height == 2


def test_the_monitor_frees_a_table_only_after_asking(simulator):
    table, monitor = gk.upload(FRAME), Monitor()
    number = monitor.table.value = max(tables())
    assert gk.memory().filter(table=number)["encoding"][0] in Page(monitor).text
    for button in (monitor.confirm, monitor.free, monitor.cancel, monitor.confirm):
        button.click()
    assert by_key(table).collect().height == 2
    monitor.free.click()
    monitor.confirm.click()
    assert number not in tables()
    assert f"Table {number}:" not in Page(monitor).text
    assert f"{gk.transfers().uploads:,} uploads" in Page(monitor).text


def test_the_monitor_keeps_no_table_alive(simulator):
    before, table = tables(), gk.upload(FRAME)
    box = ipywidgets.VBox([Monitor()])
    del table
    assert tables() == before
    box.children[0].close()


def test_every_package_is_installed():
    root = Path(__file__).parents[1]
    found = {".".join(path.parent.relative_to(root).parts) for path in root.glob("gpukit/**/__init__.py")}
    listed = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == found | {"gpukit.widgets"}
