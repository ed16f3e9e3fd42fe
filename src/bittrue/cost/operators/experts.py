"""The time of one GPU's share of a layer of gated experts, without communication."""

import math
from dataclasses import dataclass

import numpy as np

from bittrue.cost.estimate import Constants, Number, overlapped
from bittrue.cost.operators.operands import Operands
from bittrue.hardware.chips.rates import Chip


@dataclass(frozen=True)
class Experts:
    hidden: Number
    width: Number
    count: Number
    top_k: Number
    tp: Number = 1  # GPUs that divide each expert's width
    ep: Number = 1  # GPUs that divide the experts

    @property
    def local(self) -> Number:
        """On the fullest GPU."""
        return np.ceil(self.count / self.ep)

    @property
    def weights(self) -> Number:
        """Of one expert on one GPU."""
        return 3 * self.hidden * self.width / self.tp


def expert_times(chip: Chip, operands: Operands, c: Constants, shape: Experts, tokens: Number) -> tuple[Number, ...]:
    """The seconds, operations and bytes of the busiest GPU, given the whole layer's tokens."""
    mean = tokens * shape.top_k * shape.local / shape.count
    # Chance, and experts that are more popular than others, give one GPU more than its share.
    excess = np.sqrt(mean * np.log(shape.ep)) + mean * c["imbalance"] * np.log(shape.ep) / math.log(8)
    routed = np.minimum(mean + excess, tokens * np.minimum(shape.top_k, shape.local))
    chance = np.minimum(1, routed / (tokens * shape.local))  # that a token goes to a given expert here
    active = shape.local * (1 - (1 - chance) ** tokens)

    bandwidth = chip.memory_gbps * 1e9
    moved = active * shape.weights * operands.weight_bits / 8
    padded = routed + active * c["padding_rows"]
    compute = 2 * padded * shape.weights / (operands.peak * c["math_efficiency"])
    # Tokens are sorted by expert, gated between the two GEMMs, and put back in order.
    shuffled = (routed * (4 * shape.hidden + 3 * shape.width / shape.tp) + tokens * shape.hidden) * 2
    product = overlapped(compute, moved / (bandwidth * c["memory_efficiency"]), c["overlap"])
    seconds = c["launch_us"] * 1e-6 + shuffled / (bandwidth * c["shuffle_efficiency"]) + product
    return seconds, 2 * routed * shape.weights, moved + shuffled
