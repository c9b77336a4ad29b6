"""LoRA adapters in the offline API, at vLLM's import path."""
