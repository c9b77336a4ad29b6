"""Plain torch on any device: the reference that other backends are checked against."""
