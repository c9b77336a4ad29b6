"""Families of models, written once against the operations that every backend supplies."""
