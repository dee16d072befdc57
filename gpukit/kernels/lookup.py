"""Small read-only tables that row expressions consult. They stay in the device's cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.shader.values import Value, constant


def pack(entries: NDArray[Any]) -> tuple[NDArray[np.uint32], int]:
    """An array as the words of a plane, and its bits per entry."""
    is_bits = entries.dtype == bool
    data = np.packbits(entries, bitorder="little") if is_bits else np.ascontiguousarray(entries).view(np.uint8)
    words = np.zeros(len(data) // 4 + 1, np.uint32)
    words.view(np.uint8)[: len(data)] = data
    return words, 1 if is_bits else 8 * entries.itemsize


def search_steps(length: int) -> int:
    """Halvings that search so many entries. Rounded up, so that lists of like length share a kernel."""
    return max(4, -(-(length - 1).bit_length() // 4) * 4)


def last_where(holds: Callable[[Value], Value], last: Value, steps: int) -> Value:
    """Binary search for the last position, up to `last`, at which a condition still holds; else 0."""
    position = constant(0)
    for step in reversed(range(steps)):
        probe = (position + (1 << step)).min(last)
        position = holds(probe).select(probe, position)
    return position
