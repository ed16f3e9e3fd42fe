"""Which of a model's parameters a tensor is, or is a view or a copy of."""

import bisect
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import Module

from bittrue.compat.torch import is_sharded, own_parameters
from bittrue.nn.state.paging import is_hollow


@dataclass(frozen=True)
class Weight:
    module: Module  # that holds it
    key: str
    parameter: Tensor
    is_view: bool = True  # False for a copy, which may be gone before the next call

    def part(self, view: Tensor, parts: int) -> int:
        """Which of the parameter's equal parts, such as a stack's experts, `view` starts in."""
        offset = view.data_ptr() - self.parameter.data_ptr() if self.is_view else 0
        return offset * parts // (self.parameter.numel() * self.parameter.element_size())


class Weights:
    def __init__(self) -> None:
        self.moving = False  # They come and go within a call, as in a streamed or a sharded model.
        self._addresses: list[int] = []
        self._found: list[Weight] = []
        self._copies: list[tuple[weakref.ref[Tensor], Weight]] = []

    def index(self, modules: Iterable[Module]) -> None:
        """A weight that is tied to an embedding counts as the other module's."""
        found = sorted(_held(modules), key=lambda w: (w.parameter.data_ptr(), type(w.module) is not torch.nn.Embedding))
        self._found, self._addresses = found, [weight.parameter.data_ptr() for weight in found]

    def find(self, tensor: Tensor, running: Module) -> Weight | None:
        if tensor.layout != torch.strided:
            return None
        for key, parameter in own_parameters(running).items():
            if parameter is tensor and tensor.ndim > 1:
                return Weight(running, key, tensor)
        address = tensor.data_ptr()
        at = bisect.bisect_right(self._addresses, address)
        for weight in (*_held(running.modules() if self.moving else [running]), *self._found[max(at - 1, 0) : at]):
            if _lies_in(address, weight.parameter):
                return weight
        live = ((reference(), weight) for reference, weight in self._copies)
        return next((weight for copy, weight in live if copy is not None and _lies_in(address, copy)), None)

    def note_copy(self, source: Tensor, copy: Tensor, running: Module) -> None:
        if copy is not source and (weight := self.find(source, running)) and not self.find(copy, running):
            self._copies = [entry for entry in self._copies if entry[0]() is not None]
            self._copies.append((weakref.ref(copy), replace(weight, is_view=False)))


def _held(modules: Iterable[Module]) -> Iterator[Weight]:
    for module in modules:
        for key, each in own_parameters(module).items():
            if each is not None and each.ndim > 1 and has_address(each) and not is_hollow(each):
                yield Weight(module, key, each)


def has_address(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not is_sharded(tensor)


def _lies_in(address: int, tensor: Tensor) -> bool:
    start = tensor.data_ptr() if tensor.layout == torch.strided else 0  # FSDP2 leaves 0 when it frees a parameter
    return bool(start) and 0 <= address - start < tensor.numel() * tensor.element_size()
