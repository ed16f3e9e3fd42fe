"""How a model is divided among GPUs."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_count
from bittrue.cost.architecture import Linear, Model, Source, read_model
from bittrue.cost.operators.attention import Heads
from bittrue.cost.operators.collectives import MOST_GPUS
from bittrue.cost.operators.experts import Experts
from bittrue.cost.operators.operands import Operands, operands_for
from bittrue.hardware.chips.lookup import get_chip
from bittrue.hardware.chips.rates import Chip
from bittrue.recipes.files import get_recipe
from bittrue.recipes.recipe import Recipe

USABLE_MEMORY = 0.92  # the rest goes to the driver, communication buffers and workspaces


@dataclass(frozen=True)
class Layout:
    """`pp` stages, each of `attention_dp` groups of `tp` GPUs. `ep` divides a stage's experts among its GPUs."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    attention_dp: int = 1

    def __str__(self) -> str:
        sizes = {"tp": self.tp, "pp": self.pp, "ep": self.ep, "dp": self.attention_dp}
        return " ".join(f"{name}{size}" for name, size in sizes.items() if size > 1) or "tp1"

    @property
    def stage_gpus(self) -> int:
        return self.tp * self.attention_dp

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pp

    def check(self, model: Model) -> None:
        for name, size in vars(self).items():
            check_count(name, size, 1, MOST_GPUS)
        heads, experts, tp = model.heads, model.experts, self.tp
        if tp not in (allowed := tensor_sizes(heads)):
            raise BittrueError(
                f"tp={tp} does not divide the model's {heads.heads} heads and {heads.kv_heads} key heads; "
                f"choose from {', '.join(map(str, allowed))}."
            )
        if self.pp > len(model.layers):
            raise BittrueError(f"pp={self.pp} exceeds the model's {len(model.layers)} layers; use fewer stages.")
        if self.ep > (experts.count if experts else 1):
            raise BittrueError(f"ep={self.ep} exceeds the model's {experts.count if experts else 0} experts; lower ep.")
        if self.stage_gpus % self.ep:
            raise BittrueError(f"ep={self.ep} does not divide the {self.stage_gpus} GPUs of a stage; raise tp or dp.")


def tensor_sizes(heads: Heads) -> list[int]:
    """With more GPUs than key heads, each key head is copied."""
    divisors = (tp for tp in range(1, min(heads.heads, 1024) + 1) if heads.heads % tp == 0)
    return [tp for tp in divisors if heads.kv_heads % tp == 0 or tp % heads.kv_heads == 0]


class Encoded:
    """A model under a recipe: each distinct kernel, and the number of layers that run it."""

    def __init__(self, model: Model, chip: Chip, recipe: Recipe, fallback: bool = False) -> None:
        self.model, self.chip = model, chip
        self.linears: Counter[tuple[Operands, tuple[Linear, ...]]] = Counter()
        self.experts: Counter[tuple[Operands, Experts]] = Counter()
        self.attention = Counter(layer.heads for layer in model.layers)
        kept, used = set(), set()

        def operands(module: str, op: str = "linear") -> Operands:
            rule = recipe.rule_for(module, op)
            used.add(rule)
            if rule and (wide := [glob for glob in model.kept_wide if names.matches(module, glob)]):
                kept.update(wide)
                rule = None
            return operands_for(chip, rule, recipe.dtype, fallback)

        for index, layer in enumerate(model.layers):
            fused: dict[tuple[Operands, str], list[Linear]] = {}
            for linear in layer.linears:
                found = operands(f"model.layers.{index}.{linear.name}", linear.op)
                fused.setdefault((found, linear.input or linear.name), []).append(linear)
            self.linears.update((found, tuple(linears)) for (found, _), linears in fused.items())
            if layer.experts:
                self.experts[operands(f"model.layers.{index}.mlp.experts"), layer.experts] += 1
        self.head, self.wide = operands("lm_head", "head"), operands_for(chip, None, recipe.dtype, fallback)
        self.wide_dtype = "fp32" if self.wide.wide_bits > 16 else self.wide.unit  # as attention names it
        self.operands = list(dict.fromkeys(found for found, _ in (*self.linears, *self.experts)))
        self.remarks = [
            f"The rule for {rule} matches no layer that is timed." for rule in recipe.rules if rule not in used
        ]
        if kept:
            self.remarks.append(f"As in the checkpoint, these stay wide: {', '.join(sorted(kept))}.")


class Shard:
    """What one GPU of each pipeline stage runs, all stages together."""

    def __init__(self, encoded: Encoded, layout: Layout, expert_gpus: int) -> None:
        """`expert_gpus` hold one copy of a layer's experts between them."""
        model, tp = encoded.model, layout.tp
        self.encoded, self.layout = encoded, layout
        self.linears: Counter[tuple[Operands, int, int]] = Counter()
        for (operands, fused), count in encoded.linears.items():
            ways = {"n": tp, "kv": min(tp, model.heads.kv_heads)}
            n = sum(math.ceil(linear.n / ways.get(linear.split, 1)) for linear in fused)
            self.linears[operands, n, math.ceil(fused[0].k / (tp if fused[0].split == "k" else 1))] += count
        self.experts = {
            (operands, replace(experts, tp=expert_gpus // layout.ep, ep=layout.ep)): count
            for (operands, experts), count in encoded.experts.items()
        }
        self.attention = {
            replace(heads, heads=heads.heads // tp, kv_heads=max(1, heads.kv_heads // tp)): count
            for heads, count in encoded.attention.items()
        }
        self.vocabulary = math.ceil(model.vocabulary / tp)
        self.stage_share = math.ceil(len(model.layers) / layout.pp) / len(model.layers)  # of the fullest stage

    def weights(self, in_bytes: bool) -> tuple[float, float]:
        """The parameters, or bytes, on the fullest GPU: outside the routed experts, and in them."""
        model = self.encoded.model

        def size(operands: Operands) -> float:
            return operands.weight_bits / 8 if in_bytes else 1

        dense = sum(count * n * k * size(operands) for (operands, n, k), count in self.linears.items())
        routed = sum(count * e.local * e.weights * size(operands) for (operands, e), count in self.experts.items())
        ends = size(self.encoded.head) + size(self.encoded.wide) * (self.layout.pp == 1 and not model.tied)
        return dense * self.stage_share + ends * self.vocabulary * model.hidden, float(routed * self.stage_share)


def encode(model: Source, gpu: Path | str, recipe: Recipe | Path | str) -> Encoded:
    chip, chosen = get_chip(gpu), get_recipe(recipe)
    return Encoded(read_model(model), chip, chosen)


def usable_bytes(chip: Chip) -> float:
    return chip.memory_gib * 2**30 * USABLE_MEMORY
