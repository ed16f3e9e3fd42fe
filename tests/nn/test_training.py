"""What lasts from step to step: delayed scales, loss scaling, health, widening, masks and codebooks."""

import copy
import json
import math
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize

import bittrue as bt
from bittrue.testing import assert_same_bits
from tests.support.models import build, error, recipe_file
from tests.support.places import ROOT

pytestmark = pytest.mark.filterwarnings("error::bittrue.BittrueWarning", "ignore:.*runs in bf16")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 32))


def train(model, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("delayed", "used"),
    [
        ("true", [448, 2, 8, 8, 8, 8, 8]),
        ("{ history = 2 }", [448, 2, 8, 8, 1, 1, 1]),
        ('{ algorithm = "most recent", margin = 1 }', [448, 4, 16, 2, 2, 2, 1]),
    ],
)
def test_delayed_scales_come_from_earlier_steps(delayed, used, tmp_path):
    layer, unit, dy = nn.Linear(32, 8, bias=False), torch.rand(16, 32), torch.randn(16, 8)
    unit[0, 0], w = 1, layer.weight.detach()

    def fp8(x, amax, scheme="fp8"):
        return bt.quantize(x, scheme, scale_rule="te", amax=amax)

    with bt.emulate(layer, recipe_file(tmp_path, f'recipe = "te_fp8_delayed"\ndelayed = {delayed}'), gpu="h100"):
        for step, (top, amax) in enumerate(zip([2, 8, 1, 0, math.inf, 0.5, 1], used, strict=True)):
            layer.zero_grad()
            layer(unit * 1000)  # With no backward pass, it leaves no trace.
            (y := layer(unit * top)).backward(dy)
            room = 2 if "margin" in delayed else 1
            of_w, of_dy = (w.abs().max() * room, dy.abs().max() * room) if step else (448, 57344)
            assert_same_bits(y, bt.matmul(fp8(unit * top, amax), fp8(w, of_w).T, gpu="h100"))
            expected = bt.matmul(fp8(dy.T, of_dy, "fp8_e5m2"), fp8(unit.T * top, amax).T, gpu="h100", promote_every=128)
            assert_same_bits(layer.weight.grad, expected)


def test_each_expert_has_its_own_delayed_scales():
    model, x = build("mixtral")
    with bt.emulate(model, "te_fp8_delayed", gpu="h100") as run:
        model(x, labels=x).loss.backward()
    scaling, stack = run.state_dict()["scaling"], "model.layers.0.mlp.experts.down_proj"
    found = [scaling[f"{stack}[{i}] weights"]["amax"] for i in range(2)]
    assert found == model.get_parameter(stack).abs().amax((1, 2)).tolist()


@pytest.mark.parametrize(
    ("recipe", "widen"),
    [
        ("te_fp8_delayed", None),
        ("te_nvfp4", None),
        ("te_nvfp4", bt.Widen(sqnr_db=30, patience=4)),
        ("te_mxfp8", bt.Widen(sqnr_db=40, patience=2)),
    ],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(recipe, widen):
    start, batches = mlp(), torch.randn(6, 16, 32)

    def weights(stretches, carry):
        model, state = copy.deepcopy(start), None
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for stretch in batches.chunk(stretches):
            with bt.emulate(model, recipe, gpu="b200", seed=0 if state else 5, widen=widen) as run:
                if state and carry:
                    run.load_state_dict(json.loads(state))
                train(model, optimizer, stretch)
            state = json.dumps(run.state_dict())
        return model[0].weight

    assert_same_bits(weights(2, carry=True), weights(1, carry=False))
    assert not torch.equal(weights(2, carry=False), weights(1, carry=False))


STATE = {
    "version": 1,
    "recipe": "te_fp8_delayed",
    "step": 7,
    "seed": 3,
    "scaling": {"0 activations": {"history": [1.0, 2.5], "amax": 2.5}},
    "strikes": {"0": 1},
    "widened": [{"step": 4, "layer": "2", "to": "bf16", "reason": "it was stored so"}],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade"),
        ({"recipe": "te_nvfp4"}, "resume in that recipe"),
        ({"step": -1}, "step=-1"),
        ({"scaling": {"0 weights": {"history": "abc"}}}, "no training state"),
        ({"widened": [{"step": 1, "layer": "0", "to": "x.toml", "reason": ""}]}, "cannot widen"),
    ],
)
def test_version_1_state_opens_and_a_bad_one_changes_nothing(change, message):
    with bt.emulate(mlp(), "te_fp8_delayed", gpu="h100") as run:
        run.load_state_dict(STATE)
        with pytest.raises(bt.BittrueError, match=message):
            run.load_state_dict(STATE | change)
    assert run.state_dict() == STATE


