import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import bittrue as bt
from bittrue.nn.ops import linear as executing
from bittrue.testing import assert_same_bits
from tests.support.models import Apply, error, recipe_file


def qkv(queries=37, keys=50, heads=4, kv_heads=2, depth=16):
    torch.manual_seed(0)
    return torch.randn(2, heads, queries, depth), *torch.randn(2, 2, kv_heads, keys, depth)


@pytest.mark.parametrize("queries", [1, 37, 50, 61])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [0, 1, 20])
@pytest.mark.parametrize("padded", [False, True])
def test_masks_windows_and_groups(queries, causal, window, padded):
    x, padding = qkv(queries), torch.arange(50) < torch.tensor([50, 21]).view(2, 1, 1, 1)
    behind = torch.arange(queries)[:, None] + 50 - queries - torch.arange(50)
    allowed = ((behind >= 0) | (not causal)) & (behind.abs() < (window or 99)) & (padding | (not padded))
    found = bt.attention(*x, gpu="ideal", causal=causal, window=window, mask=padding if padded else None, tile=16)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(*x, allowed, enable_gqa=True))


@pytest.mark.parametrize(("gpu", "inputs"), [("h100", "bf16"), ("v100", "fp16"), ("h100", "fp8"), ("b200", "fp8")])
def test_it_is_an_online_softmax_whose_output_stays_in_the_accumulator(gpu, inputs):
    q, k, v = (x[0, 0] for x in qkv(keys=96, depth=64))
    scores, element, boost, unit = bt.matmul(q, k.T, gpu=gpu, inputs=inputs) * 0.125, inputs, 1, 1
    found = bt.attention(q, k, v, gpu=gpu, inputs=inputs, tile=32)
    if inputs == "fp8":
        held = bt.quantize(v, "fp8")
        v, element, boost, unit = bt.decode(held.codes, "e4m3"), "e4m3", 256, held.scales.item() / 256
    out, total, top = torch.zeros(37, 64), 0, torch.full((37, 1), -torch.inf)
    for keys in (slice(64, 96), slice(32, 64), slice(0, 32)):
        top, before = torch.maximum(top, scores[:, keys].amax(1, keepdim=True)), top
        weights, decay = (scores[:, keys] - top).exp(), (before - top).exp()
        out = bt.matmul(weights * boost, v[keys], out * decay, gpu=gpu, inputs=element)
        total = total * decay + weights.sum(1, keepdim=True)
    assert_same_bits(found, out * (unit / total))


@pytest.mark.parametrize(
    ("inputs", "low", "high"),
    [("fp16", 1e-4, 1e-3), ("bf16", 1e-3, 1e-2), ("fp8", 1e-2, 0.08), ("mxfp8", 1e-2, 0.1), ("nvfp4", 0.08, 0.3)],
)
def test_the_error_of_each_format(inputs, low, high):
    x = qkv(300, 300, depth=64)
    expected = F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True)
    assert low < error(bt.attention(*x, gpu="b200", inputs=inputs, causal=True), expected) < high


def test_numpy_in_numpy_out():
    x = [each.bfloat16() for each in qkv()]
    found = bt.attention(
        *(each.float().numpy().astype(ml_dtypes.bfloat16) for each in x), gpu="h100", mask=np.zeros(50)
    )
    assert found.dtype == ml_dtypes.bfloat16
    assert_same_bits(found, bt.attention(*x, gpu="h100"))
    narrow = bt.attention(*(each.to(torch.float8_e4m3fn) for each in x), gpu="h100")
    assert narrow.dtype == torch.bfloat16
    assert error(narrow.float(), torch.from_numpy(found.astype("f4"))) < 0.1


def test_emulate_uses_it():
    module, x = Apply(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True)), qkv(200, 200)
    with bt.emulate(module, gpu="h100"):
        assert_same_bits(module(*x), bt.attention(*x, gpu="h100", inputs="bf16", causal=True))


