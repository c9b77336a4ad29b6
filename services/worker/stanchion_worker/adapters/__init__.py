"""LoRA adapters: reading those that PEFT writes, and fitting them to a model."""
