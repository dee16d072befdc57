"""The Polars engine through which plain `collect()` reaches gpukit."""

from collections.abc import Callable, Iterable
from typing import Any

import polars as pl
from polars.lazyframe import engine_config

from gpukit.query import translate
from gpukit.query.execute import Execution
from gpukit.query.resident.scannable import Scannable

# Engines whose queries can be planned on this machine.
_BUILT_IN = (type(engine_config._AUTO_ENGINE), pl.InMemoryEngine, pl.StreamingEngine)


def is_installed() -> bool:
    return isinstance(engine_config.get_engine_affinity_override(), Hook)


def install() -> None:
    """Make the hook the engine affinity, in front of whatever engine was."""
    if not is_installed():
        # Unlike `pl.Config.set_engine_affinity`, this leaves POLARS_ENGINE_AFFINITY for child processes.
        engine_config.set_engine_affinity_override(Hook(engine_config._select_engine("auto")))


def usual_engine() -> pl.Engine:
    """The one that Polars would use without gpukit."""
    engine = engine_config._select_engine("auto")
    return engine._previous if isinstance(engine, Hook) else engine


def is_ours(query: pl.LazyFrame) -> bool:
    try:
        visitor = translate.visit(query)
    except Exception:  # the other engine will report it, or can reach what this machine cannot
        return False
    return not translate.version_problem(visitor) and any(True for _ in translate.scans(visitor, Scannable))


class Hook(pl.InMemoryEngine):
    """Runs the uploaded part of a query. All else goes to the engine that it replaced."""

    def __init__(self, previous: pl.Engine) -> None:
        self._previous = previous
        self._is_built_in = type(previous) in _BUILT_IN

    def __repr__(self) -> str:
        return f"gpukit({self._previous!r})"

    @property
    def name(self) -> str:
        return self._previous.name

    @property
    def plan_engine(self) -> str:
        return self._previous.plan_engine

    def collect(self, lf: pl.LazyFrame, **options: Any) -> Any:
        if options.get("background") or options.get("post_opt_callback") or not (self._is_built_in or is_ours(lf)):
            return self._previous.collect(lf, **options)
        return Execution(options["optimizations"], self._previous).collect([lf])[0]

    def execute(self, lf: pl.LazyFrame, **options: Any) -> Any:
        return super().execute(lf, **options) if is_ours(lf) else self._previous.execute(lf, **options)

    def collect_all(self, lfs: Iterable[pl.LazyFrame], **options: Any) -> list[pl.DataFrame]:
        queries = list(lfs)
        ours = [is_ours(query) for query in queries]
        others, own = (
            [query for query, its in zip(queries, ours, strict=True) if its is kind] for kind in (False, True)
        )
        frames = (
            iter(self._previous.collect_all(others, **options) if others else ()),
            iter(Execution(options["optimizations"], self._previous).collect(own)),
        )
        return [next(frames[its]) for its in ours]


def _sink(name: str) -> Callable[..., Any]:
    """Our part is collected first, since Polars cannot stream from a node that was replaced."""

    def method(self: Hook, lf: pl.LazyFrame, *args: Any, **options: Any) -> Any:
        if is_ours(lf):
            lf = self.collect(lf, optimizations=options["optimizations"]).lazy()
        return getattr(self._previous, name)(lf, *args, **options)

    return method


def _delegated(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: getattr(self._previous, name)(*args, **options)


for _name in ("sink_parquet", "sink_ipc", "sink_csv", "sink_ndjson", "sink_batches"):
    setattr(Hook, _name, _sink(_name))
for _name in ("collect_async", "collect_batches", "collect_all_async"):
    setattr(Hook, _name, _delegated(_name))
