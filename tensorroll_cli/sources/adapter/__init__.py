"""LoRA adapters as peft and mlx-lm save them, merged into their base as it is read."""
