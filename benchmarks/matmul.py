"""Time bittrue beside the host's float32 matmul and the other bit-exact simulators, in one run.

`make benchmark` installs the peers and runs this. Each peer's result must equal ours bit for bit.
"""

import os
import platform
import time
from collections.abc import Callable
from functools import partial

os.environ.pop("OPENBLAS_CORETYPE", None)  # A forced, older BLAS kernel would flatter the ratios.

import mmaemu
import numpy as np
import torch
from mmasim.nv_ptx import WGMMA

import bittrue as bt


def seconds(call: Callable[[], object], runs: int = 6) -> float:
    call()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def against_native(size: int = 2048) -> None:
    a, b = torch.randn(2, size, size)
    native = min(seconds(partial(np.matmul, a.numpy(), b.numpy())), seconds(partial(torch.matmul, a, b)))
    print(f"\n{size} cubed, packing included\n{'':24}{'GMAC/s':>8}{'x float32':>11}")
    rows = {"host float32": native}
    for gpu, dtype in (
        ("a100", torch.half),
        ("h100", torch.half),
        ("h100", torch.bfloat16),
        ("h100", torch.float8_e4m3fn),
    ):
        name = f"{gpu} {str(dtype).removeprefix('torch.')}"
        rows[name] = seconds(partial(bt.matmul, a.to(dtype), b.to(dtype), gpu=gpu))
    for scheme in ("mxfp8", "mxfp4", "nvfp4", "int8"):
        operands = bt.quantize(a, scheme), bt.quantize(b, scheme, axis=0)
        rows[f"b200 {scheme}"] = seconds(partial(bt.matmul, *operands, gpu="b200"))
    for name, taken in rows.items():
        print(f"{name:24}{size**3 / taken / 1e9:8.0f}{taken / native:11.1f}")


def sparse_against_dense(size: int = 2048) -> None:
    a, b = torch.randn(2, size, size)
    cases = {}
    for gpu, dtype in (("a100", torch.half), ("b200", torch.bfloat16), ("b200", torch.float8_e4m3fn)):
        left, right = a.to(dtype), b.to(dtype)
        cases[gpu, str(dtype).removeprefix("torch.")] = (left, right), (bt.sparsify(left, prune=True), right)
    for scheme, block in (("mxfp8", 64), ("mxfp4", 64), ("nvfp4", 32), ("int8", None)):
        dense = bt.quantize(a, scheme), bt.quantize(b, scheme, axis=0)
        cases["b200", scheme] = dense, (bt.sparsify(a, scheme, prune=True), bt.quantize(b, scheme, axis=0, block=block))
    print(f"\n{size} cubed, sparse\n{'':24}{'speed-up':>8}")
    for (gpu, name), both in cases.items():  # in turns, so that a busy spell slows both
        turns = [[seconds(partial(bt.matmul, *operands, gpu=gpu), 2) for operands in both] for _ in range(4)]
        dense_seconds, sparse_seconds = np.min(turns, 0)
        print(f"{gpu + ' ' + name:24}{dense_seconds / sparse_seconds:8.2f}")


def with_mmasim(a: torch.Tensor, b: torch.Tensor, types: str) -> torch.Tensor:
    k = 32 // a.element_size()
    instruction, bands = WGMMA("Hopper", f"m64n{b.shape[1]}k{k}.f32.{types}"), []
    for band in a.split(64):
        d = torch.zeros(64, b.shape[1])
        for left, right in zip(band.split(k, 1), b.split(k), strict=True):
            d = instruction(left, right, d)
        bands.append(d)
    return torch.cat(bands)


def against_peers(m: int = 256, n: int = 256, k: int = 1024) -> None:
    x, w, one = torch.randn(m, k), torch.randn(n, k), torch.tensor(1.0)
    half, fp8 = ((x.to(dtype), w.to(dtype).T) for dtype in (torch.half, torch.float8_e4m3fn))
    options = {"out_dtype": torch.float32, "use_fast_accum": True, "profile": "hopper"}
    print(f"\nH100, {m} x {n} x {k}\n{'':24}{'GMAC/s':>8}{'bittrue':>11}{'speed-up':>10}")
    for name, operands, peer in (
        ("mmasim fp16", half, partial(with_mmasim, *half, "f16.f16")),
        ("mmasim e4m3", fp8, partial(with_mmasim, *fp8, "e4m3.e4m3")),
        ("mmaemu e4m3", fp8, partial(mmaemu.scaled_mm, *fp8, one, one, **options)),
    ):
        ours = partial(bt.matmul, *operands, gpu="h100")
        if not torch.equal(ours().view(torch.int32), peer().view(torch.int32)):
            raise SystemExit(f"{name} and bittrue disagree")
        theirs, mine = seconds(peer, 2), seconds(ours, 30)
        print(f"{name:24}{m * n * k / theirs / 1e9:8.3f}{m * n * k / mine / 1e9:11.0f}{theirs / mine:10.0f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    against_native()
    sparse_against_dense()
    against_peers()
