"""Bytes that a kernel can bind."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Bytes = NDArray[np.uint8]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Buffer:
    """Device memory, which goes with its last reference.

    It has no handle while it is spilled to the `host`, or if it is a window of a `whole`.
    """

    handle: Any
    nbytes: int
    whole: Buffer | None = None
    offset: int = 0
    host: Bytes | None = None
    owner: object = None  # who may spill it
    used_at: float = inf

    def window(self, offset: int, nbytes: int) -> Buffer:
        """Some of its bytes. To be bound, they must start at a multiple of 256."""
        return Buffer(None, nbytes, self.whole or self, self.offset + offset)


def padded(nbytes: int, multiple: int = 16) -> int:
    """Allocations hold whole 16-byte vectors, and at least one."""
    return max(multiple, nbytes + -nbytes % multiple)
