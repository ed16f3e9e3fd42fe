"""Time one row through packed weights, beside float32 and the memory's bandwidth, in one run."""

from functools import partial

import numpy as np
import torch
from timing import begin, seconds

import bittrue as bt


def against_memory(k: int = 8192, n: int = 16384) -> None:
    """Bandwidth is the fastest of three ways to read the float32 weights once. All take turns, so that a busy spell
    slows all."""
    x, w = torch.randn(1, k), torch.randn(n, k)
    schemes = "mxfp4", "nvfp4", "int4", "nf4", "int8", "fp8", "mxfp8"
    copies = {scheme: [bt.quantize(w, scheme).T for _ in range(4)] for scheme in schemes}  # so that none stays cached

    def each_copy(scheme: str) -> None:
        for weights in copies[scheme]:
            bt.matmul(x, weights, gpu="ideal")

    calls = [partial(torch.matmul, x, w.T), partial(torch.matmul, x, w.view(k, n)), w.sum]
    calls += [partial(each_copy, scheme) for scheme in schemes]
    best = np.min([[seconds(call, 1) for call in calls] for _ in range(15)], 0)
    native, bandwidth = min(best[:2]), w.nbytes / min(best[:3])
    print(f"\n1 x {k} x {n}, with memory read at {bandwidth / 1e9:.0f} GB/s")
    print(f"{'':24}{'x float32':>10}{'GB/s':>7}{'of bandwidth':>14}")
    for scheme, taken in zip(schemes, best[3:] / 4, strict=True):
        rate = copies[scheme][0].nbytes / taken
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
