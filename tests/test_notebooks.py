"""Every notebook runs, on the device that it picks for itself or that `GPUKIT_BACKEND` names.

Each gets a new process with a plain IPython shell, so no Jupyter server or kernel is needed.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)

RUN_CELLS = """
import json, sys
from IPython import InteractiveShell

shell = InteractiveShell.instance()
for source in json.load(sys.stdin):
    if not shell.run_cell(source).success:
        sys.exit(1)
"""


def cells(notebook, kind):
    return [cell for cell in json.loads(notebook.read_bytes())["cells"] if cell["cell_type"] == kind]


@each_notebook
def test_it_runs_and_draws(notebook, tmp_path):
    path = os.pathsep.join([str(ROOT), *sys.path])
    settings = {"MPLBACKEND": "inline", "IPYTHONDIR": str(tmp_path), "PYTHONPATH": path, "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, "-c", RUN_CELLS],
        input=json.dumps(["".join(cell["source"]) for cell in cells(notebook, "code")]),
        stdout=subprocess.PIPE,
        encoding="utf-8",
        cwd=notebook.parent,
        env=os.environ | settings,
    )
    print(done.stdout)
    assert done.returncode == 0
    assert done.stdout.count("<Figure size") >= 2, "a picture and a plot"
    device = re.search("Running on .*", done.stdout)[0]
    assert ("(emulation)" in device) == ("the times say nothing about a GPU" in done.stdout)


@each_notebook
def test_it_is_saved_without_outputs(notebook):
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells(notebook, "code"))


@each_notebook
def test_the_manual_lists_it_and_its_links_lead_somewhere(notebook):
    assert notebook.name in (ROOT / "docs" / "notebooks.md").read_text(encoding="utf-8")
    text = "".join(line for cell in cells(notebook, "markdown") for line in cell["source"])
    assert [link for link in re.findall(r"]\((?!https:)(.*?)\)", text) if not (notebook.parent / link).exists()] == []
