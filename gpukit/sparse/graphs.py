"""Graphs as sparse matrices: an edge goes from its row to its column."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from gpukit.backends.array import Array, store
from gpukit.backends.discovery import upload_devices
from gpukit.errors import GpukitError
from gpukit.sparse import vectors
from gpukit.sparse.compressed import from_coordinates, operand
from gpukit.sparse.formats import Format
from gpukit.sparse.matrix import Matrix
from gpukit.sparse.placement import placed
from gpukit.table.arrow import TEXT, WIDE

# Ids below this many times their number index a table, which is several times faster than hashing them.
_SPREAD = 4


def from_edges(
    edges: pl.DataFrame | pl.LazyFrame, row: str, column: str, value: str | None = None, *, format: str = "auto"
) -> tuple[Matrix, pl.Series]:
    """A square matrix from a frame with a row for each edge, and the id of each of its indices, in sorted order.

    Args:
        edges: The frame.
        row: The name of the column with the nodes that edges leave. Ids are integers or strings.
        column: The name of the column with the nodes that they reach.
        value: The name of the column with their values. Without it, each is a Float64 one.
        format: As for `upload`.

    Edges that repeat add up.
    """
    wanted, devices = Format.parse(format), upload_devices()
    if not isinstance(edges, pl.DataFrame | pl.LazyFrame):
        raise TypeError(f"from_edges takes a Polars DataFrame or LazyFrame, not {type(edges).__name__}")
    given = [row, column] if value is None else [row, column, value]
    if strangers := [each for each in given if not isinstance(each, str)]:
        raise TypeError(f"from_edges takes the names of columns, not {type(strangers[0]).__name__}")
    names = list(dict.fromkeys(given))
    if missing := [name for name in names if name not in edges.collect_schema().names()]:
        raise ValueError(f"the frame has no column {missing[0]!r}; it has {edges.collect_schema().names()}")
    frame = edges.lazy().select(pl.selectors.by_name(names)).collect()
    for series in frame:
        if series.has_nulls():
            what = "id" if series.name in (row, column) else "value"
            raise ValueError(f"column {series.name!r} has a null {what} in row {series.is_null().arg_max()}")

    data = np.ones(frame.height) if value is None else operand(frame[value], f"column {value!r}")
    ids, indices = _numbered(_node_ids(frame[row], frame[column]))
    host = from_coordinates((len(ids), len(ids)), data, indices[: frame.height], indices[frame.height :])
    return placed(host, devices, wanted), ids


def _node_ids(*columns: pl.Series) -> pl.Series:
    """The columns end to end, in a dtype that holds both."""
    if all(isinstance(each.dtype, TEXT) for each in columns):
        return pl.concat([each.cast(pl.String).alias("id") for each in columns])
    if all(each.dtype.is_integer() for each in columns):
        ends = pl.concat([each.to_frame("id") for each in columns], how="vertical_relaxed").to_series()
        if ends.dtype.is_integer():
            return ends
    found = " and ".join(f"{each.name!r} is {each.dtype}" for each in columns)
    raise TypeError(f"node ids must be all integers or all strings, but {found}")


def _numbered(ends: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """The distinct ids in order, and each one's position among them."""
    if len(ends) and ends.dtype.is_integer() and not isinstance(ends.dtype, WIDE):
        values = ends.to_numpy()
        if values.min() >= 0 and (highest := int(values.max())) < _SPREAD * len(values):
            occurs = np.zeros(highest + 1, bool)
            occurs[values] = True
            return pl.Series("id", np.flatnonzero(occurs), ends.dtype), occurs.cumsum(dtype=np.uint32)[values] - 1
    ids = ends.unique().sort()
    return ids, ends.replace_strict(ids, pl.int_range(len(ids), dtype=pl.UInt32, eager=True)).to_numpy()


def pagerank(
    graph: Matrix,
    *,
    alpha: float = 0.85,
    personalization: ArrayLike | None = None,
    tol: float = 1e-10,
    max_iter: int = 1000,
) -> Array:
    """The PageRank of each node, as a Float64 array on the graph's device. The loop reads back only scalars.

    Args:
        graph: A square matrix whose entry (i, j) is the weight of the edge from i to j.
        alpha: The chance that a step follows an edge. Otherwise, and from a node with none, it jumps.
        personalization: A weight for each node as the end of a jump. The default is equal weights.
        tol: Stop when the ranks, which sum to 1, change by less than this in all.
        max_iter: Raise `GpukitError` if that takes more steps than this.
    """
    if not isinstance(graph, Matrix):
        raise TypeError(f"pagerank takes a matrix from upload or from_edges, not {type(graph).__name__}")
    nodes, weights = graph.shape[0], graph.host.data
    if graph.shape != (nodes, nodes):
        raise ValueError(f"pagerank needs a square matrix, and this has shape {graph.shape}")
    if graph.dtype.kind == "c" or not 0 <= weights.min(initial=0) <= weights.max(initial=0) < np.inf:
        raise ValueError("pagerank needs weights that are real, finite and not negative")
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
    ones = store(graph.owner, np.broadcast_to(1.0, nodes))
    if not nodes:
        return ones
    ranks = vectors.scale(ones, 1 / nodes)
    jumps = 1 / nodes if personalization is None else store(graph.owner, _chances(personalization, nodes))
    shares = vectors.scale(vectors.reciprocal(graph @ ones), alpha)
    for _ in range(max_iter):
        followed = graph.T @ vectors.multiply(ranks, shares)
        ranks, before = vectors.add(followed, jumps, scale=1 - vectors.sum(followed)), ranks
        if vectors.norm(vectors.add(ranks, before, scale=-1), 1) < tol:
            return ranks
    raise GpukitError(f"pagerank did not converge to {tol} in {max_iter} steps; raise tol or max_iter")


def _chances(weights: ArrayLike, nodes: int) -> np.ndarray:
    if isinstance(weights, Mapping):
        raise TypeError("personalization takes a weight for each node, in the order of the ids, and not a mapping")
    chances = operand(weights, "personalization").astype(np.float64)
    if chances.shape != (nodes,):
        raise ValueError(f"personalization has shape {chances.shape}, and the graph has {nodes} nodes")
    if chances.min() < 0 or not 0 < chances.sum() < np.inf:
        raise ValueError("personalization must be finite, not negative and not all zero")
    return chances / chances.sum()
