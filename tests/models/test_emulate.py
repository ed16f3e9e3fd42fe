import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import bittrue as bt
from bittrue.nn.ops import operands as storing
from bittrue.testing import assert_same_bits
from tests.support.models import OPERATIONS, Apply, build, error, recipe_file

pytestmark = pytest.mark.filterwarnings("error::bittrue.BittrueWarning")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(("name", "count"), [("llama", 19), ("gpt2", 13), ("mixtral", 23), ("vit", 18), ("resnet", 10)])
def test_every_product_of_a_model_is_emulated(name, count, mode):
    model, x = build(name)
    before = model(x).logits
    with bt.emulate(model, recipe="fp16", gpu="h100") as run, mode():
        y = model(x).logits
    assert (run.emulated, run.escaped, run.unused_rules, run.evidence) == (count, {}, [], "captured")
    assert 0 < error(y, before) < 5e-3
    assert torch.equal(model(x).logits, before)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    "name",
    [
        "fp32",
        "tf32",
        "fp8",
        "fp8_row",
        "fp8_block",
        "mxfp8",
        "mxfp6",
        "mxfp4",
        "nvfp4",
        "int8",
        "w8a16",
        "w4a16",
        "nvfp4a16",
        "mxfp4a16",
    ],
)
def test_each_recipe_on_a_gpu_is_near_its_ideal(name):
    model, x = nn.Linear(200, 24), torch.randn(7, 200)
    found = []
    for gpu in ("b200", "ideal"):
        with bt.emulate(model, name, gpu=gpu):
            found.append(model(x))
    assert error(*found) < (5e-3 if name.endswith("16") else 1e-5)
    assert (name == "fp32") == (error(found[0], model(x)) < 1e-6)


@pytest.mark.parametrize(
    ("recipe", "gpu", "options"), [("bf16", "a100", {}), ("nvfp4", "b200", {}), ("fp8", "h100", {"promote_every": 128})]
)
def test_a_linear_layer_has_the_bits_of_matmul(recipe, gpu, options):
    linear, conv1d, x = nn.Linear(300, 32), Conv1D(32, 300), torch.randn(5, 300)
    conv1d.weight.data, conv1d.bias.data = linear.weight.data.T.contiguous(), linear.bias.data
    expected = bt.matmul(x, linear.weight.T, gpu=gpu, inputs=recipe, **options) + linear.bias
    for layer in (linear, conv1d):
        with bt.emulate(layer, recipe, gpu=gpu):
            assert_same_bits(layer(x), expected)
            assert_same_bits(layer.forward(x), expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_equal_torchs_where_nothing_rounds(name):
    function, *shapes = OPERATIONS[name]
    module, operands = Apply(function), [torch.randint(-2, 3, shape).float() for shape in shapes]
    with bt.emulate(module, gpu="h100") as run:
        y = module(*operands)
    assert torch.equal(y, function(*operands))
    assert (run.emulated > 0, run.escaped) == (True, {})


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "float"])
def test_attention(mask):
    allowed = torch.rand(5, 6) < 0.7
    allowed[0] = False
    options = {"causal": {"is_causal": True}, "bool": {"attn_mask": allowed}, "float": {"attn_mask": torch.randn(5, 6)}}
    module = Apply(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True, **options.get(mask, {"scale": 0.1})))
    x = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8)
    with bt.emulate(module, "fp16", gpu="v100") as run:
        y = module(*x)
    assert run.emulated == 2
    assert 0 < error(y, module(*x)) < 2e-3


def test_multihead_attention_is_opened():
    model, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 5, 32)
    with bt.emulate(model, "fp16", gpu="a100") as run, torch.no_grad():
        y = model(x)
    assert (run.emulated, run.escaped) == (6, {})
    assert 0 < error(y, model(x)) < 1e-3


def test_autocast_sets_the_operands_and_the_result():
    model, x = nn.Linear(64, 8, bias=False), torch.randn(3, 64)
    with bt.emulate(model, "nvfp4", gpu="b200"), torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    assert_same_bits(y, bt.matmul(x.bfloat16(), model.weight.T, gpu="b200", inputs="nvfp4").bfloat16())


