"""What computes a model. Importing this package loads nothing heavy."""
