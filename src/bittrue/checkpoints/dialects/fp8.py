"""Fine-grained FP8, as in DeepSeek's checkpoints."""

from collections.abc import Mapping
from typing import Any

from bittrue.checkpoints.dialects.matrices import Parts, amax_behind
from bittrue.checkpoints.dialects.scaled import Scaled, scheme_of
from bittrue.formats.schemes import SCHEMES
from bittrue.nn.state.layer import WeightState
from bittrue.recipes.recipe import Rule


class FineGrainedFp8(Scaled):
    marker = ".weight_scale_inv"

    def matrix(self, parts: Parts, rule: Rule, noted: Mapping[str, Any]) -> WeightState:
        amax = amax_behind(SCHEMES["fp8"], parts.number("activation_scale")) if rule.static else None
        return WeightState([parts.matrix(scheme_of(rule.weights), "weight_scale_inv")], amax)
