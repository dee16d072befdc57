"""What a widget leaves in a saved notebook."""

from typing import Any

import ipywidgets
import polars as pl

from gpukit.widgets.markup import Content, page


class Static(ipywidgets.Widget):
    """A widget that is also displayed as HTML and as text, for readers who have no kernel."""

    def _content(self) -> list[Content]:
        raise NotImplementedError

    def _text(self) -> str:
        raise NotImplementedError

    def _repr_mimebundle_(self, **options: Any) -> Any:
        live = super()._repr_mimebundle_(**options)
        live = live[0] if isinstance(live, tuple) else live
        return {**live, "text/html": page(*self._content()), "text/plain": self._text()}


class Console(Static, ipywidgets.VBox):
    """A box that owns the widgets in it."""

    def close(self) -> None:
        """Remove the widget, and all its parts."""
        for part in self.children:
            _close(part)
        super().close()


def _close(part: ipywidgets.Widget) -> None:
    for each in (*getattr(part, "children", ()), getattr(part, "layout", None), getattr(part, "style", None)):
        if each is not None:
            _close(each)
    part.close()


def row(*parts: ipywidgets.Widget) -> ipywidgets.HBox:
    return ipywidgets.HBox(parts, layout={"flex_flow": "row wrap", "align_items": "center"})


def as_text(frame: pl.DataFrame) -> str:
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_hide_dataframe_shape=True, tbl_hide_column_data_types=True):
        return str(frame)
