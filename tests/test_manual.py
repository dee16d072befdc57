"""The manual's examples run, its links lead somewhere, and every public name helps under `?`."""

import re
from datetime import datetime
from inspect import getdoc
from pathlib import Path

import polars as pl
import pytest

import gpukit as gk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
TRIPS = pl.DataFrame(
    {"zone": ["north", "south"] * 3, "fare": [9.5, 12, 80, 7, 11, 15], "tip": 1.0, "delay": range(0, 60, 10)}
)
FLIGHTS = pl.DataFrame(
    {"carrier": ["UA", "AA"], "distance": [300, 900], "dep_delay": [0, 70], "arr_delay": [-5, 80]}
).with_columns(time_hour=pl.Series([datetime(2013, 1, 1), datetime(2013, 9, 1)]))


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda path: path.name)
def test_the_examples_run(simulator, page):
    """Each page's examples run in turn, with the tables that its text takes for granted."""
    names = {"pl": pl, "gk": gk, "trips": gk.upload(TRIPS), "flights": gk.upload(FLIGHTS)}
    names |= dict.fromkeys(["frame", "january", "february"], TRIPS)
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


@each_page
def test_the_links_lead_somewhere(page):
    for target, heading in re.findall(r"]\((?!https:)([^#)]*)#?(.*?)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text(encoding="utf-8")] == []


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in gk.__all__ if f"`{name}" not in reference] == []
    assert [name for module in (gk, gk.sparse) for name in module.__all__ if not getdoc(getattr(module, name))] == []
