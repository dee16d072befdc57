"""Finds and reads the line of the user's Python that is being traced."""

import ast
import contextlib
import linecache
import sys
from functools import lru_cache
from pathlib import Path


def _caller() -> tuple[str, int]:
    frame, ours = sys._getframe(), (str(Path(__file__).parent), contextlib.__file__)
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def user_line() -> str:
    """The file, number and text of the line that called into this package."""
    file, number = _caller()
    return f"{Path(file).name}, line {number}: {linecache.getline(file, number).strip()}".removesuffix(": ")


def jumps_out() -> bool:
    """Whether a `return`, `break` or `continue` leaves the `with` that is being entered, if its source can be had.

    A context manager cannot tell those from the end of its block.
    """
    file, number = _caller()
    return number in _blocks_with_jumps("".join(linecache.getlines(file)))


@lru_cache(maxsize=8)
def _blocks_with_jumps(source: str) -> frozenset[int]:
    try:
        blocks = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With)]
    except SyntaxError:  # the file has changed since it was run
        return frozenset()
    return frozenset(item.context_expr.lineno for block in blocks if _jumps(block) for item in block.items)


def _jumps(node: ast.AST, *, in_loop: bool = False) -> bool:
    if isinstance(node, ast.Return | ast.Break | ast.Continue):
        return isinstance(node, ast.Return) or not in_loop
    in_loop |= isinstance(node, ast.For | ast.While)
    children = () if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node)
    return any(_jumps(child, in_loop=in_loop) for child in children)
