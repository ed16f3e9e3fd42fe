"""What a model is made of: which tensors are its weights, and what part each layer plays."""

import bisect
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.nn.state.paging import is_hollow, pager_of

_HEADS = ("lm_head", "head", "classifier", "score", "qa_outputs")
# Siblings that servers run as one GEMM, and that must therefore share their per-tensor scales.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


@dataclass(frozen=True)
class Weight:
    name: str
    parameter: Tensor
    is_view: bool  # False for a copy, which may be gone before the next call

    def part(self, view: Tensor, parts: int) -> int:
        """Which of the parameter's equal parts, such as a stack's experts, `view` starts in."""
        offset = view.data_ptr() - self.parameter.data_ptr() if self.is_view else 0
        return offset * parts // (self.parameter.numel() * self.parameter.element_size())


class Anatomy:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.modules = model, dict(model.named_modules())
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        self._heads = [
            name
            for name, module in self.modules.items()
            if name in _HEADS or name.endswith(".lm_head") or module is head
        ]
        self._addresses: list[int] = []
        self._parameters: list[tuple[str, torch.nn.Parameter]] = []
        self._copies: list[tuple[weakref.ref[Tensor], Weight]] = []
        self._pager, self._turn = pager_of(model), 0
        self.index()

    def index(self) -> bool:
        """Note where the parameters lie, and say if any has moved."""
        here = ((name, p) for name, p in self.model.named_parameters() if p.ndim > 1 and not is_hollow(p))
        found, self._turn = sorted(here, key=_address), self._pager.turn if self._pager else 0
        before, self._addresses, self._parameters = self._addresses, [_address(entry) for entry in found], found
        return before != self._addresses

    def weight_in(self, tensor: Tensor) -> Weight | None:
        """The parameter that `tensor` is, or is a view or a copy of."""
        if tensor.layout != torch.strided:
            return None
        if self._pager and self._pager.turn != self._turn:
            self.index()
        address = tensor.data_ptr()
        if at := bisect.bisect_right(self._addresses, address):
            name, parameter = self._parameters[at - 1]
            if _lies_in(address, parameter):
                return Weight(name, parameter, is_view=True)
        live = ((reference(), weight) for reference, weight in self._copies)
        return next((weight for copy, weight in live if copy is not None and _lies_in(address, copy)), None)

    def note_copy(self, source: Tensor, copy: Tensor) -> None:
        if (weight := self.weight_in(source)) and not self.weight_in(copy):
            self._copies = [entry for entry in self._copies if entry[0]() is not None]
            self._copies.append((weakref.ref(copy), Weight(weight.name, weight.parameter, is_view=False)))

    def role(self, module: str) -> str:
        """Whether a layer with a weight matrix is the output head, an experts' router or an ordinary linear layer."""
        if any(f"{module}.".startswith(f"{head}.") for head in self._heads):
            return "head"
        parent, _, last = module.rpartition(".")
        beside_experts = last == "gate" and hasattr(self.modules.get(parent), "experts")
        return "router" if beside_experts or "router" in module.split(".") else "linear"

    def attends(self, module: str) -> bool:
        names = f"{module.rpartition('.')[2]} {type(self.modules[module]).__name__}".lower()
        return "attention" in names or "attn" in names

    def fused_with(self, module: str) -> dict[str, Tensor]:
        """The weights of the layers that a server fuses with this one, itself among them."""
        parent, dot, last = module.rpartition(".")
        siblings = [parent + dot + name for group in _FUSED if last in group for name in group]
        weights = {name: getattr(self.modules.get(name), "weight", None) for name in siblings}
        return {name: weight for name, weight in weights.items() if isinstance(weight, Tensor)}


def _address(entry: tuple[str, Tensor]) -> int:
    return entry[1].data_ptr() if entry[1].layout == torch.strided else 0


def _lies_in(address: int, tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and 0 <= address - tensor.data_ptr() < tensor.numel() * tensor.element_size()
