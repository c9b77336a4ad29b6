"""The transformers fallback: a model's own code there, with our attention and products."""
