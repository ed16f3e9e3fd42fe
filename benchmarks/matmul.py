"""Time bittrue beside the host's float32 matmul and the other bit-exact simulators, in one run.

`make benchmark` installs the peers and runs this. Each peer's result must equal ours bit for bit.
"""

import itertools
import os
import time
from functools import partial

os.environ.pop("OPENBLAS_CORETYPE", None)  # A forced, older BLAS kernel would flatter the ratios.
if NARROW := os.environ.get("BITTRUE_CPU") == "avx2":  # unless the yardstick is to be held to the same instructions
    os.environ.update(OPENBLAS_CORETYPE="Haswell", MKL_ENABLE_INSTRUCTIONS="AVX2", ATEN_CPU_CAPABILITY="avx2")

import mmaemu
import numpy as np
import torch
from mmasim.nv_ptx import WGMMA
from timing import begin, seconds

import bittrue as bt


def native_seconds(a: torch.Tensor, b: torch.Tensor, runs: int = 6) -> float:
    taken = min(seconds(partial(np.matmul, a.numpy(), b.numpy()), runs), seconds(partial(torch.matmul, a, b), runs))
    time.sleep(0.2)  # OpenBLAS's threads spin for a while.
    return taken


def stored(a: torch.Tensor, b: torch.Tensor, name: str) -> tuple[object, object]:
    if dtype := {"fp16": torch.half, "bf16": torch.bfloat16}.get(name):
        return a.to(dtype), b.to(dtype)
    return bt.quantize(a, name), bt.quantize(b, name, axis=-2)


def against_native(size: int = 2048) -> None:
    a, b = torch.randn(2, size, size)
    native = native_seconds(a, b)
    print(f"\n{size} cubed, packing included\n{'':24}{'GMAC/s':>8}{'x float32':>11}")
    rows = {"host float32": native}
    for gpu, dtype in (
        ("a100", torch.half),
        ("h100", torch.half),
        ("h100", torch.bfloat16),
        ("h100", torch.float8_e4m3fn),
        ("mi100", torch.half),
        ("mi250x", torch.half),
        ("mi300x", torch.half),
        ("mi300x", torch.float8_e4m3fnuz),
    ):
        name = f"{gpu} {str(dtype).removeprefix('torch.')}"
        rows[name] = seconds(partial(bt.matmul, a.to(dtype), b.to(dtype), gpu=gpu), 4)
    for scheme in ("mxfp8", "mxfp4", "nvfp4", "int8"):
        operands = bt.quantize(a, scheme), bt.quantize(b, scheme, axis=0)
        rows[f"b200 {scheme}"] = seconds(partial(bt.matmul, *operands, gpu="b200"))
    rows["b200 mxfp4, with a c"] = seconds(partial(bt.matmul, *stored(a, b, "mxfp4"), a, gpu="b200"))
    for name, taken in rows.items():
        print(f"{name:24}{size**3 / taken / 1e9:8.0f}{taken / native:11.2f}")


def model_shapes() -> None:
    names = "bf16", "fp8", "mxfp8", "nvfp4"
    print(f"\nB200, time over float32's\n{'':36}" + "".join(f"{name:>8}" for name in names))
    for what, (*batch, m, k, n) in {
        "layer": (512, 576, 1536),
        "head": (512, 576, 49152),
        "one row": (1, 4096, 4096),
        "attention": (9, 512, 64, 128),
        "small batches": (512, 32, 64, 32),
        "gradient": (128, 2048, 128),
    }.items():
        a, b = torch.randn(*batch, m, k), torch.randn(*batch, n, k).mT
        if what == "gradient":  # half zeros, and the rest spread over 12 decades
            a *= 10 ** -(12 * torch.rand(m, k)) * (torch.rand(m, k) < 0.5)
        runs = 2 if what == "head" else 30
        native = native_seconds(a, b, runs)
        ratios = [seconds(partial(bt.matmul, *stored(a, b, name), gpu="b200"), runs) / native for name in names]
        shape = " x ".join(map(str, (*batch, m, k, n)))
        print(f"{what + ', ' + shape:36}" + "".join(f"{ratio:8.2f}" for ratio in ratios))


def threads() -> None:
    """The last column is a product straight after one of torch's, over a product on its own."""
    most, small = torch.get_num_threads(), torch.randn(256, 256)
    print(f"\n{f'B200, {most} threads':36}{'speed-up':>8}{'after torch':>13}")
    for (m, k, n), name in itertools.product(((2048, 2048, 2048), (512, 576, 1536)), ("torch", "bf16", "nvfp4")):
        a, b = torch.randn(m, k), torch.randn(n, k).T
        call = partial(torch.matmul, a, b) if name == "torch" else partial(bt.matmul, *stored(a, b, name), gpu="b200")
        turns = []
        for _ in range(8 if m > 512 else 60):
            torch.set_num_threads(1)
            one = seconds(call, 1)
            torch.set_num_threads(most)
            turns.append((one, seconds(call, 1), seconds(call, 1, before=partial(torch.matmul, small, small))))
        one, every, after = np.min(turns, 0)
        print(f"{f'{name}, {m} x {k} x {n}':36}{one / every:8.2f}{after / every:13.2f}")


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
        turns = [[seconds(partial(bt.matmul, *operands, gpu=gpu), 2) for operands in both] for _ in range(3)]
        dense_seconds, sparse_seconds = np.min(turns, 0)
        print(f"{gpu + ' ' + name:24}{dense_seconds / sparse_seconds:8.2f}")


def quantisers(size: int = 4096) -> None:
    x = torch.randn(size, size).numpy()
    copy = seconds(x.copy, 10)
    print(f"\nQuantising {size} x {size} float32\n{'':24}{'x copy':>8}")
    for scheme in ("mxfp8", "mxfp4", "nvfp4"):
        print(f"{scheme:24}{seconds(partial(bt.quantize, x, scheme), 10) / copy:8.2f}")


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
    begin()
    against_native()
    if not NARROW:
        model_shapes()
        threads()
        sparse_against_dense()
        quantisers()
        against_peers()
