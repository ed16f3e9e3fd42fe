"""Seeing each product as it runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.base.registry import Registry
from bittrue.nn.intercept.sites import Site
from bittrue.nn.intercept.weights import Weight
from bittrue.nn.state.transforms import transformed
from bittrue.plans.decision import Decision


class Observer(Protocol):
    def see(self, layer: str, decision: Decision, x: Tensor, w: Tensor) -> None:
        """`layer` has multiplied x [..., in] by w [..., out, in]. Both are as they were before rounding.

        Fused attention shows its queries and keys.
        """


OBSERVERS = Registry[Callable[[], Observer]]("observers", "observer", {})


@dataclass
class Use:
    """All that is known of one product, for the observers that are built in."""

    site: Site
    decision: Decision
    x: Tensor
    w: Tensor  # before any transform
    weight: Weight | None  # None if w is computed, and so is no parameter
    y: Tensor  # A watcher may put an equal tensor in its place.

    def check_one_matrix(self) -> None:
        if self.weight:
            check_one_matrix(self.site, self.w, self.weight)


Watcher = Callable[[Use], None]


def check_one_matrix(site: Site, w: Tensor, weight: Weight) -> None:
    """Of a stack of experts, w must be one whose place is known."""
    if site.role != "conv" and weight.parameter.ndim == 3 and (w.ndim > 2 or not weight.is_view):
        raise BittrueError(
            f"{site.layer.name} multiplies by copies of its experts, which calibrated or stored weights cannot "
            'follow. Call model.set_experts_implementation("grouped_mm") first.'
        )


def observers_from(given: Iterable[Observer | str] | Observer | str) -> list[Observer]:
    each: Iterable[Any] = given if isinstance(given, list | tuple) else [given]
    found = [OBSERVERS[entry]() if isinstance(entry, str) else entry for entry in each]
    if odd := [entry for entry in found if isinstance(entry, type) or not hasattr(entry, "see")]:
        raise BittrueError(f"{odd[0]!r:.80} is no observer; give an object with see(layer, decision, x, w), or a name.")
    return found


def watcher_for(observer: Observer) -> Watcher:
    def watch(use: Use) -> None:
        transforms = use.site.holder.weight(use.site.key).transforms if use.weight else ()
        w = transformed(use.w.detach(), transforms, "weights")
        observer.see(use.site.layer.name, use.decision, use.x.detach(), w)

    return watch
