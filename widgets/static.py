"""What a widget leaves in a saved notebook."""

from typing import Any

import ipywidgets

from gpukit.widgets.markup import Content, page


class Static(ipywidgets.Widget):
    """A widget that is also displayed as HTML and as text, for readers who have no kernel."""

    def _content(self) -> list[Content]:
        raise NotImplementedError

    def _text(self) -> str:
        raise NotImplementedError

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        live = super()._repr_mimebundle_(**options)
        live = live[0] if isinstance(live, tuple) else live
        return {**live, "text/html": page(*self._content()), "text/plain": self._text()}
