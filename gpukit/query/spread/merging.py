"""Where the parts' partial states are merged: in Polars, or on a device if they are many."""

from collections.abc import Sequence
from contextlib import suppress

import polars as pl

from gpukit.backends.device import Device
from gpukit.config import settings
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query import translate
from gpukit.query.companions import Companions
from gpukit.query.plans.scan import PolarsMayRaiseError
from gpukit.query.resident.scannable import Scannable
from gpukit.run import Recorder

# Polars takes 10 ms for so many, which is about what their upload and a new plan cost.
LEAST_STATES = 1 << 18


def _suit_a_device(states: pl.DataFrame) -> bool:
    """Numbering strings costs more than it saves, lists stay on the host, and under a limit a table would spill."""
    if states.height < LEAST_STATES or settings().memory_limit is not None:
        return False
    return not any(dtype == pl.String or dtype.is_nested() for dtype in states.dtypes)


class Merger:
    def __init__(self, device: Device | None, recorder: Recorder) -> None:
        self._device, self._recorder = device, recorder
        self.remark = ""  # for the run's reason

    def collect(self, query: pl.LazyFrame, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """`frames` are those that the query reads."""
        if self._device and len(frames) == 1 and _suit_a_device(frames[0]):
            with suppress(UnsupportedError, DeviceMemoryError, PolarsMayRaiseError):
                return self._on_device(query, self._device)
        try:
            return query.collect(engine="in-memory")
        except (pl.exceptions.InvalidOperationError, pl.exceptions.ComputeError):  # a total does not fit its dtype
            raise PolarsMayRaiseError from None

    def _on_device(self, query: pl.LazyFrame, device: Device) -> pl.DataFrame:
        visitor, companions = translate.visit(query), Companions(own := Recorder())
        if (path := translate.inputs(visitor, Scannable).largest) is None:
            raise UnsupportedError("the merge reads no states")
        try:
            source = companions.upload(translate.frame_at(visitor, path[0]), device)
            stages = translate.chain(visitor, source, path, query, companions).stages
            if not stages or stages[-1].node != path[-1]:
                raise UnsupportedError("the merge does not run whole on a device")
            merged = source.run(source.prepare(stages[-1].query, "auto"), own)
        finally:
            self._recorder.absorb([own])
        self.remark = f" on {device.name}"
        return merged
