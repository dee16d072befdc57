"""Runs work on a table whose planes may be on the host, or may leave no room for its scratch memory."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from gpukit.backends.device import Device, Queue
from gpukit.config import settings
from gpukit.errors import DeviceMemoryError
from gpukit.run import Recorder
from gpukit.table.compaction import rows_within
from gpukit.table.table import Column, Table

# It takes 2 ms to copy, beside which a launch costs little.
_MORSEL_BYTES = 128 << 20
# A row number or a hash slot.
_SCRATCH_BITS = 32
# A decoded value is at most this much wider than its code.
_DECODED = 8


def turn(device: Device) -> AbstractContextManager[object]:
    """Under a limit, work on a device takes turns, so that each piece of it has the whole budget."""
    return nullcontext() if settings().memory_limit is None else device.memory.turn


class Reader:
    """Some columns of a table."""

    def __init__(self, table: Table, names: Iterable[str]) -> None:
        self._table = table
        self._read = table.selected({name: name for name in names})
        self._planes, self.names = self._read.planes(), self._read.columns.keys()

    def ready(self, queue: Queue) -> Table:
        """The table, in morsels if some of its planes stay on the host."""
        return self._table if queue.device.memory.use(self._planes, queue) else self._in_morsels(queue, 1)

    def run[T](self, work: Callable[[Queue, Table], T], recorder: Recorder, *, lasting: bool = False) -> T:
        """If memory runs out, the work is done again in morsels that are small even when decoded."""
        queue = self._table.device.queue(recorder)
        queue.is_lasting = lasting
        try:
            return work(queue, self.ready(queue))
        except DeviceMemoryError:
            pass  # the error holds the scratch memory, so it must go first
        queue = self._table.device.queue(recorder)
        queue.is_lasting = lasting
        return work(queue, self._in_morsels(queue, _DECODED))

    def _in_morsels(self, queue: Queue, growth: int) -> Table:
        columns = (column for column in self._read.columns.values() if isinstance(column, Column))
        bits = _SCRATCH_BITS + sum(column.bits + (column.validity is not None) for column in columns)
        table = self._read.in_windows(rows_within(min(queue.device.memory.piece_bytes(), _MORSEL_BYTES), bits * growth))
        queue.recorder.morsels = len(table.segments)
        return table
