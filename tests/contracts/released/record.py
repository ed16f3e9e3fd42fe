"""Record a release: `python -m tests.contracts.released.record FOLDER`, with that release's code.

FOLDER holds the files that users write, such as recipes. This adds those that bittrue writes, and what it all means.
A folder that has been committed never changes.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as hf

from tests.contracts.released import observe

EXPORTS = ("nvfp4", "fp8+kv8", "mxfp4", "int8", "w8a16")


def save(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")


def make_model(path: Path, text: str) -> None:
    letters = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: i for i, each in enumerate(["?", *sorted(set(text))])}, [])
    )
    letters.model.unk_token = "?"
    hf.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(path)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=64, initializer_range=0.1, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)


def record(folder: Path, scratch: Path) -> None:
    os.environ["BITTRUE_CACHE_DIR"] = str(scratch / "cache")
    make_model(folder / "model", (folder / "text.txt").read_text())
    for recipe in EXPORTS:
        place = f"exports/{recipe.replace('+', '_')}"
        observe.printed(f"export model --recipe {recipe} --calibration text.txt -o {place}", folder)
    observe.printed(
        "plan model --gpu b200 --bits 5.5 --tokens 48 --window 24 --no-store -o recipes/planned.toml", folder
    )
    observe.printed("compare model --gpu h100 --recipes fp8 --tokens 24 --window 24", folder)
    shutil.copytree(scratch / "cache/results", folder / "store/results")
    save(folder / "state.json", observe.trained(folder, None)[1])
    copy = shutil.copytree(folder, scratch / "copy")
    (folder / "json").mkdir()
    for name, command in observe.COMMANDS.items():
        text = json.dumps(observe.printed(command, copy)).replace(f"{copy.resolve()}/", "")
        (folder / f"json/{name}.json").write_text(text + "\n")
    save(folder / "meanings.json", {name: look() for name, look in observe.meanings(folder).items()})
    surface = {
        "functions": observe.functions(),
        "attributes": observe.attributes(folder),
        "commands": observe.commands(),
    }
    save(folder / "surface.json", surface)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]).resolve(), Path(temporary))
