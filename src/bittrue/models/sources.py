"""A causal language model that a workflow is given: in files, or live."""

import re
from functools import cached_property
from typing import Any

import torch

from bittrue.base.errors import BittrueError
from bittrue.checkpoints.origin import Origin
from bittrue.checkpoints.snapshot import innermost, is_pretrained
from bittrue.models.copies import states_by_path, twin_of, unwrapped
from bittrue.models.quantized_model import QuantizedModel
from bittrue.nn.intercept.lending import check_loaded, owner_of
from bittrue.nn.state.layer import Owner, attach, state_of
from bittrue.plans.plan import Plan
from bittrue.plans.structure.layers import Structure
from bittrue.plans.structure.walk import walk


class Source:
    name: str
    config: Any
    skeleton: Any  # the model, perhaps without its weights
    stored: Plan | None = None  # on no GPU, if it is quantised
    expanded = False  # Its weights are a checkpoint's codes, and no original.
    can_stream = False
    resident = False  # Its weights are in memory already.
    warnings: tuple[str, ...] = ()  # that loading it gave

    @cached_property
    def structure(self) -> Structure:
        return walk(self.skeleton)

    @cached_property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters())

    @property
    def longest_window(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @cached_property
    def tokenizer(self) -> Any:
        raise NotImplementedError

    @cached_property
    def digest(self) -> str | None:
        """Of its content, if results may be stored under that."""
        return None

    def check_unchanged(self) -> None:
        """Refuse if it is no longer what its digest says."""

    def check_ids(self, ids: list[int]) -> list[int]:
        if max(ids) >= self.skeleton.get_input_embeddings().num_embeddings:
            raise BittrueError(f"The tokenizer of {self.name} has more tokens than the model; save the right one.")
        return ids

    def load(self, device: str | None = None, streamed: bool = False) -> Any:
        """Modules of the caller's own, with any states that they have. The weights must stay as they are."""
        raise NotImplementedError


class Live(Source):
    resident = True

    def __init__(self, model: Any, tokenizer: Any) -> None:
        check_loaded(model, "This")
        self._tokenizer, model, origin = tokenizer, unwrapped(model), Origin("")
        if owner := owner_of(model, lent_too=False):
            self.stored, self.expanded = owner.plan.on(None), owner.plan.stored is not None
        if isinstance(model, QuantizedModel):
            model, origin = model.model, model.origin
            self.expanded, self._tokenizer = origin.expanded, origin.tokenizer if tokenizer is None else tokenizer
        self.skeleton, inner = model, innermost(model)
        self.name = origin.name or name_of(inner)
        if not is_causal(inner):
            raise not_causal(self.name, f"it is a {type(inner).__name__}")
        self.config = inner.config

    @cached_property
    def tokenizer(self) -> Any:
        if not callable(self._tokenizer):
            raise BittrueError(f"Text needs the tokenizer of {self.name}; give it as tokenizer=.")
        return self._tokenizer

    def load(self, device: str | None = None, streamed: bool = False) -> Any:
        moving = device is not None and torch.device(device) != self.skeleton.device
        twin = twin_of(self.skeleton, sharing=not moving).eval()
        innermost(twin).config.return_dict = True
        if owner := owner_of(self.skeleton, lent_too=False):
            attach(twin, Owner(owner.plan, owner.training), states_by_path(self.skeleton, state_of))
        return twin.to(device) if moving else twin


def name_of(model: Any) -> str:
    return str(getattr(model, "name_or_path", "") or type(model).__name__)


def is_causal(model: Any) -> bool:
    return is_pretrained(model) and names_causal([type(model).__name__]) and not model.config.is_encoder_decoder


def names_causal(architectures: list[str]) -> bool:
    return any(re.search("CausalLM|LMHead|ConditionalGeneration", kind) for kind in architectures)


def not_causal(name: str, why: str) -> BittrueError:
    return BittrueError(f"{name} is not a causal language model: {why}. Use bt.emulate for other models.")
