"""LoRA adapters, ours and the user's own."""
