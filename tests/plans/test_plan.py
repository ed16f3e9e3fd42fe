"""What a plan decides, and what its digest and its bytes cover."""

import pickle
import subprocess
import sys

import pytest

from bittrue.formats import elements as el
from bittrue.plans.decision import narrow
from bittrue.plans.plan import as_wide, resolve
from bittrue.plans.structure.decoder import read_decoder
from bittrue.recipes.recipe import RECIPES, Recipe, Rule
from tests.support.configs import SMALL

STRUCTURE = read_decoder(SMALL).structure
UP = "model.layers.1.mlp.up_proj"
LINEAR = 2 * 128 * (2 * 128 + 2 * 32 + 3 * 256)  # elements, in 14 layers
REST = 2 * 512 * 128 + 5 * 128


def plan(recipe, gpu="b200", structure=STRUCTURE, **options):
    rules = recipe if isinstance(recipe, tuple) else None
    return resolve(Recipe("mine", rules) if rules else Recipe.load(recipe), structure, gpu, **options)


def test_the_digest_names_no_gpu_wide_format_or_recipe():
    same = [plan("fp8", gpu) for gpu in ("h100", "b200", "l40s", "ideal")]
    same += [plan("fp8", dtype=el.FP16), plan("fp8+static"), plan((Rule("fp8", "fp8", promote_every=0),))]
    same.append(plan((Rule("fp8", "fp8", "mlp"), Rule("fp8", "fp8", "self_attn"))))
    assert len({each.digest for each in same}) == 1
    assert len({plan(name).digest for name in ("fp32", "tf32", "fp16", "bf16")}) == 1


def test_whatever_is_stored_changes_the_digest():
    twins = ("fp8", "te_mxfp8", "te_fp8_current")  # of others here
    options = ("", "+kv8", "+2:4", "+2:4+wanda", "+gptq", "+smoothquant", "+octav")
    plans = [plan(f"fp8{option}") for option in options]
    plans += [plan("fp8", calibrated=False), plan("fp8").amended(as_wide([UP]))]
    plans += [plan((Rule("fp8", "fp8", ops=("linear", op)),)) for op in ("head", "matmul")]
    plans += [plan(name, "ideal") for name in RECIPES if narrow(RECIPES[name].rules[0].weights) and name not in twins]
    assert len({each.digest for each in plans}) == len(plans)


def test_recipes_that_differ_only_in_training_store_the_same():
    assert plan("te_mxfp8").digest == plan("mxfp8").digest
    assert plan("te_fp8_delayed").digest == plan("te_fp8_current").digest
    assert plan("te_fp8_delayed", calibrated=False).digest != plan("te_fp8_current", calibrated=False).digest


def test_the_digest_is_taken_after_a_fallback():
    assert plan("nvfp4", "a100", fallback=True).digest == plan("nvfp4a16").digest != plan("nvfp4").digest
    assert plan("int8+2:4", "t4", fallback=True).digest == plan("int8+2:4", "a100").digest


def test_the_digest_is_the_same_in_another_process():
    script = f"""
import bittrue as bt
print(bt.cost.serve({SMALL}, gpu="b200", recipe="nvfp4+gptq+kv8", input_len=8, output_len=8, concurrency=1).plan)
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert printed.strip() == plan("nvfp4+gptq+kv8").digest


@pytest.mark.parametrize(
    ("recipe", "linear"),
    [
        ("bf16", 2 * LINEAR),
        ("fp8", LINEAR + 14 * 8),  # a scale for the weights, and one for the inputs
        ("fp8+kv8", LINEAR + 14 * 8 + 2 * 8),
        ("mxfp4", LINEAR * 17 // 32),
        ("nvfp4", LINEAR * 9 // 16 + 14 * 8),
        ("bf16+2:4", LINEAR * 9 // 8),
    ],
)
def test_weight_bytes(recipe, linear):
    assert plan(recipe).weight_bytes == linear + 2 * REST


def test_a_tied_head_takes_room_only_if_it_is_quantised():
    tied = read_decoder(SMALL | {"tie_word_embeddings": True}).structure
    wide = plan("bf16", structure=tied).weight_bytes
    assert wide == plan("bf16").weight_bytes - 2 * 512 * 128
    assert plan((Rule("mxfp8", match="lm_head"),), structure=tied).weight_bytes == wide + 512 * 128 * 33 // 32


def test_the_first_rule_wins_and_idle_layers_stay_wide():
    found = plan((Rule(match="layers.0"), Rule("nvfp4", match="mlp"), Rule("fp8", "fp8")))
    names = ("model.layers.0.mlp.up_proj", UP, "model.layers.1.self_attn.q_proj", "lm_head")
    assert [str(found.layers[name].weights) for name in names] == ["None", "nvfp4", "fp8", "None"]
    scoped = plan("fp8+kv8", structure=STRUCTURE.without(lambda name: ".1." in name))
    assert {name.split(".")[2] for name, each in scoped.layers.items() if each.quantized} == {"0"}
    assert list(scoped.attention) == ["model.layers.0.self_attn"]


@pytest.mark.parametrize("own", [False, True])
def test_a_pickled_plan_decides_as_before(tmp_path, own):
    (path := tmp_path / "b200.toml").write_text('base = "b200"\n[chip]\nsms = 66')
    first = plan((Rule("nvfp4", match="mlp"), Rule("fp8", "fp8")), path if own else "B200")
    before = dict(first.layers)
    again = pickle.loads(pickle.dumps(first))
    assert (again, again.gpu, again.hardware.chip.sms) == (first, first.gpu, 66 if own else 148)
    assert all(again.decide(name, STRUCTURE.role(name)).storage == each.storage for name, each in before.items())
