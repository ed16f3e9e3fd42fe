"""`emulate`: a block within which a model's products run on a chosen tensor core."""

import difflib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bittrue.errors import BittrueError, BittrueWarning
from bittrue.formats import elements as el
from bittrue.formats.elements import Format
from bittrue.hardware.devices import Device, get_device
from bittrue.hardware.gpus import IDEAL
from bittrue.hardware.lookup import assumption
from bittrue.nn.anatomy import Anatomy
from bittrue.nn.fixed import Fixed
from bittrue.nn.intercept import Interceptor
from bittrue.nn.products import Products
from bittrue.nn.run import Run
from bittrue.recipes.files import get_recipe, wide_format
from bittrue.recipes.recipe import Recipe


class Emulation:
    """A model, a recipe and a GPU. The quantised weights last from one `active` block to the next."""

    def __init__(
        self, model: torch.nn.Module, recipe: Recipe, gpu: Device, dtype: Format | None, fallback: bool = False
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise BittrueError(f"emulate takes a torch.nn.Module, not {type(model).__name__}; wrap it in one.")
        if any(torch.nn.parameter.is_lazy(p) or p.is_meta for p in model.parameters()):
            raise BittrueError("Some of the model's weights are lazy or on the meta device; load it, and run it once.")
        self.run, self.recipe, self.gpu = Run(), recipe, get_device(gpu)
        self.products = Products(Anatomy(model), recipe, self.gpu, dtype or recipe.dtype, fallback, self.run)

    @contextmanager
    def active(self) -> Iterator[Run]:
        try:
            with Interceptor(self.products).attached():
                yield self.run
        finally:
            self.run.unused_rules = [str(rule) for rule in self.recipe.rules if rule not in self.products.used_rules]

    def unused_rules(self) -> list[str]:
        """A sentence for each rule that decided no product."""
        sentences, modules = [], list(self.products.anatomy.modules)
        for rule in self.recipe.rules:
            if rule in self.products.used_rules:
                continue
            tails = {".".join(name.split(".")[-rule.match.count(".") - 1 :]): name for name in reversed(modules)}
            close = [tails[tail] for tail in difflib.get_close_matches(rule.match, tails, cutoff=0.4)]
            nearest = f" The nearest modules: {', '.join(close)}." if close else ""
            sentences.append(
                f"The rule {str(rule)!r} of {self.recipe.name} matched no product.{nearest} An earlier rule wins, and "
                "a wildcard covers only linear layers unless the rule lists its ops."
            )
        return sentences

    def caveats(self) -> list[str]:
        found = list(dict.fromkeys(filter(None, (assumption(self.gpu, dp) for dp in self.run.datapaths))))
        if self.run.escaped:
            places = [*list(self.run.escaped)[:3], *(["..."] if len(self.run.escaped) > 3 else [])]
            found.append(f"{self.run.escaped.total()} products escaped, and ran natively: {', '.join(places)}.")
        return found


def calibrate(model: torch.nn.Module, recipe: Recipe, batches: Iterable[Any]) -> Fixed:
    """The largest activation that each weight meets, in float32."""
    observer = Emulation(model, Recipe("native", ()), IDEAL, el.FP32)
    observer.products.observing = True
    with observer.active(), torch.no_grad():
        for batch in [batches] if isinstance(batches, torch.Tensor | Mapping) else batches:
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch if isinstance(batch, tuple | list) else [batch])
    if not observer.products.fixed.input_amax:
        raise BittrueError("Calibration reached no layer; give at least one batch of inputs.")
    return Fixed(recipe, input_amax=observer.products.fixed.input_amax)


@contextmanager
def emulate(
    model: torch.nn.Module,
    recipe: str | Path = "bf16",
    *,
    gpu: Device,
    dtype: Format | str | None = None,
    calibration: Iterable[Any] | None = None,
    fallback: bool = False,
) -> Iterator[Run]:
    """Run `model`'s matrix products in `recipe`'s formats and `gpu`'s arithmetic, until the block ends.

    What the recipe leaves wide runs in `dtype`. `calibration` is a few batches of inputs, which fix the per-tensor
    scales of activations. With `fallback`, a format that the GPU lacks is applied to the weights only.
    """
    emulation = Emulation(model, get_recipe(recipe), gpu, None if dtype is None else wide_format(dtype), fallback)
    if calibration is not None:
        emulation.products.fixed = calibrate(model, emulation.recipe, calibration)
    with emulation.active() as run:
        yield run
    unused = emulation.unused_rules() if run.emulated or run.native else []
    for message in (*emulation.caveats(), *unused):
        warnings.warn(message, BittrueWarning, stacklevel=3)
