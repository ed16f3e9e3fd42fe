"""Time generation from random Llamas: bit-true beside float32, and weight-only beside llama.cpp, in one run.

The last needs the `gguf` package, and llama.cpp's programs on the path, built for this CPU.
"""

import json
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import begin, seconds
from transformers import LlamaConfig, LlamaForCausalLM

import bittrue as bt

TOKENS = 24
FIELDS = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
]
SMOL, TINY = (576, 1536, 30, 9, 3, 49152), (2048, 5632, 22, 32, 4, 32000)  # SmolLM2-135M, and TinyLlama-1.1B


def llama(sizes: tuple[int, ...]) -> Any:
    return LlamaForCausalLM(
        LlamaConfig(**dict(zip(FIELDS, sizes, strict=True)), tie_word_embeddings=sizes == SMOL)
    ).eval()


def tokens_per_second(model: Any, prompt: int) -> float:
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    return TOKENS / seconds(partial(model.generate, torch.randint(3, 999, (1, prompt)), **options), 3)


def table(title: str, model: Any, prompt: int, gpu: str, recipes: tuple[str, ...]) -> float:
    print(f"\n{title}\n{'':24}{'tokens/s':>10}{'x float32 time':>16}")
    native = tokens_per_second(model, prompt)
    print(f"{'float32':24}{native:10.1f}")
    for recipe in recipes:
        with bt.emulate(model, recipe, gpu=gpu):
            rate = tokens_per_second(model, prompt)
        print(f"{recipe:24}{rate:10.1f}{native / rate:16.2f}")
    return native


def with_llama_cpp(model: Any) -> float:
    run = partial(subprocess.run, check=True, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = Path(folder, "wide.gguf"), Path(folder, "narrow.gguf")
        write_gguf(model, wide)
        run(["llama-quantize", wide, narrow, "Q4_0"])
        options = f"-p 0 -n {TOKENS} -t {torch.get_num_threads()} -o json".split()
        return float(max(json.loads(run(["llama-bench", "-m", narrow, *options]).stdout)[0]["samples_ts"]))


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
    table("135M parameters, in a B200's arithmetic", llama(SMOL), 8, "b200", ("bf16", "fp8", "nvfp4", "w4a16"))
    native = table("1.1B parameters, ideal", large := llama(TINY), 1, "ideal", ("w4a16", "nvfp4a16"))
    if shutil.which("llama-bench") and shutil.which("llama-quantize"):
        rate = with_llama_cpp(large)
        print(f"{'llama.cpp Q4_0':24}{rate:10.1f}{native / rate:16.2f}")
    else:
        print("llama.cpp is not on the path, so it is left out.")
