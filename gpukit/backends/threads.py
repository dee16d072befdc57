"""Host work on blocks of a large array, on several cores. NumPy and Polars release the GIL."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

# More threads than this only contend for the GIL and the memory bus.
_THREADS = min(12, os.cpu_count() or 1)
# Threads start only when they are needed, and each waits on a device.
_DEVICE_THREADS = 64
# Polars' handler of Ctrl-C has the system resume any wait that has no time limit.
PATIENCE = 0.1


@cache
def _pool(threads: int, _purpose: str, _process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so it gets a pool of its own."""
    return ThreadPoolExecutor(threads, thread_name_prefix="gpukit")


def _has_pools() -> bool:
    """They take no work once the main thread has ended, while other threads and `atexit` still run."""
    return threading.main_thread().is_alive()


def may_use_threads() -> bool:
    """Not from a thread that Python did not start. If it is one of Polars', ours could wait for it in turn."""
    return _has_pools() and not isinstance(threading.current_thread(), threading._DummyThread)


def _is_settled[R](futures: Sequence[Future[R]]) -> bool:
    """A frame of its own, since an error's traceback would hold these sets, and so the error, in a cycle."""
    done, running = wait(futures, PATIENCE, "FIRST_EXCEPTION")
    return not running or any(map(Future.exception, done))


def _results[R](futures: Sequence[Future[R]]) -> list[R]:
    """Or the first one's error, with no wait for those after it."""
    while not _is_settled(futures):
        pass
    return [future.result() for future in futures]


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return _mapped(function, items, "any work") if may_use_threads() else list(map(function, items))


def parallel_copy[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`parallel_map` of work that never waits for Polars' threads. One of those can therefore wait for it."""
    return _mapped(function, items, "copies") if _has_pools() else list(map(function, items))


def _mapped[T, R](function: Callable[[T], R], items: Sequence[T], purpose: str) -> list[R]:
    if len(items) < 2:
        return list(map(function, items))
    futures = [_pool(_THREADS, purpose, os.getpid()).submit(function, item) for item in items]
    try:
        return _results(futures)
    finally:
        wait([future for future in futures if not future.cancel()])
        futures.clear()


def on_each[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """All at once, for work on several devices, which may itself use `parallel_map`. The caller takes the first."""
    if not may_use_threads():
        return list(map(function, items))
    futures = [_pool(_DEVICE_THREADS, "devices", os.getpid()).submit(function, item) for item in items[1:]]
    try:
        return [function(items[0]), *_results(futures)]
    except Exception:  # after Ctrl-C, the other devices end their work unheeded
        wait([future for future in futures if not future.cancel()])
        raise
    finally:
        futures.clear()  # or an error's traceback would hold them, and the items, in a cycle
