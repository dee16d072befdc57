"""Chooses how to aggregate, from the number of bins and the size of their states."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpukit.backends.device import Capabilities
from gpukit.errors import UnsupportedError
from gpukit.kernels.aggregation import Placement
from gpukit.kernels.reduce import Reduction
from gpukit.kernels.rows import group_size
from gpukit.kernels.states import Layout

# Workgroup memory, least first, since more workgroups then fit on a multiprocessor.
_WORKGROUP_BYTES = (48 << 10, 112 << 10, 1 << 30)
# On an H200, 1,024 threads read 3% faster than 512, and 5% faster than 256.
_GROUP_SIZE = 1024
# Partials together should stay in the device's L2 cache.
_PARTIALS_BYTES = 16 << 20
# On an H200, partials stop paying at about 100,000 bins.
_FEW_BINS_BYTES = 1 << 20
# Bins are allocated for every possible key, so their number must stay in proportion to the table.
_BINS_PER_ROW, _BINS_FOR_ANY_TABLE, _MAX_RESULT_BYTES = 4, 1 << 22, 1 << 32


class StrategyError(UnsupportedError):
    """The forced strategy cannot apply. Polars must not quietly take over."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(f"strategy {name!r} cannot apply: {why}")


@dataclass(frozen=True)
class Strategy:
    name: str
    reason: str
    placement: Placement


def choose(forced: str, passes: Sequence[Reduction], bins: int, rows: int, capabilities: Capabilities) -> Strategy:
    if forced in ("hash", "sort"):
        raise StrategyError(forced, "it is not implemented; use single_pass, multi_pass or histogram")
    result_bytes = bins * max(Layout.of(job.states).nbytes for job in passes)
    local_bytes = bins * max(Layout.of(job.states, in_workgroup=True).nbytes for job in passes)
    if bins > max(_BINS_FOR_ANY_TABLE, _BINS_PER_ROW * rows) or result_bytes > min(
        _MAX_RESULT_BYTES, capabilities.max_binding_bytes
    ):
        raise UnsupportedError(f"the keys span {bins:,} combinations, too many to give each a bin")
    workgroups = [
        Placement(group_size(capabilities, _GROUP_SIZE), min(nbytes, capabilities.workgroup_bytes))
        for nbytes in _WORKGROUP_BYTES
    ]
    local = next((each for each in workgroups if local_bytes <= each.workgroup_bytes), None)
    grouped = passes[0].bin is not None
    sizes = f"{bins:,} bins take {local_bytes:,} bytes, and a workgroup has {capabilities.workgroup_bytes:,}"

    if forced != "auto":
        name, reason = forced, "forced by Config(strategy=...)"
    elif not grouped:
        name, reason = "single_pass", "one group: each workgroup sums in registers and adds to the result once"
    elif local:
        name, reason = "histogram", f"the bins fit in workgroup memory: {sizes}"
    elif result_bytes <= _FEW_BINS_BYTES:
        name, reason = (
            "multi_pass",
            f"too many bins for workgroup memory, and few enough that atomics would collide: {sizes}",
        )
    else:
        name, reason = "single_pass", f"so many bins that atomics into the result seldom collide: {sizes}"
    if len(passes) > 1:
        reason += f"; {len(passes)} passes, since one kernel cannot take all the aggregates"

    if name == "histogram":
        if not local:
            raise StrategyError(name, sizes)
        return Strategy(name, reason, local)
    partials = (
        max(2, min(_PARTIALS_BYTES, capabilities.max_binding_bytes) // result_bytes) if name == "multi_pass" else 0
    )
    if partials * result_bytes > min(_MAX_RESULT_BYTES, capabilities.max_binding_bytes):
        raise StrategyError(name, f"partials of {result_bytes:,} bytes each do not fit in one buffer")
    return Strategy(
        name, reason, Placement(workgroups[0].group_size, 0 if grouped else workgroups[0].workgroup_bytes, partials)
    )
