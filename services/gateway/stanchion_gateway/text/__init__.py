"""Text to tokens and back: templates, tokenizers and stop strings."""
