"""After an optimiser's step, pruned weights go back to zero."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bittrue.compat.torch import version
from bittrue.nn.intercept.weights import Weight
from bittrue.nn.ops.operands import kept_mask


@dataclass
class _Mask:
    version: int  # of the parameter
    dropped: Tensor  # shaped as the parameter
    views: set[Hashable] = field(default_factory=set)  # that it covers


class Masks:
    """A weight keeps the mask that it first trains under. Its zeros stay zero, so pruning finds that mask again."""

    def __init__(self) -> None:
        self._masks: dict[Tensor, _Mask] = {}

    def note(self, weight: Weight, source: Tensor, w: Tensor, pattern: str) -> None:
        """`w` is the matrix that was rearranged from `source`, a view or a copy of the weight."""
        parameter = weight.parameter
        mask = self._masks.get(parameter)
        if mask is None or mask.version != version(parameter):  # new, or changed by something other than a step
            mask = self._masks[parameter] = _Mask(version(parameter), torch.zeros_like(parameter, dtype=torch.bool))
        if (view := (source.data_ptr(), source.shape, source.stride())) in mask.views:
            return
        if weight.is_view:
            mask.views.add(view)
        # w may be transposed, one expert, or a rearranged filter. Autograd knows the way back to the parameter.
        dropped = (~kept_mask(w, pattern)).to(w.dtype)
        mask.dropped |= torch.autograd.grad(w, parameter, dropped, retain_graph=True)[0] != 0

    def apply(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if mask := self._masks.get(parameter):
                parameter.detach().masked_fill_(mask.dropped, 0)
                mask.version = version(parameter)
