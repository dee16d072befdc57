"""The simulator's memory, which remembers who touched each cell."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.errors import KernelError
from gpukit.shader.ir import Memory

# Accesses by two threads race, with no barrier between, unless both read or both are atomic.
_RACES_WITH = {"read": ("write", "atomic"), "write": ("write", "read", "atomic"), "atomic": ("write", "read")}


class _Visits:
    """For each cell, the latest access of one kind and the latest by any other thread.

    Two are enough: whichever thread comes next, one of them is not its own. Each is a mark: the
    thread's number plus one and, in a second word if the kernel is a user's, that of its source line.
    """

    def __init__(self, cells: int, dtype: np.dtype[Any]) -> None:
        self.latest, self.other = np.zeros(cells, dtype), np.zeros(cells, dtype)

    def note(self, cells: NDArray[Any], marks: NDArray[Any]) -> None:
        before = self.latest[cells]
        self.latest[cells] = marks
        now = _thread(self.latest[cells])
        for visits in (before, marks) if before.any() else (marks,):
            displaced = ((visits != 0) & (_thread(visits) != now)).nonzero()
            self.other[cells[displaced]] = visits[displaced]

    def rivals(self, cells: NDArray[Any], marks: NDArray[Any]) -> NDArray[Any]:
        """For each access, the mark of one by another thread, or zero."""
        found: NDArray[Any] = self.latest[cells]
        own = (_thread(found) == _thread(marks)).nonzero()
        found[own] = self.other[cells[own]]
        return found


def _thread(marks: Any) -> Any:
    return marks.astype(np.int32, copy=False)


class CheckedMemory:
    """Cells in `regions` equal parts: one for a buffer, one per workgroup for workgroup memory."""

    def __init__(self, memory: Memory, cells: NDArray[Any], written: NDArray[np.bool_], regions: int = 1) -> None:
        self.name, self.cells, self.length = memory.label or memory.name, cells, len(cells) // regions
        self._is_shared = memory.length is not None
        self._written = written.reshape(len(cells), -1)  # a flag for each word of a cell
        self._visits: dict[str, _Visits] = {}
        self._origins: dict[str, int] = {}

    def locate(self, index: NDArray[Any], threads: NDArray[Any], region: NDArray[Any] | int = 0) -> NDArray[Any]:
        if (outside := index >= self.length).any():
            at = outside.argmax()
            raise KernelError(
                f"out of bounds: thread {threads[at]} accessed {self.name}[{index[at]}], which has {self.length} cells"
            )
        return index.astype(np.intp) + region * self.length

    def require_written(self, cells: NDArray[Any], threads: NDArray[Any], origin: str = "") -> None:
        if not (written := self._written[cells]).all():
            at, where = written.all(axis=1).argmin(), origin and f"\n  {origin}"
            raise KernelError(f"unwritten memory: thread {threads[at]} read {self._cell(cells[at])}{where}")

    def access(self, kind: str, cells: NDArray[Any], threads: NDArray[Any], origin: str) -> None:
        """Note a "read", "write" or "atomic" by each thread. Raise if it is a fault."""
        line = self._origins.setdefault(origin, len(self._origins))
        marks = threads + (np.int64(line << 32 | 1) if origin else 1)
        if kind not in self._visits:
            self._visits[kind] = _Visits(len(self.cells), marks.dtype)
        self._visits[kind].note(cells, marks)
        for rival in _RACES_WITH[kind]:
            if rival in self._visits and (others := self._visits[rival].rivals(cells, marks)).any():
                at = (others != 0).argmax()
                raise KernelError(self._race(cells[at], (kind, marks[at]), (rival, others[at])))
        if kind == "write":
            self._written[cells] = True
        else:
            self.require_written(cells, threads, origin)

    def synchronise(self, regions: NDArray[Any]) -> None:
        """A barrier: earlier accesses to these regions can no longer race."""
        if len(regions) * self.length == len(self.cells):
            self._visits.clear()
        for visits in self._visits.values():
            for marks in (visits.latest, visits.other):
                marks.reshape(-1, self.length)[regions] = 0

    def _race(self, cell: int, *accesses: tuple[str, Any]) -> str:
        origins = list(self._origins)
        parties = {f"the {kind} by thread {_thread(mark) - 1}": origins[int(mark) >> 32] for kind, mark in accesses}
        why = "have no barrier between them" if self._is_shared else "are unordered (barriers order workgroup memory)"
        lines = "".join(f"\n  {party} is at {origin}" for party, origin in parties.items() if origin)
        return f"data race on {self._cell(cell)}: {' and '.join(parties)} {why}{lines}"

    def _cell(self, cell: int) -> str:
        return f"{self.name}[{cell % self.length}]"
