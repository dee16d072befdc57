"""Fills records from a table's rows, in as few passes as kernels and workgroup memory allow."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from gpukit.backends.device import Buffer, Capabilities
from gpukit.kernels.records import Records
from gpukit.kernels.reduce import Reduction, Target, merge_partials, reduce_rows
from gpukit.kernels.rows import Rows, buffers_read, group_count, group_size
from gpukit.kernels.states import Layout, State
from gpukit.shader.values import TRUE, Value, constant, parameter

# Workgroup memory, least first, since more workgroups then fit on a multiprocessor.
WORKGROUP_BYTES = (48 << 10, 112 << 10, 1 << 30)
# On an H200, 1,024 threads read 3% faster than 512, and 5% faster than 256.
GROUP_SIZE = 1024
# Partials together should stay in the device's L2 cache.
_PARTIALS_BYTES = 16 << 20
# Twice the rows that a workgroup draws, so that few of their bins collide.
_COMMON_BINS = 2048
# Bins that outgrow the cache are filled a range at a time, if that takes few scans and each bin has several rows.
_CACHE_SHARE, _MOST_SCANS, _ROWS_PER_BIN = 3 / 4, 10, 4
_FIRST_BIN, _BIN_SPAN = parameter("first_bin"), parameter("bin_span")


class Placement(NamedTuple):
    """Where bins live while rows are added to them."""

    in_workgroup: bool  # else in the device's memory
    partials: bool = False  # workgroups add to several copies of the result, which are then merged


class Aggregation:
    """The passes that fill some records. With no `bin`, the whole table is one group."""

    def __init__(
        self, records: Records, keep: Value, bin_: Value | None, bins: int, placement: Placement, device: Capabilities
    ) -> None:
        room = device.workgroup_bytes // bins if placement.in_workgroup else None
        self._bins, self._layouts, self.passes = bins, {}, []
        self.widths: dict[str, int] = {}
        for name, record in records.buffers.items():
            layout = self._layouts[name] = Layout.of(record)
            self.widths |= {f"{name}_width": layout.narrow, f"{name}_wide_width": layout.wide}
            jobs = _split(Reduction(keep, bin_, record, record), device.max_bindings, room)
            self.passes += [Pass(name, job, bins, placement, device, is_late=name in records.late) for job in jobs]

    def allocated(self, rows: Rows) -> Rows:
        """The same rows, with empty records among their arguments."""
        arguments: dict[str, Any] = {**rows.arguments, **self.widths, "bin_count": self._bins}
        for name, layout in self._layouts.items():
            arguments |= _allocate(rows, name, layout, self._bins)
        return Rows(rows.queue, rows.segments, arguments)

    def run(self, rows: Rows) -> Rows:
        """The same, with the records filled."""
        rows = self.allocated(rows)
        for each in self.passes:
            each.run(rows)
        return rows


def _allocate(rows: Rows, name: str, layout: Layout, bins: int) -> dict[str, Buffer]:
    sizes = {name: layout.narrow, f"{name}_wide": 2 * layout.wide}
    return {key: rows.words(size * bins, "the groups' states", zeroed=True) for key, size in sizes.items() if size}


def _split(job: Reduction, max_bindings: int, room: int | None) -> Iterator[Reduction]:
    """Jobs whose columns one kernel can bind, and whose states fit a bin's `room` in workgroup memory."""
    shared = buffers_read(job._replace(states=()).expressions())
    batch: list[State] = []
    buffers = set(shared)
    for state in job.states:
        own = buffers_read([state.when, *state.operand])
        is_full = room is not None and Layout.of([*batch, state], in_workgroup=True).nbytes > room
        if batch and (is_full or len(buffers | own) + 2 > max_bindings):
            yield job._replace(states=tuple(batch))
            batch, buffers = [], set(shared)
        batch.append(state)
        buffers |= own
    yield job._replace(states=tuple(batch))


