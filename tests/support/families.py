"""A tiny model of each family, whose rows every block of 32 divides."""

import copy

import pytest
import torch
import transformers as hf

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"vocab_size": 400, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
_GROUPED = _SIZES | {"num_key_value_heads": 1, "head_dim": 32}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"num_key_value_heads": 2, "n_routed_experts": 2, "n_shared_experts": 1, "first_k_dense_replace": 1}
_LATENT |= {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}
_VISION = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
_SETTINGS = {
    **dict.fromkeys(("mixtral", "gpt_oss"), _GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "olmoe": _GROUPED | {"num_experts": 2, "num_experts_per_tok": 2},
    "qwen2_moe": _GROUPED | _ROUTED | {"num_experts": 2, "shared_expert_intermediate_size": 64},
    "qwen3_moe": _GROUPED | _ROUTED | {"num_experts": 2},
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _SIZES | _ROUTED | _LATENT | {"n_group": 1, "topk_group": 1}),
    "gemma3": {
        "text_config": _GROUPED,
        "vision_config": _VISION | {"image_size": 16, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 400, "bos_token_id": 1, "eos_token_id": 2},
    "gpt_neox": _SIZES,
    "opt": {key: size for key, size in _SIZES.items() if key != "intermediate_size"} | {"ffn_dim": 96},
}


def model_of(family):
    """In BF16, as published models are. Norms and biases are far from their usual ones and zeros."""
    if family not in hf.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **copy.deepcopy(_SETTINGS.get(family, _GROUPED)))
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    for parameter in (each for each in model.parameters() if each.ndim == 1):
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.bfloat16()
