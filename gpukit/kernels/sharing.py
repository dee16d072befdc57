"""Runs passes of several aggregations of the same rows as one scan, which reads each plane once."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gpukit.backends.device import MAX_ARGUMENTS, Capabilities
from gpukit.kernels.aggregation import GROUP_SIZE, WORKGROUP_BYTES, Aggregation
from gpukit.kernels.reduce import Target, reduce_rows
from gpukit.kernels.rows import Rows, Scan, buffers_read, group_size
from gpukit.kernels.states import Layout
from gpukit.shader.values import walk

# Those of a target beside the ones in its expressions: its results, and the counts of its bins.
_OWN_ARGUMENTS = 5
# For one row. More would spill registers and be slow to compile.
_MAX_OPERATIONS = 1000


class _Batch(NamedTuple):
    chosen: list[int]
    targets: list[Target]
    scan: Scan | None  # none for a pass that runs alone


def run_together(aggregations: Sequence[Aggregation], rows: Rows) -> list[Rows]:
    """What each one's `run` gives."""
    filled = [each.allocated(rows) for each in aggregations]
    passes = [(each, own) for aggregation, own in zip(aggregations, filled, strict=True) for each in aggregation.passes]
    early = [(each, own) for each, own in passes if not each.is_late]
    for chosen, targets, scan in _batches(tuple(each.smallest_target() for each, _ in early), rows.capabilities):
        arguments: dict[str, Any] = {}
        for at, target in zip(chosen, targets, strict=True):
            each, own = early[at]
            if scan is None:
                each.run(own)
            counts = {"bin_count": each.bins, "copies": target.copies(each.bins), "partials": 1}
            arguments |= {target.prefix + name: value for name, value in (each.result(own) | counts).items()}
        if scan is not None:
            rows.given(arguments).launch(scan)
    for each, own in passes:
        if each.is_late:
            each.run(own)
    return filled


@lru_cache(maxsize=64)
def _batches(targets: tuple[Target, ...], device: Capabilities) -> list[_Batch]:
    batches = []
    for chosen in _cut(targets, device):
        named = _with_copies([targets[at]._replace(prefix=f"query{place}_") for place, at in enumerate(chosen)], device)
        scan = reduce_rows(tuple(named), group_size(device, GROUP_SIZE)) if len(chosen) > 1 else None
        batches.append(_Batch(chosen, named, scan))
    return batches


def _cut(targets: Sequence[Target], device: Capabilities) -> Iterator[list[int]]:
    first = 0
    for stop in range(1, len(targets) + 1):
        if stop == len(targets) or not _fit_one_kernel(targets[first : stop + 1], device):
            yield list(range(first, stop))
            first = stop


def _fit_one_kernel(targets: Sequence[Target], device: Capabilities) -> bool:
    expressions = [value for each in targets for value in each.job.expressions()]
    values, layouts = walk(expressions), [Layout.of(each.job.states) for each in targets]
    buffers = len(buffers_read(expressions)) + sum(bool(each.narrow) + bool(each.wide) for each in layouts)
    return (
        sum(each.nbytes for each in targets) <= device.workgroup_bytes
        and buffers <= device.max_bindings
        and buffers + sum(each.op == "parameter" for each in values) + _OWN_ARGUMENTS * len(targets) <= MAX_ARGUMENTS
        and len(values) <= _MAX_OPERATIONS
    )


def _with_copies(targets: list[Target], device: Capabilities) -> list[Target]:
    """What is left of the workgroup memory goes to as many as 32 copies of the bins, first of the fewest."""
    sizes = (min(nbytes, device.workgroup_bytes) for nbytes in WORKGROUP_BYTES)
    needed = sum(each.nbytes for each in targets)
    spare = next((nbytes for nbytes in sizes if nbytes >= needed), needed) - needed
    for _ in range(5):
        for at, each in sorted(enumerate(targets), key=lambda pair: pair[1].slots):
            if each.in_workgroup and each.nbytes <= spare:
                targets[at], spare = each._replace(slots=2 * each.slots), spare - each.nbytes
    return targets
