"""The run panel as a widget, to place among others."""

import ipywidgets

import gpukit as gk
from gpukit.widgets.markup import Content, page
from gpukit.widgets.report import Report
from gpukit.widgets.static import Static


class RunPanel(Static, ipywidgets.HTML):
    """Where and how a query ran. It takes a `Run` or what `gk.compare` gave; by default, the last run."""

    def __init__(self, subject: gk.Run | gk.Comparison | None = None) -> None:
        if subject is None and (subject := gk.last_run()) is None:
            raise ValueError("no query has run yet, so there is no run to show")
        if not isinstance(subject, gk.Run | gk.Comparison):
            raise TypeError(f"RunPanel takes a Run or a Comparison, not {type(subject).__name__}")
        # A Comparison holds its answer, which a panel must not keep alive.
        report = Report(subject)
        self._card, self._lines = report.content(), repr(report)
        super().__init__(page(self._card))

    def _content(self) -> list[Content]:
        return [self._card]

    def _text(self) -> str:
        return self._lines
