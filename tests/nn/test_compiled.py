"""A layer's second call is one compiled call, with the bits of its first."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import bittrue as bt
from bittrue.formats.schemes import SCHEMES
from bittrue.gemm import compiled
from bittrue.gemm.compiled import Compiled
from bittrue.kernels.cpu import layer
from bittrue.testing import assert_same_bits


@pytest.fixture
def answers(monkeypatch):
    """For each compiled call, whether it had an answer."""
    found, call = [], Compiled.__call__
    monkeypatch.setattr(Compiled, "__call__", lambda *given: found.append(call(*given)) or found[-1])
    with torch.no_grad():
        yield found


def activations(rows, k, dtype=torch.float32):
    """With ties, zeros, a block of zeros, and sizes far apart."""
    for seed, size in enumerate((1, 1e-3, 300, 1e-38, 0)):
        torch.manual_seed(seed)
        x = (torch.randn(rows, k) * 10 ** -(3 * torch.rand(rows, k))).bfloat16().float() * size
        x[:, 32:64] = x[:, 3] = -0.0
        yield x.to(dtype)


def check(model, recipe, inputs, **options):
    inputs = list(inputs)
    with bt.emulate(model, recipe, **options) as run:
        model(torch.ones_like(inputs[0]))
        found = [model(x) for x in inputs]
    assert run.emulated == 1 + len(inputs)
    for x, y in zip(inputs, found, strict=True):
        with bt.emulate(model, recipe, **options):
            assert_same_bits(y, model(x))


def recipe_of(activations, weights=None, **options):
    return bt.Recipe("own", (bt.Rule(weights=weights or activations, activations=activations, **options),))


VARIANTS = [
    scheme.varied(scale_rule=rule)
    for name, scheme in SCHEMES.items()
    for rule in scheme.rules
    if layer.can_narrow(scheme)
    and (rule == scheme.scale_rule or name in ("fp8_row", "mxfp4", "nvfp4", "int8", "mxint8"))
]
OWN = [bt.Scheme("int4", 32, scale="e4m3", global_scale=True), bt.Scheme("e3m2", 48, scale="fp16")]


@pytest.mark.parametrize("scheme", VARIANTS + OWN, ids=lambda scheme: f"{scheme}-{scheme.scale_rule}")
def test_every_scale_rule(scheme, answers):
    check(nn.Linear(200, 40), recipe_of(scheme, "fp8"), activations(3, 200), gpu="ideal")
    assert answers == [True] * 5


@pytest.mark.parametrize(
    ("gpu", "recipe"),
    [
        *(("b200", name) for name in ("bf16", "fp8", "fp8_row", "mxfp8", "mxfp4", "nvfp4", "int8")),
        *(("h100", name) for name in ("fp8", "fp8_block")),
        ("mi300x", "bf16"),
        *(("ideal", name) for name in ("bf16", "w4a16", "nvfp4a16", "nvfp4")),
        ("b200", recipe_of("fp8", "bf16")),
        ("b200", recipe_of("mxfp6")),
        ("h100", recipe_of("fp8_group", promote_every=32)),
    ],
)
@pytest.mark.parametrize(("rows", "k"), [(1, 256), (7, 200)])
@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
def test_recipes(gpu, recipe, rows, k, answers):
    check(nn.Linear(k, 37), recipe, activations(rows, k), gpu=gpu)
    assert len(answers) == 5
    assert all(answers[:3])


@pytest.mark.parametrize("weights", ["int4", "nvfp4", "mxfp4", "nf4", "int8", "fp8", "fp8_block"])
@pytest.mark.parametrize("wide", ["bf16", "fp16"])
def test_weights_that_the_gpu_expands(weights, wide, answers, monkeypatch):
    monkeypatch.setattr(compiled, "_SLAB", 1)
    check(nn.Linear(208, 150), recipe_of(wide, weights), activations(1, 208), gpu="h100")
    assert answers[:3] == [True] * 3


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_and_autocast(recipe, dtype, answers):
    check(nn.Linear(128, 20).to(dtype), recipe, activations(2, 128, dtype), gpu="b200")
    with torch.autocast("cpu", dtype):
        check(nn.Linear(128, 20, bias=False), recipe, (x * 1.003 for x in activations(2, 128)), gpu="b200")
    assert sum(answers) >= 8


def test_gpt2s_layers_and_strided_activations(answers, target):
    check(Conv1D(24, 64), "fp8", (x.T.contiguous().T[None] for x in activations(2, 64)), gpu="b200")
    assert answers[:3] == [True] * 3


@pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4"])
def test_values_that_are_not_finite_take_the_general_path(recipe, answers):
    inputs = [torch.randn(1, 64).index_fill(1, torch.tensor(5), value) for value in (torch.inf, torch.nan)]
    check(nn.Linear(64, 16), recipe, inputs, gpu="b200")
    assert answers == [False, False]


def test_static_scales(answers):
    model, x = nn.Linear(64, 16), 3 * torch.randn(1, 64)
    for recipe in ("fp8", "nvfp4"):
        quantized = bt.quantize_model(model, recipe, gpu="b200", calibration=[torch.randn(8, 64)])
        assert_same_bits(quantized(x), quantized(x))
    assert answers == [True, True]


class Attention(nn.Module):
    """Servers fuse these, so they share a scale."""

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(64, 16) for _ in range(3))

    def forward(self, x):
        return self.q_proj(x)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.q_proj.weight.mul_(1.7),
        lambda model: model.q_proj.weight.data.mul_(1.7),
        lambda model: model.q_proj.bias.data.add_(1),
        lambda model: model.k_proj.weight.data.mul_(7.3),
        lambda model: setattr(model.q_proj, "bias", None),
    ],
)
def test_an_edit_is_seen(edit, answers):
    model, x = nn.ModuleDict({"self_attn": Attention()}), torch.randn(1, 64)
    with bt.emulate(model, "nvfp4", gpu="b200"):
        before = [model.self_attn(x) for _ in range(2)]
        edit(model.self_attn)
        after = [model.self_attn(x) for _ in range(2)]
    assert sum(answers) >= 2
    assert not torch.equal(before[1], after[0])
    with bt.emulate(model, "nvfp4", gpu="b200"):
        assert_same_bits(torch.cat(after), model.self_attn(x).expand(2, -1))


def test_gradients_are_still_recorded_after_calls_without_them(answers):
    model, x = nn.Linear(64, 16), torch.randn(1, 64)
    with bt.emulate(model, "bf16", gpu="b200"):
        model(x), model(x)
        with torch.enable_grad():
            model(x).sum().backward()
    assert (answers, model.weight.grad.shape) == ([True], (16, 64))


def test_callers_on_several_threads():
    quantized, inputs = bt.quantize_model(nn.Linear(512, 300), "mxfp8", gpu="b200"), torch.randn(64, 1, 512)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(quantized), inputs))
    assert_same_bits(torch.cat(found), quantized(inputs[:, 0]).detach())
