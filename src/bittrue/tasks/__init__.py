"""What a model is for: which of its layers run, what it is fed, and how it is scored."""
