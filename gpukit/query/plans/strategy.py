"""Chooses how to aggregate: how keys get their bins, and where the bins live."""

from typing import NamedTuple

from gpukit.backends.device import Capabilities
from gpukit.errors import UnsupportedError
from gpukit.kernels.aggregation import Placement
from gpukit.kernels.records import Records
from gpukit.kernels.rows import most_words
from gpukit.kernels.states import Layout

# So few groups cost less to download, and to leave to the host, than a further kernel does.
FEW_GROUPS = 1 << 15
# Up to here, a bin for every combination of keys costs less than finding out which occur.
_CHEAP_BINS = 1 << 22
# The bins that may stay empty, for each row and for each group.
_BINS_PER_ROW, _BINS_PER_GROUP, _MAX_BINS = 4, 8, 1 << 31
# On an H200, partials stop paying at about 100,000 bins.
_PARTIALS_BYTES = 1 << 20
FORCED = "forced by Config(strategy=...)"


class StrategyError(UnsupportedError):
    """The forced strategy cannot apply. Polars must not quietly take over."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(f"strategy {name!r} cannot apply: {why}")


class Numbering(NamedTuple):
    name: str  # "dense", "hash" or "sort"
    reason: str = ""
    groups: int | None = 0  # about how many there are; none if a pass has yet to estimate that


def number(forced: str, combinations: int, rows: int, estimate: int | None = None) -> Numbering:
    """How the keys of a grouped query get their bins."""
    span = f"the keys span {combinations:,} combinations" if combinations < 2**64 else "the keys can be anything"
    if forced == "sort":
        return Numbering(forced, FORCED)
    if forced not in ("auto", "hash"):
        if combinations > min(max(_CHEAP_BINS, _BINS_PER_ROW * rows), _MAX_BINS):
            raise StrategyError(forced, f"{span}, too many to give each a bin")
        return Numbering("dense")
    most_bins, most_groups = min(_BINS_PER_ROW * rows, _MAX_BINS), min(combinations, rows)
    if forced == "auto" and combinations <= max(FEW_GROUPS, min(_CHEAP_BINS, most_bins)):
        return Numbering("dense")
    if 2 * most_groups <= FEW_GROUPS:
        return Numbering("hash", FORCED if forced == "hash" else f"{span}, and there are {rows:,} rows", most_groups)
    if forced == "hash":
        return Numbering(forced, FORCED, estimate)
    if estimate is None:
        return Numbering("hash", f"{span}; an estimate of how many occur may yet favour another strategy", None)
    if combinations <= min(_BINS_PER_GROUP * estimate, most_bins):
        return Numbering("dense")
    if 2 * estimate > rows:
        return Numbering("sort", f"{span}, and with about {estimate:,} groups most rows have a key of their own")
    return Numbering("hash", f"{span}, of which about {estimate:,} occur", estimate)


def number_lookup(combinations: int, rows: int, estimate: int | None, capabilities: Capabilities) -> Numbering:
    """The same for groups that other rows look up. No estimate changes the choice, which their kernel is built on."""
    if combinations <= min(max(FEW_GROUPS, _BINS_PER_ROW * rows, 1), _MAX_BINS, most_words(capabilities) // 4):
        return Numbering("dense")
    return number("hash", combinations, rows, estimate)


class Strategy(NamedTuple):
    name: str
    reason: str
    placement: Placement


def place(forced: str, records: Records, bins: int | None, capabilities: Capabilities) -> Strategy:
    """Where the bins live. There are none if the whole table is one group."""
    if bins is None:
        if forced in ("hash", "sort"):
            raise StrategyError(forced, "it finds the groups of keys, and the query has no keys")
        reason = "one group: each workgroup sums in registers and adds to the result once"
        name, reason = ("single_pass", reason) if forced == "auto" else (forced, FORCED)
        return Strategy(name, reason, Placement(in_workgroup=True, partials=forced == "multi_pass"))
    layouts = [Layout.of(states) for states in records.buffers.values()]
    # A pass may take as little as one state.
    least = max((Layout.of([state], in_workgroup=True).nbytes for each in layouts for state in each.places), default=0)
    fits = bins * least <= capabilities.workgroup_bytes
    sizes = f"{bins:,} bins take {bins * least:,} bytes a state, and a workgroup has {capabilities.workgroup_bytes:,}"
    if forced in ("single_pass", "multi_pass", "histogram"):
        if forced == "histogram" and not fits:
            raise StrategyError(forced, sizes)
        name, reason = forced, FORCED
    elif fits:
        name, reason = "histogram", f"the bins fit in workgroup memory: {sizes}"
    elif bins * max(each.nbytes for each in layouts) <= _PARTIALS_BYTES:
        name, reason = (
            "multi_pass",
            f"too many bins for workgroup memory, and so few that atomics would collide: {sizes}",
        )
    else:
        name, reason = "single_pass", f"so many bins that atomics into the result seldom collide: {sizes}"
    return Strategy(name, reason, Placement(in_workgroup=name == "histogram", partials=name == "multi_pass"))
