"""Each torch operation that holds a matrix product, rewritten as calls of one GEMM.

Every function takes that GEMM first, then torch's own arguments, and returns float32 or wider, or the final dtype.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.nn.ops.flash import Pattern


class Gemm(Protocol):
    def __call__(
        self, x: Tensor, w: Tensor, op: str | None = None, sources: Sequence[Tensor] = (), last: bool = False
    ) -> Tensor:
        """x [..., M, K] times w [..., N, K] transposed.

        `op` says that w is the weight of a "linear" or "conv" layer. `sources` are the tensors that x and w were
        rearranged from, by which a weight is recognised. `last` says that nothing will be added to the result, so it
        may come already rounded to the operation's dtype.
        """


def _plus(y: Tensor, addend: Tensor | None) -> Tensor:
    if addend is None:
        return y
    return y + addend if y.requires_grad else y.add_(addend)


def linear(gemm: Gemm, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    y = gemm(rows, torch.atleast_2d(weight), "linear", last=bias is None)
    return _plus(y.reshape((*input.shape[:-1], *weight.shape[:-1])), bias)


def matmul(gemm: Gemm, input: Tensor, other: Tensor) -> Tensor:
    y = gemm(torch.atleast_2d(input), other[None] if other.ndim == 1 else other.mT)
    y = y.squeeze(-2) if input.ndim == 1 else y
    return y.squeeze(-1) if other.ndim == 1 else y


def mm(gemm: Gemm, input: Tensor, mat2: Tensor) -> Tensor:
    return matmul(gemm, input, mat2)


def addmm(gemm: Gemm, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    y = matmul(gemm, mat1, mat2)
    y = y if alpha == 1 else y * alpha
    return y.add(input, alpha=beta) if beta else y  # With beta = 0, torch ignores even a NaN in the input.


def baddbmm(gemm: Gemm, input: Tensor, batch1: Tensor, batch2: Tensor, **factors: float) -> Tensor:
    return addmm(gemm, input, batch1, batch2, **factors)


def addbmm(gemm: Gemm, input: Tensor, batch1: Tensor, batch2: Tensor, **factors: float) -> Tensor:
    return addmm(gemm, input, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), **factors)


def grouped_mm(
    gemm: Gemm, input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Rows sorted by expert, times each expert's weight."""
    if input.ndim == mat2.ndim == 3:
        return _plus(torch.stack([gemm(x, w.mT) for x, w in zip(input, mat2, strict=True)]), bias)
    if offs is None or (input.ndim, mat2.ndim) != (2, 3) or bias is not None:
        raise NotImplementedError
    y, ends = input.new_zeros((len(input), mat2.shape[2]), dtype=torch.float32), offs.tolist()
    for weight, start, end in zip(mat2, [0, *ends], ends, strict=False):
        if end > start:
            y[start:end] = gemm(input[start:end], weight.mT, "linear")
    return y


def einsum(gemm: Gemm, equation: str, *operands: Any) -> Tensor:
    """Contract from left to right, each pair in one batched GEMM."""
    tensors = list(operands[0] if isinstance(operands[0], list | tuple) else operands)
    subscripts, result = _subscripts(equation, tensors)
    x, on_x = tensors[0], subscripts[0]
    for i, (w, on_w) in enumerate(zip(tensors[1:], subscripts[1:], strict=True), 2):
        x, on_x = _contract(gemm, x, on_x, w, on_w, result + "".join(subscripts[i:]))
    return torch.einsum(f"{on_x}->{result}", x)


