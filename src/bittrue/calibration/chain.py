"""A model as a chain of blocks, each of which can be run alone."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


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
    leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    return next((leaf for leaf in leaves if isinstance(leaf, Tensor)), torch.empty(0))


class Chain:
    """The model's largest list of modules, if each is called once, on what the one before it returned.

    Only the first block's hidden states are kept. Of the others it keeps masks and positions, which blocks share.
    """

    def __init__(self, modules: Mapping[str, torch.nn.Module]) -> None:
        lists = (torch.nn.ModuleList, torch.nn.Sequential)
        sizes = {name: sum(p.numel() for p in m.parameters()) for name, m in modules.items() if isinstance(m, lists)}
        self._blocks: dict[str, torch.nn.Module] = {}
        if sizes:
            largest = max(sizes, key=sizes.__getitem__)
            self._blocks = {f"{largest}.{name}".lstrip("."): m for name, m in modules[largest].named_children()}
        if not all(any(True for _ in block.children()) for block in self._blocks.values()):
            self._blocks = {}  # Single layers are no blocks: a norm must stay with the layer that reads it.
        self._calls: dict[str, list[Inputs]] = {name: [] for name in self._blocks}
        self._last: Tensor | None = None
        self._broken = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, block in self._blocks.items():
                hooks.enter_context(block.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(self._leave))
            yield

    def calls(self, batches: int) -> dict[str, list[Inputs]]:
        """By block, in order. Empty if the model is no such chain."""
        return {} if self._broken or any(len(calls) != batches for calls in self._calls.values()) else self._calls

    def _enter(self, name: str, block: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = name == next(iter(self._blocks))
        if not (args and isinstance(args[0], Tensor) and (first or args[0] is self._last)):
            self._broken = True
        if not self._broken:
            rest = {key: _stateless(value) for key, value in kwargs.items()}
            self._calls[name].append(Inputs((args[0].clone() if first else None, *map(_stateless, args[1:])), rest))

    def _leave(self, block: torch.nn.Module, args: Any, output: Any) -> None:
        self._last = first_tensor(output)


def _stateless(argument: Any) -> Any:
    """A KV cache would grow each time that its block is run again."""
    return None if hasattr(argument, "get_seq_length") else argument
