"""The quantization_config of fine-grained FP8, as in DeepSeek's checkpoints."""

from collections.abc import Mapping
from typing import Any

from bittrue.formats import elements as el
from bittrue.formats.schemes import SCHEMES, Scheme
from bittrue.plans.configs.arguments import named
from bittrue.plans.configs.config import Config, unknown
from bittrue.recipes.recipe import Rule

_CHOICES = {"fmt": ("e4m3",), "activation_scheme": ("dynamic", "static"), "scale_fmt": ("float", "ue8m0")}


class FineGrainedFp8(Config):
    dialect = "fp8"

    def __init__(self, table: Mapping[str, Any]) -> None:
        super().__init__(table)
        chosen = {key: str(table.get(key) or known[0]).lower() for key, known in _CHOICES.items()}
        for key, known in _CHOICES.items():
            if chosen[key] not in known:
                raise unknown(key, table[key], " or ".join(known))
        rows, block = table.get("weight_block_size", (128, 128)) or (1, "tensor")
        static = chosen["activation_scheme"] == "static"
        activations = SCHEMES["fp8"] if static else named(Scheme(el.E4M3, block))
        if chosen["scale_fmt"] == "ue8m0" and not static:
            activations = activations.varied(scale=el.E8M0, scale_rule="rceil")
        self.rule = Rule(named(Scheme(el.E4M3, block, rows=rows)), activations, static=static)
