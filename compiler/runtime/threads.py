"""TVM's thread pool, without its traps.

Each calling thread has a pool of its own. Left alone, that pool uses half the cores, ignores the process's affinity,
and hangs the child of a fork, in which its workers no longer exist.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import tvm_ffi

_SHARE_THESE_CORES = -3


class _Pool(threading.local):
    size = 0
    stand_in: ThreadPoolExecutor | None = None
    """After a fork: a new thread, which makes this one's calls."""


_pool = _Pool()


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def call_with_pool(size: int, function: Callable[..., object], *args: int) -> None:
    if _pool.stand_in:
        _pool.stand_in.submit(call_with_pool, size, function, *args).result()
        return
    if _pool.size != size:
        cores = usable_cores()
        configure = tvm_ffi.get_global_func("runtime.config_threadpool")
        configure(_SHARE_THESE_CORES, min(size, len(cores)), list(map(str, cores)))
        _pool.size = size
    function(*args)


def _abandon_pool() -> None:
    if _pool.size or _pool.stand_in:
        _pool.stand_in = ThreadPoolExecutor(1)


os.register_at_fork(after_in_child=_abandon_pool)
