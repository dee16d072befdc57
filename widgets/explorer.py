"""Linked charts over a table. Every brush scans the table again: there is no index."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_
from time import perf_counter
from typing import Any

import anywidget
import numpy as np
import polars as pl
import traitlets

import gpukit as gk
from gpukit.widgets import axes, placement
from gpukit.widgets.axes import Axis, Brush, Intervals
from gpukit.widgets.markup import STYLE, Content, asset, duration, tag
from gpukit.widgets.spelling import unknown
from gpukit.widgets.static import Static

_DEFAULT_VIEWS = 6
_BINS = range(2, 257)
_BLOCKS = " ▁▂▃▄▅▆▇█"


class Explorer(Static, anywidget.AnyWidget):
    """Histograms and bar charts, in which brushing one filters the others.

    Args:
        table: An uploaded table or a query on one. Of any other frame, the charted columns are uploaded.
        columns: The numbers, dates and categories to chart. By default, the first six that there are.
        density: Two columns of numbers or dates, to show against each other as well.
        bins: The most bins of a histogram. Their edges are round, so there may be fewer.
        ranges: `(low, high)` for columns whose outliers would squash the chart. The end bins take the rest.

    To follow the selection, observe the trait `result`.
    """

    _esm = asset("explorer.js")
    _css = STYLE

    views = traitlets.Dict(read_only=True).tag(sync=True)
    # For each chart, the bins that are brushed, or None.
    brushes: traitlets.List[list[int] | None] = traitlets.List().tag(sync=True)
    result = traitlets.Dict(read_only=True).tag(sync=True)

    def __init__(
        self,
        table: Any,
        columns: Sequence[str] | None = None,
        *,
        density: tuple[str, str] | None = None,
        bins: int = 64,
        ranges: Mapping[str, tuple[Any, Any]] | None = None,
    ) -> None:
        frame = placement.as_lazy(table, "Explorer")
        names = _charted(frame.collect_schema(), columns, density)
        if not isinstance(bins, int) or bins not in _BINS:
            raise ValueError(f"bins must be a whole number from {_BINS[0]} to {_BINS[-1]}, not {bins!r}")
        for name in ranges or ():
            if name not in names:
                raise ValueError(f"in ranges: {unknown('chart', name, names)}")
        if not placement.backends_of(frame):
            frame = gk.upload(frame.select(map(axes.column, names)))
        self._table: pl.LazyFrame | None = frame
        self._axes = axes.survey(frame, names, ranges or {}, bins)
        self._density = [names.index(name) for name in density or ()]
        for at in self._density:
            if not isinstance(self._axes[at], Intervals):
                raise TypeError(f"density takes numbers or dates, and {names[at]!r} is a category")
        first = self._measure([None] * len(names))
        super().__init__(brushes=[None] * len(names))
        charts = [axis.spec() for axis in self._axes]
        self.set_trait("views", {"charts": charts, "density": self._density, "rows": first["selected"]})
        self.set_trait("result", first)
        self.observe(self._update, "brushes")

    def brush(self, column: str, values: Any) -> None:
        """Select `(low, high)` of numbers or dates, a list of categories, or with `None` everything.

        A range leaves `high` out, may have `None` for either end, and is widened to whole bins.
        """
        at, brushes = self._position(column), list(self.brushes)
        brushes[at] = None if values is None else self._axes[at].brush(values) or None
        self.brushes = brushes

    def clear(self) -> None:
        """Remove every brush."""
        self.brushes = [None] * len(self._axes)

    @property
    def selection(self) -> pl.Expr:
        """True of the selected rows: `table.filter(explorer.selection)`."""
        conditions = [axis.condition(brush) for axis, brush in zip(self._axes, self.brushes, strict=True) if brush]
        return reduce(and_, conditions) if conditions else pl.lit(True)

    @property
    def count(self) -> int:
        """How many rows are selected."""
        return int(self._latest("selected"))

    @property
    def seconds(self) -> float:
        """How long the last update took, from the brush to the new bins."""
        return float(self._latest("seconds"))

    def counts(self, column: str) -> pl.DataFrame:
        """A chart's bars, as `bin` and `count`: the rows that the other charts' brushes keep."""
        at = self._position(column)
        bars = {"bin": self._axes[at].labels, "count": self._latest("counts")[at][:-1]}
        return pl.DataFrame(bars, {"bin": pl.String, "count": pl.Int64})

    def close(self) -> None:
        """Remove the widget and drop its reference to the table."""
        self._table = None
        super().close()

    def _latest(self, figure: str) -> Any:
        if error := self.result.get("error"):
            raise gk.GpukitError(f"the Explorer could not update: {error}")
        return self.result[figure]

    def _position(self, column: str) -> int:
        names = [axis.name for axis in self._axes]
        if column not in names:
            raise ValueError(unknown("chart", column, names))
        return names.index(column)

    @traitlets.validate("brushes")
    def _checked(self, proposal: Any) -> Any:
        if len(proposal.value) != len(self._axes):
            raise ValueError(f"brushes needs an entry for each of the {len(self._axes)} charts")
        for axis, brush in zip(self._axes, proposal.value, strict=True):
            if brush is not None:
                axis.check(brush)
        return proposal.value

    def _update(self, _change: object) -> None:
        try:
            self.set_trait("result", self._measure(self.brushes))
        except Exception as error:  # a drag has no cell in which to show a traceback
            self.set_trait("result", {**self.result, "error": str(error)})
            raise

    def _measure(self, brushes: Sequence[Brush | None]) -> dict[str, Any]:
        """Each view counts the rows that the brushes outside it keep."""
        if (table := self._table) is None:
            raise ValueError("this Explorer is closed")
        start = perf_counter()
        keeps = [axis.keeps(brush) for axis, brush in zip(self._axes, brushes, strict=True)]
        views = [[at] for at in range(len(keeps))] + [self._density] * bool(self._density)

        def query(view: list[int]) -> pl.LazyFrame:
            others = [keep for at, keep in enumerate(keeps) if at not in view]
            keys = (self._axes[at].bin.alias(f"bin{at}") for at in view)
            return (table.filter(others) if others else table).group_by(keys).len()

        answers = zip(views, pl.collect_all(map(query, views)), strict=True)
        counts = [_dense(answer, [self._axes[at] for at in view]) for view, answer in answers]
        run = gk.last_run()
        return {
            "counts": [each.tolist() for each in counts[: len(keeps)]],
            "density": counts[-1][:-1, :-1].tolist() if self._density else [],
            "selected": int(counts[0][brushes[0] or slice(None)].sum()),
            "device": f"{run.backend}: {run.device}" if run else "",
            "fallbacks": list(run.fallbacks) if run else [],
            "seconds": perf_counter() - start,
        }

    def _summary(self) -> str:
        result, rows = self.result, self.views["rows"]
        return (
            f"{result['selected']:,} of {rows:,} rows selected, in {duration(result['seconds'])} on {result['device']}"
        )

    def _heights(self) -> list[tuple[Axis, list[float]]]:
        bars = [counts[:-1] for counts in self.result["counts"]]
        shares = [[count / max(1, *counts) for count in counts] for counts in bars]
        return list(zip(self._axes, shares, strict=True))

    def _text(self) -> str:
        lines = (
            f"{axis.name}  {''.join(_BLOCKS[int(np.ceil(8 * share))] for share in shares)}"
            for axis, shares in self._heights()
        )
        return "\n".join([self._summary(), *lines])

    def _content(self) -> list[Content]:
        def chart(axis: Axis, shares: list[float]) -> Content:
            bars = (
                tag("span", title=label, style=f"height:{share:.1%}")
                for label, share in zip(axis.labels, shares, strict=True)
            )
            ends = (tag("span", label) for label in axis.labels[:1] + axis.labels[1:][-1:])
            return tag("div.chart", tag("b", axis.name), tag("div.columns", *bars), tag("div.ends", *ends))

        charts = (chart(*each) for each in self._heights())
        return [tag("div.card", tag("div.head", self._summary()), tag("div.charts", *charts))]


def _dense(answer: pl.DataFrame, keys: Sequence[Axis]) -> np.ndarray[Any, np.dtype[np.int64]]:
    counts = np.zeros([len(axis.labels) + 1 for axis in keys], np.int64)
    *bins, lengths = (series.to_numpy() for series in answer.iter_columns())
    counts[tuple(bins)] = lengths
    return counts


def _charted(schema: pl.Schema, columns: Sequence[str] | None, density: Sequence[str] | None) -> list[str]:
    """The density view's columns get histograms too, which is how a keyboard brushes it."""
    if density is not None and (isinstance(density, str) or len(density) != 2 or density[0] == density[1]):
        raise ValueError(f"density takes two different columns, not {density!r}")
    if columns is None:
        columns = [name for name, dtype in schema.items() if axes.can_chart(dtype)][:_DEFAULT_VIEWS]
    names = [*([columns] if isinstance(columns, str) else columns), *(density or ())]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"Explorer takes the names of columns, not {type(name).__name__}")
        if name not in schema:
            raise ValueError(unknown("column", name, schema))
        if not axes.can_chart(schema[name]):
            raise TypeError(f"{name!r} is {schema[name]}; Explorer charts numbers, dates, datetimes and categories")
    if not names:
        raise ValueError("Explorer needs a column of numbers, dates or categories to chart")
    return list(dict.fromkeys(names))
