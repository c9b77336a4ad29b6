"""The quantised schemes of safetensors checkpoints.

A module's tensors say whether and how it is quantised. The settings say which widths and group
sizes may occur. So no list of ignored modules or of overrides is matched against names, which
publishers spell in many ways. Scales for activations and for the cache are never read.
"""
