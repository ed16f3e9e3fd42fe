"""What a quantised model holds beside its weights."""
