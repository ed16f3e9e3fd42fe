"""The methods of calibration that a recipe may name. Their code, which needs torch, is imported only to run them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bittrue.base import names
from bittrue.base.errors import BittrueError
from bittrue.base.registry import Registry

STAGES = ("rotate", "smooth", "prune", "fit", "distil")  # in the order that they run; each is a field of Rule


@dataclass(frozen=True)
class MethodEntry:
    """How a method is registered.

    >>> MethodEntry("fit", "my_package.rounding:Learned").stage
    'fit'
    """

    stage: str
    make: Callable[[], Any] | str  # a class of Method, or "module:Class"
    transforms: tuple[str, ...] = ()  # the names of those that it may leave on a layer

    def __post_init__(self) -> None:
        object.__setattr__(self, "stage", names.choose("stage", self.stage, STAGES))


METHODS = Registry[MethodEntry](
    "methods",
    "method",
    {
        "awq": MethodEntry("smooth", "bittrue.calibration.methods.awq:Awq", ("rescale",)),
        "smoothquant": MethodEntry("smooth", "bittrue.calibration.methods.smoothquant:SmoothQuant", ("rescale",)),
        "wanda": MethodEntry("prune", "bittrue.calibration.methods.wanda:Wanda"),
        "sparsegpt": MethodEntry("prune", "bittrue.calibration.methods.sparsegpt:SparseGpt"),
        "gptq": MethodEntry("fit", "bittrue.calibration.methods.gptq:Gptq"),
    },
)


def stage_of(method: str) -> str:
    if not isinstance(entry := METHODS[method], MethodEntry):
        raise BittrueError(f"The method {method!r} is registered as {entry!r}; register a bt.plugins.MethodEntry.")
    return entry.stage


def method_named(stage: str, name: object) -> str:
    if (found := METHODS.find(name)) and stage_of(found) == stage:
        return found
    raise names.unknown(f"{stage} method", name, [each for each in METHODS.names() if stage_of(each) == stage])
