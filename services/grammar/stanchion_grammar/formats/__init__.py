"""The formats in which a client can give a constraint."""
