"""A recipe is a list of rules, and the first that matches a product decides its formats."""

from dataclasses import dataclass, replace
from typing import Any

from bittrue.base import names
from bittrue.base.errors import BittrueError, check_flags
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import SCHEMES, Encoding, Scheme
from bittrue.recipes.training import Backward, Delayed

# "matmul" is a product of two activations, such as either of attention's.
OPS = ("linear", "head", "router", "conv", "matmul")
# The fields of a rule that name a method of calibration, and the methods that each may name.
METHODS = {"smooth": ("awq", "smoothquant"), "prune": ("wanda", "sparsegpt"), "fit": ("gptq",)}


@dataclass(frozen=True)
class Rule:
    """An operand that is None stays wide."""

    weights: Encoding | None = None
    activations: Encoding | None = None
    match: str = "*"
    ops: tuple[str, ...] | None = None
    sparsity: str | None = None  # the weights are pruned to this pattern
    inputs: Format | None = None  # both operands are expanded to this before they are multiplied
    rounding: str | None = None
    accumulate: Format | None = None
    instruction: str | None = None
    promote_every: int | None = None  # None: as the GPU's library does; 0: never
    static: bool = False  # the activations' per-tensor scale must come from calibration
    smooth: str | None = None  # how range moves from the activations' channels into the weights
    prune: str | None = None  # how the weights to drop are chosen; None: by magnitude
    fit: str | None = None  # how the weights are rounded; None: each to its nearest value
    # A backward product that is None is wide, and reads its operand as the forward product rounded it.
    grad_input: Backward | None = None
    grad_weight: Backward | None = None
    delayed: Delayed | None = None
    estimator: str = "ste"

    def __post_init__(self) -> None:
        check_flags(self, "static")
        if self.static and not self.has_tensor_scale:
            raise BittrueError(f"{self.activations or 'Wide'} activations have no per-tensor scale; leave static out.")
        if (method := self.fit or self.smooth) and not isinstance(self.weights, Scheme):
            raise BittrueError(f"{method} needs weights with scales, such as nvfp4 or int8; leave it out.")
        if self.prune and not self.sparsity:
            raise BittrueError(f"{self.prune} needs a sparsity pattern; give one, as in fp8+2:4+{self.prune}.")
        if self.methods and {"conv", "matmul"} & set(self.ops or ()):
            raise BittrueError(f"{self.methods[0]} is for linear layers; give conv and matmul a rule of their own.")
        if self.delayed and not (isinstance(self.activations, Scheme) and self.activations.block == "tensor"):
            raise BittrueError("delayed is for schemes with one scale for the tensor, such as fp8; leave it out.")
        if self.delayed and (self.static or "matmul" in (self.ops or ())):
            raise BittrueError("delayed goes with neither static nor the op matmul; give those a rule without it.")

    @property
    def has_tensor_scale(self) -> bool:
        """Whether the activations have a scale that calibration can fix."""
        return isinstance(self.activations, Scheme) and self.activations.uses_tensor_amax

    @property
    def methods(self) -> list[str]:
        return [method for method in (self.smooth, self.prune, self.fit) if method]

    def covers(self, module: str, op: str) -> bool:
        """`match` is a glob for any run of the dotted name. Without `ops`, only linear layers answer to a wildcard."""
        if not names.matches(module, self.match):
            return False
        if self.ops is not None:
            return op in self.ops
        return op == "linear" or (op != "matmul" and self.match.split(".")[-1] == module.split(".")[-1])

    def __str__(self) -> str:
        return self.match if self.ops is None else f"{self.match} ({', '.join(self.ops)})"


@dataclass(frozen=True)
class Recipe:
    name: str
    rules: tuple[Rule, ...]
    dtype: Format | None = None  # of what stays wide; None: the GPU's usual 16-bit format
    kv_cache: Format | None = None  # keys and values are rounded to it, under one static scale each for a layer

    @property
    def calibrated_options(self) -> list[str]:
        """Those that cannot do without data."""
        options = [option for rule in self.rules for option in (*rule.methods, *["static"] * rule.static)]
        return list(dict.fromkeys(options + ["kv8"] * (self.kv_cache is not None)))

    def rule_for(self, module: str, op: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.covers(module, op)), None)


def _both(name: str, encoding: Encoding, dtype: Format | None = None) -> Recipe:
    return Recipe(name, (Rule(encoding, encoding),), dtype)


def _weights_only(name: str, encoding: Encoding) -> Recipe:
    return Recipe(name, (Rule(encoding),))


# The scale rules that checkpoints and training libraries use. OCP's floor rule clips each block's largest value.
_MXFP8 = replace(SCHEMES["mxfp8"], scale_rule="rceil")
_MXFP6, _MXFP4 = (replace(SCHEMES[name], scale_rule="even") for name in ("mxfp6_e2m3", "mxfp4"))


def _training(name: str, x: Scheme, w: Scheme, dy: Scheme, dithered: bool = False, **forward: Any) -> Recipe:
    grad_input, grad_weight = Backward(dy, w, dithered), Backward(dy, x, dithered, hadamard=dithered)
    return Recipe(name, (Rule(w, x, grad_input=grad_input, grad_weight=grad_weight, **forward),))


_TE_E4M3, _TE_E5M2, _TE_NVFP4 = (replace(SCHEMES[name], scale_rule="te") for name in ("fp8", "fp8_e5m2", "nvfp4"))
_TE_GROUP, _TE_BLOCK = (replace(SCHEMES[name], scale_rule="te_pow2") for name in ("fp8_group", "fp8_block"))

RECIPES = {
    recipe.name: recipe
    for recipe in (
        _both("fp32", el.FP32, el.FP32),
        Recipe("tf32", (Rule(el.TF32, el.TF32, rounding="nearest_away"),), el.TF32),
        _both("fp16", el.FP16, el.FP16),
        _both("bf16", el.BF16),
        _both("fp8", SCHEMES["fp8"]),
        _both("fp8_row", SCHEMES["fp8_row"]),
        Recipe("fp8_block", (Rule(SCHEMES["fp8_block"], SCHEMES["fp8_group"]),)),
        _both("mxfp8", _MXFP8),
        _both("mxfp6", _MXFP6),
        _both("mxfp4", _MXFP4),
        _both("nvfp4", SCHEMES["nvfp4"]),
        _both("int8", SCHEMES["int8"]),
        _both("vsquant", SCHEMES["vsquant"]),
        _both("lns8", SCHEMES["lns8"]),
        _weights_only("nf4", SCHEMES["nf4"]),
        _weights_only("kmeans4", SCHEMES["kmeans4"]),
        _weights_only("w8a16", SCHEMES["int8"]),
        _weights_only("w4a16", SCHEMES["int4"]),
        _weights_only("nvfp4a16", SCHEMES["nvfp4"]),
        _weights_only("mxfp4a16", _MXFP4),
        _training("te_fp8_delayed", _TE_E4M3, _TE_E4M3, _TE_E5M2, promote_every=0, delayed=Delayed()),
        _training("te_fp8_current", _TE_E4M3, _TE_E4M3, _TE_E5M2, promote_every=0),
        _training("te_fp8_block", _TE_GROUP, _TE_BLOCK, _TE_GROUP),
        _training("te_mxfp8", _MXFP8, _MXFP8, _MXFP8),
        _training("te_nvfp4", _TE_NVFP4, replace(_TE_NVFP4, rows=16, name="nvfp4/16x16"), _TE_NVFP4, dithered=True),
    )
}
