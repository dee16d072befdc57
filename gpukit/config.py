"""Process-wide settings. They are not per thread, since Polars calls gpukit from its own."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from types import EllipsisType
from typing import Any, Protocol, Self, runtime_checkable

BACKENDS = ("auto", "cuda", "wgpu", "simulator", "cpu")
STRATEGIES = ("auto", "single_pass", "multi_pass", "histogram", "hash", "sort")


@runtime_checkable
class Listed(Protocol):
    """An entry of `gpukit.devices()`."""

    @property
    def backend(self) -> str: ...

    @property
    def index(self) -> int: ...


@dataclass(frozen=True)
class Settings:
    backend: str | None = None
    strategy: str = "auto"
    strict: bool = False
    memory_limit: int | None = None
    devices: str | tuple[Listed, ...] | None = None


_settings = Settings()
# Each is called with the memory limit when that changes.
limit_watchers: list[Callable[[int], None]] = []


def _adopt(new: Settings) -> None:
    global _settings
    old, _settings = _settings, new
    if new.memory_limit is not None and new.memory_limit != old.memory_limit:
        for watcher in limit_watchers:
            watcher(new.memory_limit)


def settings() -> Settings:
    return _settings


def requested_backend() -> str:
    """The configured backend, else `GPUKIT_BACKEND`, else "auto"."""
    return _settings.backend or _one_of("GPUKIT_BACKEND", os.environ.get("GPUKIT_BACKEND") or "auto", BACKENDS)


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def _byte_count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"memory_limit must be a number of bytes or None, not {value!r}")
    if not 1 <= float(value) < float("inf"):
        raise ValueError(f"memory_limit must be a positive number of bytes, or None for no limit, not {value!r}")
    return int(float(value))


def _devices(value: Any) -> str | tuple[Listed, ...]:
    if isinstance(value, str):
        return _one_of("devices", value, ("all",))
    entries = tuple(value) if isinstance(value, Iterable) else (value,)
    if strangers := [each for each in entries if not isinstance(each, Listed)]:
        raise TypeError(f'devices must be "all", entries of gpukit.devices() or None, not {strangers[0]!r}')
    if not entries:
        raise ValueError("devices must name at least one device")
    return entries


class Config:
    """Change gpukit's settings: a call sets them, a `with` block restores them on exit.

    Args:
        backend: Where later uploads go: "auto", "cuda", "wgpu", "simulator" or "cpu".
            The default is the environment variable `GPUKIT_BACKEND`, else "auto".
        strategy: How to aggregate: "auto", "single_pass", "multi_pass", "histogram", "hash" or "sort".
            A strategy that cannot apply to a query raises `UnsupportedError`.
        strict: Raise `UnsupportedError` where a query would hand its rows to Polars.
        memory_limit: The most bytes that gpukit holds on each device, or `None` for no limit. What
            does not fit moves to host memory, and queries stream it from there.
        devices: The devices over which later uploads are spread: "all" GPUs, some entries of
            `gpukit.devices()`, or `None` for just the backend's. An entry may be named several times.

    A setting that is left out keeps its value, except that a `backend` alone replaces the `devices`.
    """

    def __init__(
        self,
        *,
        backend: str | None = None,
        strategy: str | None = None,
        strict: bool | None = None,
        memory_limit: float | EllipsisType | None = ...,
        devices: str | Iterable[Listed] | EllipsisType | None = ...,
    ) -> None:
        self._changes: dict[str, Any] = {}
        if backend is not None:
            self._changes["backend"] = _one_of("backend", backend, BACKENDS)
        if strategy is not None:
            self._changes["strategy"] = _one_of("strategy", strategy, STRATEGIES)
        if strict is not None:
            if not isinstance(strict, bool):
                raise TypeError(f"strict must be True or False, not {strict!r}")
            self._changes["strict"] = strict
        if memory_limit is not ...:
            self._changes["memory_limit"] = None if memory_limit is None else _byte_count(memory_limit)
        if devices is not ...:
            self._changes["devices"] = None if devices is None else _devices(devices)
        # What each open block restores. The first began with this call.
        self._before, self._was_entered = [_settings], False
        self._apply()

    def _apply(self) -> None:
        global _settings
        before = _settings
        try:
            kept = replace(before, devices=None) if "backend" in self._changes else before
            _adopt(replace(kept, **self._changes))
        except BaseException:  # spilling was interrupted, and no block will restore the settings
            _settings = before
            raise

    def __enter__(self) -> Self:
        before = _settings
        self._apply()
        if self._was_entered:
            self._before.append(before)
        self._was_entered = True
        return self

    def __exit__(self, *_: object) -> None:
        _adopt(self._before.pop())

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self._changes.items())})"
