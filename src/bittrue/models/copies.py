"""Copies of a model, without any of bittrue's state."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from bittrue.base.errors import BittrueError
from bittrue.compat.torch import gathered, is_sharded, unsharded_parts
from bittrue.nn.state.layer import LayerState, state_of


def unwrapped(model: Any) -> Any:
    return model.module if isinstance(model, DistributedDataParallel) else model


def states_by_path(model: Module, find: Callable[[Module], LayerState | None]) -> dict[str, LayerState]:
    return {path: state for path, module in model.named_modules() if (state := find(module))}


def twin_of(model: Module, sharing: bool = False) -> Any:
    """With `sharing`, it has the very same tensors. A sharded model is gathered, so every rank must ask."""
    sharded = unsharded_parts(model)
    memo: dict[int, Any] = {id(module): empty for module, (empty, _) in sharded.items()}
    memo |= {id(state): None for module in model.modules() if (state := state_of(module))}
    with torch.inference_mode(False):
        for tensor in (*model.parameters(), *model.buffers()):
            if is_sharded(tensor) or not sharing:  # A plain copy would take the gradient too.
                values, learned = gathered(tensor).detach().clone(), isinstance(tensor, torch.nn.Parameter)
                memo[id(tensor)] = torch.nn.Parameter(values, tensor.requires_grad) if learned else values
            else:
                memo[id(tensor)] = tensor
        try:
            for empty, attributes in sharded.values():
                vars(empty).update(copy.deepcopy(attributes, memo))
            return copy.deepcopy(model, memo)
        except (TypeError, RuntimeError, copy.Error) as error:
            raise BittrueError(f"The model cannot be copied ({error}); use bt.emulate, which needs no copy.") from error
