"""What rounding does to each operand of a layer in training, and when to give the layer a wider format."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from bittrue.base.errors import BittrueError, check_count
from bittrue.recipes.files import get_recipe
from bittrue.recipes.recipe import Rule


class Health(NamedTuple):
    step: int
    layer: str
    product: str  # "forward", "grad_input" or "grad_weight"
    operand: str  # "activations", "weights" or "gradients"
    format: str
    amax: float
    flushed: float  # the share of the non-zero values that became zero
    saturated: float  # the share of all values that were clipped, or overflowed
    sqnr_db: float


class Widened(NamedTuple):
    step: int  # the first in the wider format
    layer: str
    to: str
    reason: str

    def __str__(self) -> str:
        return f"{self.layer or 'The model'} runs in {self.to} from step {self.step}: {self.reason}."


@dataclass
class Gauge:
    """Sums over the uses of one operand within a step."""

    format: str
    amax: float = 0
    count: int = 0
    nonzero: int = 0
    flushed: int = 0
    saturated: int = 0
    signal: float = 0
    noise: float = 0

    def add(self, x: Tensor, rounded: Tensor, levels: Tensor) -> None:
        x, top = x.float(), amax_of(x)
        self.amax, self.count = max(self.amax, top), self.count + x.numel()
        self.nonzero += (nonzero := int(x.count_nonzero()))
        alive = rounded.logical_and(x)  # A block whose scale is zero is flushed, and not saturated too.
        self.flushed += nonzero - int(alive.count_nonzero())
        self.saturated += int((alive & (x.abs() > levels.to(x.device)) | rounded.isinf()).count_nonzero())
        self.signal += torch.linalg.vector_norm(x, dtype=torch.float64).item() ** 2
        self.noise += torch.linalg.vector_norm(rounded - x, dtype=torch.float64).item() ** 2

    def reading(self, step: int, layer: str, product: str, operand: str) -> Health:
        if not math.isfinite(self.noise):
            sqnr = -math.inf
        else:
            sqnr = 10 * math.log10(self.signal / self.noise) if self.noise and self.signal else math.inf
        shares = self.flushed / max(1, self.nonzero), self.saturated / max(1, self.count)
        return Health(step, layer, product, operand, self.format, self.amax, *shares, sqnr)


def amax_of(x: Tensor) -> float:
    """Infinity if `x` holds NaN."""
    low, high = (bound.item() for bound in torch.aminmax(x.detach())) if x.numel() else (0.0, 0.0)
    return math.inf if math.isnan(high) else float(max(abs(low), abs(high)))


@dataclass(frozen=True)
class Widen:
    """A layer moves to the recipe `to` once one of its operands has crossed a limit `patience` readings in a row."""

    to: str = "bf16"
    _: KW_ONLY
    flushed: float = 0.5
    saturated: float = 0.05
    sqnr_db: float = 10
    patience: int = 3

    def __post_init__(self) -> None:
        for name, low, high in (("flushed", 0, 1), ("saturated", 0, 1), ("sqnr_db", -math.inf, math.inf)):
            if not (isinstance(value := getattr(self, name), Real) and low <= float(value) <= high):
                raise BittrueError(f"{name}={value!r} is not allowed; give a number from {low} to {high}.")
        check_count("patience", self.patience)
        object.__setattr__(self, "to", wider_recipe(self.to)[0])

    def breach(self, reading: Health) -> str | None:
        what = f"the {reading.operand} of {reading.product}"
        if reading.flushed > self.flushed:
            return f"{reading.flushed:.1%} of {what} were flushed to zero"
        if reading.saturated > self.saturated:
            return f"{reading.saturated:.1%} of {what} saturated"
        return f"{what} had an SQNR of {reading.sqnr_db:.1f} dB" if reading.sqnr_db < self.sqnr_db else None


def wider_recipe(name: object) -> tuple[str, Rule]:
    if not isinstance(name, str) or name.lower().endswith(".toml") or (recipe := get_recipe(name)).calibrated_options:
        raise BittrueError(f"A layer cannot widen to {name!r}; name a built-in recipe that needs no calibration.")
    return recipe.name, recipe.rules[0]


def widened_rule(rule: Rule, to: str) -> Rule:
    """Pruned weights stay pruned."""
    return replace(wider_recipe(to)[1], sparsity=rule.sparsity)
