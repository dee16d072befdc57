"""Where a frame's rows live, and how to have them elsewhere."""

import re
from typing import Any

import polars as pl

import gpukit as gk

_SCAN = re.compile(r"^[\d,]+ rows on ([\w +]+):", re.MULTILINE)


def is_table(data: object) -> bool:
    """Whether `gk.upload` would take it."""
    is_column = type(data).__name__ in ("Series", "ChunkedArray")
    return isinstance(data, pl.LazyFrame) or (hasattr(type(data), "__arrow_c_stream__") and not is_column)


def as_lazy(data: Any, caller: str) -> pl.LazyFrame:
    if not is_table(data):
        raise TypeError(f"{caller} takes a Polars frame or an Arrow table, not {type(data).__name__}")
    return data.lazy() if isinstance(data, pl.LazyFrame | pl.DataFrame) else pl.DataFrame(data).lazy()


def backends_of(frame: pl.LazyFrame) -> set[str]:
    """The backends of the uploaded tables that it reads."""
    with gk.Config(strategy="auto"):
        return {backend for listed in _SCAN.findall(gk.explain(frame)) for backend in listed.split(" + ")}


def moved(frame: pl.LazyFrame, backend: str) -> pl.LazyFrame:
    """The frame as a table on a backend: itself if it is there, and otherwise a copy."""
    if backends_of(frame) == {backend}:
        return frame
    with gk.Config(backend=backend, strategy="auto", strict=False):
        return gk.upload(frame.collect())


def default_backend() -> str:
    """Where an upload would go now."""
    return backends_of(gk.upload(pl.DataFrame({"x": [0]}))).pop()


def collected(query: pl.LazyFrame, *, always: bool) -> tuple[pl.DataFrame, gk.Run]:
    """The answer and its run, whether or not its tables were uploaded. `always` is that of `gk.Engine`."""
    return query.collect(engine=gk.Engine(always=always)), gk.history()[-1]
