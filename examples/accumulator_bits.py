"""How many accumulator bits does FP8 need on a real model?

Runs a language model's linear layers in FP8 on Hopper's datapath, with ever more fraction bits in its accumulator.

    python examples/accumulator_bits.py [MODEL]
"""

import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bittrue as bt

CHIP = """
base = "h100"
promote_every = {promote_every}

[[datapaths]]
inputs = "e4m3"
align_bits = {bits}
result_bits = {bits}
"""


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = files("bittrue").joinpath("tasks/data/evaluation.txt").read_text("utf-8")
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :1024].view(2, 512)
    reference = model(ids).logits.log_softmax(-1)

    def divergence(gpu: Path | str) -> float:
        with bt.emulate(model, "fp8_row", gpu=gpu, dtype="fp32"):
            found = model(ids).logits.log_softmax(-1)
        return (reference.exp() * (reference - found)).sum(-1).mean().item()

    print(f"KL from float32 with a float32 accumulator: {divergence('ideal'):.4f}\n")
    print(f"{'fraction bits':>13}{'one chain':>12}{'promoted every 128':>21}")
    with tempfile.TemporaryDirectory() as folder:
        chip = Path(folder, "chip.toml")
        for bits in (6, 7, 8, 9, 10, 11, 13, 23):
            found = []
            for promote_every in (0, 128):
                chip.write_text(CHIP.format(bits=bits, promote_every=promote_every))
                found.append(divergence(chip))
            print(f"{bits:13}{found[0]:12.4f}{found[1]:21.4f}")


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