def scaled_step(recipe, size, scaler, autocast):
    """The gradient that the optimiser sees, the true one, and whether the weights moved."""
    torch.manual_seed(0)
    model, x, dy = mlp(), torch.randn(16, 32), torch.randn(16, 32) * size
    before, optimizer = model[0].weight.clone(), torch.optim.SGD(model.parameters(), 1 / size)
    (true,) = torch.autograd.grad((model(x) * dy).sum(), model[0].weight)
    with bt.emulate(model, recipe, gpu="v100" if recipe == "fp16" else "a100"):
        with torch.autocast("cpu", torch.float16 if recipe == "fp16" else torch.bfloat16, enabled=autocast):
            loss = (model(x) * dy).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model[0].weight.grad, true, not torch.equal(model[0].weight, before)


@pytest.mark.parametrize("autocast", [False, True])
def test_loss_scaling(autocast):
    off = torch.amp.GradScaler("cpu", enabled=False)
    lost, _, moved = scaled_step("fp16", 5e-9, off, autocast)
    assert (lost.count_nonzero(), moved) == (0, False)
    assert error(*scaled_step("fp16", 5e-9, torch.amp.GradScaler("cpu"), autocast)[:2]) < 0.02
    assert error(*scaled_step("bf16", 5e-9, off, autocast)[:2]) < 0.1

    scaler = torch.amp.GradScaler("cpu")
    overflowed, _, moved = scaled_step("fp16", 1, scaler, autocast)
    assert (overflowed.isfinite().all(), moved, scaler.get_scale()) == (False, False, 32768)


def test_health_counts_what_was_flushed_and_saturated(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 2, bias=False)), torch.tensor([[0, 0, 0.1, 0.2, 1, 6.5, 8, -100]])
    with bt.emulate(
        model, recipe_file(tmp_path, 'activations = "e2m1"\nweights = "e2m1"'), gpu="b200", health=2
    ) as run:
        for _ in range(3):
            model(x).sum().backward()
    assert [(each.step, each.product, each.operand) for each in run.health] == [
        (step, *operand)
        for step in (0, 2)
        for operand in (("forward", "activations"), ("forward", "weights"), ("grad_weight", "gradients"))
    ]
    sqnr = -20 * math.log10(error(torch.tensor([[0, 0, 0, 0, 1, 6, 6, -6]]), x))
    assert run.health[0][1:] == ("0", "forward", "activations", "e2m1", 100, 2 / 6, 2 / 8, pytest.approx(sqnr))
    assert run.health[2].sqnr_db == math.inf


@pytest.mark.parametrize("recipe", ["te_fp8_delayed", "te_fp8_block", "te_nvfp4", "int8+2:4", "vsquant", "nf4"])
def test_measuring_health_changes_no_bit(recipe):
    (model, x), found = build("llama"), []
    for health in (0, 1):
        model.zero_grad()
        with bt.emulate(model, recipe, gpu="a100" if recipe == "vsquant" else "b200", health=health) as run:
            model(x, labels=x).loss.backward()
        found.append(model.model.embed_tokens.weight.grad)
    assert_same_bits(*found)
    assert len({each.layer for each in run.health}) == 19
    assert max(each.saturated for each in run.health) < (0.2 if recipe == "vsquant" else 1e-9)