@pytest.mark.parametrize("kind", ["causal", "bool", "bias", "shared bias"])
@pytest.mark.parametrize(
    ("recipe", "gpu", "limit"), [("fp32", "ideal", 2e-6), ("fp16", "h100", 2e-3), ("fp8", "h100", 0.12)]
)
def test_gradients(kind, recipe, gpu, limit, tmp_path):
    x, masks = qkv(140, 270), {"bias": torch.randn(2, 4, 140, 270), "shared bias": torch.randn(1, 270)}
    x = [each.clone().requires_grad_() for each in (*x, *([masks[kind]] if kind in masks else []))]
    allowed = (torch.rand(140, 270) < 0.5) & (torch.arange(140)[:, None] > 0)
    options = {"causal": {"is_causal": True}, "bool": {"attn_mask": allowed}}.get(kind, {})
    module = Apply(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True, **options))
    dy = torch.randn(2, 4, 140, 16)
    expected = torch.autograd.grad(module(*x), x, dy)
    with bt.emulate(
        module, recipe_file(tmp_path, f'ops = ["matmul"]\nrecipe = "{recipe}"'), gpu=gpu, dtype="fp16"
    ) as run:
        found = torch.autograd.grad(module(*x), x, dy)
    assert run.emulated == 6
    assert max(map(error, found, expected)) < limit


def test_dropout_is_the_same_in_both_passes(tmp_path):
    q, k, _ = (each[0, 0].clone().requires_grad_() for each in qkv(20, 200))
    v, dy = torch.eye(200, requires_grad=True), torch.randn(20, 200)
    module = Apply(lambda: F.scaled_dot_product_attention(q, k, v, dropout_p=0.25))
    with bt.emulate(module, recipe_file(tmp_path, 'ops = ["matmul"]\nrecipe = "fp32"'), gpu="ideal"):
        found = torch.autograd.grad(y := module(), (q, k, v), dy)
    assert 0.22 < (y == 0).float().mean() < 0.28
    expected = torch.autograd.grad(((q @ k.T / 4).softmax(1) * (y != 0) / 0.75) @ v, (q, k, v), dy)
    torch.testing.assert_close(found, expected)


def test_no_product_is_larger_than_a_tile(monkeypatch):
    sizes, multiply = [], executing.multiply
    monkeypatch.setattr(executing, "multiply", lambda *x: sizes.append((y := multiply(*x)).size) or y)
    module, x = Apply(F.scaled_dot_product_attention), torch.randn(1, 1000, 8, requires_grad=True)
    with (
        bt.emulate(module, gpu="h100"),
        torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t),
    ):
        module(x, x, x).sum().backward()
    assert max(sizes) == 1000 * 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.zeros(2, 3, 50, 16), "v": torch.zeros(2, 3, 50, 16)}, "kv_heads divides heads"),
        ({"v": torch.zeros(2, 2, 49, 16)}, "do not fit"),
        ({"q": torch.zeros(16)}, "give floats of shape"),
        ({"q": np.zeros((2, 4, 37, 16), int)}, "give floats"),
        ({"q": torch.zeros(2, 4, 37, 16).half()}, "inputs='bf16'"),
        ({"mask": torch.ones(2, 50, dtype=torch.bool)}, r"\[batch, 1, 1, keys\]"),
        ({"mask": torch.ones(50, dtype=torch.long)}, "booleans"),
        ({"window": -1}, "window=-1"),
        ({"scale": torch.nan}, "finite"),
        ({"inputs": "fp8", "gpu": "a100"}, "a100 has no instruction"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(bt.BittrueError, match=message):
        bt.attention(**dict(zip("qkv", qkv(), strict=True)) | {"gpu": "h100"} | change)


@pytest.mark.parametrize("heads", [(6, 6), (6, 2), (2, 3)])
def test_keys_and_values_may_have_different_numbers_of_heads(heads):
    module, q = Apply(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True)), qkv(heads=6)[0]
    k, v = (torch.randn(2, count, 9, 16) for count in heads)
    with bt.emulate(module, "fp16", gpu="h100"):
        found = module(q, k, v)
    assert 0 < error(found, module(q, k, v)) < 1e-3
