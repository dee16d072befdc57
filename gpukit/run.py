"""The record of what ran where."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

STAGES = ("plan", "compile", "upload", "kernel", "download", "polars")
HISTORY_LENGTH = 256


@dataclass(frozen=True)
class Share:
    """What one of several devices did in a run.

    Attributes:
        device: Its name, with its place in the table or the address of its worker.
        rows: Rows scanned.
        seconds: Its own wall time.
        bytes_returned: The size of the results that it handed over to be merged.
    """

    device: str
    rows: int
    seconds: float
    bytes_returned: int


@dataclass(frozen=True)
class Run:
    """How one query ran. It keeps none of the query's data alive.

    Attributes:
        backend: "cuda", "wgpu", "simulator" or "cpu".
        device: The device's name, which says so if it is an emulation.
        strategy: The aggregation strategy; "compact" or "project" for rows returned with or
            without a filter; "polars" if Polars did all the work.
        reason: Why that strategy was chosen.
        rows: Rows scanned.
        timings: Seconds per stage: plan, compile, upload, kernel, download and polars.
        bytes_read: Stored bytes that kernels read.
        bytes_uploaded: Bytes copied to the device.
        bytes_downloaded: Bytes copied from the device.
        fallbacks: Every reason why Polars processed rows.
        sources: The source of each kernel that was launched.
        shares: Each device's rows and time, if the data is spread over devices or workers. The
            timings are then those of the slowest, and "polars" has the merge and the network.
    """

    backend: str
    device: str
    strategy: str
    reason: str
    rows: int
    timings: Mapping[str, float]
    bytes_read: int
    bytes_uploaded: int
    bytes_downloaded: int
    fallbacks: tuple[str, ...]
    sources: tuple[str, ...] = field(repr=False)
    shares: tuple[Share, ...] = ()


_history: deque[Run] = deque(maxlen=HISTORY_LENGTH)


class Recorder:
    """Collects the figures of a `Run` while its query is under way."""

    shares: tuple[Share, ...] = ()

    def __init__(self) -> None:
        self.scans: list[tuple[str, str, str, str]] = []
        self.rows = self.bytes_read = self.bytes_uploaded = self.bytes_downloaded = 0
        self.morsels = 0  # of the scan under way, if it is streamed
        self.timings = dict.fromkeys(STAGES, 0.0)
        self.fallbacks: list[str] = []
        self.sources: list[str] = []

    def scanned(self, backend: str, device: str, strategy: str, reason: str, rows: int) -> None:
        if self.morsels:
            reason, self.morsels = f"{reason}; device memory is short, so the rows go in {self.morsels:,} morsels", 0
        self.scans.append((backend, device, strategy, reason))
        self.rows += rows

    def absorb(self, others: Sequence["Recorder"]) -> None:
        """Take on the costs of work that was done side by side, but not its scans."""
        for stage, seconds in max((each.timings for each in others), key=lambda spent: sum(spent.values())).items():
            self.timings[stage] += seconds
        for each in others:
            self.bytes_read += each.bytes_read
            self.bytes_uploaded += each.bytes_uploaded
            self.bytes_downloaded += each.bytes_downloaded
            self.fallbacks += each.fallbacks
            self.sources += each.sources

    def publish(self) -> None:
        """Add the run to the history, if it scanned a table. Several scans are listed in turn."""
        if not self.scans:
            return
        scan = self.scans[0] if len(self.scans) == 1 else map(listing, zip(*self.scans, strict=True))
        backend, device, strategy, reason = scan
        moved = self.bytes_read, self.bytes_uploaded, self.bytes_downloaded
        fallbacks, sources = tuple(dict.fromkeys(self.fallbacks)), tuple(dict.fromkeys(self.sources))
        shares = self.shares and _by_device(self.shares)
        _history.append(
            Run(backend, device, strategy, reason, self.rows, self.timings, *moved, fallbacks, sources, shares)
        )


def listing(names: Iterable[str]) -> str:
    return " + ".join(dict.fromkeys(names))


def _by_device(shares: Iterable[Share]) -> tuple[Share, ...]:
    figures: dict[str, list[tuple[int, float, int]]] = {}
    for each in shares:
        figures.setdefault(each.device, []).append((each.rows, each.seconds, each.bytes_returned))
    return tuple(Share(device, *map(sum, zip(*own, strict=True))) for device, own in figures.items())


def last_run() -> Run | None:
    """The most recent `Run` in this process, or `None` before the first."""
    return _history[-1] if _history else None


def history() -> list[Run]:
    """The last 256 runs, oldest first."""
    return list(_history)
