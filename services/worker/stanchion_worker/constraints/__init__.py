"""Grammars at work: a matcher for each sequence, and the token masks that it gives."""
