"""Time one row through packed weights, beside float32 and the memory's bandwidth, in one run."""

from functools import partial

import numpy as np
import torch
from timing import begin, seconds

import bittrue as bt


def against_memory(k: int = 8192, n: int = 16384) -> None:
    """Bandwidth is the fastest of three ways to read the float32 weights once."""
    x, w = torch.randn(1, k), torch.randn(n, k)
    native = min(seconds(partial(torch.matmul, x, right)) for right in (w.T, w.view(k, n)))
    bandwidth = w.nbytes / min(native, seconds(w.sum))
    print(f"\n1 x {k} x {n}, with memory read at {bandwidth / 1e9:.0f} GB/s")
    print(f"{'':24}{'x float32':>10}{'GB/s':>7}{'of bandwidth':>14}")
    for scheme in ("mxfp4", "nvfp4", "int4", "nf4", "int8", "fp8", "mxfp8"):
        copies = [bt.quantize(w, scheme).T for _ in range(4)]  # in turn, so that none stays in the cache
        taken = seconds(lambda: [bt.matmul(x, each, gpu="ideal") for each in copies], 12) / len(copies)  # noqa: B023
        rate = copies[0].nbytes / taken
        print(f"{scheme:24}{taken / native:10.2f}{rate / 1e9:7.0f}{rate / bandwidth:14.0%}")


def many_rows(m: int = 512, k: int = 4096, n: int = 4096) -> None:
    x, w = torch.randn(m, k), torch.randn(n, k)
    calls = partial(torch.matmul, x, w.T), partial(bt.matmul, x, bt.quantize(w, "nvfp4").T, gpu="ideal")
    native, taken = np.min([[seconds(call, 1) for call in calls] for _ in range(3)], 0)
    print(f"\n{m} x {k} x {n}, nvfp4 a slab at a time: {taken / native:.2f} x float32")


if __name__ == "__main__":
    begin()
    against_memory()
    many_rows()
