"""Lists the pairs of a join in which a row matches a run of the other side's rows."""

from gpukit.backends.device import Buffer
from gpukit.kernels import runs
from gpukit.kernels.aggregation import measure
from gpukit.kernels.compact import running_totals
from gpukit.kernels.ordering import ROW_NUMBER, collect
from gpukit.kernels.rows import INDEX, ROW, Rows
from gpukit.shader.values import TRUE, Value, read


def matched_pairs(rows: Rows, keep: Value, start: Value, length: Value) -> tuple[Buffer, Buffer, int]:
    """Each pair's row on either side, and the number of pairs. No run is empty.

    Each pair finds its row by a binary search, so a row with a million matches delays no thread.
    """
    (numbers, stops, lengths), kept = collect(rows, keep, [ROW_NUMBER, start + length, length])
    if not kept:
        return numbers, stops, 0
    entries = rows.given({"numbers": numbers, "stops": stops, "lengths": lengths}).numbered(kept)
    total = measure(entries, "add", read("lengths", INDEX)[0])
    entries = entries.given({"ends": running_totals(rows.queue, lengths, kept)})
    owners = runs.starts(entries, read("ends", ROW)[0] - 1, kept, total, "the rows of a join")
    owner = read("owners", INDEX)[0]
    sides = [read("numbers", owner)[0], read("stops", owner)[0] - (read("ends", owner)[0] - INDEX)]
    (left, right), _ = collect(entries.numbered(total).given({"owners": owners}), TRUE, sides)
    return left, right, total
