"""States on the host, after a reduction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.kernels.states import State


class Totals:
    """For each state, a row of cells for each group."""

    def __init__(self, bins: NDArray[Any], cells: Mapping[State, NDArray[Any]]) -> None:
        self.bins, self.cells = bins, cells

    def __getitem__(self, state: State) -> NDArray[Any]:
        """The lowest 64 bits of a state, for each group."""
        cells = self.cells[state]
        return cells[:, 0] if cells.shape[1] == 1 else cells[:, :2].view(np.uint64)[:, 0]

    def is_everywhere(self, state: State) -> bool:
        """Whether it is above zero in every group."""
        return bool(np.count_nonzero(self[state]) == len(self.bins))

    def exact(self, state: State) -> NDArray[np.object_]:
        """An unsigned sum of any size, as Python integers."""
        cells = self.cells[state].astype(object)
        total: NDArray[np.object_] = sum(cells[:, word] << 32 * word for word in range(cells.shape[1]))  # type: ignore[assignment]
        return total

    def take(self, groups: NDArray[Any]) -> "Totals":
        return Totals(self.bins[groups], {state: cells[groups] for state, cells in self.cells.items()})

    def merged(self) -> "Totals":
        """All groups as one."""
        cells = {}
        for state, words in self.cells.items():
            if state.op == "add":
                cells[state] = as_cells(
                    sum(int(limb) << 32 * at for at, limb in enumerate(words.sum(0, np.uint64))), state
                )
            else:
                cells[state] = {"max": np.maximum, "or": np.bitwise_or}[state.op].reduce(
                    words, keepdims=True, initial=0
                )
        return Totals(np.zeros(1, np.uint32), cells)


def as_cells(total: int, state: State) -> NDArray[np.uint32]:
    return np.array([[total >> 32 * word & 0xFFFFFFFF for word in range(state.cells())]], np.uint32)
