"""The backward products of emulate: their values, their bits, and the ways that people train."""

import copy

import accelerate
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import bittrue as bt
from bittrue.testing import assert_same_bits
from tests.support.models import OPERATIONS, Apply, build, error, recipe_file

pytestmark = pytest.mark.filterwarnings("error::bittrue.BittrueWarning")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def gradients(model, x):
    model.zero_grad()
    torch.manual_seed(1)
    logits = model(x).logits
    logits.backward(torch.randn_like(logits))
    return [p.grad.clone() for p in model.parameters()]


def one_step(layer, x, dy):
    layer.zero_grad()
    x = x.clone().requires_grad_()
    y = layer(x)
    y.backward(dy)
    return y.detach(), x.grad, layer.weight.grad


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "vit", "resnet"])
def test_ideal_fp32_gradients_are_autograds_and_a_gpus_are_near(name, tmp_path):
    model, x = build(name)
    expected = torch.cat([each.flatten() for each in gradients(model, x)])
    every = recipe_file(tmp_path, 'recipe = "fp32"\nops = ["linear", "head", "router", "conv", "matmul"]')
    for recipe, gpu, low, high in (
        ("fp32", "ideal", -1, 2e-6),
        (every, "ideal", -1, 2e-6),
        ("fp16", "h100", 1e-5, 0.05),
    ):
        with bt.emulate(model, recipe, gpu=gpu) as run:
            found = torch.cat([each.flatten() for each in gradients(model, x)])
        assert low < error(found, expected) < high
        assert not run.escaped


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "out"])
def test_gradients_of_each_operation_equal_autograds_where_nothing_rounds(name):
    function, *shapes = OPERATIONS[name]
    module, operands = Apply(function), [torch.randint(-2, 3, shape).float().requires_grad_() for shape in shapes]
    dy = torch.randint(-2, 3, function(*operands).shape).float()
    expected = torch.autograd.grad(function(*operands), operands, dy)
    with bt.emulate(module, gpu="h100") as run:
        y, forward = module(*operands), run.emulated
        found = torch.autograd.grad(y, operands, dy, materialize_grads=True)
    assert run.emulated == 3 * forward
    assert all(torch.equal(ours, theirs.nan_to_num()) for ours, theirs in zip(found, expected, strict=True))


def te(x, fmt, block="tensor", rows=1, rule="te"):
    return bt.quantize(x, bt.Scheme(fmt, block, rows=rows, scale_rule=rule))


# Each recipe's GPU, how X, W and dY are quantised along their last axis, and the promotion forward and backward.
LAYERS = {
    "te_fp8_current": ("h100", *[lambda x: te(x, "e4m3")] * 2, lambda x: te(x, "e5m2"), None, 128),
    "te_fp8_block": (
        "h100",
        lambda x: te(x, "e4m3", 128, rule="te_pow2"),
        lambda x: te(x, "e4m3", 128, 128, "te_pow2"),
        lambda x: te(x, "e4m3", 128, rule="te_pow2"),
        128,
        128,
    ),
    "te_mxfp8": ("b200", *[lambda x: bt.quantize(x, "mxfp8", scale_rule="rceil")] * 3, None, None),
    "fp16": ("v100", *[torch.Tensor.half] * 3, None, None),
}


@pytest.mark.parametrize("recipe", LAYERS)
def test_a_layer_is_three_products_each_blocked_along_its_own_sum(recipe):
    gpu, of_x, of_w, of_dy, forward, backward = LAYERS[recipe]
    layer, x, dy = nn.Linear(300, 260, bias=False), torch.randn(2, 140, 300), torch.randn(2, 140, 260) * 1e-3
    with bt.emulate(layer, recipe, gpu=gpu):
        y, dx, dw = one_step(layer, x, dy)
    x, w, dy = x.flatten(0, 1), layer.weight.detach(), dy.flatten(0, 1)
    assert_same_bits(y.flatten(0, 1), bt.matmul(of_x(x), of_w(w).T, gpu=gpu, promote_every=forward))
    assert_same_bits(dx.flatten(0, 1), bt.matmul(of_dy(dy), of_w(w.T).T, gpu=gpu, promote_every=backward))
    assert_same_bits(dw, bt.matmul(of_dy(dy.T), of_x(x.T).T, gpu=gpu, promote_every=backward))


