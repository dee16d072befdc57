"""What a plan reads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl

from gpukit.errors import UnsupportedError

# A frame on the CPU backend carries a last column, projected away, whose name starts so.
CPU_MARKER = "__gpukit_cpu"


def _leaves(visitor: Any) -> Iterator[tuple[Any, list[int]]]:
    """Each one that Polars describes, with the nodes from there to the root."""
    root = visitor.get_node()
    pending = [[root]]
    while pending:
        path = pending.pop()
        visitor.set_node(path[0])
        if inputs := visitor.get_inputs():
            pending += [[each, *path] for each in reversed(inputs)]
            continue
        try:
            leaf = visitor.view_current_node()
        except NotImplementedError:
            continue
        yield leaf, path
    visitor.set_node(root)


def scans(visitor: Any, ours: type) -> Iterator[tuple[Any, list[int]]]:
    """Each scan of a table of ours, with the nodes from there to the root.

    It comes with its IO source or, for a frame on the CPU backend, with its number of rows.
    """
    for leaf, path in _leaves(visitor):
        if (source := source_of(leaf, ours)) is not None:
            yield source, path
        elif type(leaf).__name__ == "DataFrameScan" and _is_marked(leaf.df):
            yield leaf.df.height(), path


class Inputs(NamedTuple):
    resident: list[Any]
    has_cpu_table: bool
    largest: list[int] | None  # the path from the longest ordinary frame to the root
    rows: int  # of that frame
    is_streamed: bool  # something is read from files, or from another library's source
    is_countable: bool  # the plan is one scan, of files whose metadata has their lengths


def inputs(visitor: Any, ours: type) -> Inputs:
    resident, has_cpu_table, largest, rows, is_streamed, is_countable = [], False, None, -1, False, False
    for leaf, path in _leaves(visitor):
        kind = type(leaf).__name__
        if (source := source_of(leaf, ours)) is not None:
            resident.append(source)
        elif kind != "DataFrameScan":
            is_streamed = True
            is_countable = kind == "Scan" and len(path) == 1 and _has_lengths(leaf)
        elif _is_marked(frame := leaf.df):
            has_cpu_table = True
        elif frame.height() > rows and leaf.selection is None:
            largest, rows = path, frame.height()
    return Inputs(resident, has_cpu_table, largest, rows, is_streamed, is_countable)


def _has_lengths(scan: Any) -> bool:
    try:
        return scan.predicate is None and scan.scan_type[0] in ("parquet", "ipc")
    except NotImplementedError:
        return False


def _is_marked(frame: Any) -> bool:
    return bool(frame.width() and frame.to_series(-1).name().startswith(CPU_MARKER))


def source_of(leaf: Any, ours: type) -> Any:
    source = getattr(leaf.options[0], "io_source", None) if type(leaf).__name__ == "PythonScan" else None
    return source if isinstance(source, ours) else None


def frame_of(leaf: Any) -> pl.DataFrame:
    """The columns that a plan reads of an ordinary frame."""
    return pl.DataFrame._from_pydf(leaf.df if leaf.projection is None else leaf.df.select(leaf.projection))


def frame_at(visitor: Any, node: int) -> pl.DataFrame:
    return frame_of(view_of(visitor, node))


def view_of(visitor: Any, node: int) -> Any:
    visitor.set_node(node)
    try:
        return visitor.view_current_node()
    except NotImplementedError as error:
        raise UnsupportedError(f"a step of the plan does not run on the device: {error}") from None
