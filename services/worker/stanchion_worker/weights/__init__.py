"""How weights are stored: the sources of tensors, and the schemes that give them a meaning."""
