"""Real JupyterLab in Chromium. With SCREENSHOTS set to a folder, it leaves pictures of both themes there."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
from conftest import IN_CI, find_device
from playwright.sync_api import expect, sync_playwright
from polars import col

import gpukit as gk
from benchmarks.flight_queries import load

MARKUP = "<img src=x onerror=alert(1)> $a$"
CELLS = [
    "import os, time, polars as pl, gpukit as gk\n"
    "from gpukit.widgets import Explorer, Monitor, Workbench\n"
    "%load_ext gpukit\n"
    "flights = gk.upload(pl.read_parquet('flights.parquet'))",
    "%gpuagg --compare SELECT origin, count(*) AS n, avg(arr_delay) FROM flights GROUP BY origin",
    "Workbench(lambda t: t.group_by('dest').agg(pl.col('arr_delay').mean()), flights)",
    "explorer = Explorer(flights, ['distance', 'time_hour', 'carrier'], density=('dep_delay', 'arr_delay'),\n"
    "                    ranges={'dep_delay': (-20, 100), 'arr_delay': (-60, 150)})\n"
    "explorer",
    f"odd = Explorer(pl.DataFrame({{{MARKUP!r}: [{MARKUP!r}] * 60, 'x': range(60)}}))\n"
    "def dawdle(change):\n"
    "    with open('updates', 'a') as updates: print(change.new, file=updates)\n"
    "    while not os.path.exists('go'): time.sleep(0.05)\n"
    "odd.observe(dawdle, 'brushes')\n"
    "odd",
    "Monitor()",
]
KERNEL_IS_READY = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    return kernel?.connectionStatus == 'connected' && kernel.status == 'idle';
}"""
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
PATIENCE = 120


def _address(server, runtime):
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        if any(runtime.glob("jpserver-*-open.html")):
            return json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]
        time.sleep(0.2)
    pytest.fail(f"JupyterLab did not start:\n{(runtime.parent / 'log').read_text()}")


@pytest.fixture
def flights():
    return load()["flights"]


@pytest.fixture
def notebook(tmp_path, flights):
    """The address of a notebook, on a server of its own."""
    find_device("wgpu")
    flights.write_parquet(tmp_path / "flights.parquet")
    cells, kernel = map(nbformat.v4.new_code_cell, CELLS), {"name": "python3", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=list(cells), metadata={"kernelspec": kernel}), tmp_path / "t.ipynb")
    for name, values in SETTINGS.items():
        path = tmp_path / f"JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    folders, token = (
        ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"),
        secrets.token_hex(),
    )
    environment = os.environ | {name: str(tmp_path / name) for name in folders}
    environment |= {"JUPYTER_TOKEN": token, "GPUKIT_BACKEND": "wgpu", "PYTHONPATH": str(Path(gk.__file__).parents[1])}
    options = (
        "--no-browser --allow-root --ip=127.0.0.1 --port=0 --LabApp.expose_app_in_browser=True "
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate --LabApp.extension_manager=readonly"
    )
    command = [sys.executable, "-m", "jupyterlab", *options.split()]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            yield f"{_address(server, tmp_path / 'JUPYTER_RUNTIME_DIR')}lab/tree/t.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if IN_CI else pytest.skip)("chromium is not on the PATH")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 1380, "height": 1100})
        page.set_default_timeout(1000 * PATIENCE)
        yield page


def command(page, name, **arguments):
    page.evaluate("([name, options]) => { window.jupyterapp.commands.execute(name, options) }", [name, arguments])


def drag(page, plot, start, end, steps=8):
    """Between two points, given as shares of the plot from its bottom left."""
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    first, last = ((box["x"] + x * box["width"], box["y"] + (1 - y) * box["height"]) for x, y in (start, end))
    page.mouse.move(*first)
    page.mouse.down()
    page.mouse.move(*last, steps=steps)
    page.mouse.up()


def check_magic(cell, flights):
    expect(cell.locator(".gk-run .gk-badge")).to_have_text("wgpu")
    expect(cell.locator(".gk-verdict")).to_contain_text("The answers agree")
    for origin, count in flights.group_by("origin").len().rows():
        expect(cell.locator("table.dataframe tr", has_text=origin)).to_contain_text(str(count))
    cell.locator("summary").press("Enter")
    expect(cell.locator("details pre").first).to_be_visible()
    cell.locator("summary").press("Enter")


