"""Adding a LoRA to a weight."""
