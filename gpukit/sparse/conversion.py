"""The steps that both layouts take to convert CSR arrays on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukit.backends.array import store
from gpukit.backends.device import Arguments, Buffer, Queue, padded
from gpukit.kernels import spmv_pack
from gpukit.kernels.spmv_pack import DICTIONARY_BITS, STRANGER_BITS, Run
from gpukit.kernels.spmv_slices import CHUNK, SLICE_LANES, Slice, Values, bits_for
from gpukit.kernels.vector_numbers import Number, groups_for
from gpukit.shader.ir import Kernel
from gpukit.shader.values import Value
from gpukit.sparse.compressed import Compressed

# A row of words for each key, in rising order.
type Keys = NDArray[np.uint32]

MAX_KEYS = 1 << DICTIONARY_BITS
# Entries that the host looks at. Most matrices with too many distinct keys show it in these.
_SAMPLE = 1024


class Segment(NamedTuple):
    """Consecutive entries, as they were uploaded. Each plane that they become fits one binding."""

    start: int
    stop: int
    arguments: Arguments


def upload_segments(queue: Queue, matrix: Compressed, cuts: Sequence[int]) -> list[Segment]:
    segments = []
    for start, stop in pairwise(cuts):
        (indices,), (data,) = (
            store(queue.device, array[start:stop]).buffers for array in (matrix.indices, matrix.data)
        )
        arguments = {"indices": indices, "data": data, "first_entry": start, "entries": stop - start}
        segments.append(Segment(start, stop, arguments | {"lanes": padded(-(-(stop - start) // CHUNK), SLICE_LANES)}))
    return segments


def launch_lanes(queue: Queue, kernel: Kernel, arguments: Arguments) -> None:
    queue.launch(kernel, groups_for(arguments["lanes"]), arguments)


def find_keys(
    queue: Queue,
    segments: Sequence[Arguments],
    length: Value,
    key: Number,
    keys_of: Callable[[NDArray[np.intp]], Keys],
    most: int,
) -> Keys | None:
    """The distinct keys of all entries, or none if there are over `most`.

    `key` says how a kernel finds an entry's key, and `keys_of` how the host does for some entries.
    The host starts from a sample, and the device looks for keys that are missing until it finds none.
    """
    entries = sum(segment["entries"] for segment in segments)
    keys: Keys = np.unique(keys_of(np.linspace(0, entries - 1, min(entries, _SAMPLE), dtype=np.intp)), axis=0)
    while len(keys) <= most:
        table = queue.scratch(4 * (len(key) + 1) << STRANGER_BITS, zeroed=True)
        known = key_arguments(queue, keys) | {"strangers": table}
        for segment in segments:
            launch_lanes(queue, spmv_pack.find_strangers(length, key), {**segment, **known})
        cells = queue.download(table, table.nbytes, metadata=True).view(np.uint32).reshape(-1, len(key) + 1)
        if not cells[:, 0].any():
            break
        keys = np.unique(np.concatenate([keys, cells[cells[:, 0] == 1, 1:]]), axis=0)
    return keys if len(keys) <= most else None


def key_arguments(queue: Queue, keys: Keys) -> dict[str, Any]:
    return {"keys": queue.upload(keys.ravel()), "last_key": len(keys) - 1}


def distinct_values(queue: Queue, matrix: Compressed, segments: Sequence[Segment], run: Run) -> Keys | None:
    """Values are told apart by their bits, so that zeros keep their sign."""

    def words_of(entries: NDArray[np.intp]) -> Keys:
        unsigned = matrix.data[entries].view(f"u{min(matrix.data.itemsize, 4)}")
        return np.asarray(unsigned, np.uint32).reshape(len(entries), -1)

    arguments = [segment.arguments for segment in segments]
    return find_keys(queue, arguments, run.length, run.value(matrix.data.dtype), words_of, MAX_KEYS)


@dataclass(frozen=True)
class Conversion:
    """A matrix on its way into a layout. Its values go by way of `dictionary`, if it has one."""

    queue: Queue
    matrix: Compressed
    segments: Sequence[Segment]
    dictionary: Keys | None

    @property
    def values(self) -> Values:
        dtype = self.matrix.data.dtype
        if self.dictionary is None:
            return Values(dtype, 8 * dtype.itemsize, are_plain=True)
        return Values(dtype, bits_for(len(self.dictionary)) if len(self.dictionary) > 1 else 0, are_plain=False)

    def pack(self, kernel: Kernel, lines: int, bits: int, arguments: Arguments) -> Buffer:
        plane = self.queue.device.allocate(plane_bytes(lines, bits))
        launch_lanes(self.queue, kernel, {**arguments, "plane": plane})
        return plane

    def pack_values(self, run: Run, where: Slice, lines: int, arguments: Arguments) -> dict[str, Buffer]:
        """The buffers from which a product reads a segment's values."""
        item, bits, buffers = run.value(self.values.dtype), self.values.bits, {}
        if self.dictionary is not None:
            item, arguments = (spmv_pack.code_of(item),), {**arguments, **key_arguments(self.queue, self.dictionary)}
            buffers["dictionary"] = arguments["keys"]
        if bits:
            kernel = spmv_pack.pack_plane(run.length, item, bits, where.value_line, where.width, 0)
            buffers["values"] = self.pack(kernel, lines, bits, arguments)
        return buffers


def plane_bytes(lines: int, bits: int) -> int:
    return lines * SLICE_LANES * max(bits, 32) // 8
