"""The simulator's memory, which remembers who touched each cell."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.errors import KernelError

_NOBODY, _SEVERAL = 0, -1
# Accesses by two threads race, with no barrier between, unless both read or both are atomic.
_RACES_WITH = {"read": ("write", "atomic"), "write": ("write", "read", "atomic"), "atomic": ("write", "read")}


class CheckedMemory:
    """Cells in `regions` equal parts: one for a buffer, one per workgroup for workgroup memory."""

    def __init__(self, name: str, cells: NDArray[Any], written: NDArray[np.bool_], regions: int = 1) -> None:
        self.name, self.cells, self.length = name, cells, len(cells) // regions
        self._written = written.reshape(len(cells), -1)  # a flag for each word of a cell
        self._visitors: dict[str, NDArray[np.int32]] = {}

    def locate(self, index: NDArray[Any], threads: NDArray[Any], region: NDArray[Any] | int = 0) -> NDArray[Any]:
        if (outside := index >= self.length).any():
            at = outside.argmax()
            raise KernelError(
                f"out of bounds: thread {threads[at]} accessed {self.name}[{index[at]}], which has {self.length} cells"
            )
        return index.astype(np.intp) + region * self.length

    def require_written(self, cells: NDArray[Any], threads: NDArray[Any]) -> None:
        if not (written := self._written[cells]).all():
            at = written.all(axis=1).argmin()
            raise KernelError(f"unwritten memory: thread {threads[at]} read {self._cell(cells[at])}")

    def access(self, kind: str, cells: NDArray[Any], threads: NDArray[Any]) -> None:
        """Note a "read", "write" or "atomic" by each thread. Raise if it is a fault."""
        visitor = threads + 1
        if kind not in self._visitors:
            self._visitors[kind] = np.zeros(len(self.cells), np.int32)
        visitors = self._visitors[kind]
        before = visitors[cells]
        visitors[cells] = visitor
        visitors[cells[(visitors[cells] != visitor) | ((before != _NOBODY) & (before != visitor))]] = _SEVERAL
        for rival in _RACES_WITH[kind]:
            if rival in self._visitors:
                other = self._visitors[rival][cells]
                if (race := (other != _NOBODY) & (other != visitor)).any():
                    at = race.argmax()
                    whose = "another thread" if other[at] == _SEVERAL else f"thread {other[at] - 1}"
                    raise KernelError(
                        f"data race on {self._cell(cells[at])}: the {kind} by thread {threads[at]} "
                        f"and the {rival} by {whose} have no barrier between them"
                    )
        if kind == "write":
            self._written[cells] = True
        else:
            self.require_written(cells, threads)

    def synchronise(self, regions: NDArray[Any]) -> None:
        """A barrier: earlier accesses to these regions can no longer race."""
        for visitors in self._visitors.values():
            visitors.reshape(-1, self.length)[regions] = _NOBODY

    def _cell(self, cell: int) -> str:
        return f"{self.name}[{cell % self.length}]"
