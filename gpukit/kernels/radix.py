"""A stable radix sort of long keys, which lie in one buffer for each of their words.

The rows are cut into spans, one per workgroup. Each pass takes one digit, lowest first: a kernel
counts each span's digits, the next sums those counts, and the third moves each row after all rows
with a lower digit, or with the same digit in an earlier place. Memory traffic bounds it: a pass
reads and writes every word.
"""

from collections.abc import Sequence
from functools import cache

from gpukit.backends.device import Buffer, Capabilities, Queue
from gpukit.kernels.compact import scan_cells, workgroup_scan
from gpukit.kernels.rows import group_count
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel, Memory
from gpukit.shader.types import U32
from gpukit.shader.values import Value, constant, parameter, read

_LENGTH, _SPAN, _SPANS, _SHIFT, _MASK = map(parameter, ("length", "span", "spans", "shift", "mask"))
# Threads that rank their rows together: one for each bit of a word.
_TEAM = 32
# Rows that a thread moves at once: in a sort that fills the device, and in a smaller one.
_MANY_ITEMS, _FEW_ITEMS = 16, 1
# Words that move with the key's in one launch. WebGPU promises eight bindings.
_MAX_OTHERS = 2


def _digit(word: Value) -> Value:
    return word >> _SHIFT & _MASK


def _span(k: Builder) -> tuple[Value, Value]:
    start = (k.group_id * _SPAN).min(_LENGTH)
    return start, start + _SPAN.min(_LENGTH - start)


@cache
def count_digits(size: int) -> Kernel:
    """Write how often each digit occurs in each span to "counts". A workgroup has a thread per digit."""
    k, copies = Builder("count_digits", size), 8  # of the counters, so that equal digits collide less
    seen, (start, stop) = Memory("seen", U32, atomic=True, length=size * copies), _span(k)
    for copy in range(copies):
        k.store(seen, k.local_id + copy * size, constant(0))
    k.barrier()
    with k.loop(start / 4 + k.local_id, stop / 4, size) as quad:
        for word in read("key", quad, 4):
            k.atomic("add", seen, _digit(word) * copies + (k.local_id & copies - 1), constant(1))
    with k.loop((stop & ~3).max(start) + k.local_id, stop, size) as row:
        k.atomic("add", seen, _digit(read("key", row)[0]) * copies, constant(1))
    k.barrier()
    total = sum((k.load(seen, k.local_id * copies + copy) for copy in range(copies)), constant(0))
    k.store(Memory("counts", U32, atomic=False), k.local_id * _SPANS + k.group_id, total)
    return k.finish()


@cache
def sum_counts(size: int) -> Kernel:
    """Replace each count by the sum of those of earlier spans. The digits' totals go after them all."""
    k = Builder("sum_counts", size)
    counts, cells, total = Memory("counts", U32, atomic=False), scan_cells(k), k.variable(constant(0))
    with k.loop(0, _SPANS, size) as first:
        span, found = first + k.local_id, k.variable(constant(0))
        with k.when(span < _SPANS):
            found.set(k.load(counts, k.group_id * _SPANS + span))
        before, added = workgroup_scan(k, cells, found.get())
        with k.when(span < _SPANS):
            k.store(counts, k.group_id * _SPANS + span, total.get() + before)
        total.set(total.get() + added)
    with k.when(k.local_id.eq(0)):
        k.store(counts, _SPANS * size + k.group_id, total.get())
    return k.finish()


