"""A model whose weight matrices stay on disk, except those of the block that is running.

A matrix that is away keeps its shape, and reads as NaN, so that code which uses it out of turn cannot pass unnoticed.
"""

import math
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from bittrue.base import cache
from bittrue.base.errors import BittrueError
from bittrue.compat.torch import no_function_modes

Value = TypeVar("Value")
_ATTRIBUTE = "_bittrue_pager"
_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict)


def hollow(shape: Iterable[int], device: torch.device | str = "cpu") -> Tensor:
    return torch.full((), math.nan, dtype=torch.float32, device=device).expand(*shape)


def is_hollow(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() > 1 and not any(tensor.stride())


def units(module: Module, name: str = "", listed: bool = False) -> Iterator[tuple[str, Module]]:
    """What is read as one: each block of a list, and each table or linear layer outside the blocks."""
    if isinstance(module, torch.nn.Linear | torch.nn.Embedding) or (listed and not isinstance(module, _LISTS)):
        yield name, module
    else:
        for own, child in module.named_children():
            yield from units(child, f"{name}.{own}".lstrip("."), isinstance(module, _LISTS))


class Pager:
    def __init__(self, model: Module, read: Callable[[str], Tensor]) -> None:
        """`read` gives a parameter's values, by its name."""
        self._read, self._names = read, {id(parameter): name for name, parameter in model.named_parameters()}
        setattr(model, _ATTRIBUTE, self)

    def follow(self, module: Module, weights: list[Tensor]) -> None:
        """Hold these weights whenever the module runs."""
        calls: list[ExitStack] = []

        def enter(*_: Any) -> None:
            calls.append(ExitStack())
            calls[-1].enter_context(self.holding(weights))

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(lambda *_: calls.pop().close() if calls else None, always_call=True)

    @contextmanager
    def holding(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """A weight that is here already, or that another stands in for, is left alone."""
        fetched = []
        try:
            with no_function_modes():
                for weight in filter(is_hollow, weights):
                    fetched.append((weight, weight.data))
                    weight.data = self._read(self._names[id(weight)]).to(weight.device)
            yield
        finally:
            for weight, away in fetched:
                weight.data = away

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pager":
        """A copy of the model may only share its parameters, which this reads."""
        if any(key not in memo or id(memo[key]) != key for key in self._names):
            raise BittrueError("A streamed model cannot be copied; quantise it with stream=False.")
        return self


def pager_of(model: Module) -> Pager | None:
    return vars(model).get(_ATTRIBUTE)


@contextmanager
def holding(model: Module, weights: Iterable[Tensor]) -> Iterator[None]:
    """These parameters have their values within the block, whether or not the model is streamed."""
    with pager.holding(weights) if (pager := pager_of(model)) else ExitStack():
        yield


class Shelf:
    """Lists that lie in a file with no name, which goes when the process does, however that ends."""

    def __init__(self) -> None:
        self._latest: tuple[int, list[Any]] = -1, []
        self._file: IO[bytes] | None = None

    def put(self, values: Sequence[Value]) -> Sequence[Value]:
        try:
            if self._file is None:
                self._file = _scratch_file()
                weakref.finalize(self, self._file.close)
            place = self._file.seek(0, 2)
            pickle.dump(list(values), self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise BittrueError(
                f"Cannot keep the codes of a streamed model in {cache.folder()}: {error.strerror}. "
                "Make room, or set BITTRUE_CACHE_DIR to a folder on a larger disk."
            ) from None
        return _Shelved(self, place, len(values))

    def at(self, place: int) -> list[Any]:
        if self._latest[0] != place:
            assert self._file
            self._latest = -1, []
            self._file.seek(place)
            self._latest = place, pickle.load(self._file)
        return self._latest[1]


@dataclass(frozen=True)
class _Shelved(Sequence[Any]):
    shelf: Shelf
    place: int
    length: int

    def __getitem__(self, index: Any) -> Any:
        return self.shelf.at(self.place)[index]

    def __len__(self) -> int:
        return self.length


def keeper(streamed: bool) -> Callable[[Sequence[Value]], Sequence[Value]]:
    """Where a model's fixed codes go."""
    return Shelf().put if streamed else tuple


def _scratch_file() -> IO[bytes]:
    """In the cache if it can be, since the temporary folder is often memory."""
    try:
        return tempfile.TemporaryFile(dir=cache.made())
    except OSError:
        return tempfile.TemporaryFile()
