"""Refuses what a model cannot do, and says what it can."""

from typing import Literal

from stanchion_shared.errors import RequestError, bad_request
from stanchion_shared.wire.cards import Card, EncoderTraits

Work = Literal["embed", "classify", "score", "pool"]

_WORDS = {
    "generate": "generate text",
    "embed": "make embeddings",
    "classify": "classify texts",
    "score": "score or rerank texts",
    "pool": "pool texts into vectors",
}


def require_generator(card: Card) -> None:
    if card.encoder is not None:
        raise _refusal(card, "generate")


def require_encoder(card: Card, work: Work) -> EncoderTraits:
    if (traits := card.encoder) is None:
        raise _refusal(card, work)
    is_able = {
        "embed": traits.task == "embed",
        "classify": traits.task == "score",
        "score": traits.task == "embed" or traits.width == 1,
        "pool": True,
    }
    if not is_able[work]:
        raise _refusal(card, work)
    return traits


def _refusal(card: Card, work: str) -> RequestError:
    if card.encoder is None:
        nature = "a text generation model; use /v1/chat/completions or /v1/completions"
    elif card.encoder.task == "embed":
        nature = "an embedding model; use /v1/embeddings"
    elif card.encoder.width == 1:
        nature = "a reranking model; use /v1/rerank or /v1/score"
    else:
        nature = f"a classifier with {card.encoder.width} labels; use /pooling"
    message = f"The model {card.model} cannot {_WORDS[work]}. It is {nature}."
    return bad_request(message, param="model", code="unsupported_task")
