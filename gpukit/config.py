"""Process-wide settings. They are not per thread, since Polars calls gpukit from its own."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

BACKENDS = ("auto", "cuda", "wgpu", "simulator", "cpu")
STRATEGIES = ("auto", "single_pass", "multi_pass", "histogram", "hash", "sort")


@dataclass(frozen=True)
class Settings:
    backend: str | None = None
    strategy: str = "auto"
    strict: bool = False


_settings = Settings()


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


class Config:
    """Change gpukit's settings: a call sets them, a `with` block restores them on exit.

    Args:
        backend: Where later uploads go: "auto", "cuda", "wgpu", "simulator" or "cpu".
            The default is the environment variable `GPUKIT_BACKEND`, else "auto".
        strategy: How to aggregate: "auto", "single_pass", "multi_pass" or "histogram".
            A strategy that cannot apply to a query raises `UnsupportedError`.
        strict: Raise `UnsupportedError` where a query would hand its rows to Polars.

    A setting that is left out keeps its value.
    """

    def __init__(self, *, backend: str | None = None, strategy: str | None = None, strict: bool | None = None) -> None:
        global _settings
        self._changes: dict[str, Any] = {}
        if backend is not None:
            self._changes["backend"] = _one_of("backend", backend, BACKENDS)
        if strategy is not None:
            self._changes["strategy"] = _one_of("strategy", strategy, STRATEGIES)
        if strict is not None:
            if not isinstance(strict, bool):
                raise TypeError(f"strict must be True or False, not {strict!r}")
            self._changes["strict"] = strict
        # What each open block restores. The first began with this call.
        self._before, self._was_entered = [_settings], False
        _settings = replace(_settings, **self._changes)

    def __enter__(self) -> Self:
        global _settings
        if self._was_entered:
            self._before.append(_settings)
        self._was_entered = True
        _settings = replace(_settings, **self._changes)
        return self

    def __exit__(self, *_: object) -> None:
        global _settings
        _settings = self._before.pop()

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self._changes.items())})"
