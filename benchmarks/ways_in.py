"""One query through each interface, on the device and with no GPU, against plain Polars. And the import."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import polars as pl
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

import gpukit as gk
from benchmarks import data
from benchmarks.measure import check, in_turn, ms, print_table, verdict
from benchmarks.queries import Q4

_SQL = "SELECT id4, avg(v1) AS v1, avg(v2) AS v2, avg(v3) AS v3 FROM t GROUP BY id4"
_IMPORT = "import polars, time; start = time.perf_counter(); import gpukit; print(time.perf_counter() - start)"

type Call = Callable[[], pl.DataFrame]


def _ways(shell: InteractiveShell, frame: pl.DataFrame) -> dict[str, tuple[Call, Call]]:
    """Each with plain Polars' call, whose engine is named so that it passes gpukit by."""
    table = shell.user_ns["t"] = gk.upload(frame)

    def magic() -> pl.DataFrame:
        with capture_output():
            return shell.run_line_magic("gpuagg", _SQL)

    def expressions() -> pl.DataFrame:
        return Q4.query(frame.lazy()).collect(engine="streaming")

    def sql() -> pl.DataFrame:
        return frame.lazy().sql(_SQL, table_name="t").collect(engine="streaming")

    return {
        "Expressions": (lambda: Q4.query(table).collect(), expressions),
        "SQL": (lambda: table.sql(_SQL, table_name="t").collect(), sql),
        "`Engine`, never uploaded": (lambda: Q4.query(frame.lazy()).collect(engine=gk.Engine()), expressions),
        "`%gpuagg`, with its panel": (magic, sql),
    }


def _results(shell: InteractiveShell, rows: int) -> Iterator[list[str]]:
    task = data.groupby_task(rows).select("id4", "v1", "v2", "v3")
    for backend in dict.fromkeys([gk.to_device([0]).backend, "cpu"]):
        for length in sorted({min(each, rows) for each in (10**3, 10**6, rows)}):
            with gk.Config(backend=backend):
                for name, (ours, theirs) in _ways(shell, task.head(length)).items():
                    start, answer = perf_counter(), ours()
                    first = perf_counter() - start
                    check(answer, theirs())
                    own, polars = in_turn(ours, theirs)
                    has_target = backend == "cpu" and "panel" not in name
                    target = verdict(ms(most := 1.05 * polars + 1e-4), own <= most) if has_target else ""
                    yield [backend, f"{length:,}", name, ms(first), ms(own), ms(polars), target]


def main(rows: int) -> None:
    with TemporaryDirectory() as folder:
        shell = InteractiveShell.instance(ipython_dir=folder, config=Config(HistoryManager={"enabled": False}))
        shell.run_line_magic("load_ext", "gpukit")
        header = ["Backend", "Rows", "Way in", "First run, ms", "Warm, ms", "Polars, ms", "Target, ms"]
        print_table(f"{Q4.name} through each interface, wall time", header, _results(shell, rows))
    seconds = median(float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(5))
    row = ["`import gpukit`, after `import polars`", ms(seconds), verdict("50", seconds <= 0.05)]
    print_table("The import", ["Work", "ms", "Target"], [row])
