"""Stanchion: an OpenAI-compatible LLM server that stays up."""

import importlib
from typing import TYPE_CHECKING, Any

from stanchion_shared import __version__

if TYPE_CHECKING:
    from stanchion.offline.llm import LLM
    from stanchion.offline.outputs import CompletionOutput, RequestOutput
    from stanchion.offline.sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams", "__version__"]

# Loaded on first use: every service's process imports this package, and needs none of them.
_MODULES = {
    "LLM": "llm",
    "CompletionOutput": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "sampling_params",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"stanchion.offline.{_MODULES[name]}"), name)
