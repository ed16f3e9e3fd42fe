"""Power at the board. This is fitted to measurements, and has nothing to do with the 45 nm figures."""

import numpy as np

from bittrue.cost.estimate import Constants, Number, fit_for
from bittrue.cost.operators.operands import Operands
from bittrue.hardware.chips.rates import Chip


def board_watts(chip: Chip, operands: Operands, math_use: Number, memory_use: Number) -> Number:
    """The uses are shares of the data sheet's peak and of its bandwidth."""
    return chip.watts * power_share(fit_for("power", chip, operands.kernels).constants, math_use, memory_use)


def board_remarks(chip: Chip, operands: Operands) -> list[str]:
    borrowed = fit_for("power", chip, operands.kernels).notes
    return ["Board energy is extrapolated from the formats whose power was measured on gb200."] * bool(borrowed)


def power_share(c: Constants, math_use: Number, memory_use: Number) -> Number:
    return np.minimum(1, c["base_share"] + c["math_share"] * math_use + c["memory_share"] * memory_use)
