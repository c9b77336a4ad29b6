"""The notations in which a client can give a constraint."""
