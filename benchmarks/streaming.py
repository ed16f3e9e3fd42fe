"""Peak memory of compare, calibration and export on a synthetic Llama, as a share of the checkpoint's size.

    python benchmarks/streaming.py [BLOCKS]

It needs about 10 GB of disk in the temporary folder, and gives it back.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BLOCKS, TOKENS = 48, 128
# A block's peak does not depend on how many there are, so GPTQ, which is slow, takes two of them.
CALIBRATED = """
[[rules]]
match = ["layers.0", "layers.1"]
recipe = "nvfp4+awq+gptq"
[[rules]]
recipe = "nvfp4"
"""


def write_model(folder: Path, blocks: int) -> None:
    """In BF16, one shard for each block."""
    import tokenizers
    import torch
    import transformers as hf
    from safetensors.torch import save_file

    from bittrue.tasks.data.text import CALIBRATION, EVALUATION

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([EVALUATION.read_text("utf-8")], vocab_size=1000, show_progress=False)
    hf.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer).save_pretrained(folder)
    calibration = trained.decode(trained.encode(CALIBRATION.read_text("utf-8")).ids[: 2 * TOKENS])
    (folder / "calibration.txt").write_text(calibration, "utf-8")
    (folder / "calibrated.toml").write_text(CALIBRATED)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=blocks, max_position_embeddings=TOKENS, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in hf.LlamaForCausalLM(config).state_dict().items()}
    homes = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors" for name in shapes}
    torch.manual_seed(0)
    for shard in dict.fromkeys(homes.values()):
        own = {name: shape for name, shape in shapes.items() if homes[name] == shard}
        tensors = {name: 0.02 * torch.randn(shape) + (len(shape) == 1) for name, shape in own.items()}
        save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def peak_of(*arguments: object) -> tuple[int, float]:
    """The most bytes that the process had resident, mapped files included, and its seconds."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), time.monotonic() - start


def main(blocks: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        peak_of(__file__, blocks, model)  # A child's peak starts at its parent's, so this process stays small.
        size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
        common = model, "--stream", "--calibration", model / "calibration.txt"
        compare = "compare", *common, "--gpu", "b200", "--tokens", TOKENS, "--no-store", "--recipes"
        runs = {
            "compare, nvfp4 and mxfp4": (*compare, "nvfp4,mxfp4"),
            "compare, with AWQ and GPTQ": (*compare, model / "calibrated.toml"),
            "export, fp8": ("export", *common, "--recipe", "fp8", "-o", Path(scratch, "export")),
        }
        print(f"checkpoint: {size / 1e9:.2f} GB")
        for name, arguments in runs.items():
            peak, seconds = peak_of("-m", "bittrue", *arguments)
            print(f"{name:28} peak {peak / 1e9:.2f} GB, {peak / size:.2f} of it, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        write_model(Path(sys.argv[2]), int(sys.argv[1]))
    else:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else BLOCKS)
