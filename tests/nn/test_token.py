"""Attention for one new token has the bits of the general path."""

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import bittrue as bt
from bittrue.kernels.llvm import target as targets
from bittrue.nn.ops import token
from bittrue.testing import assert_same_bits


class Attend(torch.nn.Module):
    def forward(self, *tensors):
        return F.scaled_dot_product_attention(*tensors, enable_gqa=True)


@pytest.fixture
def both(monkeypatch):
    """Gives a call's result as it is and by the general path, and whether the kernels answered each time."""
    attend = token.attend

    @torch.no_grad()
    def run(call):
        if not targets.current().halves:
            pytest.skip("this CPU has only the general path")
        answers = []
        monkeypatch.setattr(token, "attend", lambda *given: answers.append(attend(*given)) or answers[-1])
        quick = call()
        monkeypatch.setattr(token, "attend", lambda *_: None)
        return quick, call(), [each is not None for each in answers]

    return run


def tensors(keys, dtype=torch.float32):
    torch.manual_seed(keys)
    q, k, v = 3 * torch.randn(2, 1, 6, 32), torch.randn(2, keys, 2, 32), torch.randn(2, keys, 2, 48)
    return [x.to(dtype).transpose(1, 2) for x in (q, k, v)]


@pytest.mark.parametrize(
    ("gpu", "dtype"), [("b200", torch.float32), ("h100", torch.bfloat16), ("v100", torch.float16)], ids=str
)
def test_lengths_about_the_tiles(gpu, dtype, both, target):
    with bt.emulate(model := Attend(), "fp16" if gpu == "v100" else "bf16", gpu=gpu) as run:
        for keys in (1, 7, 17, 127, 128, 129, 256, 700):
            quick, general, answered = both(lambda: model(*tensors(keys, dtype)))  # noqa: B023
            assert answered == [True]
            assert_same_bits(quick, general)
    assert run.emulated == 8 * 4


@pytest.mark.parametrize("shape", [(2, 1, 1, 300), (6, 1, 300), (1, 300)])
@pytest.mark.parametrize("kind", [torch.bool, torch.float32, torch.bfloat16])
def test_masks(shape, kind, both):
    given, seen = tensors(300), torch.rand(shape) < 0.5
    seen[..., 250:] = False
    seen[1:2] = False
    mask = seen if kind == torch.bool else torch.randn(shape).masked_fill(~seen, -torch.inf).to(kind)
    with bt.emulate(model := Attend(), gpu="b200"), torch.autocast("cpu", enabled=kind == torch.bfloat16):
        quick, general, answered = both(lambda: model(*given, mask))
    assert answered == [True]
    assert_same_bits(quick, general)


@pytest.mark.parametrize("gpu", ["b200", "ideal"])
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_values_that_are_not_finite_take_the_general_path(gpu, which, value, both):
    given = tensors(20)
    given[which][0, 1, 0, 5] = value
    with bt.emulate(model := Attend(), "bf16", gpu=gpu):
        quick, general, answered = both(lambda: model(*given))
    assert answered == [False]
    assert_same_bits(quick, general)


def test_ideal_arithmetic_differs_only_in_the_order_of_its_sums(both, target):
    with bt.emulate(model := Attend(), "bf16", gpu="ideal"):
        quick, general, answered = both(lambda: model(*tensors(200)))
    assert answered == [True]
    assert (quick - general).abs().median() < 1e-6
    torch.testing.assert_close(quick, general, atol=2e-3, rtol=0)  # A probability may round the other way.


@pytest.mark.parametrize("cache", [None, "e4m3", "e5m2"])
def test_a_generated_text_has_the_same_logits(cache, both):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 99}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)).eval()
    recipe, ids = bt.Recipe("own", bt.Recipe.load("nvfp4").rules, kv_cache=cache), torch.randint(3, 99, (2, 9))
    quantized = bt.quantize_model(model, recipe, gpu="b200", calibration=[ids[:, :4]])
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    quick, general, answered = both(lambda: torch.stack(quantized.generate(ids, pad_token_id=0, **options).logits))
    assert answered == [False] * 2 + [True] * 6
    assert_same_bits(quick, general)
