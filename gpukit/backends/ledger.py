"""Counts every copy between host and device, and can forbid downloads."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock

from gpukit.errors import TransferError


@dataclass(frozen=True)
class Transfers:
    """Copies since the process began. Subtract two readings to get those in between.

    Reads of scalar metadata, such as the number of rows that a filter kept, are counted apart.
    """

    uploads: int = 0
    bytes_uploaded: int = 0
    downloads: int = 0
    bytes_downloaded: int = 0
    metadata_reads: int = 0
    metadata_bytes: int = 0

    def __sub__(self, earlier: "Transfers") -> "Transfers":
        return Transfers(**{name: value - getattr(earlier, name) for name, value in vars(self).items()})


_lock = Lock()
_totals: Counter[str] = Counter()
_guards: set[object] = set()


def transfers() -> Transfers:
    """The ledger: how many copies, and how many bytes, have gone each way."""
    with _lock:
        return Transfers(**_totals)


@contextmanager
def no_downloads() -> Iterator[None]:
    """A `with` block in which copying data from a device, on any thread, raises `TransferError`."""
    guard = object()
    _guards.add(guard)
    try:
        yield
    finally:
        _guards.remove(guard)


def _enter(calls: str, volume: str, nbytes: int) -> None:
    with _lock:
        _totals[calls] += 1
        _totals[volume] += nbytes


def enter_upload(nbytes: int) -> None:
    _enter("uploads", "bytes_uploaded", nbytes)


def is_guarded() -> bool:
    return bool(_guards)


def check_download(nbytes: int) -> None:
    if _guards:
        raise TransferError(f"a download of {nbytes:,} bytes was attempted inside gpukit.no_downloads()")


def enter_download(nbytes: int) -> None:
    """Call this before the copy, which it may forbid."""
    check_download(nbytes)
    _enter("downloads", "bytes_downloaded", nbytes)


def enter_metadata(nbytes: int) -> None:
    _enter("metadata_reads", "metadata_bytes", nbytes)
