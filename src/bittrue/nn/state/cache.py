"""A narrow KV cache. Under a static scale, rounding keys and values as attention reads them equals storing them so."""

import threading

import torch
from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.formats.elements import Format
from bittrue.formats.schemes import Scheme
from bittrue.nn.intercept.weights import Anatomy
from bittrue.quant.quantize import quantize


class Cache(threading.local):
    """Of an attention module's two products of activations, the first reads the keys and the second the values."""

    def __init__(self, anatomy: Anatomy, fmt: Format | None) -> None:
        self.anatomy, self.scheme = anatomy, Scheme(fmt, "tensor") if fmt else None
        self.measuring = False  # raise `amax` to what passes, and round nothing
        self._turns: dict[str, int] = {}

    def enter(self, module: str) -> None:
        self._turns.pop(module, None)

    def read(self, module: str, x: Tensor, amax: dict[str, tuple[float, float]]) -> Tensor:
        if not (self.measuring or self.scheme) or not self.anatomy.attends(module):
            return x
        turn = self._turns[module] = self._turns.get(module, -1) + 1
        if turn > 1:
            raise BittrueError(f"{module} has more products than keys and values account for; leave the cache wide.")
        if self.scheme is None or self.measuring:
            (keys, values), top = amax.get(module, (0.0, 0.0)), x.abs().max().item()
            amax[module] = (keys, max(values, top)) if turn else (max(keys, top), values)
            return x
        if module not in amax:
            raise BittrueError(f"The cache of {module} has no scales; calibrate on inputs that reach it.")
        rounded = torch.as_tensor(quantize(x, self.scheme, amax=amax[module][turn]).dequantize(), dtype=x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded  # The gradient passes straight through.
