"""Chooses the fixed-point window of each float sum.

One window for all groups, placed by the bounds of the expression, nearly always holds every value
well enough, and the kernel tells when it did not. Then a pass finds each group's largest
exponent, and another sums each group in its own window. Either way the bits never vary.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.kernels import floats
from gpukit.kernels.states import State
from gpukit.kernels.totals import Totals
from gpukit.query.aggregates import Accumulator, Numbers
from gpukit.query.terms import Term
from gpukit.shader.types import U32
from gpukit.shader.values import Value, read

# The top of the window when nothing bounds the values. Those from 1e-3 up then fit whole.
_UNBOUNDED = 2.0**32


class WindowMissedError(Exception):
    """The shared window was too high or too low for some group."""


def in_shared_window(states: Accumulator, term: Term, when: Value) -> Numbers:
    largest = max(-term.low, term.high)
    top = floats.exponent_of(largest if math.isfinite(largest) else _UNBOUNDED, term.code.type)
    fixed = _add(states, term, when, states.bindings.literal(top, U32, owner=term.code))
    rows = states.rows

    def finish(totals: Totals) -> NDArray[Any]:
        sums, accurate = fixed.finish(totals.cells[fixed.total], totals[fixed.flags], top, rows)
        if not accurate:
            raise WindowMissedError
        return sums

    return finish


class OwnWindows:
    """Sums that read their window's top, by bin, from buffers that `exponents` must fill first."""

    def __init__(self, bin_of_row: Value) -> None:
        self._bin = bin_of_row
        self.exponents: dict[State, str] = {}

    def __call__(self, states: Accumulator, term: Term, when: Value) -> Numbers:
        highest = states.add(State("max", when & floats.is_finite(term.code), (floats.exponent(term.code),)))
        name = self.exponents.setdefault(highest, f"tops{len(self.exponents)}")
        fixed = _add(states, term, when, read(name, self._bin)[0])
        return lambda totals: fixed.finish(
            totals.cells[fixed.total], totals[fixed.flags], totals[highest].astype(np.int32), 0
        )[0]


def _add(states: Accumulator, term: Term, when: Value, top: Value) -> floats.FixedPoint:
    fixed = floats.FixedPoint.of(term.code, when, top)
    states.add(fixed.total)
    states.add(fixed.flags)
    return fixed
