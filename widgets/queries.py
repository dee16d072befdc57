"""Turns the text of a query, SQL or a Polars expression, into a LazyFrame on a notebook's variables."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import polars as pl

from gpukit.widgets import placement
from gpukit.widgets.spelling import unknown

_LIKE_SQL = re.compile(r"[\s(]*(--|/\*|[A-Za-z]+(\s+[^\s.]|\*))")
_NO_TABLE = re.compile(r"relation '(.*)' was not found")
_NO_COLUMN = re.compile(r"""unable to find column "(.*?)";|no column named '(.*?)' found|^"(.*)" not found""")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
_TAKE_FRAMES = ("concat", "join", "join_asof", "join_where", "merge_sorted", "union", "update")


class Reader:
    """Reads one query. With a `backend`, tables that were uploaded elsewhere are copied there."""

    def __init__(self, variables: Mapping[str, Any], backend: str | None) -> None:
        self._variables, self._backend = variables, backend
        self._tables: list[pl.LazyFrame] = []

    def read(self, text: str) -> pl.LazyFrame:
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
            return self._no_table(error.name) if self._tables == [] else unknown("name", error.name, self._variables)
        if isinstance(error, pl.exceptions.PolarsError) and (found := _NO_COLUMN.search(message)):
            name, valid = found[found.lastindex or 0], _QUOTED.findall(message.partition("valid columns:")[2])
            everywhere = [column for table in self._tables for column in table.collect_schema()]
            known = valid if name in everywhere else valid + everywhere
            return unknown("column", name, known) if known else message
        return message or type(error).__name__

    def _no_table(self, name: str) -> str:
        if name in self._variables:
            return f"{name!r} is of type {type(self._variables[name]).__name__}, and not a table"
        frames = (each for each, value in self._variables.items() if each[:1] != "_" and placement.is_table(value))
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
        value = eval(code, {"pl": pl, **self._variables, "_gpukit_table": self._table})
        if not placement.is_table(value):
            raise TypeError(f"the query must give a frame, not {type(value).__name__}")
        return placement.as_lazy(value, "%gpuagg")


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