def test_tes_float32_scales():
    x = torch.tensor([[3.0, 1.1], [0, 0], [torch.inf, 2], [1e-42, 0], [448, 1], [449, 1]])
    factors = torch.stack([448 / torch.tensor(3.0).double(), torch.tensor(1), torch.tensor(1)]).float()
    q = te(x, "e4m3", "row")
    assert_same_bits(q.scales[:3, 0], 1 / factors)
    assert q.scales[3, 0] == 1 / torch.tensor(torch.finfo().max)
    assert q.dequantize()[2].tolist() == [448, 2]
    assert te(x, "e4m3", "row", rule="te_pow2").scales[[0, 1, 4, 5], 0].tolist() == [2.0**-7, 1, 1, 2]


def test_nvfp4_has_tiles_and_the_hadamard_transform(tmp_path):
    nearest = 'recipe = "te_nvfp4"\ngrad_input = { stochastic = false }\ngrad_weight = { stochastic = false }'
    layer, x, dy = nn.Linear(48, 32, bias=False), torch.randn(40, 48), torch.randn(40, 32)
    with bt.emulate(layer, recipe_file(tmp_path, nearest), gpu="b200"):
        _, dx, dw = one_step(layer, x, dy)
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1.0])
    mixer = torch.block_diag(*[signs[:, None] * torch.tensor(scipy.linalg.hadamard(16)) / 4] * 3).double()

    def fp4(x, rows=1):
        return bt.quantize(x, bt.Scheme("e2m1", 16, rows=rows, scale="ue4m3", global_scale=True, scale_rule="te"))

    def mixed(x):
        return fp4((F.pad(x.T, (0, 8)).bfloat16().double() @ mixer).bfloat16())

    assert torch.equal(fp4(layer.weight, 16).dequantize().T, fp4(layer.weight.T, 16).dequantize())
    assert_same_bits(dx, bt.matmul(fp4(dy), fp4(layer.weight.T, 16).T, gpu="b200"))
    assert_same_bits(dw, bt.matmul(mixed(dy), mixed(x).T, gpu="b200"))


@pytest.mark.parametrize("rule", ['recipe = "te_nvfp4"', 'grad_input = { gradients = "e2m1", stochastic = true }'])
def test_stochastic_gradients_follow_the_seed_and_the_step_and_average_out(rule, tmp_path):
    layer, x, dy = nn.Linear(16, 16, bias=False), torch.randn(16, 16), torch.rand(16, 16) * 6
    dy[:, 0], layer.weight.data = 6, torch.eye(16)

    def draws(count, seed=0):
        with bt.emulate(layer, recipe_file(tmp_path, rule), gpu="b200", seed=seed):
            return torch.stack([one_step(layer, x, dy)[1] for _ in range(count)])

    many = draws(100)
    assert torch.equal(draws(2), many[:2])
    assert not torch.equal(draws(1, seed=1), many[:1])
    assert error(many.mean(0), dy) < 0.15 * error(many[0], dy)


def test_an_inference_recipe_goes_backward_wide_through_its_rounded_operands():
    layer, x, dy = nn.Linear(64, 24, bias=False), torch.randn(20, 64), torch.randn(20, 24)
    with bt.emulate(layer, "mxfp8", gpu="b200"):
        _, dx, dw = one_step(layer, x, dy)
    seen_x, seen_w = (bt.quantize(each, "mxfp8", scale_rule="rceil").dequantize() for each in (x, layer.weight))
    assert_same_bits(dx, bt.matmul(dy, seen_w, gpu="b200", inputs="bf16"))
    assert_same_bits(dw, bt.matmul(dy.T, seen_x, gpu="b200", inputs="bf16"))


