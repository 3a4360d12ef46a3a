"""LoRA adapters as peft saves them, merged into their base as it is read."""
