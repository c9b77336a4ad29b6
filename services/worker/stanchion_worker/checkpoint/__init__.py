"""A model's files: getting them, identifying them, and reading all but the weights."""
