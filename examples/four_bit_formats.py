"""Four bits as an integer, a float, a logarithm or a codebook: which suits real weights?

Prints the signal-to-noise ratio of every seventeenth linear layer of a language model, averaged in dB.

    python examples/four_bit_formats.py [MODEL]
"""

import statistics
import sys

import torch
from transformers import AutoModelForCausalLM

import bittrue as bt

ELEMENTS = ("int4", "e2m1", "lns4", "nf4", "kmeans4")
SCALES = {
    "one for each row": {"block": "row"},
    "4-bit, for each 16": {"block": 16, "scale": bt.Scheme("uint4", "row")},
    "E4M3, for each 16": {"block": 16, "scale": "ue4m3", "global_scale": True},
}


def sqnr_db(weight: torch.Tensor, scheme: bt.Scheme) -> float:
    noise = bt.quantize(weight, scheme).dequantize() - weight
    return 20 * (weight.norm() / noise.norm()).log10().item()


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    weights = [layer.weight for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)][::17]
    print(f"{'scales':20}{'clip':7}" + "".join(f"{element:>9}" for element in ELEMENTS))
    for scales, fields in SCALES.items():
        for clip in ("max", "octav", "mse"):
            schemes = [bt.Scheme(element, clip=clip, **fields) for element in ELEMENTS]
            means = [statistics.mean(sqnr_db(weight, scheme) for weight in weights) for scheme in schemes]
            print(f"{scales:20}{clip:7}" + "".join(f"{mean:9.2f}" for mean in means))


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
