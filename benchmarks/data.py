"""Seeded tables, made on all cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

_BLOCK = 1 << 22


def random_column(rows: int, seed: int, draw: Callable[[np.random.Generator, int], NDArray[Any]]) -> pl.Series:
    values = np.empty(rows, draw(np.random.default_rng(), 0).dtype)

    def fill(start: int) -> None:
        values[start : start + _BLOCK] = draw(np.random.default_rng([seed, start]), min(_BLOCK, rows - start))

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, rows, _BLOCK)))
    return pl.Series(values)


def integers(rows: int, seed: int, low: int, high: int, dtype: type = np.int32) -> pl.Series:
    return random_column(rows, seed, lambda rng, n: rng.integers(low, high + 1, n, dtype))


def numbers(rows: int) -> pl.DataFrame:
    """`x` is uniform Float64 that no encoding narrows, and `n` is Int64 below 65,536."""
    return pl.DataFrame(
        {"x": random_column(rows, 1, np.random.Generator.random), "n": integers(rows, 2, 0, 65_535, np.int64)}
    )


def groupby_task(rows: int, k: int = 100) -> pl.DataFrame:
    """The table of the db-benchmark's group-by task."""
    many = max(rows // k, 1)

    def labels(seed: int, count: int, width: int) -> pl.Series:
        names = "id" + pl.int_range(1, count + 1, eager=True).cast(pl.String).str.zfill(width)
        return names.cast(pl.Categorical)[integers(rows, seed, 0, count - 1, np.uint32)]

    return pl.DataFrame(
        {
            "id1": labels(1, k, 3),
            "id2": labels(2, k, 3),
            "id3": labels(3, many, 10),
            "id4": integers(rows, 4, 1, k),
            "id5": integers(rows, 5, 1, k),
            "id6": integers(rows, 6, 1, many),
            "v1": integers(rows, 7, 1, 5),
            "v2": integers(rows, 8, 1, 15),
            "v3": random_column(rows, 9, lambda rng, n: (rng.random(n) * 100).round(6)),
        }
    )
