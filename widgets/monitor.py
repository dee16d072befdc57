"""What the devices hold, what has crossed to and from them, and what has run."""

from collections.abc import Iterable

import ipywidgets
import polars as pl

import gpukit as gk
from gpukit.widgets.markup import Content, duration, grid, page, size, tag
from gpukit.widgets.report import legend_of, stage_bar, total
from gpukit.widgets.static import Console, as_text, row

_RUNS_SHOWN = 8


class Monitor(Console):
    """The uploaded tables, the transfer ledger and the recent runs. It keeps no table alive."""

    def __init__(self) -> None:
        narrow = {"width": "auto"}
        self.table = ipywidgets.Dropdown(description="Table", layout=narrow, style={"description_width": "initial"})
        self.free = ipywidgets.Button(description="Free…", layout=narrow)
        self.confirm = ipywidgets.Button(description="Free it", button_style="danger", layout=narrow)
        self.cancel = ipywidgets.Button(description="Keep it", layout=narrow)
        reload = ipywidgets.Button(description="Refresh", layout=narrow)
        self._question, self._shown = ipywidgets.Label(), ipywidgets.HTML()
        self._asking = row(self._question, self.confirm, self.cancel)
        self._doomed: int | None = None
        super().__init__([self._shown, row(reload, self.table, self.free), self._asking])
        reload.on_click(lambda _: self.refresh())
        self.free.on_click(lambda _: self._ask(self.table.value))
        self.confirm.on_click(lambda _: self._answer(is_yes=True))
        self.cancel.on_click(lambda _: self._answer(is_yes=False))
        self.table.observe(lambda _: self._ask(None), "value")
        self.refresh()

    def refresh(self) -> None:
        """Read the figures afresh."""
        tables, chosen = gk.memory().unique("table", maintain_order=True), self.table.value
        self.table.options = [
            (f"{number}: {rows:,} rows on {backend}", number)
            for number, rows, backend in tables.select("table", "rows", "backend").rows()
        ]
        self.table.value = chosen if chosen in tables["table"].to_list() else tables["table"].first()
        self.table.disabled = self.free.disabled = tables.is_empty()
        self._shown.value = page(*self._content())
        self._ask(None)

    def _ask(self, number: int | None) -> None:
        self._doomed, self._asking.layout.display = number, "none" if number is None else "flex"
        if number is not None:
            self._question.value = f"Free table {number}? Queries on it will fail from then on."
            self.cancel.focus()

    def _answer(self, *, is_yes: bool) -> None:
        if is_yes and self._doomed is not None:
            gk.free(self._doomed)
        self.refresh()
        self.table.focus()

    def _content(self) -> list[Content]:
        memory = gk.memory()
        tables = [_table(columns) for columns in memory.partition_by("table")]
        head = tag("div.head", tag("b", "Tables"), tag("span.note", _held(memory) if tables else "none"))
        ledger = tag("div.head", tag("b", "Transfers"), tag("span.note", _ledger()))
        return [tag("div.card.monitor", head, *tables, ledger, tag("b", "Recent runs"), _runs(), legend_of(_recent()))]

    def _text(self) -> str:
        runs = (f"{duration(total(run))} on {run.backend} by {run.strategy}" for run in _recent())
        return "\n".join([as_text(gk.memory().drop("device")), f"Transfers: {_ledger()}", *runs])


def _held(columns: pl.DataFrame) -> str:
    on_device, on_host = columns.select("device_bytes", "host_bytes").sum().row(0)
    return f"{size(on_device)} on the device, {size(on_host)} on the host"


def _table(columns: pl.DataFrame) -> Content:
    number, backend, device, count = columns.select("table", "backend", "device", "rows").row(0)
    summary = tag("summary", tag("b", f"Table {number}"), f": {count:,} rows on {backend}, {device}; {_held(columns)}")
    rows = (
        [*described, size(on_device), size(on_host)]
        for *described, on_device, on_host in columns[
            "column", "dtype", "encoding", "device_bytes", "host_bytes"
        ].rows()
    )
    return tag(
        "details", summary, grid(["Column", "Type", "Encoding", "Device", "Host"], rows, figures=["Device", "Host"])
    )


def _ledger() -> str:
    ledger = gk.transfers()
    return (
        f"{size(ledger.bytes_uploaded)} in {ledger.uploads:,} uploads, "
        f"{size(ledger.bytes_downloaded)} in {ledger.downloads:,} downloads, "
        f"{size(ledger.metadata_bytes)} in {ledger.metadata_reads:,} reads of metadata"
    )


def _recent() -> list[gk.Run]:
    return gk.history()[: -_RUNS_SHOWN - 1 : -1]


def _runs() -> Content:
    if not (runs := _recent()):
        return tag("span.note", "none")
    longest = max(map(total, runs))
    rows: Iterable[list[Content]] = (
        [
            tag("span", run.backend, title=run.device),
            run.strategy,
            f"{run.rows:,}",
            duration(total(run)),
            tag("div.lane", stage_bar(run.timings, longest)),
            "; ".join(run.fallbacks),
        ]
        for run in runs
    )
    return grid(["Backend", "Strategy", "Rows", "Total", "Stages", "Fallbacks"], rows, figures=["Rows", "Total"])
