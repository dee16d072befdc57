"""What a stored matrix can do, and what the device's layouts share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from gpukit.backends.array import Array
from gpukit.backends.device import Arguments, Buffer, Capabilities, Queue
from gpukit.kernels.spmv_slices import Product
from gpukit.kernels.vector_numbers import Dense, DType
from gpukit.shader.ir import Kernel

# Vectors that share a pass over the matrix. Four Float64 values fill a 32-byte sector of the cache.
MAX_BATCH = 4

type Launch = tuple[Kernel, int, Arguments]


class Layout(ABC):
    """A matrix in device memory. `buffers` are the arguments of its kernels."""

    def __init__(self, rows: int, buffers: Iterable[Arguments]) -> None:
        self.rows = rows
        held = {each for arguments in buffers for each in arguments.values() if isinstance(each, Buffer)}
        self.nbytes = sum(buffer.nbytes for buffer in held)
        self._launches: dict[tuple[Any, ...], list[Launch]] = {}

    @abstractmethod
    def multiply(self, queue: Queue, x: Array, dtype: DType) -> Array:
        """Launch the product with one vector, or with each column of `x`."""

    @abstractmethod
    def _kernels(self, device: Capabilities, product: Product, *others: Dense) -> Iterator[Launch]:
        """The launches for one batch of vectors."""

    def _batch(self, device: Capabilities, dtype: DType) -> int:
        return MAX_BATCH

    def _launch(self, queue: Queue, **arrays: Array) -> None:
        """The arrays are `x`, `y` and any others that `_kernels` takes. All is planned once for a shape and dtype."""
        x = arrays["x"]
        plan = self._launches.get(key := (x.dtype, x.shape))
        layouts = [Dense.of(name, array) for name, array in arrays.items()]
        if plan is None:
            plan = self._launches[key] = list(self._plan(queue.device.capabilities, x.shape, *layouts))
        bound: dict[str, Buffer] = {}
        for layout, array in zip(layouts, arrays.values(), strict=True):
            bound |= layout.bind(array)
        for kernel, groups, arguments in plan:
            queue.launch(kernel, groups, {**arguments, **bound})

    def _plan(
        self, device: Capabilities, shape: tuple[int, ...], x: Dense, y: Dense, *others: Dense
    ) -> Iterator[Launch]:
        vectors, batch = shape[1] if len(shape) == 2 else 1, self._batch(device, y.dtype)
        for first in range(0, vectors, batch):
            product = Product(x, y, min(batch, vectors - first), has_one_vector=vectors == 1)
            for kernel, groups, arguments in self._kernels(device, product, *others):
                yield kernel, groups, {**arguments, "vectors": vectors, "first_vector": first}
