"""The Polars engine through which plain `collect()` reaches gpukit."""

from collections.abc import Callable, Iterable
from typing import Any

import polars as pl
from polars.lazyframe import engine_config

from gpukit.query import translate
from gpukit.query.execute import Execution
from gpukit.query.source import Source

# Engines that are fully described by their name, and take a callback on the optimised plan.
_BUILT_IN = (type(engine_config._AUTO_ENGINE), pl.InMemoryEngine, pl.StreamingEngine)


def install() -> None:
    """Make the hook the engine affinity, in front of whatever engine was."""
    previous = engine_config._select_engine("auto")
    if not isinstance(previous, Hook):
        # Unlike `pl.Config.set_engine_affinity`, this leaves POLARS_ENGINE_AFFINITY for child processes.
        engine_config.set_engine_affinity_override(Hook(previous))


def _is_ours(query: pl.LazyFrame) -> bool:
    visitor = translate.visit(query)
    return not translate.version_problem(visitor) and any(True for _ in translate.scans(visitor, Source))


class Hook(pl.InMemoryEngine):
    """Runs the uploaded part of a query. All else goes to the engine that it replaced."""

    def __init__(self, previous: pl.Engine) -> None:
        self._previous = previous
        self._is_built_in = type(previous) in _BUILT_IN
        self._finisher = previous if self._is_built_in else engine_config._AUTO_ENGINE

    def __repr__(self) -> str:
        return f"gpukit({self._previous!r})"

    @property
    def name(self) -> str:
        return self._previous.name

    @property
    def plan_engine(self) -> str:
        return self._previous.plan_engine

    def collect(self, lf: pl.LazyFrame, **options: Any) -> Any:
        if options.get("background") or options.get("post_opt_callback") or not (self._is_built_in or _is_ours(lf)):
            return self._previous.collect(lf, **options)
        flags = options["optimizations"]
        return Execution(lf).collect(
            lambda callback: self._finisher.collect(lf, optimizations=flags, post_opt_callback=callback)
        )

    def collect_all(self, lfs: Iterable[pl.LazyFrame], **options: Any) -> list[pl.DataFrame]:
        queries = list(lfs)
        ours = [_is_ours(query) for query in queries]
        others = iter(
            self._previous.collect_all([q for q, is_ours in zip(queries, ours, strict=True) if not is_ours], **options)
        )
        return [
            self.collect(query, **options) if is_ours else next(others)
            for query, is_ours in zip(queries, ours, strict=True)
        ]


def _ends_in_collect(name: str) -> Callable[..., Any]:
    def method(self: Hook, lf: pl.LazyFrame, *args: Any, **options: Any) -> Any:
        if self._is_built_in or _is_ours(lf):
            return getattr(pl.InMemoryEngine, name)(self, lf, *args, **options)
        return getattr(self._previous, name)(lf, *args, **options)

    return method


def _delegated(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: getattr(self._previous, name)(*args, **options)


for _name in ("execute", "sink_parquet", "sink_ipc", "sink_csv", "sink_ndjson", "sink_batches"):
    setattr(Hook, _name, _ends_in_collect(_name))
for _name in ("collect_async", "collect_batches", "collect_all_async"):
    setattr(Hook, _name, _delegated(_name))
