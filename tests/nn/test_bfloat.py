"""Ideal linear layers on the CPU's BF16 instructions."""

import numpy as np
import pytest
import torch

import bittrue as bt
from bittrue.gemm import slabs
from bittrue.kernels.llvm.target import targets
from bittrue.nn.ops import bfloat
from bittrue.testing import assert_same_bits

native = pytest.mark.skipif("avx512bf16" not in targets()["host"].features, reason="needs a CPU with BF16 instructions")


@pytest.fixture
def taken(monkeypatch):
    """Whether each product that could take the path did."""
    found, real = [], bfloat.linear
    monkeypatch.setenv("BITTRUE_CPU", "host")
    monkeypatch.setattr(slabs, "SIZE", 1)
    monkeypatch.setattr(bfloat, "linear", lambda *given: (y := real(*given), found.append(y is not None))[0])
    return found


def forward(layer, x, recipe, dtype=torch.bfloat16, gpu="ideal"):
    with bt.emulate(layer, recipe, gpu=gpu, dtype="bf16"), torch.autocast("cpu", dtype):
        return layer(x)


def sample(bias=False):
    torch.manual_seed(0)
    return torch.nn.Linear(165, 600, bias), torch.randn(40, 165) * 10 ** torch.randn(40, 1)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp6", "mxfp8", "mxfp8_e5m2", "fp8"])
def test_values_without_their_tensor_scale_are_exact(name, target):
    x = (np.random.default_rng(0).standard_normal((37, 165)) * np.logspace(-3, 3, 165)).astype(np.float32)
    held = bt.quantize(x, name)
    scales = np.ones_like(held.scales) if held.scheme.block == "tensor" else held.scales
    bare = bt.Quantized.from_codes(held.scheme, held.codes, scales, None if held.global_scale is None else 1)
    assert_same_bits(bfloat._unscaled(held, None).float(), bare.dequantize())


@native
@pytest.mark.parametrize("recipe", ["bf16", "fp8", "mxfp8", "mxfp4", "nvfp4", "nvfp4a16", "te_nvfp4"])
def test_the_result_is_the_float32_one_rounded_once(recipe, taken, monkeypatch):
    layer, x = sample()
    y = forward(layer, x, recipe)
    with torch.no_grad():
        assert_same_bits(forward(layer, x, recipe), y.detach())
    assert taken == [True, True]
    monkeypatch.setattr(bfloat, "linear", lambda *given: None)
    usual = forward(layer, x, recipe)
    # The order of a float32 sum differs, which tips a rare result over a tie. Rounding twice would change a quarter.
    assert (y != usual).float().mean() < 0.002
    assert ((y - usual).abs() <= 2**-7 * usual.abs().amax(1, keepdim=True)).all()


@native
def test_gradients_are_unchanged(taken, monkeypatch):
    def gradient():
        layer, x = sample()
        with bt.emulate(layer, "te_mxfp8", gpu="ideal"):
            with torch.autocast("cpu"):
                y = layer(x)
            y.backward(torch.randn_like(y))
        return layer.weight.grad

    ours = gradient()
    assert taken == [True]
    monkeypatch.setattr(bfloat, "linear", lambda *given: None)
    assert_same_bits(ours, gradient())


@native
def test_what_it_cannot_hold_exactly_goes_the_usual_way(taken):
    layer, x = sample()
    for recipe in ("fp8_row", "fp8_block", "int8", "fp8+2:4", "fp16", "w4a16"):
        forward(layer, x, recipe)
    forward(layer, x, "fp8", gpu="b200")
    assert forward(layer, x * 1e-33, "fp8").abs().max() > 0
    assert taken == [False] * 8
    forward(layer, x, "fp8", torch.float16)
    forward(*sample(bias=True), "fp8")
    assert len(taken) == 8
