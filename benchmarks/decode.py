"""Time one row through packed weights: beside float32, the memory's bandwidth and llama.cpp, in one run.

The last needs the `gguf` package, and llama.cpp's programs on the path (conda-forge has them).
"""

import json
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import begin, seconds

import bittrue as bt
from bittrue.models.hub import quieten

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M", 24


def against_memory(k: int = 8192, n: int = 16384) -> None:
    """Bandwidth is the fastest of three ways to read the float32 weights once."""
    x, w = torch.randn(1, k), torch.randn(n, k)
    native = min(seconds(partial(torch.matmul, x, right)) for right in (w.T, w.view(k, n)))
    bandwidth = w.nbytes / min(native, seconds(w.sum))
    print(f"\n1 x {k} x {n}, with memory read at {bandwidth / 1e9:.0f} GB/s")
    print(f"{'':24}{'x float32':>10}{'GB/s':>7}{'of bandwidth':>14}")
    for scheme in ("mxfp4", "nvfp4", "int4", "nf4", "int8", "fp8", "mxfp8"):
        copies = [bt.quantize(w, scheme).T for _ in range(4)]  # in turn, so that none stays in the cache
        taken = seconds(lambda: [bt.matmul(x, each, gpu="ideal") for each in copies]) / len(copies)  # noqa: B023
        rate = copies[0].nbytes / taken
        print(f"{scheme:24}{taken / native:10.2f}{rate / 1e9:7.0f}{rate / bandwidth:14.0%}")


def many_rows(m: int = 512, k: int = 4096, n: int = 4096) -> None:
    x, w = torch.randn(m, k), torch.randn(n, k)
    calls = partial(torch.matmul, x, w.T), partial(bt.matmul, x, bt.quantize(w, "nvfp4").T, gpu="ideal")
    native, taken = np.min([[seconds(call, 1) for call in calls] for _ in range(3)], 0)
    print(f"\n{m} x {k} x {n}, nvfp4 a slab at a time: {taken / native:.2f} x float32")


def tokens_per_second() -> dict[str, float]:
    """Of `bittrue generate`, from the median time between its tokens."""
    quieten()
    recipes, stamps = ("w4a16", "nvfp4a16", "nvfp4"), {}

    def progress(what: str, done: int, total: int) -> None:
        stamps.setdefault(what, []).append(time.perf_counter())

    bt.generate(MODEL, recipes, prompt="The capital of France is", gpu="ideal", tokens=TOKENS, progress=progress)
    names = "float32", *(f"{recipe} on ideal" for recipe in recipes)
    rates = {name: 1 / float(np.median(np.diff(stamps[name]))) for name in names}
    if shutil.which("llama-bench") and shutil.which("llama-quantize"):
        rates["llama.cpp Q4_0"] = with_llama_cpp(bt.load(MODEL))
    else:
        print("\nllama.cpp is not on the path, so it is left out.")
    return rates


def with_llama_cpp(model: Any) -> float:
    run = partial(subprocess.run, check=True, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = Path(folder, "wide.gguf"), Path(folder, "narrow.gguf")
        write_gguf(model, wide)
        run(["llama-quantize", wide, narrow, "Q4_0"])
        options = f"-p 0 -n {TOKENS} -t {torch.get_num_threads()} -o json".split()
        return float(np.median(json.loads(run(["llama-bench", "-m", narrow, *options]).stdout)[0]["samples_ts"]))


def write_gguf(model: Any, path: Path) -> None:
    """A Llama's weights, without the tokenizer, which llama-bench does not use."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        w = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves
            w = w.view(-1, 2, config.head_dim // 2, w.shape[1]).transpose(1, 2).reshape(w.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), w.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    begin()
    against_memory()
    many_rows()
    rates = tokens_per_second()
    print(f"\n{MODEL}\n{'':24}{'tokens/s':>10}{'of the fastest':>16}")
    for name, rate in rates.items():
        print(f"{name:24}{rate:10.1f}{rate / max(rates.values()):16.2f}")
