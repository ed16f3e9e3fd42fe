"""AWQ (Lin et al., 2024): protect the channels with the largest inputs, by as much as lowers the output's error."""

from torch import Tensor

from bittrue.calibration.block import Layer
from bittrue.calibration.methods.folding import Pool, Smoothing, centred
from bittrue.nn.ops.operands import rounded

_EXPONENTS = [step / 10 for step in range(10)]
_TOKENS = 512  # on which each exponent is judged


class Awq(Smoothing):
    def factors(self, layers: list[Layer], weights: list[Tensor], x: Tensor, pooled: Pool) -> Tensor:
        sizes, sample = pooled(x.abs().mean(0)), x[:: -(-len(x) // _TOKENS)]
        judged = [(layer.decision.forward, w, sample @ w.T) for layer, w in zip(layers, weights, strict=True)]

        def error(factors: Tensor) -> float:
            outputs = ((rounded(sample / factors, way, 0) @ rounded(w * factors, way, 1).T, y) for way, w, y in judged)
            return sum((found - y).square().sum().item() for found, y in outputs)

        return min((centred(sizes**exponent) for exponent in _EXPONENTS), key=error)
