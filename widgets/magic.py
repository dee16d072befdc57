"""The `%gpuagg` magic."""

import keyword
import re
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

import gpukit as gk
from gpukit.widgets import placement
from gpukit.widgets.queries import Reader
from gpukit.widgets.report import Report
from gpukit.widgets.spelling import unknown

_FLAGS, _SETTINGS = ("--strict", "--compare", "--explain"), ("--backend", "--strategy")
# Not argparse, which would need the query split into words, quotes and all.
_OPTION, _VALUE = re.compile(r"\s*(--[\w-]+)"), re.compile(r"(?:=|\s+)(\w+)")
_NEVER_UPLOADED = (
    "No table of this query was uploaded. gpukit.Engine() will send the columns that it uses to the device,\n"
    "or leave it to Polars if that promises to be faster. The run says which, and why."
)


def _options(line: str) -> tuple[dict[str, Any], str]:
    """The options that a line starts with, and the rest of it."""
    options: dict[str, Any] = {}
    while found := _OPTION.match(line):
        name, line = found[1], line[found.end() :]
        if name in _FLAGS:
            options[name[2:]] = True
        elif name not in _SETTINGS:
            raise UsageError(unknown("option", name, _FLAGS + _SETTINGS))
        elif value := _VALUE.match(line):
            options[name[2:]], line = value[1], line[value.end() :]
        else:
            raise UsageError(f"{name} needs a value")
    return options, line.strip()


@magics_class
class GpuMagics(Magics):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._shell, self._cell = shell, ""
        shell.events.register("pre_run_cell", self._remember)

    def _remember(self, info: ExecutionInfo) -> None:
        self._cell = info.raw_cell or ""

    def _is_assigned(self, line: str) -> bool:
        call = rf"=\s*get_ipython\(\)\.run_line_magic\('gpuagg', {re.escape(repr(line))}"
        return bool(re.search(call, self._shell.transform_cell(self._cell)))

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def gpuagg(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> object:
        """Run Polars SQL or a Polars expression with gpukit, show how it ran, and give the DataFrame.

            %gpuagg [options] SELECT carrier, avg(arr_delay) FROM flights GROUP BY carrier
            %gpuagg [options] flights.group_by("carrier").len()

            %%gpuagg [options] [name]
            a query over several lines, whose result is stored in `name`

        Tables are the notebook's variables, uploaded or not. A trailing `;` shows nothing.

        --backend B   auto, cuda, wgpu, simulator or cpu. A table that is elsewhere is copied there.
        --strategy S  auto, single_pass, multi_pass, histogram, hash or sort.
        --strict      Fail where rows would go to Polars.
        --compare     Time and check the query on the CPU as well.
        --explain     Say what would run where, and run nothing.
        """
        options, rest = _options(line)
        name, text = ("", rest) if cell is None else (rest.removesuffix(";").strip(), cell.strip())
        is_silent, text = rest.endswith(";") or text.endswith(";"), text.rstrip("; \n")
        if name and (not name.isidentifier() or keyword.iskeyword(name)):
            raise UsageError(f"%%gpuagg takes options and then a variable's name, not {name!r}; the query goes below")
        if not text:
            raise UsageError("%gpuagg needs a query: SQL, or a Polars expression")
        compare, explain = options.pop("compare", False), options.pop("explain", False)
        backend = None if options.get("backend") == "auto" else options.get("backend")
        reader = Reader({**self._shell.user_ns, **(local_ns or {})}, backend)
        try:
            with gk.Config(**options):
                query = reader.read(text)
                if explain:
                    print(gk.explain(query) if placement.backends_of(query) else _NEVER_UPLOADED)
                    return None
                subject: gk.Run | gk.Comparison
                if compare:
                    subject = gk.compare(query)
                    frame = subject.result
                else:
                    frame, subject = placement.collected(query, always=backend is not None)
        except Exception as error:
            raise UsageError(reader.mistake(error)) from None
        if name:
            self._shell.user_ns[name] = frame
        if is_silent:  # IPython shows whatever a magic returns, so only an assignment gets the frame
            return frame if self._is_assigned(line) else None
        display(Report(subject))
        return frame


def register(shell: InteractiveShell) -> None:
    """Add the magic, and have runs and comparisons displayed as the run panel."""
    shell.register_magics(GpuMagics(shell))
    if formatter := shell.display_formatter:
        for kind in (gk.Run, gk.Comparison):
            formatter.formatters["text/html"].for_type(kind, lambda subject: Report(subject)._repr_html_())
