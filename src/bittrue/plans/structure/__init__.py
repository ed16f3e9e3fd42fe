"""What a model is made of, from its config.json or from its modules."""
