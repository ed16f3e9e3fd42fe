"""SmoothQuant (Xiao et al., 2023): even out each channel's range between the activations and the weights."""

import torch
from torch import Tensor

from bittrue.calibration.block import Layer
from bittrue.calibration.methods.folding import Pool, Smoothing, centred

_MIGRATION = 0.5  # its alpha


class SmoothQuant(Smoothing):
    def factors(self, layers: list[Layer], weights: list[Tensor], x: Tensor, pooled: Pool) -> Tensor:
        inputs, columns = (pooled(each.abs().amax(0)) for each in (x, torch.cat(weights)))
        return centred(inputs**_MIGRATION / columns ** (1 - _MIGRATION))
