"""The tensors of a GGUF file, as the built-in families read them."""
