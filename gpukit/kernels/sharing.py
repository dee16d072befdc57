"""Runs passes of several aggregations of one table as one scan, which reads each plane once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gpukit.backends.device import MAX_ARGUMENTS, Buffer, Capabilities
from gpukit.kernels.aggregation import GROUP_SIZE, WORKGROUP_BYTES, Aggregation, Pass
from gpukit.kernels.reduce import Reduction, Target, reduce_rows
from gpukit.kernels.rows import FIRST_ROW, ROW_COUNT, SCAN_ROWS, Rows, Scan, buffers_read, group_size
from gpukit.kernels.states import Layout, State
from gpukit.shader.values import Value, node, walk

# Those of a member beside the ones in its expressions: its results, and the counts of its bins.
_OWN_ARGUMENTS = 6
_OF_THE_SCAN = (FIRST_ROW, ROW_COUNT, SCAN_ROWS)


class _Member(NamedTuple):
    """A pass, and the common name of each of its planes."""

    target: Target
    bins: int
    planes: tuple[tuple[str, str], ...]


def run_together(work: Sequence[tuple[Aggregation, Rows]]) -> list[Rows]:
    """What each aggregation's `run` gives. All must be given the same rows of one table."""
    filled = [aggregation.allocated(rows) for aggregation, rows in work]
    passes = [(each, rows) for (aggregation, _), rows in zip(work, filled, strict=True) for each in aggregation.passes]
    early = [(each, rows) for each, rows in passes if not each.is_late]
    names: dict[Buffer, str] = {}
    members = tuple(_Member(each.target, each.bins, _common_names(rows, names)) for each, rows in early)
    for chosen, scan, copies in _scans(members, filled[0].capabilities):
        if scan is None:
            Pass.run(*early[chosen[0]])
            continue
        together = filled[0]._replace(arguments={"scan_rows": filled[0].length})
        for place, at in enumerate(chosen):
            each, rows = early[at]
            own = {**rows.arguments, **each.result(rows), "copies": copies[place], "partials": 1}
            segments = [
                replace(common, planes={**common.planes, **{new: its.planes[old] for old, new in members[at].planes}})
                for common, its in zip(together.segments, rows.segments, strict=True)
            ]
            together = together.given({_prefix(place) + name: value for name, value in own.items()})
            together = together._replace(segments=segments)
        together.launch(scan)
    for each, rows in passes:
        if each.is_late:
            each.run(rows)
    return filled


def _common_names(rows: Rows, names: dict[Buffer, str]) -> tuple[tuple[str, str], ...]:
    planes = rows.segments[0].planes.items()
    return tuple((name, names.setdefault(buffer, f"common{len(names)}")) for name, buffer in planes)


def _prefix(place: int) -> str:
    return f"q{place}_"


@lru_cache(maxsize=64)
def _scans(members: tuple[_Member, ...], device: Capabilities) -> list[tuple[list[int], Scan | None, list[int]]]:
    """Each scan's members, its kernel if they are several, and the copies of each member's bins."""
    scans = []
    for chosen in _batches(members, device):
        targets = _with_copies([_renamed(members[at], place) for place, at in enumerate(chosen)], device)
        copies = [each.copies(members[at].bins) for each, at in zip(targets, chosen, strict=True)]
        scan = reduce_rows(tuple(targets), group_size(device, GROUP_SIZE)) if len(chosen) > 1 else None
        scans.append((chosen, scan, copies))
    return scans


def _batches(members: Sequence[_Member], device: Capabilities) -> Iterator[list[int]]:
    chosen: list[int] = []
    for at in range(len(members)):
        targets = [_renamed(members[each], place) for place, each in enumerate([*chosen, at])]
        expressions = [value for each in targets for value in each.job.expressions()]
        fits = (
            sum(each.nbytes for each in targets) <= device.workgroup_bytes
            and len(buffers_read(expressions)) + sum(map(_results, targets)) <= device.max_bindings
            and len(walk(expressions)) + _OWN_ARGUMENTS * len(targets) <= MAX_ARGUMENTS  # which bounds the code too
        )
        if chosen and not fits:
            yield chosen
            chosen = []
        chosen.append(at)
    if chosen:
        yield chosen


def _results(target: Target) -> int:
    layout = Layout.of(target.job.states)
    return bool(layout.narrow) + bool(layout.wide)


@lru_cache(maxsize=256)
def _renamed(member: _Member, place: int) -> Target:
    """With names that no other member has, but for its planes, and the least workgroup memory that will do."""
    (target, bins, planes), prefix = member, _prefix(place)
    job, common = target.job, dict(planes)
    new: dict[Value, Value] = {}
    for value in walk([*job.expressions(), *(each for state in job.record for each in (state.when, *state.operand))]):
        attribute = value.attribute
        if value.op == "plane":
            attribute = common[attribute[0]], attribute[1]
        elif value.op == "read" or (value.op == "parameter" and value not in _OF_THE_SCAN):
            attribute = prefix + attribute
        new[value] = node(value.op, value.type, tuple(new[arg] for arg in value.args), attribute)

    def moved(states: tuple[State, ...]) -> tuple[State, ...]:
        return tuple(
            each._replace(when=new[each.when], operand=tuple(map(new.__getitem__, each.operand))) for each in states
        )

    job = Reduction(new[job.keep], None if job.bin is None else new[job.bin], moved(job.states), moved(job.record))
    slots = 1 << (bins - 1).bit_length() if target.in_workgroup else target.slots
    return Target(job, target.in_workgroup, min(slots, target.slots), prefix)


def _with_copies(targets: list[Target], device: Capabilities) -> list[Target]:
    """What is left of the workgroup memory goes to copies of the bins, first where they are fewest."""
    sizes = (min(nbytes, device.workgroup_bytes) for nbytes in WORKGROUP_BYTES)
    needed = sum(each.nbytes for each in targets)
    spare = next((nbytes for nbytes in sizes if nbytes >= needed), needed) - needed
    for _ in range(5):
        for at, each in sorted(enumerate(targets), key=lambda pair: pair[1].slots):
            if each.in_workgroup and each.nbytes <= spare:
                targets[at], spare = each._replace(slots=2 * each.slots), spare - each.nbytes
    return targets
