"""Predicts how long a query on ordinary frames takes in Polars, and on a device with its transfer."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import polars as pl

from gpukit.backends.device import Device
from gpukit.query.plan import Query
from gpukit.table.arrow import PHYSICAL, WIDE

# Nanoseconds of one core for each row, in Polars 2.2, from the db-benchmark's queries on 16 cores. They err low.
_COLUMN, _FEW_GROUPS, _MANY_GROUPS, _LOOKUP, _SORT = 2, 14, 100, 25, 120
_SORTED_AGGREGATES = frozenset({"median", "quantile", "n_unique", "top_k"})
# The same for encoding a column on the host, beyond copying it.
_ENCODING: dict[type[pl.DataType], float] = {pl.String: 20, pl.Categorical: 8, pl.Enum: 8, **dict.fromkeys(WIDE, 8)}
# Seconds, on an H100 through CUDA. Kernels take a hundredth of the transfer's time, and are left out.
_PLANNING, _PER_COLUMN, _PER_KERNEL, _STARTING = 5e-3, 1e-3, 0.06, 1.0
# Until a device has started, it is taken to be of the fastest kind.
_BEST_RATE = 25e9
# A sample tells a hundred thousand groups, at which Polars leaves its caches, from ten thousand.
_SAMPLE_ROWS = 1 << 15
# The device is used if it is predicted to be this many times faster.
_MARGIN = 1.5
_SHAPES_KEPT = 256


@dataclass
class Experience:
    """What earlier queries of one shape and size took."""

    runs: int = 0
    is_compiled: bool = False
    polars: float = inf
    device: float = inf


_experience: OrderedDict[Hashable, Experience] = OrderedDict()


class Prediction(NamedTuple):
    polars: float
    device: float

    @property
    def favours_device(self) -> bool:
        return self.device * _MARGIN < self.polars

    def __str__(self) -> str:
        device = "an emulated device would be slower" if self.device == inf else f"{_ms(self.device)} on the device"
        return f"predicted {_ms(self.polars)} in Polars, and {device}"


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.1f} ms"


def _stages(query: Query | None) -> Iterator[Query]:
    """The scan first."""
    if query is not None:
        yield from _stages(query.source)
        yield query


@dataclass
class Estimate:
    """For a query that scans the first of some frames, and looks rows up in the others."""

    query: Query
    frames: Sequence[pl.DataFrame]
    experience: Experience = field(init=False)

    def __post_init__(self) -> None:
        nodes = (node for stage in _stages(self.query) for node in stage.nodes)
        shape = tuple((node.op, node.args, node.op == "column" and node.option) for node in nodes)
        key = shape, self.query.keys, tuple(each.height for each in self.frames)
        self.experience = _experience.setdefault(key, Experience())
        self.experience.runs += 1
        if len(_experience) > _SHAPES_KEPT:
            _experience.popitem(last=False)

    def on(self, device: Device | None) -> Prediction:
        """With no device, the time to start one counts too."""
        seconds = self._device_seconds(device)
        if self.experience.polars < inf:
            return Prediction(self.experience.polars, seconds)
        few, many = (Prediction(self._polars_seconds(cost), seconds) for cost in (_FEW_GROUPS, _MANY_GROUPS))
        return many if many.favours_device and self._has_many_groups() else few

    def _polars_seconds(self, grouping: float) -> float:
        frame, cost = self.frames[0], 0.0
        for stage in _stages(self.query):
            ops = [node.op for node in stage.nodes]
            cost += _LOOKUP * ops.count("slot") + grouping * bool(stage.keys)
            cost += _SORT * (bool(stage.order and not stage.slice) or not _SORTED_AGGREGATES.isdisjoint(ops))
            if stage.keys is not None:  # what follows works on groups
                break
        return (cost + _COLUMN * frame.width) * 1e-9 * frame.height / pl.thread_pool_size()

    def _has_many_groups(self) -> bool:
        scan, frame = next(_stages(self.query)), self.frames[0]
        names = [node.option for key in scan.keys or () if (node := scan.nodes[key]).op == "column"]
        if not names:
            return False
        sample = frame[names][:: max(1, frame.height // _SAMPLE_ROWS)]
        return sample.n_unique() > _SAMPLE_ROWS // 2

    def _device_seconds(self, device: Device | None) -> float:
        """What is paid once is spread over the runs so far, so a query that keeps coming back pays it in the end."""
        if device is not None and device.emulated:
            return inf
        known, cores = self.experience, pl.thread_pool_size()
        if known.device < inf:
            return known.device
        rate = (_BEST_RATE if device is None else device.upload_rate) * min(1, cores / 8)
        columns = [(each.height, dtype) for each in self.frames for dtype in each.dtypes]
        seconds = _PLANNING + sum(
            _PER_COLUMN + rows * (_width(dtype) / rate + _ENCODING.get(type(dtype), 0) * 1e-9 / cores)
            for rows, dtype in columns
        )
        if not (self.query.aggregates or self.query.slice):  # every row may come back
            seconds += (
                self.frames[0].height * sum(_width(self.query.nodes[at].dtype) for _, at in self.query.outputs) / rate
            )
        once = (not known.is_compiled) * _PER_KERNEL * (2 + len(set(columns))) + (device is None) * _STARTING
        return seconds + once / known.runs

    def took(self, seconds: float, *, on_device: bool) -> None:
        known = self.experience
        if not on_device:
            known.polars = min(known.polars, seconds)
        elif known.is_compiled:
            known.device = min(known.device, seconds)
        known.is_compiled |= on_device


def _width(dtype: pl.DataType) -> int:
    """Bytes a row that cross the bus. Text goes as codes, or as views of 16 bytes."""
    return PHYSICAL[type(dtype)].itemsize if type(dtype) in PHYSICAL else 16 if dtype == pl.String else 4
