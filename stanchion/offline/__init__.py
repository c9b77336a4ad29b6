"""Bulk work without a server: the `LLM` class and `stanchion batch`."""
