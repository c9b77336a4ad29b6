"""A chat template for one call, in place of the model's own."""

from dataclasses import replace

import msgspec

from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.text.codec import Codec
from stanchion_shared.dialects.analysis import find_markers
from stanchion_shared.wire.cards import ModelAssets


def with_template(model: Model, assets: ModelAssets, template: str) -> Model:
    """`template` is Jinja, or the name of one of the model's own."""
    source = assets.chat_templates.get(template, template)
    if "{{" not in source and "{%" not in source:
        raise ValueError(
            f"chat_template must be the text of a Jinja template, got {template[:60]!r}; if that "
            "is a file, read it first."
        )
    changed = msgspec.structs.replace(assets, chat_templates={"default": source})
    # The worker and the grammar service were told at the start which control tokens are text.
    added_tokens = msgspec.json.decode(assets.tokenizer_json).get("added_tokens", [])
    if unknown := sorted(set(find_markers(changed, added_tokens)) - set(assets.markers)):
        raise ValueError(
            f"This chat_template has the model write {', '.join(unknown)}, which its own does not; "
            "give it as LLM(chat_template=...)."
        )
    return replace(model, codec=Codec(changed, images=model.card.images))
