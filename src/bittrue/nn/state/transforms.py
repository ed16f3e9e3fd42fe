"""What is done to an operand before it is rounded. A transform is applied on reading, and never written back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from bittrue.base.registry import Registry


class Transform(Protocol):
    """A dataclass of tensors, numbers and strings, registered by name, so that a saved model can hold it."""

    def apply(self, operand: Tensor, role: str) -> Tensor:
        """`role` is "activations" [..., in], "weights" [..., out, in], or "parameter" for a norm's weight or a bias.

        A LoRA adapter added later gets its layer's transforms, in the roles "lora_A" [rank, in] and "lora_B"
        [out, rank]. Any role that it has nothing to do for gives the operand back.
        """


@dataclass(frozen=True, eq=False)
class Rescale:
    """One factor for each channel. It multiplies a layer's inputs' columns, or divides what produces those inputs."""

    factors: Tensor
    divides: bool = False
    axis: int = -1
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight
    held_in: str = "float32"  # The result is rounded to this dtype, as a checkpoint will hold it.

    def apply(self, operand: Tensor, role: str) -> Tensor:
        if role in ("activations", "lora_A" if self.divides else "lora_B"):
            return operand
        moved = operand.to(torch.promote_types(operand.dtype, torch.float32)).movedim(self.axis, -1)
        factors = self.factors.to(operand.device)
        scaled = (moved + self.offset) / factors - self.offset if self.divides else moved * factors
        if self.held_in != "float32" and not role.startswith("lora"):
            scaled = scaled.to(getattr(torch, self.held_in))
        return scaled.movedim(-1, self.axis).to(operand.dtype)


TRANSFORMS = Registry[type[Transform]]("transforms", "transform", {"rescale": Rescale})


def held_in(parameter: Tensor) -> str:
    """The narrowest dtype that holds its values."""
    halves = ("bfloat16", "float16")
    return next((name for name in halves if (parameter.to(getattr(torch, name)) == parameter).all()), "float32")


def transformed(operand: Tensor, transforms: Iterable[Transform], role: str) -> Tensor:
    for transform in transforms:
        operand = transform.apply(operand, role)
    return operand
