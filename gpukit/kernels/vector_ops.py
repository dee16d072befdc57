"""Kernels over dense arrays, item by item. Each is bound by memory."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gpukit.backends.array import Array, scratch
from gpukit.backends.device import Capabilities, Queue
from gpukit.kernels import vector_numbers as numbers
from gpukit.kernels.rows import group_count
from gpukit.kernels.vector_numbers import GROUP_SIZE, Dense, DType, Number, Total, groups_for
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel
from gpukit.shader.values import Value, parameter

# Takes a number for each operand and then their dtype.
type Formula = Callable[..., Number]
type Operand = Array | np.generic

_COUNT, _WIDTH = parameter("count"), parameter("width")


def _evaluate(formula: Formula, operands: tuple[Dense | None, ...], index: Value, dtype: DType) -> Number:
    """An operand that is no array is a scalar of `dtype`, given by its words at launch."""
    words = range(max(1, dtype.itemsize // 4))
    items = (
        numbers.promote(operand.load(index), dtype)
        if operand
        else numbers.from_words([parameter(f"scalar{at}_{word}") for word in words], dtype)
        for at, operand in enumerate(operands)
    )
    return formula(*items, dtype)


@lru_cache(maxsize=256)
def map_items(formula: Formula, operands: tuple[Dense | None, ...], out: Dense, device: Capabilities) -> Kernel:
    k = Builder("map_items", GROUP_SIZE)
    with k.loop(k.global_id, _COUNT, k.thread_count) as index:
        out.store(k, index, _evaluate(formula, operands, index, out.dtype))
    return device.check(k.finish())


@lru_cache(maxsize=256)
def sum_items(formula: Formula, operands: tuple[Dense | None, ...], out: Dense, device: Capabilities) -> Kernel:
    """Each workgroup writes the sum of its items."""
    k = Builder("sum_items", GROUP_SIZE)
    total = Total(k, numbers.zero(out.dtype))
    with k.loop(k.global_id, _COUNT, k.thread_count) as index:
        total.set(numbers.add(total.get(), _evaluate(formula, operands, index, out.dtype), out.dtype))
    whole = numbers.workgroup_sum(k, total.get(), out.dtype)
    with k.when(k.local_id.eq(0)):
        out.store(k, k.group_id, whole)
    return device.check(k.finish())


@lru_cache(maxsize=64)
def take_rows(source: Dense, order: Dense, out: Dense, device: Capabilities) -> Kernel:
    k = Builder("take_rows", GROUP_SIZE)
    with k.loop(k.global_id, _COUNT, k.thread_count) as index:
        out.store(k, index, source.load(order.words(index / _WIDTH)[0] * _WIDTH + index % _WIDTH))
    return device.check(k.finish())


def itself(x: Number, _dtype: DType) -> Number:
    return x


def _launch(
    queue: Queue, build: Callable[..., Kernel], formula: Formula, operands: Sequence[Operand], groups: int, out: Array
) -> Array:
    target = Dense.of("out", out)
    arguments: dict[str, Any] = target.bind(out)
    layouts: list[Dense | None] = []
    for at, operand in enumerate(operands):
        if isinstance(operand, Array):
            layouts.append(layout := Dense.of(f"in{at}", operand))
            arguments |= layout.bind(operand) | {"count": operand.size}
        else:
            layouts.append(None)
            words = np.frombuffer(operand.astype(out.dtype).tobytes().ljust(4, b"\0"), np.uint32).tolist()
            arguments |= {f"scalar{at}_{word}": bits for word, bits in enumerate(words)}
    if groups:
        queue.launch(build(formula, tuple(layouts), target, queue.device.capabilities), groups, arguments)
    return out


def apply(queue: Queue, formula: Formula, operands: Sequence[Operand], shape: tuple[int, ...], dtype: DType) -> Array:
    """The formula's value for each item. The arrays among the operands have this shape."""
    out = scratch(queue, shape, dtype)
    return _launch(queue, map_items, formula, operands, groups_for(out.size), out)


def total(queue: Queue, formula: Formula, operands: Sequence[Array], dtype: DType) -> Any:
    """The sum of the formula's values, as a NumPy scalar. Nothing else is read back."""
    groups = group_count(operands[0].size, GROUP_SIZE, queue.device.capabilities, most_per_thread=1 << 14)
    sums = _launch(queue, sum_items, formula, operands, groups, scratch(queue, (groups,), dtype))
    if groups > 1:
        sums = _launch(queue, sum_items, itself, [sums], 1, scratch(queue, (1,), dtype))
    return queue.download(sums.buffers[0], dtype.itemsize, metadata=True).view(dtype)[0]


def take(queue: Queue, source: Array, order: Array) -> Array:
    """`source[order]`."""
    out = scratch(queue, (len(order), *source.shape[1:]), source.dtype)
    origin, listing, target = Dense.of("source", source), Dense.of("order", order), Dense.of("out", out)
    buffers = origin.bind(source) | listing.bind(order) | target.bind(out)
    kernel = take_rows(origin, listing, target, queue.device.capabilities)
    queue.launch(kernel, groups_for(out.size), {**buffers, "count": out.size, "width": out.size // len(order)})
    return out
