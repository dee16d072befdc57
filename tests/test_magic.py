import subprocess
import sys
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from oracle import assert_same
from polars import col
from traitlets.config import Config

import gpukit as gk

ODD = "{x} $y 'q' \"d\" --strict -1;"
TRIPS = pl.DataFrame({"zone": ["a", "b", "a", ODD], "fare": [1, 2, 3, 4], "tip": [0.5, None, 1.0, 2.0]})
BY_ZONE = TRIPS.group_by("zone").agg(col("fare").sum())
SQL = "SELECT zone, sum(fare) AS fare FROM trips GROUP BY zone"
EXPRESSION = 'trips.group_by("zone").agg(pl.col("fare").sum())'


@pytest.fixture(scope="module")
def ipython(tmp_path_factory):
    folder, main = tmp_path_factory.mktemp("ipython"), sys.modules["__main__"]
    shell = InteractiveShell.instance(ipython_dir=str(folder), config=Config(HistoryManager={"enabled": False}))
    shell.run_line_magic("load_ext", "gpukit")
    yield shell
    InteractiveShell.clear_instance()
    sys.modules["__main__"] = main


@pytest.fixture
def shell(ipython, simulator):
    ipython.user_ns.update(trips=gk.upload(TRIPS), x=1, y=2)
    yield ipython
    ipython.reset()


def run(shell, cell):
    """Whether the cell has a value, and the HTML of the panels that it showed."""
    with capture_output() as captured:
        outcome = shell.run_cell(cell)
    outcome.raise_error()
    panels = [each.data["text/html"] for each in captured.outputs if "gk-run" in each.data.get("text/html", "")]
    return outcome.result is not None, panels


def answer(shell, query):
    run(shell, f"out = %gpuagg {query}")
    return shell.user_ns["out"]


@pytest.mark.quick
@pytest.mark.parametrize("query", [SQL, EXPRESSION, f"{EXPRESSION}.collect()"])
@pytest.mark.parametrize("kind", [gk.upload, pl.DataFrame, pl.LazyFrame, pl.DataFrame.to_arrow, pl.DataFrame.to_pandas])
def test_a_query_on_any_table_gives_a_frame_and_a_panel(shell, query, kind):
    shell.user_ns["trips"] = kind(TRIPS)
    _, (panel,) = run(shell, f"out = %gpuagg --backend simulator {query}")
    assert_same(shell.user_ns["out"], BY_ZONE, ordered=False)
    assert gk.last_run().backend == "simulator"
    assert "NumPy simulator (emulation)" in panel


@pytest.mark.parametrize(
    "query",
    [
        f"-- fares\n{SQL.replace(' FROM', '\nFROM')}",
        'trips\n.group_by("zone")  # one row each\n.agg(pl.col("fare").sum())  # done',
    ],
)
def test_a_cell_stores_its_result(shell, query):
    is_shown, panels = run(shell, f"%%gpuagg --strict fares\n{query}\n")
    assert_same(shell.user_ns["fares"], BY_ZONE, ordered=False)
    assert is_shown
    assert len(panels) == 1


def test_a_small_frame_is_left_to_polars_and_the_panel_says_so(shell):
    shell.user_ns["trips"] = TRIPS
    _, (panel,) = run(shell, f"%gpuagg {SQL}")
    assert "predicted to be faster in Polars" in panel


def test_a_semicolon_shows_nothing_and_still_assigns(shell):
    for cell in (f"%gpuagg {SQL};", f"a = %gpuagg {SQL};", f"%%gpuagg b\n{SQL};\n", f"%%gpuagg c;\n{SQL}"):
        assert run(shell, cell) == (False, [])
    for name in "abc":
        assert_same(shell.user_ns[name], BY_ZONE, ordered=False)


def test_a_silent_query_gives_its_frame_wherever_it_is_called(shell):
    run(shell, f"def fares():\n    out = %gpuagg {EXPRESSION};  # quietly\n    return out")
    assert run(shell, "later = fares()") == (False, [])
    assert_same(shell.user_ns["later"], BY_ZONE, ordered=False)


def test_the_panel_is_of_the_run_that_read_the_table(shell):
    _, (panel,) = run(shell, f"%gpuagg {EXPRESSION}.collect().sort('zone')")
    assert "NumPy simulator (emulation)" in panel


def test_the_text_of_a_query_arrives_untouched(shell):
    quoted = ODD.replace("'", "''")
    assert answer(shell, f"SELECT fare - -1 FROM trips WHERE zone = '{quoted}'").item() == 5
    assert answer(shell, "select -1").item() == -1
    assert answer(shell, f"trips.filter(zone={ODD!r}).select('fare')").item() == 4


def test_a_function_sees_its_own_variables(shell):
    run(shell, "def count(mine):\n    out = %gpuagg SELECT count(*) FROM mine\n    return out.item()")
    assert shell.user_ns["count"](TRIPS.head(3)) == 3