def test_a_convolution_takes_a_training_recipe(tmp_path):
    layer, x, dy = nn.Conv2d(32, 8, 1, bias=False), torch.randn(1, 32, 6, 6), torch.randn(1, 8, 6, 6)
    with bt.emulate(layer, recipe_file(tmp_path, 'ops = ["conv"]\nrecipe = "te_mxfp8"'), gpu="b200"):
        dw = one_step(layer, x, dy)[2]
    left, right = (bt.quantize(each.view(-1, 36), "mxfp8", scale_rule="rceil") for each in (dy, x))
    assert_same_bits(dw.view(8, 32), bt.matmul(left, right.T, gpu="b200"))


def test_autocast_rounds_the_gradients_and_leaves_the_master_in_float32():
    layer, x, dy = nn.Linear(64, 8, bias=False), torch.randn(30, 64), torch.randn(30, 8).bfloat16()
    with bt.emulate(layer, gpu="h100"), torch.autocast("cpu", torch.bfloat16):
        dw = one_step(layer, x, dy)[2]
    assert_same_bits(dw, bt.matmul(dy.T, x.bfloat16(), gpu="h100").bfloat16().float())


OPTIMISERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1),
    "fused adamw": lambda p: torch.optim.AdamW(p, 0.1, fused=True),
    "adafactor": lambda p: torch.optim.Adafactor(p, 0.3),
    "muon": lambda p: torch.optim.Muon(p, 0.1),
    "lbfgs": lambda p: torch.optim.LBFGS(p, 0.5, max_iter=3),
}


@pytest.mark.parametrize("name", [*OPTIMISERS, "by hand"])
def test_cached_weights_notice_a_step(name):
    layer, x = nn.Linear(32, 8, bias=False), torch.randn(16, 32)

    def closure():
        layer.zero_grad()
        (loss := layer(x).square().mean()).backward()
        return loss

    with bt.emulate(layer, "te_mxfp8", gpu="b200"):
        before = layer(x)
        if name in OPTIMISERS:
            OPTIMISERS[name](layer.parameters()).step(lambda: (closure(), layer(x))[0])
        else:
            closure()
            layer.weight.data -= layer.weight.grad
        after = layer(x)
    with bt.emulate(layer, "te_mxfp8", gpu="b200"):
        assert_same_bits(after, layer(x))
    assert not torch.equal(after, before)


class Checkpointed(nn.Module):
    """One layer in two segments, and products that belong to no module of their own."""

    def __init__(self):
        super().__init__()
        self.layer, self.reentrant = nn.Linear(32, 32), None

    def segment(self, x):
        h = self.layer(x)
        return F.scaled_dot_product_attention(h, h, x, dropout_p=0.2) @ h.mT @ x / 32

    def forward(self, x):
        for _ in range(2):
            x = self.segment(x) if self.reentrant is None else checkpoint(self.segment, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("recipe", ["te_fp8_delayed", "te_nvfp4"])
def test_checkpointing_changes_no_bit(recipe):
    model, x, found = Checkpointed(), torch.randn(2, 16, 32, requires_grad=True), []
    entry = torch.utils.checkpoint.CheckpointFunction.apply
    for model.reentrant in (None, False, True):
        torch.manual_seed(1)
        with bt.emulate(model, recipe, gpu="b200") as run:
            for _ in range(3):
                model.zero_grad()
                model(x).square().sum().backward()
        found.append((model.layer.weight.grad, run.state_dict()))
    for gradient, state in found[1:]:
        assert_same_bits(gradient, found[0][0])
        assert (state, state["step"]) == (found[0][1], 3)
    assert torch.utils.checkpoint.CheckpointFunction.apply == entry


def test_the_hugging_face_trainer_trains_and_resumes_with_the_same_bits(tmp_path):
    start, _ = build("llama")
    rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(16) + torch.randint(4, (16, 1)))]

    class Saver(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            torch.save(run.state_dict(), f"{args.output_dir}/checkpoint-{state.global_step}/bittrue.pt")

    models, logs = [], []
    for resume in (None, tmp_path / "checkpoint-3"):
        options = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 3e-3, "disable_tqdm": True}
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
        arguments = hf.TrainingArguments(tmp_path, use_cpu=True, bf16=True, report_to=[], **options)
        models.append(copy.deepcopy(start))
        trainer = hf.Trainer(models[-1], arguments, train_dataset=rows, callbacks=[Saver()])
        with bt.emulate(models[-1], "te_fp8_delayed", gpu="h100") as run:
            if resume:
                run.load_state_dict(torch.load(resume / "bittrue.pt"))
            trainer.train(resume and str(resume))
        logs.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
        assert (run.state_dict()["step"], run.escaped) == (12, {})
        assert run.emulated > 6 * 3 * 19
    assert logs[0][-1] < logs[0][0] - 0.5
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert_same_bits(ours, theirs)


