"""What a task is, and those that are known."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from bittrue.base.registry import Registry
from bittrue.plans.structure.layers import Structure
from bittrue.tasks.scores import Score

Batch = Mapping[str, Any]  # the model's keyword arguments
USUAL = "causal-lm"


@dataclass(frozen=True)
class Data:
    path: Path
    total: int  # tokens, or whatever the task counts
    window: int  # of those, in one batch


class Task(Protocol):
    def scope(self, structure: Structure) -> Structure:
        """Less the modules that it never runs, which stay wide."""

    def batches(self, data: Data, processor: Any) -> Iterator[Batch]:
        """`processor` is the model's tokenizer."""

    def score(self, batch: Batch, reference: Any, candidate: Any) -> Score:
        """From two models' outputs. The reference is scored first, against itself."""


TASKS = Registry[Callable[[], Task]]("tasks", "task", {USUAL: "bittrue.tasks.causal:CausalLM"})


def on_device(batch: Batch, device: Any) -> dict[str, Any]:
    return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}


def plain(batch: Batch) -> list[Any]:
    """As JSON can hold it."""
    return [(key, value.tolist() if isinstance(value, Tensor) else value) for key, value in batch.items()]
