"""Polars queries and sparse products on the GPU.

table = gpukit.upload(frame)
table.group_by("zone").agg(pl.col("tip").mean()).collect()
gpukit.last_run()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpukit.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module 'gpukit' has no attribute {name!r}")
        public = import_module("gpukit.public")
        globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'gpukit' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "load_ipython_extension"]


def load_ipython_extension(ipython: Any) -> None:
    """What `%load_ext gpukit` calls, to register `%gpuagg`."""
    from gpukit.widgets.magic import register

    register(ipython)
