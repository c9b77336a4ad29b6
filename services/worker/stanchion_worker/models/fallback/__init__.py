"""Any other model, run by its own code in transformers with our attention and products."""
