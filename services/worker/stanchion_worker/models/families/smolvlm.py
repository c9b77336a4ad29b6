"""SmolVLM and Idefics3, whose text part is Llama. Published files leave out its defaults."""

from collections.abc import Mapping
from typing import ClassVar

from stanchion_shared.errors import StartupError
from stanchion_worker.models.decoder import Decoder, Size
from stanchion_worker.models.families.llama import Llama


class SmolVLM(Llama, frozen=True):
    RENAMES: ClassVar[Mapping[str, str]] = {r"^(model\.)?text_model\.": "model."}

    vocab_size: Size = 32_000
    hidden_size: Size = 4096
    intermediate_size: Size = 11_008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    max_position_embeddings: Size = 2048

    @classmethod
    def for_model_type(cls, name: object) -> type[Decoder]:
        if name not in ("llama", None):
            raise StartupError(
                f"a text part of type {name!r} is not supported; use a model whose text part is "
                "llama"
            )
        return cls
