"""The speed and energy that `bittrue compare` shows beside a recipe's accuracy."""

from dataclasses import dataclass

from bittrue.base.results import Record
from bittrue.cost.serving.encoded import Encoded
from bittrue.cost.serving.layout import Layout
from bittrue.cost.serving.service import Service
from bittrue.cost.sources import Priced, decoder_of
from bittrue.plans.plan import Plan

INPUT_LEN, OUTPUT_LEN = 1024, 256


@dataclass(frozen=True)
class Speed(Record):
    decode_tokens_per_second: float
    prefill_tokens_per_second: float
    joules_per_token: float
    bound: str  # of decode
    basis: str
    notes: tuple[str, ...]
    input_len: int = INPUT_LEN
    output_len: int = OUTPUT_LEN


def speed_on_one_gpu(plan: Plan, concurrency: int = 1) -> Speed:
    """On the plan's own GPU and with its own cache, as the accuracy is measured."""
    service = Service(Encoded(Priced(decoder_of(plan), plan)), INPUT_LEN, OUTPUT_LEN, None, "auto", {})
    found, prompt = service.serve(Layout(), concurrency), service.prefiller(service.server(Layout())).timing.prefill
    rates = found.running * found.tokens_per_second_per_user, INPUT_LEN / float(prompt)
    return Speed(*rates, found.joules_per_token, found.bound, found.basis, found.notes)