class Pass:
    """A late one reads what the others have filled."""

    def __init__(
        self, name: str, job: Reduction, bins: int, placement: Placement, device: Capabilities, *, is_late: bool
    ) -> None:
        self._name, self.bins, self.is_late, self._partials = name, bins, is_late, 0
        bin_bytes = Layout.of(job.states, in_workgroup=True).nbytes
        choices = [min(nbytes, device.workgroup_bytes) for nbytes in WORKGROUP_BYTES]
        if placement.in_workgroup:
            slots = next(nbytes for nbytes in choices if nbytes >= bins * bin_bytes) // bin_bytes
            slots = min(slots, 32) if job.bin is None else slots
        else:
            slots = _power_of_two(min(_COMMON_BINS, choices[0] // (bin_bytes + 4)))
        self._target = target = Target(job, placement.in_workgroup, slots)
        if placement.partials:
            self._partials = max(
                2, min(_PARTIALS_BYTES, device.max_binding_bytes) // bins // Layout.of(job.states).nbytes
            )
            target = target._replace(job=job._replace(record=job.states))
        self._scan, self._copies = reduce_rows((target,), group_size(device, GROUP_SIZE)), target.copies(bins)
        device.check(self._scan.kernel)

    def smallest_target(self) -> Target:
        """With no copies of the bins, and the same for nearly any number of them."""
        slots = min(1 << (self.bins - 1).bit_length(), self._target.slots)
        return self._target._replace(slots=slots) if self._target.in_workgroup else self._target

    def result(self, rows: Rows) -> dict[str, Any]:
        return {"result": rows.arguments.get(self._name), "result_wide": rows.arguments.get(f"{self._name}_wide")}

    def run(self, rows: Rows) -> None:
        result, bins = self.result(rows), self.bins
        if self._partials:
            self._run_partials(rows, result)
            return
        rows, span = rows.given({**result, "copies": self._copies, "partials": 1}), self._cached_bins(rows)
        if span == bins:
            rows.launch(self._scan)
            return
        job = self._target.job
        assert job.bin is not None
        within = self._target._replace(job=job._replace(keep=job.keep & (job.bin - _FIRST_BIN < _BIN_SPAN)))
        scan = reduce_rows((within,), self._scan.kernel.group_size)
        for first in range(0, bins, span):
            rows.given({"first_bin": first, "bin_span": span}).launch(scan)

    def _cached_bins(self, rows: Rows) -> int:
        """How many bins to fill in one scan. Reading the rows again costs less than atomics that miss the cache."""
        room = int(rows.capabilities.cache_bytes * _CACHE_SHARE)
        if self._target.in_workgroup or not room or rows.length < _ROWS_PER_BIN * self.bins:
            return self.bins
        scans = -(-self.bins * Layout.of(self._target.job.record).nbytes // room)
        return -(-self.bins // scans) if 2 < scans <= _MOST_SCANS and not rows.are_streamed else self.bins

    def _run_partials(self, rows: Rows, result: dict[str, Any]) -> None:
        bins = self.bins
        capabilities, job, size = rows.capabilities, self._target.job, group_size(rows.capabilities)
        partials = min(self._partials, max(self._scan.groups(each.rows, capabilities) for each in rows.segments))
        partials = int(min(partials, max(2, rows.spare_bytes() / (bins * Layout.of(job.states).nbytes))))
        target = _allocate(rows, "result", Layout.of(job.states), bins * partials)
        rows.given({**target, "copies": self._copies, "partials": partials}).launch(self._scan)
        lanes = max(1, min(partials // 8, capabilities.concurrent_threads // bins))
        arguments = {name.replace("result", "partial"): buffer for name, buffer in target.items()} | result
        count = group_count(bins * lanes, size, capabilities, most_per_thread=max(1, 4096 * lanes // partials))
        counts = {"bin_count": bins, "partials": partials, "lanes": lanes}
        rows.queue.launch(merge_partials(job.states, job.record, size), count, {**arguments, **counts})


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1


@lru_cache(maxsize=256)
def searching(condition: Value, device: Capabilities) -> Aggregation:
    records = Records("found")
    records.add(State("or", condition, (constant(1),)))
    return Aggregation(records, TRUE, None, 1, Placement(in_workgroup=True), device)


def any_row(rows: Rows, condition: Value) -> bool:
    found = searching(condition, rows.capabilities).run(rows).arguments["found0"]
    return bool(rows.queue.download(found, 4, metadata=True).any())


@lru_cache(maxsize=256)
def _tallying(keep: Value, bin_: Value | None, state: State, bins: int, device: Capabilities) -> Aggregation:
    records = Records("tally")
    records.add(state)
    fits = bins * Layout.of([state], in_workgroup=True).nbytes <= device.workgroup_bytes
    return Aggregation(records, keep, bin_, bins, Placement(in_workgroup=fits), device)


def tally(rows: Rows, keep: Value, bin_: Value | None, state: State, bins: int) -> Buffer:
    """The cells of one state for each bin."""
    buffer: Buffer = _tallying(keep, bin_, state, bins, rows.capabilities).run(rows).arguments["tally0"]
    return buffer


def measure(rows: Rows, op: str, value: Value) -> int:
    """The "add" or the "max" of a U32 over all rows."""
    state = State(op, TRUE, (value,))
    cells = rows.queue.download(tally(rows, TRUE, None, state, 1), 4 * state.cells(), metadata=True)
    return int.from_bytes(cells.tobytes(), "little")
