"""Reuses wgpu's buffers, since a driver takes longer to make a large one than a kernel takes to fill it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from typing import Any
from weakref import ref

from gpukit.backends.buffer import padded


@dataclass(eq=False, slots=True, weakref_slot=True)
class Handle:
    """A buffer's first bytes or, with a `whole`, a part of those. Commands hold it until they are submitted."""

    buffer: Any
    nbytes: int
    offset: int = 0
    whole: "Handle | None" = None
    is_stale: bool = False  # it still has an earlier user's bytes, and must be cleared before its first use


class Pool:
    """A buffer is idle once its handle is gone. Those taken longest ago leave the pool first, idle or not."""

    def __init__(self, create: Callable[[int], Any], most_bytes: int) -> None:
        self._create, self._most_bytes, self._lock = create, most_bytes, Lock()
        self._buffers: dict[ref[Handle], Any] = {}
        # By size. No Python runs when a handle dies, since Ctrl-C would be lost in it.
        self._idle: defaultdict[int, set[ref[Handle]]] = defaultdict(set)
        self.nbytes = 0

    def take(self, nbytes: int, *, zeroed: bool = False) -> Handle:
        nbytes = padded(nbytes)
        size = padded(nbytes, 1 << max(8, nbytes.bit_length() - 4))  # at most an eighth more
        if 2 * size > self._most_bytes:
            return Handle(self._create(nbytes), nbytes)
        with self._lock:
            idle = self._idle[size]
            reused = self._remove(idle.pop()) if idle else None
        if reused is None or reused.map_state != "unmapped":  # as Ctrl-C may leave it
            handle = Handle(self._create(size), nbytes)
        else:
            handle = Handle(reused, nbytes, is_stale=zeroed)
        with self._lock:
            self._buffers[ref(handle, idle.add)] = handle.buffer
            self.nbytes += size
        self.trim(self._most_bytes)
        return handle

    def _remove(self, key: ref[Handle]) -> Any:
        """None if its handle died just as it left the pool."""
        if (buffer := self._buffers.pop(key, None)) is not None:
            self._idle[buffer.size].discard(key)
            self.nbytes -= buffer.size
        return buffer

    def trim(self, most_bytes: int = 0) -> None:
        with self._lock:
            while self._buffers and self.nbytes > most_bytes:
                self._remove(next(iter(self._buffers)))
            if not self._buffers:  # Ctrl-C may have left the count too high
                self.nbytes = 0
