"""One query, timed on its device and on the CPU, with the answers held against each other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import polars as pl
from polars.testing import assert_frame_equal

from gpukit.config import Config
from gpukit.errors import GpukitError
from gpukit.query import translate
from gpukit.query.engine import Engine
from gpukit.query.resident.scannable import Scannable
from gpukit.run import Run, last_run

_REPEATS = 5
_ENOUGH_SECONDS = 0.25
# Polars' own sums of floats round differently from one engine to the other.
_TOLERANCE, _FLOAT32_TOLERANCE = 1e-9, 1e-4
_COUNTED = {
    (False, False): "Neither upload nor compiling is counted.",
    (True, False): "Upload is counted, and compiling is not.",
    (False, True): "Compiling is counted, and upload is not.",
    (True, True): "Upload and compiling are counted.",
}


@dataclass(frozen=True)
class Comparison:
    """The best warm wall time of a query under gpukit, and under Polars alone.

    Attributes:
        run: The run that took `seconds`.
        result: gpukit's answer.
        seconds: gpukit's time.
        cpu_seconds: Polars' time, on rows that were on the host already.
        cpu_engine: The faster of Polars' engines, "in-memory" or "streaming".
        difference: How the answers differ. It is `None` if only in row order and the rounding of floats.
        counts_upload: Whether `seconds` includes sending the table to the device.
    """

    run: Run
    result: pl.DataFrame = field(compare=False)
    seconds: float
    cpu_seconds: float
    cpu_engine: str
    difference: str | None
    counts_upload: bool

    @property
    def agrees(self) -> bool:
        return self.difference is None

    @property
    def ratio(self) -> float:
        """Above 1, gpukit was the faster."""
        return self.cpu_seconds / self.seconds

    @property
    def counts_compile(self) -> bool:
        return self.run.timings["compile"] > 0

    @property
    def emulated(self) -> bool:
        return "(emulation)" in self.run.device

    @property
    def verdict(self) -> str:
        """The ratio, what it is worth, and whether the answers agree."""
        answers = "The answers agree." if self.agrees else f"The answers DIFFER: {self.difference}."
        if self.run.backend == "cpu":
            return f"{answers} Polars ran both, so there is no speed-up to claim."
        if self.emulated:
            speed = f"The emulation took {1 / self.ratio:,.2f}x Polars' time, which says nothing about a GPU."
        elif self.ratio >= 1:
            speed = f"gpukit is {self.ratio:,.1f}x faster."
        else:
            speed = f"gpukit is {1 / self.ratio:,.1f}x slower."
        return f"{answers} {speed}\n{_COUNTED[self.counts_upload, self.counts_compile]}"

    def __repr__(self) -> str:
        return (
            f"gpukit {1e3 * self.seconds:10,.2f} ms  {self.run.backend}: {self.run.device}\n"
            f"Polars {1e3 * self.cpu_seconds:10,.2f} ms  {self.cpu_engine} engine\n{self.verdict}"
        )


def compare(query: pl.LazyFrame) -> Comparison:
    """Run a query under gpukit and under Polars alone, several times each, and check the answers.

    The columns that it reads of uploaded tables are downloaded first, outside the timing.
    A query on frames that were never uploaded runs through `Engine(always=True)`.
    """
    if not isinstance(query, pl.LazyFrame):
        raise TypeError(f"compare takes a Polars LazyFrame, not {type(query).__name__}")
    copies = _host_copies(query)

    def ours() -> tuple[pl.DataFrame, Run | None]:
        return query.collect(engine=Engine(always=True)), last_run()

    ours()
    seconds, (result, run) = _best(ours)
    assert run is not None  # an Engine records every query
    with _served(copies):
        on_cpu = _on_cpu(query)
    cpu_seconds, engine = min((taken, name) for name, taken, _ in on_cpu)
    difference = _difference(result, on_cpu[0][2])
    return Comparison(run, result, seconds, cpu_seconds, engine, difference, not copies and run.backend != "cpu")


def _best[T](work: Callable[[], T]) -> tuple[float, T]:
    def once() -> tuple[float, T]:
        start = perf_counter()
        result = work()
        return perf_counter() - start, result

    best, deadline = once(), perf_counter() + _ENOUGH_SECONDS
    for _ in range(_REPEATS - 1 if best[0] < _ENOUGH_SECONDS else 0):
        best = min(best, once(), key=lambda trial: trial[0])
        if perf_counter() > deadline:
            break
    return best


def _on_cpu(query: pl.LazyFrame) -> list[tuple[str, float, pl.DataFrame]]:
    """Each engine's time and answer, the in-memory engine's first.

    A filter that is pushed into an IO source is not fused with what follows, as it would be on a
    DataFrame. So each engine is timed with and without that, lest the source handicap it.
    """
    trials = []
    for engine in (pl.InMemoryEngine(), pl.StreamingEngine()):
        for pushes in (False, True):
            flags = pl.QueryOptFlags(predicate_pushdown=pushes)
            work: Callable[[], Any] = partial(query.collect, engine=engine, optimizations=flags)
            try:
                trials.append((engine.name, *_best(work)))
            except pl.exceptions.PolarsError:  # a filter with a Python function cannot be pushed
                if not trials:
                    raise
    return trials


def _host_copies(query: pl.LazyFrame) -> dict[Scannable[Any], pl.DataFrame]:
    visitor = translate.visit(query, pl.QueryOptFlags(predicate_pushdown=False))
    if problem := translate.version_problem(visitor):
        raise GpukitError(problem)
    needed: dict[Scannable[Any], set[str]] = {}
    for source, path in list(translate.scans(visitor, Scannable)):
        if isinstance(source, Scannable):
            visitor.set_node(path[0])
            needed.setdefault(source, set()).update(visitor.get_schema() or list(source.schema)[:1])
    with Config(strategy="auto", strict=False):
        return {
            source: source.lazy()
            .select(pl.nth([at for at, name in enumerate(source.schema) if name in names]))
            .collect()
            for source, names in needed.items()
        }


@contextmanager
def _served(copies: dict[Scannable[Any], pl.DataFrame]) -> Iterator[None]:
    """Meanwhile, Polars' pulls are answered from the host."""

    def serve(frame: pl.DataFrame, columns: list[str] | None, keep: pl.Expr | None, limit: int | None) -> pl.DataFrame:
        rows = (frame if columns is None else frame[:, columns])[:limit]
        return rows if keep is None else rows.lazy().filter(keep).collect(engine="in-memory")

    try:
        for source, frame in copies.items():
            source.stand_in = partial(serve, frame)
        yield
    finally:
        for source in copies:
            source.stand_in = None


def _difference(ours: pl.DataFrame, theirs: pl.DataFrame) -> str | None:
    if ours.schema != theirs.schema:
        return f"gpukit's columns are {dict(ours.schema)}, and Polars' are {dict(theirs.schema)}"
    if ours.height != theirs.height:
        return f"gpukit has {ours.height:,} rows, and Polars has {theirs.height:,}"
    if not _unequal_column(ours, theirs):
        return None
    floats_last = [pl.nth(at) for at in sorted(range(ours.width), key=lambda at: ours.dtypes[at].is_float())]
    unequal = _unequal_column(ours.sort(floats_last), theirs.sort(floats_last))
    return unequal and f"the values of {unequal} are not the same"


def _unequal_column(ours: pl.DataFrame, theirs: pl.DataFrame) -> str | None:
    for mine, other in zip(ours.iter_columns(), theirs.iter_columns(), strict=True):
        tolerance = _FLOAT32_TOLERANCE if mine.dtype == pl.Float32 else _TOLERANCE
        try:
            assert_frame_equal(mine.to_frame("x"), other.to_frame("x"), rel_tol=tolerance, abs_tol=0)
        except AssertionError:
            return repr(mine.name)
    return None
