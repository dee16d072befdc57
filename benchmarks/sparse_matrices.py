"""Float64 matrices for the sparse suite. CuPy makes them, since the host would take minutes."""

from itertools import product
from typing import Any

import cupy
import numpy as np
from scipy.sparse import csr_array


def _random(*shape: int) -> Any:
    return cupy.random.random(shape)


def _below(bound: int, *shape: int) -> Any:
    return (_random(*shape) * bound).astype(np.int64)


def _assemble(shape: tuple[int, int], row: Any, column: Any, values: Any = None) -> csr_array:
    """Sorted, with one entry for those that repeat. `values` gives them from the diagonals, or else they are random."""
    places = cupy.sort((row * shape[1] + column).ravel())
    places = places[cupy.concatenate([places[:1] >= 0, places[1:] != places[:-1]])]
    row, column = places // shape[1], places % shape[1]
    indptr = cupy.searchsorted(row, cupy.arange(shape[0] + 1))
    data = _random(len(places)) if values is None else values(column - row).astype(np.float64)
    return csr_array(tuple(map(cupy.asnumpy, (data, column.astype(np.int32), indptr.astype(np.int32)))), shape)


def _with_lengths(lengths: np.ndarray) -> tuple[Any, Any]:
    """Each entry's row, and its position in the row."""
    ends = cupy.asarray(np.r_[0, lengths.cumsum()])
    entry = cupy.arange(int(lengths.sum()))
    row = cupy.searchsorted(ends, entry + 1) - 1
    return row, entry - ends[row]


def stencil(side: int, points: int) -> csr_array:
    """The Laplacian of a cube, from 7 or 27 points."""
    row, columns = cupy.arange(side**3), []
    for steps in product((-1, 0, 1), repeat=3):
        if points == 27 or np.abs(steps).sum() <= 1:
            moved = [row // side**axis % side + step for axis, step in enumerate(steps)]
            is_inside = (moved[0] // side == 0) & (moved[1] // side == 0) & (moved[2] // side == 0)
            columns.append(row + is_inside * sum(step * side**axis for axis, step in enumerate(steps)))
    column = cupy.concatenate(columns).reshape(points, -1)
    return _assemble((side**3, side**3), row, column, lambda diagonal: (diagonal == 0) * points - 1)


def banded(rows: int, width: int) -> csr_array:
    """Entry j of row i is in column i + 500 j, plus a random 0 to 2."""
    row = cupy.arange(rows)[:, None]
    return _assemble((rows, rows + 500 * width), row, row + 500 * cupy.arange(width) + _below(3, rows, width))


def rmat(scale: int) -> csr_array:
    """Graph 500's generator, with 16 edges a node and shuffled ids."""
    row = column = 0
    for _ in range(scale):
        draw = _random(16 << scale)
        row, column = 2 * row + (draw >= 0.76), 2 * column + ((draw >= 0.57) ^ (draw >= 0.76) ^ (draw >= 0.95))
    ids = cupy.asarray(np.random.default_rng(0).permutation(1 << scale))
    return _assemble((1 << scale, 1 << scale), ids[row], ids[column], lambda diagonal: diagonal * 0 + 1)


def uniform(rows: int, columns: int, width: int) -> csr_array:
    return _assemble((rows, columns), cupy.arange(rows)[:, None], _below(columns, rows, width))


def runs(lengths: np.ndarray) -> csr_array:
    """Each row is a run of neighbouring columns, from the diagonal on."""
    row, position = _with_lengths(lengths)
    return _assemble((len(lengths), len(lengths) + int(lengths.max())), row, row + position)


def scattered(lengths: np.ndarray) -> csr_array:
    row, _ = _with_lengths(lengths)
    return _assemble((len(lengths), len(lengths)), row, _below(len(lengths), len(row)))
