"""Proposers, which guess the tokens that a step then verifies."""
