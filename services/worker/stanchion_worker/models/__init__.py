"""Architectures, written once against the operations that every backend supplies."""