def test_the_policy_widens_the_layer_that_suffers_and_says_so():
    model, x = mlp(), torch.randn(16, 32)
    x[0, 0], model[0].weight.data[:, 0] = 1e7, 0
    with bt.emulate(model, "te_fp8_current", gpu="h100", widen=bt.Widen("BF16", patience=2)) as run:
        model(x).square().sum().backward()
        assert not run.widened
        with pytest.warns(bt.BittrueWarning, match=r"0 runs in bf16 from step 2: 99.\d% of the activations .* flushed"):
            model(x).square().sum().backward()
        model(x).square().sum().backward()
        assert_same_bits(model[0](x), bt.matmul(x, model[0].weight.T, gpu="h100", inputs="bf16") + model[0].bias)
    assert [change[:3] for change in run.widened] == [(2, "0", "bf16")]
    assert str(run.widened[0]) in str(run)
    assert {(each.layer, each.format) for each in run.health if each.step == 2} == {
        ("0", "bf16"),
        ("2", "fp8"),
        ("2", "fp8_e5m2"),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"widen": "bf16"}, "bt.Widen"),
        (lambda: {"widen": bt.Widen("nvfp4+gptq")}, "no calibration"),
        (lambda: {"widen": bt.Widen("te_mxfp8")}, "h100 has no"),
        (lambda: {"widen": bt.Widen(flushed=50)}, "from 0 to 1"),
        (lambda: {"health": -1}, "health=-1"),
        (lambda: {"seed": 1.5}, "seed=1.5"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(bt.BittrueError, match=message), bt.emulate(mlp(), gpu="h100", **options()):
        pass


@pytest.mark.parametrize(
    ("estimator", "of_x", "of_w"), [("ste", 1, 1), ("pwl", 0, 0), ("mad", 0.5, 0.25), ("mph", 0, 0.25)]
)
def test_what_each_estimator_passes_through_a_clipped_value(estimator, of_x, of_w, tmp_path):
    layer, x = nn.Linear(2, 1, bias=False), torch.tensor([[6.9, -14]], requires_grad=True)
    layer.weight.data = torch.tensor([[1.2, 28]])
    rule = f'weights = "e2m1"\nactivations = "e2m1"\nestimator = "{estimator}"'
    with bt.emulate(layer, recipe_file(tmp_path, rule), gpu="b200"):
        layer(x).backward()
    assert (x.grad.tolist(), layer.weight.grad.tolist()) == ([[1, 6 * of_x]], [[6, -6 * of_w]])


@pytest.mark.parametrize(("recipe", "clips"), [("w4a16+pwl", False), ("fp8_row+pwl", False), ("w4a16+octav+pwl", True)])
def test_only_what_a_scheme_clips_loses_its_gradient(recipe, clips):
    layer = nn.Linear(256, 8, bias=False)
    nn.init.normal_(layer.weight)
    with bt.emulate(layer, recipe, gpu="ideal"):
        layer(torch.ones(1, 256)).sum().backward()
    step = bt.quantize(layer.weight, "int4", clip="octav").scales.repeat_interleave(128, 1)
    assert torch.equal(layer.weight.grad == 0, (layer.weight.abs() > 7.5 * step) & clips)


@pytest.mark.parametrize("recipe", ["w4a16+octav+ste", "w4a16+octav+pwl", "w4a16+octav+mad", "bf16+2:4"])
def test_fine_tuning_recovers_accuracy(recipe):
    teacher, x = mlp(), torch.randn(256, 4) @ torch.randn(4, 32)
    student, wanted = copy.deepcopy(teacher), teacher(x).detach()
    optimizer = torch.optim.Adam(student.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    with bt.emulate(student, recipe, gpu="a100"):
        before = error(student(x), wanted)
        for _ in range(60):
            optimizer.zero_grad()
            (student(x) - wanted).square().mean().backward()
            optimizer.step()
            schedule.step()
        assert error(student(x), wanted) < 0.6 * before


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "resnet"])
def test_retraining_keeps_the_first_mask_and_leaves_the_weights_pruned(name, tmp_path):
    model, x = build(name)
    path = {"llama": "model.layers.0.mlp.up_proj.weight", "gpt2": "transformer.h.0.mlp.c_fc.weight"}
    path |= {
        "mixtral": "model.layers.0.mlp.experts.down_proj",
        "resnet": "resnet.encoder.stages.0.layers.0.layer.1.convolution.weight",
    }
    weight, axis = model.get_parameter(path[name]), {"gpt2": 0, "resnet": 1}.get(name, -1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    gradient = torch.randn_like(model(x).logits)
    model(x).logits.backward(gradient)
    optimizer.step()  # Its momentum would move the pruned weights.
    with bt.emulate(model, recipe_file(tmp_path, 'recipe = "bf16+2:4"\nops = ["linear", "conv"]'), gpu="a100"):
        model(x)
        with torch.no_grad():
            weight.normal_(std=0.02)  # as if a checkpoint were loaded
        kept = bt.sparsify(weight, axis=axis, prune=True).to_dense() != 0
        for _ in range(3):
            optimizer.zero_grad()
            model(x).logits.backward(gradient)
            assert not weight.grad[~kept].any()
            optimizer.step()
    assert torch.equal(weight != 0, kept)


def test_an_entrys_gradient_is_the_sum_over_the_weights_that_share_it():
    model, x, dy = nn.Sequential(nn.Linear(32, 8, bias=False)), torch.randn(5, 32), torch.randn(5, 8)
    q = bt.quantize(model[0].weight, "kmeans4")
    entries = bt.attach_codebooks(model)["0"]
    assert [*model.parameters()] == [entries]
    assert torch.equal(model[0].weight, q.dequantize())
    with bt.emulate(model, gpu="h100"):
        model(x).backward(dy)
    each = bt.matmul(dy.T, x, gpu="h100", inputs="bf16") * q.scales
    torch.testing.assert_close(entries.grad, torch.stack([each[q.codes == code].sum() for code in range(16)]))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_trained_codebooks_lower_the_error_and_can_be_baked_in(name):
    model, x = build(name)
    wanted = model(x).logits.detach()
    entries = bt.attach_codebooks(model, "nf4")
    optimizer, before = torch.optim.Adam(entries.values(), 2e-3), error(model(x).logits, wanted)
    for _ in range(30):
        optimizer.zero_grad()
        (model(x).logits - wanted).square().sum().backward()
        optimizer.step()
    trained = model(x).logits
    assert error(trained, wanted) < 0.95 * before
    with pytest.raises(bt.BittrueError, match="already"):
        bt.attach_codebooks(model)
    for layer in entries:
        parametrize.remove_parametrizations(model.get_submodule(layer), "weight")
    torch.testing.assert_close(model(x).logits, trained)
    with pytest.raises(bt.BittrueError, match="kmeans4 or nf4"):
        bt.attach_codebooks(model, "nvfp4")


def rank_main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, x = mlp(), torch.randn(2, 4, 16, 32)[rank] * (1 + 9 * rank)
    parallel, found = nn.parallel.DistributedDataParallel(model), {"top": x.abs().amax((1, 2)).tolist()}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with bt.emulate(parallel, "te_fp8_delayed", gpu="h100") as run:
        train(parallel, optimizer, x)
    found["delayed"] = run.state_dict()
    x[:, 0, 0] *= 1e7**rank  # Only one rank sees the outlier.
    with bt.emulate(model, "te_fp8_current", gpu="h100", widen=bt.Widen(patience=1)) as run:
        parallel(x[0]).sum().backward()
    torch.save(found | {"widened": run.state_dict()["widened"], "weight": model[0].weight}, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_ranks_of_distributed_data_parallel_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(rank_main, (tmp_path,), 2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_same_bits(first["weight"], second["weight"])
    assert (first["delayed"], first["widened"]) == (second["delayed"], second["widened"])
    assert first["delayed"]["scaling"]["0 activations"]["history"] == second["top"] != first["top"]
    assert "0" in [change["layer"] for change in first["widened"]]


def test_the_example_runs(tmp_path):
    command = [sys.executable, ROOT / "examples/train.py", ROOT / "LICENSE", "--steps", "3", "--out", tmp_path]
    out = subprocess.run([*command, "--recipes", "naive_fp4,2:4"], check=True, capture_output=True, text=True).stdout
    losses = {line[:18].strip(): float(line[18:29]) for line in out.splitlines()[1:-1]}
    assert list(losses) == ["fp32", "naive_fp4", "2:4 pruned", "2:4 retrained"]
    assert len(set(losses.values())) == 4
    assert max(losses.values()) < math.log(256)
    assert {path.name for path in tmp_path.glob("*.html")} == {"loss.html", "health-naive_fp4.html", "health-2-4.html"}
