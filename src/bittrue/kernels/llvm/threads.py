"""Running one kernel on several threads.

After each operation torch's OpenMP threads spin for a while, and would take the cores from any threads of ours. So
where torch is loaded, kernels run on those very threads.
"""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

from bittrue.base.errors import check_count

_MOST = 1024
_forked = False  # OpenMP's threads do not survive a fork, and it would wait for them for ever


def count() -> int:
    if chosen := os.environ.get("BITTRUE_THREADS"):
        check_count("BITTRUE_THREADS", int(chosen) if chosen.isdecimal() else chosen, 1, _MOST)
        return int(chosen)
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(function: Callable[[int], None], address: int, tasks: int) -> None:
    if tasks <= 1 or (threads := count()) <= 1:
        function(address)
    elif parallel := openmp():
        parallel(function, ctypes.c_void_p(address), threads, 0)
    else:
        helpers: list[Future[None]] = []
        try:
            helpers.extend(_pool().submit(function, address) for _ in range(min(threads, tasks) - 1))
            function(address)
        finally:  # Even on Ctrl-C: the helpers write to arrays that the caller is about to free.
            wait(helpers)


def openmp() -> Any:
    """`GOMP_parallel`, if kernels run on torch's threads."""
    return _openmp() if "torch" in sys.modules and not (_forked or multiprocessing.parent_process()) else None


@cache
def _openmp() -> Any:
    from bittrue.compat.torch import openmp_parallel

    return openmp_parallel()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST, "bittrue")


def _after_fork() -> None:
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
