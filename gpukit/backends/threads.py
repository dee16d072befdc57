"""Host work on blocks of a large array, on several cores. NumPy and Polars release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

# More threads than this only contend for the GIL and the memory bus.
_THREADS = min(12, os.cpu_count() or 1)
# Threads start only when they are needed, and each waits on a device.
_DEVICE_THREADS = 64


@cache
def _pool(threads: int, _process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so it gets a pool of its own."""
    return ThreadPoolExecutor(threads, thread_name_prefix="gpukit")


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return [function(item) for item in items]
    futures = [_pool(_THREADS, os.getpid()).submit(function, item) for item in items]
    try:
        wait(futures, return_when="FIRST_EXCEPTION")
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])


def on_each[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """All at once, for work on several devices, which may itself use `parallel_map`. The caller takes the first."""
    futures = [_pool(_DEVICE_THREADS, os.getpid()).submit(function, item) for item in items[1:]]
    try:
        return [function(items[0]), *map(Future.result, futures)]
    finally:
        wait([future for future in futures if not future.cancel()])
        futures.clear()  # or an error's traceback would hold them, and the items, in a cycle
