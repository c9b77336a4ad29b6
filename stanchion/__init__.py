"""Stanchion: an OpenAI-compatible LLM server that stays up."""

from stanchion_shared import __version__

__all__ = ["__version__"]
