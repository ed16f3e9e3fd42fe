"""A safetensors checkpoint, read one parameter at a time, and renamed and stacked as transformers would."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from bittrue.checkpoints.shards import Unread
from bittrue.compat.transformers import Conversions, tied_pairs
from bittrue.nn.state.paging import Pager, hollow, is_hollow, units
from bittrue.plans.structure.walk import walk


class Checkpoint:
    def __init__(self, skeleton: Any, saved: Mapping[str, Unread], check: Callable[[str, Tensor], None]) -> None:
        """`check` sees each matrix the first time that it is read."""
        self._skeleton, self._saved, self._check = skeleton, saved, check
        self._wanted, self._checked, self._conversions = skeleton.state_dict(), set[str](), Conversions(skeleton, saved)
        self._homes: dict[str, tuple[str, torch.Size]] = {}  # of each parameter: its group, and its shape
        for group in self._conversions.groups.keys() & self._wanted.keys():
            shapes = self._conversions.converted(group, lambda key: torch.empty(saved[key].shape, device="meta"))
            self._homes |= {name: (group, tensor.shape) for name, tensor in shapes.items()}

    def outline(self) -> dict[str, Tensor]:
        """A state dict whose streamed matrices are hollow. Tensors that the model has no place for are in it too."""
        matrices = {f"{unit}.{name}" for unit, module in units(self._skeleton) for name, _ in _matrices(module)}
        for pair in tied_pairs(self._skeleton):
            if self._homes.keys() >= set(pair):  # transformers ties two that are both stored only if they are equal
                matrices -= set(pair)
        found = {
            name: hollow(shape) if name in matrices else self.read(name) for name, (_, shape) in self._homes.items()
        }
        return found | {name: torch.empty(0) for name in self._conversions.groups if name not in self._wanted}

    def attach(self, model: Any) -> None:
        """Make a model that was built from the outline read each block as it runs."""
        names: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in self._homes:  # Of two that are tied, only one need be stored.
                names.setdefault(id(parameter), name)
        pager, layers = Pager(model, lambda name: self.read(names[id(model.get_parameter(name))])), walk(model).layers
        for unit, module in units(model):
            weights = [weight for _, weight in _matrices(module)]
            for weight in weights:
                if not is_hollow(weight):
                    weight.data = hollow(weight.shape)
            fused = layers[unit].fused if unit in layers else ()
            pager.follow(module, [*weights, *(model.get_parameter(f"{name}.weight") for name in fused)])
        self._conversions.remember(model)

    def read(self, name: str) -> Tensor:
        kind = self._wanted[name].dtype if name in self._wanted else torch.float32
        kind = torch.float32 if kind.is_floating_point else kind
        tensor = self._conversions.converted(
            self._homes[name][0], lambda key: self._saved[key].read().to(kind, copy=True)
        )[name]
        if name not in self._checked and tensor.ndim > 1 and name not in dict(self._skeleton.named_buffers()):
            self._check(name, tensor)
            self._checked.add(name)
        return tensor


def _matrices(module: torch.nn.Module) -> Iterable[tuple[str, Tensor]]:
    return [(name, weight) for name, weight in module.named_parameters() if weight.ndim > 1 and weight.numel() > 1]
