"""a @ b + c on a real CUDA GPU, with c in the tensor core's accumulator, for `bittrue probe`.

A library GEMM would not do: cuBLAS adds c after the products, and may split K. This needs Triton, which CUDA builds of
torch bring with them on Linux.
"""

from typing import Any

import torch
import triton
import triton.language as tl

TILE = 64  # large enough for Triton to choose wgmma on Hopper and tcgen05 on Blackwell


@triton.jit
def chain(a, b, c, n, k, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """c += a [m, k] times b [n, k] transposed, in one chain of instructions."""
    span = tl.arange(0, TILE)
    rows, columns = tl.program_id(0) * TILE + span, tl.program_id(1) * TILE + span
    out = c + rows[:, None] * n + columns[None, :]
    total = tl.load(out)
    for start in range(0, k, TILE):
        left = tl.load(a + rows[:, None] * k + (start + span)[None, :])
        right = tl.load(b + columns[None, :] * k + (start + span)[:, None])
        total = tl.dot(left, right, total, input_precision="tf32")
    tl.store(out, total)


def dot(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, device: str = "cuda") -> torch.Tensor:
    """From CPU tensors: a [m, k], b [k, n] and a float32 c [m, n]."""

    def padded(x: torch.Tensor) -> Any:
        whole = torch.zeros([size + -size % TILE for size in x.shape], dtype=x.dtype)
        whole[: x.shape[0], : x.shape[1]] = x
        return whole.to(device)

    left, right, total = padded(a), padded(b.T), padded(c)
    chain[len(left) // TILE, len(right) // TILE](left, right, total, len(right), left.shape[1], TILE)
    result: torch.Tensor = total[: c.shape[0], : c.shape[1]].cpu()
    return result
