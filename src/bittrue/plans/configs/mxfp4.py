"""The quantization_config of gpt-oss, whose experts alone are in MXFP4."""

from bittrue.formats.schemes import SCHEMES
from bittrue.plans.configs.config import Config
from bittrue.recipes.recipe import Rule


class GptOss(Config):
    dialect, rule = "mxfp4", Rule(SCHEMES["mxfp4"])

    def covers(self, name: str, role: str) -> bool:
        return "experts" in name.split(".")
