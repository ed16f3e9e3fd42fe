"""What a plan may choose for each group of fused layers, and what each choice costs."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from bittrue.base.errors import BittrueError
from bittrue.calibration.sensitivity import Matrices, Sensitivity
from bittrue.calibration.watching import ideal_route
from bittrue.cost.estimate import fit_for
from bittrue.cost.operators.gemm import gemm_times
from bittrue.cost.operators.operands import operands_for, with_static_scale
from bittrue.cost.serving.summary import INPUT_LEN, OUTPUT_LEN
from bittrue.formats.schemes import Scheme
from bittrue.hardware.arithmetic.lookup import supports
from bittrue.hardware.chips.rates import Chip
from bittrue.hardware.gpus import Gpu
from bittrue.nn.ops.operands import bits_of, store
from bittrue.plans.routes import usual_dtype
from bittrue.recipes.files import get_recipe
from bittrue.recipes.recipe import Recipe, Rule


@dataclass(frozen=True)
class Option:
    kl: float  # estimated, with every other layer in float32
    bits: int  # of the weights, scales included
    seconds: float  # estimated, over one request


@dataclass(frozen=True)
class Group:
    """Layers that a server runs as one GEMM, and that must therefore share a format."""

    name: str
    modules: tuple[str, ...]
    parameters: int
    outlier: float  # the largest input over the inputs' RMS
    options: dict[str, Option]  # by recipe; one whose blocks do not divide the rows is left out


def candidates(gpu: Gpu, given: list[str] | None) -> dict[str, Recipe]:
    """By default 16, 8 and 4 bits, with activations as narrow as the weights where the GPU can multiply those."""

    def runs(name: str) -> bool:
        rule = get_recipe(name).rules[0]
        return not (rule.activations and rule.weights) or supports(gpu, (rule.activations, rule.weights))

    eight = next(filter(runs, ("fp8_row", "int8", "w8a16")))
    usual = [usual_dtype(gpu).name, eight, *(["nvfp4"] if runs("nvfp4") else ["w4a16", "nvfp4a16"])]
    recipes = {}
    for name in given or usual:
        recipe = get_recipe(name)
        if name.lower().endswith(".toml") or recipe.kv_cache or recipe.rules[0].sparsity:
            raise BittrueError(
                f"A plan cannot give {name} to one layer; name dense recipes, such as fp8 or nvfp4+gptq."
            )
        if not runs(name):
            raise BittrueError(f"{gpu} has no instruction for {recipe.name}; choose from {', '.join(usual)}.")
        recipes[recipe.name] = recipe
    if len(recipes) < 2:
        raise BittrueError(f"A plan needs two recipes or more to choose from, such as {','.join(usual)}.")
    return recipes


def groups(found: Sensitivity, chip: Chip, recipes: dict[str, Recipe]) -> list[Group]:
    """In the order that they run."""
    together: dict[tuple[str, ...], list[Matrices]] = defaultdict(list)
    ran = {module for module, _ in found.layers}
    for (module, _), layer in found.layers.items():
        fused = tuple(name for name in found.anatomy.fused_with(module) if name in ran)
        together[fused or (module,)].append(layer)
    if not together:
        raise BittrueError("The model has no linear layers to plan; give a transformer.")
    return [_group(found, chip, recipes, *entry) for entry in together.items()]


def _group(
    found: Sensitivity, chip: Chip, recipes: dict[str, Recipe], modules: tuple[str, ...], layers: list[Matrices]
) -> Group:
    options, parent = {}, modules[0].rpartition(".")[0]
    name = f"{parent}.{'+'.join(module.rpartition('.')[2] for module in modules)}".lstrip(".")
    for recipe, rule in ((recipe, chosen.rules[0]) for recipe, chosen in recipes.items()):
        if all(_divides(rule, layer.shape[-1]) for layer in layers):
            bits = sum(layer.count * _bits(rule, *layer.shape) for layer in layers)
            gemms = [layers] if len(modules) > 1 else [[layer] for layer in layers]
            seconds = sum(_seconds(chip, rule, fused, found.rows[fused[0].site] / found.tokens) for fused in gemms)
            options[recipe] = Option(sum(found.kl(module, recipe) for module in modules), bits, seconds)
    if not options:
        raise BittrueError(f"No recipe has blocks that divide the rows of {name}; add one such as fp8_row or bf16.")
    parameters = sum(layer.elements for layer in layers)
    return Group(name, modules, parameters, max(found.outliers[layer.site] for layer in layers), options)


def _divides(rule: Rule, k: int) -> bool:
    """A checkpoint has no short last block, except in tiles."""
    scheme = rule.weights
    return not (isinstance(scheme, Scheme) and isinstance(scheme.block, int) and scheme.rows == 1 and k % scheme.block)


@cache
def _bits(rule: Rule, n: int, k: int) -> int:
    way = ideal_route(rule)
    return bits_of(store(np.zeros((n, k), np.float32), way, 1), way.stored[1])


def _seconds(chip: Chip, rule: Rule, fused: list[Matrices], uses: float) -> float:
    """A prompt and its answer, each token meeting `uses` matrices. A launch costs a server the same in any format."""
    operands, count = with_static_scale(operands_for(chip, rule)), fused[0].count
    constants = fit_for("gemm", chip, operands.kernels).constants
    n, k = sum(layer.shape[-2] for layer in fused), fused[0].shape[-1]
    times = gemm_times(chip, operands, constants, np.array([math.ceil(INPUT_LEN * uses / count), 1]), n, k, cold=True)
    return float(np.dot(times.quantize + times.product, [count, OUTPUT_LEN * uses]))
