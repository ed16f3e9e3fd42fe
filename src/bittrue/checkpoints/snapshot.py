"""A quantised model as it stands, seen past any wrappers: what both `save` and `export` write from."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from bittrue.base.errors import BittrueError
from bittrue.calibration.driver import Findings
from bittrue.compat import transformers as compat
from bittrue.nn.session import Session
from bittrue.nn.state.layer import LayerState
from bittrue.plans.structure.walk import places, walk
from bittrue.recipes.recipe import is_adapter


@dataclass(frozen=True)
class Slot:
    """Where a parameter or a buffer is."""

    module: Module
    key: str

    @property
    def tensor(self) -> Tensor:
        found: Tensor = getattr(self.module, self.key)
        return found


def slots_of(model: Module) -> dict[str, Slot]:
    """By their names outside any wrappers. With the buffers that a state dict leaves out, and without adapters."""
    found = {}
    for _, name, module in places(model):
        tensors = module.named_parameters(recurse=False), module.named_buffers(recurse=False, remove_duplicate=False)
        for key, _ in (entry for each in tensors for entry in each) if not is_adapter(name) else ():
            found[f"{name}.{key}".lstrip(".")] = Slot(module, key)
    return found


def innermost(model: Module) -> Any:
    return [place.module for place in places(model) if not place.name][-1]


def is_pretrained(model: object) -> bool:
    """Whether it is one of transformers' models, which config.json describes."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


class Snapshot:
    def __init__(self, session: Session) -> None:
        """Every value of each weight with fixed codes is checked first."""
        session.check()
        whole, plan = session.sites.model, session.owner.plan
        self.session, self.model, self.slots = session, innermost(whole), slots_of(whole)
        self.states: dict[str, LayerState] = {}
        for _, name, module in places(whole):
            if is_adapter(name):
                _check_merged(session, name)
            else:
                self.states[name] = session.sites.states[module]
        found = walk(whole)
        layers = {name: layer for name, layer in found.layers.items() if not is_adapter(name)}
        structure = replace(found, layers=layers).without(plan.structure.idle.__contains__)
        self.plan = Findings(self.states).settled(replace(plan, structure=structure))[0]

    def unlisted(self) -> set[str]:
        """The weights that a call or calibration has shown to be quantised, and that the structure lacks."""
        plan, met = self.plan, ((name, key) for name, state in self.states.items() for key in state.weights)
        lacking = ((name, key) for name, key in met if not plan.structure.lists(name, key))
        narrow = {f"{name}.{key}" for name, key in lacking if plan.decide(name, plan.structure.role(name)).quantized}
        return narrow | self.session.unlisted

    def save_configuration(self, folder: Path, **changes: Any) -> None:
        config = copy.deepcopy(self.model.config)
        config.architectures = [type(self.model).__name__]
        for key, value in changes.items():
            for part in (config, config.get_text_config()) if key == "tie_word_embeddings" else (config,):
                setattr(part, key, value)
        compat.save_configuration(self.model, config, folder)
        if settings := getattr(self.model, "generation_config", None):
            # Its own save_pretrained refuses settings that many published models have, such as an unused temperature.
            settings.to_json_file(folder / "generation_config.json")


def _check_merged(session: Session, adapter: str) -> None:
    name = adapter[: f".{adapter}".index(".lora_")].rstrip(".")
    wrappers = (module for module, state in session.sites.states.items() if state.name == name)
    if not any(getattr(module, "merged", False) is True for module in wrappers):
        raise BittrueError(
            f"{name} has an adapter that is not merged; call merge_and_unload() or merge_adapter() first."
        )


def held_as(model: Any) -> dict[str, Any]:
    """What bears on a model's bits, and is no part of its checkpoint."""

    def dtype(tensors: Iterator[Tensor]) -> str:
        return str(next((each.dtype for each in tensors if each.is_floating_point()), torch.float32))

    return {"parameters": dtype(model.parameters()), "buffers": dtype(model.buffers()), **compat.implementations(model)}


def hold_as(model: Any, held: Mapping[str, Any]) -> None:
    for kind, tensors in (("parameters", model.parameters()), ("buffers", model.buffers())):
        for tensor in filter(Tensor.is_floating_point, tensors):
            tensor.data = tensor.data.to(dtype_named(held.get(kind, "float32")))
    compat.set_implementations(model, held)


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name.removeprefix("torch."), None), torch.dtype):
        raise BittrueError(f"{name!r} is no dtype; fetch the checkpoint again.")
    return dtype
