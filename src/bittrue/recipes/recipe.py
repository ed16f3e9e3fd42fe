"""A recipe is a list of rules, and the first that matches a product decides its formats."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.formats.schemes import SCHEMES, Encoding

# "matmul" is a product of two activations, such as either of attention's.
OPS = ("linear", "head", "router", "conv", "matmul")


@dataclass(frozen=True)
class Rule:
    """An operand that is None stays wide."""

    weights: Encoding | None = None
    activations: Encoding | None = None
    match: str = "*"
    ops: tuple[str, ...] | None = None
    sparsity: str | None = None  # the weights are pruned to this pattern, by magnitude
    inputs: Format | None = None  # both operands are expanded to this before they are multiplied
    rounding: str | None = None
    accumulate: Format | None = None
    instruction: str | None = None
    promote_every: int | None = None  # None: as the GPU's library does; 0: never

    def covers(self, module: str, op: str) -> bool:
        """`match` is a glob for any run of the dotted name. Without `ops`, only linear layers answer to a wildcard."""
        if not fnmatchcase(f".{module}.", f"*.{self.match}.*"):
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

    def rule_for(self, module: str, op: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.covers(module, op)), None)


def _both(name: str, encoding: Encoding, dtype: Format | None = None) -> Recipe:
    return Recipe(name, (Rule(encoding, encoding),), dtype)


def _weights_only(name: str, encoding: Encoding) -> Recipe:
    return Recipe(name, (Rule(encoding),))


# The scale rules that checkpoints and training libraries use. OCP's floor rule clips each block's largest value.
_MXFP8 = replace(SCHEMES["mxfp8"], scale_rule="rceil")
_MXFP6, _MXFP4 = (replace(SCHEMES[name], scale_rule="even") for name in ("mxfp6_e2m3", "mxfp4"))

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
    )
}
