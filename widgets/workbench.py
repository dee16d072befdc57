"""One query under several backends and strategies."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import ipywidgets
import polars as pl

import gpukit as gk
from gpukit.widgets import placement
from gpukit.widgets.markup import Content, duration, grid, page, tag
from gpukit.widgets.report import Report, legend_of, stage_bar, total
from gpukit.widgets.static import Console, as_text, row

_STRATEGIES = ("auto", "single_pass", "multi_pass", "histogram", "hash", "sort")


class Workbench(Console):
    """Pick a backend and a strategy, run, and see the timings side by side.

    Args:
        query: A LazyFrame, or a function that makes one from the `tables`.
        tables: Frames, uploaded or not. Each is copied to a backend when that is first picked.

    A LazyFrame on uploaded tables can run only where they are, so give a function to try other backends.
    """

    def __init__(self, query: pl.LazyFrame | Callable[..., pl.LazyFrame], *tables: Any) -> None:
        if not (callable(query) and tables) and not (isinstance(query, pl.LazyFrame) and not tables):
            raise TypeError("Workbench takes a LazyFrame, or a function followed by the tables that it takes")
        self._query: pl.LazyFrame | Callable[..., pl.LazyFrame] | None = query
        self._tables = [placement.as_lazy(table, "Workbench") for table in tables]
        self._copies: dict[str, list[pl.LazyFrame]] = {}
        self._trials: dict[tuple[str, str], gk.Run] = {}
        self._latest: Content = tag("div.note", "Pick a backend and a strategy, and press Run.")
        homes = sorted(placement.backends_of(self._built(self._tables)))
        devices = [device for device in gk.devices() if device.available]
        offered = homes[:1] if homes and not tables else [device.backend for device in devices]
        first = homes[0] if homes else placement.default_backend()
        self.backend = ipywidgets.Dropdown(
            options=list(dict.fromkeys(offered)),
            value=first,
            description="Backend",
            layout={"width": "220px"},
        )
        self.strategy = ipywidgets.Dropdown(options=_STRATEGIES, description="Strategy", layout={"width": "220px"})
        self.button = ipywidgets.Button(description="Run", button_style="primary", layout={"width": "80px"})
        self.button.on_click(self._pressed)
        self._shown = ipywidgets.HTML(page(*self._content()))
        super().__init__([row(self.backend, self.strategy, self.button), self._shown])

    def run(self, *, backend: str | None = None, strategy: str | None = None) -> gk.Run:
        """What the button does: run the query twice, and keep the second run, in which nothing compiles."""
        for picker, choice in ((self.backend, backend), (self.strategy, strategy)):
            if choice is not None and choice not in picker.options:
                raise ValueError(f"{picker.description.lower()} must be one of {picker.options}, not {choice!r}")
            picker.value = choice or picker.value
        self.button.disabled = True
        try:
            run = self._measure(self.backend.value, self.strategy.value)
        except Exception as error:
            self._latest = tag("div.warning", str(error), role="alert")
            raise
        else:
            self._trials[self.backend.value, self.strategy.value], self._latest = run, Report(run).content()
            return run
        finally:
            self.button.disabled, self._shown.value = False, page(*self._content())

    @property
    def results(self) -> pl.DataFrame:
        """The latest trial of each backend and strategy, with the seconds of each stage."""
        return pl.DataFrame(
            {"backend": backend, "asked": asked, "strategy": run.strategy, "seconds": total(run), **run.timings}
            for (backend, asked), run in self._trials.items()
        )

    def close(self) -> None:
        """Remove the widget, with its copies of the tables and its references to them."""
        self._query, self._tables, self._copies = None, [], {}
        super().close()

    def _pressed(self, _button: object) -> None:
        with suppress(Exception):  # it is on show
            self.run()

    def _built(self, tables: list[pl.LazyFrame]) -> pl.LazyFrame:
        if self._query is None:
            raise ValueError("this Workbench is closed")
        query = self._query if isinstance(self._query, pl.LazyFrame) else self._query(*tables)
        if not isinstance(query, pl.LazyFrame):
            raise TypeError(f"the query function must return a LazyFrame, not {type(query).__name__}")
        return query

    def _measure(self, backend: str, strategy: str) -> gk.Run:
        if backend not in self._copies:
            self._copies[backend] = [placement.moved(table, backend) for table in self._tables]
        query = self._built(self._copies[backend])
        with gk.Config(backend=backend, strategy=strategy):
            placement.collected(query, always=True)
            return placement.collected(query, always=True)[1]

    def _content(self) -> list[Content]:
        if not self._trials:
            return [self._latest]
        longest = max(map(total, self._trials.values()))
        rows: Iterable[list[Content]] = (
            [
                tag("span", backend + " (emulation)" * ("(emulation)" in run.device), title=run.device),
                run.strategy + " (auto)" * (asked == "auto") + ", with a fallback" * bool(run.fallbacks),
                duration(total(run)),
                duration(kernel) if (kernel := run.timings.get("kernel")) else "",
                tag("div.lane", stage_bar(run.timings, longest)),
            ]
            for (backend, asked), run in self._trials.items()
        )
        table = grid(["Backend", "Strategy", "Total", "Kernel", "Stages"], rows, figures=["Total", "Kernel"])
        return [tag("div.card.trials", table, legend_of(self._trials.values())), self._latest]

    def _text(self) -> str:
        return as_text(self.results) if self._trials else "Workbench: nothing has run yet"
