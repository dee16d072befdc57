"""The `%gpuagg` magic."""

import ast
import keyword
import re
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

import gpukit as gk
from gpukit.widgets import placement
from gpukit.widgets.queries import Reader
from gpukit.widgets.report import Report
from gpukit.widgets.spelling import unknown

_FLAGS, _SETTINGS = ("--strict", "--compare", "--explain"), ("--backend", "--strategy")
# Not argparse, which would need the query split into words, quotes and all.
_OPTION, _VALUE = re.compile(r"\s*(--[\w-]+)"), re.compile(r"(?:=|\s+)(\w[\w-]*)")
# SQL would take it for a comment, and Python for a double negation.
_LATE_OPTION = re.compile(rf"\s({'|'.join(_FLAGS)}|({'|'.join(_SETTINGS)})[= ]+\w+)$")
_SEMICOLON = re.compile(r""";[;\s]*((#|--)[^\n'"]*\s*)?\Z""")
_NEVER_UPLOADED = (
    "No table of this query was uploaded, so gpukit.Engine() will send the columns that it uses to the device.\n"
    "Without --backend or --strategy, it leaves the query to Polars if that promises to be faster."
)


def _options(line: str) -> tuple[dict[str, Any], str]:
    """The options that a line starts with, and the rest of it."""
    options: dict[str, Any] = {}
    while found := _OPTION.match(line):
        name, line = found[1], line[found.end() :]
        if name in _FLAGS:
            options[name[2:]] = True
        elif name == "--help":
            raise UsageError("%gpuagg? shows the help")
        elif name not in _SETTINGS:
            raise UsageError(unknown("option", name, _FLAGS + _SETTINGS))
        elif value := _VALUE.match(line):
            options[name[2:]], line = value[1], line[value.end() :]
        else:
            raise UsageError(f"{name} needs a value")
    return options, line.strip()


def _is_silent(*texts: object) -> bool:
    return any(isinstance(text, str) and _SEMICOLON.search(text) for text in texts)


class _Silencer(ast.NodeTransformer):
    """IPython shows whatever a magic returns, so a silent call that is a statement of its own loses its value."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr:
        match node.value:
            case ast.Call(ast.Attribute(_, "run_line_magic" | "run_cell_magic"), [ast.Constant("gpuagg"), *texts]):
                if _is_silent(*(each.value for each in texts if isinstance(each, ast.Constant))):
                    node.value = ast.Subscript(
                        ast.Tuple([node.value, ast.Constant(None)], ast.Load()), ast.Constant(1), ast.Load()
                    )
        return node


@magics_class
class GpuMagics(Magics):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._shell = shell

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
        name, text = (_SEMICOLON.sub("", each).strip() for each in (("", rest) if cell is None else (rest, cell)))
        if late := _LATE_OPTION.search(name) or _LATE_OPTION.search(text):
            raise UsageError(f"options come first: put {late[1]} straight after gpuagg")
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
                    subject = reader.own_run or subject
        except Exception as error:
            raise UsageError(reader.mistake(error)) from None
        if name:
            self._shell.user_ns[name] = frame
        if not _is_silent(line, cell):
            display(Report(subject))
        return frame


def register(shell: InteractiveShell) -> None:
    """Add the magic, and have runs and comparisons displayed as the run panel."""
    shell.register_magics(GpuMagics(shell))
    shell.ast_transformers.append(_Silencer())
    if formatter := shell.display_formatter:
        for kind in (gk.Run, gk.Comparison):
            formatter.formatters["text/html"].for_type(kind, lambda subject: Report(subject)._repr_html_())
