"""Recipes as records, and as files."""

from contextlib import suppress
from dataclasses import replace

import pytest

from bittrue import BittrueError, BittrueWarning, Codebook, FloatFormat, IntFormat, LogFormat, Scheme
from bittrue.base.registry import Registry
from bittrue.formats.schemes import CLIPS, SCHEMES
from bittrue.formats.sparsity import GROUPS
from bittrue.recipes import files, methods
from bittrue.recipes.methods import METHODS, MethodEntry
from bittrue.recipes.recipe import RECIPES, Recipe, Rule
from bittrue.recipes.training import ESTIMATORS, Backward, Delayed
from bittrue.recipes.writing import recipe_text

OPTIONS = [*GROUPS, *CLIPS[1:], *ESTIMATORS, "static", "kv8", *METHODS.names(), "2:4+wanda", "2:4+sparsegpt+gptq+awq"]


@pytest.fixture
def again(tmp_path):
    """The recipe after a trip through a file."""

    def call(recipe):
        recipe.save(path := tmp_path / "saved.toml", force=True)
        return replace(Recipe.load(path), name=recipe.name)

    return call


@pytest.mark.parametrize("name", RECIPES)
def test_each_built_in_recipe_survives_a_file_with_each_option(name, again):
    recipes = [Recipe.load(name)]
    for option in OPTIONS:
        with suppress(BittrueError):
            recipes.append(Recipe.load(f"{name}+{option}"))
    assert len(recipes) > len(GROUPS) + len(ESTIMATORS)
    assert [again(recipe) for recipe in recipes] == recipes


@pytest.mark.parametrize(
    "encoding",
    [
        *SCHEMES.values(),
        IntFormat(8),
        IntFormat(6, signed=False, fraction_bits=2),
        LogFormat(8),
        LogFormat(5, base=1.3, bias=2),
        FloatFormat(4, 2, bias=3, specials="fnuz", subnormals=False),
        Codebook((-1, 0.1, 3)),
        Scheme("int4", 16, scale=SCHEMES["int8"]),
        Scheme("e3m3", 8, rows=2, scale="e8m0", scale_rule="ceil", name="nvfp4"),
    ],
    ids=str,
)
def test_each_encoding_survives_a_file(encoding, again):
    assert again(recipe := Recipe("own", (Rule(encoding, grad_weight=Backward(encoding, encoding)),))) == recipe


def test_order_and_every_field_survive_a_file(again):
    fp8 = Rule("fp8", "fp8")
    rules = (
        Rule(match='odd "name" \\ é'),
        Rule(),
        *(replace(fp8, match=f"layers.{i}.mlp") for i in range(20)),
        Rule("int4", "e4m3", "attn", ops="matmul", inputs="bf16", rounding="up", accumulate="fp16", instruction="mma"),
        replace(fp8, promote_every=0, delayed=Delayed(4, 1, "most_recent"), grad_input=Backward(), estimator="mph"),
        replace(fp8, ops=(), grad_weight=Backward(stochastic=True, hadamard=True, promote_every=0)),
        fp8,
    )
    assert again(recipe := Recipe("mixed", rules, "fp16", "e5m2")) == recipe


def test_a_file_reads_well():
    rules = Rule(match="layers.0"), *Recipe.load("nvfp4a16+mse+gptq").rules, *Recipe.load("fp8").rules
    assert recipe_text(Recipe("mine", rules, kv_cache="e4m3"), ["from\nhere"]) == (
        '# from\\nhere\nversion = 1\nkv_cache = "e4m3"\n\n[[rules]]\nmatch = ["layers.0"]\n\n'
        '[[rules]]\nweights = {scheme = "nvfp4", clip = "mse"}\nfit = "gptq"\n\n[[rules]]\nrecipe = "fp8"\n'
    )


def test_save_replaces_a_file_only_on_request(tmp_path):
    Recipe.load("fp8").save(path := tmp_path / "a.toml")
    for target, message in [(path, "force=True"), (tmp_path / "a.txt", r"ends in \.toml")]:
        with pytest.raises(BittrueError, match=message):
            Recipe.load("nvfp4").save(target)
    assert Recipe.load(str(path)).rules == RECIPES["fp8"].rules


def test_options_fill_their_fields_in_any_order_and_spelling():
    recipe = Recipe.load("INT8+GPTQ+Wanda+smooth-quant+2:4+static+kv8")
    (rule,) = recipe.rules
    assert (rule.methods, rule.sparsity, rule.activations.block) == (("smoothquant", "wanda", "gptq"), "2:4", "tensor")
    assert recipe.calibrated_options == ["smoothquant", "wanda", "gptq", "static", "kv8"]


def test_an_option_that_another_overrides_is_reported():
    with pytest.warns(BittrueWarning, match=r"\+octav takes the place of \+mse"):
        assert Recipe.load("int8+mse+octav").rules[0].weights.clip == "octav"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Recipe.load("fp9"), "Unknown recipe 'fp9'"),
        (lambda: Recipe.load(None), "Unknown recipe None"),
        (lambda: Recipe.load("fp8+gtpq"), "Did you mean 'gptq'"),
        (lambda: Recipe.load("int8+awq+smoothquant"), "same job"),
        (lambda: Recipe.load("fp8+wanda"), "needs a sparsity pattern"),
        (lambda: Recipe("mine", "fp8"), "list of bt.Rule"),
        (lambda: Recipe("mine", (), "e4m3"), "Unknown dtype"),
        (lambda: Recipe("mine", (), kv_cache="int8"), "Unknown kv_cache"),
        (lambda: Rule("int8", fit="awq"), "Unknown fit method 'awq'. Choose from: gptq"),
        (lambda: Rule(match=None), "match=None"),
        (lambda: Rule(estimator=None), "Unknown estimator"),
        (lambda: Rule(3), "Unknown format or scheme"),
        (lambda: Rule(delayed=True), "delayed comes from a recipe"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(BittrueError, match=message):
        make()


def test_a_registered_method_is_an_option_and_is_not_imported(again, monkeypatch):
    registry = Registry("methods", "method", {"spin": MethodEntry("Rotate", "no_such_module:Spin"), "odd": print})
    for module in (files, methods):
        monkeypatch.setattr(module, "METHODS", registry)
    assert again(Recipe.load("nvfp4+spin")).rules[0].rotate == "spin"
    with pytest.raises(BittrueError, match="MethodEntry"):
        Recipe.load("nvfp4+odd")


@pytest.mark.parametrize(
    ("rule", "module", "op", "covered"),
    [
        (Rule(match="layers.1"), "model.layers.1.mlp.up_proj", "linear", True),
        (Rule(match="layers.1"), "model.layers.10.mlp.up_proj", "linear", False),
        (Rule(), "lm_head", "head", False),
        (Rule(match="lm_head"), "lm_head", "head", True),
        (Rule(ops="matmul"), "attn", "linear", False),
        (Rule(match="q_proj"), "attn.q_proj.lora_A.default", "linear", False),
        (Rule(match="lora_*"), "attn.q_proj.lora_A.default", "linear", True),
    ],
)
def test_what_a_rule_covers(rule, module, op, covered):
    assert rule.covers(module, op) == covered
