"""A safetensors checkpoint, read one parameter at a time, and renamed and stacked as transformers would."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from bittrue.checkpoints.shards import Unread
from bittrue.nn.intercept.weights import Anatomy
from bittrue.nn.state.paging import Pager, hollow, is_hollow, units


class Checkpoint:
    def __init__(self, skeleton: Any, saved: Mapping[str, Unread], check: Callable[[str, Tensor], None]) -> None:
        """`check` sees each matrix the first time that it is read."""
        self._skeleton, self._saved, self._check = skeleton, saved, check
        self._wanted, self._checked = skeleton.state_dict(), set[str]()
        self._transforms = get_model_conversion_mapping(skeleton)
        converters = [each for each in self._transforms if isinstance(each, WeightConverter)]
        self._converters = {pattern: each for each in converters for pattern in each.source_patterns}
        renamings = [each for each in self._transforms if isinstance(each, WeightRenaming)]
        # By the first parameter that they make: the saved tensors, each with the pattern that a converter takes it by.
        self._groups: dict[str, dict[str, str | None]] = defaultdict(dict)
        for key in sorted(saved, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, self._wanted)
            if name not in self._wanted and key in self._wanted:
                name, pattern = key, None
            self._groups[name][key] = pattern
        self._homes: dict[str, tuple[str, torch.Size]] = {}  # of each parameter: its group, and its shape
        for group in self._groups.keys() & self._wanted.keys():
            shapes = self._converted(group, lambda each: torch.empty(each.shape, device="meta"))
            self._homes |= {name: (group, tensor.shape) for name, tensor in shapes.items()}

    def outline(self) -> dict[str, Tensor]:
        """A state dict whose streamed matrices are hollow. Tensors that the model has no place for are in it too."""
        matrices = {f"{unit}.{name}" for unit, module in units(self._skeleton) for name, _ in _matrices(module)}
        for pair in self._skeleton.all_tied_weights_keys.items():
            if self._homes.keys() >= set(pair):  # transformers ties two that are both stored only if they are equal
                matrices -= set(pair)
        found = {
            name: hollow(shape) if name in matrices else self.read(name) for name, (_, shape) in self._homes.items()
        }
        return found | {name: torch.empty(0) for name in self._groups if name not in self._wanted}

    def attach(self, model: Any) -> None:
        """Make a model that was built from the outline read each block as it runs."""
        names: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in self._homes:  # Of two that are tied, only one need be stored.
                names.setdefault(id(parameter), name)
        pager, anatomy = Pager(model, lambda name: self.read(names[id(model.get_parameter(name))])), Anatomy(model)
        for unit, module in units(model):
            weights = [weight for _, weight in _matrices(module)]
            for weight in weights:
                if not is_hollow(weight):
                    weight.data = hollow(weight.shape)
            pager.follow(module, [*weights, *anatomy.fused_with(unit).values()])
        model._weight_conversions = [each for each in self._transforms if each.was_used()]  # which an export undoes

    def read(self, name: str) -> Tensor:
        kind = self._wanted[name].dtype if name in self._wanted else torch.float32
        kind = torch.float32 if kind.is_floating_point else kind
        tensor = self._converted(self._homes[name][0], lambda each: each.read().to(kind, copy=True))[name]
        if name not in self._checked and tensor.ndim > 1 and name not in dict(self._skeleton.named_buffers()):
            self._check(name, tensor)
            self._checked.add(name)
        return tensor

    def _converted(self, group: str, values: Callable[[Unread], Tensor]) -> dict[str, Tensor]:
        first, pattern = next(iter(self._groups[group].items()))
        if pattern is None:
            return {group: values(self._saved[first])}
        converter = copy.deepcopy(self._converters[pattern])
        for key, pattern in self._groups[group].items():
            converter.add_tensor(group, key, pattern, values(self._saved[key]))
        made = converter.convert(group, model=self._skeleton, config=self._skeleton.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _matrices(module: torch.nn.Module) -> Iterable[tuple[str, Tensor]]:
    return [(name, weight) for name, weight in module.named_parameters() if weight.ndim > 1 and weight.numel() > 1]
