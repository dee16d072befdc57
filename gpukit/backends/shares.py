"""Divides data among devices."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import inf

from gpukit.backends.device import Device


def shares(count: int, devices: Sequence[Device | None]) -> list[range]:
    """A range of items for each, in proportion to its free memory. They are equal unless all devices tell that."""
    rooms = [inf if each is None else each.memory.room() for each in dict.fromkeys(devices)]
    room_of = dict(zip(dict.fromkeys(devices), rooms, strict=True))
    weights = [max(room_of[each], 1) / devices.count(each) if inf not in rooms else 1.0 for each in devices]
    totals = list(accumulate(weights, initial=0.0))
    return [range(*ends) for ends in pairwise(round(total / totals[-1] * count) for total in totals)]
