"""What the benchmarks share."""

import platform
import time
from collections.abc import Callable

import torch


def seconds(call: Callable[[], object], runs: int = 6, before: Callable[[], object] = int) -> float:
    """The best of some runs, after one that builds the kernels."""
    call()
    times = []
    for _ in range(runs):
        before()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def begin() -> None:
    torch.manual_seed(0)
    print(f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
