"""NVIDIA ModelOpt's quantization_config, or its hf_quant_config.json."""

from collections.abc import Mapping
from typing import Any

from bittrue.formats import elements as el
from bittrue.formats.schemes import SCHEMES
from bittrue.plans.configs.compressed_tensors import cache_format
from bittrue.plans.configs.config import Config, unknown
from bittrue.recipes.recipe import Rule

_SCHEMES = {"FP8": SCHEMES["fp8"], "NVFP4": SCHEMES["nvfp4"].varied(scale_rule="modelopt")}


class ModelOpt(Config):
    dialect = "modelopt"

    def __init__(self, table: Mapping[str, Any]) -> None:
        super().__init__(table)
        table = table.get("quantization") or table
        if (scheme := _SCHEMES.get(str(table.get("quant_algo")).upper())) is None:
            raise unknown("quant_algo", table.get("quant_algo"), "FP8 or NVFP4")
        cache = table.get("kv_cache_quant_algo") or table.get("kv_cache_scheme")
        if isinstance(cache, str) and cache.upper() != "FP8":
            raise unknown("kv_cache_quant_algo", cache, "a wide cache, or FP8")
        self.rule = Rule(scheme, scheme, static=True)
        self.kv_cache = el.E4M3 if isinstance(cache, str) else cache_format(cache)
