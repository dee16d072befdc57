"""Host work on blocks of a large array, on several cores. NumPy and Polars release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

# More threads than this only contend for the GIL and the memory bus.
_THREADS = min(12, os.cpu_count() or 1)


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so it gets a pool of its own."""
    return ThreadPoolExecutor(_THREADS, thread_name_prefix="gpukit")


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return [function(item) for item in items]
    futures = [_pool(os.getpid()).submit(function, item) for item in items]
    try:
        wait(futures, return_when="FIRST_EXCEPTION")
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])