def check_workbench(cell):
    for trials, (backend, strategy) in enumerate([("wgpu", "single_pass"), ("wgpu", "hash"), ("cpu", "auto")], 1):
        cell.get_by_label("Backend").select_option(backend)
        cell.get_by_label("Strategy").select_option(strategy)
        cell.get_by_role("button", name="Run", exact=True).press("Enter")
        expect(cell.locator(".gk-trials tbody tr")).to_have_count(trials)
        expect(cell.locator(".gk-run .gk-facts")).to_contain_text("polars:" if backend == "cpu" else f"{strategy}:")


def check_explorer(page, cell, flights):
    def selects(*conditions):
        expect(cell.locator(".gk-selected")).to_have_text(f"{flights.filter(*conditions).height:,}")

    selects(True)
    distance = cell.get_by_role("slider", name="distance")  # 50 bins of 100 miles
    drag(page, distance, (5.5 / 50, 0.5), (10.5 / 50, 0.5))
    selects(col("distance").is_between(500, 1099))
    distance.press("ArrowRight")
    distance.press("Shift+ArrowRight")
    miles = col("distance").is_between(600, 1299)
    selects(miles)
    united = cell.get_by_role("button", name="UA")
    expect(united.locator(".gk-count")).to_have_text(f"{flights.filter(miles, carrier='UA').height:,}")
    united.press("Space")
    selects(miles, col("carrier") == "UA")
    distance.press("Escape")
    selects(col("carrier") == "UA")
    cell.get_by_role("button", name="Clear").click()
    selects(True)
    # 61 bins of 2 minutes from -20, by 43 of 5 minutes from -60.
    drag(page, cell.locator(".gk-density .gk-plot"), (5.5 / 61, 6.5 / 43), (39.5 / 61, 25.5 / 43))
    selects(col("dep_delay").is_between(-10, 59), col("arr_delay").is_between(-30, 69))
    cell.get_by_role("slider", name="arr_delay").press("Escape")
    drag(page, distance, (5.5 / 50, 0.5), (16.5 / 50, 0.5))
    selects(col("dep_delay").is_between(-10, 59), col("distance").is_between(500, 1699))


def check_slow_explorer(page, cell, folder):
    """Its kernel is held in the first update, while the pointer crosses every bin."""
    expect(cell.locator(".gk-caption b").first).to_have_text(MARKUP)
    expect(cell.locator(".gk-label")).to_have_text(MARKUP)
    drag(page, cell.get_by_role("slider"), (0.5 / 60, 0.5), (59.5 / 60, 0.5), steps=59)
    expect(cell.locator(".gk-active")).to_have_text("any value")
    cell.get_by_role("slider").press("Shift+ArrowLeft")
    (folder / "go").touch()
    expect(cell.locator(".gk-selected")).to_have_text("59")
    assert len((folder / "updates").read_text().splitlines()) <= 2


def check_monitor(cell):
    cell.get_by_role("button", name="Refresh").click()
    expect(cell.locator("summary", has_text="on cpu")).to_be_visible()  # the workbench's copy
    cell.locator("summary", has_text="on wgpu").last.click()
    expect(cell.get_by_role("cell", name=MARKUP)).to_be_visible()
    cell.get_by_role("button", name="Free…").click()
    expect(cell.get_by_role("button", name="Keep it")).to_be_visible()


def photograph(page, cells, folder):
    for theme in ("Light", "Dark"):
        command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        for name, cell in cells.items():
            cell.screenshot(path=folder / f"{name}-{theme.lower()}.png")


def test_the_magic_and_the_widgets(page, notebook, flights, tmp_path):
    hosts = set()
    page.on("request", lambda request: hosts.add(urlsplit(request.url.removeprefix("blob:")).hostname))
    page.goto(notebook)
    page.wait_for_function(KERNEL_IS_READY)
    command(page, "notebook:run-all-cells")
    names = ("magic", "workbench", "explorer", "odd", "monitor")
    cells = {name: page.locator(".jp-CodeCell").nth(at) for at, name in enumerate(names, 1)}
    expect(page.locator(".gk-monitor, [data-mime-type$='stderr'], [data-mime-type$='error']").first).to_be_attached()
    assert page.locator("[data-mime-type$='stderr'], [data-mime-type$='error']").all_inner_texts() == []

    check_magic(cells["magic"], flights)
    check_workbench(cells["workbench"])
    check_explorer(page, cells["explorer"], flights)
    check_slow_explorer(page, cells["odd"], tmp_path)
    check_monitor(cells["monitor"])
    expect(page.locator(".gk img, .gk mjx-container")).to_have_count(0)
    assert hosts == {"127.0.0.1"}
    if folder := os.environ.get("SCREENSHOTS"):
        photograph(page, cells, Path(folder))
