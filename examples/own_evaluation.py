"""Your own evaluation loop under a recipe. The loop does not change: `emulate` goes around it.

Scores a few questions by which ending the model finds likelier.

    python examples/own_evaluation.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bittrue as bt

QUESTIONS = [  # a beginning, its right ending, and a wrong one
    ("The capital of France is", " Paris", " Rome"),
    ("Water freezes at zero degrees", " Celsius", " Fahrenheit"),
    ("The opposite of early is", " late", " soon"),
    ("A week has seven", " days", " months"),
]


@torch.no_grad()
def evaluate(model, tokenizer) -> float:
    """The mean margin, in nats, by which the right ending wins."""

    def likelihood(text: str) -> float:
        ids = tokenizer(text, return_tensors="pt").input_ids
        return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    margins = [likelihood(start + right) - likelihood(start + wrong) for start, right, wrong in QUESTIONS]
    return sum(margins) / len(margins)


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    batches = [tokenizer("Static scales come from text that the questions do not hold.", return_tensors="pt")]

    print(f"float32 {evaluate(model, tokenizer):.3f}")
    for recipe in ("fp8", "nvfp4"):
        with bt.emulate(model, recipe, gpu="b200", calibration=batches) as run:
            score = evaluate(model, tokenizer)
        print(f"{recipe:7} {score:.3f}  {run}")


if __name__ == "__main__":
    main(*sys.argv[1:])
