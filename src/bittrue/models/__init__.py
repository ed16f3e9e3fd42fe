"""Hugging Face language models: loading, and measuring what a recipe does to them."""