def test_rotary_angles_stay_in_float32():
    module, x = Apply(torch.matmul), (torch.rand(8, 1), torch.arange(3000.0)[None])
    with bt.emulate(module, gpu="h100") as run:
        y = module(*x)
    assert torch.equal(y, x[0] @ x[1])
    assert (run.emulated, run.native) == (0, 1)


@pytest.mark.parametrize("kind", ["eager", "grouped_mm", "batched_mm"])
def test_experts_are_quantised_and_their_router_is_not(kind):
    model, x = build("mixtral", experts_implementation=kind)
    with bt.emulate(model, "mxfp4", gpu="b200") as run:
        model(x)
    bits = {name: weight.bits for name, weight in run.weights.items() if "layers.0.mlp" in name}
    assert {name.split("mlp.")[1]: each for name, each in bits.items()} == {
        "gate.weight": 16,
        "experts.gate_up_proj": 4.25,
        "experts.down_proj": 4.25,
    }


def test_scaled_mm():
    a, b = torch.randn(16, 256).to(torch.float8_e4m3fn), torch.randn(32, 256).to(torch.float8_e4m3fn).T
    scale = torch.tensor(0.3)
    module = Apply(lambda: torch._scaled_mm(a, b, scale, scale_b=scale, out_dtype=torch.float32, use_fast_accum=True))
    with bt.emulate(module, gpu="rtx4060") as run:
        assert_same_bits(module(), bt.scaled_mm(a, b, scale, scale, gpu="rtx4060", out="fp32", fast_accum=True))
    assert run.emulated == 1


def test_weights_are_quantised_once_and_again_when_they_change(monkeypatch):
    shapes = []
    monkeypatch.setattr(storing, "quantize", lambda x, *a, **k: shapes.append(x.shape) or bt.quantize(x, *a, **k))
    model, x = nn.Linear(32, 8, bias=False), torch.randn(3, 32)
    with bt.emulate(model, "mxfp4", gpu="b200"), torch.no_grad():
        first, _ = model(x), model(x)
        assert shapes.count((8, 32)) == 1
        model.weight.mul_(2)
        assert torch.equal(model(x), 2 * first)
        model.weight.data = model.weight.data * 2
        assert torch.equal(model(x), 4 * first)


def test_fused_layers_share_their_scale():
    model, _ = build("llama")
    attention, x = model.model.layers[0].self_attn, torch.randn(3, 64)
    attention.k_proj.weight.data *= 7.3
    with bt.emulate(model, "nvfp4", gpu="b200"):
        y = attention.q_proj(x)
    fused = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    assert_same_bits(y, bt.matmul(x, fused.T, gpu="b200", inputs="nvfp4")[:, :64])


def test_a_tied_head_is_quantised_only_when_named_and_the_embedding_never(tmp_path):
    model, x = build("llama")
    before = copy.deepcopy(model.state_dict())
    for recipe, bits in (("mxfp8", 16), (recipe_file(tmp_path, 'match = "lm_head"\nrecipe = "mxfp8"'), 8.25)):
        with bt.emulate(model, recipe, gpu="b200") as run:
            model(x)
        assert run.weights["model.embed_tokens.weight"].bits == bits
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def test_the_first_rule_wins_and_an_idle_one_is_reported(tmp_path):
    model, x = build("llama")
    rules = 'match = "layers.1"', 'match = "down_proj"\nweights = "int8"', 'match = "up_prj"', 'recipe = "mxfp4"'
    with pytest.warns(bt.BittrueWarning, match=r"'up_prj'.*model\.layers\.0\.mlp\.up_proj"):
        with bt.emulate(model, recipe_file(tmp_path, *rules), gpu="b200") as run:
            model(x)
    found = [run.weights[f"model.layers.{name}_proj.weight"].bits for name in ("1.mlp.down", "0.mlp.down", "0.mlp.up")]
    assert (found, run.unused_rules) == ([16, 8 + 32 / 96, 4.25], ["up_prj"])


def test_a_rule_may_cover_convolutions(tmp_path):
    model, x = nn.Conv2d(32, 4, 1, bias=False), torch.randn(1, 32, 3, 3)
    with bt.emulate(model, recipe_file(tmp_path, 'ops = ["conv"]\nrecipe = "nvfp4"'), gpu="b200"):
        y = model(x)
    assert_same_bits(y.reshape(4, 9), bt.matmul(model.weight.flatten(1), x.reshape(32, 9), gpu="b200", inputs="nvfp4"))


