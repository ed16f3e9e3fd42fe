"""A checkpoint's quantization_config, as rules."""