@cache
def move_rows(size: int, items: int, others: int) -> Kernel:
    """Move "key" and "other0", ... to "moved_key" and so on, a tile at a time.

    A tile is put in order in workgroup memory first, so that neighbouring threads write
    neighbouring words.
    """
    k, teams = Builder("move_rows", size), size // _TEAM
    places = Memory("places", U32, atomic=False, length=teams * size)
    peers = Memory("peers", U32, atomic=True, length=teams * size)
    tile_words = Memory("tile_words", U32, atomic=False, length=items * size)
    targets, cells = Memory("targets", U32, atomic=False, length=size), scan_cells(k)
    digit_cells = [k.local_id + team * size for team in range(teams)]
    slots = [k.local_id + item * size for item in range(items)]
    first_cell, (start, stop) = k.local_id / _TEAM * size, _span(k)

    lower_digits, _ = workgroup_scan(k, cells, read("counts", _SPANS * size + k.local_id)[0])
    target = k.variable(lower_digits + read("counts", k.local_id * _SPANS + k.group_id)[0])
    for cell in digit_cells:
        k.store(peers, cell, constant(0))
    with k.loop(start, stop, items * size) as tile:
        rows = [
            tile + k.local_id / _TEAM * (_TEAM * items) + k.local_id % _TEAM + item * _TEAM for item in range(items)
        ]
        # Rows past the end get the highest digit, and so the tile's last slots.
        keys = [(row < stop).select(read("key", row.min(stop - 1))[0], -1) for row in rows]
        k.compute(*keys)
        for cell in digit_cells:
            k.store(places, cell, constant(0))
        k.barrier()
        ranks = [_rank_in_team(k, peers, places, first_cell + _digit(key)) for key in keys]
        k.barrier()

        counts = [k.load(places, cell) for cell in digit_cells]
        place, _ = workgroup_scan(k, cells, found := sum(counts, constant(0)))
        k.store(targets, k.local_id, target.get() - place)
        target.set(target.get() + found)
        for cell, count in zip(digit_cells, counts, strict=True):
            k.store(places, cell, place)
            place += count
        k.barrier()
        order = [k.load(places, first_cell + _digit(key)) + rank for key, rank in zip(keys, ranks, strict=True)]

        destinations: list[Value] = []
        for name in ("key", *(f"other{number}" for number in range(others))):
            words = keys if name == "key" else [read(name, row.min(stop - 1))[0] for row in rows]
            k.compute(*words)
            for slot, word in zip(order, words, strict=True):
                k.store(tile_words, slot, word)
            k.barrier()
            words = [k.load(tile_words, slot) for slot in slots]
            destinations = destinations or [k.load(targets, _digit(w)) + s for w, s in zip(words, slots, strict=True)]
            for slot, destination, word in zip(slots, destinations, words, strict=True):
                with k.when(slot < stop - tile):
                    k.store(Memory(f"moved_{name}", U32, atomic=False), destination, word)
            k.barrier()
    return k.finish()


def _rank_in_team(k: Builder, peers: Memory, seen: Memory, cell: Value) -> Value:
    """How many of a team's rows before this one have its digit. Threads with one digit meet in one cell."""
    own = constant(1) << k.local_id % _TEAM
    k.atomic("add", peers, cell, own)
    k.barrier()
    everyone, earlier = k.load(peers, cell), k.load(seen, cell)
    k.barrier()
    ahead = everyone & own - 1
    k.compute(rank := earlier + ahead.popcount())
    with k.when(ahead.eq(0)):
        k.store(seen, cell, earlier + everyone.popcount())
        k.atomic("add", peers, cell, -everyone)  # a store would race with the next round
    return rank


def _group_size(capabilities: Capabilities) -> int:
    return 256 if capabilities.max_group_size >= 256 and capabilities.workgroup_bytes >= 36 << 10 else 128


def sort(queue: Queue, buffers: list[Buffer], widths: Sequence[int], length: int, *, keeps_key: bool) -> list[Buffer]:
    """Sort by the key whose words, of these widths, are the first buffers. The others move along.

    The buffers given are overwritten. Unless it `keeps_key`, only those others are given back.
    """
    capabilities = queue.device.capabilities
    size, items = _group_size(capabilities), _MANY_ITEMS if length > 4 * capabilities.concurrent_threads else _FEW_ITEMS
    tiles = -(-length // (size * items))
    spans = group_count(tiles * size, size, capabilities, most_per_thread=1 << 10)
    counts = queue.scratch(4 * size * (spans + 1), zeroed=False)
    shared = {"counts": counts, "length": length, "spans": spans, "span": -(-tiles // spans) * size * items}
    spares = [queue.scratch(buffer.nbytes, zeroed=not length) for buffer in buffers]
    for word, width in enumerate(widths if length else ()):
        passes = -(-width // (size.bit_length() - 1))
        others = [at for at in range(len(buffers)) if at > word or (keeps_key and at < word)]
        for turn in range(passes):
            shift, end = width * turn // passes, width * (turn + 1) // passes
            arguments = shared | {"key": buffers[word], "moved_key": spares[word]}
            arguments |= {"shift": shift, "mask": (1 << end - shift) - 1}
            queue.launch(count_digits(size), spans, arguments)
            queue.launch(sum_counts(size), size, arguments)
            for first in range(0, max(len(others), 1), _MAX_OTHERS):
                moving = others[first : first + _MAX_OTHERS]
                for number, at in enumerate(moving):
                    arguments |= {f"other{number}": buffers[at], f"moved_other{number}": spares[at]}
                queue.launch(move_rows(size, items, len(moving)), spans, arguments)
            buffers, spares = spares, buffers
    return buffers if keeps_key else buffers[len(widths) :]
