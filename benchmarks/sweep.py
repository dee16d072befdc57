"""Each strategy from one group to one for each row. It draws build/sweep.svg."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import log10, nan
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib import rc_context
from matplotlib.figure import Figure

import gpukit as gk
from benchmarks import data
from benchmarks.measure import checker, in_turn, ms, print_table, verdict
from benchmarks.queries import Work

STRATEGIES = ("auto", "histogram", "multi_pass", "single_pass", "hash", "sort")
_WORK = Work("sum", lambda t: t.group_by("key").agg(pl.col("x").sum()), "", 1, "key")
_PLOT = Path("build/sweep.svg")


def _times(frame: pl.DataFrame) -> tuple[dict[str, float], str]:
    """The wall time of each strategy that applies, and the one that `auto` chose."""
    table, check, calls, chosen = gk.upload(frame), checker(frame, _WORK), {}, ""

    def under(strategy: str) -> pl.DataFrame:
        with gk.Config(strategy=strategy):
            return _WORK.query(table).collect()

    for strategy in STRATEGIES:
        with suppress(gk.UnsupportedError):
            check(under(strategy))
            calls[strategy], chosen = partial(under, strategy), chosen or gk.history()[-1].strategy
    return dict(zip(calls, in_turn(*calls.values(), budget=0.3), strict=True)), chosen


def _draw(curves: dict[str, dict[int, dict[str, float]]], rows: int) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (kind, points) in zip(figure.subplots(1, 2, sharey=True), curves.items(), strict=True):
        for strategy in STRATEGIES:
            style = {"color": "0.8", "linewidth": 7} if strategy == "auto" else {"marker": "o", "markersize": 3}
            axes.loglog(
                list(points), [1e3 * each.get(strategy, nan) for each in points.values()], label=strategy, **style
            )
        axes.set(title=f"{kind.capitalize()} keys", xlabel="Keys that the rows draw from")
    figure.axes[0].set(ylabel=f"Wall time for {rows:,} rows, ms")
    figure.axes[0].legend(frameon=False, ncols=2)
    _PLOT.parent.mkdir(exist_ok=True)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(_PLOT, metadata={"Date": None, "Creator": None})


def main(rows: int) -> None:
    x = data.random_column(rows, 1, np.random.Generator.random)
    curves: dict[str, dict[int, dict[str, float]]] = {"dense": {}, "sparse": {}}

    def results() -> Iterator[list[str]]:
        for groups in (10**power for power in range(round(log10(rows)) + 1)):
            dense = data.integers(rows, groups, 1, groups, np.int64)
            for kind, key in (("dense", dense), ("sparse", data.scattered(dense))):
                times, chosen = _times(pl.DataFrame({"key": key, "x": x}))
                curves[kind][groups] = times
                ratio = times["auto"] / min(seconds for name, seconds in times.items() if name != "auto")
                shown = (ms(times[name]) if name in times else "" for name in STRATEGIES)
                yield [f"{groups:,} {kind}", chosen, *shown, verdict(f"{ratio:.2f} of 1.25", ratio <= 1.25)]

    header = ["Keys", "Chosen", *(f"`{name}`" for name in STRATEGIES), "`auto` / best"]
    print_table(f"Wall time in ms of a Float64 sum by one key, {rows:,} rows", header, results())
    _draw(curves, rows)
