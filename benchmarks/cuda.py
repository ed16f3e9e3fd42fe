"""Time the Triton kernels on a CUDA GPU. A sample of each result must equal the CPU kernels' bit for bit."""

from collections.abc import Callable
from functools import partial

import timing
import torch
import triton

import bittrue as bt


def seconds(call: Callable[[], object]) -> float:
    """Until the GPU has finished."""
    return timing.seconds(lambda: (call(), torch.cuda.synchronize()), 5)


def stored(x: torch.Tensor, inputs: torch.dtype | str, axis: int) -> object:
    if isinstance(inputs, torch.dtype):
        return x.to(inputs)
    return bt.quantize(x, inputs, axis=axis, amax=8.0 if inputs == "nvfp4" else None)


def products(size: int = 4096) -> None:
    a, b = torch.randn(2, size, size, device="cuda")
    print(f"\n{size} cubed, packing included\n{'':24}{'GMAC/s':>8}{'one row, ms':>13}")
    for gpu, inputs in (
        ("a100", torch.half),
        ("h100", torch.half),
        ("b200", torch.bfloat16),
        ("h100", torch.float8_e4m3fn),
        *(("b200", scheme) for scheme in ("mxfp8", "mxfp4", "nvfp4", "int8")),
    ):
        left, right, row = stored(a, inputs, 1), stored(b, inputs, 0), stored(a[:1], inputs, 1)
        sample = bt.matmul(stored(a[::61].cpu(), inputs, 1), stored(b.cpu(), inputs, 0), gpu=gpu)
        bt.testing.assert_same_bits(bt.matmul(left, right, gpu=gpu)[::61], sample)
        whole, one = (seconds(partial(bt.matmul, x, right, gpu=gpu)) for x in (left, row))
        print(f"{gpu + ' ' + str(inputs).removeprefix('torch.'):24}{size**3 / whole / 1e9:8.0f}{one * 1e3:13.2f}")


def quantisers(size: int = 4096) -> None:
    x = torch.randn(size, size, device="cuda")
    print(f"\nQuantising {size} x {size} float32\n{'':24}{'ms':>8}")
    for scheme in ("fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4"):
        bt.testing.assert_same_bits(*(bt.quantize(each, scheme).dequantize() for each in (x, x.cpu())))
        print(f"{scheme:24}{seconds(partial(bt.quantize, x, scheme)) * 1e3:8.2f}")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA GPU.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    products()
    quantisers()
