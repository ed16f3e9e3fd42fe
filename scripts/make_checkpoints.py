"""Has NVIDIA's ModelOpt write the tiny checkpoints in tests/data, with what it takes them to mean.

    pip install nvidia-modelopt==0.49.0 accelerate
    python scripts/make_checkpoints.py

Each folder gains expected.safetensors: the weights as ModelOpt itself expands them, and for FP8 the logits of its
own simulation. Its NVFP4 simulation needs CUDA.
"""

import copy
import shutil
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers as hf
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file

DATA = Path(__file__).parents[1] / "tests" / "data"
SIZES = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}


def expanded(tensors: dict[str, torch.Tensor], layer: str) -> torch.Tensor:
    codes, scale = tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"]
    if codes.dtype != torch.uint8:
        return FP8QTensor(codes.shape, torch.float32, codes).dequantize(torch.float32, scale=scale)
    packed = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
    outer = tensors[f"{layer}.weight_scale_2"]
    return packed.dequantize(torch.float32, scale=scale, double_scale=outer, block_sizes={-1: 16})


def make(name: str, settings: dict, simulate: bool) -> None:
    torch.manual_seed(0)
    config = hf.LlamaConfig(**SIZES, num_attention_heads=2, tie_word_embeddings=True, initializer_range=0.1)
    config.architectures = ["LlamaForCausalLM"]
    model, ids = hf.LlamaForCausalLM(config).eval(), torch.randint(400, (1, 8))
    mtq.quantize(model, settings, lambda calibrated: calibrated(ids))
    folder = DATA / name
    shutil.rmtree(folder, ignore_errors=True)
    export_hf_checkpoint(copy.deepcopy(model), export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    layers = [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]
    expected = {f"{layer}.weight": expanded(tensors, layer) for layer in layers}
    if simulate:  # with the scales that export gave q, k and v, and gate and up, to share
        for layer in layers:
            module = model.get_submodule(layer)
            module.weight_quantizer.amax = 448 * tensors[f"{layer}.weight_scale"]
        expected |= {"ids": ids, "logits": model(ids).logits}
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        make("modelopt_fp8", mtq.FP8_DEFAULT_CFG, simulate=True)
        make("modelopt_nvfp4", mtq.NVFP4_DEFAULT_CFG, simulate=False)
        cached = mtq.utils.update_quant_cfg_with_kv_cache_quant(mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])
        make("modelopt_fp8_cache", cached, simulate=True)