def _subscripts(equation: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with "..." spelt out."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        raise BittrueError(f"einsum {equation!r} has {len(terms)} subscripts for {len(tensors)} operands.")
    hidden = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, tensors, strict=True)]
    spare = "".join(sorted(set("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ") - set(equation)))[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    spelt = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return spelt, result.replace("...", spare)


def _contract(gemm: Gemm, x: Tensor, on_x: str, w: Tensor, on_w: str, kept: str) -> tuple[Tensor, str]:
    shared = [letter for letter in dict.fromkeys(on_x) if letter in on_w]
    batch, summed = ("".join(letter for letter in shared if (letter in kept) == keep) for keep in (True, False))
    rows, columns = ("".join(c for c in dict.fromkeys(on) if c in kept and c not in shared) for on in (on_x, on_w))
    if not summed:
        return torch.einsum(f"{on_x},{on_w}->{batch}{rows}{columns}", x, w), batch + rows + columns
    left = torch.einsum(f"{on_x}->{batch}{rows}{summed}", x)
    right = torch.einsum(f"{on_w}->{batch}{columns}{summed}", w)
    depth = torch.broadcast_shapes(left.shape[-len(summed) :], right.shape[-len(summed) :])
    free = [side.shape[len(batch) : -len(summed)] for side in (left, right)]
    left, right = (
        side.expand(*side.shape[: -len(summed)], *depth).reshape(*side.shape[: len(batch)], size.numel(), depth.numel())
        for side, size in zip((left, right), free, strict=True)
    )
    y = gemm(left, right, sources=(x, w))
    return y.reshape((*y.shape[:-2], *free[0], *free[1])), batch + rows + columns


def tensordot(gemm: Gemm, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    of_a, of_b = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    on_a, on_b = [chr(ord("a") + i) for i in range(a.ndim)], [chr(ord("A") + i) for i in range(b.ndim)]
    for i, j in zip(of_a, of_b, strict=True):
        on_b[j] = on_a[i]
    kept = "".join(letter for letter in on_a + on_b if (letter in on_a) != (letter in on_b))
    return _contract(gemm, a, "".join(on_a), b, "".join(on_b), kept)[0]


def _each(value: int | Sequence[int], count: int) -> list[int]:
    return [value] * count if isinstance(value, int) else list(value) * (count // len(value))


def conv(
    gemm: Gemm,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    dims = weight.ndim - 2
    dilations = _each(dilation, dims)
    if padding == "same":
        totals = [gap * (size - 1) for gap, size in zip(dilations, weight.shape[2:], strict=True)]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = [(pad, pad) for pad in _each(0 if padding == "valid" else padding, dims)]
    filters = weight.unflatten(0, (groups, -1))
    return _implicit_gemm(gemm, input, filters, weight, bias, _each(stride, dims), pads, dilations)


def conv_transpose(
    gemm: Gemm,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """An ordinary convolution, with the filter flipped, over the input with zeros between its elements."""
    dims = weight.ndim - 2
    strides, dilations = _each(stride, dims), _each(dilation, dims)
    sizes = [(size - 1) * step + 1 for size, step in zip(input.shape[-dims:], strides, strict=True)]
    spaced = input.new_zeros(*input.shape[:-dims], *sizes)
    places: Any = ..., *(slice(None, None, step) for step in strides)
    spaced[places] = input
    edges = zip(dilations, weight.shape[2:], _each(padding, dims), _each(output_padding, dims), strict=True)
    pads = [(gap * (size - 1) - pad, gap * (size - 1) - pad + more) for gap, size, pad, more in edges]
    filters = weight.flip(list(range(2, weight.ndim))).unflatten(0, (groups, -1)).transpose(1, 2)
    return _implicit_gemm(gemm, spaced, filters, weight, bias, [1] * dims, pads, dilations)


def _implicit_gemm(
    gemm: Gemm,
    x: Tensor,
    filters: Tensor,  # [groups, out, in, *window]
    source: Tensor,
    bias: Tensor | None,
    strides: list[int],
    pads: list[tuple[int, int]],
    dilations: list[int],
) -> Tensor:
    """K runs over the window's positions, and within each over the channels, as in a channels-last kernel."""
    dims, groups = len(pads), len(filters)
    batched = x.ndim == dims + 2
    patches = F.pad(x if batched else x[None], [edge for pad in reversed(pads) for edge in pad])
    patches = patches.movedim(1, -1).contiguous()
    for axis, (size, step, gap) in enumerate(zip(filters.shape[3:], strides, dilations, strict=True), 1):
        patches = patches.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    places = patches.shape[: dims + 1]
    patches = patches.movedim(dims + 1, -1).unflatten(-1, (groups, -1)).movedim(-2, 0)
    left = patches.reshape(groups, places.numel(), patches.shape[dims + 2 :].numel())
    y = gemm(left, filters.movedim(2, -1).flatten(2), "conv", (x, source))
    y = _plus(y.movedim(0, 1).reshape(*places, groups * filters.shape[1]), bias).movedim(-1, 1).contiguous()
    return y if batched else y[0]


def attention(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """This one takes the fused kernel in place of the GEMM."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    seed = int(torch.randint(1 << 62, ())) if dropout_p else 0
    pattern = Pattern(scale, is_causal, dropout=dropout_p, seed=seed)
    return attend(query, key, value, None if attn_mask is None else torch.atleast_2d(attn_mask), pattern, enable_gqa)


def _reflected(gemm: Gemm, other: Tensor, input: Tensor) -> Tensor:
    return matmul(gemm, input, other)


def _table() -> dict[Any, Callable[..., Tensor]]:
    by_name: dict[Callable[..., Tensor], str] = {
        linear: "linear",
        matmul: "matmul __matmul__ mv dot",
        _reflected: "__rmatmul__",
        mm: "mm bmm",
        addmm: "addmm addmm_ addmv addmv_",
        baddbmm: "baddbmm baddbmm_",
        addbmm: "addbmm addbmm_",
        grouped_mm: "_grouped_mm",
        einsum: "einsum",
        tensordot: "tensordot",
        conv: "conv1d conv2d conv3d",
        conv_transpose: "conv_transpose1d conv_transpose2d conv_transpose3d",
        attention: "scaled_dot_product_attention",
    }
    return {
        getattr(home, name): lowered
        for lowered, spellings in by_name.items()
        for name in spellings.split()
        for home in (torch, Tensor, F, torch.linalg)
        if hasattr(home, name)
    }


LOWERINGS = _table()
