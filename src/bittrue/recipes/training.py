"""What a rule says about training: its two backward products, and scales that lag a step behind."""

from dataclasses import dataclass

from bittrue.base import names
from bittrue.base.errors import check_count, check_flags
from bittrue.formats.schemes import Encoding

# The gradient that each estimator passes through a clipped value: that of activations, and that of weights.
ESTIMATORS = {"ste": ("ste", "ste"), "pwl": ("pwl", "pwl"), "mad": ("mad", "mad"), "mph": ("pwl", "mad")}


@dataclass(frozen=True)
class Backward:
    """dX = dY W, or dW = dY^T X. Both operands are quantised from their originals; one that is None stays wide."""

    gradients: Encoding | None = None
    operand: Encoding | None = None  # W or X
    stochastic: bool = False  # how dY is rounded
    hadamard: bool = False  # both operands are mixed in runs of 16 along the summed axis, which spreads outliers
    promote_every: int | None = None

    def __post_init__(self) -> None:
        check_flags(self, "stochastic", "hadamard")
        if self.promote_every is not None:
            check_count("promote_every", self.promote_every, 0)


@dataclass(frozen=True)
class Delayed:
    """Per-tensor scales come from the amaxes of earlier steps. The defaults are Transformer Engine's."""

    history: int = 1024
    margin: int = 0  # octaves of headroom
    algorithm: str = "max"

    def __post_init__(self) -> None:
        check_count("history", self.history, 1, 1 << 20)
        check_count("margin", self.margin, 0, 64)
        object.__setattr__(self, "algorithm", names.choose("algorithm", self.algorithm, ("max", "most_recent")))
