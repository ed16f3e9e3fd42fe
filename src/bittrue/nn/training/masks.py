"""After an optimiser's step, cached weights are stale, and pruned weights go back to zero."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from bittrue.nn.ops.operands import kept_mask
from bittrue.nn.state.codes import Matrix


@dataclass
class _Mask:
    version: int  # of the parameter
    dropped: Tensor  # shaped as the parameter
    views: set[Hashable] = field(default_factory=set)  # that it covers


class Masks:
    """A weight keeps the mask that it first trains under. Its zeros stay zero, so pruning finds that mask again."""

    def __init__(self) -> None:
        self._masks: dict[Tensor, _Mask] = {}

    def note(self, matrix: Matrix, pattern: str) -> None:
        parameter, source = matrix.weight.parameter, matrix.source
        mask = self._masks.get(parameter)
        if mask is None or mask.version != parameter._version:  # new, or changed by something other than a step
            mask = self._masks[parameter] = _Mask(parameter._version, torch.zeros_like(parameter, dtype=torch.bool))
        if (view := (source.data_ptr(), source.shape, source.stride())) in mask.views:
            return
        if matrix.weight.is_view:
            mask.views.add(view)
        # w may be transposed, one expert, or a rearranged filter. Autograd knows the way back to the parameter.
        dropped = (~kept_mask(matrix.w, pattern)).to(matrix.w.dtype)
        mask.dropped |= torch.autograd.grad(matrix.w, parameter, dropped, retain_graph=True)[0] != 0

    def apply(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if mask := self._masks.get(parameter):
                parameter.detach().masked_fill_(mask.dropped, 0)
                mask.version = parameter._version


@contextmanager
def after_each_step(action: Callable[[torch.optim.Optimizer], None]) -> Iterator[None]:
    def hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        action(optimizer)

    with register_optimizer_step_post_hook(hook):
        yield
