"""Runs reductions over a table's segments, and brings back the bins that rows fell in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.backends.device import Arguments, Buffer, Capabilities, Queue
from gpukit.kernels.compact import matching_rows
from gpukit.kernels.project import OUTPUT_COUNT, Output, project, project_rows
from gpukit.kernels.reduce import Reduction, merge_partials, reduce_rows
from gpukit.kernels.rows import ROW, Scan, Segment, buffers_read, group_count, group_size
from gpukit.kernels.states import Layout, State
from gpukit.kernels.totals import Totals
from gpukit.shader.values import Value, parameter, read

# The states that one kernel takes. More would spill registers and be slow to compile.
_MAX_PASS_BYTES = 256
# With more bins than this, the device leaves the empty ones out before the download.
_MAX_UNSIFTED_BINS = 1 << 15


@dataclass(frozen=True)
class Placement:
    """Where bins live while rows are added to them."""

    group_size: int
    workgroup_bytes: int = 0  # none: rows go straight to the device's memory
    partials: int = 0  # none: there is only the result, and no merge


def passes(job: Reduction, capabilities: Capabilities) -> list[Reduction]:
    """The job as one pass or, if it has more states or columns than a kernel can take, several."""
    shared = buffers_read(job._replace(states=()).expressions())
    batches: list[list[State]] = [[]]
    buffers, nbytes = set(shared), 0
    for state in job.states:
        own, size = buffers_read([state.when, *state.operand]), 8 if state.is_wide else 4 * state.cells()
        buffers, nbytes = buffers | own, nbytes + size
        if batches[-1] and (nbytes > _MAX_PASS_BYTES or len(buffers) + 2 > capabilities.max_bindings):
            batches.append([])
            buffers, nbytes = shared | own, size
        batches[-1].append(state)
    return [job._replace(states=tuple(batch)) for batch in batches]


class _Pass:
    def __init__(self, job: Reduction, bins: int, placement: Placement, capabilities: Capabilities) -> None:
        self.states, self.layout, self.bins, self.placement = job.states, Layout.of(job.states), bins, placement
        slots = placement.workgroup_bytes // Layout.of(job.states, in_workgroup=True).nbytes
        if job.bin is None:
            slots = min(slots, 32)
        self.scan: Scan = reduce_rows(job, placement.group_size, slots or None)
        self.copies = 1 << min(32, max(1, slots // bins)).bit_length() - 1
        capabilities.check(self.scan.kernel)

    def run(self, queue: Queue, segments: Sequence[Segment], arguments: Arguments) -> dict[str, Buffer]:
        capabilities = queue.device.capabilities
        groups = [self.scan.groups(segment.rows, capabilities) for segment in segments]
        partials = min(self.placement.partials, max(groups))
        target = self._buffers(queue, "result", max(partials, 1))
        shared = {**arguments, **target, "bin_count": self.bins, "copies": self.copies, "partials": max(partials, 1)}
        for segment, count in zip(segments, groups, strict=True):
            queue.launch(self.scan.kernel, count, segment.arguments(shared))
            queue.recorder.bytes_read += (segment.rows * self.scan.bits_per_row + 7) // 8
        if not partials:
            return target
        result, size = self._buffers(queue, "result", 1), group_size(capabilities)
        lanes = max(1, min(partials // 8, capabilities.concurrent_threads // self.bins))
        shared |= {name.replace("result", "partial"): buffer for name, buffer in target.items()} | result
        count = group_count(self.bins * lanes, size, capabilities, most_per_thread=max(1, 4096 * lanes // partials))
        queue.launch(merge_partials(self.states, size), count, shared | {"lanes": lanes})
        return result

    def _buffers(self, queue: Queue, name: str, copies: int) -> dict[str, Buffer]:
        sizes = {name: 4 * self.layout.narrow, f"{name}_wide": 8 * self.layout.wide}
        return {key: queue.scratch(size * self.bins * copies, zeroed=True) for key, size in sizes.items() if size}


class Aggregation:
    """A reduction, ready to run. Its first state must not be zero in any bin that has a row."""

    def __init__(self, jobs: Sequence[Reduction], bins: int, placement: Placement, capabilities: Capabilities) -> None:
        self._passes = [_Pass(job, bins, placement, capabilities) for job in jobs]
        self._grouped, self._bins = jobs[0].bin is not None, bins

    def run(self, queue: Queue, segments: Sequence[Segment], arguments: Arguments) -> Totals:
        cells: dict[State, NDArray[Any]] = {}
        occupied: tuple[Buffer, int] | None = None
        for each in self._passes:
            result = each.run(queue, segments, arguments)
            if self._bins > _MAX_UNSIFTED_BINS and not occupied:
                occupied = _occupied_bins(queue, result["result"], each)
            records = {name: _download(queue, buffer, self._bins, occupied) for name, buffer in result.items()}
            for state, place in each.layout.places.items():
                record = records["result_wide"].view(np.uint64) if state.is_wide else records["result"]
                cells[state] = record[:, place.start : place.stop]
        if occupied:
            return Totals(queue.download(occupied[0], 4 * occupied[1]).view(np.uint32), cells)
        totals = Totals(np.arange(self._bins, dtype=np.uint32), cells)
        presence = self._passes[0].states[0]
        return (
            totals
            if not self._grouped or totals.is_everywhere(presence)
            else totals.take(totals[presence].nonzero()[0])
        )


_WIDTH = parameter("width")


def _occupied_bins(queue: Queue, result: Buffer, first: _Pass) -> tuple[Buffer, int]:
    start = ROW.min(OUTPUT_COUNT - 1) * _WIDTH
    cells = (read("records", start + cell)[0] for cell in first.layout.places[first.states[0]])
    output = Output(reduce(Value.__or__, cells).ne(0), 1)
    scan = project_rows((output,), "tiles", group_size(queue.device.capabilities))
    return matching_rows(queue, scan, first.bins, {"records": result, "width": first.layout.narrow})


def _download(queue: Queue, records: Buffer, bins: int, chosen: tuple[Buffer, int] | None) -> NDArray[np.uint32]:
    """A row of words for each bin, or for each chosen bin."""
    width = records.nbytes // 4 // bins
    if chosen and chosen[1] < bins:
        word, bins = ROW.min(OUTPUT_COUNT - 1), chosen[1]
        outputs = (Output(read("records", read("chosen", word / _WIDTH)[0] * _WIDTH + word % _WIDTH)[0], 32),)
        scan = project_rows(outputs, "tiles", group_size(queue.device.capabilities))
        (records,) = project(
            queue, scan, [32], 0, bins * width, {"records": records, "chosen": chosen[0], "width": width}
        )
    return queue.download(records, 4 * width * bins).view(np.uint32).reshape(bins, width)
