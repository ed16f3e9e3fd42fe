"""A model as a chain of blocks, each of which can be run alone."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bittrue.compat.torch import leaves


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, batch: Any) -> "Inputs":
        if isinstance(batch, Mapping):
            return cls((), batch)
        return cls(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})

    def given(self, hidden: Tensor) -> "Inputs":
        return replace(self, args=(hidden, *self.args[1:]))

    def run(self, module: torch.nn.Module) -> Any:
        return module(*self.args, **self.kwargs)


def first_tensor(output: Any) -> Tensor:
    found = leaves(dict(output) if isinstance(output, Mapping) else output)
    return next((leaf for leaf in found if isinstance(leaf, Tensor)), torch.empty(0))


class Chain:
    """The model's largest list of modules, if each is called once, on what the one before it returned.

    Only the first block's hidden states are kept. Of the others it keeps masks and positions, which blocks share.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList | torch.nn.Sequential)]
        largest = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=None)
        blocks = [] if largest is None else list(largest.children())
        if not all(any(True for _ in block.children()) for block in blocks):
            blocks = []  # Single layers are no blocks: a norm must stay with the layer that reads it.
        self._calls: dict[torch.nn.Module, list[Inputs]] = {block: [] for block in blocks}
        self._last: Tensor | None = None
        self._broken = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for block in self._calls:
                hooks.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(self._leave))
            yield

    def calls(self, batches: int) -> dict[torch.nn.Module, list[Inputs]]:
        """By block, in order. Empty if the model is no such chain."""
        return {} if self._broken or any(len(calls) != batches for calls in self._calls.values()) else self._calls

    def _enter(self, block: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = block is next(iter(self._calls))
        if not (args and isinstance(args[0], Tensor) and (first or args[0] is self._last)):
            self._broken = True
        if not self._broken:
            rest = {key: _stateless(value) for key, value in kwargs.items()}
            self._calls[block].append(Inputs((args[0].clone() if first else None, *map(_stateless, args[1:])), rest))

    def _leave(self, block: torch.nn.Module, args: Any, output: Any) -> None:
        self._last = first_tensor(output)


def _stateless(argument: Any) -> Any:
    """A KV cache would grow each time that its block is run again."""
    return None if hasattr(argument, "get_seq_length") else argument
