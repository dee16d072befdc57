"""Keeps a device's buffers within the memory limit, by moving the least recently used to the host.

A table's planes never change, so any thread may move them. Scratch memory is moved only by the
queue that took it, which alone knows what it has yet to write. Nothing else moves.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import count
from math import inf
from threading import RLock
from typing import TYPE_CHECKING, Any
from weakref import ref

from gpukit.backends import ledger
from gpukit.backends.buffer import Buffer, Bytes, padded
from gpukit.config import settings
from gpukit.errors import DeviceMemoryError
from gpukit.run import Recorder

if TYPE_CHECKING:
    from gpukit.backends.device import Device, Queue

# Gives the backend's handle to so many bytes, or raises `DeviceMemoryError`.
type Allocator = Callable[[int], Any]

_SHARED = object()
# Shares of the budget. Planes come back only up to the first, so that two morsels and some scratch still fit.
_RESIDENT_SHARE, _PIECE_SHARE = 3 / 4, 1 / 10
# Bytes that move at once: few enough that Ctrl-C is heard in between.
_BLOCK_BYTES = 32 << 20


class Memory:
    def __init__(self, device: Device) -> None:
        self._device, self._clock, self._lock = device, count(), RLock()
        # The device bytes of each buffer. No Python runs when one dies, since Ctrl-C would be lost in it.
        self._held: dict[ref[Buffer], int] = {}
        self._forget = self._held.pop
        # Under a limit, queries and uploads hold this, since none can move another's scratch memory.
        self.turn = RLock()

    @property
    def used(self) -> int:
        return sum(self._held.copy().values())

    def buffers(self) -> list[Buffer]:
        return [buffer for each in self._held.copy() if (buffer := each()) is not None]

    def piece_bytes(self) -> float:
        """The size of the pieces in which work should be done. It is infinite if nothing bounds it."""
        return self._budget() * _PIECE_SHARE

    def room(self) -> float:
        """The bytes that may yet be taken. It is infinite if nothing bounds them."""
        return self._budget() - self.used

    def _budget(self) -> float:
        limit = settings().memory_limit
        return min(self.used + self._device.free_bytes(), inf if limit is None else limit)

    def take(
        self, allocator: Allocator, nbytes: int, queue: Queue | None = None, keep: Collection[Buffer] = ()
    ) -> Buffer:
        """Allocate, making room if need be. That moves none of `keep`, but may move the queue's other scratch."""
        if (limit := settings().memory_limit) is None:
            try:
                return self._enter(allocator, nbytes)
            except DeviceMemoryError:
                pass
        size = padded(nbytes)
        with self._lock:
            if limit is not None and not self._make_room(self.used + size - limit, queue, keep):
                raise DeviceMemoryError(f"memory_limit={limit:,} leaves no room for {nbytes:,} bytes")
            while True:
                try:
                    return self._enter(allocator, nbytes)
                except DeviceMemoryError:
                    is_possible = size <= self._device.capabilities.max_binding_bytes
                    if not (is_possible and self._make_room(max(1, size - self._device.free_bytes()), queue, keep)):
                        raise

    def _enter(self, allocator: Allocator, nbytes: int) -> Buffer:
        buffer = Buffer(allocator(nbytes), nbytes)
        self._held[ref(buffer, self._forget)] = padded(nbytes)
        return buffer

    def _movable(self, queue: Queue | None = None, keep: Collection[Buffer] = ()) -> list[Buffer]:
        """Least recently used first."""
        owners = (_SHARED,) if queue is None else (_SHARED, queue.identity)
        found = (each for each in self.buffers() if each.handle is not None and each.owner in owners)
        return sorted((each for each in found if each not in keep), key=lambda buffer: buffer.used_at)

    def _make_room(self, nbytes: float, queue: Queue | None, keep: Collection[Buffer]) -> bool:
        return nbytes <= 0 or self._spill_some(self._movable(queue, keep), nbytes, queue)

    def _spill_some(self, candidates: Iterable[Buffer], nbytes: float, queue: Queue | None = None) -> bool:
        """Move the first buffers, until so many bytes are free. If they do not suffice, none moves."""
        chosen = []
        for buffer in candidates:
            if nbytes > 0:
                chosen.append(buffer)
                nbytes -= padded(buffer.nbytes)
        for buffer in chosen if nbytes <= 0 else ():
            self._spill(buffer, queue or self._device.queue(Recorder()))
        return nbytes <= 0

    def _spill(self, buffer: Buffer, queue: Queue) -> None:
        host = self._device.spill_space(padded(buffer.nbytes, 4))
        for start in range(0, len(host), _BLOCK_BYTES):
            block = host[start : start + _BLOCK_BYTES]
            block[:] = queue.fetch(buffer.window(start, len(block)))
        buffer.host = host
        buffer.handle, self._held[ref(buffer)] = None, 0

    def restore(self, buffer: Buffer, queue: Queue, keep: Collection[Buffer] = ()) -> None:
        """Bring a buffer back to the device."""
        with self._lock:
            if buffer.handle is None and (host := buffer.host) is not None:
                fresh = self.take(self._device.reserve, buffer.nbytes, queue, keep)
                for start in range(0, len(host), _BLOCK_BYTES):
                    queue.send(fresh, start, host[start : start + _BLOCK_BYTES])
                buffer.handle, self._held[ref(buffer, self._forget)] = fresh.handle, padded(buffer.nbytes)
                buffer.host = None

    def share(self, planes: Iterable[Buffer]) -> None:
        """Let any thread move these buffers. What writes them must have been submitted."""
        now = next(self._clock)
        for plane in planes:
            if plane.owner is not _SHARED:
                plane.owner, plane.used_at = _SHARED, now

    def use(self, planes: Sequence[Buffer], queue: Queue) -> bool:
        """Note that a query reads these planes, and bring back those that deserve it. True if all are here."""
        now, away = next(self._clock), []
        for plane in planes:
            if plane.handle is None:
                away.append((plane, plane.used_at))
            plane.used_at = now
        if not away:
            return True
        with self._lock, suppress(DeviceMemoryError):
            self._bring_back(away, queue)
        return all(plane.handle is not None for plane in planes)

    def _bring_back(self, away: list[tuple[Buffer, float]], queue: Queue) -> None:
        """A plane displaces only those that were idle since its last use, so two queries in turn swap nothing."""
        most, used = self._budget() * _RESIDENT_SHARE, self.used
        others = [] if ledger.is_guarded() else self._movable()
        for plane, before in away:
            idle = (each for each in others if each.used_at < before and each.handle is not None)
            if not self._spill_some(idle, used + padded(plane.nbytes) - most, queue):
                return
            self.restore(plane, queue, keep=others)
            used = self.used

    def enforce(self, limit: int) -> None:
        """Get under a new limit, as far as planes can move."""
        self._device.trim()
        with self._lock:
            planes = [] if ledger.is_guarded() else self._movable()
            self._spill_some(planes, min(self.used - limit, sum(padded(each.nbytes) for each in planes)))

    def handles(self, buffers: Sequence[Buffer], queue: Queue, morsels: dict[int, Buffer]) -> list[Any]:
        """What a kernel binds for some buffers, of which not all are whole and on the device.

        A window of a plane on the host is copied to the morsel of its position. Any other buffer comes back.
        """
        with self._lock:
            for buffer in buffers:
                self.restore(buffer, queue, buffers)
            streamed: dict[int, Buffer] = {}
            # Making room for one morsel may move the plane behind another window.
            while away := [
                (at, each)
                for at, each in enumerate(buffers)
                if each.whole is not None and each.whole.handle is None and at not in streamed
            ]:
                for at, window in away:
                    if at not in morsels or morsels[at].nbytes < window.nbytes:
                        morsels.pop(at, None)
                        morsels[at] = self.take(self._device.reserve, window.nbytes, queue, buffers)
                    streamed[at] = morsels[at]
            queue.stream([(morsel, self.on_host(buffers[at], queue)) for at, morsel in streamed.items()])
            return [self._handle(streamed.get(at, each)) for at, each in enumerate(buffers)]

    def _handle(self, buffer: Buffer) -> Any:
        whole = buffer.whole
        return buffer.handle if whole is None else self._device.view(whole.handle, buffer.offset, buffer.nbytes)

    def on_host(self, buffer: Buffer, queue: Queue) -> Bytes:
        """The bytes of a buffer, wherever it is. They must not be changed."""
        with self._lock:
            host = (buffer.whole or buffer).host
            return queue.fetch(buffer) if host is None else host[buffer.offset : buffer.offset + buffer.nbytes]
