"""Numbers strings of which there are very many. As categories, each new one would wait its turn at one lock."""

import polars as pl

from gpukit.table.arrow import snapshot

_LEAST_ROWS, _SAMPLE_ROWS = 1 << 20, 1 << 15
# With a million strings to draw from, this share of a sample repeats an earlier one.
_REPEATS = 1 / 64


def is_promising(series: pl.Series) -> bool:
    if len(series) - series.null_count() < _LEAST_ROWS:
        return False
    sample = series.sample(_SAMPLE_ROWS, seed=0).drop_nulls()
    return len(sample) - sample.n_unique() < _REPEATS * len(sample) ** 2 / _SAMPLE_ROWS


def number(series: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The distinct strings, and each row's position among them."""
    rows = series.to_frame().lazy()
    distinct = rows.drop_nulls().unique().collect(engine="streaming")
    if distinct.height == len(series):
        return snapshot(series), pl.int_range(len(series), dtype=pl.UInt32, eager=True)
    joined = rows.join(distinct.lazy().with_row_index("position"), series.name, "left", maintain_order="left")
    return snapshot(distinct.to_series()), joined.select("position").collect(engine="streaming").to_series()
