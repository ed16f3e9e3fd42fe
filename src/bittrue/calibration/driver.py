"""From a recipe and a few batches to a Fixed: one pass to find the layers, and then one block at a time."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from bittrue.base.errors import BittrueError, BittrueWarning
from bittrue.calibration.chain import Chain, Inputs
from bittrue.calibration.tuning import Tuner
from bittrue.calibration.watching import Layer, watching
from bittrue.nn.intercept.weights import Anatomy, Weight
from bittrue.nn.products import Use
from bittrue.nn.state.layer import Fixed, Site
from bittrue.nn.state.paging import Shelf, holding, pager_of
from bittrue.recipes.recipe import Recipe

Progress = Callable[[str, int, int], None]  # what is happening, steps done, steps in all


def calibrate(
    model: torch.nn.Module, recipe: Recipe, batches: Iterable[Any], progress: Progress | None = None
) -> Fixed:
    """Whatever the recipe's rules ask for, and the codes of every weight that has a scheme. The model is unchanged."""
    inputs = [Inputs.of(batch) for batch in ([batches] if isinstance(batches, torch.Tensor | Mapping) else batches)]
    anatomy, report = Anatomy(model), progress or (lambda *_: None)
    fixed = Fixed(recipe, Shelf() if pager_of(model) else {})
    tuner, chain = Tuner(anatomy, fixed), Chain(anatomy.modules)
    methods = any(rule.methods for rule in recipe.rules)
    layers: dict[Site, Layer] = {}

    def note(use: Use) -> None:
        tuner.note_amax(use)
        if use.weight and use.site not in layers:
            layers[use.site] = Layer.of(use, use.weight)
            if recipe.rule_for(use.site[0], use.op):
                use.check_one_matrix()

    with _evaluating(model), torch.no_grad():
        with watching(anatomy, fixed, note), chain.recording() if methods else ExitStack():
            for done, batch in enumerate(inputs):
                report("calibrating", done, len(inputs))
                batch.run(model)
        if not fixed.input_amax:
            raise BittrueError("Calibration reached no layer; give at least one batch of inputs.")
        if recipe.kv_cache and not fixed.cache_amax:
            raise BittrueError("The model has no attention module, and so no KV cache; leave kv8 out.")
        if methods:
            _tune(tuner, list(layers.values()), chain.calls(len(inputs)), inputs, report)
        unreached = [layer for layer in _unreached(anatomy, layers) if tuner.round(layer)]
        for done, layer in enumerate(layers.values()):
            report("rounding", done, len(layers))
            tuner.round(layer)
    if starved := tuner.starved + [layer.site[1] for layer in unreached if layer.rule(recipe).methods]:
        fixed.warnings.append(
            f"No calibration input reached {len(starved)} weights, such as {starved[0]}, so they are rounded to "
            "nearest. Calibrate on more text."
        )
        warnings.warn(fixed.warnings[-1], BittrueWarning, stacklevel=2)
    return fixed


def _tune(
    tuner: Tuner, layers: list[Layer], blocks: dict[str, list[Inputs]], inputs: list[Inputs], report: Progress
) -> None:
    """What lies outside the chain of blocks, such as the head, comes last, with the whole model as its block."""
    recipe, model = tuner.recipe, tuner.anatomy.model
    what = ", ".join(dict.fromkeys(method for rule in recipe.rules for method in rule.methods))
    states = [call.args[0] for call in next(iter(blocks.values()), [])]
    for done, (name, calls) in enumerate(blocks.items()):
        report(what, done, len(blocks))
        inside = [layer for layer in layers if f"{layer.site[0]}.".startswith(f"{name}.")]
        layers = [layer for layer in layers if not f"{layer.site[0]}.".startswith(f"{name}.")]
        with holding(model, tuner.anatomy.modules[name].parameters()):
            states = tuner.tune(name, inside, [call.given(x) for call, x in zip(calls, states, strict=True)])
    if any(layer.rule(recipe).methods for layer in layers):
        if pager_of(model) and not blocks:
            message = f"This model is no plain chain of blocks, so {what} holds all of it in memory."
            warnings.warn(message, BittrueWarning, stacklevel=3)
        chained = {id(weight) for name in blocks for weight in tuner.anatomy.modules[name].parameters()}
        with holding(model, (weight for weight in model.parameters() if id(weight) not in chained)):
            tuner.tune("", layers, inputs, outputs=False)
    if (asked := next((rule.smooth for rule in recipe.rules if rule.smooth), None)) and not tuner.folds:
        raise BittrueError(
            f"No layer follows a norm or a weight that {asked} could fold its scales into; leave it out."
        )


def _unreached(anatomy: Anatomy, reached: dict[Site, Layer]) -> Iterator[Layer]:
    """Linear layers that no batch ran, such as an expert that is a module of its own."""
    used = {id(layer.weight.parameter) for layer in reached.values()}
    names = {id(parameter): name for name, parameter in anatomy.model.named_parameters()}
    for name, module in anatomy.modules.items():
        if isinstance(module, torch.nn.Linear) and id(module.weight) in names and id(module.weight) not in used:
            weight = Weight(names[id(module.weight)], module.weight, is_view=True)
            yield Layer((name, weight.name), anatomy.role(name), weight, weight.parameter.shape, transposed=False)


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Dropout would blur the statistics, and a batch norm would learn from them."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