def test_accelerate_may_wrap_the_model_inside_the_block():
    module, x = Apply(torch.matmul), torch.randn(2, 8, 8)
    with bt.emulate(module, gpu="h100") as run:
        accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(module)(*x)
    after = module(*x)
    assert run.emulated == 1
    assert torch.equal(after, (x[0].bfloat16() @ x[1].bfloat16()).float())


def test_gradients_of_gradients_are_refused_and_not_dropped():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8, requires_grad=True)
    with bt.emulate(layer, gpu="h100"), pytest.raises(bt.BittrueError, match="create_graph"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


def test_calibrated_weights_refuse_to_learn_but_pass_gradients_on():
    model, x = nn.Sequential(nn.Linear(32, 8, bias=False)), torch.randn(64, 32, requires_grad=True)
    with bt.emulate(model, "nvfp4a16+gptq", gpu="ideal", dtype="fp32", calibration=[x.detach()]):
        with pytest.raises(bt.BittrueError, match="requires_grad_"):
            model(x).sum().backward()
        model.requires_grad_(False)
        model(x).backward(torch.eye(64, 8))
        assert torch.equal(x.grad[:8], model(torch.eye(32)).T)


def test_a_gpu_without_the_format_trains_weight_only_if_asked():
    layer, x, dy, found = nn.Linear(32, 8), torch.randn(16, 32), torch.randn(16, 8), []
    for recipe in ("te_mxfp8", "mxfp8"):
        with bt.emulate(layer, recipe, gpu="a100", fallback=True):
            found.append(torch.cat([each.flatten() for each in one_step(layer, x, dy)]))
    assert_same_bits(*found)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ('grad_input = { activations = "fp8" }', "grad_input: Unknown key 'activations'.*weights"),
        ("grad_weight = { hadamard = 16 }", "true or false"),
        ('grad_input = "fp8"', "expected a table"),
        ('recipe = "mxfp8"\ndelayed = true', "one scale for the tensor"),
        ('recipe = "fp8"\ndelayed = { history = 0 }', "history=0"),
        ('recipe = "te_fp8_delayed"\nops = ["matmul"]', "neither static nor"),
        ('estimator = "lsq"', "ste, pwl, mad, mph"),
        ('grad_input = { gradients = "nvfp4", weights = "nvfp4" }', "h100 has no instruction"),
    ],
)
def test_a_bad_training_rule_is_refused_before_any_work(rule, message, tmp_path):
    with (
        pytest.raises(bt.BittrueError, match=message),
        bt.emulate(nn.Linear(4, 4), recipe_file(tmp_path, rule), gpu="h100"),
    ):
        pass
