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


def scattered(keys: pl.Series) -> pl.Series:
    """The same groups, under keys from all over the range of Int64."""
    return keys.hash().reinterpret(signed=True)


def keys(rows: int) -> pl.DataFrame:
    """A hundredth as many groups as rows, three ways, and the `x` of `numbers`."""
    uniform = integers(rows, 3, 1, max(rows // 100, 1))
    skewed = pl.select(pl.when(integers(rows, 4, 1, 100) <= 42).then(7).otherwise(uniform)).to_series()
    x = random_column(rows, 1, np.random.Generator.random)
    return pl.DataFrame({"uniform": uniform, "skewed": skewed, "sparse": scattered(uniform), "x": x})


def with_nulls(task: pl.DataFrame) -> pl.DataFrame:
    """A twentieth of each column."""
    kept = (integers(task.height, 10 + at, 0, 19, np.uint8) > 0 for at in range(task.width))
    return task.select(pl.when(each).then(name) for each, name in zip(kept, task.columns, strict=True))


def groupby_task(rows: int, k: int = 100) -> pl.DataFrame:
    """The table of the db-benchmark's group-by task."""
    many = max(rows // k, 1)

    def labels(seed: int, count: int, width: int) -> pl.Series:
        names = "id" + pl.int_range(1, count + 1, eager=True).cast(pl.String).str.zfill(width)
        names = names.cast(pl.Categorical(pl.Categories.random()))
        codes = names.to_physical().to_numpy()
        return random_column(rows, seed, lambda rng, n: codes[rng.integers(0, count, n)]).cat.to(names.dtype)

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
