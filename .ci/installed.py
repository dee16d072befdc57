"""Tries an installed gpukit from outside its checkout: `python installed.py README.md [lab]`."""

import re
import sys
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import gpukit as gk

readme, *extras = sys.argv[1:]
assert "site-packages" in gk.__file__
assert files("gpukit").joinpath("py.typed").is_file()
names = {}
exec(re.search(r"```python\n(.*?)```", Path(readme).read_text(encoding="utf-8"), re.DOTALL)[1], names)
assert gk.last_run().rows == 3

if not extras:
    assert not any(map(find_spec, ("cupy", "IPython", "ipywidgets", "distributed")))
else:
    from IPython import InteractiveShell

    from gpukit.widgets import Explorer, Monitor

    shell = InteractiveShell.instance(user_ns=names)
    shell.run_line_magic("load_ext", "gpukit")
    assert shell.run_line_magic("gpuagg", "SELECT sum(tip) FROM trips").item() == 9.5
    explorer = Explorer(names["trips"])
    explorer.brush("zone", ["north"])
    assert explorer.count == 2
    assert "export default" in str(explorer._esm)
    Monitor().close()
