"""Turns the text of a query, SQL or a Polars expression, into a LazyFrame on a notebook's variables."""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

import gpukit as gk
from gpukit.widgets import placement
from gpukit.widgets.spelling import unknown

_LIKE_SQL = re.compile(r"[\s(]*(--|/\*|[A-Za-z]+(\s+[^\s.=]|\*))")
_SELECT = re.compile(r"[\s(]*select\b", re.IGNORECASE)
_NO_TABLE = re.compile(r"relation '(.*)' was not found")
_NO_COLUMN = re.compile(r"""unable to find column "(.*?)";|no column named '(.*?)' found|^"(.*)" not found""")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
_IPYTHONS = ("In", "Out", "exit", "get_ipython", "open", "quit")
_TAKE_FRAMES = ("concat", "join", "join_asof", "join_where", "merge_sorted", "union", "update")


class Reader:
    """Reads one query. With a `backend`, tables that were uploaded elsewhere are copied there."""

    def __init__(self, variables: Mapping[str, Any], backend: str | None) -> None:
        self._variables, self._backend = variables, backend
        self._tables: list[pl.LazyFrame] = []
        self.own_run: gk.Run | None = None  # if the expression did its work by itself, as `describe` does

    def read(self, text: str) -> pl.LazyFrame:
        if _SELECT.match(text) and "select" not in self._variables:  # Python would take `select -1` or `select(a)`
            return self._sql(text)
        try:
            tree = ast.parse(f"(\n{text}\n)", mode="eval")
        except SyntaxError as error:
            if _LIKE_SQL.match(text):
                return self._sql(text)
            raise ValueError(f"the query is neither SQL nor a Python expression: {error.msg}") from None
        return self._expression(tree.body)

    def mistake(self, error: Exception) -> str:
        """What went wrong, without Polars' account of its plan."""
        message = str(error).partition("\n\n")[0].strip()
        if isinstance(error, NameError) and error.name:
            return self._no_name(error.name) if self._tables else self._no_table(error.name)
        if isinstance(error, AttributeError) and error.name and type(error.obj).__module__.startswith("polars"):
            return unknown(f"{type(error.obj).__name__} method", error.name, _public(dir(error.obj)))
        if isinstance(error, pl.exceptions.PolarsError) and (found := _NO_COLUMN.search(message)):
            name, valid = found[found.lastindex or 0], _QUOTED.findall(message.partition("valid columns:")[2])
            everywhere = [column for table in self._tables for column in table.collect_schema()]
            known = valid if name in everywhere else valid + everywhere
            return unknown("column", name, known) if known else message
        return message or type(error).__name__

    def _no_name(self, name: str) -> str:
        if any(name in table.collect_schema() for table in self._tables):
            return f"unknown name {name!r}; the column is pl.col({name!r})"
        return unknown("name", name, _public(self._variables))

    def _no_table(self, name: str) -> str:
        if name in self._variables:
            return f"{name!r} is of type {type(self._variables[name]).__name__}, and not a table"
        frames = (each for each in _public(self._variables) if placement.is_table(self._variables[each]))
        return unknown("table", name, frames)

    def _table(self, value: Any) -> Any:
        if not placement.is_table(value):
            return value
        table = placement.as_lazy(value, "%gpuagg")
        if self._backend and placement.backends_of(table):
            table = placement.moved(table, self._backend)
        self._tables.append(table)
        return table

    def _sql(self, text: str) -> pl.LazyFrame:
        """Polars names each table that it misses, so no other variable is converted or copied."""
        tables: dict[str, pl.LazyFrame] = {}
        while True:
            try:
                query = pl.SQLContext(tables).execute(text)
                query.collect_schema()
                return query
            except pl.exceptions.SQLInterfaceError as error:
                if not (found := _NO_TABLE.match(str(error))) or (name := found[1]) in tables:
                    raise
            if not placement.is_table(value := self._variables.get(name)):
                raise ValueError(self._no_table(name))
            tables[name] = self._table(value)

    def _expression(self, tree: ast.expr) -> pl.LazyFrame:
        match tree:
            case ast.Call(ast.Attribute(query, "collect"), [], []):
                tree = query
        code = compile(ast.fix_missing_locations(ast.Expression(_lazily(tree))), "<gpuagg>", "eval")
        before = gk.last_run()
        value = eval(code, {"pl": pl, **self._variables, "_gpukit_table": self._table})
        if not placement.is_table(value):
            raise TypeError(f"the query must give a frame, not {type(value).__name__}")
        if isinstance(value, pl.DataFrame) and gk.last_run() is not before:
            self.own_run = gk.last_run()
        return placement.as_lazy(value, "%gpuagg")


def _public(names: Iterable[str]) -> list[str]:
    """Without those that IPython puts among a notebook's variables."""
    return [name for name in names if name[:1] != "_" and name not in _IPYTHONS]


def _lazily(node: ast.expr) -> ast.expr:
    """Makes LazyFrames of the frames that a chain of calls starts from or joins. Other arguments stay eager."""
    match node:
        case ast.Call(ast.Attribute(receiver, method) as function, arguments, keywords):
            function.value = _lazily(receiver)
            if method in _TAKE_FRAMES:
                arguments[:1] = map(_lazily, arguments[:1])
                for keyword in keywords:
                    keyword.value = _lazily(keyword.value) if keyword.arg in ("other", "items") else keyword.value
            return node
        case ast.List(items) | ast.Tuple(items):
            items[:] = map(_lazily, items)
            return node
        case ast.Starred():
            return node
    return ast.Call(ast.Name("_gpukit_table", ast.Load()), [node], [])
