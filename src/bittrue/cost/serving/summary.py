"""The speed and energy that `bittrue compare` shows beside a recipe's accuracy."""

from dataclasses import dataclass
from pathlib import Path

from bittrue.cost.architecture import Source, read_model
from bittrue.cost.serving.layout import Encoded, Layout
from bittrue.cost.serving.service import Service
from bittrue.hardware.chips.lookup import get_chip
from bittrue.recipes.recipe import Recipe

INPUT_LEN, OUTPUT_LEN = 1024, 256


@dataclass(frozen=True)
class Speed:
    decode_tokens_per_second: float
    prefill_tokens_per_second: float
    joules_per_token: float
    bound: str  # of decode
    basis: str
    notes: tuple[str, ...]


def speed_on_one_gpu(config: Source, gpu: Path | str, recipe: Recipe, concurrency: int = 1) -> Speed:
    """With a wide cache, as the accuracy is measured. A format that the GPU lacks serves for the weights alone."""
    encoded = Encoded(read_model(config), get_chip(gpu), recipe, fallback=True)
    service = Service(encoded, INPUT_LEN, OUTPUT_LEN, encoded.wide_dtype, "auto")
    found, prompt = service.serve(Layout(), concurrency), service.prefiller(service.server(Layout())).timing.prefill
    rates = found.running * found.tokens_per_second_per_user, INPUT_LEN / float(prompt)
    return Speed(*rates, found.joules_per_token, found.bound, found.basis, found.notes)
