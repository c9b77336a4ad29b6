"""Whisper: its description, its features, its encoder and its decoder."""