def test_calibration_fixes_the_activation_scale():
    model, sample, x = nn.Linear(32, 8, bias=False), torch.randn(50, 32), torch.randn(3, 32)
    with bt.emulate(model, "fp8", gpu="b200", calibration=[sample[:25], sample[25:]]):
        y = model(x)
    a = bt.quantize(x, "fp8", amax=sample.abs().max())
    assert_same_bits(y, bt.matmul(a, bt.quantize(model.weight, "fp8").T, gpu="b200"))


def test_a_missing_format_is_refused_unless_fallback_is_asked_for():
    model, x = nn.Linear(32, 8), torch.randn(3, 32)
    with pytest.raises(bt.BittrueError, match=r"b200.*fallback=True"), bt.emulate(model, "nvfp4", gpu="a100"):
        pass
    with bt.emulate(model, "nvfp4", gpu="a100", fallback=True) as run:
        y = model(x)
    with bt.emulate(model, "nvfp4a16", gpu="a100"):
        assert_same_bits(y, model(x))
    assert "weight-only" in str(run)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_product_that_escapes_is_reported(mode):
    model = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 4))
    with pytest.warns(bt.BittrueWarning, match="escaped"), bt.emulate(model, gpu="h100") as run, mode():
        model(torch.randn(3, 1, 4))
    assert all(place.startswith("1: ") for place in run.escaped)


def test_backward_after_the_block_is_refused_and_the_model_is_restored():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    with bt.emulate(model, gpu="h100"):
        loss = model(torch.randn(3, 4)).sum()
    with pytest.raises(bt.BittrueError, match="block has ended"):
        loss.backward()
    model(torch.randn(3, 4)).sum().backward()
    assert model[0].weight.grad is not None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_inside_the_block_is_an_ordinary_model(clone):
    model, x = nn.Linear(4, 4, bias=False), torch.randn(3, 4)
    with bt.emulate(model, "mxfp4", gpu="b200"):
        twin = clone(model)
    twin.weight.data *= 2
    assert torch.equal(twin(x), 2 * model(x))


def test_a_float64_model_follows_the_recipe_too():
    model, x = nn.Linear(32, 4, bias=False).double(), torch.randn(3, 32).double()
    with bt.emulate(model, "mxfp4a16", gpu="b200") as run:
        assert model(x).dtype == torch.float64
    assert run.emulated == 1


def test_blocks_do_not_nest():
    model = nn.Linear(4, 4)
    with bt.emulate(model, gpu="h100"), pytest.raises(bt.BittrueError, match="already"), bt.emulate(model, gpu="a100"):
        pass


def test_generation_on_another_thread():
    model, x = build("llama")
    with bt.emulate(model.bfloat16(), "fp8", gpu="h100") as run:
        thread = threading.Thread(
            target=model.generate, args=(x[:1],), kwargs={"max_new_tokens": 3, "min_new_tokens": 3}
        )
        thread.start()
        thread.join()
    assert (run.emulated, run.escaped) == (3 * 19, {})


def test_a_product_outside_any_forward_is_counted():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    with pytest.warns(bt.BittrueWarning, match="weight, outside any forward"), bt.emulate(model, gpu="h100") as run:
        _ = model(x) @ model.weight @ x.T
    assert (run.emulated, run.escaped.total(), run.native) == (1, 1, 1)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.jacfwd])
def test_function_transforms_are_refused(transform):
    model = nn.Linear(4, 4)
    with bt.emulate(model, gpu="h100"), pytest.raises(bt.BittrueError, match=r"torch\.func"):
        transform(lambda x: model(x).sum())(torch.randn(3, 4))


def test_a_run_can_be_pickled():
    model = nn.Linear(32, 32)
    with bt.emulate(model, "te_fp8_delayed", gpu="h100", health=1) as run:
        model(torch.randn(16, 32)).sum().backward()
    again = pickle.loads(pickle.dumps(run))
    assert (again, again.health, again.state_dict()) == (run, run.health, run.state_dict())
