"""The model that reads and writes text, in a checkpoint that may hold towers for other media."""

import re
from typing import Any

_TOWER = re.compile(
    r"(model\.)?(language_model\.)?"
    r"(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|connector"
    r"|embed_vision|embed_audio)\."
)
OUTER_SETTINGS = ("tie_word_embeddings", "quantization_config", "compression_config")

# From each published name to that of a causal model on its own.
RENAMES = {
    r"^language_model\.lm_head\.": "lm_head.",
    # Early versions of transformers 5 saved Qwen3.5 with the prefix three times.
    r"^(model\.)?(language_model\.)+(model\.)?": "model.",
    r"^(?=(embed_tokens|layers|norm)\.)": "model.",  # saved without a head
}


def is_of_tower(tensor: str) -> bool:
    return _TOWER.match(tensor) is not None


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Of config.json."""
    if not isinstance(inner := config.get("text_config"), dict):
        return config
    return inner | {key: config[key] for key in OUTER_SETTINGS if config.get(key) is not None}