def test_joined_frames_become_lazy_and_other_arguments_stay_as_they_are(shell):
    shell.user_ns["zones"] = pl.DataFrame({"zone": ["a"], "least": [2]})
    query = 'trips.join(zones, on="zone").filter(pl.col("fare") > zones["least"].item()).select("fare")'
    with gk.Config(strict=False):
        assert answer(shell, query).item() == 3


def test_options_last_for_one_query(shell):
    assert_same(answer(shell, f"--strategy=sort {SQL}"), BY_ZONE, ordered=False)
    assert gk.last_run().strategy == "sort"
    assert_same(answer(shell, f"--backend cpu {EXPRESSION}"), BY_ZONE, ordered=False)
    assert gk.last_run().backend == "cpu"
    answer(shell, SQL)
    assert (gk.last_run().backend, gk.last_run().strategy) == ("simulator", "histogram")


def test_a_fallback_is_shown_or_refused(shell):
    query = 'trips.select(pl.col("fare").map_batches(lambda fares: fares + x, pl.Int64))'
    with gk.Config(strict=False):
        _, (panel,) = run(shell, f"%gpuagg {query}")
        assert "Fallback to Polars" in panel
        with pytest.raises(UsageError):
            run(shell, f"%gpuagg --strict {query}")


def test_compare_adds_the_cpu(shell):
    _, (panel,) = run(shell, f"out = %gpuagg --compare {SQL}")
    assert_same(shell.user_ns["out"], BY_ZONE, ordered=False)
    assert "The answers agree" in panel


def test_explain_runs_nothing(shell, capsys):
    before = gk.last_run()
    shell.run_line_magic("gpuagg", f"--explain {SQL}")
    assert "strategy: histogram" in capsys.readouterr().out
    assert gk.last_run() is before


def test_a_run_is_displayed_as_the_panel(shell):
    answer(shell, SQL)
    assert len(run(shell, "import gpukit; display(gpukit.last_run())")[1]) == 1


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%gpuagg SELECT * FROM trip", "unknown table 'trip'; did you mean 'trips'?"),
        ("%gpuagg trip.head()", "unknown table 'trip'; did you mean 'trips'?"),
        ("%gpuagg SELECT * FROM x", "'x' is of type int, and not a table"),
        ("%gpuagg SELECT Zone FROM trips", "unknown column 'Zone'; did you mean 'zone'?"),
        ("%gpuagg SELECT t.fair FROM trips t", "unknown column 'fair'; did you mean 'fare'?"),
        ("%gpuagg trips.group_by('zon').len()", "unknown column 'zon'; did you mean 'zone'?"),
        ("%gpuagg trips.select('qqq')", "unknown column 'qqq'; the columns are 'zone', 'fare', 'tip'"),
        ("%gpuagg trips.head(limit)", "'limit'"),
        ("%gpuagg trips.filter(fare > 1)", "the column is pl.col('fare')"),
        ("%gpuagg trips.groupby('zone')", "unknown LazyFrame method 'groupby'; did you mean 'group_by'?"),
        (f"%gpuagg {SQL} --strict", "options come first"),
        ("%gpuagg SELEC zone FROM trips", "found: SELEC"),
        ("%gpuagg trips.head(,)", "neither SQL nor a Python expression"),
        ("%gpuagg x + 1", "must give a frame, not int"),
        ("%gpuagg", "needs a query"),
        (f"%gpuagg --stict {SQL}", "unknown option '--stict'; did you mean '--strict'?"),
        ("%gpuagg --backend", "--backend needs a value"),
        (f"%gpuagg --backend metal {SQL}", "backend must be one of"),
        ("%gpuagg --strategy hash SELECT sum(fare) FROM trips", "strategy 'hash' cannot apply"),
        (f"%%gpuagg {SQL}\nLIMIT 1", "the query goes below"),
    ],
)
def test_a_mistake_gives_one_line(shell, cell, message):
    with capture_output() as captured:
        assert not shell.run_cell(cell).success
    (line,) = (captured.stdout + captured.stderr).splitlines()
    assert message in line


def test_other_variables_are_left_alone(shell):
    class Untouchable(pd.DataFrame):
        def __arrow_c_stream__(self, *_):
            raise AssertionError

    shell.user_ns["zone"] = Untouchable()
    assert_same(answer(shell, SQL), BY_ZONE, ordered=False)


def test_terminal_ipython_needs_no_widgets(tmp_path):
    cell = (
        "import sys, polars as pl; sys.modules['ipywidgets'] = None\n%load_ext gpukit\n"
        "t = pl.DataFrame({'n': [20, 22]})\n%gpuagg --backend simulator SELECT sum(n) FROM t"
    )
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "-c", cell]
    done = subprocess.run(command, cwd=Path(gk.__file__).parents[1], capture_output=True, encoding="utf-8", check=True)
    assert "on simulator: NumPy simulator (emulation)" in done.stdout
    assert "│ 42 " in done.stdout
