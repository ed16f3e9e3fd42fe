"""Which layer of the plan a product belongs to, in a model that may be wrapped or changed between two calls."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.nn import Module

from bittrue.compat.torch import own_parameters, sharding_group
from bittrue.nn.intercept.weights import Weight, Weights, has_address
from bittrue.nn.state.layer import ATTRIBUTE, LayerState, Owner, state_of
from bittrue.nn.state.paging import pager_of
from bittrue.nn.state.transforms import Transform
from bittrue.plans.decision import Decision
from bittrue.plans.structure.walk import places
from bittrue.recipes.recipe import is_adapter

_LORA = re.compile(r"(.*)\.(lora_[AB])\.[^.]+")


@dataclass(eq=False)
class Site:
    """One module's products with one weight, or with none."""

    layer: LayerState  # whose name the plan decides them by
    role: str
    holder: LayerState  # of the weight. It is another module's only where a table serves as a weight.
    key: str
    label: str  # that training knows them by
    decisions: dict[Hashable, Decision] = field(default_factory=dict)
    siblings: list[Module] | None = None  # whose weights share a per-tensor scale with its own


@dataclass(frozen=True, eq=False)
class Adapted:
    """A layer's transform, as one half of its adapter needs it."""

    transform: Transform
    half: str

    def apply(self, operand: Tensor, role: str) -> Tensor:
        if role == "weights":
            return self.transform.apply(operand, self.half)
        return self.transform.apply(operand, role) if self.half == "lora_A" else operand


class Sites:
    def __init__(self, model: Module, owner: Owner, lent: bool) -> None:
        self.model, self.owner, self._lent, self.weights = model, owner, lent, Weights()
        self.states: dict[Module, LayerState] = {}
        self.named: dict[str, Module] = {}  # by the plan's names
        self.adopted: list[Module] = []  # that had no state
        self.narrow = False  # some parameter has 16 bits
        self.group: Any = None  # of the ranks that the model is sharded over
        self._modules: list[Module] = []
        self._places: list[tuple[int, int]] = []
        self._sites: dict[Hashable, Site] = {}
        self._first: dict[int, tuple[Module, str]] = {}  # by a parameter's id: where it is first met

    def refresh(self) -> bool:
        """Follow any change to the model, and say whether its modules or its parameters are other ones."""
        modules = list(self.model.modules())
        parameters = [each for module in modules for each in own_parameters(module).values() if each is not None]
        found = [(id(each), each.data_ptr() if has_address(each) else 0) for each in parameters]
        if modules == self._modules and found == self._places:
            return False
        if modules != self._modules:
            self._adopt()
        self.group = sharding_group(modules)
        self._modules, self._places = modules, found
        self.narrow = any(each.element_size() == 2 and each.is_floating_point() for each in parameters)
        self.weights.moving = bool(self.group or pager_of(self.model))
        self.weights.index(modules)
        self._first = {id(each): (m, key) for m in reversed(modules) for key, each in own_parameters(m).items()}
        return True

    def _adopt(self) -> None:
        """A module with no state takes its name from its parent's. It runs wide if the plan cannot have meant it."""
        self.states, self._sites, seen = {}, {}, {"": ""}
        by_path: dict[str, LayerState] = {}
        for path, name, module in places(self.model):
            if (state := state_of(module)) is None:
                above, _, own = path.rpartition(".")
                state = LayerState(name, path=path, planned=False)
                if parent := by_path.get(above):
                    state.name = f"{parent.name}.{name.removeprefix(seen[above]).lstrip('.')}".strip(".")
                    state.path = f"{parent.path}.{own}".lstrip(".")
                    state.planned = parent.planned and not is_adapter(state.name)
                vars(module)[ATTRIBUTE] = state = replace(state, owner=self.owner, lent=self._lent)
                self.adopted.append(module)
            self.states[module] = by_path[path] = state
            seen[path] = name
        self.named = {state.name: module for module, state in self.states.items() if state.planned}
        for state in self.states.values():
            if not (state.planned or state.weights) and (match := _LORA.fullmatch(state.name)):
                base = self.states[self.named[match[1]]].weight("weight").transforms if match[1] in self.named else ()
                state.change("weight", transforms=tuple(Adapted(each, match[2]) for each in base))

    def name_of(self, weight: Weight) -> str:
        """As `named_parameters` gives it, which is the first of a tied weight's names."""
        module, key = self._first.get(id(weight.parameter), (weight.module, weight.key))
        return f"{self.states[module].path}.{key}".lstrip(".")

    def forget(self) -> None:
        self._sites = {}

    def of(self, running: Module, weight: Weight | None, op: str | None) -> Site:
        key = running, weight and weight.module, weight and weight.key, op
        if (site := self._sites.get(key)) is None:
            site = self._sites[key] = self._new(running, weight, op)
        return site

    def _new(self, running: Module, weight: Weight | None, op: str | None) -> Site:
        layer, structure = self.states[running], self.owner.plan.structure
        if weight is None:
            role = structure.role(layer.name) if op == "linear" else op or "matmul"
            return Site(layer, role, layer, "weight", f"{layer.path}:matmul" if role == "matmul" else layer.path)
        holder = self.states[weight.module]
        label = layer.path if (holder, weight.key) == (layer, "weight") else f"{holder.path}.{weight.key}".lstrip(".")
        layer = holder if holder.name in structure.layers or not holder.planned else layer
        return Site(layer, "conv" if op == "conv" else structure.role(layer.name), holder, weight.key, label)
