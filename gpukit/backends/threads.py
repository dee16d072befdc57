"""Host work on blocks of a large array, on all cores. NumPy and Arrow release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

# More threads than this only contend for the GIL and the memory bus.
_THREADS = min(16, os.cpu_count() or 1)


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="gpukit")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
