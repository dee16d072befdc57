"""gpukit in Jupyter: the `%gpuagg` magic, and widgets that show and explore what runs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpukit.widgets.explorer import Explorer
    from gpukit.widgets.monitor import Monitor
    from gpukit.widgets.panel import RunPanel
    from gpukit.widgets.workbench import Workbench

__all__ = ["Explorer", "Monitor", "RunPanel", "Workbench"]
_MODULES = {"Explorer": "explorer", "Monitor": "monitor", "RunPanel": "panel", "Workbench": "workbench"}


def __getattr__(name: str) -> object:
    """Widgets are imported on first use, so that the magic works in an IPython that has no ipywidgets."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("anywidget", "ipywidgets", "traitlets"):
            raise
        raise ImportError(f"{name} needs {error.name}; install gpukit's `lab` extra") from error


def __dir__() -> list[str]:
    return __all__
