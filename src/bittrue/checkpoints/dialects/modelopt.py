"""NVIDIA ModelOpt's FP8 and NVFP4."""

from collections.abc import Mapping
from typing import Any

from bittrue.checkpoints.dialects.matrices import Parts, amax_behind
from bittrue.checkpoints.dialects.scaled import Scaled, scheme_of
from bittrue.nn.state.layer import WeightState
from bittrue.recipes.recipe import Rule


class ModelOpt(Scaled):
    def matrix(self, parts: Parts, rule: Rule, noted: Mapping[str, Any]) -> WeightState:
        scheme = scheme_of(rule.weights)
        weight = parts.matrix(scheme, multiplier=parts.number("weight_scale_2") if scheme.global_scale else None)
        return WeightState([weight], amax_behind(scheme, parts.number("input_scale")))
