"""Configurations of models that are priced, and never built."""

DENSE = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 40,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 64000,
}
PARAMETERS = 40 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288) + 2 * 64000 * 4096
MOE = DENSE | {"model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 2048}
