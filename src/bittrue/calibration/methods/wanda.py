"""Wanda (Sun et al., 2024): keep the weights whose magnitude, times the size of their input, is greatest."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from bittrue.calibration.block import Block, Bundle, Update
from bittrue.nn.ops.operands import kept_mask


class Wanda:
    def run(self, block: Block) -> Iterator[Update]:
        for bundle in block.bundles:
            yield from bundle.solved(partial(_pruned, bundle))


def _pruned(bundle: Bundle, matrices: list[Tensor], part: int) -> list[Tensor]:
    sizes, pattern = bundle.statistics(part)[1].sqrt(), str(bundle.layers[0].decision.sparsity)
    return [w * kept_mask(w * sizes, pattern) for w in matrices]
