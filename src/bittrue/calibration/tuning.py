"""One block: smooth its channels, then prune and fit its layers."""

import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from bittrue.base.errors import BittrueError
from bittrue.calibration.chain import Inputs, first_tensor
from bittrue.calibration.methods import smoothing
from bittrue.calibration.methods.solving import solve
from bittrue.calibration.watching import Layer, ideal_route, watching
from bittrue.formats.schemes import Scheme
from bittrue.nn.intercept.weights import Anatomy
from bittrue.nn.ops.operands import rounded, store
from bittrue.nn.products import Use
from bittrue.nn.state.codes import fused_weights, shared_amax
from bittrue.nn.state.layer import Fixed, Site, standing_in
from bittrue.nn.state.paging import holding
from bittrue.quant.arrays import to_numpy
from bittrue.quant.quantized import Quantized
from bittrue.quant.sparse import Sparse


@dataclass
class Stage:
    """Layers that read one tensor, and that tensor in each of their calls."""

    layers: list[Layer]
    seen: dict[int, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by expert


class Tuner:
    def __init__(self, anatomy: Anatomy, fixed: Fixed) -> None:
        self.anatomy, self.fixed, self.recipe = anatomy, fixed, fixed.recipe
        self.folds = 0
        self.starved: list[str] = []  # weights that no input reached

    def note_amax(self, use: Use) -> None:
        if not math.isfinite(top := use.x.abs().max().item()):
            raise BittrueError(f"Calibration met NaN or infinity at {use.site[0] or 'the model'}; check the batches.")
        self.fixed.input_amax[use.site] = max(self.fixed.input_amax.get(use.site, 0.0), top)

    def round(self, layer: Layer) -> bool:
        """Give a layer with a scheme, and no codes yet, its nearest ones. Says whether it did."""
        rule = layer.rule(self.recipe)
        if layer.site in self.fixed.weights or not isinstance(rule.weights, Scheme):
            return False
        fused = fused_weights(self.anatomy, self.recipe, layer.site[0], layer.op)
        with holding(self.anatomy.model, [layer.weight.parameter, *fused]):
            self.fixed.weights[layer.site] = [self._nearest(layer, matrix) for matrix in layer.matrices()]
        return True

    def tune(self, name: str, layers: list[Layer], calls: list[Inputs], outputs: bool = True) -> list[Tensor]:
        """Fix the block's layers from what they read in float32. Returns its float32 outputs, if those are wanted."""
        model, fixed, changed = self.anatomy.model, self.fixed, set[str]()
        stages, results = self._observe(name, layers, calls, outputs)
        with ExitStack() as undo:
            for stage in stages:
                if scaled := smoothing.smooth(self.anatomy, self.recipe, name, stage.layers, stage.seen[0], calls[0]):
                    undo.enter_context(standing_in(model, scaled))
                    changed, self.folds = changed | scaled.keys(), self.folds + 1
            if changed:
                stages.clear()
                stages, _ = self._observe(name, layers, calls, outputs=False)
            for stage in stages:
                self._settle(stage)
            for parameter in sorted(changed - {weight for _, weight in fixed.weights}):
                fixed.parameters[parameter] = model.get_parameter(parameter).data
        return results

    def _observe(
        self, name: str, layers: list[Layer], calls: list[Inputs], outputs: bool
    ) -> tuple[list[Stage], list[Tensor]]:
        """A float32 pass, which measures afresh the static scales that smoothing may have moved."""
        wanted, fixed = {layer.site: layer for layer in layers}, self.fixed
        stages: dict[Site, Stage] = {}
        latest: list[Use] = []
        for site in wanted:
            fixed.input_amax.pop(site, None)
        measured = Fixed(self.recipe)

        def watch(use: Use) -> None:
            if (layer := wanted.get(use.site)) is None:
                return
            self.note_amax(use)
            if use.site not in stages:
                shared = latest and layer.parts == wanted[latest[0].site].parts == 1 and use.x.is_set_to(latest[0].x)
                stages[use.site] = stages[latest[0].site] if shared else Stage([])
                stages[use.site].layers.append(layer)
            latest[:] = [use]
            if stages[use.site].layers[0] is layer:
                x = use.x.flatten(0, -2).to("cpu", torch.float32, copy=True)
                stages[use.site].seen[layer.weight.part(use.w, layer.parts) if layer.parts > 1 else 0].append(x)

        with watching(self.anatomy, measured, watch):
            results = (first_tensor(call.run(self.anatomy.modules[name])) for call in calls)
            kept = [result for result in results if outputs]
        # The whole model also runs the blocks that are done, and here they are not smoothed.
        owners = [f"{module}." for module, _ in wanted]
        for module, amax in measured.cache_amax.items():
            if any(owner.startswith(f"{module}.") for owner in owners):
                fixed.cache_amax[module] = amax
        return [stage for site, stage in stages.items() if stage.layers[0].site == site], kept

    def _settle(self, stage: Stage) -> None:
        """Layers with one rule and one per-tensor scale are solved as one matrix."""
        alike: dict[object, list[Layer]] = defaultdict(list)
        for layer in stage.layers:
            rule = layer.rule(self.recipe)
            if (rule.fit or rule.prune) and layer.op == "conv":
                raise BittrueError(f"{rule.methods[-1]} is for linear layers; give {layer.site[0]} a plain rule.")
            if rule.fit or rule.prune:
                alike[replace(rule, match="*"), self._amax(layer)].append(layer)
            else:
                self.round(layer)
        for layers in alike.values():
            first, rule = layers[0], layers[0].rule(self.recipe)
            way, input_amax = ideal_route(rule), self.fixed.input_amax[first.site]
            solved: list[list[Quantized | Sparse]] = []
            for part, matrices in enumerate(zip(*(layer.matrices() for layer in layers), strict=True)):
                if stage.seen[part]:
                    inputs = (rounded(x, way, 0, input_amax) for x in stage.seen[part])
                    solved.append(solve(list(matrices), inputs, rule, self._amax(first)))
                else:
                    solved.append([self._nearest(*pair) for pair in zip(layers, matrices, strict=True)])
                    self.starved.append(f"{first.site[1]}[{part}]")
            for layer, parts in zip(layers, zip(*solved, strict=True), strict=True):
                self.fixed.weights[layer.site] = list(parts)

    def _amax(self, layer: Layer) -> float | None:
        """None unless the layer shares a per-tensor scale."""
        return shared_amax(fused_weights(self.anatomy, self.recipe, layer.site[0], layer.op))

    def _nearest(self, layer: Layer, matrix: Tensor) -> Quantized | Sparse:
        stored = store(to_numpy(matrix), ideal_route(layer.rule(self.recipe)), 1, self._amax(layer))
        assert isinstance(stored, Quantized | Sparse)
        return stored
